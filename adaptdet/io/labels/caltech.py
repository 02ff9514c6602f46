"""The Caltech benchmark's files: .vbb labels and result tables, both in pixels counted from 1."""

import math
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from adaptdet.boxes import Detections
from adaptdet.io.labels.delimited import read_table
from adaptdet.io.labels.parsing import MAX_TABLE_BYTES, guard_parsing
from adaptdet.io.labels.table import Label, Labels, build_labels, check_frame_numbers, validate_boxes, xywh_to_corners

_CLASSES = {"person", "person?", "people", "ignore"}


def read_vbb(path: Path) -> Labels:
    """Read a Caltech annotation file."""
    from scipy.io.matlab import MatReadError, loadmat

    with guard_parsing(path, "a Caltech .vbb file"), path.open("rb") as file:
        try:
            annotation = loadmat(file, variable_names=["A"])["A"][0, 0]
        except (MatReadError, NotImplementedError, zlib.error) as error:
            raise ValueError(str(error)) from None
        classes = ["".join(name.ravel()) for name in annotation["objLbl"].ravel()]
        rows = []
        visibility = []
        for frame, objects in enumerate(annotation["objLists"].ravel()):
            for person in objects.ravel():
                track = int(person["id"].item()) - 1
                full_box = person["pos"].ravel().tolist()
                if classes[track] in _CLASSES:
                    rows.append(Label(frame, xywh_to_corners(*full_box), track, classes[track] != "person"))
                    visibility.append(_compute_visibility(full_box, person["posv"].ravel().tolist()))
        labels = build_labels(rows, path, range(int(annotation["nFrame"].item())), origin=1)
    return replace(labels, visibility=torch.tensor(visibility, dtype=torch.float64))


def _compute_visibility(full_box: list[float], visible_box: list[float]) -> float:
    """Return the visible fraction, or infinity without a visible box, which the benchmark reads as unoccluded."""
    if not any(visible_box) or not full_box[2] * full_box[3]:
        return math.inf
    return visible_box[2] * visible_box[3] / (full_box[2] * full_box[3])


def read_caltech_results(path: Path | str) -> Detections:
    """Read rows of frame, left, top, width, height and score."""
    path = Path(path)
    with guard_parsing(path, "a Caltech result file (frame, left, top, width, height, score)", MAX_TABLE_BYTES):
        rows = read_table(path, 6)
        if rows.shape[1] != 6:
            raise ValueError(f"it has {rows.shape[1]} columns")
    check_frame_numbers(rows[:, 0], path, first=1)
    boxes = validate_boxes(np.hstack([rows[:, 1:3], rows[:, 1:3] + rows[:, 3:5]]), path, origin=1)
    return Detections.of(boxes, torch.from_numpy(rows[:, 5]), torch.from_numpy(rows[:, 0]).long() - 1)
