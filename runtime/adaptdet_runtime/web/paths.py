"""Analysis of stored trajectories for the Draw view: paths, suggested lines and areas where tracks break."""

import math
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np

from adaptdet_runtime.counting.events import count_trajectories
from adaptdet_runtime.counting.shapes import Line
from adaptdet_runtime.counting.trajectories import Trajectories
from adaptdet_runtime.storage.history import History

CACHED_TRACK_COUNT = 5000
CACHE_SECONDS = 3.0
MAX_PATH_POINT_COUNT = 40
MAX_SUGGESTION_COUNT = 3
MIN_SUGGESTION_TRACKS = 2
MIN_FURTHER_SUGGESTION_TRACKS = 8  # Beside another line, since tracks in progress have not reached that one yet
MIN_SUGGESTION_FRACTION = 0.12  # Of all tracks
CANDIDATE_ANGLES = np.arange(8) * np.pi / 8
CANDIDATE_QUANTILES = (0.5, 0.4, 0.6, 0.3, 0.7, 0.2, 0.8)  # Of the points along the normal. Ties go to the first.
MIN_CLEARANCE = 0.4  # Person sizes by which a track must start and end away from a suggested line
GRID_SHAPE = (9, 12)  # Rows and columns
MIN_BREAK_COUNT = 5
MIN_BREAK_FRACTION = 0.35  # Of the tracks that touch a cell
MIN_THROUGH_FRACTION = 0.25  # Below it, the cell is a doorway, where tracks rightly start and end.


class RecentPaths(NamedTuple):
    points: Trajectories  # Sorted by track, in pixels of the current frames
    weak_areas: np.ndarray  # See `find_weak_areas`.


