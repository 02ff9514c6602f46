"""The state of a camera's counter at the end of what it has counted, from which counting resumes."""

import json
from collections.abc import Sequence
from sqlite3 import Connection
from typing import Any, NamedTuple

MIN_FOLLOWING_SECONDS = 0.25  # Footage that ends sooner after a checkpoint is the checkpoint's own.


class Checkpoint(NamedTuple):
    """A row of the table `checkpoints`."""

    id: int | None  # None until it is stored
    camera_id: int
    end_time: float  # The end of the last counted frame, by the source's clock
    counter_time: float  # The time that the counter was given for that frame
    is_open: bool  # False once its tracks have been ended provisionally and their exits reported
    is_segment_end: bool  # Whether that frame was the last of a file, or the last before counted footage
    width: int
    height: int
    anchor: str
    tracks: list[int]  # Those that were in progress, or that have provisional points or counts
    state: bytes  # From `CameraCounter.save_state`


def write_checkpoint(connection: Connection, checkpoint: Checkpoint) -> Checkpoint:
    """Store or replace a checkpoint, and return it with its id."""
    row = (*checkpoint[:-2], json.dumps(checkpoint.tracks), checkpoint.state)
    cursor = connection.execute(f"REPLACE INTO checkpoints VALUES ({', '.join('?' * len(row))})", row)
    if not checkpoint.is_open:
        # With no track to continue, only the latest is of use: it holds what the counter has learned about the scene.
        connection.execute(
            "DELETE FROM checkpoints WHERE camera_id = ? AND id < ? AND tracks = '[]' AND is_segment_end",
            (checkpoint.camera_id, cursor.lastrowid),
        )
    return checkpoint._replace(id=cursor.lastrowid)


def read_open_checkpoints(connection: Connection, camera_id: int) -> list[Checkpoint]:
    """Return the checkpoints of the sessions that are running, or were killed or suspended."""
    return _select_checkpoints(connection, "camera_id = ? AND is_open", (camera_id,))


def read_unjoined_checkpoints(connection: Connection, camera_id: int, max_gap: float) -> list[Checkpoint]:
    """Return the closed checkpoints with tracks that counted footage follows within `max_gap` seconds."""
    condition = (
        "camera_id = ? AND NOT is_open AND tracks != '[]' AND EXISTS (SELECT 1 FROM intervals "
        "WHERE camera_id = checkpoints.camera_id AND end_time > checkpoints.end_time + ? "
        "AND start_time <= checkpoints.end_time + ?)"
    )
    return _select_checkpoints(connection, condition, (camera_id, MIN_FOLLOWING_SECONDS, max_gap))


def list_interruptions(connection: Connection, camera_id: int, start: float, end: float) -> list[float]:
    """Return the times between `start` and `end`, exclusive, at which counting has stopped within a file."""
    query = (
        "SELECT end_time FROM checkpoints WHERE camera_id = ? AND end_time > ? AND end_time < ? AND NOT is_segment_end"
    )
    return [end_time for (end_time,) in connection.execute(query, (camera_id, start, end))]


def read_checkpoints(connection: Connection, camera_id: int, start: float, end: float) -> list[Checkpoint]:
    """Return the checkpoints whose `end_time` is between `start` and `end`, latest first."""
    condition = "camera_id = ? AND end_time BETWEEN ? AND ? ORDER BY end_time DESC"
    return _select_checkpoints(connection, condition, (camera_id, start, end))


def read_latest_checkpoint(connection: Connection, camera_id: int) -> Checkpoint | None:
    """Return the camera's most recently created checkpoint."""
    condition = "id = (SELECT max(id) FROM checkpoints WHERE camera_id = ?)"
    return next(iter(_select_checkpoints(connection, condition, (camera_id,))), None)


def _select_checkpoints(connection: Connection, condition: str, parameters: Sequence[Any]) -> list[Checkpoint]:
    rows = connection.execute(f"SELECT * FROM checkpoints WHERE {condition}", parameters)
    return [Checkpoint._make((*columns, json.loads(tracks), state)) for *columns, tracks, state in rows]
