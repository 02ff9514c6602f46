"""The baseline sample collection of the boosted adaptation paper (Fig. 2): a tracker and background subtraction."""

from dataclasses import replace

import torch
from torch import Tensor

from adaptdet.boxes import Detections
from adaptdet.features.crops import Window, crop_windows
from adaptdet.io.video import Video
from adaptdet.mining.static import iterate_frames_with_boxes
from adaptdet.scene.background import Background
from adaptdet_runtime.geometry import compute_centres, compute_heights

CONTEXT_WINDOW = Window(height=56, width=28, person_height=40)
MIN_LINE_PIXELS = 2  # Foreground pixels that make a row or column part of the blob


def fit_foreground_boxes(video: Video, responses: Detections, background: Background) -> Detections:
    """Replace each response's box by the bounding box of the foreground around it, if there is any."""
    fitted_boxes = responses.boxes.clone()
    for image, rows in iterate_frames_with_boxes(video, responses, "Fitting boxes to the foreground"):
        boxes = responses.boxes[rows]
        masks = crop_windows(background.compute_foreground(image)[..., None], boxes, CONTEXT_WINDOW)[..., 0].cpu() > 0.5
        occupied_columns = masks.sum(1) >= MIN_LINE_PIXELS
        occupied_rows = masks.sum(2) >= MIN_LINE_PIXELS
        offsets = torch.stack([_find_extent(occupied_columns), _find_extent(occupied_rows)], 2).flatten(1)
        offsets = offsets * compute_heights(boxes)[:, None] / CONTEXT_WINDOW.person_height
        has_foreground = occupied_columns.any(1) & occupied_rows.any(1)
        fitted_boxes[rows] = torch.where(has_foreground[:, None], compute_centres(boxes).repeat(1, 2) + offsets, boxes)
    return replace(responses, boxes=fitted_boxes)


def _find_extent(is_occupied: Tensor) -> Tensor:
    """(N, 2) the start of the first and the end of the last true element of each row, relative to the row's centre."""
    centre = is_occupied.shape[1] / 2
    return torch.stack([is_occupied.byte().argmax(1) - centre, centre - is_occupied.flip(1).byte().argmax(1)], 1)
