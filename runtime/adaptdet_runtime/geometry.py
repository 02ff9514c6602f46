"""The geometry of boxes, given as x1, y1, x2, y2 along the last axis. Arrays and torch tensors both work."""

import heapq
from collections import defaultdict
from typing import Any, TypeVar

import numpy as np

Array = TypeVar("Array", bound=Any)


def compute_heights(boxes: Array) -> Array:
    """Return the (...,) heights of (..., 4) boxes."""
    return boxes[..., 3] - boxes[..., 1]


def compute_side_lengths(boxes: Array) -> Array:
    """Return the (..., 2) widths and heights."""
    return boxes[..., 2:] - boxes[..., :2]


def compute_sizes(boxes: Array) -> Array:
    """Return the (...,) longer sides, which measure a person in any pose."""
    return compute_heights(boxes).clip(min=boxes[..., 2] - boxes[..., 0])


def compute_centres(boxes: Array) -> Array:
    """Return the (..., 2) centres of (..., 4) boxes."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def compute_areas(boxes: Array) -> Array:
    """Return the (...,) areas of (..., 4) boxes."""
    return (boxes[..., 2] - boxes[..., 0]) * compute_heights(boxes)


def compute_intersections(first: Array, second: Array) -> Array:
    """Return the areas of intersection, with broadcasting: pass `first[:, None]` for every pair."""
    widths = first[..., 2].clip(max=second[..., 2]) - first[..., 0].clip(min=second[..., 0])
    heights = first[..., 3].clip(max=second[..., 3]) - first[..., 1].clip(min=second[..., 1])
    return widths.clip(min=0) * heights.clip(min=0)


def compute_iou(first: Array, second: Array) -> Array:
    """Return the intersection over union, with broadcasting; 0 for empty boxes.

    Example:
        >>> float(compute_iou(np.array([0.0, 0, 2, 2]), np.array([0.0, 0, 2, 4])))
        0.5
    """
    intersections = compute_intersections(first, second)
    return intersections / (compute_areas(first) + compute_areas(second) - intersections).clip(min=1e-9)


def compute_ioa(first: Array, second: Array) -> Array:
    """Return the fraction of `first` that lies inside `second`, with broadcasting; 0 for empty boxes."""
    return compute_intersections(first, second) / compute_areas(first).clip(min=1e-9)


def apply_nms(boxes: np.ndarray, scores: np.ndarray, max_iou: float) -> np.ndarray:
    """Return the rows of (N, 4) boxes that survive greedy non-maximum suppression, best first."""
    import cv2

    if not len(boxes):
        return np.zeros(0, np.int64)
    rectangles = np.concatenate([boxes[:, :2], compute_side_lengths(boxes)], 1, dtype=np.float64)
    positive_scores = (scores - scores.min() + 1).astype(np.float32) if scores.min() <= 0 else scores
    return np.asarray(cv2.dnn.NMSBoxes(rectangles, positive_scores, 0.0, max_iou), np.int64)  # type: ignore[arg-type]


def match_greedy(affinity: np.ndarray, min_affinity: float, by_row: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Match rows to columns one to one, and return the matched rows and their columns.

    Args:
        affinity: (N, M), such as intersections over union.
        min_affinity: the affinity below which nothing is matched.
        by_row: match the rows in order, as for detections in evaluation. Otherwise the best pairs are matched first.
    """
    rows, columns = np.nonzero(affinity >= min_affinity)
    order = np.lexsort((-affinity[rows, columns], rows * by_row))
    pairs: dict[int, int] = {}
    matched_columns = set()
    for row, column in zip(rows[order].tolist(), columns[order].tolist(), strict=True):
        if row not in pairs and column not in matched_columns:
            pairs[row] = column
            matched_columns.add(column)
    return np.array(list(pairs), np.int64), np.array(list(pairs.values()), np.int64)


def match_optimal(gains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and columns of the one-to-one matching with the greatest sum of positive (N, M) `gains`.

    It is the Hungarian method by shortest augmenting paths over the few positive entries, which avoids SciPy.
    """
    rows, columns = np.nonzero(gains > 0)
    edges: dict[int, list[tuple[int, float]]] = {}  # From a row to its columns and their costs
    for row, column, gain in zip(rows.tolist(), columns.tolist(), gains[rows, columns].tolist(), strict=True):
        # A row that is assigned its negative dummy column is unmatched.
        edges.setdefault(row, [(-1 - row, 0.0)]).append((column, -gain))
    column_rows: dict[int, int] = {}
    assignments: dict[int, tuple[int, float]] = {}  # From a row to its column and that column's cost
    potentials: defaultdict[int, float] = defaultdict(float)
    for start_row, start_edges in edges.items():
        queue = [(cost + potentials[column], column, start_row, cost) for column, cost in start_edges]
        heapq.heapify(queue)
        visited = {}
        while True:
            distance, column, row, cost = heapq.heappop(queue)
            if column in visited:
                continue
            visited[column] = distance, row, cost
            if column not in column_rows:
                break
            next_row = column_rows[column]
            offset = distance - assignments[next_row][1] - potentials[column]
            for next_column, cost in edges[next_row]:
                heapq.heappush(queue, (offset + cost + potentials[next_column], next_column, next_row, cost))
        for visited_column, (visited_distance, _, _) in visited.items():
            potentials[visited_column] += distance - visited_distance
        while True:
            _, row, cost = visited[column]
            previous_assignment = assignments.get(row)
            column_rows[column] = row
            assignments[row] = column, cost
            if previous_assignment is None:
                break
            column = previous_assignment[0]
    pairs = [(row, column) for row, (column, _) in assignments.items() if column >= 0]
    rows, columns = np.array(pairs, np.int64).reshape(-1, 2).T
    return np.ascontiguousarray(rows), np.ascontiguousarray(columns)
