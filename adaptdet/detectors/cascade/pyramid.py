"""An image's granules at the scale of one person height, and the position of each of its windows in the image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor

from adaptdet.boxes import make_person_boxes
from adaptdet.detectors.cascade.layout import Layout
from adaptdet.detectors.scan_mask import ScanMask
from adaptdet.features.channels import compute_granules
from adaptdet.features.crops import resize_bytes
from adaptdet.features.granule_mosaic import GranuleMosaic, LevelResize
from adaptdet.transfer import upload

OVERHANG = 0.06  # How far a person may extend beyond the frame, as a fraction of their height.
ALL_ROWS = (-math.inf, math.inf)


@dataclass(frozen=True)
class WindowGrid:
    """The windows for people of one height, in images of one size."""

    layout: Layout
    resize: LevelResize
    person_height: float  # In pixels of the image, as are the next two.
    first_centre: tuple[float, float]  # x and y of the centre of window 0
    step: tuple[float, float]  # x and y from one window to the next

    @staticmethod
    @lru_cache(maxsize=512)
    def from_image_size(
        image_height: int,
        image_width: int,
        layout: Layout,
        person_height: float,
        foot_rows: tuple[float, float] = ALL_ROWS,
    ) -> "WindowGrid | None":
        """Return the windows for people of `person_height` with their feet within `foot_rows`, or None if none fits."""
        cell = layout.recipe.cell
        scale = layout.person_height / person_height
        overhang = OVERHANG * layout.person_height
        pad_y = math.ceil((layout.rows * cell - layout.person_height) / 2 + overhang)
        pad_x = math.ceil((layout.columns * cell - layout.person_height * layout.person_aspect) / 2 + overhang)
        context = layout.window.height / scale / 2
        top = int(min(max(foot_rows[0] - person_height / 2 - context, 0), image_height))
        bottom = math.ceil(min(max(foot_rows[1] - person_height / 2 + context, 0), image_height))
        pad_top = pad_y if top == 0 else 0
        size = round((bottom - top) * scale), round(image_width * scale)
        resize = LevelResize(range(top, bottom), size, (pad_top, pad_y if bottom == image_height else 0, pad_x))
        if min(size) < 1 or resize.padded_size[0] < layout.rows * cell or resize.padded_size[1] < layout.columns * cell:
            return None
        ratio_x = image_width / size[1]
        ratio_y = (bottom - top) / size[0]
        first_centre = (layout.columns * cell / 2 - pad_x) * ratio_x, top + (layout.rows * cell / 2 - pad_top) * ratio_y
        return WindowGrid(layout, resize, person_height, first_centre, (cell * ratio_x, cell * ratio_y))

    @cached_property
    def shape(self) -> tuple[int, int]:
        """Rows and columns of cells."""
        height, width = self.resize.padded_size
        return height // self.layout.recipe.cell, width // self.layout.recipe.cell

    def compute_planes(self, image: Tensor) -> Tensor:
        """Return the (planes, rows, columns) granules of an (H, W, 3) image."""
        rows, size, padding = self.resize
        return compute_granules(resize_bytes(image[rows.start : rows.stop], *size), self.layout.recipe, padding)

    def compute_valid_mask(self, scan_mask: ScanMask | None = None) -> Tensor:
        """Return a flat mask of the positions, up to the last, at which a window fits and `scan_mask` selects it."""
        rows = self.shape[0] - self.layout.rows + 1
        columns = self.shape[1] - self.layout.columns + 1
        mask = np.zeros((rows, self.shape[1]), np.bool_)
        x, y = (
            self.first_centre[axis] + self.step[axis] * np.arange(count) for axis, count in enumerate((columns, rows))
        )
        mask[:, :columns] = scan_mask.select_windows(y, x, self.person_height) if scan_mask else True
        return torch.from_numpy(mask.reshape(-1)[: mask.size - self.layout.columns + 1])


@lru_cache(maxsize=16)
def plan_mosaic(
    size: tuple[int, int], grids: tuple[WindowGrid, ...], device: torch.device
) -> tuple[GranuleMosaic, Tensor]:
    """Return the mosaic of `grids` for images of `size`, and the index of the grid of each of its windows, or -1."""
    layout = grids[0].layout
    mosaic = GranuleMosaic(size, [grid.resize for grid in grids], layout.recipe, device)
    return mosaic, upload(mosaic.layout.compute_map_indices((layout.rows, layout.columns)), device)


def compute_window_boxes(grids: Sequence[WindowGrid], levels: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Return (N, 4) the people in the windows with their corners at (N,) `rows` and `columns` of `grids[levels]`."""
    table = upload([(*grid.first_centre, *grid.step, grid.person_height) for grid in grids], rows.device)
    first_centres, steps, heights = table[levels].split(2, 1)
    centres = torch.stack([columns, rows], 1) * steps + first_centres
    return make_person_boxes(centres, heights[:, 0], grids[0].layout.person_aspect)


def gather_windows(planes: Tensor, layout: Layout, positions: Tensor) -> Tensor:
    """Return (N, granules) the windows at (N,) flat `positions` of (planes, rows, columns) granules."""
    windows = planes.unfold(1, layout.rows, 1).unfold(2, layout.columns, 1).permute(1, 2, 0, 3, 4)
    return windows[positions // planes.shape[2], positions % planes.shape[2]].flatten(1)


@dataclass(frozen=True, eq=False)
class CascadeLevel:
    """One level's granules. A window's position is the index of its top-left cell in the flattened first plane."""

    grid: WindowGrid
    planes: Tensor  # (planes, rows, columns) uint8

    @classmethod
    def from_image(
        cls, image: Tensor, layout: Layout, person_height: float, foot_rows: tuple[float, float] = ALL_ROWS
    ) -> "CascadeLevel | None":
        """Return the granules of an (H, W, 3) image for people of `person_height`, or None if no window fits."""
        grid = WindowGrid.from_image_size(image.shape[0], image.shape[1], layout, person_height, foot_rows)
        return cls(grid, grid.compute_planes(image)) if grid else None

    def compute_valid_mask(self) -> Tensor:
        """Return the grid's `compute_valid_mask`, on this level's device."""
        return self.grid.compute_valid_mask().to(self.planes.device)

    def compute_boxes(self, positions: Tensor) -> Tensor:
        """Return the (N, 4) boxes of the windows at (N,) `positions`."""
        width = self.planes.shape[2]
        return compute_window_boxes([self.grid], torch.zeros_like(positions), positions // width, positions % width)

    def gather_windows(self, positions: Tensor) -> Tensor:
        """Return (N, granules) the windows at (N,) `positions`."""
        return gather_windows(self.planes, self.grid.layout, positions)
