"""What a detector declares about itself for use as a teacher: its score calibration and its traits."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class ScoreCalibration:
    """An invertible, piecewise linear map between a detector's scores and margins.

    A margin is about -1 for clutter and 1 for a clear person, whichever detector it comes from. With no knots, the map
    is the identity.

    Example:
        >>> calibration = ScoreCalibration(scores=(0.0, 0.5, 1.0), margins=(-1.0, 0.0, 2.0))
        >>> calibration.to_margins(torch.tensor([0.75])), calibration.to_scores(torch.tensor([1.0]))
        (tensor([1.]), tensor([0.7500]))

    Raises:
        ValueError: if the knots differ in number, or do not strictly increase.
    """

    scores: tuple[float, ...] = ()  # Knots that span the detector's whole score range
    margins: tuple[float, ...] = ()  # The margin at each knot

    def __post_init__(self) -> None:
        is_increasing = all(low < high for knots in (self.scores, self.margins) for low, high in pairwise(knots))
        if len(self.scores) != len(self.margins) or not is_increasing:
            raise ValueError(f"scores={self.scores} and margins={self.margins} must be increasing and equally long.")

    def to_margins(self, scores: Tensor) -> Tensor:
        """Map (N,) scores on the CPU to (N,) margins."""
        return _interpolate(scores, self.scores, self.margins)

    def to_scores(self, margins: Tensor) -> Tensor:
        """Map (N,) margins on the CPU to (N,) scores: the inverse of `to_margins`."""
        return _interpolate(margins, self.margins, self.scores)


MARGIN_CALIBRATION = ScoreCalibration()
# Fitted to the bundled networks, and the default for any detector whose scores are probabilities.
PROBABILITY_CALIBRATION = ScoreCalibration((0.0, 0.05, 0.2, 0.38, 0.8, 1.0), (-1.1, -1.0, -0.7, -0.4, 1.0, 1.5))


@dataclass(frozen=True)
class ZoomRule:
    """How to choose the `zoom` setting of a single-scale detector from the size of the people."""

    person_size: float  # The longer side, in input pixels, at which it detects a person best
    probe_pixel_count: int  # The input area to use while the size of the people is unknown
    max_zoom: float
    min_pixel_count: float = 0  # The limits of the input area
    max_pixel_count: float = math.inf
    min_height: float | None = None  # The `min_height` setting to use with that zoom. None leaves it unchanged.
    has_window: bool = False  # Whether a `window` setting restricts the detector to a part of the frame

    def compute_zoom(self, pixel_count: int, person_size: float | None) -> float:
        """Return the zoom for an area of `pixel_count` pixels that shows people of `person_size` pixels."""
        target = pixel_count * (self.person_size / person_size) ** 2 if person_size else self.probe_pixel_count
        target = min(max(target, self.min_pixel_count), self.max_pixel_count)
        return round(min((target / pixel_count) ** 0.5, self.max_zoom), 2)


@dataclass(frozen=True)
class TeacherTraits:
    """The properties of a detector on which distillation depends."""

    name: str  # As reports and notes show it
    second_opinion: str | None = None  # The bundled model whose errors best complement its own
    zoom_rule: ZoomRule | None = None  # None for a detector that has no `zoom` setting
    min_still_margin: float = math.inf  # The margin from which it tells a motionless person from a statue
    seconds_per_pixel: float = 5e-7  # The nominal cost of a pyramid scan at min_height=50, on one core
    is_precomputed: bool = False  # It replays a file, so it costs nothing and cannot process new images.
    may_reject_crops: bool = False  # It may accept only whole frames, so verification crops are tested first.
    delegates_verification: bool = False  # It fails on rotated or blurred crops, so the second opinion verifies them.
    confuses_overhead_clutter: bool = False  # In an overhead view, it detects furniture as people.


def _interpolate(values: Tensor, input_knots: tuple[float, ...], output_knots: tuple[float, ...]) -> Tensor:
    if not input_knots:
        return values
    return torch.from_numpy(np.interp(values.numpy(), input_knots, output_knots)).float()
