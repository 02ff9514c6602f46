"""XML labels: CVML, as used by PETS and CAVIAR, and CVAT 1.1."""

import math
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import Element

from defusedxml import DefusedXmlException, ElementTree

from adaptdet.io.labels.image_names import resolve_frame_numbers
from adaptdet.io.labels.mot import ids_to_tracks
from adaptdet.io.labels.parsing import IGNORE_FLAGS, guard_parsing, map_ignored_classes, parse_flag
from adaptdet.io.labels.table import Label, Labels, build_labels, cxcywh_to_corners, xywh_to_corners
from adaptdet.io.video import Video
from adaptdet_runtime.errors import InputError

MAX_NESTING = 64


def read_xml(path: Path, video: Video | None = None) -> Labels:
    """Read PETS, CAVIAR or CVAT labels. The root element identifies the format."""
    with guard_parsing(path, "PETS, CAVIAR or CVAT XML"):
        root = _parse_document(path)
        if root.tag == "dataset" and (root.find("frame") is not None or not len(root)):
            return _read_cvml(root, path)
        if root.tag != "annotations":
            raise ValueError(f"it starts with <{root.tag}>, not with a <dataset> of frames or <annotations>")
        return _read_cvat(root, path, video)


def _parse_document(path: Path) -> Element:
    """Return the root element, with lower-case names and no namespaces."""
    depth = 0
    try:
        with path.open("rb") as file:
            for event, element in ElementTree.iterparse(file, ("start", "end")):
                depth += 1 if event == "start" else -1
                if depth > MAX_NESTING:
                    raise InputError(f"{path} nests its elements past the limit of {MAX_NESTING} levels.")
                if event == "end":
                    element.tag = element.tag.rpartition("}")[2].lower()
                    element.attrib = {name.lower(): value for name, value in element.attrib.items()}
    except DefusedXmlException:
        raise InputError(f"{path} defines XML entities, which label files may not.") from None
    except LookupError as error:  # An encoding that Python does not know.
        raise ValueError(str(error)) from None
    return element


def _read_floats(element: Element, *names: str) -> list[float]:
    return [float(element.attrib[name]) for name in names]


def _read_cvml(root: Element, path: Path) -> Labels:
    frames = [(int(frame.attrib["number"]), frame) for frame in root.iterfind("frame")]
    rows = [
        Label(number, cxcywh_to_corners(*_read_floats(box, "xc", "yc", "w", "h")), int(person.get("id", -1)))
        for number, frame in frames
        for person in frame.iterfind("objectlist/object")  # Not `grouplist`, whose boxes hold several people.
        for box in person.iterfind("box")
    ]
    numbers = [number for number, _ in frames]
    # MOTChallenge's copies of these labels have the same pixel numbers, so they too count from 1.
    labels = build_labels(rows, path, range(min(numbers, default=0), max(numbers, default=-1) + 1), origin=1)
    return replace(labels, tracks=ids_to_tracks(labels.tracks))


def _read_cvat(root: Element, path: Path, video: Video | None) -> Labels:
    images = root.findall("image")
    tracks = root.findall("track")
    classes = {element.attrib["label"] for element in (*root.iterfind("image/*[@label]"), *tracks)}
    ignored_by_class = map_ignored_classes(
        classes | {name.text or "" for name in root.iterfind("meta//label/name")}, path
    )

    if root.findtext("meta//mode") == "interpolation":  # A video, exported image by image.
        frames = [int(image.attrib["id"]) for image in images]
    else:
        frames = resolve_frame_numbers([image.attrib["name"] for image in images], video, path)
    rows = [
        Label(
            frame, _compute_bounding_box(shape), ignored=ignored_by_class[shape.attrib["label"]] or _is_flagged(shape)
        )
        for frame, image in zip(frames, images, strict=True)
        for shape in image
        if shape.get("label") in ignored_by_class and shape.tag != "tag"
    ]
    rows += [
        Label(
            int(shape.attrib["frame"]),
            _compute_bounding_box(shape),
            index,
            ignored_by_class[track.attrib["label"]] or _is_flagged(shape),
        )
        for index, track in enumerate(tracks)
        for shape in track
        if track.attrib["label"] in ignored_by_class
        and "frame" in shape.attrib
        and not parse_flag(shape.get("outside"))
    ]
    return build_labels(rows, path, sorted(frames) if images else _read_cvat_frames(root))


def _compute_bounding_box(shape: Element) -> list[float]:
    """Return the corners of the bounding box of a CVAT shape."""
    if shape.tag == "box":
        x1, y1, x2, y2 = _read_floats(shape, "xtl", "ytl", "xbr", "ybr")
        angle = math.radians(float(shape.get("rotation", 0)))
        if not angle:
            return [x1, y1, x2, y2]
        width = (x2 - x1) * abs(math.cos(angle)) + (y2 - y1) * abs(math.sin(angle))
        height = (x2 - x1) * abs(math.sin(angle)) + (y2 - y1) * abs(math.cos(angle))
        return list(cxcywh_to_corners((x1 + x2) / 2, (y1 + y2) / 2, width, height))
    if shape.tag == "mask":
        return list(xywh_to_corners(*_read_floats(shape, "left", "top", "width", "height")))
    if shape.tag != "polygon":
        raise ValueError(f"a person is drawn as a {shape.tag}, where a box, a polygon or a mask is needed")
    xs, ys = zip(*(map(float, point.split(",")) for point in shape.attrib["points"].split(";")), strict=True)
    return [min(xs), min(ys), max(xs), max(ys)]


def _is_flagged(shape: Element) -> bool:
    return any(
        parse_flag(attribute.text)
        for attribute in shape.iterfind("attribute")
        if attribute.get("name", "").lower() in IGNORE_FLAGS
    )


def _read_cvat_frames(root: Element) -> range | None:
    """Return the video frames that the CVAT task covered."""
    size = root.findtext("meta//size")
    start = int(root.findtext("meta//start_frame") or 0)
    step = int((root.findtext("meta//frame_filter") or "").strip().removeprefix("step=") or 1)
    return range(start, start + int(size) * step, step) if size else None
