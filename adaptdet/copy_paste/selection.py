"""Selection of the people to cut out: isolated, inside the frame, and balanced over tracks."""

from collections.abc import Callable

import torch
from torch import Generator, Tensor

from adaptdet.boxes import Detections
from adaptdet_runtime.geometry import compute_ioa

ISOLATED_OVERLAP_RANGE = (0.05, 0.3)  # A box is always isolated up to the first overlap, and never above the second.


def compute_neighbour_overlaps(
    people: Detections, all_people: Detections, reduce: Callable[[Tensor, int], Tensor] = torch.amax
) -> Tensor:
    """Compute the fraction of each person's box that other boxes of the same frame cover.

    Args:
        people: N boxes, each of which is also in `all_people`.
        all_people: every box that may overlap them.
        reduce: combines the fractions of several neighbours along a dimension, such as `torch.amax` or `torch.sum`.

    Returns:
        (N,) fractions, 0 for a box that touches no other.
    """
    overlaps = torch.zeros(len(people))
    rows_by_frame = dict(all_people.group_by_frame())
    for frame_number, rows in people.group_by_frame():
        pairwise = compute_ioa(people.boxes[rows, None], all_people.boxes[rows_by_frame[frame_number]])
        # The largest entry of each row is the box's overlap with itself.
        overlaps[rows] = reduce(pairwise.scatter(1, pairwise.argmax(1, keepdim=True), 0), 1)
    return overlaps


def find_isolated(people: Detections, all_people: Detections) -> Tensor:
    """Find the boxes that no other box overlaps or, in a track that always has neighbours, its least overlapped.

    Returns:
        (N,) bool for `people`, each of which must also be in `all_people`.
    """
    overlaps = compute_neighbour_overlaps(people, all_people)
    return overlaps <= compute_track_quantiles(people, overlaps, 0.25).clamp(*ISOLATED_OVERLAP_RANGE)


def find_inside_frame(boxes: Tensor, width: int, height: int) -> Tensor:
    """Find the (N, 4) boxes that are more than one pixel from every edge of the frame, as (N,) bool."""
    return (boxes[:, :2] > 1).all(1) & (boxes[:, 2:] < torch.tensor([width, height]) - 1).all(1)


def compute_track_quantiles(people: Detections, values: Tensor, quantile: float) -> Tensor:
    """Replace each of the (N,) `values` by the `quantile` of its track. An untracked box keeps its value."""
    quantiles = values.clone()
    for _, rows in people.group_by_track():
        quantiles[rows] = values[rows].quantile(quantile)
    return quantiles


def rank_within_tracks(people: Detections, permute: Callable[[int], Tensor]) -> Tensor:
    """Rank the boxes of each track from 1 by `permute(track_length)`. Returns (N,) ranks, 0 for an untracked box."""
    ranks = torch.zeros_like(people.tracks)
    for _, rows in people.group_by_track():
        ranks[rows] = permute(len(rows)) + 1
    return ranks


def subsample_tracks(people: Detections, count: int, generator: Generator) -> Detections:
    """Keep at most `count` random boxes in their order, dropping from the longest tracks first."""
    ranks = rank_within_tracks(people, lambda length: torch.randperm(length, generator=generator))
    return people[ranks.argsort(stable=True)[:count].sort().values]


def sample_rows_evenly(people: Detections, count: int) -> Tensor:
    """Return at most `count` row indices, evenly spaced through the boxes sorted by track, whatever their scores."""
    order = people.tracks.argsort(stable=True)
    count = min(count, len(order))
    return order[((torch.arange(count) + 0.5) * len(order) / max(count, 1)).long()]


def sample_balanced_rows(group_indices: Tensor, count: int, generator: Generator) -> Tensor:
    """Sample (count,) row indices with replacement, so that each value of `group_indices` is equally probable."""
    cumulative_weights = (1 / torch.bincount(group_indices).double()[group_indices]).cumsum(0)
    return torch.searchsorted(cumulative_weights, cumulative_weights[-1] * torch.rand(count, generator=generator))
