"""A cascade's whole pyramid as one mosaic of granules, for a GPU."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from adaptdet.features.channels import ChannelSettings, compute_aggregated_channels, convert_to_granules
from adaptdet.features.crops import resize_to_float
from adaptdet.features.mosaic import Mosaic
from adaptdet.features.resize import as_planes, compute_bilinear_taps, compute_smoothing_taps
from adaptdet.kernels.dispatch import can_use_triton
from adaptdet.transfer import upload


class LevelResize(NamedTuple):
    """How an image becomes one level's pixels."""

    rows: range  # Of the image...
    size: tuple[int, int]  # ...which are resized to this height and width...
    padding: tuple[int, int, int]  # ...and gain this many pixels above, below and on each side.

    @property
    def padded_size(self) -> tuple[int, int]:
        above, below, sides = self.padding
        return self.size[0] + above + below, self.size[1] + 2 * sides


class GranuleMosaic:
    """A plan for images of one (height, width) `size`. It is costly to build, and serves any number of batches."""

    def __init__(
        self, size: tuple[int, int], levels: Sequence[LevelResize], settings: ChannelSettings, device: torch.device
    ) -> None:
        self._size = size
        self._levels = levels
        self._settings = settings
        self._device = device
        self._margin = math.ceil(max(settings.contrast_radius, 1) / settings.cell) + 1  # 1 for a partial cell
        shapes = tuple(
            (level.padded_size[0] // settings.cell, level.padded_size[1] // settings.cell) for level in levels
        )
        self.layout = Mosaic.from_sizes(shapes, self._margin)

    def compute_granules(self, images: Tensor) -> Tensor:
        """Convert (B, H, W, 3) uint8 to (planes, B, rows, columns) uint8. Cells between the levels hold any value."""
        if can_use_triton(images):
            shape = self._settings.planes, len(images), self.layout.height, self.layout.width
            mosaic = images.new_empty(shape, dtype=torch.uint8)
            self._kernel_plan.run(as_planes(images), mosaic)
            return mosaic
        image_pixels, padded_pixels, border_distances = self._edge_maps
        canvas = images.new_zeros(len(images), 3, *image_pixels.shape, dtype=torch.float32)
        for level, (top, left) in zip(self._levels, self.layout.corners, strict=True):
            top = top * self._settings.cell + level.padding[0]
            left = left * self._settings.cell + level.padding[2]
            resized = resize_to_float(images[:, level.rows.start : level.rows.stop], *level.size)
            canvas[..., top : top + level.size[0], left : left + level.size[1]] = resized
        canvas = canvas.flatten(2)[..., image_pixels].round() / 255
        channels = compute_aggregated_channels(canvas, self._settings, lambda maps: maps.flatten(2)[..., padded_pixels])
        return convert_to_granules(channels, self._settings, border_distances).transpose(0, 1).contiguous()

    @cached_property
    def _edge_maps(self) -> tuple[Tensor, Tensor, Tensor]:
        """The index of each pixel's nearest in its resized image and in its padded level, and `border_distances`."""
        cell = self._settings.cell
        width = self.layout.width * cell
        nearest = np.zeros((2, self.layout.height * cell, width), np.int64)
        distances = np.zeros((self.layout.height, self.layout.width), np.int32)
        for level, (rows, columns) in zip(self._levels, self.layout.iterate_slices(), strict=True):
            y, x = (
                np.arange((span.start - self._margin) * cell, (span.stop + self._margin) * cell)
                for span in (rows, columns)
            )
            extents = (level.padding[0], level.padding[2], *level.size), (0, 0, *level.padded_size)
            for indices, (top, left, row_count, column_count) in zip(nearest, extents, strict=True):
                top += rows.start * cell
                left += columns.start * cell
                area = indices[y[0] : y[-1] + 1, x[0] : x[-1] + 1]
                area[:] = y.clip(top, top + row_count - 1)[:, None] * width + x.clip(left, left + column_count - 1)
            y, x = (np.arange(span.stop - span.start) for span in (rows, columns))
            distances[rows, columns] = np.minimum.outer(np.minimum(y, y[::-1]), np.minimum(x, x[::-1]))
        image_pixels, padded_pixels = upload(nearest, self._device)
        return image_pixels, padded_pixels, upload(distances, self._device)

    @cached_property
    def _kernel_plan(self) -> Any:
        from adaptdet.kernels.cuda.channels import GranuleJob, GranulePlan

        def plan_smoothing(level: LevelResize, radius: int) -> Any:
            return tuple(compute_smoothing_taps(side, radius).for_kernel for side in level.padded_size)

        jobs = []
        for level, corner in zip(self._levels, self.layout.corners, strict=True):
            above, below, sides = level.padding
            rows = compute_bilinear_taps(level.rows, level.size[0], (above, below))
            columns = compute_bilinear_taps(range(self._size[1]), level.size[1], (sides, sides))
            blur = plan_smoothing(level, 1) if self._settings.blur else None
            contrast = plan_smoothing(level, self._settings.contrast_radius)
            jobs.append(GranuleJob((rows.for_kernel, columns.for_kernel), blur, contrast, corner))
        return GranulePlan(self._size, jobs, self._settings.cell, self._device)
