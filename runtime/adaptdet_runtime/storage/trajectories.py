"""Stored trajectories, in pieces of one track each, and the daily heat maps that are accumulated from them."""

import json
from collections.abc import Collection, Iterable
from itertools import pairwise
from sqlite3 import Connection

import numpy as np

from adaptdet_runtime.counting.trajectories import Trajectories
from adaptdet_runtime.storage.cameras import StoredCamera
from adaptdet_runtime.storage.hours import ensure_hour

STORED_POINT_DTYPE = np.dtype([("seconds", "<f8"), ("x", "<f4"), ("y", "<f4"), ("size", "<f4"), ("is_last", "?")])
MAX_PIECE_BYTES = 64 * STORED_POINT_DTYPE.itemsize  # A larger piece is not extended, which bounds the cost of a commit.
HEAT_MAP_SHAPE = (36, 64)
MAX_HEAT_STEP_SECONDS = 60.0
TRACK_FILTER = "camera_id = ? AND track IN (SELECT value FROM json_each(?))"


def to_frame_index(seconds: float | np.ndarray) -> np.ndarray:
    """Return the milliseconds that the counter is given as frame indices, which thus increase across restarts."""
    return np.rint(np.multiply(seconds, 1000)).astype(np.int64)


def append_points(
    connection: Connection, camera: StoredCamera, points: Trajectories, is_provisional: bool = False
) -> None:
    """Append points to their tracks.

    Args:
        is_provisional: whether the points only end the tracks of a counter that may still be resumed.
    """
    points = points.sort_by_track()
    records = _to_stored_points(points)
    durations = np.diff(points.seconds, prepend=0)
    for start, stop in pairwise([*np.unique(points.track, return_index=True)[1], len(points)]):
        key = (camera.id, int(points.track[start]))
        data = records[start:stop].tobytes()
        piece_id, piece = connection.execute(
            "SELECT id, points FROM trajectories WHERE camera_id = ? AND track = ? ORDER BY start_time DESC, id DESC",
            key,
        ).fetchone() or (None, b"")
        previous_time = np.frombuffer(piece or data, STORED_POINT_DTYPE)["seconds"][-1 if piece else 0]
        durations[start] = points.seconds[start] - previous_time
        if piece and len(piece) < MAX_PIECE_BYTES and not is_provisional:
            connection.execute("UPDATE trajectories SET points = ? WHERE id = ?", (piece + data, piece_id))
        else:
            row = (*key, float(points.seconds[start]), is_provisional, data)
            connection.execute("INSERT INTO trajectories VALUES (NULL, ?, ?, ?, ?, ?)", row)
    if len(points) and not is_provisional:
        _add_to_heat_map(connection, camera, points, durations.clip(0, MAX_HEAT_STEP_SECONDS))


def read_tracks(
    connection: Connection, camera_id: int, tracks: Iterable[int], with_provisional: bool = True
) -> Trajectories:
    """Return the whole trajectories of these tracks, sorted by track."""
    rows = connection.execute(
        f"SELECT track, points FROM trajectories WHERE {TRACK_FILTER} AND is_provisional <= ? "
        "ORDER BY track, start_time, id",
        (camera_id, json.dumps(list(tracks)), with_provisional),
    ).fetchall()
    records = np.frombuffer(b"".join(piece for _, piece in rows), STORED_POINT_DTYPE)
    point_counts = np.array([len(piece) for _, piece in rows], np.int64) // STORED_POINT_DTYPE.itemsize
    point_tracks = np.array([track for track, _ in rows], np.int64).repeat(point_counts)
    seconds, x, y, size, is_last = (records[name].copy() for name in STORED_POINT_DTYPE.names or ())
    return Trajectories(point_tracks, seconds, to_frame_index(seconds), x, y, size, is_last)


def list_tracks(
    connection: Connection, camera_id: int, start: float, end: float, limit: int | None = None
) -> list[int]:
    """Return the tracks with a piece that starts from `start` up to `end`: the latest `limit`, latest first."""
    rows = connection.execute(
        "SELECT DISTINCT track FROM trajectories INDEXED BY trajectories_by_time "
        "WHERE camera_id = ? AND start_time >= ? AND start_time < ? ORDER BY start_time DESC LIMIT ?",
        (camera_id, start, end, -1 if limit is None else limit),
    )
    return [track for (track,) in rows]


def delete_provisional_points(connection: Connection, camera_id: int, tracks: Collection[int]) -> None:
    """Reopen tracks that were ended provisionally."""
    parameters = (camera_id, json.dumps(list(tracks)))
    connection.execute(f"DELETE FROM trajectories WHERE is_provisional AND {TRACK_FILTER}", parameters)


def prepend_track(connection: Connection, camera_id: int, earlier_track: int, later_track: int) -> None:
    """Make `earlier_track` the first part of `later_track`."""
    points = read_tracks(connection, camera_id, [earlier_track])
    records = _to_stored_points(points[points.seconds < read_tracks(connection, camera_id, [later_track]).seconds[0]])
    records["is_last"] = False
    connection.execute("DELETE FROM trajectories WHERE camera_id = ? AND track = ?", (camera_id, earlier_track))
    if len(records):
        row = (camera_id, later_track, float(records["seconds"][0]), records.tobytes())
        connection.execute("INSERT INTO trajectories VALUES (NULL, ?, ?, ?, 0, ?)", row)


def read_heat_map(connection: Connection, camera_id: int, start: float, end: float) -> np.ndarray:
    """Return the `HEAT_MAP_SHAPE` person-seconds of the days that start from `start` up to `end`."""
    rows = connection.execute(
        "SELECT seconds FROM heat_maps WHERE camera_id = ? AND day_start_time >= ? AND day_start_time < ?",
        (camera_id, start, end),
    )
    return sum((np.frombuffer(blob, "<f4").reshape(HEAT_MAP_SHAPE) for (blob,) in rows), np.zeros(HEAT_MAP_SHAPE))


def _to_stored_points(points: Trajectories) -> np.ndarray:
    records = np.empty(len(points), STORED_POINT_DTYPE)
    for name in STORED_POINT_DTYPE.names or ():
        records[name] = getattr(points, name)
    return records


def _add_to_heat_map(connection: Connection, camera: StoredCamera, points: Trajectories, durations: np.ndarray) -> None:
    day_start_time = ensure_hour(connection, float(points.seconds.max())).day_start_time
    heat_map = read_heat_map(connection, camera.id, day_start_time, day_start_time + 1)
    rows, columns = (
        (coordinates * (cell_count / side)).clip(0, cell_count - 1).astype(int)
        for coordinates, cell_count, side in zip(
            (points.y, points.x), HEAT_MAP_SHAPE, camera.frame_size[::-1], strict=True
        )
    )
    np.add.at(heat_map, (rows, columns), durations)
    blob = heat_map.astype("<f4").tobytes()
    connection.execute("REPLACE INTO heat_maps VALUES (?, ?, ?)", (camera.id, day_start_time, blob))
