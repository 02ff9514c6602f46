"""What a detector knows about its camera before it scores a window."""

import logging
import math
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from adaptdet.boxes import set_aspect_ratio, suppress_non_maxima
from adaptdet.nms import find_overlapping, suppress_batch
from adaptdet.scene.background import Background, ForegroundCache, compute_foreground_fractions
from adaptdet.scene.perspective import MIN_SPREAD, Perspective, compute_foot_points
from adaptdet.transfer import upload
from adaptdet_runtime.detection.view import NO_SHIFT, Shift
from adaptdet_runtime.errors import check_range
from adaptdet_runtime.geometry import compute_heights, compute_ioa, compute_iou

CONFIDENT_SCORE = -0.2  # Of a window that counts as evidence against the perspective.
MAX_OUTLIER_FRACTION = 0.3  # Of those windows
MIN_WARNING_WINDOWS = 8
MIN_ADULT_SCORE = -0.7  # From this score, a window of the expected height explains the shorter ones on it.
ADULT_OVERLAP = 0.7  # The NMS threshold among such windows

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PriorWeights:
    """How much the scene priors may lower a score."""

    height: float = 0.12  # The score lost for each squared standard deviation from the expected height.
    band: float = 3.0  # Standard deviations of height beyond which nothing is scanned.
    foreground: float = 0.6  # The score lost by a box that shows only the background...
    enough_foreground: float = 0.4  # ...falling to 0 once this fraction of the body is foreground.
    shortest: float = 0.55  # A child or someone seated, down to this fraction of the expected height...
    short_cost: float = 0.15  # ...loses no more than this.

    def __post_init__(self) -> None:
        for name in ("height", "foreground", "short_cost"):
            check_range(f"priors.{name}", getattr(self, name), 0)
        check_range("priors.band", self.band, 0, above=True)
        for name in ("enough_foreground", "shortest"):
            check_range(f"priors.{name}", getattr(self, name), 0, 1, above=True)


class ViewGroup(NamedTuple):
    """The images of a batch to which the same priors apply."""

    indices: list[int]  # In the batch
    images: Tensor  # (B, H, W, 3)
    priors: "ScenePriors | None"


