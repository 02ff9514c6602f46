"""Decide whether a new track continues a lost one, or duplicates another."""

import numpy as np

from adaptdet_runtime.counting.smoothing import Window
from adaptdet_runtime.geometry import compute_areas, compute_intersections, match_optimal
from adaptdet_runtime.tracking.appearance import compute_colour_costs

# Standard deviations in the person's sizes, for x and y.
POSITION_STD = np.array([0.1, 0.15])
VELOCITY_STD = np.array([0.2, 0.2])  # Per second
ACCELERATION_STD = np.array([0.2, 0.12])  # The change of velocity in one second
LOG_SIZE_STD = 0.2
MAX_LINK_COST = 10.0  # A negative log likelihood, relative to that of a perfect match
STANDING_SPEED_STD = 0.15
STANDING_COST = 2.0  # The negative log prior of standing still
MAX_OVERLAP_SECONDS = 0.7  # For which a track and its continuation may both have boxes
MIN_LOST_SECONDS = 0.4
DUPLICATE_OVERLAP = 0.65  # The mean fraction of the smaller box that lies in the larger


def link_tracks(ends: np.ndarray, starts: np.ndarray, last_seconds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Match lost tracks to new ones by position, velocity, size and colour.

    Args:
        ends: (N,) the last `MOTION_DTYPE` of the earlier tracks, whether lost or not.
        starts: (M,) the first `MOTION_DTYPE` of the new tracks.
        last_seconds: (M,) the time of each new track's latest observation.

    Returns:
        The linked indices into `ends` and into `starts`.
    """
    ends = ends[:, None]
    gaps = starts["seconds"] - ends["seconds"]
    is_lost = (gaps > -MAX_OVERLAP_SECONDS) & (last_seconds - ends["seconds"] > MIN_LOST_SECONDS)
    sizes = np.sqrt(ends["size"] * starts["size"])[..., None]
    durations = np.abs(gaps)[..., None]
    mean_velocities = (ends["velocity"] + starts["velocity"]) / 2
    position_errors = (starts["position"] - ends["position"] - mean_velocities * gaps[..., None]) / sizes
    velocity_errors = (starts["velocity"] - ends["velocity"]) / sizes
    position_variances = POSITION_STD**2 + (VELOCITY_STD * durations) ** 2 / 4 + ACCELERATION_STD**2 * durations**3 / 12
    velocity_variances = VELOCITY_STD**2 + ACCELERATION_STD**2 * durations
    costs = _compute_costs(position_errors, position_variances, POSITION_STD)
    costs += _compute_costs(velocity_errors, velocity_variances, VELOCITY_STD)

    # Someone who stands still does not drift, however long they are occluded.
    speeds = np.maximum(np.abs(ends["velocity"]), np.abs(starts["velocity"])) / sizes
    displacements = (starts["position"] - ends["position"]) / sizes
    standing_costs = 0.5 * ((displacements / (2 * POSITION_STD)) ** 2 + (speeds / STANDING_SPEED_STD) ** 2).sum(2)
    costs = np.minimum(costs, standing_costs + STANDING_COST)

    costs += 0.5 * (np.log(starts["size"] / ends["size"]) / LOG_SIZE_STD) ** 2
    colour_weights = (3 * np.minimum(ends["colour_weight"], starts["colour_weight"])).clip(max=1)
    costs += compute_colour_costs(ends["colours"][:, 0], starts["colours"]) * colour_weights
    return match_optimal((MAX_LINK_COST - costs) * is_lost)


def find_duplicates(window: Window, indices: np.ndarray, started_indices: np.ndarray) -> np.ndarray:
    """Return the mask of the tracks in `indices` whose boxes mostly cover, or lie in, those of an older track.

    Args:
        indices: the tracks in `window` to test.
        started_indices: the tracks in `window` that already have a trajectory.
    """
    observations = window.observations
    _, columns = np.unique(observations["seconds"], return_inverse=True)
    boxes = np.zeros((len(window.serials), columns.max() + 1, 4), np.float32)
    boxes[window.indices, columns] = observations["box"]
    areas = compute_areas(boxes)
    min_areas = np.minimum(areas[indices, None], areas)
    overlaps = compute_intersections(boxes[indices, None], boxes) / min_areas.clip(1e-6)
    mean_overlaps = overlaps.sum(2) / (areas[indices] > 0).sum(1, keepdims=True)
    others = np.arange(len(boxes))
    is_older = np.isin(others, started_indices) | (np.isin(others, indices) & (others < indices[:, None]))
    return ((mean_overlaps > DUPLICATE_OVERLAP) & is_older).any(1)


def _compute_costs(errors: np.ndarray, variances: np.ndarray, min_std: np.ndarray) -> np.ndarray:
    return 0.5 * (errors**2 / variances + np.log(variances / min_std**2)).sum(2)
