"""Images of a fixed size: windows cropped around people, and whole images resized."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from adaptdet.boxes import clip_boxes
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.geometry import compute_centres, compute_heights

MAX_UNAVERAGED_STEP = 1.3


@dataclass(frozen=True)
class Window:
    """An image with a person of a fixed height at its centre. All sizes are in pixels."""

    height: int = 128
    width: int = 64
    person_height: float = 100.0

    def __post_init__(self) -> None:
        if not min(self.height, self.width, self.person_height) >= 1:
            raise InputError(f"A window's sizes must be at least 1 pixel, but got {self}.")

    def get_person_box(self, device: torch.device | str = "cpu") -> Tensor:
        """Return (4,) a box of zero width, from the person's head to their feet, in the window's pixels."""
        margin = (self.height - self.person_height) / 2
        return torch.tensor([self.width / 2, margin, self.width / 2, self.height - margin], device=device)


def crop_windows(image: Tensor, boxes: Tensor, window: Window) -> Tensor:
    """Crop a window around each of (N, 4) `boxes` from an (H, W, C) image, scaled by the box's height.

    Edge pixels repeat beyond the image. Downscaling averages pixels, and skips none.

    Returns:
        (N, height, width, C), with the image's type and device.
    """
    boxes = boxes.to(image.device, torch.float32)
    crops = image.new_empty(len(boxes), window.height, window.width, image.shape[2])
    if not len(boxes):
        return crops
    planes = image[None].permute(0, 3, 1, 2).float()
    scales = compute_heights(boxes) / window.person_height
    octaves = (scales / MAX_UNAVERAGED_STEP).clamp(1, max(image.shape[:2])).log2().ceil().long()
    for octave in octaves.unique().tolist():
        # Each output pixel averages 2**octave image pixels a side. For many windows it pays to pool the image first.
        rows = octaves == octave
        sample_count = int(rows.sum()) * window.height * window.width * 4**octave
        pool_size = 1 if sample_count < image.shape[0] * image.shape[1] else 2 ** max(octave - 1, 0)
        oversampling = 2**octave // pool_size
        level = F.avg_pool2d(planes, pool_size, ceil_mode=True) if pool_size > 1 else planes
        centres = compute_centres(boxes[rows]) / pool_size
        steps = scales[rows] / pool_size / oversampling
        grid = _make_sampling_grid(
            centres, steps, window.height * oversampling, window.width * oversampling, level.shape[2:]
        )
        sampled = F.grid_sample(level, grid.flatten(0, 1)[None], padding_mode="border", align_corners=False)
        sampled = F.avg_pool2d(sampled, oversampling) if oversampling > 1 else sampled
        sampled = sampled[0].unflatten(1, (-1, window.height)).permute(1, 2, 3, 0)
        crops[rows] = sampled.to(image.dtype) if image.is_floating_point() else to_bytes(sampled)
    return crops


def _make_sampling_grid(centres: Tensor, steps: Tensor, height: int, width: int, size: torch.Size) -> Tensor:
    def compute_coordinates(axis: int, count: int) -> Tensor:
        offsets = torch.arange(count, device=steps.device) - (count - 1) / 2
        return 2 * (centres[:, axis, None] + steps[:, None] * offsets) / size[1 - axis] - 1

    x = compute_coordinates(0, width)[:, None]
    return torch.stack(torch.broadcast_tensors(x, compute_coordinates(1, height)[..., None]), -1)


def reframe_windows(crops: Tensor, source: Window, target: Window) -> Tensor:
    """Crop (N, height, width, C) windows of the geometry `source` again, to the geometry `target`."""
    stacked = crop_windows(crops.permute(1, 2, 0, 3).flatten(2), source.get_person_box()[None], target)[0]
    return stacked.unflatten(2, (len(crops), crops.shape[3])).permute(2, 0, 1, 3).contiguous()


def compute_box_means(values: Tensor, boxes: Tensor) -> Tensor:
    """Return (..., N) the mean of (..., H, W) maps over the part of (..., N, 4) boxes that lies on them, or 0."""
    height, width = values.shape[-2:]
    sums = F.pad(values.double().cumsum(-2).cumsum(-1), (1, 0, 1, 0)).flatten(-2)
    x1, y1, x2, y2 = clip_boxes(boxes.to(values.device), width, height).round().long().unbind(-1)

    def get_sums(y: Tensor, x: Tensor) -> Tensor:
        return sums.gather(-1, x.add(y, alpha=width + 1))

    totals = get_sums(y2, x2) - get_sums(y1, x2) - get_sums(y2, x1) + get_sums(y1, x1)
    return (totals / ((x2 - x1) * (y2 - y1)).clamp(min=1)).float()


def resize_to_float(image: Tensor, height: int, width: int) -> Tensor:
    """Resize an (H, W, 3) uint8 image, or a batch of them, to (3, height, width) floats from 0 to 255."""
    return _resize_planes(image, height, width).contiguous().float()


def resize_bytes(image: Tensor, height: int, width: int) -> Tensor:
    """Resize an (H, W, 3) uint8 image, or a batch of them, to (height, width, 3) uint8."""
    if image.shape[-3:-1] == (height, width):
        return image
    planes = _resize_planes(image, height, width)
    return (planes if image.is_cpu else planes.round().byte()).movedim(-3, -1)


def _resize_planes(image: Tensor, height: int, width: int) -> Tensor:
    planes = (image if image.ndim == 4 else image[None]).permute(0, 3, 1, 2)
    if not image.is_cpu:  # Only the CPU can resize bytes, which is several times faster there.
        planes = planes.float()
    planes = F.interpolate(planes, (height, width), mode="bilinear", antialias=True)
    return planes if image.ndim == 4 else planes[0]


def downscale_image(image: Tensor, pixel_count: int) -> Tensor:
    """Like `resize_to_float`, to about `pixel_count` pixels. It never enlarges."""
    height, width = image.shape[-3:-1]
    factor = min(1.0, (pixel_count / (height * width)) ** 0.5)
    return resize_to_float(image, max(1, round(height * factor)), max(1, round(width * factor)))


def to_bytes(values: Tensor) -> Tensor:
    """Round values from 0 to 255 to contiguous uint8."""
    return values.round().clamp(0, 255).byte().contiguous()