@dataclass(frozen=True, eq=False)
class ScenePriors:
    """Priors only ever lower a score, so a scan may stop at the detector's floor."""

    width: int
    height: int
    perspective: Perspective | None = None
    background: Background | None = None  # None for a moving camera.
    in_background: Tensor | None = None  # (N, 4) people who stood long enough to be part of the background.
    weights: PriorWeights = PriorWeights()
    foreground_cache: ForegroundCache | None = field(default=None, repr=False)  # Of the images that they were fitted to
    warnings: list[str] = field(default_factory=list, repr=False)  # Shared by copies, so that a video warns once.

    @property
    def is_camera_unverifiable(self) -> bool:
        """Whether they are a moving camera's, whose frames cannot be told from another camera's by appearance."""
        return self.background is None and self.weights.shortest < 1

    def estimate_shift(self, image: Tensor, cache: ForegroundCache | None = None) -> Shift | None:
        """Return how far the camera has shifted in an (H, W, 3) image, or None if that shows another view.

        Without a background, only the image's aspect ratio can be checked.
        """
        if self.background is None:
            return NO_SHIFT if has_aspect_ratio(image, self.width, self.height) else None
        return (cache or self.background.compare(image)).estimate_shift()

    def estimate_shifts(self, images: Tensor, cache: ForegroundCache | None = None) -> list[Shift | None]:
        """Return `estimate_shift` for each of (B, H, W, 3) images."""
        if self.background is None:
            return [self.estimate_shift(images[0])] * len(images)
        return (cache or self.background.compare(images)).estimate_shifts()

    def for_image(self, image: Tensor) -> "ScenePriors | None":
        """Return these priors at an (H, W, 3) image's resolution and shift, or None if it shows another view."""
        cache = self.background.compare(image) if self.background else None
        return self._fit_to(image, self._to_pixels(self.estimate_shift(image, cache)), cache)

    def group_by_view(self, images: Tensor) -> list[ViewGroup]:
        """The twin of `for_image` for (B, H, W, 3) images. They form one group unless the view changes among them."""
        cache = self.background.compare(images) if self.background else None
        indices_by_shift: dict[tuple[int, int] | None, list[int]] = {}
        for index, shift in enumerate(self.estimate_shifts(images, cache)):
            indices_by_shift.setdefault(self._to_pixels(shift), []).append(index)
        groups = []
        for pixels, indices in indices_by_shift.items():
            selection = slice(None) if len(indices) == len(images) else upload(indices, images.device)
            members = images[selection]
            member_cache = ForegroundCache(cache.background, members, cache.coarse[selection]) if cache else None
            groups.append(ViewGroup(indices, members, self._fit_to(members, pixels, member_cache)))
        return groups

    def _to_pixels(self, shift: Shift | None) -> tuple[int, int] | None:
        return shift and (round(shift[0] * self.width), round(shift[1] * self.height))

    def _fit_to(
        self, image: Tensor, pixels: tuple[int, int] | None, cache: ForegroundCache | None
    ) -> "ScenePriors | None":
        if pixels is None:
            self._warn_once("Some frames do not show the view that the model was adapted to")
            return None
        height, width = image.shape[-3:-1]
        scale = width / self.width, height / self.height
        offset = pixels[0] * scale[0], pixels[1] * scale[1]
        perspective = self.perspective and self.perspective.scale(*scale)
        standing = self.in_background
        if standing is not None:
            standing = standing.cpu() * torch.tensor(scale * 2) + torch.tensor(offset * 2)
        if cache and any(pixels):
            cache = ForegroundCache(cache.background.translate(*pixels), image, cache.coarse)
            perspective = perspective and perspective.translate(*offset)
        background = cache.background if cache else None
        return ScenePriors(width, height, perspective, background, standing, self.weights, cache, self.warnings)

    def _warn_once(self, cause: str) -> None:
        if not self.warnings:
            self.warnings.append(cause)
            logger.warning("%s, so its scene priors are off for them.", cause)

    def __deepcopy__(self, _: dict[int, Any]) -> "ScenePriors":
        return self

    def compute_foreground(self, image: Tensor) -> Tensor | None:
        """Return the coarse foreground of an image or a batch, or None if there is no background."""
        cache = self.foreground_cache
        if cache and cache.image is image and cache.background is self.background:
            return cache.foreground
        return self.background.compute_coarse_foreground(image) if self.background else None

    def compute_row_range(self, person_height: float) -> tuple[float, float]:
        """Return the first and last row for the feet of a person of `person_height`. They may lie outside the frame.

        A moving camera's whole frame is scanned, since only the people in it can show that it is another camera's.
        """
        if self.perspective is None or self.is_camera_unverifiable:
            return -math.inf, math.inf
        adult, child = (
            self.perspective.compute_row_range(height, band, self.width, self.height)
            for height, band in ((person_height, self.weights.band), (person_height / self.weights.shortest, 1.0))
        )
        return min(adult[0], child[0]), max(adult[1], child[1])

    def score(self, boxes: Tensor, image: Tensor, scores: Tensor | None = None) -> Tensor:
        """Return (N,) what to add to the `scores` of (N, 4) unclipped `boxes` in an (H, W, 3) image.

        All may have a leading batch axis, in which padding has a score of -inf.
        """
        penalty = torch.zeros_like(boxes[..., 0])
        if self.perspective:
            deviation = self.perspective.compute_deviation(boxes)
            penalty = self.weights.height * deviation**2
            if self.weights.shortest < 1:
                penalty = self._relax_for_children(penalty, deviation, boxes, scores)
            if self.is_camera_unverifiable and scores is not None:
                penalty = penalty.masked_fill(self._is_perspective_contradicted(deviation, scores)[..., None], 0)
        if self.background and self.weights.foreground and len(boxes):
            penalty = penalty + self.weights.foreground * self.compute_background_penalty(boxes, image)
        return -penalty

    def _relax_for_children(self, penalty: Tensor, deviation: Tensor, boxes: Tensor, scores: Tensor | None) -> Tensor:
        """Lower the penalty of short boxes, unless they lie on a likely person of the expected height."""
        assert self.perspective
        weights = self.weights
        ratio = compute_heights(boxes) / self.perspective.predict_height(compute_foot_points(boxes)).clamp(min=1)
        relaxed = weights.short_cost + weights.height * ((weights.shortest / ratio).log().relu() / MIN_SPREAD) ** 2
        is_child = (deviation < 0) & (relaxed < penalty)
        if scores is None:
            return relaxed.where(is_child, penalty)
        is_adult = (scores - penalty > MIN_ADULT_SCORE) & (deviation > -1.5)
        if boxes.ndim == 3:
            indices, is_survivor = suppress_batch(boxes, scores.where(is_adult, -torch.inf), ADULT_OVERLAP, "weaker")
            is_covering = find_overlapping(boxes.take_along_dim(indices[..., None], 1), boxes, 0.5, "weaker")
            is_child &= ~(is_covering & is_survivor[..., None]).any(1)
        elif is_child.any():
            rows = is_child.nonzero()[:, 0]
            adult_boxes = boxes[is_adult][suppress_non_maxima(boxes[is_adult], scores[is_adult], ADULT_OVERLAP)]
            is_child[rows] = (compute_ioa(boxes[rows, None], adult_boxes) < 0.5).all(1)
        return relaxed.where(is_child, penalty)

    def _is_perspective_contradicted(self, deviation: Tensor, scores: Tensor) -> Tensor:
        is_confident = scores > CONFIDENT_SCORE
        count = is_confident.sum(-1)
        is_contradicted = (is_confident & (deviation.abs() > self.weights.band)).sum(
            -1
        ) > MAX_OUTLIER_FRACTION * count.double()
        if not self.warnings and (is_contradicted & (count >= MIN_WARNING_WINDOWS)).any():
            self._warn_once("In some frames, people's heights do not fit the model's own camera")
        return is_contradicted

    def compute_background_penalty(self, boxes: Tensor, image: Tensor) -> Tensor:
        """Return (..., N) from 0, for a box whose body is foreground, to 1, for one that shows the background."""
        foreground = self.compute_foreground(image)
        if foreground is None:
            return torch.zeros_like(boxes[..., 0])
        fractions = compute_foreground_fractions(foreground, boxes, image.shape[-3])
        penalty = (1 - fractions / self.weights.enough_foreground).relu()
        if self.in_background is None or not len(self.in_background):
            return penalty
        standing = upload(set_aspect_ratio(self.in_background.to(boxes.dtype)), boxes.device)
        return penalty * (compute_iou(set_aspect_ratio(boxes)[..., None, :], standing) < 0.4).all(-1)

    def to_description(self) -> dict[str, Any]:
        """Return the part that a model file holds as JSON."""
        plane = self.perspective and asdict(self.perspective)
        return {"width": self.width, "height": self.height, "perspective": plane, "weights": asdict(self.weights)}

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the part that a model file holds as tensors."""
        tensors = {
            "background": self.background.image if self.background else None,
            "in_background": self.in_background,
        }
        return {name: tensor for name, tensor in tensors.items() if tensor is not None}

    @classmethod
    def deserialise(cls, description: dict[str, Any], tensors: dict[str, Tensor]) -> "ScenePriors":
        """The inverse of `to_description` and `to_tensors`."""
        plane = description["perspective"]
        return cls(
            description["width"],
            description["height"],
            plane and Perspective(**plane | {"doubt": tuple(plane["doubt"])}),
            Background(tensors["background"]) if "background" in tensors else None,
            tensors.get("in_background"),
            PriorWeights(**{"shortest": 1.0} | description["weights"]),
        )


def has_aspect_ratio(image: Tensor, width: int, height: int) -> bool:
    """Return whether an (H, W, 3) image has the aspect ratio of `width` by `height`."""
    return abs(image.shape[1] * height / (len(image) * width) - 1) < 0.02
