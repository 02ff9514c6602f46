"""MOTChallenge text, MOT15 to MOT20: frame, id, left, top, width, height and more, all counted from 1."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from itertools import takewhile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from adaptdet.boxes import UNTRACKED, Detections
from adaptdet.io.labels.delimited import read_table
from adaptdet.io.labels.parsing import ENCODING, MAX_TABLE_BYTES, guard_parsing, map_ignored_classes
from adaptdet.io.labels.table import Labels, check_frame_numbers, to_xywh, validate_boxes
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.files import write_atomically
from adaptdet_runtime.video.sources import read_sequence_info

# On a vehicle, static, a distractor, a reflection.
PEDESTRIAN = 1
DISTRACTORS = (2, 7, 8, 12)
_FORMAT_NAME = "a MOT table (frame, id, left, top, width, height, ...)"
_CHUNK_ROWS = 10_000
_COLUMN_NAMES = (
    "frame(id|no|num|number|index|idx)?",
    "(track|object|obj|target|person)?id|track|identity(number)?",
    "(bb|bbox|box|boundingbox)?(left|x|x1|xmin|xtl)",
    "(bb|bbox|box|boundingbox)?(top|y|y1|ymin|ytl)",
    "(bb|bbox|box|boundingbox)?(width|w)",
    "(bb|bbox|box|boundingbox)?(height|h)",
    "conf|confidence(score)?|score|flag|mark|notignored|consider|active|valid",
    "class(id)?|category|label|type",
    "vis|visibility(ratio)?",
)


def read_mot_labels(path: Path) -> Labels:
    """Read a MOTChallenge label file, with the class names of a labels.txt in its directory."""
    with guard_parsing(path, _FORMAT_NAME, MAX_TABLE_BYTES):
        rows = read_table(path, 6, _select_mot_columns)
        boxes, frames, tracks = _parse_columns(rows, path)
    flags = rows[:, 6] if rows.shape[1] > 6 else np.ones(len(rows))
    if not np.isin(flags, (-1, 0, 1)).all():
        raise InputError(f"{path} has scores in column 7, where labels have 0 or 1. Is it a file of detections?")
    annotated = range(int(frames.min()), int(frames.max()) + 1) if len(rows) else None
    if path.parent.name == "gt" and (length := read_sequence_info(path.parent.parent).length):
        annotated = range(max(length, annotated.stop if annotated else 0))
    ignored = flags == 0
    kept = np.ones(len(rows), bool)
    visibility = None
    if rows.shape[1] in (8, 9) and (rows[:, 7] != -1).any():  # With ten columns, the last three are a position.
        classes = _read_classes(path, rows[:, 7])
        kept = np.isin(rows[:, 7], list(classes))
        ignored |= np.isin(rows[:, 7], [number for number, is_ignored in classes.items() if is_ignored])
        visibility = torch.from_numpy(np.where(rows[:, 8] < 0, 1, rows[:, 8])) if rows.shape[1] == 9 else None
    has_areas = visibility is not None and path.with_name("labels.txt").is_file()
    labels = Labels(boxes, frames, tracks, torch.from_numpy(ignored), visibility, annotated, str(path), has_areas)
    return labels[torch.from_numpy(kept)]


def _read_classes(path: Path, class_ids: np.ndarray) -> dict[int, bool]:
    """Map each relevant class id to whether it is ignored, by CVAT's labels.txt or else MOTChallenge's ids."""
    classes_path = path.with_name("labels.txt")
    with guard_parsing(classes_path, "a list of classes") if classes_path.is_file() else nullcontext():
        names = classes_path.read_text(encoding=ENCODING).strip().splitlines() if classes_path.is_file() else []
    if not names or re.match(r"[\d\s.]+[,;\t]", names[0]) or classes_path == path:  # A table may have that name too.
        if PEDESTRIAN not in class_ids or not np.isin(class_ids, range(1, 14)).all():
            raise InputError(
                f"{path} has classes in column 8 that are not MOTChallenge's, where class 1 is the pedestrian. "
                "List their names in a labels.txt beside it."
            )
        return {PEDESTRIAN: False} | dict.fromkeys(DISTRACTORS, True)
    if unknown_ids := set(class_ids.tolist()) - set(range(1, len(names) + 1)):
        raise InputError(f"{path} has class {min(unknown_ids):g}, but {classes_path} lists classes 1 to {len(names)}.")
    kept = map_ignored_classes(names, classes_path)
    return {number: kept[name] for number, name in enumerate(names, 1) if name in kept}


def read_detections(path: Path | str) -> Detections:
    """Read scored boxes from a MOT file. Scores that all lie from 0 to 1 are treated as probabilities.

    Raises:
        InputError: the file is malformed, or has no score column.
    """
    path = Path(path)
    with guard_parsing(path, _FORMAT_NAME, MAX_TABLE_BYTES):
        rows = read_table(path, 6, _select_mot_columns)
        if not len(rows):
            return Detections.empty()
        if rows.shape[1] < 7:
            raise InputError(
                f"{path} has six columns, but detections need seven: frame, id, left, top, width, height, score."
            )
        boxes, frames, tracks = _parse_columns(rows, path)
    scores = torch.from_numpy(rows[:, 6]).float()
    return Detections(boxes, scores, frames, tracks, probabilities=bool(scores.min() >= 0 and scores.max() <= 1))


def _select_mot_columns(header: list[str]) -> list[int]:
    """Return the indices of the header's columns, in MOT's order."""
    names = [re.sub(r"\(.*\)|[^a-z0-9]", "", name.casefold()) for name in header]
    matches_by_column = (
        [index for index, name in enumerate(names) if re.fullmatch(pattern, name)] for pattern in _COLUMN_NAMES
    )
    columns = [matches[0] for matches in takewhile(bool, matches_by_column)]
    if len(columns) < min(len(header), 7):
        raise ValueError(
            f"its header ({', '.join(header)[:80]}) does not name those and then a score or flag. "
            "Rename the columns, or remove the header if they are in that order"
        )
    return columns


def _parse_columns(rows: np.ndarray, path: Path) -> tuple[Tensor, Tensor, Tensor]:
    """Return the boxes, frames and tracks, all 0-based."""
    if (rows[:, :2] % 1).any():
        raise ValueError("its first two columns are not whole numbers")
    if (np.abs(rows[:, 1]) > 2**53).any():
        raise ValueError("an id has more than 15 digits")
    check_frame_numbers(rows[:, 0], path, first=1)
    boxes = validate_boxes(np.hstack([rows[:, 2:4], rows[:, 2:4] + rows[:, 4:6]]), path, origin=1)
    frames, ids = torch.from_numpy(rows[:, :2].T.astype(np.int64, order="C"))
    return boxes, frames - 1, ids_to_tracks(ids)


def ids_to_tracks(ids: Tensor) -> Tensor:
    """Convert MOT ids to 0-based tracks. Ids count from 1, except in a file that uses 0."""
    return (ids if (ids == 0).any() else ids - 1).clamp(min=UNTRACKED)


def write_detections(path: Path | str, detections: Detections | Iterable[Detections]) -> None:
    """Write a MOT file, with boxes to 0.001 px. `detections` may be a detector's `stream`, which is consumed."""
    parts = [detections] if isinstance(detections, Detections) else detections
    _write_lines(path, (line for part in parts for line in format_detection_lines(part)))


