"""Background subtraction of NumPy images."""

import numpy as np
import torch

from adaptdet.features.crops import to_bytes
from adaptdet.scene.subtraction import apply_illumination, compute_change_probability, estimate_illumination


def subtract_background(image: np.ndarray, background: np.ndarray) -> np.ndarray:
    """Compute the foreground probability of each pixel, after compensating for a change of illumination.

    Args:
        image: (H, W, 3) uint8.
        background: (H, W, 3) uint8.

    Returns:
        (H, W) uint8 probabilities, scaled to 255.
    """
    image_planes = torch.from_numpy(image).permute(2, 0, 1).contiguous().float()
    background_planes = torch.from_numpy(background).permute(2, 0, 1).contiguous().float()
    compensated = apply_illumination(background_planes, estimate_illumination(image_planes, background_planes))
    return to_bytes(255 * compute_change_probability(image_planes, compensated)).numpy()
