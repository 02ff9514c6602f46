"""`adaptdet evaluate`: score a detection file against a label file."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from adaptdet.evaluation import Protocol
from adaptdet.evaluation.any_pose import AnyPoseProtocol, compute_coco_metrics
from adaptdet.evaluation.identities import compute_identity_metrics
from adaptdet.io.labels import Labels, read_detections, read_labels
from adaptdet.io.labels.delimited import read_table
from adaptdet.io.labels.parsing import guard_parsing
from adaptdet.pipeline.inputs import parse_frame_range
from adaptdet_runtime.errors import InputError, check_range
from adaptdet_runtime.video.sources import read_sequence_info

DEFAULT_MIN_HEIGHT = 50
UNLABELLED_PEOPLE_FILE = "unlabelled-people.csv"
METRIC_TITLES = {
    "miss_rate": "miss rate",
    "average_precision": "AP",
    "miss_at_1_fppi": "miss at 1 FPPI",
    "recall_at_precision_90": "recall at precision 90",
    "best_f1": "best F1",
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
    "coco_ap": "COCO AP",
    "coco_ap50": "COCO AP at 0.5",
    "coco_ap75": "COCO AP at 0.75",
    "mota": "MOTA",
    "idf1": "IDF1",
}


def score_files(
    detections_path: Path,
    labels_path: Path,
    frame_range: str | None,
    rules: str,
    min_height: float | None,
    frame_size: tuple[int, int] | None,
    threshold: float | None,
    track_threshold: float | None,
) -> dict[str, Any]:
    """Compute the metrics of `adaptdet evaluate`.

    Args:
        detections_path, labels_path: the files to compare.
        frame_range: FIRST:LAST. Default: every labelled frame.
        rules: "caltech", "any-pose" or "coco".
        min_height: of the people to find, in pixels.
        frame_size: (width, height), for "any-pose". Default: from the sequence's seqinfo.ini.
        threshold: adds the precision, recall and F1 at this score.
        track_threshold: adds MOTA and IDF1 for the boxes with at least this score.

    Returns:
        The metrics in percent, the counts `people` and `frames`, and `subset`, which describes who was scored.

    Raises:
        InputError: if a file is invalid, or an argument does not apply to `rules`.
    """
    check_range("--min-height", min_height, 0)
    check_range("--threshold", threshold, -math.inf)
    check_range("--tracks-above", track_threshold, -math.inf)
    if rules != "any-pose" and frame_size:
        raise InputError("--size is only for --rules any-pose.")
    labels = read_labels(labels_path)
    detections = read_detections(detections_path)
    frames = _select_frames(labels, frame_range)
    if rules == "coco":
        if (min_height, threshold, track_threshold) != (None, None, None):
            raise InputError("--rules coco scores every person and every box, so it takes no other limits.")
        return compute_coco_metrics(detections, labels, frames) | {"subset": "people of any size"}

    upright_min_height = DEFAULT_MIN_HEIGHT if min_height is None else min_height
    protocol: Protocol | AnyPoseProtocol = Protocol(heights=(upright_min_height, math.inf))
    if rules == "any-pose":
        sequence_directory = labels_path if labels_path.is_dir() else labels_path.absolute().parent.parent
        protocol = _build_any_pose_protocol(sequence_directory, frame_size, min_height)
        labels = _add_unlabelled_people(labels, sequence_directory / UNLABELLED_PEOPLE_FILE, detections.frames.unique())
    evaluation = protocol.evaluate(detections, labels, frames)
    metrics = evaluation.figures()
    if threshold is not None:
        metrics |= evaluation.compute_operating_point(threshold)
    if rules == "any-pose":
        metrics["best_f1"] = round(evaluation.best_f1, 2)
    if track_threshold is not None:
        metrics |= compute_identity_metrics(detections.above(track_threshold), labels, frames, upright_min_height)
    return metrics | {"subset": evaluation.subset}


def _select_frames(labels: Labels, frame_range: str | None) -> Sequence[int]:
    numbers = labels.numbers
    if frame_range is None or not numbers:
        return numbers
    requested = parse_frame_range(frame_range, range(numbers[0], numbers[-1] + 1))
    if labels.annotated is None:  # The file does not record which frames are labelled, so the range defines them.
        return requested
    if isinstance(numbers, range) and numbers.step == 1:
        return requested[bisect_left(requested, numbers.start) : bisect_left(requested, numbers.stop)]
    return [number for number in numbers if number in requested]


def _build_any_pose_protocol(
    sequence_directory: Path, frame_size: tuple[int, int] | None, min_size: float | None
) -> AnyPoseProtocol:
    sequence_info = read_sequence_info(sequence_directory)
    frame_size = frame_size or sequence_info.size
    if not frame_size:
        raise InputError(
            "These rules need the frame's size. Give --size WxH, or labels in a sequence with a seqinfo.ini."
        )
    if min_size is None:
        min_size = sequence_info.min_size or DEFAULT_MIN_HEIGHT
    return AnyPoseProtocol(frame_size, min_size)


def _add_unlabelled_people(labels: Labels, path: Path, frames: Tensor) -> Labels:
    """Add an ignore region to each of `frames` for each row (left, top, width, height) of `path`, if that exists."""
    if not path.is_file():
        return labels
    with guard_parsing(path, "a table of boxes"):
        xywh = torch.from_numpy(read_table(path, 4)).float()
    boxes = (torch.cat([xywh[:, :2], xywh[:, :2] + xywh[:, 2:4]], 1) - 1).repeat(len(frames), 1)
    numbers = frames.repeat_interleave(len(xywh))
    ignore_regions = Labels(boxes, numbers, torch.full_like(numbers, -1), torch.ones_like(numbers).bool())
    return replace(Labels.cat([labels, ignore_regions]), annotated=labels.annotated, source=labels.source)
