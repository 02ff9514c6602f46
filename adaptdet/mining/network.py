"""The cost-flow network over one set of detections (structural adaptation, Eq. 8)."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from adaptdet.boxes import Detections
from adaptdet.mining.flow import Flow, Links, solve_min_cost_flow
from adaptdet.mining.links import Clock, boxes_to_states, link_by_motion, link_by_overlap
from adaptdet.mining.smoothing import fit_local_line
from adaptdet_runtime.errors import InputError, check_range

VELOCITY_BANDWIDTH = 0.4  # Seconds. A shorter track gets no velocity estimate.
FIRST_PASS_MAX_GAP = 0.3  # Seconds


@dataclass(frozen=True)
class FlowCosts:
    """The costs of Eq. 8, and of the links, which the paper does not specify."""

    xi1: float = -1.0  # A detection costs max(xi1, xi2 - score).
    xi2: float = -0.55
    entry: float = 0.15  # c_s, and also c_t
    per_second: bool = True  # Weight each detection by its frame's duration. In the paper each has weight 1.
    predict_motion: bool = True  # If false, boxes link by overlap, at no cost, and only to the next frame.
    max_gap: float = 1.0  # Seconds
    misfit: float = 0.03  # `misfit_cost` of `link_by_motion`
    gap: float = 0.15  # `gap_cost` of `link_by_motion`

    def __post_init__(self) -> None:
        if not -math.inf < self.xi1 < 0:
            raise InputError(f"costs.xi1 must be negative, but is {self.xi1}.")
        check_range("costs.xi2", self.xi2, -math.inf)
        for name in ("entry", "max_gap", "misfit", "gap"):
            check_range(f"costs.{name}", getattr(self, name), 0, 600 if name == "max_gap" else math.inf)


@dataclass(frozen=True, eq=False)
class Network:
    """A flow network whose links stay fixed while scores change, so that solving again can only lower the loss."""

    costs: FlowCosts
    links: Links
    weight: float  # Of a detection in a frame of nominal duration
    relative_durations: Tensor | float = 1.0  # (N,) factors on `weight`, where the frame rate varies

    @classmethod
    def build(cls, detections: Detections, clock: Clock, costs: FlowCosts) -> "Network":
        """Link the `detections` that may be of one person. `clock` is that of the scanned frames."""
        weight = clock.frame_interval if costs.per_second else 1.0
        if not costs.predict_motion:
            return cls(costs, link_by_overlap(detections, clock), weight)
        weight_per_second = weight / clock.frame_interval
        link_costs = (costs.misfit * weight_per_second, costs.gap * weight_per_second)
        durations = clock.get_frame_durations(detections.frames) / clock.frame_interval if costs.per_second else 1.0

        # Short links need no velocities, and their tracks give the velocities for long links.
        short_links = link_by_motion(detections, clock, None, min(costs.max_gap, FIRST_PASS_MAX_GAP), *link_costs)
        first_pass = cls(costs, short_links, weight, durations).solve(detections.scores)
        velocities = _estimate_velocities(replace(detections, tracks=first_pass.tracks), clock)
        return cls(costs, link_by_motion(detections, clock, velocities, costs.max_gap, *link_costs), weight, durations)

    def compute_appearance_costs(self, scores: Tensor) -> Tensor:
        """Compute the (N,) costs c_i from the detections' (N,) `scores`."""
        return self.weight * self.relative_durations * (self.costs.xi2 - scores).clamp(min=self.costs.xi1)

    def solve(self, scores: Tensor) -> Flow:
        """Find the flow of minimum cost for the detections' (N,) `scores`."""
        return solve_min_cost_flow(self.compute_appearance_costs(scores), self.links, 2 * self.costs.entry)

    def compute_loss(self, scores: Tensor, flow: Flow) -> float:
        """Compute the cost of `flow` for the detections' (N,) `scores`."""
        return flow.path_cost + float(self.compute_appearance_costs(scores.double())[flow.chosen].sum())


def _estimate_velocities(tracks: Detections, clock: Clock) -> Tensor:
    """(N, 3) the derivative of each box's state per second, or NaN if its track is too short."""
    states = boxes_to_states(tracks.boxes)
    velocities = torch.full_like(states, torch.nan)
    for _, rows in tracks.group_by_track():
        times = clock.to_relative_seconds(tracks.frames[rows])
        if times[-1] >= VELOCITY_BANDWIDTH:
            velocities[rows] = fit_local_line(times, states[rows], VELOCITY_BANDWIDTH)[1]
    return velocities
