"""Background subtraction that allows for light: estimate the illumination, then measure what it does not explain.

Every function takes one image, or a batch of them.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from adaptdet.kernels import subtraction as kernels
from adaptdet.kernels.dispatch import can_use_cpu_kernel

LIGHTING_PIXELS = 48 * 36
LIGHTING_BLUR = 0.07  # Of the image's side. It is wider than a person, so that people are not taken for shade.
LIGHTING_TOLERANCES = (0.5, 0.3, 0.2, 0.15, 0.1, 0.08)  # Log ratios that still count as light, in successive steps.
# The changes, as log ratios, that make a pixel as likely foreground as not. Shadows only darken, and keep the colour.
BRIGHTENING_THRESHOLD = 0.22
DARKENING_THRESHOLD = 0.4
COLOUR_THRESHOLD = 0.09
# Multiples of the lower quartile of squared changes. Gaussian noise seldom reaches them.
NOISE_MARGIN = 80.0
COLOUR_NOISE_MARGIN = 16.0
MAX_JITTER = 1.0  # Pixels by which an edge may move without counting as a change.


def estimate_illumination(image: Tensor, background: Tensor) -> Tensor:
    """Return (..., 3, h, w) smooth gains from a (3, H, W) `background` to the light of a (..., 3, H, W) image."""
    step = max(1, round((image.shape[-2] * image.shape[-1] / LIGHTING_PIXELS) ** 0.5))
    ratios = ((image[..., ::step, ::step] + 2) / (background[:, ::step, ::step] + 2)).log()
    # Traced tensors must never be cached.
    build_blur = _build_blur_matrix.__wrapped__ if torch.compiler.is_exporting() else _build_blur_matrix
    row_blur, column_blur = (build_blur(size, ratios.device) for size in ratios.shape[-2:])
    log_gains = ratios.flatten(-2).median(-1).values[..., None, None]
    if image.ndim == 3 and can_use_cpu_kernel(ratios):
        log_gains = log_gains.expand_as(ratios).clone(memory_format=torch.contiguous_format)
        kernels.fit_illumination(
            ratios.contiguous().numpy(), log_gains.numpy(), row_blur.numpy(), column_blur.numpy(), LIGHTING_TOLERANCES
        )
        return log_gains.exp()
    for tolerance in LIGHTING_TOLERANCES:
        residual = ratios - log_gains
        weight = (1 + (residual / tolerance).square().mean(-3, keepdim=True)) ** -2
        sums = row_blur @ torch.cat([weight * residual, weight], -3) @ column_blur.T
        log_gains = log_gains + sums[..., :3, :, :] / (sums[..., 3:, :, :] + 0.02)
    return log_gains.exp()


def apply_illumination(background: Tensor, gains: Tensor) -> Tensor:
    """Return (..., 3, H, W): a (3, H, W) `background` under the (..., 3, h, w) gains from `estimate_illumination`."""
    fields = F.interpolate(gains if gains.ndim == 4 else gains[None], background.shape[1:], mode="bilinear")
    return (background * (fields if gains.ndim == 4 else fields[0])).clamp(max=255)


def compute_change_probability(image: Tensor, background: Tensor) -> Tensor:
    """Return (..., H, W) the probability that each pixel of a (..., 3, H, W) image is not its relit `background`."""
    black_level = (0.15 * background.mean((-3, -2, -1), keepdim=True)).clamp(min=8)  # Ratios mean little near black.
    if image.ndim == 3 and image.shape == background.shape and can_use_cpu_kernel(image, background):
        return _run_change_kernels(image, background, float(black_level))
    expected = (background + black_level).log()
    ratios = (image + black_level).log() - expected
    brightness = ratios.mean(-3)
    squared_brightness = brightness.square()
    colour = (ratios - brightness.unsqueeze(-3)).square().mean(-3)
    jitter = MAX_JITTER**2 * compute_gradients(expected.mean(-3)).square().sum(0)
    noise = NOISE_MARGIN * _estimate_lower_quartile(squared_brightness) + jitter
    brightness_limit = torch.where(brightness > 0, BRIGHTENING_THRESHOLD**2, DARKENING_THRESHOLD**2) + noise
    colour_limit = COLOUR_THRESHOLD**2 + COLOUR_NOISE_MARGIN * _estimate_lower_quartile(colour)
    odds = (squared_brightness / brightness_limit + colour / colour_limit).square()
    return odds / (1 + odds)


def _run_change_kernels(image: Tensor, background: Tensor, black_level: float) -> Tensor:
    actual, expected = (np.ascontiguousarray(planes.detach().numpy()).reshape(3, -1) for planes in (image, background))
    maps = torch.from_numpy(kernels.compute_differences(actual, expected, black_level)).view(image.shape)
    noise = NOISE_MARGIN * float(_estimate_lower_quartile(maps[0].square()))
    colour_limit = COLOUR_THRESHOLD**2 + COLOUR_NOISE_MARGIN * float(_estimate_lower_quartile(maps[1]))
    limits = BRIGHTENING_THRESHOLD**2 + noise, DARKENING_THRESHOLD**2 + noise, colour_limit
    return torch.from_numpy(kernels.compute_foreground_probability(maps.numpy(), *limits, MAX_JITTER))


def compute_gradients(maps: Tensor) -> Tensor:
    """Return (2, ..., H, W) the central differences of (..., H, W) maps in x and y; 0 at the border."""
    dx = F.pad(maps[..., 2:] - maps[..., :-2], (1, 1))[..., : maps.shape[-1]]
    dy = F.pad(maps[..., 2:, :] - maps[..., :-2, :], (0, 0, 1, 1))[..., : maps.shape[-2], :]
    return torch.stack([dx, dy]) / 2


def _estimate_lower_quartile(maps: Tensor) -> Tensor:
    """Return (..., 1, 1) from about 500 pixels of each map. Even a crowd leaves a quarter of the background in view."""
    values = maps.flatten(-2)[..., :: maps.shape[-2] * maps.shape[-1] // 500 | 1]
    return values.kthvalue(values.shape[-1] // 4 + 1).values[..., None, None]


@lru_cache(maxsize=32)
def _build_blur_matrix(size: int, device: torch.device) -> Tensor:
    positions = torch.linspace(0, 1, size, device=device)
    return (-(((positions[:, None] - positions) / LIGHTING_BLUR) ** 2) / 2).clamp(min=-30).softmax(1)
