"""Eq. 9 of the structural paper for one detection set D, as a function of the transform P and the flow Y.

    |P - I|² + eta * (the cost of the flow Y + the hinge loss of the negatives)

With no negatives, no fixed scale and no filter update, it is the paper's. The flow is built and solved on the host,
and everything else stays on the detector's device.
"""

from dataclasses import replace

import torch
from torch import Tensor

from adaptdet.boxes import UNTRACKED, Detections
from adaptdet.detectors.dpm.detector import DPM
from adaptdet.methods.structural.settings import StructuralSettings
from adaptdet.methods.structural_evidence import Evidence
from adaptdet.mining.flow import Flow
from adaptdet.mining.links import Clock
from adaptdet.mining.network import Network
from adaptdet.progress import time_stage
from adaptdet.training.dpm import scene_fit
from adaptdet.training.dpm.scene_fit import Hinges, ScoreScale
from adaptdet.training.hinge import ProjectedGradient

MAX_NEGATIVE_WEIGHT = 10  # The number of mined boxes that one negative may outweigh.
FILTER_EXAMPLES = 1500  # Of each sign
FILTER_SOLVER = ProjectedGradient(gap=0.02)


class Objective:
    """P is represented by its `change`, the (1024,) vector vec(P - I).

    Args:
        dpm: the detector that found the `evidence`.
        scale: the scores to which the mined boxes are anchored, if any.
    """

    def __init__(
        self, settings: StructuralSettings, dpm: DPM, evidence: Evidence, clock: Clock, scale: ScoreScale | None
    ) -> None:
        self._settings = settings
        self._dpm = dpm
        self._evidence = evidence
        self._detections = evidence.found.to("cpu")
        with time_stage("mine tracks"):
            self._network = Network.build(self._detections, clock, settings.costs)
            self.initial_flow = self._solve_flow_for(self._detections.scores)
        with time_stage("solve P"):
            self._scores = scene_fit.transform_scores(dpm, evidence.examples)
            self.initial_change = scene_fit.get_transform_change(dpm)
        people = evidence.candidates[self.initial_flow.chosen]
        others = evidence.candidates[~self.initial_flow.chosen]
        if scale and len(people):
            self._scores = self._scores.anchored(people, scale.compute_top_mean(len(people)))
        self.negatives = torch.cat([evidence.clutter, others]) if settings.negative_weight else people[:0]
        class_ratio = len(people) / max(len(self.negatives), 1)
        self._negative_weight = settings.negative_weight * min(class_ratio, MAX_NEGATIVE_WEIGHT)

    def evaluate(self, change: Tensor, flow: Flow) -> float:
        """Return the value of Eq. 9."""
        scores = self._scores.at(change).double()
        negative_loss = float((scores[self.negatives] - self._settings.negative_margin).relu().sum())
        loss = self._network.compute_loss(scores[self._evidence.candidates].cpu(), flow)
        loss += self._network.weight * self._negative_weight * negative_loss
        return float(change.double().square().sum()) + self._settings.eta * loss

    def solve_flow(self, change: Tensor) -> Flow:
        """Fix P to solve Y: a min-cost flow."""
        with time_stage("mine tracks"):
            return self._solve_flow_for(self._score_candidates(change))

    def solve_transform(self, flow: Flow, previous_change: Tensor) -> Tensor:
        """Fix Y to solve P: the quadratic programme of Eq. 11."""
        if not self._settings.learn_transform:
            return previous_change
        with time_stage("solve P"):
            rows, hinges = self._build_hinges(flow, self._settings.eta)
            solution = self._settings.solver.solve(hinges.problem(self._scores[rows]))
        # An iterative solver stops short of the optimum, perhaps at a worse point than the previous one.
        return min(solution, previous_change, key=lambda change: self.evaluate(change, flow))

    def select_mined(self, change: Tensor, flow: Flow) -> Detections:
        """Return the detections in Y, on the CPU, with their tracks and their scores under P."""
        return replace(self._detections, scores=self._score_candidates(change), tracks=flow.tracks)[flow.chosen]

    def build_detector(self, change: Tensor, flow: Flow, generic: DPM, generator: torch.Generator) -> DPM:
        """Return a clone of the detector with this P. Unless `filter_eta` is 0, its filters are refitted too."""
        dpm = self._dpm.clone()
        examples = self._evidence.examples
        scene_fit.set_transform(dpm, change)
        scene_fit.shift_scores(dpm, (self._scores.at(change)[:1] - examples[:1].compute_scores(dpm))[0])
        if self._settings.filter_eta:
            with time_stage("update filters"):
                rows, hinges = self._build_hinges(flow, self._settings.filter_eta)
                sample, sample_weights = _subsample_classes(hinges.signs, generator)
                hinges = replace(hinges, weights=hinges.weights * sample_weights)[sample]
                is_anchored = self._settings.fixed_scale
                scene_fit.refit_filters(dpm, generic, examples[rows[sample]], hinges, FILTER_SOLVER, is_anchored)
        return dpm

    def _score_candidates(self, change: Tensor) -> Tensor:
        return self._scores.at(change)[self._evidence.candidates].cpu()

    def _solve_flow_for(self, scores: Tensor) -> Flow:
        if self._settings.mining != "scores":
            return self._network.solve(scores)
        is_mined = self._network.compute_appearance_costs(scores) < 0
        return Flow(torch.where(is_mined, torch.arange(len(scores)), UNTRACKED), 0.0)

    def _build_hinges(self, flow: Flow, eta: float) -> tuple[Tensor, Hinges]:
        rows = torch.cat([self._evidence.candidates[flow.chosen], self.negatives])
        costs = self._settings.costs
        is_positive = torch.arange(len(rows), device=rows.device) < len(rows) - len(self.negatives)
        margins = torch.where(is_positive, costs.xi2 - costs.xi1, -self._settings.negative_margin)
        weights = self._network.weight * torch.where(is_positive, 1.0, self._negative_weight)
        return rows, Hinges(torch.where(is_positive, 1.0, -1.0), margins, eta * weights)


def _subsample_classes(signs: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return at most `FILTER_EXAMPLES` rows of each sign, and for every row the weight that corrects for that."""
    classes = [(signs == sign).nonzero()[:, 0] for sign in (1, -1)]
    samples = [
        rows[torch.randperm(len(rows), generator=generator)[:FILTER_EXAMPLES].to(rows.device)] for rows in classes
    ]
    positive_weight, negative_weight = (max(len(rows) / FILTER_EXAMPLES, 1.0) for rows in classes)
    return torch.cat(samples), torch.where(signs > 0, positive_weight, negative_weight)
