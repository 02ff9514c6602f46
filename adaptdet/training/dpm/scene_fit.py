"""Fit a DPM to one scene's examples: the transform P (Eq. 11), and a small change to the filters themselves."""

from dataclasses import dataclass

import torch
from torch import Tensor

from adaptdet.detectors.dpm.detector import DPM
from adaptdet.features.hog import CHANNELS
from adaptdet.training.dpm.examples import DpmExamples
from adaptdet.training.hinge import HingeProblem, Solver

MIN_GAIN = 0.4


@dataclass(frozen=True, eq=False)
class Hinges:
    """The constraints `signs * score >= margins` on N examples. Each unit of violation costs its entry in `weights`."""

    signs: Tensor
    margins: Tensor
    weights: Tensor

    def problem(self, scores: "LinearScores") -> HingeProblem:
        """Return the quadratic programme in the change x."""
        return HingeProblem(scores.rows * self.signs[:, None], self.margins - self.signs * scores.base, self.weights)

    def __getitem__(self, rows: Tensor) -> "Hinges":
        return Hinges(self.signs[rows], self.margins[rows], self.weights[rows])


@dataclass(frozen=True, eq=False)
class LinearScores:
    """Scores as `base + rows @ x`, for a change x to some of the weights."""

    rows: Tensor  # (N, D)
    base: Tensor  # (N,)

    def at(self, change: Tensor) -> Tensor:
        """Return the (N,) scores for a (D,) `change`."""
        return self.base + self.rows @ change

    def __getitem__(self, rows: Tensor | slice) -> "LinearScores":
        return LinearScores(self.rows[rows], self.base[rows])

    def anchored(self, anchors: Tensor, mean: Tensor) -> "LinearScores":
        """Add the bias that holds the mean score of the rows `anchors` at `mean` for any x, so x can only reorder."""
        return LinearScores(self.rows - self.rows[anchors].mean(0), self.base - self.base[anchors].mean() + mean)


@dataclass(frozen=True, eq=False)
class ScoreScale:
    """The scores of the first scan in descending order. Later detectors are fitted to them, rank for rank."""

    sorted_scores: Tensor

    @classmethod
    def from_scores(cls, scores: Tensor) -> "ScoreScale":
        """Build it from (N,) scores in any order."""
        return cls(scores.sort(descending=True).values)

    def compute_top_mean(self, count: int) -> Tensor:
        """Return the mean of the highest `count` scores."""
        return self.sorted_scores[:count].mean()

    def restore(self, dpm: DPM, examples: DpmExamples, rows: Tensor) -> DPM:
        """Return a clone of `dpm` whose scores on `examples[rows]` are scaled down and shifted to fit this scale.

        Training stretches scores, which would push the least confident people below the floor.
        """
        scores, order = examples.compute_scores(dpm)[rows].sort(descending=True)
        count = min(len(scores), len(self.sorted_scores))
        scores = scores[:count]
        offsets = examples.offsets[rows][order][:count]
        targets = self.sorted_scores[:count]
        gain = (targets.std() / scores.std().clamp(min=1e-6)).clamp(MIN_GAIN, 1)
        restored = dpm.clone()
        for component in restored.components:
            component.set_vector(gain * component.to_vector())
        shift_scores(restored, (targets - offsets - gain * (scores - offsets)).mean())
        return restored


def transform_scores(dpm: DPM, examples: DpmExamples) -> LinearScores:
    """Return the examples' scores as a function of vec(P - I)."""
    statistics, constants = examples.compute_bilinear_terms(dpm)
    return LinearScores(statistics.flatten(1), statistics.diagonal(dim1=1, dim2=2).sum(1) + constants)


def get_transform_change(dpm: DPM) -> Tensor:
    """Return the (1024,) vector vec(P - I)."""
    return (dpm.transform - torch.eye(CHANNELS).to(dpm.transform)).flatten()


def set_transform(dpm: DPM, change: Tensor) -> None:
    """The inverse of `get_transform_change`, in place."""
    dpm.transform.copy_(torch.eye(CHANNELS).to(change) + change.view(CHANNELS, CHANNELS))


def shift_scores(dpm: DPM, amount: Tensor) -> None:
    """Add `amount` to every component's bias, in place."""
    for component in dpm.components:
        component.bias.add_(amount)


def refit_filters(
    dpm: DPM, generic: DPM, examples: DpmExamples, hinges: Hinges, solver: Solver, is_anchored: bool
) -> None:
    """Set the filters of `dpm`, in place, to those of `generic` plus the smallest change that satisfies `hinges`.

    Args:
        is_anchored: keep the mean score of the positives.
    """
    for index, (component, original) in enumerate(zip(dpm.components, generic.components, strict=True)):
        rows = (examples.components == index).nonzero()[:, 0]
        members = examples[rows]
        is_positive = hinges.signs[rows] > 0
        if is_positive.all() or not is_positive.any():
            continue
        cells = members.compute_transformed_cells(dpm, index)
        current = members.compute_scores(dpm)
        scores = LinearScores(cells, current + cells @ (original.stack_filters() - component.stack_filters()).flatten())
        if is_anchored:
            scores = scores.anchored(is_positive, current[is_positive].mean())
        change = solver.solve(hinges[rows].problem(scores))
        filters = original.stack_filters().flatten() + change
        component.set_vector(torch.cat([filters, component.to_vector()[len(filters) :]]))
        component.bias.add_((scores.at(change) - members.compute_scores(dpm)).mean())
