"""Separable resampling: the reference DPM's area mean, bicubic enlargement, and the cascade's triangle filters."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor

from adaptdet.kernels import resize as kernels
from adaptdet.kernels.dispatch import allocate_aligned, can_use_cpu_kernel
from adaptdet.transfer import upload

MIN_COVERAGE = 1e-3  # The reference drops a pixel that is covered this little, without renormalising.


def round_half_up(value: float) -> int:
    """Round as MATLAB does, since the reference's sizes depend on it."""
    return math.floor(value + 0.5)


@dataclass(frozen=True, eq=False)
class Taps:
    """Resampling along one axis: output i is the sum over k of `weights[k, i] * input[first[i] + k]`."""

    first: np.ndarray  # (outputs,) int64, ascending
    weights: np.ndarray  # (taps, outputs) float64

    @classmethod
    def from_weights(cls, pixels: np.ndarray, weights: np.ndarray, input_count: int) -> "Taps":
        """Build from (taps, outputs) consecutive `pixels` and their `weights`. Taps outside move onto the border."""
        tap_count = min(len(pixels), input_count)
        first = pixels[0].clip(0, input_count - tap_count).astype(np.int64)
        merged = np.zeros((tap_count, len(first)))
        np.add.at(merged, (pixels.clip(0, input_count - 1).astype(np.int64) - first, np.arange(len(first))), weights)
        return cls(first, merged)

    def __len__(self) -> int:
        return len(self.first)

    @cached_property
    def for_kernel(self) -> tuple[np.ndarray, np.ndarray]:
        return self.first, np.ascontiguousarray(self.weights, np.float32)


@lru_cache(maxsize=1024)
def compute_taps(input_count: int, output_count: int, start: int = 0, stop: int | None = None) -> Taps:
    """Return the DPM's taps from `input_count` pixels to `output_count`, for the outputs from `start` to `stop`."""
    ratio = input_count / output_count
    outputs = np.arange(output_count)[start:stop]
    if output_count <= input_count:
        pixels = np.floor(outputs * ratio) + np.arange(1 if ratio == 1 else math.ceil(ratio) + 1)[:, None]
        coverage = np.minimum((outputs + 1) * ratio, pixels + 1) - np.maximum(outputs * ratio, pixels)
        return Taps.from_weights(pixels, np.where(coverage > MIN_COVERAGE, coverage / ratio, 0), input_count)
    positions = (outputs + 0.5) * ratio - 0.5
    pixels = np.floor(positions) + np.arange(-1, 3)[:, None]
    distance = np.abs(pixels - positions)
    # Keys' cubic keeps edges sharper than linear interpolation does, which HOG rewards.
    inner = 1.5 * distance**3 - 2.5 * distance**2 + 1
    outer = -0.5 * distance**3 + 2.5 * distance**2 - 4 * distance + 2
    return Taps.from_weights(pixels, np.where(distance < 1, inner, outer), input_count)


def compute_bilinear_taps(inputs: range, output_count: int, padding: tuple[int, int]) -> Taps:
    """Return the taps of torch's antialiased bilinear resize of `inputs`, with the edge repeated into `padding`."""
    ratio = len(inputs) / output_count
    radius = max(ratio, 1)
    positions = (np.arange(-padding[0], output_count + padding[1]).clip(0, output_count - 1) + 0.5) * ratio - 0.5
    pixels = np.floor(positions - radius) + 1 + np.arange(1 if ratio == 1 else math.ceil(2 * radius))[:, None]
    weights = (1 - np.abs(pixels - positions) / radius).clip(min=0) * (pixels >= 0) * (pixels < len(inputs))
    taps = Taps.from_weights(pixels, weights / weights.sum(0), len(inputs))
    return Taps(taps.first + inputs.start, taps.weights)


def compute_triangle_weights(radius: int) -> np.ndarray:
    """Return the 2 * `radius` + 1 weights of a triangle filter."""
    return (radius + 1 - np.abs(np.arange(-radius, radius + 1))) / (radius + 1) ** 2


def compute_smoothing_taps(pixel_count: int, radius: int) -> Taps:
    """Return the taps of a triangle filter that repeats the edge."""
    pixels = np.arange(pixel_count) + np.arange(-radius, radius + 1)[:, None]
    return Taps.from_weights(pixels, compute_triangle_weights(radius)[:, None], pixel_count)


@lru_cache(maxsize=1024)
def _upload_taps(taps: Taps, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    pixels = taps.first + np.arange(len(taps.weights))[:, None]
    return upload(pixels.ravel(), device), upload(taps.weights, device, dtype)


def resample_images(images: Tensor, rows: Taps, columns: Taps) -> Tensor:
    """Resample (..., H, W) float images to (..., len(rows), len(columns))."""
    if can_use_cpu_kernel(images):
        output = allocate_aligned(math.prod(images.shape[:-2]), len(rows), len(columns), spare=kernels.LANES)
        planes = images.detach().contiguous().view(-1, *images.shape[-2:]).numpy()
        kernels.resize_planes(planes, *rows.for_kernel, *columns.for_kernel, output)
        return torch.from_numpy(output).view(*images.shape[:-2], *output.shape[1:])
    pixels, weights = _upload_taps(rows, images.device, images.dtype)
    images = (images.index_select(-2, pixels).unflatten(-2, weights.shape) * weights[..., None]).sum(-3)
    pixels, weights = _upload_taps(columns, images.device, images.dtype)
    return (images.index_select(-1, pixels).unflatten(-1, weights.shape) * weights).sum(-2)


def resize_images(images: Tensor, height: int, width: int) -> Tensor:
    """Resize (..., H, W) float images as the reference DPM does. Values are not rounded."""
    return resample_images(images, compute_taps(images.shape[-2], height), compute_taps(images.shape[-1], width))


def as_planes(images: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Convert (B, H, W, 3) images to contiguous (B, 3, H, W) floats."""
    if not (can_use_cpu_kernel() and images.is_cpu and (images.dtype, dtype) == (torch.uint8, torch.float32)):
        return images.permute(0, 3, 1, 2).contiguous().to(dtype)
    output = allocate_aligned(len(images), 3, *images.shape[1:3])
    for image, planes in zip(images.contiguous().numpy(), output, strict=True):
        kernels.deinterleave_pixels(image.reshape(-1), planes.reshape(3, -1))
    return torch.from_numpy(output)
