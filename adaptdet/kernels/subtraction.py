"""The CPU kernels of `scene.subtraction`, which a fixed camera's scan runs on every frame."""

import numpy as np
from numpy import float32 as f32

from adaptdet.kernels.channels import compiled
from adaptdet.kernels.simd import inline


@inline
def _approximate_log(value: f32) -> f32:
    """Approximate the logarithm of a positive number with vectorisable arithmetic on its exponent and mantissa."""
    bits = f32(value).view(np.int32)
    exponent = np.int32(bits - np.int32(0x3F3504F3)) >> 23  # Leaves a mantissa within a factor of √2 from 1.
    mantissa = np.int32(bits - (exponent << 23)).view(f32)
    t = (mantissa - f32(1)) / (mantissa + f32(1))
    series = f32(2) + t * t * (f32(2 / 3) + t * t * (f32(2 / 5) + t * t * f32(2 / 7)))
    return f32(np.int32(exponent)) * f32(0.6931472) + t * series


@compiled
def fit_illumination(
    ratios: np.ndarray,
    illumination: np.ndarray,
    vertical_kernel: np.ndarray,
    horizontal_kernel: np.ndarray,
    tolerances: tuple[float, ...],
) -> None:
    """Refine the (3, h, w) `illumination` toward `ratios`, with two separable smoothing matrices."""
    _, height, width = ratios.shape
    terms = np.empty((height, 4, width), f32)
    smoothed = np.empty((height, 4, width), f32)
    for tolerance in tolerances:
        scale = f32(1 / (3 * tolerance**2))
        for y in range(height):
            for x in range(width):
                r = ratios[0, y, x] - illumination[0, y, x]
                g = ratios[1, y, x] - illumination[1, y, x]
                b = ratios[2, y, x] - illumination[2, y, x]
                spread = f32(1) + (r * r + g * g + b * b) * scale
                weight = f32(1) / (spread * spread)
                terms[y, 0, x] = r * weight
                terms[y, 1, x] = g * weight
                terms[y, 2, x] = b * weight
                terms[y, 3, x] = weight
        np.dot(vertical_kernel, terms.reshape(height, -1), smoothed.reshape(height, -1))
        np.dot(smoothed.reshape(-1, width), horizontal_kernel.T, terms.reshape(-1, width))
        for colour in range(3):
            for y in range(height):
                for x in range(width):
                    illumination[colour, y, x] += terms[y, colour, x] / (terms[y, 3, x] + f32(0.02))


@compiled
def compute_differences(image: np.ndarray, background: np.ndarray, dark: float) -> np.ndarray:
    """From (3, pixels) of each: the change in log brightness, the squared change in colour, and what was expected."""
    out = np.empty((3, image.shape[1]), f32)
    floor = f32(dark)
    for i in range(image.shape[1]):
        red = background[0, i] + floor
        green = background[1, i] + floor
        blue = background[2, i] + floor
        r = _approximate_log((image[0, i] + floor) / red)
        g = _approximate_log((image[1, i] + floor) / green)
        b = _approximate_log((image[2, i] + floor) / blue)
        mean = (r + g + b) * f32(1 / 3)
        out[0, i] = mean
        out[1, i] = ((r - mean) * (r - mean) + (g - mean) * (g - mean) + (b - mean) * (b - mean)) * f32(1 / 3)
        out[2, i] = _approximate_log(red * green * blue) * f32(1 / 3)
    return out


@compiled
def compute_foreground_probability(
    maps: np.ndarray, brighter: float, darker: float, recoloured: float, shake: float
) -> np.ndarray:
    """(H, W) from the (3, H, W) `compute_differences` and the squared changes that count as much for as against."""
    _, height, width = maps.shape
    out = np.empty(maps.shape[1:], f32)
    noise = np.zeros(width, f32)
    gain = f32(shake**2 / 4)
    for y in range(height):
        above, below = (y - 1, y + 1) if 0 < y < height - 1 else (y, y)
        left = maps[2, y]
        right = maps[2, y, 2:]
        inner = noise[1:]
        for x in range(width - 2):
            inner[x] = (right[x] - left[x]) * (right[x] - left[x])
        for x in range(width):
            brightness = maps[0, y, x]
            down = maps[2, below, x] - maps[2, above, x]
            limit = (f32(brighter) if brightness > 0 else f32(darker)) + gain * (noise[x] + down * down)
            evidence = brightness * brightness / limit + maps[1, y, x] / f32(recoloured)
            out[y, x] = evidence * evidence / (f32(1) + evidence * evidence)
    return out
