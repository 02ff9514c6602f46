"""Appearance descriptors of detections, with which reassociation avoids identity switches."""

import torch
from torch import Tensor

from adaptdet.boxes import Detections
from adaptdet.io.video import Video
from adaptdet.mining.static import iterate_frames_with_boxes
from adaptdet_runtime.tracking import appearance


def compute_colour_descriptors(image: Tensor, boxes: Tensor) -> Tensor:
    """Compute the (N, 12) colours of four horizontal bands of each of (N, 4) `boxes` in an (H, W, 3) `image`."""
    return torch.from_numpy(appearance.compute_colour_descriptors(image.cpu().numpy(), boxes.numpy()))


def compute_video_descriptors(detections: Detections, video: Video) -> Tensor:
    """Compute the (N, 12) colour descriptors of `detections`, decoding their frames from `video`."""
    descriptors = torch.zeros(len(detections), 3 * appearance.BANDS)
    for image, rows in iterate_frames_with_boxes(video, detections, "Computing appearance descriptors"):
        descriptors[rows] = compute_colour_descriptors(image, detections.boxes[rows])
    return descriptors


def compute_visibility(detections: Detections) -> Tensor:
    """Compute (N,) values from 0 to 1, which fall as nearer boxes of the same frame occlude each box."""
    visibility = torch.zeros(len(detections))
    for _, rows in detections.group_by_frame():
        visibility[rows] = torch.from_numpy(appearance.compute_visibility(detections.boxes[rows].numpy())).float()
    return visibility
