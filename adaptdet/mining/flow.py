"""The indicator set Y: disjoint tracks of minimum total cost (structural adaptation, Eq. 3 and 4), by min-cost flow."""

from dataclasses import dataclass
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor

from adaptdet.boxes import UNTRACKED
from adaptdet.kernels import matching
from adaptdet.kernels.dispatch import can_use_cpu_kernel

MAX_INTEGER_COST = 1e7  # The solvers take integers: the largest absolute cost is scaled to this.
MAX_OR_TOOLS_DETECTIONS = (
    20_000  # Detections. Above this the kernel is used, because OR-Tools' time grows faster than the graph.
)


@dataclass(frozen=True, eq=False)
class Links:
    """Pairs of detections that may be consecutive in a track. Each goes forward in time."""

    earlier: Tensor  # (L,) int64 rows
    later: Tensor  # (L,) int64 rows
    costs: Tensor  # (L,) c_ij

    def __len__(self) -> int:
        return len(self.costs)

    def __getitem__(self, rows: Tensor) -> "Links":
        return Links(self.earlier[rows], self.later[rows], self.costs[rows])


@dataclass(frozen=True, eq=False)
class Flow:
    """A solution of the min-cost flow."""

    tracks: Tensor  # (N,) each detection's track, or UNTRACKED where y_i = 0
    path_cost: float  # Of the entries, exits and links used: the loss without its appearance terms

    @property
    def chosen(self) -> Tensor:
        """(N,) bool: y_i."""
        return self.tracks != UNTRACKED


def solve_min_cost_flow(costs: Tensor, links: Links, track_cost: float) -> Flow:
    """Solve for Y.

    Every detection's exit node supplies one unit, which goes to an entry node: that of the same detection (unused, at
    no cost), that of a later one (a link), or through the hub (one track ends and another starts). With the c_i added
    to those arcs this is the paper's network with its residual arcs reversed, and it needs no search over the number
    of tracks.

    Args:
        costs: (N,) the cost c_i of each detection.
        links: the arcs between detections.
        track_cost: c_s + c_t, which each track adds.

    Raises:
        ValueError: if a cost is not finite, or `track_cost` is negative.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    count = len(costs)
    is_useful = links.costs < track_cost  # Otherwise, splitting the track would cost less.
    links = links if is_useful.all() else links[is_useful]
    detection_costs, earlier, later, link_costs = (
        column.detach().cpu().numpy() for column in (costs.double(), links.earlier, links.later, links.costs.double())
    )
    if not (np.isfinite(detection_costs).all() and np.isfinite(link_costs).all() and 0 <= track_cost < np.inf):
        raise ValueError(f"costs, links.costs and track_cost ({track_cost}) must be finite, and track_cost at least 0.")
    if count == 0:
        return Flow(torch.empty(0, dtype=torch.int64, device=costs.device), 0.0)

    exits = np.concatenate([earlier, np.arange(count)])
    entries = np.concatenate([later, np.arange(count)])
    arc_costs = np.concatenate([detection_costs[earlier] + link_costs, np.zeros(count), detection_costs + track_cost])
    arc_costs *= MAX_INTEGER_COST / max(arc_costs.max(), -arc_costs.min(), 1e-30)
    arc_costs = np.rint(arc_costs, out=arc_costs).astype(np.int64)
    use_kernel = (count > MAX_OR_TOOLS_DETECTIONS and can_use_cpu_kernel()) or not find_spec("ortools")
    solve_arcs = _solve_with_kernel if use_kernel else _solve_with_or_tools
    is_linked, is_unused = np.split(solve_arcs(exits, entries, arc_costs[:-count], arc_costs[-count:]), [len(links)])
    track_count = count - is_linked.sum() - is_unused.sum()
    path_cost = float(link_costs[is_linked].sum() + track_cost * track_count)

    graph = coo_array((np.ones(is_linked.sum()), (earlier[is_linked], later[is_linked])), shape=(count, count))
    tracks = np.full(count, UNTRACKED)
    tracks[~is_unused] = np.unique(connected_components(graph, directed=False)[1][~is_unused], return_inverse=True)[1]
    return Flow(torch.from_numpy(tracks).to(costs.device), path_cost)


def _solve_with_or_tools(
    exits: np.ndarray, entries: np.ndarray, arc_costs: np.ndarray, hub_costs: np.ndarray
) -> np.ndarray:
    """Return which arcs from `exits` to `entries` carry flow. `hub_costs` are those from each exit to the hub."""
    from ortools.graph.python.min_cost_flow import SimpleMinCostFlow

    count = len(hub_costs)
    hub = np.full(count, 2 * count)
    tails = np.concatenate([exits, np.arange(count), hub])
    heads = np.concatenate([count + entries, hub, count + np.arange(count)])
    costs = np.concatenate([arc_costs, hub_costs, np.zeros_like(hub_costs)])
    solver = SimpleMinCostFlow()
    arcs = solver.add_arcs_with_capacity_and_unit_cost(tails, heads, np.ones_like(costs), costs)
    solver.set_nodes_supplies(np.arange(2 * count), np.repeat([1, -1], count))
    status = solver.solve()
    if status != solver.OPTIMAL:
        raise RuntimeError(f"The min-cost flow over {count} detections ended with status {status}.")
    return solver.flows(arcs[: len(exits)]) > 0


def _solve_with_kernel(
    exits: np.ndarray, entries: np.ndarray, arc_costs: np.ndarray, hub_costs: np.ndarray
) -> np.ndarray:
    """As `_solve_with_or_tools`, by shortest augmenting paths."""
    arcs = matching.solve_sparse_assignment(exits, entries, arc_costs, hub_costs)
    has_flow = np.zeros(len(exits), np.bool_)
    has_flow[arcs[arcs != matching.NONE]] = True
    return has_flow
