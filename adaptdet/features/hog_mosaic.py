"""A whole HOG pyramid as one mosaic of features, for a GPU and for gradients."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from adaptdet.features.hog import compute_hog_maps, count_cells, make_padding_cells
from adaptdet.features.mosaic import Mosaic
from adaptdet.features.pyramid import LevelGrid, Pyramid
from adaptdet.features.resize import Taps, compute_taps, resample_images
from adaptdet.kernels.dispatch import can_use_triton


class _Resampling(NamedTuple):
    source: int  # Which of the previous stage's images; 0 in the first stage, for the input.
    rows: Taps
    columns: Taps


class _LevelSource(NamedTuple):
    grid: LevelGrid
    stage: int
    output: int  # Which of that stage's images
    rows: range  # Of that image
    origin: tuple[int, int]  # The grid's row and column of the level's first padded cell

    @property
    def shape(self) -> tuple[int, int]:
        return count_cells(len(self.rows), self.grid.cell), count_cells(self.grid.size[1], self.grid.cell)


class HogMosaic:
    """A plan for images of one size. It is costly to build, and serves any number of batches.

    Args:
        rectangles: the required cells of each level, as `Pyramid.compute_levels` takes them.
        margin: the cells that are left around each padded level.

    Attributes:
        origins: for each level's index, the row and column on its grid of the mosaic's first cell.
    """

    def __init__(
        self, pyramid: Pyramid, rectangles: Mapping[int, np.ndarray], margin: int, device: torch.device
    ) -> None:
        self._pyramid = pyramid
        self._device = device
        self._stages: list[list[_Resampling]] = []
        self._levels: list[_LevelSource] = []
        for offset in range(pyramid.interval):
            self._plan_chain(offset, rectangles)
        border_rows, border_columns = pyramid.border
        sizes = tuple((level.shape[0] + 2 * border_rows, level.shape[1] + 2 * border_columns) for level in self._levels)
        self.layout = Mosaic.from_sizes(sizes, margin)
        self.origins: dict[int, tuple[int, int]] = {}
        self._corners: dict[int, tuple[int, int]] = {}  # Of each level's first cell inside its padding
        for level, (top, left) in zip(self._levels, self.layout.corners, strict=True):
            self.origins[level.grid.index] = level.origin[0] - top, level.origin[1] - left
            self._corners[level.grid.index] = top + border_rows, left + border_columns

    def _plan_chain(self, offset: int, rectangles: Mapping[int, np.ndarray]) -> None:
        stage = source = 0
        height = self._pyramid.height
        width = self._pyramid.width
        for band in self._pyramid.plan_bands(offset, rectangles):
            if stage == len(self._stages):
                self._stages.append([])
            limits = (band.rows.start, band.rows.stop) if band.is_enlarged else ()
            taps = compute_taps(height, band.size[0], *limits), compute_taps(width, band.size[1])
            output = len(self._stages[stage])
            self._stages[stage].append(_Resampling(source, *taps))
            rows = range(len(band.rows)) if band.is_enlarged else band.rows
            self._levels += [
                _LevelSource(grid, stage, output, rows, self._pyramid.get_origin(band, grid)) for grid in band.grids
            ]
            if not band.is_enlarged:
                stage += 1
                source = output
                height, width = band.size

    def compute_features(self, images: Tensor, soft: bool, dtype: torch.dtype) -> Tensor:
        """Return the (B, rows, columns, 32) mosaic of (B, 3, H, W) floats. Cells between the levels are padding."""
        mosaic = make_padding_cells(images, self.layout.height, self.layout.width, dtype)
        if can_use_triton(images) and not soft and all(min(level.shape) for level in self._levels):
            self._kernel_plan.run(images, mosaic)
            return mosaic
        outputs = [[images]]
        for stage in self._stages:
            outputs.append([resample_images(outputs[-1][source], rows, columns) for source, rows, columns in stage])
        # A GPU takes all levels of one cell size at once. The CPU gains nothing by that, and its backward pass loses.
        groups: dict[int, list[_LevelSource]] = {}
        for level in self._levels:
            groups.setdefault(level.grid.index if images.is_cpu else level.grid.cell, []).append(level)
        for levels in groups.values():
            bands = [
                outputs[level.stage + 1][level.output].narrow(2, level.rows.start, len(level.rows)) for level in levels
            ]
            for level, features in zip(levels, compute_hog_maps(bands, levels[0].grid.cell, soft), strict=True):
                top, left = self._corners[level.grid.index]
                mosaic[:, top : top + features.shape[1], left : left + features.shape[2]] = features
        return mosaic

    @cached_property
    def _kernel_plan(self) -> Any:
        from adaptdet.kernels.cuda.hog import HogJob, HogPlan

        stages = [
            [(job.source, job.rows.for_kernel, job.columns.for_kernel) for job in stage] for stage in self._stages
        ]
        jobs = [
            HogJob(level.stage, level.output, level.rows, level.grid.cell, self._corners[level.grid.index])
            for level in self._levels
        ]
        return HogPlan((self._pyramid.height, self._pyramid.width), stages, jobs, self._device)
