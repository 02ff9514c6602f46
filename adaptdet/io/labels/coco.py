"""COCO json: 0-based left, top, width and height, with crowds marked `iscrowd`."""

import json
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from adaptdet.io.labels.image_names import resolve_frame_numbers
from adaptdet.io.labels.parsing import ENCODING, IGNORE_FLAGS, guard_parsing, map_ignored_classes, parse_flag
from adaptdet.io.labels.table import Label, Labels, build_labels, validate_boxes, xywh_to_corners
from adaptdet.io.video import Video
from adaptdet_runtime.errors import InputError

_FORMAT_NAME = "COCO json"


@dataclass(frozen=True, eq=False)
class LabelledImage:
    """A still image, with the boxes of its people and the boxes to ignore."""

    path: Path
    boxes: Tensor  # (N, 4) float32: the people
    ignored: Tensor  # (M, 4) float32: crowds, which are neither positives nor background


def read_coco(path: Path, video: Video | None = None) -> Labels:
    """Read a COCO file, whose images are frames of `video`."""
    with guard_parsing(path, _FORMAT_NAME):
        names, rows = _parse_document(path)
        frames = resolve_frame_numbers(names, video, path)
        return build_labels([row._replace(frame=frames[row.frame]) for row in rows], path, sorted(frames))


def read_image_set(path: Path | str) -> list[LabelledImage]:
    """Read the images of a COCO file, in its order. Their names are relative to its directory or to `images/`."""
    path = Path(path)
    with guard_parsing(path, _FORMAT_NAME):
        names, rows = _parse_document(path)
        people: list[list] = [[] for _ in names]
        crowds: list[list] = [[] for _ in names]
        for row in rows:
            (crowds if row.ignored else people)[row.frame].append(row.corners)
        return [
            LabelledImage(_find_image(path, name), validate_boxes(boxes, path), validate_boxes(ignored, path))
            for name, boxes, ignored in zip(names, people, crowds, strict=True)
        ]


def _find_image(path: Path, name: str) -> Path:
    # The last three are where CVAT and COCO itself put the images of annotations/instances_SPLIT.json.
    split = path.stem.rpartition("_")[2]
    root = path.absolute().parent.parent
    for directory in (path.parent, path.parent / "images", root / "images", root / "images" / split, root / split):
        image = directory / name.replace("\\", "/")
        if image.is_file():
            return image
    raise InputError(f"{path} lists the image {name}, but there is no {path.parent / name}.")


def _parse_document(path: Path) -> tuple[list[str], list[Label]]:
    """Return the image names, and the labels with the index of their image as the frame."""
    document = json.loads(path.read_text(encoding=ENCODING))
    if not isinstance(document, dict):
        raise ValueError("it is not an object with images, categories and annotations")
    image_indices = {image["id"]: index for index, image in enumerate(document["images"])}
    if len(image_indices) < len(document["images"]):
        raise ValueError("two images have the same id")
    class_names = {category["id"]: category["name"] for category in document["categories"]}
    ignored_by_class = map_ignored_classes(class_names.values(), path)
    rows = []
    for label in document["annotations"]:
        for key, known_ids in (("image_id", image_indices), ("category_id", class_names)):
            if label[key] not in known_ids:
                raise ValueError(f"an annotation has {key} {label[key]!r}, which is not listed")
        name = class_names[label["category_id"]]
        if name in ignored_by_class:
            if len(label["bbox"]) != 4:
                raise ValueError(f"the bbox {label['bbox']} is not four numbers")
            track = int(label.get("track_id", 0)) - 1
            flags = label["attributes"] | label if isinstance(label.get("attributes"), dict) else label
            is_ignored = ignored_by_class[name] or any(parse_flag(flags.get(flag)) for flag in IGNORE_FLAGS)
            rows.append(
                Label(
                    image_indices[label["image_id"]],
                    xywh_to_corners(*map(float, label["bbox"])),
                    max(track, -1),
                    is_ignored,
                )
            )
    return [image["file_name"] for image in document["images"]], rows
