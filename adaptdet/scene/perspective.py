"""The height of people at each position in the frame: for flat ground, a plane over the position of their feet."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from adaptdet_runtime.geometry import compute_heights

Values = TypeVar("Values", Tensor, np.ndarray)

MIN_BOXES = 10
MIN_SPREAD = 0.07  # Adults differ by about this much, however well a few tracks happen to fit a plane.
TUKEY_CUTOFF = 4.0
BOXES_PER_MEASUREMENT = 10  # The errors of one person's boxes are correlated, so this many count as one measurement.
# Prior standard deviations of the plane's terms. Cameras are seldom rolled, so columns matter little.
PRIOR_DEVIATIONS = (0.03, 0.7, 1e5)


def compute_foot_points(boxes: Tensor) -> Tensor:
    """Return (..., 2) the centre of each box's lower edge."""
    return torch.stack([(boxes[..., 0] + boxes[..., 2]) / 2, boxes[..., 3]], -1)


@dataclass(frozen=True)
class Perspective:
    """height = per_column * x + per_row * y + base, for feet at (x, y), all in pixels. Model files store the fields."""

    per_column: float
    per_row: float
    base: float
    spread: float  # The standard deviation of log(true height / predicted height).
    doubt: tuple[float, ...] = (0.0,) * 9  # The three terms' covariance. It widens the prior where nobody was seen.

    def predict_height(self, positions: Tensor) -> Tensor:
        """Return the expected height of people with their feet at (..., 2) `positions`; negative above the horizon."""
        return self.per_column * positions[..., 0] + self.per_row * positions[..., 1] + self.base

    def compute_deviation(self, boxes: Tensor) -> Tensor:
        """Return by how many standard deviations each of (..., 4) boxes is taller than a person standing there."""
        x, y = compute_foot_points(boxes).double().unbind(-1)
        return self._standardise(x, y, compute_heights(boxes).clamp(min=1)).to(boxes.dtype)

    def _standardise(self, x: Values, y: Values, height: Values | float) -> Values:
        expected = self.per_column * x + self.per_row * y + self.base
        terms = x, y, 1
        variance = sum(self.doubt[3 * i + j] * terms[i] * terms[j] for i in range(3) for j in range(3))
        # The geometric mean makes this the log ratio over its spread, to second order, and finite above the horizon.
        return (height - expected) / (self.spread**2 * height * expected.clip(min=1) + variance) ** 0.5

    @lru_cache(maxsize=1024)  # noqa: B019
    def compute_row_range(self, person_height: float, band: float, width: int, height: int) -> tuple[float, float]:
        """Return the first and last foot row at which `person_height` is within `band` deviations; reversed if none."""
        rows = np.linspace(0, height + person_height, 256)
        deviations = self._standardise(np.linspace(0, width, 9)[:, None], rows, person_height)
        valid_rows = rows[(abs(deviations) <= band).any(0)]
        return (valid_rows[0] - rows[1], valid_rows[-1] + rows[1]) if len(valid_rows) else (math.inf, -math.inf)

    def scale(self, scale_x: float, scale_y: float) -> "Perspective":
        """Return the same ground plane in a frame that is resized by these factors."""
        if scale_x == scale_y == 1:
            return self
        factors = np.array([scale_y / scale_x, 1, scale_y])
        covariance = tuple(np.outer(factors, factors).ravel() * self.doubt)
        return Perspective(
            self.per_column * scale_y / scale_x, self.per_row, self.base * scale_y, self.spread, covariance
        )

    def translate(self, right: float, down: float) -> "Perspective":
        """Return the same ground plane in a frame that has shifted by these numbers of pixels."""
        return replace(self, base=self.base - self.per_column * right - self.per_row * down)

    @classmethod
    def fit(cls, boxes: Tensor, weights: Tensor | None = None) -> "Perspective | None":
        """Fit the plane robustly to (N, 4) boxes of whole people. Return None for fewer than `MIN_BOXES`.

        Args:
            weights: (N,) how many independent measurements each box counts as.
        """
        if len(boxes) < MIN_BOXES:
            return None
        boxes = boxes.double().cpu()
        heights = compute_heights(boxes)
        weights = torch.full_like(heights, 1 / BOXES_PER_MEASUREMENT) if weights is None else weights.to(heights)
        design = torch.cat([compute_foot_points(boxes), torch.ones_like(heights)[:, None]], 1)
        robust_weights = torch.ones_like(heights)
        spread = MIN_SPREAD
        scales = heights.median()
        for iteration in range(30):
            weighted = design * (weights * robust_weights / (spread * scales) ** 2)[:, None]
            covariance = torch.linalg.inv(weighted.T @ design + torch.diag(heights.new_tensor(PRIOR_DEVIATIONS) ** -2))
            plane = covariance @ (heights @ weighted)
            expected = (design @ plane).clamp(min=1)
            errors = (heights / expected).log().abs()
            scales = expected.maximum(heights)
            spread = max(1.48 * _compute_weighted_quantile(errors, weights, 0.5), MIN_SPREAD)
            # Least absolute error finds the right basin; Tukey's biweight then ignores what lies outside it.
            biweights = (1 - (errors / spread / TUKEY_CUTOFF) ** 2).relu() ** 2
            robust_weights = spread / errors.clamp(min=spread) if iteration < 15 else biweights
        # Where many people are off the plane (steps, a balcony, children), the prior must widen to admit them.
        spread = max(spread, _compute_weighted_quantile(errors, weights, 0.92) / 2)
        per_column, per_row, base = plane.tolist()
        return cls(per_column, per_row, base, spread, tuple(covariance.flatten().tolist()))


def _compute_weighted_quantile(values: Tensor, weights: Tensor, fraction: float) -> float:
    values, order = values.sort()
    return float(values[torch.searchsorted(weights[order].cumsum(0), weights.sum() * fraction)])
