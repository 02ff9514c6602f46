"""Layer replacement (boosted adaptation, section 3): which offline layers to keep in a scene, and where to cut."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from adaptdet.detectors.cascade.layers import Layers
from adaptdet.progress import track_progress
from adaptdet.training.cascade.windows import Examples

GATE_STEPS = 200
MIN_GATE = 0.1  # A layer whose gate is no higher is dropped.
CUT_FRACTIONS = (1.0, 0.9, 0.8, 0.7, 0.5)  # Of the layer count: the cuts that are tried
MIN_IMPROVEMENT = 0.25  # The fraction by which an earlier cut must lower the loss, however many people are held out
GATE_PENALTY_FACTOR = 0.2  # The improvement that closing one gate needs, relative to that of a cut


@dataclass(frozen=True)
class LayerSelection:
    """The offline layers that are kept, and the measurements that chose them. The fields are saved in metrics.json."""

    kept: list[int]  # Layer indices, from 0
    cut: int  # No layer from this index on is kept.
    gates: list[float]  # For each layer, from 0 to 1. Empty for a fixed cut.
    losses: dict[int, float]  # The held-out loss of each cut that was tried. Empty for a fixed cut.

    @classmethod
    def from_cut(cls, cut: int) -> "LayerSelection":
        """Keep the first `cut` layers."""
        return cls(list(range(cut)), cut, [], {})

    def apply(self, layers: Layers) -> Layers:
        """Select the kept layers from `layers`."""
        return layers[torch.tensor(self.kept, dtype=torch.int64)]


def measure_layers(layers: Layers, examples: Examples) -> dict[str, list[float]]:
    """Measure each layer on `examples`.

    Returns:
        One value per layer under each key: `people_passed` and `background_passed`, the fractions of each class that
        pass it and all earlier layers, and `area_under_roc`, of that layer's output alone.
    """
    outputs = layers.compute_outputs(examples.windows)
    is_person = examples.is_person
    has_passed = (outputs.cumsum(0) >= layers.floors[:, None]).cumprod(0).float()
    negative_outputs = outputs[:, ~is_person].sort(1).values
    lower_ranks, upper_ranks = (
        torch.searchsorted(negative_outputs, outputs[:, is_person], right=right).float().mean(1)
        for right in (False, True)
    )
    return {
        "people_passed": has_passed[:, is_person].mean(1).tolist(),
        "background_passed": has_passed[:, ~is_person].mean(1).tolist(),
        "area_under_roc": ((lower_ranks + upper_ranks) / 2 / negative_outputs.shape[1]).tolist(),
    }


def choose_layers(
    layers: Layers, held_out: Examples, person_count: int, extend_layers: Callable[[Layers], Layers]
) -> LayerSelection:
    """Drop the layers whose learned gates close, and then choose the latest cut whose loss is near the lowest.

    Args:
        layers: the offline layers.
        held_out: windows that `extend_layers` does not train on.
        person_count: the number of people in `held_out`. The offline layers were trained on many people, so the
            fewer are held out, the larger the improvement that dropping a layer needs.
        extend_layers: returns the layers that it is given, followed by newly boosted ones.
    """
    min_improvement = max(MIN_IMPROVEMENT, person_count**-0.5)
    outputs = layers.compute_outputs(held_out.windows)
    gates = learn_gates(outputs, held_out, GATE_PENALTY_FACTOR * min_improvement).tolist()
    open_indices = [index for index, gate in enumerate(gates) if gate > MIN_GATE]
    selections: dict[int, LayerSelection] = {}
    losses: dict[int, float] = {}
    for cut in track_progress(sorted({round(fraction * len(layers)) for fraction in CUT_FRACTIONS}), "Trying cuts"):
        selections[cut] = LayerSelection([index for index in open_indices if index < cut], cut, gates, losses)
        extended_layers = extend_layers(selections[cut].apply(layers))
        losses[cut] = compute_held_out_loss(extended_layers.compute_outputs(held_out.windows).sum(0), held_out)
    return selections[max(cut for cut, loss in losses.items() if (1 - min_improvement) * loss <= min(losses.values()))]


def learn_gates(outputs: Tensor, examples: Examples, closing_penalty: float) -> Tensor:
    """Learn a weight from 0 to 1 for each layer by projected gradient descent on the logistic loss, starting from 1.

    Args:
        outputs: (L, N) each layer's output on `examples`.
        examples: give the labels and the class weights.
        closing_penalty: what a weight of 0 adds to the logarithm of the loss.

    Returns:
        (L,) weights.
    """
    outputs = (outputs - outputs.mean(1, keepdim=True)) / outputs.sum(0).std().clamp(min=1e-6)
    gates = outputs.new_ones(len(outputs), requires_grad=True)
    affine = outputs.new_zeros(2, requires_grad=True)  # The log slope and the offset of the logits
    optimiser = torch.optim.Adam([gates, affine], lr=0.05)
    with torch.enable_grad():
        for _ in range(GATE_STEPS):
            optimiser.zero_grad()
            loss = _compute_logistic_loss(affine[0].exp() * (gates @ outputs) + affine[1], examples)
            (loss.log() + closing_penalty * (1 - gates).sum()).backward()
            optimiser.step()
            gates.detach().clamp_(0, 1)
    return gates.detach()


def compute_held_out_loss(sums: Tensor, examples: Examples) -> float:
    """Compute the logistic loss of (N,) `sums` at their best slope and offset, so that it is invariant to scale."""
    sums = (sums - sums.mean()) / sums.std().clamp(min=1e-6)
    slopes = 2 ** torch.linspace(-1, 5, 19).to(sums)
    offsets = torch.linspace(-1, 1, 41).to(sums)
    losses = [_compute_logistic_loss(slope * (sums - offsets[:, None]), examples) for slope in slopes]
    return float(torch.cat(losses).min())


def _compute_logistic_loss(logits: Tensor, examples: Examples) -> Tensor:
    return F.softplus(-logits * examples.signs) @ examples.class_weights
