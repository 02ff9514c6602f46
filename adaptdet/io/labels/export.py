"""Write boxes and samples in the formats of other tools: COCO, YOLO, CVAT and MOTChallenge."""

import json
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import torch
from PIL import Image
from torch import Tensor

from adaptdet.boxes import UNTRACKED, Detections, clip_boxes
from adaptdet.io.images import as_image
from adaptdet.io.labels.image_names import get_stem
from adaptdet.io.labels.mot import write_labels
from adaptdet.io.labels.table import Label, Labels, build_labels, to_xywh
from adaptdet.io.video import Video
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.files import write_text


class _ImageRecord(NamedTuple):
    name: str
    width: int
    height: int
    table: Detections | Labels  # The boxes of this image


def write_coco(path: Path | str, table: Detections | Labels, video: Video) -> None:
    """Write the boxes of the video's selected frames as COCO JSON. An image's id is its 1-based frame number."""
    write_text(path, _format_coco(_group_by_image(table, video)))


def write_yolo(folder: Path | str, table: Detections | Labels, video: Video, scores: bool = False) -> None:
    """Create a directory with a YOLO file for each selected frame. Ignored boxes are omitted."""
    with create_directory_atomically(Path(folder)) as temporary_directory:
        (temporary_directory / "classes.txt").write_text("person\n")
        for record in _group_by_image(table, video).values():
            (temporary_directory / f"{get_stem(record.name)}.txt").write_text(_format_yolo(record, scores))


def write_cvat(path: Path | str, detections: Detections, video: Video) -> None:
    """Write CVAT 1.1 XML: tracks if every box has one, and otherwise an image for each selected frame."""
    root = Element("annotations")
    is_tracked = len(detections) > 0 and bool((detections.tracks != UNTRACKED).all())
    SubElement(root, "version").text = "1.1"
    task = SubElement(SubElement(root, "meta"), "task")
    SubElement(task, "size").text = str(video.length)
    SubElement(task, "mode").text = "annotation" if video.image_names and not is_tracked else "interpolation"
    SubElement(SubElement(SubElement(task, "labels"), "label"), "name").text = "person"

    def add_box(parent: Element, box: Tensor, **attributes: str) -> None:
        corners = dict(zip(("xtl", "ytl", "xbr", "ybr"), (f"{corner:.3f}" for corner in box.tolist()), strict=True))
        SubElement(parent, "box", {"occluded": "0", "z_order": "0"} | attributes | corners)

    for number, rows in detections.group_by_track() if is_tracked else ():
        track = SubElement(root, "track", id=str(number), label="person", source="auto")
        frames = detections.frames[rows].tolist()
        for box, frame, next_frame in zip(detections.boxes[rows], frames, [*frames[1:], video.length], strict=True):
            add_box(track, box, frame=str(frame), outside="0", keyframe="1")
            if next_frame > frame + 1:  # Otherwise CVAT interpolates across the gap.
                add_box(track, box, frame=str(frame + 1), outside="1", keyframe="1")
    for number, record in () if is_tracked else _group_by_image(detections, video).items():
        size = {"width": str(record.width), "height": str(record.height)}
        image = SubElement(root, "image", {"id": str(number), "name": record.name} | size)
        for box in record.table.boxes:
            add_box(image, box, label="person", source="auto")
    indent(root)
    write_text(path, tostring(root, "unicode", xml_declaration=True))


def write_image_set(folder: Path | str, samples: Iterable[tuple[Tensor, Tensor]]) -> int:
    """Create a data set in the COCO and YOLO layouts, and return its image count.

    Args:
        folder: a directory that is empty or does not exist.
        samples: pairs of an (H, W, 3) uint8 image and its (N, 4) boxes.
    """
    labelled_images = (
        (as_image(image), build_labels([Label(number, box) for box in boxes.tolist()], f"Sample {number + 1}", None))
        for number, (image, boxes) in enumerate(samples)
    )
    with create_directory_atomically(Path(folder)) as temporary_directory:
        return len(_write_images(temporary_directory, labelled_images, first_number=0))


