"""Image patches of boxes throughout a video."""

import torch
from torch import Tensor

from adaptdet.boxes import Detections
from adaptdet.features.crops import Window, crop_windows
from adaptdet.io.video import Video
from adaptdet.mining.static import iterate_frames_with_boxes


def crop_patches(video: Video, detections: Detections, window: Window, device: torch.device | str = "cpu") -> Tensor:
    """Crop a `window` around each detection from its frame. Returns (N, height, width, 3) uint8 on `device`."""
    patches = torch.empty(len(detections), window.height, window.width, 3, dtype=torch.uint8, device=device)
    for image, rows in iterate_frames_with_boxes(video, detections, "Cropping patches"):
        patches[rows] = crop_windows(image.to(device), detections.boxes[rows], window)
    return patches
