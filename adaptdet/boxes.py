"""Detections as columns of tensors, and the geometry of boxes (x1, y1, x2, y2 along the last axis)."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from adaptdet.jit import compile_kernel
from adaptdet.transfer import upload
from adaptdet_runtime.geometry import (
    compute_centres,
    compute_heights,
    compute_iou,
    compute_side_lengths,
    match_greedy,
)

PERSON_ASPECT = 0.41  # Width over height of a walking person, as in the Caltech benchmark.
UPRIGHT_ASPECT = 0.6  # A box with a smaller aspect ratio shows an upright person.
UNTRACKED = -1
WEAK_MARGIN = 0.03  # The probability that maps to an SVM margin of -1
CONFIDENT_MARGIN = 0.8  # The probability that maps to an SVM margin of 1

Number = TypeVar("Number", float, Tensor)
OverlapMeasure = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Detections:
    """N boxes from one video. N may be 0. A mask, a slice or a row index selects from every column.

    Example:
        >>> detections = Detections.of(torch.tensor([[0.0, 0, 20, 50], [90, 0, 110, 50]]), torch.tensor([0.9, 0.2]))
        >>> len(detections.above(0.5)), detections[1].boxes.tolist()
        (1, [[90.0, 0.0, 110.0, 50.0]])
    """

    boxes: Tensor  # (N, 4) float32: x1, y1, x2, y2 in 0-based pixels of the source frame
    scores: Tensor  # (N,) float32 confidence; higher is more confident
    frames: Tensor  # (N,) int64, 0-based
    tracks: Tensor  # (N,) int64, 0-based, or UNTRACKED
    probabilities: bool = False  # Whether the scores are probabilities. Otherwise they are SVM margins.

    def __post_init__(self) -> None:
        count = len(self.scores)
        if self.boxes.shape != (count, 4) or self.frames.shape != (count,) or self.tracks.shape != (count,):
            shapes = [tuple(column.shape) for column in self.get_columns().values()]
            raise ValueError(f"Detections need columns of shapes (N, 4), (N,), (N,) and (N,), but got {shapes}.")

    @classmethod
    def of(cls, boxes: Tensor, scores: Tensor, frames: Tensor | int = 0) -> "Detections":
        """Build untracked detections from (N, 4) `boxes`, (N,) `scores`, and one frame number or (N,) of them."""
        tracks = torch.full_like(scores, UNTRACKED, dtype=torch.int64)
        numbers = torch.full_like(tracks, frames) if isinstance(frames, int) else torch.zeros_like(tracks) + frames
        return cls(boxes.float(), scores.float(), numbers, tracks)

    @classmethod
    def empty(cls, device: torch.device | str = "cpu") -> "Detections":
        """Return detections with no rows."""
        return cls.of(torch.empty(0, 4, device=device), torch.empty(0, device=device))

    @classmethod
    def cat(cls, parts: Iterable["Detections"]) -> "Detections":
        """Concatenate the rows of `parts`, whose scores must be all margins or all probabilities."""
        parts = list(parts)
        if not parts:
            return cls.empty()
        columns = {name: torch.cat([getattr(part, name) for part in parts]) for name in parts[0].get_columns()}
        return cls(**columns, probabilities=any(part.probabilities for part in parts))

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: Tensor | np.ndarray | slice | int) -> "Detections":
        if not isinstance(rows, slice | list) and np.ndim(rows) == 0:
            row = range(len(self))[int(rows)]
            rows = slice(row, row + 1)
        return Detections(self.boxes[rows], self.scores[rows], self.frames[rows], self.tracks[rows], self.probabilities)

    def __iter__(self) -> Iterator["Detections"]:
        return (self[row] for row in range(len(self)))

    def get_columns(self) -> dict[str, Tensor]:
        """Return the four tensors by name."""
        return {"boxes": self.boxes, "scores": self.scores, "frames": self.frames, "tracks": self.tracks}

    def to(self, device: torch.device | str) -> "Detections":
        """Return the detections on `device`. From a GPU to the CPU, all columns take one transfer."""
        device = torch.device(device)
        columns = list(self.get_columns().values())
        if self.scores.is_cuda and device.type == "cpu":
            table = torch.column_stack([column.double() for column in columns]).cpu()
            parts = zip((table[:, :4], *table[:, 4:].unbind(1)), columns, strict=True)
            columns = [values.to(column.dtype).contiguous() for values, column in parts]
        boxes, scores, frames, tracks = (upload(column, device) for column in columns)
        return Detections(boxes, scores, frames, tracks, self.probabilities)

    def as_margins(self) -> "Detections":
        """Convert the scores to SVM margins, in which mining's costs are stated."""
        if not self.probabilities:
            return self
        return replace(self, scores=probability_to_margin(self.scores), probabilities=False)

    def as_probabilities(self) -> "Detections":
        """Convert the scores to the range 0 to 1. A margin of -0.5, the DPM's threshold, becomes 0.5."""
        return self if self.probabilities else replace(self, scores=(4 * self.scores + 2).sigmoid(), probabilities=True)

    def select_frames(self, numbers: Iterable[int]) -> "Detections":
        """Return the rows whose frame is in `numbers`."""
        return self[torch.isin(self.frames, self.frames.new_tensor(list(numbers)))]

    def with_frame_number(self, frame: int) -> "Detections":
        """Return a copy in which every row has this frame number."""
        return replace(self, frames=torch.full_like(self.frames, frame))

    def above(self, threshold: float) -> "Detections":
        """Return the rows whose score is at least `threshold`."""
        return self[self.scores >= threshold]

    def group_by_frame(self) -> Iterator[tuple[int, Tensor]]:
        """Yield the number and the row indices of each frame that has boxes, in ascending order."""
        return _group_rows(self.frames, self.frames.argsort(stable=True))

    def group_by_track(self) -> Iterator[tuple[int, Tensor]]:
        """Yield each track's number and its row indices in frame order. Untracked rows are omitted."""
        order = self.frames.argsort(stable=True)
        order = order[self.tracks[order] != UNTRACKED]
        return _group_rows(self.tracks, order[self.tracks[order].argsort(stable=True)])