def format_detection_lines(detections: Detections) -> Iterator[str]:
    """Yield the lines of a MOT file of detections."""
    scores = detections.scores.detach().float().cpu().numpy()
    return _format_lines(detections, lambda rows: [f"{score!s},-1,-1,-1" for score in scores[rows]])


def write_labels(path: Path | str, labels: Labels) -> None:
    """Write MOT15's ten columns, or MOT16's nine if visibility is known. Ignored boxes get flag 0."""

    def format_suffixes(rows: slice) -> list[str]:
        flags = (~labels.ignored[rows]).int().tolist()
        if labels.visibility is None:
            return [f"{flag},-1,-1,-1" for flag in flags]
        visibilities = labels.visibility[rows].clamp(max=1).tolist()
        return [f"{flag},{PEDESTRIAN},{visibility}" for flag, visibility in zip(flags, visibilities, strict=True)]

    _write_lines(path, _format_lines(labels, format_suffixes))


def _write_lines(path: Path | str, lines: Iterable[str]) -> None:
    with write_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(lines)


def _format_lines(table: Detections | Labels, format_suffixes: Callable[[slice], Sequence[str]]) -> Iterator[str]:
    ids = torch.where(table.tracks == UNTRACKED, -1, table.tracks + 1)
    for start in range(0, len(table), _CHUNK_ROWS):
        rows = slice(start, start + _CHUNK_ROWS)
        columns = table.frames[rows].tolist(), ids[rows].tolist(), to_xywh(table.boxes[rows], 1).tolist()
        for frame, track, (left, top, width, height), suffix in zip(*columns, format_suffixes(rows), strict=True):
            yield f"{frame + 1},{track},{left},{top},{width},{height},{suffix}\n"
