"""A person's anchor: a ground point that stays steady while their feet are hidden, or their box's centre."""

import numpy as np

from adaptdet_runtime.geometry import compute_centres, compute_heights, compute_side_lengths, compute_sizes

BORDER_DISTANCE = 0.03  # In the person's sizes. A side of a box that is this near the frame's border is cut off.
CUT_DEPTH = 0.2  # In the person's sizes: how far below the frame the feet are placed when the border cuts them off
HEIGHT_SECONDS = 0.3  # The time constant of a track's reference height
MIN_HEIGHT_RATIO = 0.75  # A box that suddenly shrinks below this, with its top in place, has lost the feet.
HEIGHT_DISTANCE = 2.0  # In heights. While the feet are hidden, the reference height decays over a walk this long.
OVERHEAD_ASPECT = 0.7  # Of a box. Walkers who are seen from the side are narrower.
OVERHEAD_FRACTIONS = 0.3, 0.4  # Of the distance walked in such boxes: the limits of the hysteresis between anchors
ANCHOR_DISTANCE = 1000.0  # In people's sizes: the distance walked over which that fraction is averaged

HEIGHT_DTYPE = np.dtype(
    [("serial", np.int64), ("seconds", np.float64), ("head", np.float64, 2), ("height", np.float64)]
)


def find_cut_sides(boxes: np.ndarray, frame_size: tuple[int, int]) -> np.ndarray:
    """Return the (N, 4) mask of the sides of (N, 4) boxes that are on the frame's border."""
    distances = np.hstack([boxes[:, :2], frame_size - boxes[:, 2:]])
    return distances < 1 + BORDER_DISTANCE * compute_sizes(boxes)[:, None]


def compute_anchors(boxes: np.ndarray, is_centre: np.ndarray | bool) -> np.ndarray:
    """Return the (N, 2) centres of (N, 4) boxes where `is_centre`, and elsewhere the middles of their lower edges."""
    anchors = compute_centres(boxes)
    anchors[:, 1] = np.where(is_centre, anchors[:, 1], boxes[:, 3])
    return anchors


def estimate_hidden_heights(states: np.ndarray, boxes: np.ndarray, is_cut: np.ndarray, seconds: float) -> np.ndarray:
    """Return the (N,) pixels by which the feet are below each box, and update the tracks' `states` in place.

    Args:
        states: (N,) of `HEIGHT_DTYPE`, with a height of 0 for a new track.
        boxes: (N, 4) the tracks' boxes at `seconds`.
        is_cut: (N, 4) from `find_cut_sides`.
    """
    heights = compute_heights(boxes)
    head_offsets = np.column_stack([compute_centres(boxes)[:, 0], boxes[:, 1]]) - states["head"]
    deficits = states["height"] - heights
    is_hidden = (heights < MIN_HEIGHT_RATIO * states["height"]) & (head_offsets[:, 1] < deficits / 2) & ~is_cut[:, 1]
    gains = np.where(states["height"] > 0, -np.expm1((states["seconds"] - seconds) / HEIGHT_SECONDS), 1)
    # Subtracting the boxes' jitter keeps the reference height of someone who stands still.
    distances = (np.hypot(*head_offsets.T) / heights - 0.1).clip(0) * gains
    states["height"] -= deficits * np.where(is_hidden, (distances / HEIGHT_DISTANCE).clip(max=1), gains)
    states["head"] += gains[:, None] * head_offsets
    states["seconds"] = seconds
    return np.maximum((states["height"] - heights) * is_hidden, CUT_DEPTH * compute_sizes(boxes) * is_cut[:, 3])


def update_overhead_evidence(evidence: np.ndarray, boxes: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Return the distance walked in wide boxes and in all boxes, as (2,) sums that forget old footage.

    Args:
        evidence: (2,) the earlier sums.
        boxes: (N, 4) boxes that the border does not cut.
        distances: (N,) the distance walked in each, in the person's sizes. People who sit or lie add nothing.
    """
    widths, heights = compute_side_lengths(boxes).T
    sums = np.array([distances[widths > OVERHEAD_ASPECT * heights].sum(), distances.sum()])
    return evidence * np.exp(-sums[1] / ANCHOR_DISTANCE) + sums


def select_anchor(evidence: np.ndarray, anchor: str) -> str:
    """Return "centre" if `evidence` shows a view from above and otherwise "feet", with hysteresis around `anchor`."""
    lower, upper = OVERHEAD_FRACTIONS
    return "centre" if evidence[0] > (lower if anchor == "centre" else upper) * evidence[1] else "feet"
