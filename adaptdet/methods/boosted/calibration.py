"""The rejection thresholds and the score scale of a cascade that is adapted to one scene."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from adaptdet.detectors.cascade.detector import Cascade
from adaptdet.detectors.cascade.layers import NO_FLOOR, Layers
from adaptdet.training.cascade.calibration import MIN_SCORE_UNIT, make_score_scale

OFFLINE_SCORE_UNIT = 7.5  # The offline sums are scaled to this much per unit of score, to suit the exponential loss.
OFFLINE_FLOOR_SLACK = 0.5  # Each offline floor is lowered by this fraction of its absolute value.
MAX_LAYER_MISS_RATE = 0.002  # The fraction of the held-out positives that may be below a layer's floor
FINAL_FLOOR_RATIO = -0.9  # The last floor, as a multiple of the median positive's sum


def rescale_offline_layers(detector: Cascade) -> Layers:
    """Return the detector's layers on the scale from which boosting continues, with lowered floors."""
    layers = detector.layers
    factor = OFFLINE_SCORE_UNIT / detector.scale.unit
    floors = layers.floors - OFFLINE_FLOOR_SLACK * layers.floors.abs()
    return replace(layers, leaves=factor * layers.leaves, floors=factor * floors)


@dataclass(frozen=True, eq=False)
class SceneCalibrator:
    """Calibrates cascades on positives that were mined from a scene, which are easier than the people still missed."""

    offline_detector: Cascade  # Gives the layout and the settings.
    held_out_positives: Tensor  # (granules, N)
    training_positives: Tensor  # (granules, M)

    def make_cascade(self, layers: Layers) -> Cascade:
        """Make a detector of `layers`, setting the floors of those that have none, and the score scale.

        The positives only ever lower a floor. The last floor is well below 0, where boosting puts the boundary between
        people and the hardest negatives, and the floors of the new layers fall linearly to it.
        """
        sums = layers.compute_outputs(self.held_out_positives).cumsum(0)
        # A short video may hold out only one person, who may be atypical.
        training_median = float(layers.compute_outputs(self.training_positives).sum(0).median())
        median_sum = max(float(sums[-1].median()), training_median / 2, 2 * MIN_SCORE_UNIT)
        final_floor = FINAL_FLOOR_RATIO * median_sum
        floors = layers.floors.clone()
        offline_count = int((floors > NO_FLOOR).sum())
        last_offline_floor = float(floors[offline_count - 1]) if offline_count else 0.0
        step_count = len(floors) - offline_count + 1
        floors[offline_count:] = torch.linspace(last_offline_floor, final_floor, step_count, device=floors.device)[1:]
        layers = replace(layers, floors=floors.minimum(sums.quantile(MAX_LAYER_MISS_RATE, dim=1)))
        scale = make_score_scale(final_floor, median_sum)
        return Cascade(self.offline_detector.layout, layers, scale, self.offline_detector.settings)
