"""Augmentations that make still images resemble surveillance video: blur, noise, compression, jitter and occlusion."""

import io
import math

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from adaptdet.boxes import make_person_boxes
from adaptdet.features.crops import Window, resize_bytes
from adaptdet_runtime.geometry import compute_centres, compute_heights


def degrade_image(image: Tensor, zoom: tuple[float, float], rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Resize an image, and apply random blur, colour change, noise and JPEG compression.

    Args:
        image: (H, W, 3) uint8 on the CPU.
        zoom: the scale factors of x and y.
        rng: the source of randomness.

    Returns:
        The uint8 image, and the (4,) factors that map boxes to it.
    """
    width = max(round(image.shape[1] * zoom[0]), 1)
    height = max(round(image.shape[0] * zoom[1]), 1)
    resolution = rng.uniform(0.5, 1) if rng.random() < 0.4 else 1
    downsampled = resize_bytes(image, math.ceil(height * resolution), math.ceil(width * resolution))
    saturation = rng.uniform(0.5, 1.2)
    gains = np.exp(rng.uniform(-0.4, 0.15) + rng.normal(0, 0.04, 3))
    colour_matrix = torch.from_numpy((saturation * np.eye(3) + (1 - saturation) / 3) * gains).float()
    pixels = (resize_bytes(downsampled, height, width).float() @ colour_matrix).add_(rng.uniform(-10, 25))
    if rng.random() < 0.5:
        noise = rng.integers(-128, 128, (height, width, 1), np.int8)
        pixels.add_(torch.from_numpy(noise), alpha=rng.uniform(0, 0.05))
    degraded = pixels.clamp_(0, 255).byte().numpy()
    if rng.random() < 0.6:
        buffer = io.BytesIO()
        Image.fromarray(degraded).save(buffer, "JPEG", quality=int(rng.integers(35, 95)))
        degraded = np.array(Image.open(buffer))
    return torch.from_numpy(degraded), torch.tensor([width / image.shape[1], height / image.shape[0]] * 2)


def jitter_boxes(boxes: Tensor, rng: np.random.Generator) -> Tensor:
    """Shift and scale (N, 4) `boxes` at random, by about the quantisation error of a sliding-window scan."""
    noise = torch.from_numpy(rng.uniform(-1, 1, (len(boxes), 3))).to(boxes)
    heights = compute_heights(boxes)
    centres = compute_centres(boxes) + 0.02 * heights[:, None] * noise[:, :2]
    return make_person_boxes(centres, heights * (0.045 * noise[:, 2]).exp())


def add_occlusions(patches: Tensor, window: Window, fraction: float, rng: np.random.Generator) -> Tensor:
    """Paste the person of another patch in front of, and to one side of, the person of a random `fraction` of patches.

    Args:
        patches: (N, height, width, 3) uint8, which are not changed.
        window: their geometry.
        fraction: the probability that a patch is occluded.
        rng: the source of randomness.

    Returns:
        Patches of the same shape and device.
    """
    y = (torch.arange(window.height)[:, None] - (window.height - 1) / 2) / window.person_height
    x = (torch.arange(window.width) - (window.width - 1) / 2) / window.person_height
    body_distance = (x / 0.15) ** 4 + ((y - 0.08) / 0.43) ** 4
    head_distance = (x / 0.07) ** 2 + ((y + 0.41) / 0.09) ** 2
    silhouette = (1.25 - body_distance.minimum(head_distance)).mul(2).clamp(0, 1)[..., None].to(patches.device)
    occluded = patches.clone()
    for row in np.flatnonzero(rng.random(len(patches)) < fraction):
        x_shift = round(window.person_height * rng.uniform(0.14, 0.4))
        y_shift = round(window.person_height * rng.uniform(0, 0.45))
        column_ranges = (slice(0, window.width - x_shift), slice(x_shift, None))
        source_columns, target_columns = column_ranges if rng.random() < 0.5 else column_ranges[::-1]
        occluder = patches[rng.integers(len(patches)), : window.height - y_shift, source_columns].float()
        target = occluded[row, y_shift:, target_columns]
        target.copy_(target.float().lerp(occluder, silhouette[: window.height - y_shift, source_columns]).byte())
    return occluded
