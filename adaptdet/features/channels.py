"""Aggregated channels (LUV colour, gradient magnitude, six orientations) and the granules that cascades compare."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from adaptdet.features.resize import compute_triangle_weights
from adaptdet.kernels import channels as kernel
from adaptdet.kernels.channels import CHANNELS, GAINS, MIDDLE, ORIENTATIONS, ZEROS
from adaptdet.kernels.dispatch import can_use_cpu_kernel
from adaptdet.transfer import upload


@dataclass(frozen=True)
class ChannelSettings:
    """How an image becomes a cascade's channels."""

    cell: int = 2  # The side, in pixels, of the squares over which channels are averaged.
    blur: bool = False  # Smooth the image with [1 2 1] first.
    contrast_radius: int = 5  # Gradients are divided by their mean within this many pixels.
    granule_sizes: int = 2  # Granules are 2, 4, ... cells wide.

    @property
    def planes(self) -> int:
        return CHANNELS * self.granule_sizes + 1

    @property
    def reach(self) -> int:
        """The distance in cells over which a pixel can noticeably change a granule."""
        return 2**self.granule_sizes - 1 + math.ceil(self.contrast_radius / 2 / self.cell)


def compute_aggregated_channels(
    images: Tensor, settings: ChannelSettings, repeat_edges: Callable[[Tensor], Tensor] = lambda planes: planes
) -> Tensor:
    """Compute Dollár's channels, differentiably: (B, 3, H, W) RGB in [0, 1] to (B, 10, H // cell, W // cell).

    Args:
        repeat_edges: for a mosaic, a function that fills the margin of each of its maps from the map's edge.
    """
    colour = _convert_to_luv(images)
    if settings.blur:
        colour = repeat_edges(_apply_triangle_filter(colour, 1))
    magnitude, orientation = _compute_strongest_gradient(colour)
    mean_magnitude = _apply_triangle_filter(repeat_edges(magnitude), settings.contrast_radius)
    magnitude = magnitude / (mean_magnitude + kernel.CONTRAST_FLOOR)
    bins = torch.arange(ORIENTATIONS, device=images.device)[:, None, None]
    distance = (orientation - bins + ORIENTATIONS / 2) % ORIENTATIONS - ORIENTATIONS / 2
    return F.avg_pool2d(torch.cat([colour, magnitude, magnitude * (1 - distance.abs()).relu()], 1), settings.cell)


def compute_granules(image: Tensor, settings: ChannelSettings, padding: tuple[int, int, int] = (0, 0, 0)) -> Tensor:
    """Convert (H, W, 3) uint8 RGB to (planes, H // cell, W // cell) uint8: the ten channels at each granule size.

    The last plane is mid-grey everywhere, so that comparing a granule with it is a plain threshold.

    Args:
        padding: how often the edge pixels are first repeated above, below and on each side.
    """
    if image.is_cpu and can_use_cpu_kernel() and settings.cell in kernel.CELL_SIZES:
        options = settings.cell, settings.blur, settings.contrast_radius, settings.granule_sizes
        return torch.from_numpy(kernel.compute_granules(image.contiguous().numpy(), *options, padding))
    above, below, sides = padding
    pixels = F.pad(image[None].permute(0, 3, 1, 2) / 255, (sides, sides, above, below), mode="replicate")
    return convert_to_granules(compute_aggregated_channels(pixels, settings), settings)[0]


def convert_to_granules(channels: Tensor, settings: ChannelSettings, border_distances: Tensor | None = None) -> Tensor:
    """Convert (B, 10, rows, columns) channels to (B, planes, rows, columns) uint8.

    Args:
        border_distances: for a mosaic, (rows, columns) the number of cells between each cell and its map's border.
    """
    channel_indices = torch.arange(CHANNELS, device=channels.device)[:, None, None]
    planes = [to_byte_scale(channels, channel_indices).round().clamp(0, 255)]
    for size in range(settings.granule_sizes):
        doubled = _double_granules(planes[-1], 2**size)
        planes.append(doubled if border_distances is None else doubled.where(border_distances >= 2**size, planes[-1]))
    return torch.cat([*planes[1:], torch.full_like(channels[:, :1], MIDDLE)], 1).to(torch.uint8)


def to_byte_scale(values: Tensor, channel: Tensor) -> Tensor:
    """Scale `values` of the channels with the indices `channel` to the range of granules, without rounding."""
    gains, zeros = upload([GAINS, ZEROS], values.device, values.dtype)[:, channel]
    return values * gains + zeros


def _convert_to_luv(images: Tensor) -> Tensor:
    x, y, z = torch.einsum("kc,bchw->kbhw", upload(kernel.RGB_TO_XYZ, images.device, images.dtype), images)
    lightness = (
        torch.where(y > kernel.DARK, 116 * y.clamp(min=kernel.DARK) ** (1 / 3) - 16, y * kernel.DARK_SLOPE) / 270
    )
    reciprocal = 1 / (x + 15 * y + 3 * z + 1e-9)
    u = 13 * lightness * (4 * x * reciprocal - kernel.WHITE_U) + kernel.GREY_U
    v = 13 * lightness * (9 * y * reciprocal - kernel.WHITE_V) + kernel.GREY_V
    return torch.stack([lightness, u, v], 1)


def _apply_triangle_filter(planes: Tensor, radius: int) -> Tensor:
    weights = upload(compute_triangle_weights(radius), planes.device, planes.dtype)
    padded = F.pad(planes.flatten(0, 1)[:, None], (radius,) * 4, mode="replicate")
    return F.conv2d(F.conv2d(padded, weights.view(1, 1, -1, 1)), weights.view(1, 1, 1, -1)).view_as(planes)


def _compute_strongest_gradient(colour: Tensor) -> tuple[Tensor, Tensor]:
    """Return the magnitude, and the orientation in bins, of the colour plane that changes most at each pixel."""
    padded = F.pad(colour, (1, 1, 1, 1), mode="replicate")
    dx = (padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]) / 2
    dy = (padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]) / 2
    energy, plane = (dx**2 + dy**2).max(1, keepdim=True)
    # atan2 has no gradient at the origin, so flat pixels take an arbitrary direction.
    dx = torch.where(energy > kernel.FLAT, dx.gather(1, plane), 1.0)
    return (energy + kernel.FLAT).sqrt(), torch.atan2(dy.gather(1, plane), dx) * (ORIENTATIONS / math.pi)


def _double_granules(planes: Tensor, step: int) -> Tensor:
    """Return a rounded [1 2 1] mean with taps `step` cells apart. Cells within `step` of the border are unchanged."""
    rows = planes[..., : -2 * step, :] + 2 * planes[..., step:-step, :] + planes[..., 2 * step :, :]
    total = rows[..., : -2 * step] + 2 * rows[..., step:-step] + rows[..., 2 * step :]
    doubled = planes.clone()
    doubled[..., step:-step, step:-step] = (total + 8) // 16
    return doubled
