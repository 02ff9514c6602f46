"""Cut-outs: images of people with an alpha channel, singly at their own size or batched in a detector's window."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import cv2
import numpy as np
import torch
from torch import Tensor

from adaptdet.boxes import Detections
from adaptdet.features.crops import Window


@dataclass(frozen=True, eq=False)
class LabelledPixels:
    """An image with weighted boxes. Pixels outside every box are background."""

    pixels: np.ndarray  # (H, W, 3) uint8 RGB, or (H, W, 4) RGBA
    boxes: np.ndarray = field(default_factory=lambda: np.zeros((0, 4)))  # (N, 4)
    weights: np.ndarray = field(default_factory=lambda: np.zeros(0))  # (N,) as the network's loss takes them

    @cached_property
    def halved(self) -> "LabelledPixels":
        """The next mipmap level: the image at half its size, without boxes."""
        height, width = (max(side // 2, 1) for side in self.pixels.shape[:2])
        even_pixels = self.pixels[: 2 * height, : 2 * width]
        return LabelledPixels(cv2.resize(even_pixels, (width, height), interpolation=cv2.INTER_AREA))


@dataclass(frozen=True, eq=False)
class Cutout:
    """A person, or a patch of clutter, on a transparent background."""

    image: LabelledPixels  # Contiguous RGBA
    outline: np.ndarray  # (K, 2) float64 convex hull, whose bounding box is the object's box under any affine map

    @classmethod
    def from_rgba(cls, pixels: np.ndarray, box: np.ndarray | None = None) -> Self | None:
        """Make a cut-out from (H, W, 4) uint8 `pixels`, with its outline stretched to the (4,) `box` if there is one.

        Returns:
            None if the opaque pixels span fewer than 3 rows or columns.
        """
        points = cv2.findNonZero((pixels[..., 3] > 127).view(np.uint8))
        if points is None:
            return None
        hull = cv2.convexHull(points)
        left, top, width, height = cv2.boundingRect(hull)
        if min(width, height) < 3:
            return None
        unit_outline = (hull.reshape(-1, 2) - (left, top)) / (width - 1, height - 1)
        if box is None:
            outline = (left, top) + unit_outline * (width, height)
        else:
            outline = box[:2] + unit_outline * (box[2:] - box[:2])
        return cls(LabelledPixels(np.ascontiguousarray(pixels)), outline)

    @cached_property
    def size(self) -> float:
        """The longer side of its box, in pixels."""
        return max(max(coordinates) - min(coordinates) for coordinates in self.outline.T.tolist())

    def crop_top(self, fraction: float) -> "Cutout":
        """Keep the top `fraction` of the person, as if they were seated or behind a counter."""
        y = self.outline[:, 1].tolist()
        row_count = max(round(min(y) + fraction * (max(y) - min(y))), 1)
        return Cutout.from_rgba(self.image.pixels[:row_count]) or self

    def bend(self, rng: np.random.Generator) -> "Cutout":
        """Rotate one half of the person about their centroid, as if they sat, stooped or crouched."""
        radius = math.ceil(0.8 * self.size)
        canvas_size = (2 * radius, 2 * radius)
        moments = cv2.moments(self.image.pixels[..., 3])
        centroid = (moments["m10"] / moments["m00"], moments["m01"] / moments["m00"])
        tilt_degrees = -math.degrees(math.atan2(2 * moments["mu11"], moments["mu02"] - moments["mu20"])) / 2
        to_upright = cv2.getRotationMatrix2D(centroid, tilt_degrees, 1)
        to_upright[:, 2] = to_upright[:, 2] + (radius - centroid[0], radius - centroid[1])
        upper_half = cv2.warpAffine(self.image.pixels, to_upright, canvas_size)
        lower_half = upper_half.copy()
        upper_half[radius + radius // 8 :, :, 3] = 0
        lower_half[: radius - radius // 8, :, 3] = 0
        moving_half, fixed_half = (lower_half, upper_half) if rng.integers(2) else (upper_half, lower_half)
        rotation = cv2.getRotationMatrix2D((radius, radius), rng.uniform(35, 150), 1)
        foreshortening = rng.uniform(0.5, 1)  # The rotated half may point at the camera, or be bent again.
        scaling = np.array([[1, 0, 0], [0, foreshortening, radius * (1 - foreshortening)], [0, 0, 1]])
        rotated_half = cv2.warpAffine(moving_half, rotation @ scaling, canvas_size)
        return Cutout.from_rgba(np.where(rotated_half[..., 3:] > fixed_half[..., 3:], rotated_half, fixed_half)) or self


@dataclass(frozen=True, eq=False)
class CutoutBatch:
    """N cut-outs in one detector window, as tensors on one device."""

    window: Window
    detections: Detections  # The box from which each was cut
    patches: Tensor  # (N, height, width, 3) uint8, under the background's illumination
    masks: Tensor  # (N, height, width, 4) uint8: the fields of `SegmentationMasks`, of which the last is the alpha

    def __len__(self) -> int:
        return len(self.detections)

    def __getitem__(self, rows: Tensor) -> "CutoutBatch":
        return CutoutBatch(self.window, self.detections[rows], self.patches[rows], self.masks[rows])

    def select_tracks(self, tracks: Tensor) -> "CutoutBatch":
        """Select the cut-outs with these track numbers."""
        return self[torch.isin(self.detections.tracks, tracks.cpu())]

    def gather_rgba(self, rows: Tensor) -> Tensor:
        """Gather the colours and alpha of (M,) `rows` as (M, height, width, 4) uint8."""
        return torch.cat([self.patches[rows], self.masks[..., -1:][rows]], -1)


def sample_clutter(image: LabelledPixels, rng: np.random.Generator) -> Cutout | None:
    """Cut a patch of random shape from `image`. Pasting it teaches that a pasted edge does not imply a person.

    Returns:
        None if the patch overlaps one of the image's boxes, or is empty.
    """
    image_size = np.array(image.pixels.shape[1::-1])
    patch_size = np.minimum(rng.integers(12, 72, 2), image_size)
    corner = rng.integers(0, image_size - patch_size + 1)
    if ((image.boxes[:, :2] < corner + patch_size) & (image.boxes[:, 2:] > corner)).all(1).any():
        return None
    left, top = corner.tolist()
    width, height = patch_size.tolist()
    noise = cv2.resize(rng.random((4, 4), np.float32), (width, height)) + 0.3
    alpha = (np.sqrt(np.hanning(height)[:, None] * np.hanning(width)) * noise - 0.35) * 12
    rgba = np.empty((height, width, 4), np.uint8)
    rgba[..., :3] = image.pixels[top : top + height, left : left + width]
    rgba[..., 3] = 255 * alpha.clip(0, 1)
    return Cutout.from_rgba(rgba)
