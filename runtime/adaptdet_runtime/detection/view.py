"""Recognise a fixed camera's view in any light, and measure how far the camera has shifted."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import cv2
import numpy as np

EDGE_MAP_PIXELS = 144 * 108
MAX_SHIFT = 0.15  # Of the frame's width or height. A larger shift counts as another view.
MIN_CORRELATION = 0.27
DEAD_ZONE = 0.3  # Pixels of the edge map. Smaller shifts are noise.
MIN_TEXTURE = 0.12  # The root mean square of an edge map below which it has nothing to compare.
QUANTISATION_SCALE = 60  # int8 steps of a stored edge map for each unit
BLACK_LEVEL_FRACTION = 0.15  # This fraction of the mean brightness...
BLACK_LEVEL = 4  # ...and this many grey levels are added before the logarithm, which would amplify noise near black.
FINE_BLUR = (3, 3), 0.7  # The kernel sizes and standard deviations of a difference of Gaussians
COARSE_BLUR = (9, 9), 2.0
CONTRAST_WINDOW = 9, 9
MIN_CONTRAST = 0.02

Shift = tuple[float, float]  # Right and down, as fractions of the frame's width and height
NO_SHIFT: Shift = (0.0, 0.0)


def compute_subsampling_step(width: int, height: int, size: tuple[int, int]) -> int:
    """Return the stride at which an image is read for an edge map of (width, height) `size`."""
    return max(min(width // size[0], height // size[1]) // 3, 1)


def compute_edge_map(image: np.ndarray, size: tuple[int, int] | None = None) -> np.ndarray:
    """Return (h, w) float32 contrast-normalised edges of an RGB or grey image, at the (width, height) `size`."""
    height, width = image.shape[:2]
    scale = (EDGE_MAP_PIXELS / (width * height)) ** 0.5
    size = size or (max(round(width * scale), 8), max(round(height * scale), 8))
    step = compute_subsampling_step(width, height, size)
    grey = image[::step, ::step, 1] if image.ndim == 3 else image[::step, ::step]
    grey = cv2.resize(np.ascontiguousarray(grey, np.float32), size, interpolation=cv2.INTER_AREA)
    log_brightness = cv2.log(grey + (BLACK_LEVEL_FRACTION * grey.mean() + BLACK_LEVEL))
    edges = cv2.GaussianBlur(log_brightness, *FINE_BLUR) - cv2.GaussianBlur(log_brightness, *COARSE_BLUR)
    return edges / cv2.sqrt(cv2.blur(edges * edges, CONTRAST_WINDOW) + MIN_CONTRAST**2)


@dataclass(frozen=True, eq=False)
class View:
    """A coarse edge map of a scene. It holds no colour and no brightness, and is zero where people stood."""

    edges: np.ndarray  # (h, w) int8

    @classmethod
    def from_background(cls, background: np.ndarray, people: np.ndarray | None = None) -> Self:
        """Build it from an (H, W, 3) image of the scene, omitting the (N, 4) boxes of any `people` in it."""
        edges = compute_edge_map(background)
        if people is not None:
            boxes = people * len(edges) / len(background) + (-3, -3, 4, 4)
            for x1, y1, x2, y2 in boxes.clip(0).astype(int).tolist():
                edges[y1:y2, x1:x2] = 0
        return cls((edges * QUANTISATION_SCALE).clip(-127, 127).astype(np.int8))

    @cached_property
    def template(self) -> np.ndarray:
        """The part of the edge map that stays in view under any shift up to `MAX_SHIFT`."""
        rows, columns = (round(MAX_SHIFT * side) for side in self.edges.shape)
        return self.edges[rows:-rows, columns:-columns].astype(np.float32) / QUANTISATION_SCALE

    @cached_property
    def has_texture(self) -> bool:
        return not _measure_texture(self.template) < MIN_TEXTURE

    def estimate_shift(self, image: np.ndarray) -> Shift | None:
        """Return how far the scene has moved in an RGB or grey image of any size, or None if it shows another view."""
        if not self.has_texture:
            return NO_SHIFT
        height, width = self.edges.shape
        edges = compute_edge_map(image, (width, height))
        return self.locate_peak(cv2.matchTemplate(edges, self.template, cv2.TM_CCORR_NORMED))

    def locate_peak(self, scores: np.ndarray) -> Shift | None:
        """Return the shift at the peak of the `template`'s normalised correlation, or None without a clear peak."""
        _, max_score, _, (column, row) = cv2.minMaxLoc(scores)
        if max_score < MIN_CORRELATION or not (0 < column < scores.shape[1] - 1 and 0 < row < len(scores) - 1):
            return None
        shift_x = column - scores.shape[1] // 2 + _interpolate_peak(*scores[row, column - 1 : column + 2])
        shift_y = row - len(scores) // 2 + _interpolate_peak(*scores[row - 1 : row + 2, column])
        height, width = self.edges.shape
        return NO_SHIFT if max(abs(shift_x), abs(shift_y)) < DEAD_ZONE else (shift_x / width, shift_y / height)


def is_blank(image: np.ndarray) -> bool:
    """Return whether an image has almost no texture, as when the lens is covered."""
    return _measure_texture(compute_edge_map(image)) < 1.5 * MIN_TEXTURE


def _measure_texture(edges: np.ndarray) -> float:
    return float(np.square(edges).mean()) ** 0.5


def _interpolate_peak(before: float, peak: float, after: float) -> float:
    """Return the offset of the maximum of a parabola through three evenly spaced values."""
    return float((after - before) / max(2 * (2 * peak - before - after), 1e-9))
