"""The adaptive DPM: a mixture of mirrored star models behind a linear transform P of each HOG cell."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from adaptdet.boxes import UNTRACKED, Detections
from adaptdet.detectors.base import Detector, ScanSettings
from adaptdet.detectors.dpm.model import PART_SIZE, Component, ComponentGeometry, FilterPair
from adaptdet.detectors.dpm.placements import Placements
from adaptdet.detectors.dpm.plan import plan_windows
from adaptdet.detectors.dpm.search import Levels, Search
from adaptdet.detectors.postprocess import finalise_batch
from adaptdet.detectors.scan_mask import ScanMask
from adaptdet.detectors.teaching import TeacherTraits
from adaptdet.features.hog import CHANNELS
from adaptdet.features.pyramid import CELL, Pyramid
from adaptdet.features.resize import as_planes
from adaptdet.scene.priors import ScenePriors
from adaptdet_runtime.errors import InputError, check_numbers, check_range

BYTES_PER_ENLARGED_PIXEL = 400  # Of the torch definition, at 5 levels an octave


@dataclass(frozen=True)
class DPMSettings(ScanSettings):
    """The DPM's scan settings, beside those of every detector."""

    threshold: float = -0.5
    overlap_of_smaller: bool = True
    interval: int = 5  # Pyramid levels to an octave.
    extra_octave: bool = False  # Reach small people with finer cells, as the reference can, instead of enlarging.
    overhang: float = 0.25  # The fraction of a window's height or width that may lie outside the image.
    patience: int = 100  # See `score_sparse`; 0 scores the parts of every window.
    skip_unchanged: bool = True  # Skip what matches the priors' background; see `ScanMask`.
    regress_boxes: bool = True
    soft_bins: bool = False
    max_boxes: int | None = None  # The best of each frame. A detector whose scores have drifted finds hundreds.

    def __post_init__(self) -> None:
        check_numbers(self, ("floor", "threshold"))
        super().__post_init__()
        check_range("max_boxes", self.max_boxes, 1)
        if not 1 <= self.interval <= 40:
            raise InputError(f"interval must be from 1 to 40 levels an octave, but is {self.interval}.")
        if self.patience < 0 or not 0 <= self.overhang <= 1:
            raise InputError(
                f"patience ({self.patience}) must be 0 or more, and overhang ({self.overhang}) from 0 to 1."
            )


