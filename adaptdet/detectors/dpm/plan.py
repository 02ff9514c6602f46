"""The levels, rows and columns at which each component could find someone."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from adaptdet.detectors.dpm.deformation import MAX_SHIFT
from adaptdet.detectors.dpm.model import BIAS_OCTAVES, ComponentGeometry
from adaptdet.features.pyramid import Pyramid
from adaptdet.kernels.masks import find_row_runs

Span = tuple[float, float]
ALL_ROWS: Span = (-math.inf, math.inf)


@dataclass(frozen=True)
class WindowRange:
    """The corners, on one level's grid, at which to score one component's root."""

    component: int
    level: int
    rows: range
    columns: range

    def get_bias_index(self, pyramid: Pyramid) -> int:
        """Return which of the component's biases applies at this level."""
        return min(self.level // pyramid.interval - pyramid.extra_octave, BIAS_OCTAVES - 1)


def plan_windows(
    pyramid: Pyramid,
    geometries: Sequence[ComponentGeometry],
    heights: Span,
    overhang: float,
    get_foot_rows: Callable[[float], Span] | None = None,
) -> list[WindowRange]:
    """Return the windows for people within `heights`.

    Args:
        overhang: the maximum fraction of a window's height or width that may lie outside the image.
        get_foot_rows: for a person's height, the range of pixel rows in which their feet can be.
    """
    grids = [grid for offset in range(pyramid.interval) for grid in pyramid.plan_octave_grids(offset)[1:]]
    tolerance = 2 ** (0.5 / pyramid.interval)
    plan = []
    for index, geometry in enumerate(geometries):
        min_height = max(heights[0], geometry.heights[0]) / tolerance
        max_height = min(heights[1], geometry.heights[1] or math.inf) * tolerance
        for grid in grids:
            person_height = geometry.person_rows * grid.step[0]
            if not min_height <= person_height <= max_height:
                continue
            spans = []
            axes = zip(grid.shape, geometry.root_size, geometry.margin, pyramid.padding, strict=True)
            for cell_count, extent, margin, padding in axes:
                overhang_cells = min(round(overhang * (extent - 2 * margin) + margin), padding)
                spans.append((-overhang_cells, cell_count - extent + overhang_cells + 1))
            (top, bottom), (left, right) = spans
            foot_rows = get_foot_rows(person_height) if get_foot_rows else ALL_ROWS
            first, last = (row / grid.step[0] - geometry.root_size[0] + geometry.margin[0] for row in foot_rows)
            rows = range(math.floor(min(max(first, top), bottom)), math.ceil(max(min(last + 1, bottom), top)))
            if rows and left < right and min(grid.shape) > 2:
                plan.append(WindowRange(index, grid.index, rows, range(left, right)))
    return plan


def find_required_cells(
    masks: Mapping[WindowRange, np.ndarray | None], geometries: Sequence[ComponentGeometry], interval: int
) -> dict[int, np.ndarray]:
    """Return, for each level, (N, 4) rectangles that cover the windows' roots and every position of their parts.

    Args:
        masks: for each range, which of its windows are scored; None for all.
    """
    rectangles: dict[int, list[np.ndarray]] = {}
    for windows, mask in masks.items():
        geometry = geometries[windows.component]
        top = windows.rows.start
        left = windows.columns.start
        corners = np.array([[0, 0, len(windows.rows), len(windows.columns)]]) if mask is None else find_row_runs(mask)
        roots = corners + np.array([top, left, top + geometry.root_size[0] - 1, left + geometry.root_size[1] - 1])
        rectangles.setdefault(windows.level, []).append(roots)
        if geometry.anchors:
            parts = 2 * roots + np.array([-MAX_SHIFT, -MAX_SHIFT, MAX_SHIFT, MAX_SHIFT])
            rectangles.setdefault(windows.level - interval, []).append(parts)
    return {index: np.concatenate(level_rectangles) for index, level_rectangles in rectangles.items()}
