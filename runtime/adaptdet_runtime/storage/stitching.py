"""Join the tracks that end with one segment to those that start with the next, when the next was counted first."""

import math
from collections.abc import Collection
from sqlite3 import Connection
from typing import NamedTuple

import numpy as np

from adaptdet_runtime.counting.trajectories import Trajectories
from adaptdet_runtime.geometry import match_optimal
from adaptdet_runtime.storage.trajectories import list_tracks, prepend_track, read_tracks

MAX_HIDDEN_SECONDS = 3.0  # Between the boundary and a track's end or start
VELOCITY_SECONDS = 1.0
MIN_VELOCITY_SECONDS = 0.25
MAX_CLOCK_ERROR = 1.0  # Seconds. The times in file names are rounded to one.
CLOCK_ERRORS = np.linspace(-MAX_CLOCK_ERROR, MAX_CLOCK_ERROR, 9)
MAX_COST = 1.0  # In the person's sizes
CLOCK_ERROR_COST = 0.3  # Per second
VELOCITY_COST = 0.4  # Per size a second
HIDDEN_COST = 0.05  # Per second


class _Endpoint(NamedTuple):
    track: int
    time: float
    position: np.ndarray
    size: float
    velocity: np.ndarray | None  # None for a track that is too short to measure it


def stitch_tracks(
    connection: Connection, camera_id: int, earlier_tracks: Collection[int], boundary: float
) -> dict[int, int]:
    """Prepend each of `earlier_tracks`, with its counts, to the track that continues it after the time `boundary`.

    Returns:
        For each joined earlier track, the later track. That keeps its id, to which a checkpoint may refer.
    """
    later_tracks = set(list_tracks(connection, camera_id, boundary - MAX_CLOCK_ERROR, boundary + MAX_HIDDEN_SECONDS))
    ends = _measure_endpoints(read_tracks(connection, camera_id, earlier_tracks), -1)
    starts = _measure_endpoints(read_tracks(connection, camera_id, later_tracks - set(earlier_tracks)), 0)
    ends = [end for end in ends if end.time >= boundary - MAX_HIDDEN_SECONDS - MAX_CLOCK_ERROR]
    starts = [start for start in starts if start.time >= boundary - MAX_CLOCK_ERROR]
    costs = np.array([[_compute_cost(end, start) for start in starts] for end in ends]).reshape(len(ends), len(starts))
    joins = {}
    for row, column in zip(*match_optimal(MAX_COST - costs), strict=True):
        prepend_track(connection, camera_id, ends[row].track, starts[column].track)
        connection.execute(
            "UPDATE counts SET track = ? WHERE track = ? AND shape_id IN (SELECT id FROM shapes WHERE camera_id = ?)",
            (starts[column].track, ends[row].track, camera_id),
        )
        joins[ends[row].track] = starts[column].track
    return joins


def _measure_endpoints(points: Trajectories, index: int) -> list[_Endpoint]:
    """Return each track's first (`index` 0) or last (`index` -1) point."""
    endpoints = []
    for track in np.unique(points.track).tolist():
        trajectory = points[points.track == track]
        time = float(trajectory.seconds[index])
        times = np.clip([time - VELOCITY_SECONDS, time + VELOCITY_SECONDS], *trajectory.seconds[[0, -1]])
        positions = np.column_stack(
            [np.interp(times, trajectory.seconds, axis) for axis in (trajectory.x, trajectory.y)]
        )
        duration = times[1] - times[0]
        velocity = (positions[1] - positions[0]) / duration if duration >= MIN_VELOCITY_SECONDS else None
        endpoints.append(_Endpoint(track, time, positions[index], float(trajectory.size[index]), velocity))
    return endpoints


def _compute_cost(end: _Endpoint, start: _Endpoint) -> float:
    size = math.sqrt(end.size * start.size)
    velocities = np.array([point.velocity for point in (end, start) if point.velocity is not None] or [np.zeros(2)])
    gap = start.time - end.time
    predictions = end.position + velocities.mean(0) * (gap + CLOCK_ERRORS[:, None])
    distances = np.hypot(*(predictions - start.position).T) / size + CLOCK_ERROR_COST * np.abs(CLOCK_ERRORS)
    return float(
        distances.min()
        + VELOCITY_COST * math.dist(velocities[0], velocities[-1]) / size
        + HIDDEN_COST * abs(gap)
        + abs(math.log(end.size / start.size))
    )
