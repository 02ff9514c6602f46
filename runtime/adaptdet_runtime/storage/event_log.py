"""The ordered log of events, from which the events file, MQTT and subscribers are served."""

import json
from collections.abc import Iterable
from sqlite3 import Connection
from typing import NamedTuple

from adaptdet_runtime.counting.events import Event

BATCH_SIZE = 1000


class LoggedEvent(NamedTuple):
    """An event as it is delivered."""

    id: int
    camera: str
    kind: str
    line: str  # JSON, with no line break


def append_events(connection: Connection, events: Iterable[Event]) -> None:
    """Append events, each of which has the fields `event` and `camera`."""
    rows = ((event["camera"], event["event"], json.dumps(event)) for event in events)
    connection.executemany("INSERT INTO events VALUES (NULL, ?, ?, ?)", rows)


def read_logged_events(connection: Connection, after_id: int, limit: int = BATCH_SIZE) -> list[LoggedEvent]:
    """Return the first `limit` events whose id is above `after_id`."""
    rows = connection.execute("SELECT * FROM events WHERE id > ? ORDER BY id LIMIT ?", (after_id, limit))
    return list(map(LoggedEvent._make, rows))


def read_last_event_id(connection: Connection) -> int:
    """Return the id of the latest event, or 0."""
    return connection.execute("SELECT coalesce(max(id), 0) FROM events").fetchone()[0]


def prune_heartbeats(connection: Connection, delivered_id: int) -> None:
    """Delete the heartbeats that every output has, except the latest, by which a damaged events file is restored."""
    connection.execute("DELETE FROM events WHERE kind = 'heartbeat' AND id <= ?", (delivered_id - BATCH_SIZE,))
