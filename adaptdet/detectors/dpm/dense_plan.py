"""The tables with which a GPU scores every window of every level at once. They are built once for each frame size."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from adaptdet.detectors.dpm.deformation import MAX_SHIFT
from adaptdet.detectors.dpm.model import ComponentGeometry
from adaptdet.detectors.dpm.plan import WindowRange, find_required_cells
from adaptdet.features.hog_mosaic import HogMosaic
from adaptdet.features.pyramid import Pyramid
from adaptdet.transfer import upload


@dataclass(frozen=True, eq=False)
class WindowTable:
    """One component's N windows on a mosaic of (H, W) cells. A position is row * W + column."""

    cells: Tensor  # (N, 3) the index of the window's range in the plan, and its root's row and column on the grid
    bias_indices: Tensor  # (N,)
    root_positions: Tensor  # (N,)
    part_positions: Tensor  # (2, P, N) each side's anchors
    is_valid: Tensor  # (2, N) whether all the parts fit within their level's padding
    root_mask: Tensor  # (H, W) the positions at which root responses are read
    part_mask: Tensor  # (H, W) the positions at which a part lies wholly within one of the levels that parts use


@lru_cache(maxsize=16)
def plan_dense_search(
    pyramid: Pyramid, plan: tuple[WindowRange, ...], geometries: tuple[ComponentGeometry, ...], device: torch.device
) -> tuple[HogMosaic, dict[int, WindowTable]]:
    """Return the mosaic for a `plan` that is not empty, and the table of each component that has windows in it."""
    mosaic = HogMosaic(
        pyramid, find_required_cells(dict.fromkeys(plan), geometries, pyramid.interval), MAX_SHIFT, device
    )
    components = {windows.component for windows in plan}
    return mosaic, {
        index: _build_table(pyramid, plan, index, geometries[index], mosaic, device) for index in components
    }


def _build_table(
    pyramid: Pyramid,
    plan: tuple[WindowRange, ...],
    component: int,
    geometry: ComponentGeometry,
    mosaic: HogMosaic,
    device: torch.device,
) -> WindowTable:
    width = mosaic.layout.width
    root_mask, part_mask = np.zeros((2, mosaic.layout.height, width), np.bool_)
    part_areas = dict(zip(mosaic.origins, mosaic.layout.iterate_slices(geometry.part_size), strict=True))
    anchor_rows, anchor_columns = np.moveaxis(geometry.paired_anchors, 2, 0)[..., None, None]
    pieces = []
    for index, windows in enumerate(plan):
        if windows.component != component:
            continue
        rows = np.array(windows.rows)[:, None]
        columns = np.array(windows.columns)
        top, left = mosaic.origins[windows.level]
        root_positions = ((rows - top) * width + columns - left).ravel()
        root_mask.flat[root_positions] = True

        part_level = windows.level - pyramid.interval if geometry.anchors else windows.level
        top, left = mosaic.origins[part_level]
        row_span, column_span = part_areas[part_level]
        part_mask[row_span, column_span] = True
        y = 2 * rows + anchor_rows - top
        x = 2 * columns + anchor_columns - left
        inner_y = y.clip(row_span.start, row_span.stop - 1)
        inner_x = x.clip(column_span.start, column_span.stop - 1)
        part_positions = (inner_y * width + inner_x).reshape(2, len(geometry.anchors), len(root_positions))
        is_valid = ((inner_y == y).all(1) & (inner_x == x).all(1)).reshape(2, -1)

        cells = np.stack(np.broadcast_arrays(index, rows, columns)).reshape(3, -1)
        bias_indices = np.full(len(root_positions), windows.get_bias_index(pyramid))
        pieces.append((cells, bias_indices, root_positions, part_positions, is_valid))
    cell_table, *tables = (upload(np.concatenate(column, -1), device) for column in zip(*pieces, strict=True))
    return WindowTable(cell_table.T, *tables, upload(root_mask, device), upload(part_mask, device))  # type: ignore[call-arg]
