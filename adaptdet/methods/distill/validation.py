"""Compare the student with the pseudo-labels of held-out frames, and calibrate its scores and threshold there.

These metrics measure agreement with the teacher and its tracks. They are not accuracy, which needs ground truth.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from adaptdet.boxes import Detections, compute_max_overlaps, compute_person_iou, match_detections
from adaptdet.pseudolabels import LabelKind, PseudoLabels
from adaptdet_runtime.geometry import compute_ioa, compute_sizes

MATCH_OVERLAP = 0.5
THRESHOLDS = np.arange(36, 55) / 100  # Pseudo-labels ignore doubtful boxes, so they cannot rank lower thresholds.
F1_TOLERANCE = 0.015
MIN_THRESHOLD = 0.1
PLATT_SLOPES = torch.linspace(1, 2, 11)  # A steeper slope would claim more certainty than pseudo-labels can support.


@dataclass(frozen=True, eq=False)
class Matches:
    """A detector's boxes, matched to the pseudo-labels of some frames."""

    true_positive_scores: Tensor
    false_positive_scores: Tensor
    positive_count: int
    frame_count: int

    @classmethod
    def from_detections(cls, detections: Detections, labels: PseudoLabels, min_size: float = 0) -> Self:
        """Match greedily by score. Boxes on ignored labels do not count, nor does anything under `min_size` pixels."""
        detections = detections.select_frames([*labels.complete.tolist(), *labels.frames.tolist()])
        detections = detections[detections.scores.argsort(descending=True, stable=True)]
        is_small = compute_sizes(labels.positives.boxes) < min_size
        positives = labels.positives[~is_small]
        matched_rows, _ = match_detections(detections, positives, MATCH_OVERLAP, compute_person_iou, by_row=True)
        is_matched = torch.zeros(len(detections), dtype=torch.bool).index_fill(0, matched_rows, True)
        ignored = Detections.cat([labels.to_detections(LabelKind.IGNORED), labels.positives[is_small]])
        is_ignored = compute_max_overlaps(detections, ignored, compute_ioa) >= MATCH_OVERLAP
        is_on_negative = compute_max_overlaps(detections, labels.to_detections(LabelKind.NEGATIVE)) >= MATCH_OVERLAP
        is_labelled = torch.isin(detections.frames, labels.complete) | is_on_negative
        is_false = ~is_matched & ~is_ignored & is_labelled & (compute_sizes(detections.boxes) >= min_size)
        return cls(detections.scores[is_matched], detections.scores[is_false], len(positives), len(labels.complete))

    def compute_f1(self, threshold: float = -np.inf) -> float:
        """Return the F1 at `threshold`, from 0 to 1. With no positive and no detection, it is 1."""
        true_count = int((self.true_positive_scores >= threshold).sum())
        false_count = int((self.false_positive_scores >= threshold).sum())
        denominator = self.positive_count + true_count + false_count
        return 2 * true_count / denominator if denominator else 1.0

    def find_f1_threshold(self) -> float:
        """Return the lowest threshold within F1_TOLERANCE of the best, because people in later footage score lower."""
        f1_scores = np.array([self.compute_f1(threshold) for threshold in THRESHOLDS])
        return float(THRESHOLDS[f1_scores >= f1_scores.max() - F1_TOLERANCE][0])

    def find_fppi_threshold(self, max_fppi: float) -> float:
        """Return the lowest threshold that gives at most `max_fppi` false positives per image."""
        allowed_count = int(max_fppi * self.frame_count)
        scores = self.false_positive_scores.sort(descending=True).values
        threshold = float(scores[allowed_count]) + 1e-3 if allowed_count < len(scores) else 0
        return min(max(threshold, MIN_THRESHOLD), 1)

    def fit_platt_scaling(self) -> tuple[float, float]:
        """Return the maximum-likelihood slope, and the offset that maps `find_f1_threshold` to a probability of 0.5."""
        boundary = float(torch.tensor(self.find_f1_threshold()).logit())
        margins = torch.cat(
            [self.true_positive_scores.logit(1e-6) - boundary, boundary - self.false_positive_scores.logit(1e-6)]
        )
        slope = float(PLATT_SLOPES[F.softplus(-PLATT_SLOPES[:, None] * margins).sum(1).argmin()])
        return slope, -slope * boundary


@dataclass(frozen=True)
class Validation:
    """The saved network's metrics on the held-out frames. The field names are keys of metrics.json.

    Ratios are from 0 to 1, and None where the denominator is 0.
    """

    frames: int
    people: int  # The number of positive pseudo-labels in those frames
    student_f1: float  # Against all those pseudo-labels
    key_frames: int  # The number of held-out frames that the teacher saw
    teacher_people: int  # The number of the teacher's positives in those key frames...
    found_by_student: float | None  # ...and the student's recall of them.
    student_key_f1: float | None  # Against the pseudo-labels of those key frames...
    teacher_key_f1: float | None  # ...which favour the teacher, because they derive from it.

    @property
    def is_teacher_better(self) -> bool:
        """Whether the student's F1 is lower by more than the teacher's bias and the sampling noise."""
        if self.student_key_f1 is None or self.teacher_key_f1 is None or not self.teacher_people:
            return False
        return self.teacher_key_f1 - self.student_key_f1 > 0.08 + 0.4 / self.teacher_people**0.5

    @classmethod
    def from_detections(
        cls,
        detections: Detections,
        labels: PseudoLabels,
        teacher_positives: Detections,
        key_frames: list[int],
        min_size: float,
    ) -> Self:
        """Score the student's thresholded `detections` against held-out `labels`, from `min_size` pixels up."""
        matches = Matches.from_detections(detections, labels, min_size)
        key_labels = labels.select_frames(key_frames)
        positives = teacher_positives.select_frames(key_labels.complete.tolist())
        positives = positives[compute_sizes(positives.boxes) >= min_size]
        recalled_rows, _ = match_detections(detections, positives, MATCH_OVERLAP, compute_person_iou)
        student_f1, teacher_f1 = (
            Matches.from_detections(boxes, key_labels, min_size).compute_f1() if len(key_labels.complete) else None
            for boxes in (detections, positives)
        )
        return cls(
            frames=matches.frame_count,
            people=matches.positive_count,
            student_f1=matches.compute_f1(),
            key_frames=len(key_labels.complete),
            teacher_people=len(positives),
            found_by_student=len(recalled_rows) / len(positives) if len(positives) else None,
            student_key_f1=student_f1,
            teacher_key_f1=teacher_f1,
        )