class DPM(Detector[DPMSettings]):
    """A deformable part model.

    Args:
        components: each represents a mirrored pair of star models.
        transform: the (32, 32) matrix P, which acts on each HOG cell; by default the identity.
    """

    kind = "dpm"
    teacher_traits = TeacherTraits("the DPM", second_opinion="net", delegates_verification=True)

    def __init__(
        self, components: Sequence[Component], transform: Tensor | None = None, settings: DPMSettings | None = None
    ) -> None:
        super().__init__(settings or DPMSettings())
        self._components = nn.ModuleList(components)
        self.transform = nn.Parameter(torch.eye(CHANNELS).to(components[0].root) if transform is None else transform)
        self._scan_pairs: list[FilterPair] = []  # Only in the copy from `prepare_scan`

    @property
    def components(self) -> list[Component]:
        return [component for component in self._components if isinstance(component, Component)]

    def weights(self) -> dict[str, Tensor]:
        return {"transform": self.transform, **self._components.state_dict(prefix="components.")}

    @classmethod
    def from_weights(cls, weights: dict[str, Tensor], settings: dict[str, Any]) -> Self:
        grouped: dict[int, dict[str, Tensor]] = {}
        for key in weights.keys() - {"transform"}:
            _, index, name = key.split(".")
            grouped.setdefault(int(index), {})[name] = weights[key]
        components = [Component(**grouped[index]) for index in sorted(grouped)]
        return cls(components, weights["transform"].reshape(CHANNELS, CHANNELS), DPMSettings(**settings))

    @torch.no_grad()
    def prepare_scan(self) -> Self:
        """Return a copy that transforms and quantises its filters once, and not for every frame."""
        detector = self.with_settings()
        detector._scan_pairs = self._get_filter_pairs()
        return detector

    def _get_filter_pairs(self) -> list[FilterPair]:
        return self._scan_pairs or [component.make_filter_pair(self.transform) for component in self.components]

    def _get_geometries(self) -> list[ComponentGeometry]:
        return [pair.geometry for pair in self._scan_pairs] or [
            component.read_geometry() for component in self.components
        ]

    def compute_upscale_factor(self) -> float:
        """Return the enlargement at which the components reach down to `min_height`."""
        min_height = self.settings.min_height
        return max(
            geometry.person_rows * CELL / (1 + self.settings.extra_octave) / max(min_height, geometry.heights[0])
            for geometry in self._get_geometries()
            if min_height <= (geometry.heights[1] or math.inf)
        )

    def plan_search(self, height: int, width: int, priors: ScenePriors | None = None) -> Search:
        """Return the search for images of this size."""
        settings = self.settings
        pairs = self._get_filter_pairs()
        geometries = [pair.geometry for pair in pairs]
        rows, columns = (max(PART_SIZE - 1, *(geometry.root_size[axis] for geometry in geometries)) for axis in (0, 1))
        factor = self.compute_upscale_factor()
        pyramid = Pyramid(height, width, factor, settings.interval, settings.extra_octave, (rows, columns))
        heights = settings.min_height, settings.max_height or math.inf
        plan = plan_windows(
            pyramid, geometries, heights, settings.overhang, priors.compute_row_range if priors else None
        )
        return Search(pyramid, pairs, plan, settings.floor, settings.patience, settings.soft_bins)

    def forward(self, images: Tensor) -> Detections:
        """Return every window above the floor in (B, 3, H, W) floats from 0 to 255, with `frames` as batch indices.

        Gradients flow from the scores to the pixels, `transform` and the components' weights.
        """
        return self.as_detections(self.plan_search(*images.shape[2:]).run(images), *images.shape[2:])

    def candidates(self, image: Tensor, priors: ScenePriors | None) -> Detections:
        return self.as_detections(self.find_placements(image, priors), *image.shape[:2])

    def compute_batch_candidates(self, images: Tensor, priors: ScenePriors | None) -> Detections:
        return self.as_detections(self.find_placements(images, priors), *images.shape[1:3])

    def postprocess(self, candidates: Detections, image: Tensor, priors: ScenePriors | None) -> Detections:
        return super().postprocess(candidates, image, priors)[: self.settings.max_boxes]

    def compute_batch_detections(self, images: Tensor, priors: ScenePriors | None) -> Detections:
        candidates = self.compute_batch_candidates(images, priors)
        return finalise_batch(candidates, images, priors, self.settings, self.settings.max_boxes)

    def estimate_bytes_per_pixel(self) -> float:
        return BYTES_PER_ENLARGED_PIXEL * max(self.compute_upscale_factor(), 0.5) ** 2 * self.settings.interval / 5

    def find_placements(
        self, image: Tensor, priors: ScenePriors | None = None, levels: Levels | None = None
    ) -> list[Placements]:
        """Return each component's placements above the floor in an (H, W, 3) image, or in a batch of them.

        Args:
            levels: a dictionary that receives the pyramid's features, by level.
        """
        images = image if image.ndim == 4 else image[None]
        self.settings.check_enlargement(images[0], self.compute_upscale_factor())
        search = self.plan_search(images.shape[1], images.shape[2], priors)
        if self.settings.skip_unchanged and image.ndim == 3:
            search = replace(search, scan_mask=ScanMask.from_detector(self, image, priors))
        return search.run(as_planes(images, self.transform.dtype), levels)

    def as_detections(self, placements: list[Placements], height: int, width: int) -> Detections:
        """Convert each component's placements to boxes in an image of this size, and concatenate them."""
        boxes = [
            windows.predict_boxes(component, width, height)
            if self.settings.regress_boxes
            else windows.compute_root_boxes(component)
            for windows, component in zip(placements, self.components, strict=True)
        ]
        scores = torch.cat([windows.scores for windows in placements])
        images = torch.cat([windows.images for windows in placements])
        return Detections(torch.cat(boxes), scores, images, torch.full_like(images, UNTRACKED))
