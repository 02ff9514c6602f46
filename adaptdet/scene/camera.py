"""What a detector knows about the camera that it was adapted to."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from adaptdet.boxes import Detections
from adaptdet.io.models import add_key_prefix, extract_key_prefix
from adaptdet.scene.priors import ScenePriors, ViewGroup, has_aspect_ratio
from adaptdet.scene.region import Region
from adaptdet.scene.view_shift import estimate_view_shifts
from adaptdet_runtime.detection.view import NO_SHIFT, Shift, View

TENSOR_PREFIXES = "priors.", "region.", "camera."


@dataclass(frozen=True, eq=False)
class Camera:
    """Everything is optional: a generic detector knows nothing."""

    size: tuple[int, int] | None = None  # The width and height of the training frames
    heights_scale: bool = False  # Whether the detector's min_height and max_height are in that size's pixels.
    priors: ScenePriors | None = None  # The perspective and the background, for the papers' detectors
    region: Region | None = None  # Where nobody is reported.
    view: View | None = None  # For recognising the scene where there is no background.
    light: tuple[float, float] | None = None  # The minimum and maximum mean brightness of the training frames

    def __deepcopy__(self, _: dict[int, Any]) -> Self:
        return self

    def estimate_shift(self, image: Tensor) -> Shift | None:
        """Return how far the camera has shifted in an (H, W, 3) image, or None if that shows another view."""
        if self.priors:
            return self.priors.estimate_shift(image)
        if self.size and not has_aspect_ratio(image, *self.size):
            return None
        return self.view.estimate_shift(image.cpu().numpy()) if self.view else NO_SHIFT

    def estimate_shifts(self, images: Tensor) -> list[Shift | None]:
        """Return `estimate_shift` for each of (B, H, W, 3) images, computed on their device."""
        if self.priors:
            return self.priors.estimate_shifts(images)
        if self.size and not has_aspect_ratio(images[0], *self.size):
            return [None] * len(images)
        return estimate_view_shifts(self.view, images[..., 1]) if self.view else [NO_SHIFT] * len(images)

    def get_priors(self, image: Tensor) -> ScenePriors | None:
        """Return the priors at the image's resolution and shift, or None if it shows another view."""
        return self.priors.for_image(image) if self.priors else None

    def group_by_view(self, images: Tensor) -> list[ViewGroup]:
        """Split (B, H, W, 3) images by their result of `get_priors`."""
        return self.priors.group_by_view(images) if self.priors else [ViewGroup(list(range(len(images))), images, None)]

    def compute_height_factor(self, image: Tensor) -> float:
        """Return the factor on the height range for another resolution of the same view, and otherwise 1."""
        if self.size and self.heights_scale and len(image) != self.size[1] and self.estimate_shift(image):
            return len(image) / self.size[1]
        return 1.0

    def find_excluded(self, boxes: Tensor, image: Tensor) -> Tensor:
        """Return (N,) which boxes lie in the excluded region, which moves with a shift and is off on another camera."""
        needs_shift = self.region and self.region.tied and len(boxes)
        return self._find_covered(boxes, image, self.estimate_shift(image) if needs_shift else NO_SHIFT)

    def find_excluded_in_batch(self, detections: Detections, images: Tensor) -> Tensor:
        """Like `find_excluded`, for detections on the CPU whose `frames` are indices into (B, H, W, 3) `images`."""
        shifts = self.estimate_shifts(images) if self.region and self.region.tied else [NO_SHIFT] * len(images)
        is_excluded = torch.zeros(len(detections), dtype=torch.bool)
        for index, rows in detections.group_by_frame():
            is_excluded[rows] = self._find_covered(detections.boxes[rows], images[index], shifts[index])
        return is_excluded

    def _find_covered(self, boxes: Tensor, image: Tensor, shift: Shift | None) -> Tensor:
        if self.region and shift and len(boxes):
            return self.region.covers_tensors(boxes, image.shape[1], image.shape[0], shift)
        return torch.zeros_like(boxes[:, 0], dtype=torch.bool)

    def with_frame_size(self, width: int, height: int) -> Self:
        """Return a copy whose height range and region belong to this camera, at this size."""
        region = self.region and replace(self.region, tied=True)
        return replace(self, size=(width, height), heights_scale=True, region=region)

    def serialise(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return its part of a model file: tensors, and a description for JSON."""
        tensors: dict[str, Tensor] = {}
        description: dict[str, Any] = {}
        if self.priors:
            description["priors"] = self.priors.to_description()
            tensors |= add_key_prefix("priors", self.priors.to_tensors())
        if self.region:
            description["region"] = {"tied": self.region.tied}
            tensors["region.mask"] = torch.tensor(self.region.mask)
        if self.size:
            description["camera"] = {"frame_size": self.size, "heights_scale": self.heights_scale, "light": self.light}
        if self.view:
            tensors["camera.view"] = torch.tensor(self.view.edges)
        return tensors, description

    @classmethod
    def deserialise(cls, tensors: dict[str, Tensor], description: dict[str, Any]) -> Self:
        """The inverse of `serialise`."""
        camera = cls(view=View(tensors["camera.view"].numpy()) if "camera.view" in tensors else None)
        if "priors" in description:
            camera = replace(
                camera, priors=ScenePriors.deserialise(description["priors"], extract_key_prefix("priors", tensors))
            )
        if "region" in description:
            mask = tensors["region.mask"]
            if mask.ndim != 2 or not mask.numel():
                raise ValueError("its excluded region is not a 2-D mask.")
            camera = replace(camera, region=Region(mask.bool().numpy(), bool(description["region"]["tied"])))
        if saved := description.get("camera"):
            width, height = map(int, saved["frame_size"])
            if min(width, height) < 1:
                raise ValueError("its camera's frames have no size.")
            light = saved.get("light") and tuple(saved["light"])
            camera = replace(camera, size=(width, height), heights_scale=bool(saved["heights_scale"]), light=light)
        return camera
