"""A constant-velocity Kalman filter for many tracks at once, in units of each person's size.

It filters the centre's x and y and the logarithm of the size independently. Its functions take a structured array
with the fields of `KALMAN_FIELDS`.
"""

import numpy as np

from adaptdet_runtime.geometry import compute_centres, compute_side_lengths

# Standard deviations of x, y and the logarithm of the size. The first two are in the person's sizes.
MEASUREMENT_STD = np.array([0.04, 0.075, 0.12])
INITIAL_VELOCITY_STD = np.array([0.7, 0.4, 0.1])  # Per second
ACCELERATION_STD = np.array([0.13, 0.08, 0.025])  # The change of velocity in one second
DRIFT_STD = np.array([0.03, 0.03, 0.04])  # The random walk of the position in one second
# From above, a box is wide and is smaller than the person's height, so they move further in its units, along y too.
OVERHEAD_ASPECTS = 0.55, 0.9  # Between which the factors rise from 1
OVERHEAD_SPEED_FACTORS = np.array([2.0, 3.5, 1.5])
TRUNCATION_COST = 5.0  # The negative log prior of a sudden change in how much of a person is visible
CORRELATION_SECONDS = 0.1  # Boxes closer in time have correlated errors, so together they weigh as much as one.

KALMAN_FIELDS = [
    ("mean", float, (2, 3)),  # Position and velocity
    ("covariance", float, (3, 3)),  # The variance of the position, the covariance, and the variance of the velocity
    ("speed_factors", float, 3),  # Of the velocity's and the acceleration's deviations
]


def initialise_filters(states: np.ndarray, boxes: np.ndarray) -> None:
    """Start zeroed `states` at (N, 4) `boxes`, in place. The position in `mean` is then each box's measurement."""
    widths, heights = compute_side_lengths(boxes).T
    states["mean"][:, 0, :2] = compute_centres(boxes)
    # The width of an upright person varies with their stride, so it counts only for someone who is not upright.
    states["mean"][:, 0, 2] = np.log(np.maximum(heights, 0.9 * widths))
    overhead_fractions = np.interp(widths / heights, OVERHEAD_ASPECTS, (0, 1))[:, None]
    states["speed_factors"] = 1 + overhead_fractions * (OVERHEAD_SPEED_FACTORS - 1)
    units = _compute_units(states)
    states["covariance"][:, 0] = (MEASUREMENT_STD * units) ** 2
    states["covariance"][:, 2] = (INITIAL_VELOCITY_STD * states["speed_factors"] * units) ** 2


def predict_states(states: np.ndarray, step: float) -> None:
    """Advance `states` by `step` seconds, in place."""
    position_variance, covariance, velocity_variance = states["covariance"].swapaxes(0, 1)
    squared_units = _compute_units(states) ** 2
    noise = (ACCELERATION_STD * states["speed_factors"]) ** 2 * squared_units * step
    position_variance += step * (2 * covariance + step * velocity_variance)
    position_variance += noise * step**2 / 3 + DRIFT_STD**2 * squared_units * step
    covariance += step * velocity_variance + noise * step / 2
    velocity_variance += noise
    states["mean"][:, 0] += step * states["mean"][:, 1]


def correct_states(states: np.ndarray, measurements: np.ndarray, noise_factors: np.ndarray, step: float) -> None:
    """Update `states` in place with (N, 3) `measurements`, whose variances are multiplied by (N,) `noise_factors`."""
    position_variance, covariance, velocity_variance = states["covariance"].swapaxes(0, 1)
    noise = (MEASUREMENT_STD * _compute_units(states)) ** 2 * noise_factors[:, None]
    gains = states["covariance"][:, :2] / (position_variance + noise * max(CORRELATION_SECONDS / step, 1))[:, None]
    states["mean"] += gains * (measurements - states["mean"][:, 0])[:, None]
    velocity_variance -= gains[:, 1] * covariance
    states["covariance"][:, :2] *= 1 - gains[:, :1]


def compute_motion_costs(states: np.ndarray, measurements: np.ndarray) -> np.ndarray:
    """Return the (tracks, measurements) negative log likelihoods, relative to that of a perfect match."""
    noise = (MEASUREMENT_STD * _compute_units(states)) ** 2
    variances = states["covariance"][:, 0] + noise
    positions = states["mean"][:, None, 0]
    costs = _compute_student_costs((measurements - positions) ** 2 / variances[:, None])
    # When the legs are hidden or reappear, the size jumps and only the top of the box stays in place.
    top_errors = _compute_tops(measurements) - _compute_tops(positions)
    truncation_costs = TRUNCATION_COST + _compute_student_costs(top_errors**2 / variances[:, 1:2])
    truncation_costs += 2 * (measurements[:, 2] - positions[..., 2]) ** 2
    vertical_costs = np.minimum(costs[..., 1] + costs[..., 2], truncation_costs)
    return costs[..., 0] + vertical_costs + 0.5 * np.log(variances / noise).sum(1)[:, None]


def _compute_student_costs(squares: np.ndarray) -> np.ndarray:
    """Student's t distribution is used because boxes sometimes jump."""
    return 4.5 * np.log1p(squares / 8)


def _compute_tops(positions: np.ndarray) -> np.ndarray:
    return positions[..., 1] - np.exp(positions[..., 2]) / 2


def _compute_units(states: np.ndarray) -> np.ndarray:
    return np.exp(states["mean"][:, 0, 2:] * (1, 1, 0))
