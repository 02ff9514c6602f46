"""A protocol for any pose and any view, and COCO's average precision, which also rewards tight boxes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from adaptdet.boxes import Detections, compute_person_iou
from adaptdet.evaluation.curves import Evaluation, compute_envelope
from adaptdet.evaluation.matching import FALSE_POSITIVE, IGNORED, match_to_labels, to_corner_boxes, to_scoring_boxes
from adaptdet.io.labels.table import Labels
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.geometry import compute_areas, compute_ioa, compute_sizes

MIN_VISIBILITY = 0.65
MIN_FRACTION_IN_FRAME = 0.5
SIZE_MARGIN = 1.25  # A detection this factor below the size limit may still match a person above it.
BORDER_FRACTION = 0.01  # Of the frame's height
COCO_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
COCO_RECALL_POINTS = np.linspace(0, 1, 101)
COCO_MAX_BOXES_PER_FRAME = 100


@dataclass(frozen=True)
class AnyPoseProtocol:
    """Boxes are clipped to the frame, and a person's size is the longer side of their box.

    A false positive that touches the frame's border is ignored, because data sets label people there inconsistently.
    """

    frame_size: tuple[int, int]  # Width and height
    min_size: float = 50

    def __str__(self) -> str:
        return f"people in any pose, at least {self.min_size:g} px long"

    def find_ignored(self, labels: Labels) -> np.ndarray:
        """Return an (N,) mask of the labels that need not be found."""
        boxes = _round_boxes(labels.boxes)
        clipped_boxes = boxes.clip(0, self.frame_size * 2)
        is_occluded = False if labels.visibility is None else labels.visibility.numpy() < MIN_VISIBILITY
        is_truncated = compute_areas(clipped_boxes) < MIN_FRACTION_IN_FRAME * compute_areas(boxes)
        return labels.ignored.numpy() | is_occluded | is_truncated | (compute_sizes(clipped_boxes) < self.min_size)

    def evaluate(self, detections: Detections, labels: Labels, frames: Sequence[int] | None = None) -> Evaluation:
        """Score detections on the 0-based `frames`, by default all that are labelled.

        Raises:
            InputError: if those frames hold no label that must be found.
        """
        is_ignored = self.find_ignored(labels)
        detections, person_count, frame_count = _select_scored(detections, labels, is_ignored, frames, str(self))
        limits = np.array(self.frame_size * 2)
        boxes = _round_boxes(detections.boxes).clip(0, limits)
        outcomes = match_to_labels(
            boxes,
            detections.frames.numpy(),
            _round_boxes(labels.boxes).clip(0, limits),
            labels.frames.numpy(),
            is_ignored,
            _compute_overlap,
            _compute_ignore_overlap,
        )
        is_at_border = (np.minimum(boxes, limits - boxes) <= BORDER_FRACTION * self.frame_size[1]).any(1)
        is_too_small = compute_sizes(boxes) < self.min_size / SIZE_MARGIN
        outcomes[(outcomes == FALSE_POSITIVE) & (is_at_border | is_too_small)] = IGNORED
        return Evaluation.from_outcomes(outcomes, detections.scores.numpy(), person_count, frame_count, str(self))


def compute_coco_metrics(
    detections: Detections, labels: Labels, frames: Sequence[int] | None = None
) -> dict[str, float]:
    """Compute COCO's AP for people of all sizes. The arguments and errors are those of `AnyPoseProtocol.evaluate`.

    Returns:
        "coco_ap" over IoUs from 0.5 to 0.95, "coco_ap50" and "coco_ap75" in percent, and the counts "people" and
        "frames".
    """
    is_ignored = labels.ignored.numpy()
    detections, person_count, frame_count = _select_scored(detections, labels, is_ignored, frames, "people")
    if len(detections):
        best_rows = torch.cat([rows[:COCO_MAX_BOXES_PER_FRAME] for _, rows in detections.group_by_frame()])
        detections = detections[best_rows.sort().values]
    boxes = _round_boxes(detections.boxes)
    label_boxes = _round_boxes(labels.boxes)
    precisions = []
    for min_iou in COCO_IOU_THRESHOLDS:
        outcomes = match_to_labels(
            boxes, detections.frames.numpy(), label_boxes, labels.frames.numpy(), is_ignored, min_overlap=min_iou
        )
        curves = Evaluation.from_outcomes(outcomes, detections.scores.numpy(), person_count, frame_count, "people")
        envelope = np.append(compute_envelope(curves.precision), 0)
        precisions.append(envelope[curves.recall.searchsorted(COCO_RECALL_POINTS)].mean())
    fractions = {"coco_ap": np.mean(precisions), "coco_ap50": precisions[0], "coco_ap75": precisions[5]}
    metrics = {name: round(100 * float(fraction), 2) for name, fraction in fractions.items()}
    return metrics | {"people": person_count, "frames": frame_count}


def _round_boxes(boxes: Tensor) -> np.ndarray:
    """Return (N, 4) 0-based corners at the precision of a MOT file."""
    return to_corner_boxes(to_scoring_boxes(boxes), standard_aspect=False) - 1


def _compute_overlap(boxes: np.ndarray, label_boxes: np.ndarray) -> np.ndarray:
    return compute_person_iou(torch.from_numpy(boxes), torch.from_numpy(label_boxes)).numpy()


def _compute_ignore_overlap(boxes: np.ndarray, label_boxes: np.ndarray) -> np.ndarray:
    return np.maximum(_compute_overlap(boxes, label_boxes), compute_ioa(boxes, label_boxes))


def _select_scored(
    detections: Detections, labels: Labels, is_ignored: np.ndarray, frames: Sequence[int] | None, subset: str
) -> tuple[Detections, int, int]:
    """Return the detections in the scored frames by descending score, the number of people, and that of frames."""
    frame_count, is_scored = labels.select_scored_frames(frames)
    person_count = int((is_scored(labels.frames.numpy()) & ~is_ignored).sum())
    if not person_count:
        raise InputError(
            f"The {frame_count} frames scored in {labels.source} hold no {subset}, so there is nothing to find."
        )
    detections = detections.to("cpu")
    detections = detections[is_scored(detections.frames.numpy())]
    return detections[detections.scores.argsort(descending=True, stable=True)], person_count, frame_count
