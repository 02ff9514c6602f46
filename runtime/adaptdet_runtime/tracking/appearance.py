"""Colour descriptors of people, which keep a track from switching between them."""

import numpy as np

from adaptdet_runtime.geometry import compute_centres, compute_heights, compute_ioa, compute_side_lengths

BANDS = 4  # Horizontal bands, from the shoulders to the shins
SAMPLES_PER_SIDE = 5  # Of each band's grid
# The sampled points, in box heights from the box's centre.
ROW_OFFSETS = np.linspace(-0.32, 0.36, BANDS * SAMPLES_PER_SIDE)
COLUMN_OFFSETS = np.linspace(-0.08, 0.08, SAMPLES_PER_SIDE)
# From RGB to opponent colours, in which chroma has more weight than brightness.
OPPONENT_MATRIX = np.array([(0.33, 1.0, 0.5), (0.33, -1.0, 0.5), (0.33, 0.0, -1.0)])
BODY_ASPECT = 0.3
COLOUR_STD = 0.5
MAX_COLOUR_COST = 5.0
NEUTRAL_COLOUR_COST = 1.5  # At which a pair is as likely to be one person as two


def compute_colour_descriptors(image: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return the (N, 3 * BANDS) colours of the bodies in (N, 4) boxes, as logarithms so that shade matters little."""
    centres = compute_centres(boxes)
    heights = compute_heights(boxes)[:, None]
    y = (centres[:, 1:] + heights * ROW_OFFSETS).astype(int).clip(0, image.shape[0] - 1)
    x = (centres[:, :1] + heights * COLUMN_OFFSETS).astype(int).clip(0, image.shape[1] - 1)
    colours = image[y[:, :, None], x[:, None]].reshape(len(boxes), BANDS, SAMPLES_PER_SIDE**2, 3).mean(2)
    return (np.log(colours + 16) @ OPPONENT_MATRIX).reshape(len(boxes), 3 * BANDS).astype(np.float32)


def compute_visibility(boxes: np.ndarray) -> np.ndarray:
    """Return, for one frame's (N, 4) boxes, (N,) values from 0 to 1 that fall as nearer people occlude each body."""
    half_sides = compute_side_lengths(boxes)[:, 1:] * (BODY_ASPECT / 2, 0.5)
    bodies = np.concatenate([compute_centres(boxes) - half_sides, compute_centres(boxes) + half_sides], 1)
    return (1 - (compute_ioa(bodies[:, None], bodies) * (bodies[:, 3] > bodies[:, None, 3])).max(1, initial=0)) ** 2


def compute_colour_costs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (N, M) negative log likelihood ratios that N and M descriptors show the same person."""
    costs = ((first[:, None] - second) ** 2).sum(2) / (2 * COLOUR_STD**2)
    return np.minimum(costs, MAX_COLOUR_COST) - NEUTRAL_COLOUR_COST
