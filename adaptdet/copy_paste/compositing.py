"""Alpha compositing of cut-outs. A layer is a float (..., height, width, 4) tensor: RGB to 255, and alpha to 1."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Generator, Tensor
from torch.nn import functional as F

from adaptdet.copy_paste.cutouts import CutoutBatch
from adaptdet.copy_paste.selection import sample_balanced_rows
from adaptdet_runtime.geometry import compute_heights

SIZE_CANDIDATES = 3  # Of this many cut-outs, the nearest in size is used, so that its sharpness matches the scene's.
BRIGHTNESS_STD = 0.12  # Of the log gain of all channels
TINT_STD = 0.04  # Of the log gain of each channel


def matte_layers(layers: Tensor, background: Tensor) -> Tensor:
    """Compute P = A I + (1 - A) B (boosted adaptation, Eq. 8) for (..., 4) `layers` over a (..., 3) `background`."""
    return background.lerp(layers[..., :3], layers[..., 3:])


def composite_layers(image: Tensor, layers: Iterable[Tensor], corners: Tensor) -> Tensor:
    """Matte layers onto an image in place, from back to front.

    Args:
        image: (H, W, 3) float.
        layers: N layers of any sizes, on the image's device. Each must overlap the image, and is clipped to it.
        corners: (N, 2) int64 x and y of each layer's top left pixel in the image.

    Returns:
        (N,) the fraction of each layer's alpha that is inside the image and that no later layer covers.
    """
    pasted = []
    for layer, (left, top) in zip(layers, corners.tolist(), strict=True):
        region = np.s_[max(top, 0) : top + layer.shape[0], max(left, 0) : left + layer.shape[1]]
        height, width = image[region].shape[:2]
        clipped_layer = layer[max(-top, 0) :, max(-left, 0) :][:height, :width]
        image[region] = matte_layers(clipped_layer, image[region])
        pasted.append((region, clipped_layer[..., 3], layer[..., 3].sum().clamp(min=1)))
    transmittance = torch.ones_like(image[..., 0])
    visibility = image.new_zeros(len(pasted))
    for index, (region, alpha, area) in reversed(list(enumerate(pasted))):
        visibility[index] = (transmittance[region] * alpha).sum() / area
        transmittance[region] *= 1 - alpha
    return visibility


def sample_layers(cutouts: CutoutBatch, boxes: Tensor, generator: Generator) -> Tensor:
    """Sample a layer of about the height of each of (N, 4) `boxes`, mirrored and tinted at random.

    Returns:
        (N, height, width, 4) layers in the cut-outs' window and on their device.
    """
    count = len(boxes)
    candidates = sample_balanced_rows(cutouts.detections.tracks, count * SIZE_CANDIDATES, generator)
    candidates = candidates.view(count, SIZE_CANDIDATES)
    height_ratios = compute_heights(cutouts.detections.boxes[candidates]) / compute_heights(boxes)[:, None]
    rgba = cutouts.gather_rgba(candidates.gather(1, height_ratios.log().abs().argmin(1, keepdim=True))[:, 0])
    rgba = flip_randomly(rgba, generator)
    noise = torch.randn(count, 4, generator=generator)
    gains = F.pad((BRIGHTNESS_STD * noise[:, :1] + TINT_STD * noise[:, 1:]).exp(), (0, 1), value=1 / 255)
    return rgba * gains.to(rgba.device)[:, None, None]


def flip_randomly(images: Tensor, generator: Generator) -> Tensor:
    """Flip each of (N, height, width, C) `images` horizontally with probability 0.5."""
    is_flipped = torch.rand(len(images), 1, 1, 1, generator=generator) < 0.5
    return images.flip(2).where(is_flipped.to(images.device), images)
