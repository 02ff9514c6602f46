"""The boosted cascade as a detector."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from adaptdet.boxes import Detections
from adaptdet.detectors.base import Detector, ScanSettings
from adaptdet.detectors.cascade.layers import MAX_DEPTH, Layers
from adaptdet.detectors.cascade.layout import Layout
from adaptdet.detectors.cascade.pyramid import (
    ALL_ROWS,
    OVERHANG,
    CascadeLevel,
    WindowGrid,
    compute_window_boxes,
    plan_mosaic,
)
from adaptdet.detectors.postprocess import finalise_batch
from adaptdet.detectors.scan_mask import ScanMask
from adaptdet.detectors.teaching import TeacherTraits
from adaptdet.kernels.dispatch import can_use_cpu_kernel
from adaptdet.parallel import map_parallel
from adaptdet.scene.priors import ScenePriors
from adaptdet.transfer import upload
from adaptdet_runtime.errors import InputError

LAYER_TENSORS = tuple(field.name for field in fields(Layers))
BYTES_PER_ENLARGED_PIXEL = 1400  # Of the torch definition, at 8 levels an octave


@dataclass(frozen=True)
class CascadeSettings(ScanSettings):
    """The cascade's scan settings, beside those of every detector."""

    overlap: float = 0.65
    overlap_of_smaller: bool = True
    levels_per_octave: int = 8
    rivals: int = 3  # Prune a window once this many of its eight neighbours have greater sums; 0 never does.
    skip_unchanged: bool = True  # Skip what matches the priors' background; see `ScanMask`.

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= self.levels_per_octave <= 32:
            raise InputError(f"levels_per_octave must be from 1 to 32, but is {self.levels_per_octave}.")
        if not 0 <= self.rivals <= 8:
            raise InputError(f"rivals must be from 0 to 8, but is {self.rivals}.")


@dataclass(frozen=True)
class ScoreScale:
    """The affine map from a cascade's sums to SVM margins."""

    zero: float = 0.0
    unit: float = 1.0

    def to_margins(self, sums: Tensor) -> Tensor:
        """Return (N,) margins for (N,) sums of leaves."""
        return (sums - self.zero) / self.unit


