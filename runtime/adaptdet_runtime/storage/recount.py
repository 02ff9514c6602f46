"""Count new and edited shapes over the stored trajectories."""

import json
import math
import threading
from collections.abc import Iterator, Sequence
from sqlite3 import Connection

import numpy as np

from adaptdet_runtime.counting.events import count_trajectories
from adaptdet_runtime.counting.shapes import Line, Zone
from adaptdet_runtime.storage.cameras import StoredCamera, StoredShape, read_camera, require_camera
from adaptdet_runtime.storage.checkpoints import read_open_checkpoints
from adaptdet_runtime.storage.database import Database
from adaptdet_runtime.storage.hours import read_hours
from adaptdet_runtime.storage.intervals import is_retracked
from adaptdet_runtime.storage.totals import refresh_totals
from adaptdet_runtime.storage.trajectories import read_tracks

# The work of one transaction, for which the cameras' commits wait
TRACK_BATCH_SIZE = 2000
HOUR_BATCH_SIZE = 48


def recount_shapes(database: Database, camera_name: str, stop: threading.Event) -> list[StoredShape]:
    """Replace the counts and totals of the camera's shapes that are marked for a recount.

    Imported counts stay, since they have no trajectory. A recount that `stop`, a kill or another edit interrupts stays
    marked, and starts over with the next call.

    Returns:
        The shapes that were counted over at least one stored track.
    """
    with database.read() as connection:
        camera = read_camera(connection, camera_name)
        shapes = [shape for shape in camera.shapes if shape.recount_before is not None] if camera else []
    if not (camera and shapes):
        return []
    has_history = False
    for tracks in _iterate_track_batches(database, camera, max(shape.recount_before or 0 for shape in shapes)):
        has_history = True
        with database.write() as connection:
            if stop.is_set() or not _is_current(connection, camera, shapes):
                return []
            _replace_counts(connection, camera, shapes, tracks)
    with database.read() as connection:
        hours = read_hours(connection, -math.inf, math.inf) if _has_intervals(connection, camera) else []
    for start in range(0, len(hours), HOUR_BATCH_SIZE):
        if stop.is_set():
            return []
        with database.write() as connection:
            for shape in shapes:
                refresh_totals(connection, shape.id, hours[start : start + HOUR_BATCH_SIZE])
    with database.write() as connection:
        keys = [(shape.id, shape.revision) for shape in shapes]
        connection.executemany("UPDATE shapes SET recount_before = NULL WHERE id = ? AND revision = ?", keys)
    return shapes if has_history else []


def count_stored_tracks(
    database: Database, camera: StoredCamera, shapes: Sequence[Line | Zone]
) -> dict[str, np.ndarray]:
    """Return each shape's events over all of the camera's tracks, as `count_trajectories` does, and store nothing."""
    batches = []
    for tracks in [[], *_iterate_track_batches(database, camera, camera.next_track)]:
        with database.read() as connection:
            batches.append(_count_tracks(connection, camera, shapes, tracks))
    events = {shape.name: np.concatenate([batch[shape.name] for batch in batches]) for shape in shapes}
    return {name: rows[np.argsort(rows["seconds"], kind="stable")] for name, rows in events.items()}


def _iterate_track_batches(database: Database, camera: StoredCamera, stop_track: int) -> Iterator[list[int]]:
    tracks = [0]
    while True:
        with database.read() as connection:
            rows = connection.execute(
                "SELECT DISTINCT track FROM trajectories WHERE camera_id = ? AND track > ? AND track < ? "
                "ORDER BY track LIMIT ?",
                (camera.id, tracks[-1], stop_track, TRACK_BATCH_SIZE),
            )
            tracks = [track for (track,) in rows]
        if not tracks:
            return
        yield tracks


def _count_tracks(
    connection: Connection, camera: StoredCamera, shapes: Sequence[Line | Zone], tracks: Sequence[int]
) -> dict[str, np.ndarray]:
    lines = [shape for shape in shapes if isinstance(shape, Line)]
    zones = [shape for shape in shapes if isinstance(shape, Zone)]
    return count_trajectories(read_tracks(connection, camera.id, tracks), lines, zones, camera.frame_size)


def _replace_counts(
    connection: Connection, camera: StoredCamera, shapes: Sequence[StoredShape], tracks: list[int]
) -> None:
    # A session reconciles the tracks that are in progress itself.
    open_tracks = {track for checkpoint in read_open_checkpoints(connection, camera.id) for track in checkpoint.tracks}
    tracks = [track for track in tracks if track not in open_tracks]
    events = _count_tracks(connection, camera, [shape.geometry for shape in shapes], tracks)
    for shape in shapes:
        connection.execute(
            "DELETE FROM counts INDEXED BY counts_by_track WHERE shape_id = ? "
            "AND track IN (SELECT value FROM json_each(?))",
            (shape.id, json.dumps(tracks)),
        )
        times, signs, event_tracks, dwells = (
            events[shape.name][field].tolist() for field in ("seconds", "sign", "track", "dwell")
        )
        rows = [
            (shape.id, time, sign, track, round(dwell, 2))
            for time, sign, track, dwell in zip(times, signs, event_tracks, dwells, strict=True)
            if not (shape.is_imported and is_retracked(connection, camera.id, time, dwell))
        ]
        connection.executemany("INSERT INTO counts VALUES (NULL, ?, ?, ?, ?, ?)", rows)


def _is_current(connection: Connection, camera: StoredCamera, shapes: Sequence[StoredShape]) -> bool:
    revisions = require_camera(connection, camera.name).shape_revisions
    return all(revisions.get(shape.id) == shape.revision for shape in shapes)


def _has_intervals(connection: Connection, camera: StoredCamera) -> bool:
    return bool(connection.execute("SELECT 1 FROM intervals WHERE camera_id = ?", (camera.id,)).fetchone())
