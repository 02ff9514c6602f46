"""The Caltech benchmark's protocol: which labels must be found, which are ignored, and which detections count."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from adaptdet.boxes import Detections
from adaptdet.evaluation.curves import Evaluation
from adaptdet.evaluation.matching import match_to_labels, to_corner_boxes, to_scoring_boxes
from adaptdet.io.labels.table import Labels
from adaptdet_runtime.errors import InputError

HEIGHT_MARGIN = 1.25  # A detection this factor outside the height range may still match a person inside it.


@dataclass(frozen=True)
class Protocol:
    """Labels outside these limits become ignore regions."""

    heights: tuple[float, float] = (50, math.inf)  # The upper end is excluded.
    visibility: tuple[float, float] = (0.65, math.inf)  # Both ends are included.
    bounds: tuple[float, float, float, float] | None = None  # x1, y1, x2, y2, in pixels counted from 1
    reshape_ignored: bool = True  # Whether ignore regions get the standard aspect ratio too
    later_wins_ties: bool = False  # Which of two labels a detection matches when it overlaps both equally

    def __post_init__(self) -> None:
        if not 0 <= self.heights[0] < self.heights[1]:
            raise InputError(f"heights must be an increasing range from 0 or more, but is {self.heights}.")

    def __str__(self) -> str:
        min_height, max_height = self.heights
        min_visibility, max_visibility = self.visibility
        height = f"at least {min_height:g}" if max_height == math.inf else f"{min_height:g} to {max_height:g}"
        if min_visibility >= 1:
            visibility = "wholly"
        elif max_visibility == math.inf:
            visibility = f"at least {min_visibility:.0%}"
        else:
            visibility = f"{min_visibility:.0%} to {max_visibility:.0%}"
        return f"people {height} px tall and {visibility} visible{', clear of the border' if self.bounds else ''}"

    def find_ignored(self, labels: Labels) -> np.ndarray:
        """Return an (N,) mask of the labels that need not be found."""
        left, top, width, height = to_scoring_boxes(labels.boxes).T
        visibility = math.inf if labels.visibility is None else labels.visibility.cpu().numpy()
        is_required = (self.heights[0] <= height) & (height < self.heights[1])
        is_required &= (self.visibility[0] <= visibility) & (visibility <= self.visibility[1])
        if self.bounds:
            x1, y1, x2, y2 = self.bounds
            is_required &= (left >= x1) & (top >= y1) & (left + width <= x2) & (top + height <= y2)
        return labels.ignored.cpu().numpy() | ~is_required

    def evaluate(self, detections: Detections, labels: Labels, frames: Sequence[int] | None = None) -> Evaluation:
        """Score detections on the 0-based `frames`, by default all that are labelled.

        Raises:
            InputError: if those frames hold no label that must be found.
        """
        frame_count, is_scored = labels.select_scored_frames(frames)
        label_frames = labels.frames.cpu().numpy()
        is_ignored = self.find_ignored(labels)
        person_count = int((is_scored(label_frames) & ~is_ignored).sum())
        if not person_count:
            raise InputError(
                f"The {frame_count} frames scored in {labels.source} hold no {self}, so there is no miss rate."
            )

        xywh = to_scoring_boxes(detections.boxes)
        box_frames = detections.frames.cpu().numpy()
        scores = detections.scores.detach().float().cpu().numpy()
        is_in_range = (xywh[:, 3] >= self.heights[0] / HEIGHT_MARGIN) & (xywh[:, 3] < self.heights[1] * HEIGHT_MARGIN)
        rows = np.flatnonzero(is_in_range & is_scored(box_frames))
        rows = rows[np.argsort(-scores[rows], kind="stable")]

        is_area = labels.ignored.cpu().numpy() & labels.regions
        label_boxes = to_corner_boxes(to_scoring_boxes(labels.boxes), (self.reshape_ignored | ~is_ignored) & ~is_area)
        step = -1 if self.later_wins_ties else 1
        outcomes = match_to_labels(
            to_corner_boxes(xywh[rows]), box_frames[rows], label_boxes[::step], label_frames[::step], is_ignored[::step]
        )
        return Evaluation.from_outcomes(outcomes, scores[rows], person_count, frame_count, str(self))


def evaluate(
    detections: Detections, labels: Labels, frames: Sequence[int] | None = None, min_height: float = 50
) -> Evaluation:
    """Score detections by the Caltech protocol, without its image border.

    Args:
        detections: include the low scores, to get a whole curve.
        labels: the ground truth.
        frames: the 0-based frames to score. Default: all that are labelled.
        min_height: shorter people become ignore regions.

    Raises:
        InputError: if the frames hold no label that must be found.
    """
    return Protocol(heights=(min_height, math.inf)).evaluate(detections, labels, frames)
