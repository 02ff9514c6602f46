"""Run the network only on the regions of a frame that have changed.

The network is convolutional, so each cell of its output depends only on the pixels near it. Cells are cached from
frame to frame, and recomputed only around a change. Someone who stands still keeps their cells, and so their box.
"""

import math

import cv2
import numpy as np

from adaptdet_runtime.detection.model import ALIGNMENT, NO_DETECTIONS, STRIDE, FrameDetections, Model, resize_image
from adaptdet_runtime.geometry import compute_areas
from adaptdet_runtime.video.base import FramePixels

# The threshold on the change of a block's brightness, in grey levels: in the dark, and in good light.
MIN_CHANGE_THRESHOLD = 4
MAX_CHANGE_THRESHOLD = 10
MIN_CHANGED_BLOCK_COUNT = 2
UPDATE_RADIUS = 32  # The input pixels around a change whose cells are recomputed
CONTEXT_RADIUS = 64  # The further input pixels that the network gets as context
MAX_REGION_FRACTION = 0.7  # Of the frame. Cropping larger regions saves nothing.
REFRESH_SECONDS = 10.0  # The longest interval between scans of the whole frame


class GatedModel:
    """A `Model` for consecutive frames of one camera.

    Args:
        every_frame: scan every frame whole, which gives exactly the result of `Model.detect`.
        floor: the lowest score to report.
    """

    def __init__(self, model: Model, every_frame: bool = False, floor: float = 0.1) -> None:
        self.model = model
        self._every_frame = every_frame
        self._floor = floor
        self.scanned = 0.0  # The pixels that the network has processed, in frames
        self.image: np.ndarray | None = None  # The frame of the latest result
        self._reference: np.ndarray | None = None  # Each block's brightness when it was last scanned
        self._cells = np.zeros((5, 0, 0), np.float32)
        self._detections = NO_DETECTIONS
        self._refresh_seconds = -math.inf

    def detect(self, pixels: FramePixels, seconds: float) -> FrameDetections:
        """Return the people in the next frame, whose timestamp is `seconds`."""
        if self._every_frame:
            self.image = pixels.to_rgb()
            self.scanned += 1
            return self.model.detect(self.image, self._floor)
        blocks = self._compute_blocks(pixels.to_grey())
        change_mask = self._compute_change_mask(blocks, seconds)
        if change_mask is not None and cv2.countNonZero(change_mask) < MIN_CHANGED_BLOCK_COUNT:
            return self._detections

        image = pixels.to_rgb()
        self.image = image
        resized = resize_image(image, *self.model.decoding.compute_input_size(image.shape[1], len(image)))
        regions = None if change_mask is None else self._select_regions(change_mask, resized, len(image))
        if regions is None:
            self._cells = self.model.session.compute_cells(resized)
            self._reference = blocks
            self._refresh_seconds = seconds
            self.scanned += 1
        else:
            for region in regions:
                self._scan_region(region, resized, blocks)
        self._detections = self.model.decode_cells(self._cells, resized, image, self._floor)
        return self._detections

    def _compute_blocks(self, grey: np.ndarray) -> np.ndarray:
        """Return the mean of four samples for about each cell of the network's output."""
        input_size = self.model.decoding.compute_input_size(grey.shape[1], len(grey))
        column_count, row_count = (max(side // STRIDE, 1) for side in input_size)
        samples = cv2.resize(grey, (2 * column_count, 2 * row_count), interpolation=cv2.INTER_NEAREST)
        return cv2.resize(samples, (column_count, row_count), interpolation=cv2.INTER_AREA)

    def _compute_change_mask(self, blocks: np.ndarray, seconds: float) -> np.ndarray | None:
        """Return the mask of the blocks that differ from the reference, or None if a whole scan is due."""
        is_refresh_due = not 0 <= seconds - self._refresh_seconds < REFRESH_SECONDS
        if self._reference is None or self._reference.shape != blocks.shape or is_refresh_due:
            return None
        difference = cv2.absdiff(blocks, self._reference)
        threshold = min(max(cv2.mean(blocks)[0] / 8, MIN_CHANGE_THRESHOLD), MAX_CHANGE_THRESHOLD)
        threshold += 2 * min(cv2.mean(difference)[0], 2)
        return cv2.compare(difference, threshold, cv2.CMP_GT)  # type: ignore[call-overload]

    def _select_regions(self, change_mask: np.ndarray, resized: np.ndarray, frame_height: int) -> np.ndarray | None:
        """Return (N, 4) boxes around the changes, in input pixels, or None if a whole scan costs about as much."""
        size = np.array(resized.shape[1::-1])
        dilated_mask = cv2.dilate(change_mask, np.ones((2 * UPDATE_RADIUS // STRIDE + 1,) * 2, np.uint8))
        stats = cv2.connectedComponentsWithStats(dilated_mask)[2][1:]
        regions = np.hstack([stats[:, :2], stats[:, :2] + stats[:, 2:4]]) * np.tile(size / change_mask.shape[::-1], 2)
        # A person's box is predicted from cells all over them, so those are recomputed together or not at all.
        boxes = self._detections.boxes[self._detections.scores > 0.1] * len(resized) / frame_height
        for region in regions:
            is_overlapping = (boxes[:, :2] < region[2:]).all(1) & (boxes[:, 2:] > region[:2]).all(1)
            region[:] = _compute_bounding_box(np.vstack([region, boxes[is_overlapping]]))
        regions = min(regions, _compute_bounding_box(regions)[None], key=lambda boxes: _compute_scan_area(boxes, size))
        return None if _compute_scan_area(regions, size) > MAX_REGION_FRACTION * size.prod() else regions

    def _scan_region(self, region: np.ndarray, resized: np.ndarray, blocks: np.ndarray) -> None:
        assert self._reference is not None
        size = np.array(resized.shape[1::-1])
        left, top, right, bottom = _add_context(region, size).tolist()
        cells = self.model.session.compute_cells(resized[top:bottom, left:right])
        cells[:2] += np.array([left, top], np.float32)[:, None, None]
        x1, y1 = (region[:2] // STRIDE).astype(int)
        x2, y2 = np.ceil(np.minimum(region[2:], size) / STRIDE).astype(int)
        column = left // STRIDE
        row = top // STRIDE
        self._cells[:, y1:y2, x1:x2] = cells[:, y1 - row : y2 - row, x1 - column : x2 - column]
        x1, y1, x2, y2 = (region * np.tile(blocks.shape[::-1] / size, 2)).round().astype(int)
        self._reference[y1:y2, x1:x2] = blocks[y1:y2, x1:x2]
        self.scanned += (right - left) * (bottom - top) / size.prod()


def _compute_bounding_box(boxes: np.ndarray) -> np.ndarray:
    return np.concatenate([boxes[:, :2].min(0), boxes[:, 2:].max(0)])


def _compute_scan_area(regions: np.ndarray, size: np.ndarray) -> int:
    return int(compute_areas(_add_context(regions, size)).sum())


def _add_context(regions: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Return (..., 4) `regions` with their context, aligned to the network's coarsest stride."""
    lower = (regions[..., :2] - CONTEXT_RADIUS).clip(0) // ALIGNMENT * ALIGNMENT
    upper = np.minimum(np.ceil((regions[..., 2:] + CONTEXT_RADIUS) / ALIGNMENT) * ALIGNMENT, size)
    return np.concatenate([lower, upper], -1).astype(int)
