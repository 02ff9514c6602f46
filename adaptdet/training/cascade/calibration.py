"""A cascade's rejection thresholds (floors) and score scale, from positives that it was not boosted on."""

from dataclasses import dataclass, replace

from torch import Tensor

from adaptdet.detectors.cascade.detector import ScoreScale
from adaptdet.detectors.cascade.layers import Layers

MIN_SCORE_UNIT = 0.25  # In sums. It keeps the scale finite when the positives are few and similar.


@dataclass(frozen=True)
class MissRates:
    """The fractions of positives that a cascade may reject, for speed."""

    final: float  # Positives below this quantile of the final sum score below -1, and are rejected.
    layer: float  # Of the others, those below this quantile of a layer's cumulative sum are rejected at that layer.


def calibrate_layers(layers: Layers, positives: Tensor, miss_rates: MissRates) -> tuple[Layers, ScoreScale]:
    """Set the floors by direct backward pruning on (granules, N) `positives`, and make the score scale."""
    sums = layers.compute_outputs(positives).cumsum(0)
    median_sum = float(sums[-1].median())
    final_floor = min(float(sums[-1].quantile(miss_rates.final)), median_sum - 2 * MIN_SCORE_UNIT)
    floors = sums[:, sums[-1] >= final_floor].quantile(miss_rates.layer, dim=1, interpolation="lower")
    floors[-1] = final_floor
    return replace(layers, floors=floors), make_score_scale(final_floor, median_sum)


def make_score_scale(final_floor: float, median_sum: float) -> ScoreScale:
    """Make the scale on which the sum `final_floor` scores -1, and the positives' `median_sum` scores 1."""
    return ScoreScale((median_sum + final_floor) / 2, (median_sum - final_floor) / 2)
