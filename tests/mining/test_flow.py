from itertools import combinations, pairwise, product
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from adaptdet.mining.flow import Links, solve_min_cost_flow


def find_min_cost_exhaustively(costs, link_costs, track_cost):
    """Try every successor of each detection: None if it is unused, -1 if it ends its track, or a later detection."""
    options = [[None, -1, *(later for earlier, later in link_costs if earlier == row)] for row in range(len(costs))]
    min_cost = 0.0
    for successors in product(*options):
        linked_rows = [row for row in successors if row not in (None, -1)]
        if len(set(linked_rows)) == len(linked_rows) and all(successors[row] is not None for row in linked_rows):
            arcs = [(row, successor) for row, successor in enumerate(successors) if successor is not None]
            min_cost = min(min_cost, sum(costs[arc[0]] + link_costs.get(arc, track_cost) for arc in arcs))
    return min_cost


def make_links(link_costs):
    pairs = torch.tensor(list(link_costs), dtype=torch.int64).view(-1, 2)
    return Links(pairs[:, 0], pairs[:, 1], torch.tensor(list(link_costs.values())))


def solve_with_backend(backend, costs, links, track_cost):
    with patch("adaptdet.mining.flow.MAX_OR_TOOLS_DETECTIONS", {"kernel": 0, "ortools": len(costs)}[backend]):
        return solve_min_cost_flow(costs, links, track_cost)


@pytest.mark.parametrize("backend", ["kernel", "ortools"])
@settings(max_examples=120)
@given(st.integers(0, 6), st.sampled_from([0, 0.3, 1.2, 20]), st.sampled_from([1e-4, 1, 1e4]), st.randoms())
def test_flow_matches_exhaustive_search(backend, count, track_cost, scale, rng):
    costs = [scale * rng.uniform(-1, 0.4) for _ in range(count)]
    link_costs = {pair: scale * rng.uniform(0, 0.5) for pair in combinations(range(count), 2) if rng.random() < 0.6}
    track_cost *= scale
    flow = solve_with_backend(backend, torch.tensor(costs), make_links(link_costs), track_cost)

    tracks = [(flow.tracks == track).nonzero()[:, 0].tolist() for track in flow.tracks[flow.chosen].unique()]
    path_cost = sum(track_cost + sum(link_costs[pair] for pair in pairwise(rows)) for rows in tracks)
    total_cost = path_cost + sum(costs[row] for rows in tracks for row in rows)
    assert flow.path_cost == pytest.approx(path_cost, abs=1e-5 * scale)
    assert total_cost == pytest.approx(find_min_cost_exhaustively(costs, link_costs, track_cost), abs=1e-5 * scale)


@pytest.mark.parametrize(
    ("track_cost", "max_link_cost", "level_count"), [(0.3, 0.2, 1000), (3, 0.5, 4), (20, 0, 1000), (8, 0, 2)]
)
def test_kernel_matches_or_tools_optimum(track_cost, max_link_cost, level_count):
    """Few cost levels, and links of zero cost, give many ties."""
    generator = torch.Generator().manual_seed(0)
    count = 3000
    boxes_per_frame = 30
    costs = torch.randint(level_count + 1, (count,), generator=generator).double() / level_count * 2 - 1
    earlier = torch.randint(count - 3 * boxes_per_frame, (5 * count,), generator=generator)
    next_frame_starts = (earlier // boxes_per_frame + 1) * boxes_per_frame
    later = next_frame_starts + torch.randint(2 * boxes_per_frame, earlier.shape, generator=generator)
    link_costs = max_link_cost * torch.randint(level_count, earlier.shape, generator=generator).double() / level_count

    def compute_loss(backend):
        flow = solve_with_backend(backend, costs, Links(earlier, later, link_costs), track_cost)
        return flow.path_cost + float(costs[flow.chosen].sum())

    expected = compute_loss("ortools")
    assert expected < -10
    assert compute_loss("kernel") == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("length", "is_chosen"), [(19, False), (21, True)])
def test_published_costs_require_track_longer_than_20_frames(length, is_chosen):
    links = make_links(dict.fromkeys(pairwise(range(length)), 0.0))
    assert solve_min_cost_flow(-torch.ones(length), links, 20).chosen.tolist() == [is_chosen] * length


def test_nan_cost_is_rejected():
    with pytest.raises(ValueError, match="finite"):
        solve_min_cost_flow(torch.tensor([torch.nan]), make_links({}), 1)
