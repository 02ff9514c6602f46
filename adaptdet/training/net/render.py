"""Render planned crops on the CPU, with OpenCV. `render_device` is its twin for a GPU."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor

from adaptdet.training.net.collage import IGNORE_WEIGHT, Box, Collage, Layer, get_image_size
from adaptdet.training.net.photometric import BLUR_KERNEL_SIDE, PhotometricTransform, get_noise_texture
from adaptdet_runtime.detection.model import PADDING

PADDING_LABEL = (-9.0, -9.0, -8.0, -8.0, IGNORE_WEIGHT)  # Contains no cell, so it has no effect on the loss.


@dataclass(frozen=True, eq=False)
class Batch:
    """Crops of one size, with their labels."""

    images: Tensor  # (B, 3, side, side) from 0 to 1
    labels: Tensor  # (B, N, 5) boxes and weights, as `assign_targets` takes them


def render_batch(collages: Sequence[Collage], transforms: Sequence[PhotometricTransform]) -> Batch:
    """Render collages of one size, each with its photometric transform."""
    pixels = np.stack([_render_crop(*pair) for pair in zip(collages, transforms, strict=True)])
    images = torch.from_numpy(pixels).permute(0, 3, 1, 2).float().div_(255)
    return Batch(images, torch.from_numpy(stack_labels(collages)))


def stack_labels(collages: Sequence[Collage], multiple: int = 1) -> np.ndarray:
    """Return the (B, N, 5) float32 labels, padded so that N is a positive multiple of `multiple`."""
    crop_labels = [collage.compute_labels() for collage in collages]
    max_count = max(1, *map(len, crop_labels))
    stacked = np.full((len(collages), max_count + -max_count % multiple, 5), PADDING_LABEL, np.float32)
    for padded, labels in zip(stacked, crop_labels, strict=True):
        if labels:
            padded[: len(labels)] = labels
    return stacked


def _to_pixel_centres(affine: np.ndarray) -> np.ndarray:
    """Convert a (2, 3) affine transform to OpenCV's coordinates, whose origin is the centre of the first pixel."""
    return np.column_stack([affine[:, :2], affine[:, 2] + affine[:, :2].sum(1) / 2 - 0.5])


def _render_crop(collage: Collage, transform: PhotometricTransform) -> np.ndarray:
    base, *pasted_layers = collage.layers
    size = (collage.side, collage.side)
    image = cv2.warpAffine(base.image.pixels, _to_pixel_centres(base.affine), size, borderValue=(PADDING,) * 3)
    for layer in pasted_layers:
        _blend_layer(image, layer, collage.extent)
    if transform.blur_sigma:
        image = cv2.GaussianBlur(image, (BLUR_KERNEL_SIDE, BLUR_KERNEL_SIDE), transform.blur_sigma)
    image = cv2.transform(image, transform.colour_transform)
    if transform.gain_map is not None:
        image = cv2.multiply(image, cv2.merge([cv2.resize(transform.gain_map, size)] * 3), dtype=cv2.CV_8U)
    if transform.noise_sigma:
        top, left = transform.noise_origin
        noise = get_noise_texture()[top : top + collage.side, left : left + collage.side]
        image = cv2.addWeighted(image, 1, noise, transform.noise_sigma, 0, dtype=cv2.CV_8U)
    return image


def _blend_layer(image: np.ndarray, layer: Layer, extent: Box) -> None:
    """Alpha-blend `layer` into the part of `image` within `extent`, in place."""
    linear = layer.affine[:, :2]
    size = get_image_size(layer.image)
    centre = linear @ size / 2 + layer.affine[:, 2]
    half_sides = abs(linear) @ size / 2 + 1
    left, top = np.maximum(centre - half_sides, extent[:2]).round().astype(int).tolist()
    right, bottom = np.minimum(centre + half_sides, extent[2:]).round().astype(int).tolist()
    if left < right and top < bottom:
        affine = _to_pixel_centres(layer.affine) - [[0, 0, left], [0, 0, top]]
        warped = cv2.warpAffine(to_rgba(layer.image.pixels), affine, (right - left, bottom - top))
        rgb = cv2.cvtColor(warped, cv2.COLOR_RGBA2RGB)
        if layer.colour_transform is not None:
            rgb = cv2.transform(rgb, layer.colour_transform)
        alpha = warped[..., 3] * np.float32(1 / 255)
        image[top:bottom, left:right] = cv2.blendLinear(rgb, image[top:bottom, left:right], alpha, 1 - alpha)


def to_rgba(pixels: np.ndarray) -> np.ndarray:
    """Add an opaque alpha channel to (H, W, 3) pixels. (H, W, 4) pixels are returned unchanged."""
    return pixels if pixels.shape[2] == 4 else cv2.cvtColor(pixels, cv2.COLOR_RGB2RGBA)
