"""Run every component over the planned windows of a pyramid."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from adaptdet.detectors.dpm.dense_plan import plan_dense_search
from adaptdet.detectors.dpm.model import ComponentGeometry, FilterPair
from adaptdet.detectors.dpm.placements import Placements
from adaptdet.detectors.dpm.plan import WindowRange, find_required_cells
from adaptdet.detectors.dpm.scoring import ScoredWindows, ScoringTask, score_dense, score_sparse
from adaptdet.detectors.scan_mask import ScanMask
from adaptdet.features.pyramid import HogLevel, Pyramid
from adaptdet.kernels.dispatch import can_use_cpu_kernel, needs_gradient
from adaptdet.parallel import map_parallel
from adaptdet.transfer import upload

Levels = dict[int, HogLevel]


@dataclass(frozen=True, eq=False)
class Search:
    """One pass over a batch of equal-sized images. Only the CPU kernels use `patience` and `scan_mask`."""

    pyramid: Pyramid
    pairs: Sequence[FilterPair]  # One for each component
    plan: Sequence[WindowRange]
    floor: float
    patience: int = 0
    soft: bool = False
    scan_mask: ScanMask | None = None

    @property
    def geometries(self) -> tuple[ComponentGeometry, ...]:
        return tuple(pair.geometry for pair in self.pairs)

    def run(self, images: Tensor, levels: Levels | None = None) -> list[Placements]:
        """Return each component's placements above the floor in (B, 3, H, W) floats.

        Args:
            levels: a dictionary that receives the pyramid's features, by level.
        """
        weights = [tensor for pair in self.pairs for tensor in (pair.roots, pair.parts, pair.costs, pair.bias)]
        if not self.plan:
            results = {}
        elif can_use_cpu_kernel(images, *weights):
            results = self._run_sparse(images, levels)
        else:
            # float16 moves a score by about 0.001.
            is_half = images.is_cuda and images.dtype == torch.float32 and not needs_gradient(images, *weights)
            results = self._run_dense(images, levels, torch.float16 if is_half else images.dtype)
        return [
            self._to_placements(pair, results.get(index) or ScoredWindows.empty(pair))
            for index, pair in enumerate(self.pairs)
        ]

    def _run_dense(self, images: Tensor, levels: Levels | None, dtype: torch.dtype) -> dict[int, ScoredWindows]:
        mosaic, tables = plan_dense_search(self.pyramid, tuple(self.plan), self.geometries, images.device)
        features = mosaic.compute_features(images, self.soft, dtype)
        if levels is not None:
            for index, origin in mosaic.origins.items():
                levels[index] = HogLevel(self.pyramid.get_grid(index), features, origin)
        return {index: score_dense(self.pairs[index], features, table, self.floor) for index, table in tables.items()}

    def _run_sparse(self, images: Tensor, levels: Levels | None) -> dict[int, ScoredWindows]:
        pieces: dict[int, list[tuple[np.ndarray, ...]]] = {}
        for results in map_parallel(partial(self._score_chain, images, levels), range(self.pyramid.interval)):
            for component, columns in results:
                pieces.setdefault(component, []).append(columns)
        return {
            component: ScoredWindows(*(torch.from_numpy(np.concatenate(column)) for column in zip(*rows, strict=True)))
            for component, rows in pieces.items()
        }

    def _score_chain(
        self, images: Tensor, kept_levels: Levels | None, offset: int
    ) -> list[tuple[int, tuple[np.ndarray, ...]]]:
        """Score levels `offset`, `offset + interval`, and so on. Return each task's component and its result."""
        interval = self.pyramid.interval
        masks = {windows: self._select_windows(windows) for windows in self.plan if windows.level % interval == offset}
        masks = {windows: mask for windows, mask in masks.items() if mask is None or mask.any()}
        rectangles = find_required_cells(masks, self.geometries, interval)
        levels = {} if kept_levels is None else kept_levels
        results = []
        for level in self.pyramid.compute_levels(images, offset, rectangles, self.soft, fixed_point=True):
            levels[level.grid.index] = level
            for index, windows in enumerate(self.plan):
                if windows.level == level.grid.index and windows in masks:
                    pair = self.pairs[windows.component]
                    part_level = levels[windows.level - interval] if pair.geometry.anchors else level
                    task = ScoringTask(index, windows, level, part_level, windows.get_bias_index(self.pyramid))
                    results.append(
                        (windows.component, score_sparse(pair, task, masks[windows], self.floor, self.patience))
                    )
            if kept_levels is None:
                levels.pop(level.grid.index - interval, None)
        return results

    def _select_windows(self, windows: WindowRange) -> np.ndarray | None:
        if self.scan_mask is None:
            return None
        geometry = self.pairs[windows.component].geometry
        step = self.pyramid.get_grid(windows.level).step
        rows, columns = (
            (np.arange(span.start, span.stop) + size / 2) * pixels
            for span, size, pixels in zip((windows.rows, windows.columns), geometry.root_size, step, strict=True)
        )
        return self.scan_mask.select_windows(rows, columns, geometry.person_rows * step[0])

    def _to_placements(self, pair: FilterPair, scored: ScoredWindows) -> Placements:
        indices, images, sides = scored.locations[:, :3].unbind(1)
        cells = scored.locations[:, 3:]
        level_table = [(windows.level, windows.get_bias_index(self.pyramid)) for windows in self.plan]
        levels, octaves = upload(level_table, cells.device, torch.int64).view(-1, 2)[indices].T
        step_table = [self.pyramid.get_grid(windows.level).step for windows in self.plan]
        steps = upload(step_table, cells.device, scored.scores.dtype).view(-1, 2)[indices]
        part_cells = 2 * cells[:, None] + pair.anchors[sides] + scored.shifts
        return Placements(scored.scores, images, sides, levels, octaves, cells, steps, scored.shifts, part_cells)
