"""The cost of moving a part from its anchor, and each part's best position."""

from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from adaptdet.kernels.dispatch import can_use_triton

MAX_SHIFT = 4  # Cells that a part may move from its anchor.
SPAN = 2 * MAX_SHIFT + 1


def compute_shift_features(shifts: Tensor) -> Tensor:
    """Return (..., 2) the terms that the quadratic and linear deformation weights multiply, for shifts on one axis."""
    return torch.stack([-shifts.square(), shifts], -1)


def compute_shift_costs(deformation: Tensor) -> Tensor:
    """Return (..., 2, SPAN) the cost of each shift in y and x, from (..., 2, 2) weights."""
    shifts = torch.arange(-MAX_SHIFT, MAX_SHIFT + 1, device=deformation.device, dtype=deformation.dtype)
    return -deformation @ compute_shift_features(shifts).T


def apply_distance_transform(responses: Tensor, costs: Tensor) -> Tensor:
    """Return the maximum of (..., H, W) `responses` within `MAX_SHIFT`, less the (..., 2, SPAN) `costs`."""
    best = F.pad(responses, (MAX_SHIFT,) * 4, value=-torch.inf)
    for axis, dim in enumerate((-2, -1)):
        shifted = best.unfold(dim, SPAN, 1).unbind(-1)
        best = reduce(torch.maximum, map(torch.sub, shifted, costs[..., axis, :, None, None].unbind(-3)))
    return best


def sum_part_scores(responses: Tensor, positions: Tensor, costs: Tensor) -> Tensor:
    """Return (B, 2, N) what the parts add to each window on each side.

    Args:
        responses: (B, 2, P, H, W)
        positions: (2, P, N) each part's anchor, as row * W + column, at least `MAX_SHIFT` from every edge.
        costs: (2, P, 2, SPAN)
    """
    if can_use_triton(responses, costs):
        from adaptdet.kernels.cuda import parts as cuda

        return cuda.sum_part_scores(responses, positions, costs)
    best = apply_distance_transform(responses, costs).flatten(3)
    return best.gather(3, positions.expand(len(responses), -1, -1, -1)).sum(2)


def find_best_shifts(
    responses: Tensor, images: Tensor, sides: Tensor, positions: Tensor, costs: Tensor
) -> tuple[Tensor, Tensor]:
    """Return, for N windows, the (N, P) differentiable terms of `sum_part_scores` and their (N, P, 2) y, x shifts.

    Args:
        images: (N,) each window's index in the batch.
        sides: (N,)
        positions: (N, P) its parts' anchors.
    """
    _, _, part_count, height, width = responses.shape
    steps = torch.arange(-MAX_SHIFT, MAX_SHIFT + 1, device=positions.device)
    shifts = torch.cartesian_prod(steps, steps)
    planes = (2 * images + sides)[:, None] * part_count + torch.arange(part_count, device=positions.device)
    anchors = positions.add(planes, alpha=height * width)
    nearby = responses.flatten()[anchors[..., None] + shifts[:, 1].add(shifts[:, 0], alpha=width)]
    shift_costs = (costs[:, :, 0, :, None] + costs[:, :, 1, None]).flatten(2)
    scores, indices = (nearby - shift_costs[sides]).max(2)
    return scores, shifts[indices]