def write_sequence(directory: Path | str, frames: Iterable[tuple[Tensor, Detections]], fps: float) -> int:
    """Like `write_image_set`, with a MOTChallenge sequence too. `frames` are images with their tracked boxes."""
    labelled_images = (
        (
            image,
            Labels(
                detections.boxes,
                detections.with_frame_number(number).frames,
                detections.tracks,
                torch.zeros(len(detections)).bool(),
            ),
        )
        for number, (image, detections) in enumerate(frames)
    )
    with create_directory_atomically(Path(directory)) as temporary_directory:
        records = _write_images(temporary_directory, labelled_images, first_number=1)
        shutil.copytree(
            temporary_directory / "images", temporary_directory / "img1"
        )  # MOTChallenge requires this name.
        tables = [record.table for record in records if isinstance(record.table, Labels)]
        write_labels(temporary_directory / "gt" / "gt.txt", Labels.cat(tables))
        (temporary_directory / "seqinfo.ini").write_text(
            f"[Sequence]\nname={Path(directory).name}\nimDir=img1\nframeRate={max(round(fps), 1)}\n"
            f"seqLength={len(records)}\nimWidth={records[0].width}\nimHeight={records[0].height}\nimExt=.jpg\n",
            encoding="utf-8",
        )
    return len(records)


def _write_images(directory: Path, samples: Iterable[tuple[Tensor, Labels]], first_number: int) -> list[_ImageRecord]:
    records = []
    (directory / "images").mkdir()
    (directory / "labels").mkdir()
    for number, (sample, people) in enumerate(samples, first_number):
        image = Image.fromarray(as_image(sample).cpu().numpy())
        record = _ImageRecord(f"images/{number:06d}.jpg", *image.size, people)
        records.append(record)
        image.save(directory / record.name, quality=95)
        (directory / "labels" / f"{number:06d}.txt").write_text(_format_yolo(record, scores=False))
    (directory / "coco.json").write_text(_format_coco(dict(enumerate(records))))
    (directory / "data.yaml").write_text("train: images\nval: images\nnames:\n  0: person\n")
    return records


def _group_by_image(table: Detections | Labels, video: Video) -> dict[int, _ImageRecord]:
    names = video.image_names
    if len(set(map(get_stem, names))) < video.length:
        names = []
    frames, order = table.frames.cpu().sort(stable=True)
    starts = torch.searchsorted(frames, torch.arange(video.length + 1)).tolist()
    return {
        number: _ImageRecord(
            names[number] if names else f"frame_{number:06d}.jpg",
            video.width,
            video.height,
            table[order[starts[number] : starts[number + 1]]],
        )
        for number in video.numbers
    }


def _format_coco(records: dict[int, _ImageRecord]) -> str:
    images = []
    annotations: list[dict[str, Any]] = []
    for number, (name, width, height, table) in records.items():
        images.append({"id": number + 1, "file_name": name, "width": width, "height": height})
        for row, box in enumerate(to_xywh(table.boxes).tolist()):
            annotation = {"id": len(annotations) + 1, "image_id": number + 1, "category_id": 1, "bbox": box}
            annotation |= {
                "area": round(box[2] * box[3], 3),
                "iscrowd": int(isinstance(table, Labels) and table.ignored[row]),
            }
            if isinstance(table, Detections):
                annotation["score"] = table.scores[row].item()
            if table.tracks[row] != UNTRACKED:
                annotation["track_id"] = int(table.tracks[row]) + 1
            annotations.append(annotation)
    categories = [{"id": 1, "name": "person"}]
    return json.dumps({"info": {}, "images": images, "categories": categories, "annotations": annotations})


def _format_yolo(record: _ImageRecord, scores: bool) -> str:
    table = record.table[~record.table.ignored] if isinstance(record.table, Labels) else record.table
    # Trainers refuse coordinates outside 0 to 1.
    boxes = clip_boxes(table.boxes.double(), record.width, record.height)
    boxes = boxes / boxes.new_tensor([record.width, record.height] * 2)
    columns = [(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]]
    if scores and isinstance(table, Detections):
        columns.append(table.scores[:, None])
    rows = torch.cat(columns, 1)[(columns[1] > 0).all(1)]
    return "".join("0 " + " ".join(f"{value:.7f}" for value in row) + "\n" for row in rows.tolist())


def check_new_directory(directory: Path) -> None:
    """Raise an `InputError` unless `directory` is empty or does not exist."""
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise InputError(f"{directory} already exists. Choose a new directory, so that old and new labels do not mix.")


@contextmanager
def create_directory_atomically(directory: Path) -> Iterator[Path]:
    """Yield a temporary directory, which is renamed to `directory` if the block raises no error."""
    check_new_directory(directory)
    temporary_directory = directory.absolute().with_name(f".partial-{uuid.uuid4().hex}")
    temporary_directory.mkdir(parents=True)
    try:
        yield temporary_directory
        if directory.exists():
            directory.rmdir()
        temporary_directory.rename(directory)
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)
