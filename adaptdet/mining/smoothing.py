"""Gaussian kernel smoothing and local linear regression along one track."""

import torch
from torch import Tensor

MAX_NEIGHBOURS = 64  # On each side. This bounds the memory for a track that lasts hours.


def compute_local_mean(times: Tensor, values: Tensor, bandwidth: float) -> Tensor:
    """Smooth (N,) `values` at (N,) sorted `times`, by a Gaussian kernel whose standard deviation is `bandwidth`."""
    rows, weights, _ = _find_neighbours(times, bandwidth)
    return (weights * values[rows]).sum(1)


def fit_local_line(
    times: Tensor, values: Tensor, bandwidth: float, sample_weights: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Fit a line around each sample by weighted least squares.

    Args:
        times: (N,) sorted, in seconds.
        values: (N, D).
        bandwidth: the standard deviation of the Gaussian kernel, in seconds.
        sample_weights: (N,) positive factors on the kernel's weights.

    Returns:
        The fitted values and the slopes per second, both (N, D).
    """
    rows, weights, offsets = _find_neighbours(times, bandwidth)
    if sample_weights is not None:
        weights = weights * sample_weights[rows]
        weights = weights / weights.sum(1, keepdim=True)
    mean_offsets = (weights * offsets).sum(1, keepdim=True)
    mean_values = (weights[..., None] * values[rows]).sum(1)
    centred_offsets = offsets - mean_offsets
    covariances = ((weights * centred_offsets)[..., None] * (values[rows] - mean_values[:, None])).sum(1)
    slopes = covariances / ((weights * centred_offsets**2).sum(1, keepdim=True) + (bandwidth / 20) ** 2)
    return mean_values - slopes * mean_offsets, slopes


def _find_neighbours(times: Tensor, bandwidth: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return each sample's neighbours: their rows, normalised kernel weights and time offsets, all (N, K)."""
    count = min(2 * MAX_NEIGHBOURS, len(times))
    first_rows = (torch.searchsorted(times, times) - MAX_NEIGHBOURS).clamp(0, len(times) - count)
    rows = first_rows[:, None] + torch.arange(count, device=times.device)
    offsets = times[rows] - times[:, None]
    return rows, (-0.5 * (offsets / bandwidth) ** 2).softmax(1), offsets
