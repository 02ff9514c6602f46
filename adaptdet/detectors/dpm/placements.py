"""Windows with their parts placed: their boxes, and the features in which their scores are linear."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

import torch
import torch.nn.functional as F
from torch import Tensor

from adaptdet.boxes import clip_boxes
from adaptdet.detectors.dpm.deformation import compute_shift_features
from adaptdet.detectors.dpm.model import BIAS_OCTAVES, Component
from adaptdet.features.hog import CHANNELS, MIRRORED_CHANNELS, as_floats
from adaptdet.features.pyramid import HogLevel
from adaptdet.transfer import upload
from adaptdet_runtime.geometry import compute_centres


@dataclass(frozen=True, eq=False)
class Placements:
    """N placements of one component. Pairs are (y, x)."""

    scores: Tensor  # (N,)
    images: Tensor  # (N,) the index in the batch
    sides: Tensor  # (N,) 1 where mirrored
    levels: Tensor  # (N,) the root's pyramid level
    octaves: Tensor  # (N,) which of the component's biases applies
    cells: Tensor  # (N, 2) the root's corner on its level's grid
    steps: Tensor  # (N, 2) source pixels for each root cell
    shifts: Tensor  # (N, P, 2) each part's displacement from its anchor, in part cells
    part_cells: Tensor  # (N, P, 2) each part's corner on the grid an octave below

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: Tensor) -> "Placements":
        return Placements(*(getattr(self, column.name)[rows] for column in fields(self)))

    def compute_root_boxes(self, component: Component) -> Tensor:
        """Return (N, 4) the person's box as the root alone gives it."""
        size = upload(component.root.shape[:2], self.steps.device, component.margin.dtype)
        corners = (self.cells + component.margin) * self.steps, (self.cells + size - component.margin) * self.steps
        return torch.cat([corner.flip(1) for corner in corners], 1)

    def compute_regression_inputs(self, component: Component, width: int, height: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the box predictor's terms: (N, 4) clipped windows, their (N, 4) units, and (N, 2P + 3) inputs."""
        windows = self.compute_root_boxes(component)
        clipped = clip_boxes(windows, width, height)
        # The reference measures a window from its first pixel to its last, on an image with 8 pixels to a cell.
        unit = (clipped[:, 2:] - clipped[:, :2] - self.steps.flip(1) / 8).clamp(min=1)
        half_part = upload([side / 2 for side in component.parts.shape[1:3]], unit.device, unit.dtype)
        part_centres = ((self.part_cells + half_part) * self.steps[:, None] / 2).flip(2)
        centres = torch.cat([compute_centres(windows)[:, None], part_centres], 1)
        offsets = (centres - compute_centres(clipped)[:, None]) / unit[:, None]
        return clipped, unit.repeat(1, 2), F.pad(offsets.flatten(1), (0, 1), value=1.0)

    def predict_boxes(self, component: Component, width: int, height: int) -> Tensor:
        """Return (N, 4) the windows, corrected by the positions of their parts."""
        clipped, unit, inputs = self.compute_regression_inputs(component, width, height)
        return clipped + unit * (component.regression[self.sides] * inputs[:, None]).sum(2)

    def gather_features(self, component: Component, levels: Mapping[int, HogLevel], interval: int) -> Tensor:
        """Return (N, D) rows whose product with `component.to_vector()` is the score when P is the identity.

        Mirrored placements are mirrored back, since both sides share their weights.
        """
        dtype = component.root.dtype
        root = self._gather_cells(levels, self.levels, self.cells[:, None], component.root[None])
        parts = self._gather_cells(levels, self.levels - interval, self.part_cells, component.parts)
        shifts = self.shifts.to(dtype)
        shifts[..., 1] *= 1 - 2 * self.sides[:, None]
        columns = root, parts, compute_shift_features(shifts), F.one_hot(self.octaves, BIAS_OCTAVES).to(dtype)
        return torch.cat([column.flatten(1) for column in columns], 1)

    def _gather_cells(
        self, levels: Mapping[int, HogLevel], level_indices: Tensor, corners: Tensor, filters: Tensor
    ) -> Tensor:
        """Return (N, F, rows, columns, 32) the cells under (F, rows, columns, 32) `filters` at (N, F, 2) `corners`."""
        cells = filters.new_empty(len(self), *filters.shape)
        if not cells.numel():
            return cells
        origins = [levels[index].origin if index in levels else (0, 0) for index in range(max(levels) + 1)]
        corners = corners - upload(origins, corners.device)[level_indices, None]
        features, *others = (level.features for level in levels.values())
        if all(other is features for other in others):  # One mosaic
            return _crop_cells(features, self.images, self.sides, corners, filters.shape[1:3]).to(filters.dtype)
        for index in level_indices.unique().tolist():
            rows = (level_indices == index).nonzero()[:, 0]
            cells[rows] = _crop_cells(
                levels[index].features, self.images[rows], self.sides[rows], corners[rows], filters.shape[1:3]
            )
        return cells


def _crop_cells(features: Tensor, images: Tensor, sides: Tensor, corners: Tensor, size: Sequence[int]) -> Tensor:
    """Return (N, F, *size, 32) cells of (B, H, W, 32) `features` from (N, F, 2) `corners`, mirrored on side 1."""
    _, height, width, _ = features.shape
    offsets = torch.arange(size[0])[:, None] * width + torch.arange(size[1])
    offsets = upload(torch.stack([offsets, offsets.flip(1)]), corners.device)[sides, None]
    indices = ((images[:, None] * height + corners[..., 0]) * width + corners[..., 1])[..., None, None] + offsets
    cells = features.reshape(-1, CHANNELS).index_select(0, indices.flatten()).view(*indices.shape, CHANNELS)
    channels = upload([range(CHANNELS), MIRRORED_CHANNELS], corners.device)[sides, None, None, None]
    return as_floats(cells.gather(4, channels.expand_as(cells)))
