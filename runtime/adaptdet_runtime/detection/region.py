"""A part of the frame in which nobody is reported, mined or learned from."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import cv2
import numpy as np
from PIL import Image, ImageDraw

from adaptdet_runtime.detection.view import NO_SHIFT, Shift
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.geometry import compute_areas
from adaptdet_runtime.video.images import read_image

MAX_SIDE = 960  # Of the mask that a model holds.
MAX_MID_TONES = 0.1  # Of a mask image. Any more, and it is a photograph.
_NUMBER_PATTERN = r"-?\d+(?:\.\d+)?"


@dataclass(frozen=True, eq=False)
class Region:
    """A mask that stretches over frames of any size."""

    mask: np.ndarray  # (h, w) bool
    tied: bool = False  # To the model's own camera, so that it moves with a nudge and is off on any other.

    @classmethod
    def read(cls, source: str | Path, width: int, height: int) -> Self:
        """Read a mask image, white where excluded, or polygons in a frame's pixels: "x,y x,y x,y; x,y ...".

        Raises:
            InputError: if `source` is malformed, or covers all or none of the frame.
        """
        is_polygon = re.fullmatch(r"[-\d\s.,;()\[\]]*", str(source))
        image = _draw_polygons(str(source), width, height) if is_polygon else _read_mask(Path(source), width, height)
        image.thumbnail((MAX_SIDE, MAX_SIDE), Image.Resampling.BOX)
        mask = np.asarray(image) > 127
        if mask.all() or not mask.any():
            raise InputError(
                f"The region to exclude, {source}, covers {'all' if mask.any() else 'none'} of the {width}x{height} "
                "frame. Give a polygon in pixels, or a mask that is white where excluded and black elsewhere."
            )
        return cls(mask)

    def covers(self, boxes: np.ndarray, width: int, height: int, shift: Shift = NO_SHIFT) -> np.ndarray:
        """Return the (N,) mask of the boxes whose part in the frame lies more than half in the region.

        Args:
            boxes: (N, 4) in a frame of this `width` and `height`.
            shift: how far the scene has moved. Where the region touches the frame's edge, it reaches on past it.
        """
        normalised = (boxes.astype(float) / ([width, height] * 2)).clip(0, 1) - shift * 2
        if any(shift):
            normalised = np.concatenate([normalised[:, :2].clip(0, 1 - 1e-3), normalised[:, 2:].clip(1e-3, 1)], 1)
        corners = normalised[:, [0, 1, 2, 1, 0, 3, 2, 3]].reshape(-1, 4, 2) * self.mask.shape[::-1]
        cells = np.minimum(corners.astype(int), np.array(self.mask.shape[::-1]) - 1)
        x, y = cells.transpose(2, 0, 1)
        x_weight, y_weight = (corners - cells).transpose(2, 0, 1)
        upper, lower = (self.sums[row, x] * (1 - x_weight) + self.sums[row, x + 1] * x_weight for row in (y, y + 1))
        return 2 * (upper * (1 - y_weight) + lower * y_weight) @ (1, -1, -1, 1) > compute_areas(normalised) + 1e-12

    def to_pixel_mask(self, width: int, height: int) -> np.ndarray:
        """Return the (height, width) bool mask."""
        return cv2.resize(self.mask.astype(np.uint8), (width, height), interpolation=cv2.INTER_NEAREST_EXACT) > 0

    @cached_property
    def sums(self) -> np.ndarray:
        """The (h + 1, w + 1) integral image of the mask, as a fraction of the frame."""
        return cv2.integral(self.mask.astype(np.uint8)) / self.mask.size


def _draw_polygons(text: str, width: int, height: int) -> Image.Image:
    image = Image.new("L", (width, height))
    for polygon in text.strip("; ").split(";"):
        numbers = [float(number) for number in re.findall(_NUMBER_PATTERN, polygon)]
        if len(numbers) < 6 or len(numbers) % 2:
            raise InputError(f'A polygon needs three or more corners, as in "0,0 90,0 90,40", but is "{polygon}".')
        if 0 < max(numbers) <= 1:
            raise InputError(f'The polygon "{polygon}" is in fractions of the frame. Give it in pixels.')
        if max(map(abs, numbers)) > 100 * max(width, height):
            raise InputError(f'The polygon "{polygon}" reaches far outside the {width}x{height} frame.')
        ImageDraw.Draw(image).polygon(numbers, fill=255)
    return image


def _read_mask(path: Path, width: int, height: int) -> Image.Image:
    levels = read_image(path.expanduser()).max(2).astype(float)
    if abs(levels.shape[1] * height / (levels.shape[0] * width) - 1) > 0.02:
        raise InputError(f"The mask {path} is {levels.shape[1]}x{len(levels)}, but the frames are {width}x{height}.")
    levels /= max(levels.max(), 1)  # Labelling tools save masks of 0 and 1.
    if (abs(levels - 0.5) < 0.3).mean() > MAX_MID_TONES:
        raise InputError(f"{path} is not a mask. Make it white where excluded, and black elsewhere.")
    return Image.fromarray((255 * levels).astype(np.uint8))
