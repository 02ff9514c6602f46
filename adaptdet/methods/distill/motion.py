"""The motion in a fixed camera's view: foreground masks, their blobs, and the blobs' tracks."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import cv2
import numpy as np
import torch
from torch import Tensor

from adaptdet.boxes import Detections
from adaptdet.io.video import Video
from adaptdet.methods.distill.frames import learn_background, read_resized_frames
from adaptdet.methods.distill.labelling_settings import MotionSettings
from adaptdet.parallel import map_parallel
from adaptdet.scene.foreground import subtract_background
from adaptdet_runtime.geometry import compute_iou, compute_sizes, match_greedy

MAX_MASK_PIXELS = 384 * 288

Masks = dict[int, np.ndarray]  # (h, w) uint8 masks by frame number, 1 on the foreground


@dataclass(frozen=True, eq=False)
class Motion:
    """The foreground of a video at a reduced scale. Boxes are in the video's own pixels."""

    masks: Masks
    zoom: float  # Mask pixels per video pixel
    blobs: Detections  # The B connected components of the masks, linked into tracks. All scores are 1.
    fill_ratios: Tensor  # (B,) the fraction of each blob's box that the blob fills

    @classmethod
    def from_video(cls, video: Video, settings: MotionSettings) -> Self:
        """Subtract the median background from every frame, and threshold with hysteresis."""
        zoom = min((MAX_MASK_PIXELS / (video.width * video.height)) ** 0.5, 1)
        images = read_resized_frames(video, zoom, "Looking for motion")
        background = learn_background(images, Detections.empty(), zoom)

        def compute_mask(image: np.ndarray) -> np.ndarray:
            levels = cv2.blur(subtract_background(image, background), (3, 3))
            component_count, components = cv2.connectedComponents((levels > settings.low_threshold).view(np.uint8))
            has_seed = np.bincount(components[levels > settings.high_threshold], minlength=component_count) > 0
            mask = has_seed.take(np.asarray(components, np.intp))
            return cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_CLOSE, np.ones((5, 5), np.uint8))

        masks = dict(zip(images, map_parallel(compute_mask, images.values()), strict=True))
        return cls(masks, zoom, *_track_blobs(masks, zoom, settings))

    @cached_property
    def displacements(self) -> Tensor:
        """(B,) how far each blob's track moves, in units of its size. Foliage and patches of light stay near 0."""
        displacements = torch.zeros(len(self.blobs))
        for _, rows in self.blobs.group_by_track():
            boxes = self.blobs.boxes[rows]
            # Both opposite edges must move, or the box has only grown.
            offset = (boxes.amax(0) - boxes.amin(0)).view(2, 2).amin(0)
            displacements[rows] = offset.norm() / compute_sizes(boxes).max()
        return displacements

    @cached_property
    def _blob_foreground_fractions(self) -> Tensor:
        return self.compute_foreground_fractions(self.blobs).clamp(min=1e-6)

    def compute_foreground_fractions(self, detections: Detections) -> Tensor:
        """Return (N,) the fraction of each box that is foreground."""
        corners = (detections.boxes * self.zoom + torch.tensor([0, 0, 1, 1])).clamp(min=0).long().tolist()
        patches = (
            self.masks[frame_number][y1:y2, x1:x2]
            for frame_number, (x1, y1, x2, y2) in zip(detections.frames.tolist(), corners, strict=True)
        )
        return torch.tensor([np.count_nonzero(patch) / max(patch.size, 1) for patch in patches])

    def compute_unexplained_fractions(self, people: Detections) -> Tensor:
        """Return (B,) the fraction of each blob's foreground that lies outside the slightly padded `people`."""
        boxes = (people.boxes * self.zoom).round().long()
        masks = dict(self.masks)
        for frame_number, rows in people.group_by_frame():
            masks[frame_number] = masks[frame_number].copy()
            for x1, y1, x2, y2 in boxes[rows].tolist():
                padding = 1 + (y2 - y1) // 12
                masks[frame_number][max(y1 - padding, 0) : y2 + padding, max(x1 - padding, 0) : x2 + padding] = 0
        return replace(self, masks=masks).compute_foreground_fractions(self.blobs) / self._blob_foreground_fractions

    def compute_activity(self) -> np.ndarray:
        """Return (frames,) the square root of the number of mask pixels that change at each frame."""
        masks = list(self.masks.values())
        neighbours = masks[1:2] + masks[:-1] or masks
        return np.sqrt([np.count_nonzero(mask != neighbour) for mask, neighbour in zip(masks, neighbours, strict=True)])

    def estimate_tilt(self, frame_number: int, box: Tensor) -> float:
        """Return the clockwise angle from upright of the foreground in a (4,) box, from -90 to 90 degrees."""
        x1, y1, x2, y2 = (box * self.zoom).clamp(min=0).round().long().tolist()
        moments = cv2.moments(self.masks[frame_number][y1 : y2 + 1, x1 : x2 + 1], True)
        return float(-np.degrees(np.arctan2(2 * moments["mu11"], moments["mu02"] - moments["mu20"])) / 2)


def _track_blobs(masks: Masks, zoom: float, settings: MotionSettings) -> tuple[Detections, Tensor]:
    """Return the largest connected components of each mask, linked from frame to frame, and their fill ratios."""
    frame_blobs = [Detections.empty()]
    fill_ratios = []
    blob_count = 0
    for frame_number, mask in masks.items():
        stats = cv2.connectedComponentsWithStats(mask)[2][1:].astype(np.float32)  # Left, top, width, height, area
        is_large_enough = stats[:, 4] >= settings.min_blob_area
        stats = stats[is_large_enough & (stats[:, 2] * stats[:, 3] <= settings.max_blob_fraction * mask.size)]
        largest = torch.from_numpy(stats[np.argsort(-stats[:, 4], kind="stable")[: settings.max_blob_count]])
        boxes = torch.cat([largest[:, :2], largest[:, :2] + largest[:, 2:4]], 1) / zoom
        tracks = blob_count + torch.arange(len(boxes))
        blob_count += len(boxes)
        previous = frame_blobs[-1]
        rows, previous_rows = match_greedy(compute_iou(boxes[:, None], previous.boxes).numpy(), settings.link_iou)
        tracks[rows] = previous.tracks[previous_rows]
        frame_blobs.append(replace(Detections.of(boxes, torch.ones(len(boxes)), frame_number), tracks=tracks))
        fill_ratios.append(largest[:, 4] / largest[:, 2:4].prod(1))
    return Detections.cat(frame_blobs), torch.cat(fill_ratios)
