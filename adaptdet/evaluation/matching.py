"""Greedy matching of detections to labels, frame by frame. Every protocol scores through it."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from adaptdet.boxes import PERSON_ASPECT, Detections, compute_max_overlaps, set_aspect_ratio
from adaptdet.io.labels.table import Labels, to_xywh
from adaptdet_runtime.geometry import compute_ioa, compute_iou, match_greedy

TRUE_POSITIVE = 1
FALSE_POSITIVE = 0
IGNORED = -1
MIN_OVERLAP = 0.5

OverlapFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]  # From (N, 1, 4) boxes and (M, 4) labels to (N, M)


def to_scoring_boxes(boxes: Tensor) -> np.ndarray:
    """Convert (N, 4) corners to float64 left, top, width and height as a MOT file stores them, so both score alike."""
    return to_xywh(boxes, origin=1).numpy()


def to_corner_boxes(xywh: np.ndarray, standard_aspect: np.ndarray | bool = True) -> np.ndarray:
    """Convert (N, 4) left, top, width and height to corners. Where `standard_aspect`, use `PERSON_ASPECT`."""
    left, top, width, height = xywh.T
    centre = left + width / 2
    half_width = np.where(standard_aspect, PERSON_ASPECT * height, width) / 2
    return np.stack([centre - half_width, top, centre + half_width, top + height], 1)


def match_to_labels(
    boxes: np.ndarray,
    frames: np.ndarray,
    label_boxes: np.ndarray,
    label_frames: np.ndarray,
    is_ignored: np.ndarray,
    compute_overlap: OverlapFunction = compute_iou,
    compute_ignore_overlap: OverlapFunction = compute_ioa,
    min_overlap: float = MIN_OVERLAP,
) -> np.ndarray:
    """Match each box to the unmatched label that it overlaps most, or else to any ignore region.

    Args:
        boxes: (N, 4) corners, in descending order of score.
        frames: (N,) their frame numbers.
        label_boxes: (M, 4) corners.
        label_frames: (M,) their frame numbers.
        is_ignored: (M,) whether each label is an ignore region.
        compute_overlap: the overlap with the other labels.
        compute_ignore_overlap: the overlap with ignore regions.
        min_overlap: the overlap that either kind of match needs.

    Returns:
        (N,) `TRUE_POSITIVE`, `FALSE_POSITIVE` or `IGNORED`.
    """
    outcomes = np.full(len(boxes), FALSE_POSITIVE)
    numbers = np.intersect1d(frames, label_frames)
    for rows, label_rows in zip(_group_rows(frames, numbers), _group_rows(label_frames, numbers), strict=True):
        ignore_regions = label_boxes[label_rows[is_ignored[label_rows]]]
        if len(ignore_regions):
            outcomes[rows[(compute_ignore_overlap(boxes[rows, None], ignore_regions) >= min_overlap).any(1)]] = IGNORED
        overlaps = compute_overlap(boxes[rows, None], label_boxes[label_rows[~is_ignored[label_rows]]])
        matched_indices, _ = match_greedy(overlaps, min_overlap, by_row=True)
        outcomes[rows[matched_indices]] = TRUE_POSITIVE
    return outcomes


def best_overlaps(boxes: Detections, labels: Labels) -> Tensor:
    """Return (N,) each box's highest IoU with any label in its frame, even an ignored one, at the standard aspect."""
    references = Detections.of(labels.boxes, torch.ones(len(labels)), labels.frames)
    return compute_max_overlaps(
        boxes, references, lambda first, second: compute_iou(set_aspect_ratio(first), set_aspect_ratio(second))
    )


def _group_rows(frames: np.ndarray, numbers: np.ndarray) -> list[np.ndarray]:
    """Return the ascending row indices of each of the frame `numbers`."""
    order = frames.argsort(kind="stable")
    starts = frames[order].searchsorted(numbers, "left")
    stops = frames[order].searchsorted(numbers, "right")
    return [order[start:stop] for start, stop in zip(starts, stops, strict=True)]