class Cascade(Detector[CascadeSettings]):
    """Slides `layers` over a pyramid of granules, and drops each window at the first layer that rejects it."""

    kind = "cascade"
    teacher_traits = TeacherTraits(
        "the cascade", second_opinion="net", seconds_per_pixel=1e-7, delegates_verification=True
    )

    def __init__(
        self,
        layout: Layout,
        layers: Layers,
        scale: ScoreScale | None = None,
        settings: CascadeSettings | None = None,
        priors: ScenePriors | None = None,
    ) -> None:
        super().__init__(settings or CascadeSettings(), priors)
        self.layout = layout
        self.scale = scale or ScoreScale()
        for name in LAYER_TENSORS:
            self.register_buffer(name, getattr(layers, name))

    @property
    def layers(self) -> Layers:
        return Layers(*(getattr(self, name) for name in LAYER_TENSORS))

    def forward(self, windows: Tensor) -> Tensor:
        """Return the (N,) scores of (granules, N) `windows`, which are -inf where a layer rejects one."""
        sums = self.layers.compute_outputs(windows).cumsum(0)
        return self.scale.to_margins(sums[-1]).where((sums >= self.layers.floors[:, None]).all(0), -math.inf)

    def candidates(self, image: Tensor, priors: ScenePriors | None) -> Detections:
        layers = self.layers
        if not (image.is_cpu and can_use_cpu_kernel(layers.leaves)):
            return self.compute_batch_candidates(image[None], priors)
        scan_mask = ScanMask.from_detector(self, image, priors) if self.settings.skip_unchanged else None
        grids = self.plan_grids(image, priors)

        def scan_grid(index: int) -> tuple[np.ndarray, ...]:
            grid = grids[index]
            is_valid = grid.compute_valid_mask(scan_mask)
            if scan_mask and not is_valid.numpy().any():
                return np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.float32)
            positions, sums = self._scan_planes(layers, grid.compute_planes(image), is_valid, self.settings.rivals)
            return np.full(len(positions), index), *np.divmod(positions.numpy(), grid.shape[1]), sums.numpy()

        if not grids:
            return Detections.empty()
        columns = zip(*map_parallel(scan_grid, range(len(grids))), strict=True)
        *windows, sums = (torch.from_numpy(np.concatenate(column)) for column in columns)
        detections = Detections.of(compute_window_boxes(grids, *windows), self.scale.to_margins(sums))
        return detections.above(self.settings.floor)

    def compute_batch_candidates(self, images: Tensor, priors: ScenePriors | None) -> Detections:
        return self.scan_mosaic(images, priors, self.settings.rivals)[0]

    def compute_batch_detections(self, images: Tensor, priors: ScenePriors | None) -> Detections:
        return finalise_batch(self.compute_batch_candidates(images, priors), images, priors, self.settings)

    def scan_mosaic(self, images: Tensor, priors: ScenePriors | None, rivals: int) -> tuple[Detections, Tensor, Tensor]:
        """Scan all levels of all (B, H, W, 3) `images` as one mosaic, so that each layer runs once.

        Returns:
            The N candidates with `frames` as batch indices, the (planes, rows, columns) granules, and the (N,)
            positions of the candidates' windows in them.
        """
        grids = tuple(self.plan_grids(images[0], priors))
        if not grids:
            detections = Detections.empty(images.device)
            return (
                detections,
                images.new_empty(self.layout.recipe.planes, self.layout.rows, self.layout.columns),
                detections.frames,
            )
        mosaic, level_indices = plan_mosaic(images.shape[1:3], grids, images.device)
        planes = mosaic.compute_granules(images).flatten(1, 2)
        height, width = level_indices.shape
        is_valid = (level_indices >= 0).flatten().repeat(len(images))
        is_valid = is_valid[: len(is_valid) - (self.layout.rows - 1) * width - self.layout.columns + 1]
        floors = self.layers.floors.clone()
        floors[-1:].clamp_(min=self.settings.floor * self.scale.unit + self.scale.zero)
        positions, sums = self._scan_planes(replace(self.layers, floors=floors), planes, is_valid, rivals)
        rows = positions // width % height
        columns = positions % width
        levels = level_indices[rows, columns]
        top, left = upload(mosaic.layout.corners, images.device)[levels].T
        boxes = compute_window_boxes(grids, levels, rows - top, columns - left)
        return Detections.of(boxes, self.scale.to_margins(sums), positions // (height * width)), planes, positions

    def estimate_bytes_per_pixel(self) -> float:
        enlargement = max(self.layout.person_height / self.settings.min_height, 0.5)
        return BYTES_PER_ENLARGED_PIXEL * enlargement**2 * self.settings.levels_per_octave / 8

    def plan_grids(self, image: Tensor, priors: ScenePriors | None) -> list[WindowGrid]:
        """Return the pyramid levels to scan in an (H, W, 3) image, each limited to the rows that `priors` allow."""
        bands = (
            (height, priors.compute_row_range(height) if priors else ALL_ROWS)
            for height in self.get_person_heights(image)
        )
        grids = (WindowGrid.from_image_size(image.shape[0], image.shape[1], self.layout, *band) for band in bands)
        return [grid for grid in grids if grid]

    def get_person_heights(self, image: Tensor) -> list[float]:
        """Return the height of the people that each level of an (H, W, 3) image's pyramid finds."""
        min_height = self.settings.min_height
        self.settings.check_enlargement(image, self.layout.person_height / min_height)
        max_height = min(len(image) * (1 + 2 * OVERHANG), self.settings.max_height or math.inf)
        level_count = math.floor(self.settings.levels_per_octave * math.log2(max_height / min_height)) + 1
        return [min_height * 2 ** (level / self.settings.levels_per_octave) for level in range(level_count)]

    def scan_level(self, level: CascadeLevel) -> tuple[Tensor, Tensor]:
        """Return the positions and scores of the windows that pass every layer and the floor, with no pruning."""
        positions, sums = self._scan_planes(self.layers, level.planes, level.compute_valid_mask(), 0)
        scores = self.scale.to_margins(sums)
        is_kept = scores >= self.settings.floor
        return positions[is_kept], scores[is_kept]

    def _scan_planes(self, layers: Layers, planes: Tensor, is_valid: Tensor, rivals: int) -> tuple[Tensor, Tensor]:
        offsets = self.layout.compute_offsets(planes.shape[1], planes.shape[2], planes.device)
        return layers.scan_windows(planes.flatten(), offsets, is_valid, rivals, planes.shape[2])

    def weights(self) -> dict[str, Tensor]:
        scale = torch.tensor([self.scale.zero, self.scale.unit], dtype=torch.float64)
        return vars(self.layers) | self.layout.to_tensors() | {"scale": scale}

    @classmethod
    def from_weights(cls, weights: dict[str, Tensor], settings: dict[str, Any]) -> Self:
        try:
            layout = Layout.from_tensors(weights)
            scale = ScoreScale(*weights["scale"].tolist())
            layers = Layers(*(weights[name] for name in LAYER_TENSORS))
            is_valid = is_valid_cascade(layout, layers) and scale.unit > 0
        except (KeyError, TypeError, ValueError, IndexError, RuntimeError):
            is_valid = False
        if not is_valid:
            raise InputError("The cascade is damaged: its trees, layers and window do not fit each other.")
        return cls(layout, layers, scale, CascadeSettings(**settings))


def is_valid_cascade(layout: Layout, layers: Layers) -> bool:
    """Return whether the kernels, which check no index, can safely run this model."""
    tree_count, node_count = layers.cuts.shape
    types = [torch.int32, torch.int32, torch.int16, torch.float32, torch.int64, torch.float32]
    indices = torch.stack([layers.first, layers.second])
    return (
        [tensor.dtype for tensor in vars(layers).values()] == types
        and layout.is_valid
        and 1 <= layers.depth <= MAX_DEPTH
        and node_count == 2**layers.depth - 1
        and indices.shape == (2, tree_count, node_count)
        and layers.leaves.shape == (tree_count, node_count + 1)
        and layers.floors.shape == layers.ends.shape == (len(layers),)
        and bool((layers.sizes > 0).all() and layers.ends[-1] == tree_count)
        and bool(((indices >= 0) & (indices < layout.granules)).all())
    )
