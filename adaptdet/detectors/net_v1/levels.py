"""The pyramid that the network scans: one level for each octave of heights, limited to the rows that can hold them."""

import math
from dataclasses import dataclass

import numpy as np

from adaptdet.detectors.net_v1.network import OCTAVE_MIN_HEIGHT, STRIDE
from adaptdet.scene.priors import ScenePriors

OCTAVE_TOLERANCE = 1.12  # A level also reports heights that are outside its octave by this factor.
ROW_MARGIN = 0.05  # The fraction of a person's height that is scanned above the head and below the feet


@dataclass(frozen=True)
class OctaveLevel:
    """One octave of heights, and the rows to scan for them."""

    cell_size: int  # The frame's pixels per output cell
    top: int  # From `top` to `bottom` is a whole number of cells.
    bottom: int
    min_height: float  # Of the boxes to report
    max_height: float


def compute_first_cell_size(min_height: float) -> int:
    """Return the cell size of the finest level. It is a whole number of pixels, so that no frame needs resizing."""
    return max(math.floor(min_height * STRIDE / OCTAVE_MIN_HEIGHT + 0.2), 1)


def plan_levels(
    width: int, height: int, min_height: float, max_height: float | None, priors: ScenePriors | None
) -> list[OctaveLevel]:
    """Return the levels that cover people from `min_height` to `max_height` in a frame of `width` by `height`."""
    levels = []
    cell_size = first_cell_size = compute_first_cell_size(min_height)
    max_height = max_height or math.inf
    while cell_size * OCTAVE_MIN_HEIGHT / STRIDE <= min(max_height, height) and cell_size <= width:
        octave_start = cell_size * OCTAVE_MIN_HEIGHT / STRIDE
        # Levels overlap, so each needs only the rows of the heights that no other level reports.
        exclusive_min = min_height if cell_size == first_cell_size else min(octave_start * OCTAVE_TOLERANCE, max_height)
        exclusive_max = max(min(2 * octave_start / OCTAVE_TOLERANCE, max_height), exclusive_min)
        heights = np.geomspace(exclusive_min, exclusive_max, 5)
        foot_rows = np.array([priors.compute_row_range(value) if priors else (0, height) for value in heights], float)
        foot_rows[foot_rows[:, 0] > height + heights / 3] = math.inf, -math.inf  # Mostly below the frame.
        first_row = max((foot_rows[:, 0] - (1 + ROW_MARGIN) * heights).min(), 0)
        last_row = min((foot_rows[:, 1] + ROW_MARGIN * heights).max(), height)
        if last_row - first_row >= cell_size:
            row_count = int((last_row - first_row) // cell_size) * cell_size
            top = int(last_row) - row_count if last_row == height else int(first_row)
            reported_min = 0 if cell_size == first_cell_size else octave_start / OCTAVE_TOLERANCE
            reported_max = min(2 * octave_start * OCTAVE_TOLERANCE, max_height)
            levels.append(OctaveLevel(cell_size, top, top + row_count, reported_min, reported_max))
        cell_size *= 2
    return levels
