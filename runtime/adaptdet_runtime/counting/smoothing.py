"""A robust local linear fit of each track's recent anchors."""

import numpy as np

from adaptdet_runtime.counting.ground_point import compute_anchors
from adaptdet_runtime.geometry import compute_sizes
from adaptdet_runtime.tracking.appearance import BANDS

# The standard deviations of the Gaussian kernels, in seconds.
POSITION_BANDWIDTH = 0.4
VELOCITY_BANDWIDTH = 0.7
OUTLIER_DISTANCE = 0.1  # In the person's sizes. An observation this far from the fit has half its weight.
SLOPE_RIDGE = 0.002  # In square seconds. It shrinks a velocity that rests on a very short interval.
ITERATION_COUNT = 3

MOTION_DTYPE = np.dtype(
    [
        ("seconds", np.float64),
        ("frame", np.int64),
        ("position", np.float64, 2),
        ("velocity", np.float64, 2),  # In pixels per second
        ("size", np.float64),
        ("is_cut", bool, 4),
        ("colours", np.float64, 3 * BANDS),
        ("colour_weight", np.float64),
    ]
)


class Window:
    """N recent observations of T tracks, sorted by track and then by time.

    Args:
        observations: (N,) of `OBSERVATION_DTYPE` in time order, N >= 1.
    """

    def __init__(self, observations: np.ndarray) -> None:
        self.observations = observations[np.argsort(observations["serial"], kind="stable")]
        # Each track's serial and first row, and each row's track.
        self.serials, self.first_rows, self.indices = np.unique(
            self.observations["serial"], return_index=True, return_inverse=True
        )
        self.last_rows = np.append(self.first_rows[1:], len(observations)) - 1

    def count_until(self, seconds: float) -> np.ndarray:
        """Return each track's number of observations up to `seconds`."""
        return self._sum_by_track(self.observations["seconds"] <= seconds)

    def fit_motion(self, rows: np.ndarray, is_centre: np.ndarray) -> np.ndarray:
        """Return each track's `MOTION_DTYPE`, without colours, at its observation in (T,) `rows`.

        Args:
            is_centre: (T,) whether each track's anchor is its box's centre.
        """
        motion = np.zeros(len(rows), MOTION_DTYPE)
        for name in ("seconds", "frame", "is_cut"):
            motion[name] = self.observations[name][rows]
        boxes = self.observations["box"].astype(np.float64)
        boxes[:, 3] += self.observations["hidden_height"] * ~is_centre[self.indices]
        # The columns are x and y under the position's kernel, then x and y under the velocity's.
        anchors = np.tile(compute_anchors(boxes, is_centre[self.indices]), 2)
        bandwidths = np.repeat([POSITION_BANDWIDTH, VELOCITY_BANDWIDTH], 2)
        offsets = (self.observations["seconds"] - motion["seconds"][self.indices])[:, None]
        kernels = np.exp(-0.5 * (offsets / bandwidths) ** 2) * self.observations["score"][:, None].clip(0.01)
        motion["size"] = self._sum_by_track(kernels[:, 0] * compute_sizes(boxes)) / self._sum_by_track(kernels[:, 0])
        outlier_distances = OUTLIER_DISTANCE * motion["size"][self.indices, None]

        weights = kernels
        for _ in range(ITERATION_COUNT):
            weights = weights / self._sum_by_track(weights)[self.indices]
            mean_offsets = self._sum_by_track(weights * offsets)
            centred_offsets = offsets - mean_offsets[self.indices]
            variances = self._sum_by_track(weights * centred_offsets**2) + SLOPE_RIDGE
            slopes = self._sum_by_track(weights * centred_offsets * anchors) / variances
            intercepts = self._sum_by_track(weights * anchors) - slopes * mean_offsets
            residuals = anchors - intercepts[self.indices] - slopes[self.indices] * offsets
            weights = kernels / (1 + (residuals / outlier_distances) ** 2)
        motion["position"] = intercepts[:, :2]
        motion["velocity"] = slopes[:, 2:]
        return motion

    def _sum_by_track(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self.first_rows)
