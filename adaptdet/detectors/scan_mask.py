"""The parts of a fixed camera's frame that a scan on the CPU needs to visit.

Where a frame matches the background, the detector would find what it finds in the background. So a scan may skip
every window except those that show a change, and those in which the background itself holds a person.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, cast
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from adaptdet.boxes import PERSON_ASPECT, set_aspect_ratio
from adaptdet.detectors.base import Detector
from adaptdet.kernels import masks as kernels
from adaptdet.scene.background import Background
from adaptdet.scene.priors import ScenePriors

MIN_CHANGE = 0.1  # The fraction of a window's person that must be foreground.
CACHE_SIZE = 8  # Scans of one background, by different detectors or at different sizes.

_static_masks: WeakKeyDictionary[Background, dict[Any, Tensor]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class ScanMask:
    """A map of where a frame needs scanning."""

    sums: np.ndarray  # The summed-area table of a small map from 0 to 1
    scale: tuple[float, float]  # The map's rows and columns for each pixel of the frame

    @classmethod
    def from_detector(cls, detector: Detector, image: Tensor, priors: ScenePriors | None) -> "ScanMask | None":
        """Return the mask for an (H, W, 3) image, or None if every window must be scanned."""
        if not (image.is_cpu and priors and priors.background and priors.weights.foreground):
            return None
        foreground = cast(Tensor, priors.compute_foreground(image))
        static_mask = _get_static_mask(detector, priors, priors.background, foreground.shape)
        return cls.from_map(foreground.maximum(static_mask), image)

    @classmethod
    def from_map(cls, interest: Tensor, image: Tensor) -> "ScanMask":
        """Build the mask from an (h, w) map of `interest` that spans the (H, W, 3) `image`."""
        sums = torch.nn.functional.pad(interest, (1, 0, 1, 0)).cumsum(1, dtype=torch.float64).cumsum(0)
        return cls(sums.numpy(), (interest.shape[0] / image.shape[0], interest.shape[1] / image.shape[1]))

    def select_windows(self, rows: np.ndarray, columns: np.ndarray, person_height: float) -> np.ndarray:
        """Return (rows, columns) whether to scan for a person of `person_height` centred at each of these pixels."""
        half_heights = np.array([[-0.5], [0.5]]) * person_height
        limits = (
            ((centres + half_heights * aspect) * scale + 0.5).clip(0, size - 1).astype(np.int64)
            for centres, aspect, scale, size in zip(
                (rows, columns), (1, PERSON_ASPECT), self.scale, self.sums.shape, strict=True
            )
        )
        return kernels.threshold_box_means(self.sums, *limits, MIN_CHANGE)


@torch.no_grad()
def _get_static_mask(detector: Detector, priors: ScenePriors, background: Background, size: torch.Size) -> Tensor:
    """Return a map of `size` that is 1 where the detector finds someone in the background, or someone stands."""
    checksum = sum(float(tensor.sum()) for tensor in detector.weights().values() if tensor.is_floating_point())
    key = detector.kind, detector.settings, checksum, priors.width, priors.height, priors.perspective, priors.weights
    cache = _static_masks.setdefault(background, {})
    if (mask := cache.get(key)) is not None:
        return mask
    image = background.resize(priors.width, priors.height).image
    candidates = detector.candidates(image, replace(priors, background=None))
    boxes = candidates.boxes[candidates.scores + priors.score(candidates.boxes, image) >= detector.settings.floor]
    if priors.in_background is not None:
        boxes = torch.cat([boxes, priors.in_background.to(boxes)])
    mask = torch.zeros(size)
    scale = torch.tensor([size[1] / priors.width, size[0] / priors.height] * 2)
    for x1, y1, x2, y2 in (set_aspect_ratio(boxes) * scale).clamp(min=0).tolist():
        mask[int(y1) : math.ceil(y2), int(x1) : math.ceil(x2)] = 1
    if len(cache) >= CACHE_SIZE:
        cache.clear()
    cache[key] = mask
    return mask
