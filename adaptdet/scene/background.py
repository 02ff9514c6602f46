"""The empty scene of a fixed camera, and what differs from it."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch
from torch import Tensor
from torch.nn import functional as F

from adaptdet.boxes import Detections, clip_boxes, make_person_boxes
from adaptdet.features.crops import compute_box_means, downscale_image, resize_to_float, to_bytes
from adaptdet.io.video import Video
from adaptdet.parallel import map_parallel
from adaptdet.progress import track_progress
from adaptdet.scene.subtraction import (
    LIGHTING_PIXELS,
    apply_illumination,
    compute_change_probability,
    estimate_illumination,
)
from adaptdet.scene.view_matching import compare_views, compute_edges, is_same_view
from adaptdet.scene.view_shift import correlate_view
from adaptdet.transfer import upload
from adaptdet_runtime.detection.view import NO_SHIFT, Shift, View
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.geometry import compute_centres, compute_heights

MIN_SAMPLES = 9
MAX_SAMPLES = 41
SAMPLED_PIXELS = 50_000_000  # Large frames get fewer samples.
BAND_PIXELS = 16_000  # The median is taken over this many pixels at a time.
MIN_VISIBLE_SAMPLES = 3  # With fewer, one undetected passer-by would become the background.
COLOUR_TOLERANCE = 14  # Grey levels
MIN_AGREEMENT = 0.7  # The fraction of a pixel's few visible samples that must be within that tolerance
OCCLUSION_ASPECTS = (0.5, 0.3, 0.18, 0.08)  # From the width of a stride down to that of the spine
WORKING_PIXELS = 256 * 192
MAX_PLAIN_FOREGROUND = 0.25  # An image with a greater fraction of foreground does not match a plain background.


@dataclass(frozen=True, eq=False)
class Background:
    """A fixed camera's empty scene."""

    image: Tensor  # (H, W, 3) uint8

    @classmethod
    def learn(cls, video: Video, people: Detections | None = None) -> "Background":
        """Take the median of evenly spaced frames, normalised to one brightness.

        Args:
            people: boxes whose pixels are omitted wherever other frames show them. So someone who stands for most of
                the video is not taken for the scene, while a statue that is boxed in every frame still is.

        Raises:
            InputError: if the video has no frames.
        """
        if not len(video):
            raise InputError(f"No frames of {video.name} are selected, so it has no background to learn.")
        sampled = video.spread(min(MAX_SAMPLES, max(MIN_SAMPLES, SAMPLED_PIXELS // (video.width * video.height))))
        people = Detections.empty() if people is None else people.to("cpu")
        images = torch.empty(len(sampled), video.height, video.width, 3, dtype=torch.uint8)
        occlusion = torch.zeros(images.shape[:3], dtype=torch.uint8)
        for index, (number, image) in enumerate(track_progress(sampled, "Learning the background")):
            images[index] = image
            _mark_occlusion(occlusion[index], people.boxes[people.frames == number])
        gains = _compute_normalising_gains(images)
        band_rows = max(1, BAND_PIXELS // video.width)
        bands = zip(images.split(band_rows, 1), occlusion.split(band_rows, 1), strict=True)
        return cls(torch.cat(list(map_parallel(lambda band: _compute_visible_median(band[0] * gains, band[1]), bands))))

    def compute_foreground(self, image: Tensor) -> Tensor:
        """Return (H, W) the probability that each pixel of an (H, W, 3) uint8 image is not background.

        It is computed at about 256x192.
        """
        return F.interpolate(self.compute_coarse_foreground(image)[None, None], image.shape[:2], mode="bilinear")[0, 0]

    def compute_coarse_foreground(self, image: Tensor) -> Tensor:
        """Like `compute_foreground`, but not enlarged to the image's size. It also takes a batch."""
        return self.compare(image).foreground

    def estimate_gains(self, image: Tensor) -> Tensor:
        """Return (3, h, w) the coarse factors that bring the background into the light of `image`."""
        return self.compare(image).estimate_gains()

    def compare(self, image: Tensor) -> "ForegroundCache":
        """Start a comparison with an (H, W, 3) image, or with a batch of them."""
        return ForegroundCache(self, image, resize_to_float(image, *self._coarse.shape[1:]))

    def compensate_illumination(self, image: Tensor) -> Tensor:
        """Return (H, W, 3) uint8: the background in the light of `image`."""
        return to_bytes(apply_illumination(self._planes.to(image.device), self.estimate_gains(image)).permute(1, 2, 0))

    def resize(self, width: int, height: int) -> "Background":
        """Return the same scene at another resolution."""
        if self.image.shape[:2] == (height, width):
            return self
        return Background(to_bytes(resize_to_float(self.image, height, width).permute(1, 2, 0)))

    @lru_cache(maxsize=8)  # noqa: B019
    def translate(self, right: int, down: int) -> "Background":
        """Return the scene shifted by these numbers of pixels. The edge repeats into the area that comes into view."""
        height, width = self.image.shape[:2]
        rows = (torch.arange(height) - down).clamp(0, height - 1)
        columns = (torch.arange(width) - right).clamp(0, width - 1)
        return Background(self.image[rows][:, columns])

    def matches(self, image: Tensor) -> bool:
        """Return whether `image` shows this camera's view, at any resolution and in any light."""
        return bool(self.compare(image).find_matches())

    def __deepcopy__(self, _: dict) -> "Background":
        """It is immutable, so clones of a detector share it and its cached properties."""
        return self

    @cached_property
    def _is_plain(self) -> bool:
        return is_same_view(self._edges, self._edges) is None

    @cached_property
    def _planes(self) -> Tensor:
        return self.image.permute(2, 0, 1).contiguous()

    @cached_property
    def _coarse(self) -> Tensor:
        return downscale_image(self.image, WORKING_PIXELS)

    @cached_property
    def _view(self) -> View:
        return View.from_background(self._coarse[1].cpu().numpy())

    @cached_property
    def _edges(self) -> Tensor:
        return compute_edges(to_bytes(self._coarse.permute(1, 2, 0)))


@dataclass(eq=False)
class ForegroundCache:
    """An image or a batch, compared with the background. A scan makes several queries, and pays for each once."""

    background: Background
    image: Tensor  # (..., H, W, 3)
    coarse: Tensor  # (..., 3, h, w) the image at the background's working size
    _foreground: Tensor | None = None  # Before Python 3.12, a cached_property would make all threads take turns.

    @property
    def foreground(self) -> Tensor:
        """(..., h, w) the probability that each pixel differs from the background."""
        if self._foreground is None:
            relit = apply_illumination(upload(self.background._coarse, self.coarse.device), self.estimate_gains())
            self._foreground = compute_change_probability(self.coarse, relit)
        return self._foreground

    def estimate_gains(self) -> Tensor:
        """Return (..., 3, h, w) the factors that bring the background into the image's light."""
        return estimate_illumination(self.coarse, upload(self.background._coarse, self.coarse.device))

    def find_matches(self) -> Tensor:
        """Return (...,) whether each image shows this view, unshifted."""
        if self.background._is_plain:
            return self.foreground.mean((-2, -1)) < MAX_PLAIN_FOREGROUND
        edges = compute_edges(to_bytes(self.coarse.movedim(-3, -1)))
        has_texture, is_agreeing = compare_views(upload(self.background._edges, edges.device), edges)
        return has_texture & is_agreeing

    def estimate_shift(self) -> Shift | None:
        """Return how far the camera has shifted in the one image, or None if that shows another view."""
        shift = self.background._view.estimate_shift(self.coarse[1].cpu().numpy()) if self._can_shift else None
        if shift and any(shift) and self._translate(self._to_pixels(shift)).find_matches():
            return shift
        return NO_SHIFT if self.find_matches() else None

    def estimate_shifts(self) -> list[Shift | None]:
        """The twin of `estimate_shift` for a batch. It waits for the device once, and once for each distinct shift."""
        matches = self.find_matches()
        if not self._can_shift:
            return [NO_SHIFT if is_match else None for is_match in matches.tolist()]
        view = self.background._view
        scores = correlate_view(view, self.coarse[:, 1])
        table = torch.column_stack([matches, scores.flatten(1)]).cpu().numpy()
        shifts = [NO_SHIFT if row[0] else None for row in table]
        verified: dict[tuple[int, int], list[bool]] = {}
        for index, row in enumerate(table):
            shift = view.locate_peak(row[1:].reshape(scores.shape[1:]))
            if shift and any(shift):
                pixels = self._to_pixels(shift)
                if pixels not in verified:
                    verified[pixels] = self._translate(pixels).find_matches().tolist()
                shifts[index] = shift if verified[pixels][index] else shifts[index]
        return shifts

    @property
    def _can_shift(self) -> bool:
        return not self.background._is_plain and self.background._view.has_texture

    def _to_pixels(self, shift: Shift) -> tuple[int, int]:
        height, width = self.background.image.shape[:2]
        return round(shift[0] * width), round(shift[1] * height)

    def _translate(self, pixels: tuple[int, int]) -> "ForegroundCache":
        return ForegroundCache(self.background.translate(*pixels), self.image, self.coarse)


def compute_foreground_fractions(foreground: Tensor, boxes: Tensor, frame_height: int) -> Tensor:
    """Return (..., N) the mean of (..., h, w) `foreground`, at any scale, over the bodies in (..., N, 4) `boxes`."""
    bodies = make_person_boxes(compute_centres(boxes), 0.85 * compute_heights(boxes), aspect=0.3)
    return compute_box_means(foreground, bodies * foreground.shape[-2] / frame_height)


def _mark_occlusion(occlusion: Tensor, boxes: Tensor) -> None:
    """Grade each pixel of an (H, W) map, from 0 upward, by how certainly one of `boxes` hides it."""
    height, width = occlusion.shape
    for grade, aspect in enumerate(OCCLUSION_ASPECTS, 1):
        bodies = make_person_boxes(compute_centres(boxes), 1.15 * compute_heights(boxes), aspect)
        for x1, y1, x2, y2 in clip_boxes(bodies, width, height).round().long().tolist():
            occlusion[y1:y2, x1:x2] = grade


def _compute_normalising_gains(images: Tensor) -> Tensor:
    """Return (N, 1, 1, 3) factors that bring (N, H, W, 3) images to their median brightness and tint."""
    thumbnails = torch.stack([downscale_image(image, LIGHTING_PIXELS).flatten(1) for image in images]) + 2
    return (thumbnails.median(0).values / thumbnails).median(2).values[:, None, None]


def _compute_visible_median(samples: Tensor, occlusion: Tensor) -> Tensor:
    """Return the median of each pixel's least occluded samples."""
    min_count = min(MIN_VISIBLE_SAMPLES, len(samples))
    grades = range(len(OCCLUSION_ASPECTS))
    max_grade = sum(((occlusion <= grade).sum(0, dtype=torch.uint8) < min_count).byte() for grade in grades)
    is_visible = occlusion <= max_grade
    median = samples.masked_fill(~is_visible[..., None], torch.nan).nanmedian(0).values
    # A statue loses its box only while people pass in front of it. They differ from each other, as a floor would not.
    is_seldom_visible = is_visible.sum(0, dtype=torch.uint8) < len(samples) / 2
    samples = samples[:, is_seldom_visible]
    is_visible = is_visible[:, is_seldom_visible]
    overall_median = samples.median(0).values
    agreeing_count = (_is_similar(samples, median[is_seldom_visible]) & is_visible).sum(0)
    is_inconsistent = agreeing_count < (MIN_AGREEMENT * is_visible.sum(0)).clamp(min=min_count)
    is_static = is_inconsistent & (_is_similar(samples, overall_median).float().mean(0) > 0.5)
    median[is_seldom_visible] = torch.where(is_static[:, None], overall_median, median[is_seldom_visible])
    return to_bytes(median)


def _is_similar(samples: Tensor, colour: Tensor) -> Tensor:
    return (samples - colour).abs().amax(-1) < COLOUR_TOLERANCE
