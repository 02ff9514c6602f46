"""The windows of a mirrored pair that score above a floor, with their parts at their best positions."""

import math
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from adaptdet.detectors.dpm.deformation import MAX_SHIFT, find_best_shifts, sum_part_scores
from adaptdet.detectors.dpm.dense_plan import WindowTable
from adaptdet.detectors.dpm.model import FilterPair
from adaptdet.detectors.dpm.plan import WindowRange
from adaptdet.features.pyramid import HogLevel
from adaptdet.kernels import parts as kernels
from adaptdet.kernels.dispatch import allocate_aligned, can_use_triton

SLAB_WINDOWS = 40_000  # Early stopping comes later among more windows, so without a limit time outgrows the pixels.


@dataclass(frozen=True, eq=False)
class ScoringTask:
    """One entry of a plan, with its features."""

    index: int  # In the plan
    windows: WindowRange
    root_level: HogLevel
    part_level: HogLevel  # With twice the resolution
    bias_index: int


class ScoredWindows(NamedTuple):
    """The windows that scored above the floor."""

    locations: Tensor  # (N, 5) the index in the plan, the image, the side, and the root's row and column on its grid
    scores: Tensor  # (N,)
    shifts: Tensor  # (N, P, 2) in y and x

    @classmethod
    def empty(cls, pair: FilterPair) -> "ScoredWindows":
        """Return no windows, with the shapes and the device of `pair`."""
        return cls(pair.anchors.new_zeros(0, 5), pair.bias.new_zeros(0), pair.anchors[:0])  # Its shape is (0, P, 2).


def correlate_filters(features: Tensor, filters: Tensor) -> Tensor:
    """Return (B, F, rows, columns) responses of (F, h, w, 32) filters on (B, H, W, 32) features, by their corner."""
    return F.conv2d(features.permute(0, 3, 1, 2), filters.to(features.dtype).permute(0, 3, 1, 2)).to(filters.dtype)


def compute_responses(features: Tensor, filters: Tensor, is_needed: Tensor) -> Tensor:
    """Like `correlate_filters`, but with the features' size, and -inf outside the (H, W) mask `is_needed`."""
    if features.dtype == torch.float16 and can_use_triton(features, filters):
        from adaptdet.kernels.cuda import parts as cuda

        return cuda.compute_responses(features, filters, is_needed)
    responses = F.pad(correlate_filters(features, filters), (0, filters.shape[2] - 1, 0, filters.shape[1] - 1))
    return responses.where(is_needed, -torch.inf).contiguous()


def score_dense(pair: FilterPair, features: Tensor, table: WindowTable, floor: float) -> ScoredWindows:
    """The definition: score every window in `table` on a (B, H, W, 32) mosaic. It waits for the device once."""
    roots = compute_responses(features, pair.roots, table.root_mask).flatten(2)
    root_scores = totals = roots[:, :, table.root_positions] + pair.bias[table.bias_indices]
    if pair.geometry.anchors:
        parts = compute_responses(features, pair.parts.flatten(0, 1), table.part_mask).unflatten(1, (2, -1))
        # This only selects windows. Gradients flow through the few selected, and not through the distance transform.
        totals = root_scores + sum_part_scores(parts.detach(), table.part_positions, pair.costs.detach())
        totals = totals.where(table.is_valid, -torch.inf)
    images, sides, windows = (totals > floor).nonzero().unbind(1)
    scores = root_scores[images, sides, windows]
    shifts = windows.new_zeros(len(windows), 0, 2)
    if pair.geometry.anchors:
        part_scores, shifts = find_best_shifts(
            parts, images, sides, table.part_positions[sides, :, windows], pair.costs
        )
        scores = scores + part_scores.sum(1)
    indices, rows, columns = table.cells[windows].unbind(1)
    return ScoredWindows(torch.stack([indices, images, sides, rows, columns], 1), scores, shifts)


def score_sparse(
    pair: FilterPair, task: ScoringTask, mask: np.ndarray | None, floor: float, patience: int
) -> tuple[np.ndarray, ...]:
    """The CPU kernels' twin of `score_dense`, for one task and the windows in `mask`.

    Args:
        patience: in each slab of rows, windows are visited by descending root score until this many in a row have
            missed `floor`, and a coarse pass drops the hopeless ones. 0 scores every window in full.

    Returns:
        The columns of `ScoredWindows`.
    """
    (filters, root_step), (parts, part_step), anchors, costs, biases = pair.arrays
    rows = task.windows.rows
    columns = task.windows.columns
    mask = np.ones((len(rows), len(columns)), np.bool_) if mask is None else mask
    coarse, fine = (level.features.contiguous().numpy() for level in (task.root_level, task.part_level))
    slab_rows = math.ceil(len(rows) / math.ceil(mask.size / SLAB_WINDOWS))
    results = []
    for image, top in product(range(len(coarse)), range(0, len(rows), slab_rows)):
        corner = np.array([rows.start + top, columns.start])
        slab_mask = mask[top : top + slab_rows]
        roots = allocate_aligned(2, *slab_mask.shape)
        root_corner = corner - task.root_level.origin
        kernels.correlate_pair(
            coarse[image], filters, root_step, *root_corner, biases[task.bias_index], slab_mask, roots
        )
        part_corner = 2 * corner - task.part_level.origin
        start = max(part_corner[0] - MAX_SHIFT, 0)
        stop = max(part_corner[0] + 2 * (len(slab_mask) + filters.shape[1]) + MAX_SHIFT, 0)
        cells = fine[image, start:stop]
        positions = anchors + (part_corner - (start, 0))
        responses = allocate_aligned(len(parts), len(cells), cells.shape[1] + kernels.LANES)
        locations, scores, shifts = kernels.place_parts(
            roots, cells, parts, part_step, positions, costs, float(floor), patience, responses
        )
        results.append((locations + np.array([task.index, image, 0, *corner]), scores, shifts))
    return results[0] if len(results) == 1 else tuple(map(np.concatenate, zip(*results, strict=True)))
