"""Large graphs of detections for the flow: a dense crowd with misses and clutter, linked as mining links it."""

import time
from contextlib import nullcontext

import numpy as np
import torch
from scipy.spatial import cKDTree

from adaptdet.kernels.dispatch import without_kernels
from adaptdet.mining.flow import MAX_OR_TOOLS_DETECTIONS, Links, solve_min_cost_flow
from adaptdet.mining.network import FlowCosts
from benchmarks.measure import Cost, get_peak_megabytes

FPS = 25
RECALL = 0.85
FALSE_POSITIVE_FRACTION = 0.4
AREA_PER_DETECTION = 1.0  # In square body heights
MAX_FRAME_GAP = 3  # A detection links to this many later frames.
NEIGHBOUR_COUNT = 3  # The most links to each of those frames
MAX_LINK_DISTANCE = 0.5  # In body heights


def make_crowd_graph(
    detection_count: int, frame_count: int, use_paper_costs: bool, seed: int = 0
) -> tuple[torch.Tensor, Links, float]:
    """Return the arguments of `solve_min_cost_flow`, with the default costs or the paper's, whose links are free."""
    rng = np.random.default_rng(seed)
    count_per_frame = detection_count // frame_count
    person_count = round(count_per_frame * (1 - FALSE_POSITIVE_FRACTION) / RECALL)
    side = (count_per_frame * AREA_PER_DETECTION) ** 0.5
    positions = rng.uniform(0, side, (person_count, 2))
    velocities = rng.normal(0, 0.6 / FPS, (person_count, 2))
    trees = []
    scores = []
    for _ in range(frame_count):
        velocities = 0.99 * velocities + rng.normal(0, 0.08 / FPS, velocities.shape)
        positions = (positions + velocities) % side
        detected = positions[rng.random(person_count) < RECALL][:count_per_frame]
        false_positives = rng.uniform(0, side, (count_per_frame - len(detected), 2))
        trees.append(cKDTree(np.concatenate([detected + rng.normal(0, 0.04, detected.shape), false_positives])))
        scores += [rng.normal(0.6, 0.6, len(detected)), rng.exponential(0.25, len(false_positives)) - 1]

    link_groups = []
    for frame, tree in enumerate(trees):
        for gap, later_tree in enumerate(trees[frame + 1 : frame + 1 + MAX_FRAME_GAP], 1):
            distances, neighbours = later_tree.query(tree.data, NEIGHBOUR_COUNT, distance_upper_bound=MAX_LINK_DISTANCE)
            rows, ranks = np.isfinite(distances).nonzero()
            link_costs = (0.03 * (distances[rows, ranks] / 0.07) ** 2 * (gap + 1) / 2 + 0.15 * (gap - 1)) / FPS
            sources = frame * count_per_frame + rows
            targets = (frame + gap) * count_per_frame + neighbours[rows, ranks]
            link_groups.append((sources, targets, np.zeros_like(link_costs) if use_paper_costs else link_costs))
    links = Links(*(torch.from_numpy(np.concatenate(column)) for column in zip(*link_groups, strict=True)))
    costs = FlowCosts(xi2=0.2, entry=10) if use_paper_costs else FlowCosts()
    weight = 1 if use_paper_costs else 1 / FPS
    return weight * (costs.xi2 - torch.from_numpy(np.concatenate(scores))).clamp(min=costs.xi1), links, 2 * costs.entry


def measure_flow(detection_count: int, paper: bool, or_tools: bool = False) -> tuple[Cost, float]:
    """Return the time and memory of solving a graph of 1,000 frames, and its optimum."""
    with without_kernels() if or_tools else nullcontext():
        solve_min_cost_flow(*make_crowd_graph(MAX_OR_TOOLS_DETECTIONS + 100, 100, False))  # Loads the solver.
        graph = make_crowd_graph(detection_count, 1000, paper)
        start = time.process_time()
        flow = solve_min_cost_flow(*graph)
    return Cost(time.process_time() - start, get_peak_megabytes()), flow.path_cost + float(graph[0][flow.chosen].sum())
