"""Verification crops: single boxes, enlarged and rotated upright, which the teacher classifies in mosaics."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from adaptdet.boxes import Detections
from adaptdet.io.video import Video, open_video
from adaptdet.methods.distill.labelling_settings import MIN_MARGIN, VerificationSettings
from adaptdet.mining.static import iterate_frames_with_boxes
from adaptdet_runtime.geometry import compute_centres, compute_side_lengths, compute_sizes

CROP_SIDE = 128
CROP_PERSON_SIZE = 66.0  # The length of the queried object in its crop, in pixels
GRID_SIDE = 4  # Crops along each side of a mosaic
CROPS_PER_MOSAIC = GRID_SIDE**2
MOSAIC_SIDE = GRID_SIDE * CROP_SIDE
PADDING_LEVEL = 114


class CropQuery(NamedTuple):
    """A box for the teacher to verify."""

    frame_number: int
    box: Tensor  # (4,) in the video's pixels
    tilt: float = 0.0  # The clockwise angle of the object in degrees, which the crop undoes

    def compute_zoom(self) -> float:
        """Return the scale at which a person who fills the box at this tilt is CROP_PERSON_SIZE long."""
        width, height = compute_side_lengths(self.box).tolist()
        angle = math.radians(self.tilt)
        length = max(width, height, 0.92 * (height * abs(math.cos(angle)) + width * abs(math.sin(angle))), 4)
        return float(np.float32(CROP_PERSON_SIZE / length))


def render_mosaics(video: Video, queries: Sequence[CropQuery]) -> Video:
    """Return the crops of at least one query, row by row in square mosaics of CROPS_PER_MOSAIC."""
    mosaic_count = math.ceil(len(queries) / CROPS_PER_MOSAIC)
    crops = np.full((mosaic_count * CROPS_PER_MOSAIC, CROP_SIDE, CROP_SIDE, 3), PADDING_LEVEL, np.uint8)
    for image, rows in iterate_frames_with_boxes(video, _to_detections(queries), "Cutting verification crops"):
        for row in rows.tolist():
            crops[row] = _render_crop(image.cpu().numpy(), queries[row])
    grids = crops.reshape(mosaic_count, GRID_SIDE, GRID_SIDE, CROP_SIDE, CROP_SIDE, 3)
    return open_video(grids.swapaxes(2, 3).reshape(mosaic_count, MOSAIC_SIDE, MOSAIC_SIDE, 3), fps=1)


def decode_mosaics(detections: Detections, queries: Sequence[CropQuery], settings: VerificationSettings) -> Detections:
    """Map the teacher's detections in `render_mosaics` back to the video.

    Args:
        detections: in the mosaics, with margins as scores.

    Returns:
        One row per query: the best detection at the centre of its crop, or else the queried box with MIN_MARGIN.
    """
    cells = (compute_centres(detections.boxes) // CROP_SIDE).long().clamp(0, GRID_SIDE - 1)
    query_indices = detections.frames * CROPS_PER_MOSAIC + cells[:, 1] * GRID_SIDE + cells[:, 0]
    boxes = detections.boxes - CROP_SIDE * (cells.repeat(1, 2) + 0.5)  # Relative to the centre of the crop
    # The tolerances are wide, because a blob may be only a part of a person, such as the legs.
    is_centred = (compute_centres(boxes).abs() < settings.max_centre_offset * compute_side_lengths(boxes) + 2).all(1)
    is_inside = (boxes.abs() < CROP_SIDE / 2 + 4).all(1)
    is_large_enough = compute_sizes(boxes) > settings.min_size_ratio * CROP_PERSON_SIZE
    is_small_enough = compute_sizes(boxes) < settings.max_size_ratio * CROP_PERSON_SIZE
    is_valid = is_centred & is_inside & is_large_enough & is_small_enough & (query_indices < len(queries))
    results = _to_detections(queries)
    for row in is_valid.nonzero()[:, 0].tolist():
        index = int(query_indices[row])
        if detections.scores[row] > results.scores[index]:
            results.boxes[index] = _map_to_frame(boxes[row], queries[index])
            results.scores[index] = detections.scores[row]
    return results


def _to_detections(queries: Sequence[CropQuery]) -> Detections:
    return Detections.of(
        torch.stack([query.box for query in queries]),
        torch.full((len(queries),), MIN_MARGIN),
        torch.tensor([query.frame_number for query in queries]),
    )


def _render_crop(image: np.ndarray, query: CropQuery) -> np.ndarray:
    zoom = query.compute_zoom()
    x, y = compute_centres(query.box).tolist()
    radius = math.ceil(0.75 * CROP_SIDE / zoom)
    left = max(round(x) - radius, 0)
    top = max(round(y) - radius, 0)
    patch = image[top : round(y) + radius, left : round(x) + radius]
    if zoom < 0.7:  # Anti-aliasing
        patch = cv2.GaussianBlur(patch, (0, 0), 0.4 / zoom)
    affine = cv2.getRotationMatrix2D((x - left, y - top), query.tilt, zoom)
    affine[:, 2] += CROP_SIDE / 2 - np.array([x - left, y - top])
    return cv2.warpAffine(patch, affine, (CROP_SIDE, CROP_SIDE), flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)


def _map_to_frame(box: Tensor, query: CropQuery) -> Tensor:
    """Map a (4,) box relative to the centre of the query's crop to the video's pixels."""
    angle = math.radians(query.tilt)
    rotation = torch.tensor([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    inverse = rotation / torch.tensor(query.compute_zoom())
    centre = compute_centres(query.box) + inverse @ compute_centres(box)
    # The bounds of the inscribed ellipse, which fits a rotated person better than the rotated box does
    half_sides = (inverse**2 @ compute_side_lengths(box) ** 2).sqrt() / 2
    return torch.cat([centre - half_sides, centre + half_sides])
