"""Photometric augmentation: random changes of illumination, colour, sharpness and noise."""

from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np

from adaptdet.training.net.collage import sample_colour_transform

GAIN_MAP_SIDE = 8
NOISE_TEXTURE_SIDE = 512
BLUR_KERNEL_SIDE = 5


@dataclass(frozen=True, eq=False)
class PhotometricTransform:
    """The blur, colour transform, shading and noise of one crop, which are applied in that order."""

    blur_sigma: float  # In pixels; 0 for none
    colour_transform: np.ndarray  # (3, 4) affine
    gain_map: np.ndarray | None  # (GAIN_MAP_SIDE, GAIN_MAP_SIDE), resized to the crop
    noise_sigma: float  # In grey levels; 0 for none
    noise_origin: tuple[int, int]  # The crop's first row and column in the noise texture

    @classmethod
    def sample(cls, strength: float, rng: np.random.Generator) -> Self:
        """Draw a transform. A `strength` of 0 gives the identity, and 1 spans ordinary cameras by day and night."""
        colour_transform = sample_colour_transform(rng, strength)
        if rng.random() < 0.12 * strength:
            colour_transform *= rng.uniform(0.3, 0.7)
        gain_map = None
        if rng.random() < 0.3 * strength:
            gain_map = np.exp(rng.normal(0, rng.uniform(0.1, 0.35), (GAIN_MAP_SIDE, GAIN_MAP_SIDE))).astype(np.float32)
        blur_sigma = rng.uniform(0.4, 1.1) if rng.random() < 0.3 * strength else 0.0
        noise_sigma = rng.exponential(3.0) if rng.random() < 0.5 * strength else 0.0
        top, left = (int(rng.integers(NOISE_TEXTURE_SIDE // 2)) for _ in range(2))
        return cls(blur_sigma, colour_transform, gain_map, noise_sigma, (top, left))


@cache
def get_noise_texture() -> np.ndarray:
    """Return the (NOISE_TEXTURE_SIDE, NOISE_TEXTURE_SIDE, 3) standard normal noise of which each crop takes a part."""
    return np.random.default_rng(0).standard_normal((NOISE_TEXTURE_SIDE, NOISE_TEXTURE_SIDE, 3), np.float32)