class PathCache:
    """The latest tracks of the camera that is being drawn on, so that dragging a line reads no database."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._lock = threading.Lock()
        self._key: tuple | None = None
        self._paths: RecentPaths | None = None

    def get_paths(self, camera: str, frame_size: tuple[int, int]) -> RecentPaths:
        key = camera, frame_size, time.monotonic() // CACHE_SECONDS
        with self._lock:
            if self._paths is None or key != self._key:
                points = self._history.read_trajectories(camera, -math.inf, math.inf, CACHED_TRACK_COUNT)
                scale_x, scale_y = np.divide(frame_size, self._history.get_frame_size(camera) or frame_size).tolist()
                points = replace(points, x=points.x * scale_x, y=points.y * scale_y, size=points.size * scale_y)
                self._paths = RecentPaths(points, find_weak_areas(points, frame_size))
                self._key = key
            return self._paths


def select_latest_tracks(points: Trajectories, track_count: int) -> Trajectories:
    """The tracks with the highest ids. `points` is sorted by track here and in the functions below."""
    starts, _ = _find_track_bounds(points)
    return points[starts[-track_count] :] if len(starts) > track_count else points


def list_paths(points: Trajectories) -> list[list[list[int]]]:
    """Each track as at most `MAX_PATH_POINT_COUNT` [x, y] pixels."""
    positions = _get_positions(points).round().astype(int)
    return [
        positions[np.linspace(first, last, min(last - first + 1, MAX_PATH_POINT_COUNT)).astype(int)].tolist()
        for first, last in zip(*_find_track_bounds(points), strict=True)
        if last > first
    ]


def suggest_lines(points: Trajectories, frame_size: tuple[int, int], lines: Sequence[Line]) -> list[Line]:
    """Greedily choose lines across the main flows of the tracks that `lines` do not count yet."""
    min_track_count = max(MIN_SUGGESTION_TRACKS, MIN_SUGGESTION_FRACTION * len(_find_track_bounds(points)[0]))
    suggestions: list[Line] = []
    while len(suggestions) < MAX_SUGGESTION_COUNT:
        for events in count_trajectories(points, suggestions[-1:] or lines, [], frame_size).values():
            points = points[~np.isin(points.track, events["track"])]
            min_track_count = max(min_track_count, MIN_FURTHER_SUGGESTION_TRACKS)
        vertices = _fit_line(points, frame_size, min_track_count) if len(points) else None
        if vertices is None:
            break
        suggestions.append(Line(f"suggestion {len(suggestions) + 1}", vertices))
    return suggestions


def find_weak_areas(points: Trajectories, frame_size: tuple[int, int]) -> np.ndarray:
    """(N, 4) x1, y1, x2, y2 of the inner grid cells in which many tracks start or end while others pass through."""
    if not len(points):
        return np.zeros((0, 4), int)
    cell_size = np.array(frame_size) / GRID_SHAPE[::-1]
    columns, rows = (_get_positions(points) // cell_size).astype(int).clip(0, np.array(GRID_SHAPE[::-1]) - 1).T
    cell_count = GRID_SHAPE[0] * GRID_SHAPE[1]
    visits = points.track * cell_count + rows * GRID_SHAPE[1] + columns
    firsts, lasts = _find_track_bounds(points)
    # The start and the end of the footage cut tracks too.
    firsts = firsts[points.seconds[firsts] > points.seconds.min() + 1]
    lasts = lasts[points.is_last[lasts] & (points.seconds[lasts] < points.seconds.max() - 1)]
    track_counts, break_counts = (
        np.bincount(np.unique(selection) % cell_count, minlength=cell_count).reshape(GRID_SHAPE)
        for selection in (visits, visits[np.append(firsts, lasts)])
    )
    fractions = break_counts / np.maximum(track_counts, 1)
    is_weak = (break_counts >= MIN_BREAK_COUNT) & (fractions >= MIN_BREAK_FRACTION)
    is_weak &= fractions <= 1 - MIN_THROUGH_FRACTION
    corners = np.argwhere(is_weak[1:-1, 1:-1])[:, ::-1] + 1
    return np.hstack([corners * cell_size, (corners + 1) * cell_size]).round().astype(int)


def intersects_areas(line: Line, areas: np.ndarray) -> bool:
    """Whether any segment of the line passes through one of the (N, 4) rectangles."""
    vertices = line.points.round().astype(int).tolist()
    return any(
        cv2.clipLine((x1, y1, x2 - x1, y2 - y1), vertices[index], vertices[index + 1])[0]
        for (x1, y1, x2, y2), index in product(areas.tolist(), range(len(vertices) - 1))
    )


def _fit_line(points: Trajectories, frame_size: tuple[int, int], min_track_count: float) -> np.ndarray | None:
    """The (2, 2) ends of the candidate that most tracks cross, each weighted by how perpendicular it is."""
    positions = _get_positions(points)
    firsts, lasts = _find_track_bounds(points)
    displacements = positions[lasts] - positions[firsts]
    headings = displacements / np.linalg.norm(displacements, axis=1, keepdims=True).clip(1e-6)
    best = None
    best_score = 0.0
    for angle in CANDIDATE_ANGLES:
        normal = np.array([np.cos(angle), np.sin(angle)])
        projections = positions @ normal
        for offset in np.quantile(projections, CANDIDATE_QUANTILES):
            start, end = ((projections[rows] - offset) / points.size[rows].clip(1) for rows in (firsts, lasts))
            is_crossing = (start * end < 0) & (np.minimum(abs(start), abs(end)) > MIN_CLEARANCE)
            score = abs(headings[is_crossing] @ normal).sum()
            if is_crossing.sum() >= min_track_count and score > best_score:
                best = normal, offset, points.track[firsts[is_crossing]]
                best_score = score
    if best is None:
        return None

    normal, offset, tracks = best
    tangent = np.array([-normal[1], normal[0]])
    is_inward = positions @ normal > offset
    is_step = (is_inward[1:] != is_inward[:-1]) & (points.track[1:] == points.track[:-1])
    rows = np.flatnonzero(is_step & np.isin(points.track[1:], tracks))
    low, high = np.quantile(positions[np.append(rows, rows + 1)] @ tangent, (0.02, 0.98))
    margin = 0.75 * np.median(points.size[rows])
    start, end = (
        np.round(normal * offset + tangent * distance).astype(int) for distance in (low - margin, high + margin)
    )
    is_visible, *ends = cv2.clipLine((0, 0, *frame_size), start.tolist(), end.tolist())
    return np.array(ends, np.float32) if is_visible and ends[0] != ends[1] else None


def _find_track_bounds(points: Trajectories) -> tuple[np.ndarray, np.ndarray]:
    """The rows of each track's first and last point."""
    _, firsts, counts = np.unique(points.track, return_index=True, return_counts=True)
    return firsts, firsts + counts - 1


def _get_positions(points: Trajectories) -> np.ndarray:
    return np.stack([points.x, points.y], 1)