def _group_rows(keys: Tensor, order: Tensor) -> Iterator[tuple[int, Tensor]]:
    values, counts = keys[order].unique_consecutive(return_counts=True)
    return zip(values.tolist(), order.split(counts.tolist()) if len(order) else (), strict=True)


def probability_to_margin(probability: Number) -> Number:
    """Convert a probability to the SVM margin that mining uses for it."""
    return 2 * (probability - WEAK_MARGIN) / (CONFIDENT_MARGIN - WEAK_MARGIN) - 1


def _iterate_frame_overlaps(
    detections: Detections, others: Detections, measure: OverlapMeasure
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield both row indices and the overlap matrix of each frame in which both sets have boxes."""
    other_rows = dict(others.group_by_frame())
    for number, rows in detections.group_by_frame():
        if number in other_rows:
            yield rows, other_rows[number], measure(detections.boxes[rows, None], others.boxes[other_rows[number]])


def compute_max_overlaps(detections: Detections, others: Detections, measure: OverlapMeasure = compute_iou) -> Tensor:
    """Return (N,) each detection's maximum overlap with `others` in its frame, or 0 if that frame has none."""
    max_overlaps = torch.zeros_like(detections.scores)
    for rows, _, overlaps in _iterate_frame_overlaps(detections, others, measure):
        max_overlaps[rows] = overlaps.amax(1)
    return max_overlaps


def match_detections(
    detections: Detections,
    others: Detections,
    min_overlap: float,
    measure: OverlapMeasure = compute_iou,
    by_row: bool = False,
) -> tuple[Tensor, Tensor]:
    """Match the boxes of each frame one to one with `match_greedy`.

    Args:
        min_overlap: the value of `measure` below which no pair is matched.
        by_row: let each row of `detections` choose in turn. Otherwise the best pairs are matched first.

    Returns:
        The matched row indices of `detections` and of `others`.
    """
    pairs = [(detections.frames[:0], detections.frames[:0])]
    for rows, other_rows, overlaps in _iterate_frame_overlaps(detections, others, measure):
        indices, other_indices = match_greedy(overlaps.cpu().numpy(), min_overlap, by_row)
        pairs.append((rows[indices], other_rows[other_indices]))
    return torch.cat([rows for rows, _ in pairs]), torch.cat([other_rows for _, other_rows in pairs])


def compute_person_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the broadcast IoU, ignoring the width of upright boxes: detectors disagree about arms and stride."""
    is_upright = compute_side_lengths(second)[..., 0] < UPRIGHT_ASPECT * compute_heights(second)
    standardised_iou = compute_iou(set_aspect_ratio(first), set_aspect_ratio(second))
    return compute_iou(first, second).maximum(is_upright * standardised_iou)


def make_person_boxes(centre: Tensor, height: Tensor, aspect: Tensor | float = PERSON_ASPECT) -> Tensor:
    """Return (..., 4) boxes from (..., 2) centres and (...,) heights."""
    half_sides = torch.stack([height * aspect, height], -1) / 2
    return torch.cat([centre - half_sides, centre + half_sides], -1)


def set_aspect_ratio(boxes: Tensor, aspect: float = PERSON_ASPECT) -> Tensor:
    """Return (..., 4) boxes with the same centres and heights, and a width of `aspect` times the height."""
    return make_person_boxes(compute_centres(boxes), compute_heights(boxes), aspect)


def clip_boxes(boxes: Tensor, width: int, height: int) -> Tensor:
    """Return (..., 4) boxes clipped to a frame of this size."""
    return boxes.clamp(min=0).minimum(upload([width, height, width, height], boxes.device, boxes.dtype))


def suppress_non_maxima(boxes: Tensor, scores: Tensor, overlap: float, of_smaller: bool = False) -> Tensor:
    """Run the papers' greedy NMS on one image's boxes, on the host. `nms.suppress_batch` is its twin for a GPU.

    Args:
        boxes: (N, 4)
        scores: (N,)
        overlap: a box is suppressed when a better survivor covers more than this fraction of its area, which is
            voc-release5's rule.
        of_smaller: take the fraction of the smaller of the two areas instead, which is ACF's rule.

    Returns:
        The row indices of the survivors, by descending score.
    """
    order = scores.argsort(descending=True, stable=True)
    ranks = _find_survivors(boxes[order].detach().double().cpu().numpy(), overlap, of_smaller)
    return order[upload(ranks, order.device)]


def vote_boxes(boxes: Tensor, votes: Tensor, rows: Tensor, overlap: float) -> Tensor:
    """Return, for each of `rows`, the mean by (N,) `votes` of the (N, 4) boxes whose IoU with it exceeds `overlap`."""
    voters, weights, survivors = (column.detach().double().cpu().numpy() for column in (boxes, votes, boxes[rows]))
    return torch.from_numpy(_average_voters(voters, weights, survivors, float(overlap))).to(boxes)


@compile_kernel()
def _compute_intersection(first: np.ndarray, i: int, second: np.ndarray, j: int) -> float:
    width = min(first[i, 2], second[j, 2]) - max(first[i, 0], second[j, 0])
    return max(width, 0) * max(min(first[i, 3], second[j, 3]) - max(first[i, 1], second[j, 1]), 0)


@compile_kernel()
def _average_voters(boxes: np.ndarray, votes: np.ndarray, survivors: np.ndarray, min_iou: float) -> np.ndarray:
    areas = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
    means = survivors.copy()
    for row in range(len(survivors)):
        area = _compute_intersection(survivors, row, survivors, row)
        total = 0.0
        for voter in range(len(boxes)):
            intersection = _compute_intersection(survivors, row, boxes, voter)
            if intersection > min_iou * (area + areas[voter] - intersection) and votes[voter] > 0:
                total += votes[voter]
                for corner in range(4):
                    means[row, corner] += votes[voter] / total * (boxes[voter, corner] - means[row, corner])
    return means


@compile_kernel()
def _find_survivors(boxes: np.ndarray, overlap: float, of_smaller: bool) -> np.ndarray:
    areas = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
    survivors = np.empty(len(boxes), np.int64)
    count = 0
    for row in range(len(boxes)):
        for survivor in survivors[:count]:
            limit = overlap * (min(areas[row], areas[survivor]) if of_smaller else areas[row])
            if _compute_intersection(boxes, row, boxes, survivor) > limit:
                break
        else:
            survivors[count] = row
            count += 1
    return survivors[:count]
