"""The HOG pyramid of voc-release5, over an image that may first be enlarged. Only the required cells are computed."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from torch import Tensor

from adaptdet.features.hog import compute_resized_hog, count_cells
from adaptdet.features.resize import compute_taps, resize_images, round_half_up

CELL = 8
MIN_SIDE = 5 * CELL
BAND_STEP = 4 * CELL  # Bands start and end at multiples of this, so that the same few recur.


@dataclass(frozen=True)
class LevelGrid:
    """The geometry of one level's cells. Cell (0, 0) is the image's corner cell, which padding replaces."""

    index: int
    size: tuple[int, int]  # The height and width of the resized image
    cell: int  # In pixels of the resized image
    step: tuple[float, float]  # A cell's height and width in pixels of the source image
    is_enlarged: bool

    @cached_property
    def shape(self) -> tuple[int, int]:
        return count_cells(self.size[0], self.cell) + 2, count_cells(self.size[1], self.cell) + 2


@dataclass(frozen=True, eq=False)
class HogLevel:
    """The HOG features of part of one pyramid level. Several levels may share one mosaic of features."""

    grid: LevelGrid
    features: Tensor  # (B, rows, columns, 32), floats or in fixed point
    origin: tuple[int, int]  # The grid's row and column at features[:, 0, 0]; negative in the padding.


class Band(NamedTuple):
    """The rows of one resized image from which some levels are computed."""

    size: tuple[int, int]
    is_enlarged: bool  # Otherwise the whole image is resized, since the next octave halves it, as in the reference.
    rows: range
    grids: list[LevelGrid]  # Empty if the image is only a step to the next octave.


@dataclass(frozen=True)
class Pyramid:
    """Level l has twice the cells, along each side, of level l + interval.

    The first octave has 4-pixel cells (with `extra_octave`, 2-pixel cells come before it) and the rest 8-pixel cells.
    """

    height: int
    width: int
    enlargement: float = 1.0
    interval: int = 10
    extra_octave: bool = False
    padding: tuple[int, int] = (0, 0)  # Rows and columns around the grid

    @property
    def border(self) -> tuple[int, int]:
        """The padding around the cells that HOG gives, which lack the grid's outermost ones."""
        return self.padding[0] + 1, self.padding[1] + 1

    @lru_cache(maxsize=256)  # noqa: B019
    def plan_octave_grids(self, offset: int) -> tuple[LevelGrid, ...]:
        """Return levels `offset`, `offset + interval`, and so on: each holds the parts of the next one's roots."""
        side = min(self.height, self.width) * self.enlargement
        scale_count = 1 + math.floor(self.interval * math.log2(side / MIN_SIDE))
        scale = self.enlargement * 2 ** (-offset / self.interval)
        grids: list[LevelGrid] = []
        for octave in range(max(math.ceil((scale_count - offset) / self.interval), 1)):
            if octave and not grids[-1].is_enlarged:
                size = round_half_up(grids[-1].size[0] / 2), round_half_up(grids[-1].size[1] / 2)
            else:
                size = max(round_half_up(self.height * scale), 1), max(round_half_up(self.width * scale), 1)
            for cell in (CELL,) if octave else (2, 4, CELL) if self.extra_octave else (4, CELL):
                step = cell * self.height / size[0], cell * self.width / size[1]
                grids.append(LevelGrid(offset + len(grids) * self.interval, size, cell, step, scale > 1))
            scale /= 2
        return tuple(grids)

    def get_grid(self, index: int) -> LevelGrid:
        """Return the grid of level `index`."""
        octave, offset = divmod(index, self.interval)
        return self.plan_octave_grids(offset)[octave]

    def get_origin(self, band: Band, grid: LevelGrid) -> tuple[int, int]:
        """Return the row and column on `grid` of the first cell in the padded features of `band`."""
        return band.rows.start // grid.cell - self.padding[0], -self.padding[1]

    def plan_bands(self, offset: int, rectangles: Mapping[int, np.ndarray]) -> Iterator[Band]:
        """Yield the images that `compute_levels` needs, from the largest down."""
        chain = self.plan_octave_grids(offset)
        last_index = max((grid.index for grid in chain if grid.index in rectangles), default=-1)
        for size, is_enlarged in {grid.size: grid.is_enlarged for grid in chain if grid.index <= last_index}.items():
            grids = [grid for grid in chain if grid.size == size and grid.index in rectangles]
            # A cell depends on its neighbours' votes, and those on pixels up to another cell away.
            start = min(((int(rectangles[grid.index][:, 0].min()) - 2) * grid.cell for grid in grids), default=0)
            stop = max(((int(rectangles[grid.index][:, 2].max()) + 2) * grid.cell for grid in grids), default=0)
            start = max(min(start, size[0] - BAND_STEP), 0) // BAND_STEP * BAND_STEP
            stop = max(math.ceil(stop / BAND_STEP) * BAND_STEP, start + BAND_STEP)
            if grids or not is_enlarged:
                yield Band(size, is_enlarged, range(start, min(stop, size[0])), grids)

    def compute_levels(
        self,
        images: Tensor,
        offset: int,
        rectangles: Mapping[int, np.ndarray],
        soft: bool = False,
        fixed_point: bool = False,
    ) -> Iterator[HogLevel]:
        """Yield those of `plan_octave_grids(offset)` whose index is in `rectangles`, for (B, 3, H, W) floats.

        Args:
            rectangles: for each level, (N, 4) top, left, bottom and right of the grid's required cells, ends excluded.
        """
        for band in self.plan_bands(offset, rectangles):
            if not band.is_enlarged:
                images = resize_images(images, *band.size)
            if not band.grids:
                continue
            rows = compute_taps(images.shape[2], band.size[0], band.rows.start, band.rows.stop)
            columns = compute_taps(images.shape[3], band.size[1])
            origins = [self.get_origin(band, grid) for grid in band.grids]
            areas = [rectangles[grid.index] - origin * 2 for grid, origin in zip(band.grids, origins, strict=True)]
            cells = [grid.cell for grid in band.grids]
            maps = compute_resized_hog(images, rows, columns, cells, self.border, soft, areas, fixed_point)
            yield from map(HogLevel, band.grids, maps, origins)
