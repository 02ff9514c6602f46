"""Negatives from the background and from around people (boosted adaptation, Eq. 9), excluding undetected people."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from adaptdet.boxes import Detections, clip_boxes, make_person_boxes, set_aspect_ratio
from adaptdet.features.crops import Window, crop_windows
from adaptdet.io.video import Video
from adaptdet.mining.redaction import to_pixel_bounds
from adaptdet.mining.static import MIN_FOREGROUND_FRACTION
from adaptdet.progress import track_progress
from adaptdet.scene.background import Background, compute_foreground_fractions
from adaptdet_runtime.geometry import compute_centres, compute_heights, compute_iou

SAMPLED_FRAMES = 60
PROPOSALS_PER_NEGATIVE = 8
LOG_HEIGHT_STD = 0.35  # Of a negative, from the height of a positive
MAX_UNTRACKED_FOREGROUND = 0.1  # The fraction of a negative that may be foreground outside every tracked box
BACKGROUND_FRAME_NUMBER = -1


class NegativeBoxes(NamedTuple):
    """The negatives that were sampled in one image."""

    frame_number: int
    image: Tensor  # (H, W, 3) uint8
    boxes: Tensor  # (N, 4)


@dataclass(frozen=True, eq=False)
class NegativeScene:
    """An image from which negatives may be taken, with the regions that they must avoid."""

    image: Tensor  # (H, W, 3) uint8
    people: Tensor  # (N, 4) every box that may be a person
    max_overlap: float  # theta_2
    untracked_foreground: Tensor | None = None  # (H, W) foreground outside the tracked boxes

    def allows(self, boxes: Tensor) -> Tensor:
        """Return (N,) bool: which of (N, 4) `boxes` overlap neither `people` nor `untracked_foreground` too much."""
        overlaps = compute_iou(set_aspect_ratio(boxes)[:, None], self.people.to(boxes.device))
        is_allowed = (overlaps < self.max_overlap).all(1)
        if self.untracked_foreground is not None:
            fractions = compute_foreground_fractions(self.untracked_foreground, boxes, len(self.image))
            is_allowed &= fractions.to(boxes.device) < MAX_UNTRACKED_FOREGROUND
        return is_allowed


@dataclass(frozen=True, eq=False)
class NegativeSampler:
    """Samples negatives from the background, and from the parts of frames that cannot show a person."""

    video: Video
    background: Background | None  # None for a moving camera
    positives: Detections  # P_o
    tracked: Detections  # Every tracking response except the static false positives
    weak_detections: Detections  # Which may be of untracked people
    in_background: Tensor  # (N, 4) people who may have been static for long enough to be part of the background
    max_overlap: float  # theta_2
    min_overlap: float  # theta_3

    def make_background_scene(self) -> NegativeScene | None:
        """Make the scene of the background image, or return None for a moving camera."""
        return NegativeScene(self.background.image, self.in_background, self.max_overlap) if self.background else None

    def make_frame_scene(self, frame_number: int, image: Tensor) -> NegativeScene:
        """Make the scene of one frame, whose `image` is (H, W, 3) uint8."""
        tracked_boxes = torch.cat([rows.boxes[rows.frames == frame_number] for rows in (self.positives, self.tracked)])
        weak_boxes = set_aspect_ratio(self.weak_detections.boxes[self.weak_detections.frames == frame_number])
        if self.background is None:
            return NegativeScene(image, torch.cat([tracked_boxes, weak_boxes]), self.max_overlap)
        foreground = self.background.compute_foreground(image)
        fractions = compute_foreground_fractions(foreground, weak_boxes, len(image)).cpu()
        people = torch.cat([tracked_boxes, weak_boxes[fractions >= MIN_FOREGROUND_FRACTION], self.in_background])
        for x1, y1, x2, y2 in to_pixel_bounds(tracked_boxes, image):
            foreground[y1:y2, x1:x2] = 0
        return NegativeScene(image, people, self.max_overlap, foreground)

    def sample_from_background(self, count: int, generator: Generator) -> Iterator[NegativeBoxes]:
        """Sample at most `count` boxes of N_b. For a moving camera, they come from the frames' empty regions."""
        frames = self.video.spread(SAMPLED_FRAMES)
        scenes: Iterable[tuple[int, NegativeScene]]
        if background_scene := self.make_background_scene():
            scenes = [(BACKGROUND_FRAME_NUMBER, background_scene)]
        else:
            scenes = ((number, self.make_frame_scene(number, image)) for number, image in frames)
        quotas = _divide_evenly(count, 1 if background_scene else len(frames))
        frame_size = torch.tensor([self.video.width, self.video.height])
        for (frame_number, scene), quota in zip(scenes, quotas, strict=True):
            rows = torch.randint(len(self.positives), (PROPOSALS_PER_NEGATIVE * quota,), generator=generator)
            centres = torch.rand(len(rows), 2, generator=generator) * frame_size
            scales = (LOG_HEIGHT_STD * torch.randn(len(rows), generator=generator)).exp()
            boxes = make_person_boxes(centres, compute_heights(self.positives.boxes)[rows] * scales)
            is_valid = self._is_in_frame(boxes) & scene.allows(boxes)
            yield NegativeBoxes(frame_number, scene.image, boxes[is_valid][:quota])

    def sample_near_positives(self, count: int, generator: Generator) -> Iterator[NegativeBoxes]:
        """Sample at most `count` boxes of N_r (Eq. 9)."""
        frames = self.video.select(self.positives.frames).spread(SAMPLED_FRAMES)
        quotas = _divide_evenly(count, len(frames))
        for (frame_number, image), quota in zip(track_progress(frames, "Sampling negatives"), quotas, strict=True):
            people = self.positives.boxes[self.positives.frames == frame_number]
            anchors = people[torch.randint(len(people), (4 * PROPOSALS_PER_NEGATIVE * quota,), generator=generator)]
            heights = compute_heights(anchors)
            noise = torch.randn(len(anchors), 3, generator=generator)
            centres = compute_centres(anchors) + noise[:, :2] * torch.tensor([0.25, 0.45]) * heights[:, None]
            boxes = make_person_boxes(centres, heights * (1.5 * LOG_HEIGHT_STD * noise[:, 2]).exp())
            is_valid = self.is_near_positive(frame_number, boxes) & self._is_in_frame(boxes)
            is_valid &= self.make_frame_scene(frame_number, image).allows(boxes)
            yield NegativeBoxes(frame_number, image, boxes[is_valid][:quota])

    def is_near_positive(self, frame_number: int, boxes: Tensor) -> Tensor:
        """Return (N,) bool: which of (N, 4) `boxes` overlap a positive of that frame by more than theta_3."""
        people = self.positives.boxes[self.positives.frames == frame_number].to(boxes.device)
        return (compute_iou(set_aspect_ratio(boxes)[:, None], people) > self.min_overlap).any(1)

    def _is_in_frame(self, boxes: Tensor) -> Tensor:
        return compute_iou(boxes, clip_boxes(boxes, self.video.width, self.video.height)) > 0.8


def crop_negative_patches(negatives: Iterable[NegativeBoxes], window: Window, device: torch.device | str) -> Tensor:
    """Crop a `window` around every box of `negatives`. Returns (N, height, width, 3) uint8 on `device`."""
    no_patches = torch.empty(0, window.height, window.width, 3, dtype=torch.uint8, device=device)
    return torch.cat([no_patches, *(crop_windows(image.to(device), boxes, window) for _, image, boxes in negatives)])


def _divide_evenly(total: int, part_count: int) -> list[int]:
    return [(index + 1) * total // part_count - index * total // part_count for index in range(part_count)]
