"""Import an events file that no database accounts for, with its state and totals. 0.3.0 wrote such files."""

import csv
import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from sqlite3 import Connection
from typing import Any, NamedTuple

import numpy as np

from adaptdet_runtime.counting.events import Event
from adaptdet_runtime.counting.shapes import Line, Zone
from adaptdet_runtime.storage.cameras import ensure_camera
from adaptdet_runtime.storage.database import write_value
from adaptdet_runtime.storage.event_log import append_events, read_last_event_id
from adaptdet_runtime.storage.hours import HOUR_SECONDS, ensure_hour, read_hours
from adaptdet_runtime.storage.intervals import ASSUMED, IMPORTED, add_interval, read_intervals
from adaptdet_runtime.storage.totals import UNKNOWN_TRACK, refresh_totals

COUNT_COLUMNS = ("in", "out", "enter", "leave")  # The columns of an hour in the state file, before the summed dwell
SOURCES_KEY = "imported_sources"
HEAD_BYTES = 200
_MALFORMED = (ValueError, KeyError, TypeError, AttributeError)

TotalsKey = tuple[str, str, str]  # The hour's label, the camera and the shape


class Takeover(NamedTuple):
    """The result of `import_events`."""

    count_total: int
    published_id: int  # The latest imported event that the broker had


class _Position(NamedTuple):
    time: float
    frame: int
    step: float  # The shortest frame interval seen so far
    start_time: float  # Of the contiguous span that ends here


def get_state_path(events_path: Path) -> Path:
    """Return the file in which 0.3.0 kept its totals."""
    return events_path.with_name(f".{events_path.name}.state")


def is_current_totals_file(path: Path) -> bool:
    """Return whether the file has columns that 0.3.0 did not write."""
    return path.exists() and b"observed_seconds" in _read_head(path)


def compute_source_id(camera_name: str, origin: str, shapes: Sequence[Line | Zone], anchor: str) -> str:
    """Return the `source` field of events. It equals that of 0.3.0, whose default anchor was "feet"."""
    return hash_source(camera_name, origin, [(shape.name, shape.points.tolist()) for shape in shapes], anchor)


def hash_source(camera_name: str, origin: str, shapes: Sequence[Sequence[Any]], anchor: str) -> str:
    """Like `compute_source_id`, for `shapes` as pairs of a name and a list of points."""
    key = (camera_name, origin, list(map(tuple, shapes)), anchor.replace("auto", "feet"))
    return hashlib.sha256(repr(key).encode(errors="replace")).hexdigest()[:12]


def import_events(connection: Connection, events_path: Path, totals_path: Path | None) -> Takeover:
    """Import the events, and the totals of events that were rotated away. No file is changed."""
    state = _read_state(events_path)
    importer = _Importer(connection)
    if totals_path and is_current_totals_file(totals_path):
        state["hours"] = {}  # A database, now lost, has written these totals since.
    carried_totals = state["hours"] or _read_totals_file(totals_path)
    published_id = read_last_event_id(connection)
    for offset, event in _iterate_events(events_path):
        with suppress(*_MALFORMED):
            if event["event"] == "recount" and carried_totals:
                importer.discard_counts(event["camera"], event["name"])
            importer.add_event(event, is_in_totals=not state["hours"] or offset <= state["size"])
        if offset <= state["published"] and event["event"] != "heartbeat":
            published_id = read_last_event_id(connection)
    importer.store_intervals()
    for key, totals in carried_totals.items():
        with suppress(*_MALFORMED):
            importer.add_remainder(key, np.array(totals, float), state["last_time"].get(key[1]))
    for camera, track in state["last_track"].items():
        importer.reserve_track(camera, track)
    write_value(connection, SOURCES_KEY, state["last_frame"] | importer.last_frames)
    hours = read_hours(connection, -math.inf, math.inf)
    for shape_id in importer.shape_ids.values():
        refresh_totals(connection, shape_id, hours)
    return Takeover(importer.count_total, published_id)


class _Importer:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._positions: dict[tuple[str, str], _Position] = {}  # By camera and source
        self._file_totals: dict[TotalsKey, np.ndarray] = defaultdict(lambda: np.zeros(5))
        self._hour_labels: set[str] = set()
        self.shape_ids: dict[tuple[str, str], int] = {}
        self.last_frames: dict[str, int] = {}
        self.count_total = 0

    def add_event(self, event: Event, is_in_totals: bool) -> None:
        clock = event["time"]
        time = datetime.fromisoformat(clock).timestamp() if clock else float(event["seconds"])
        label = f"{clock[:13]}:00{clock[-6:]}" if clock else f"hour {int(time // HOUR_SECONDS)}"
        self._store_hour(label)
        if event["event"] != "heartbeat":
            append_events(self._connection, [event])
        if event["event"] in ("heartbeat", "view", "cross", "enter", "leave"):  # Others have no frame of their own.
            self._extend_interval(event, time)
        kind = event.get("retracts") or event.get("direction", event["event"])
        if kind not in COUNT_COLUMNS:
            return
        column = COUNT_COLUMNS.index(kind)
        shape_id = self._store_shape(event["camera"], event["name"], column)
        totals = self._file_totals[label, event["camera"], event["name"]] if is_in_totals else np.zeros(5)
        if event["event"] == "retract":
            self._connection.execute(
                "DELETE FROM counts WHERE id = (SELECT id FROM counts WHERE shape_id = ? AND sign = ? "
                "AND time BETWEEN ? - 2 AND ? + 2)",
                (shape_id, (-1) ** column, time, time),
            )
            totals[column] -= 1
            return
        # The id is negated, so that no recount takes it for that of a stored trajectory.
        self._store_counts(shape_id, column, time, -event["track"], event.get("dwell", 0.0))
        self.reserve_track(event["camera"], event["track"])
        totals[[column, 4]] += (1, event.get("dwell", 0.0))

    def discard_counts(self, camera: str, name: str) -> None:
        """Forget a shape's counts so far. A recount has replaced them, and only the totals file has its result."""
        query = "DELETE FROM counts WHERE shape_id = ?"
        self.count_total -= self._connection.execute(query, (self.shape_ids.get((camera, name)),)).rowcount
        for key, totals in self._file_totals.items():
            if key[1:] == (camera, name):
                totals.fill(0)

    def add_remainder(self, key: TotalsKey, totals: np.ndarray, last_time: str | None) -> None:
        """Store the part of an hour's totals for which the file has no events."""
        label, camera, name = key
        *counts, dwell_seconds = (totals - self._file_totals[key]).clip(0).tolist()
        if not any(counts):
            return
        start = self._store_hour(label)
        for column, count in enumerate(counts):
            if count:
                dwell = dwell_seconds / count if COUNT_COLUMNS[column] == "leave" else 0.0
                shape_id = self._store_shape(camera, name, column)
                self._store_counts(shape_id, column, start, UNKNOWN_TRACK, dwell, round(count))
        camera_id = ensure_camera(self._connection, camera)
        ends = [
            start + HOUR_SECONDS,
            *(span[0] for span in read_intervals(self._connection, camera_id, start, math.inf)),
        ]
        if last_time and (last_timestamp := datetime.fromisoformat(last_time).timestamp()) >= start:
            ends.append(last_timestamp + 0.1)
        if min(ends) > start:
            add_interval(self._connection, camera_id, (start, min(ends)), ASSUMED)

    def reserve_track(self, camera: str, track: int) -> None:
        query = "UPDATE cameras SET next_track = ?1 + 1 WHERE name = ?2 AND next_track <= ?1"
        self._connection.execute(query, (track, camera))

    def store_intervals(self) -> None:
        for (camera, _), position in self._positions.items():
            self._store_interval(camera, position)

    def _extend_interval(self, event: Event, time: float) -> None:
        key = (event["camera"], event["source"])
        frame = int(event["frame"])
        self.last_frames[event["source"]] = frame
        previous = self._positions.get(key)
        position = _Position(time, frame, previous.step if previous else math.inf, time)
        if previous and time <= previous.time and previous.start_time <= time:
            return  # An event of the same frame, or one that was reported late
        if previous and frame > previous.frame and time > previous.time:
            step = min(previous.step, (time - previous.time) / (frame - previous.frame))
            position = position._replace(step=step)
            if time - previous.time <= 2 * step * (frame - previous.frame) + 2:
                position = position._replace(start_time=previous.start_time)
        if previous and position.start_time != previous.start_time:
            self._store_interval(event["camera"], previous)
        self._positions[key] = position

    def _store_interval(self, camera: str, position: _Position) -> None:
        if position.time > position.start_time:
            span = (position.start_time, position.time + position.step)
            add_interval(self._connection, ensure_camera(self._connection, camera), span, IMPORTED)

    def _store_hour(self, label: str) -> float:
        """Store the hour in the time zone of its label, and return its start time."""
        start = None if label.startswith("hour ") else datetime.fromisoformat(label)
        start_time = start.timestamp() if start else int(label.removeprefix("hour ")) * HOUR_SECONDS
        if label not in self._hour_labels:
            ensure_hour(self._connection, start_time, start.tzinfo if start else None)
            self._hour_labels.add(label)
        return start_time

    def _store_shape(self, camera: str, name: str, column: int) -> int:
        if (camera, name) not in self.shape_ids:
            key = (ensure_camera(self._connection, camera), name)
            self._connection.execute(
                "INSERT INTO shapes (camera_id, name, kind, is_imported) VALUES (?, ?, ?, 1) "
                "ON CONFLICT (camera_id, name) DO UPDATE SET is_imported = 1",
                (*key, "line" if column < 2 else "zone"),
            )
            query = "SELECT id FROM shapes WHERE camera_id = ? AND name = ?"
            self.shape_ids[camera, name] = self._connection.execute(query, key).fetchone()[0]
        return self.shape_ids[camera, name]

    def _store_counts(self, shape_id: int, column: int, time: float, track: int, dwell: float, count: int = 1) -> None:
        row = (shape_id, time, (-1) ** column, track, dwell)
        self._connection.executemany("INSERT INTO counts VALUES (NULL, ?, ?, ?, ?, ?)", [row] * count)
        self.count_total += count


def _iterate_events(path: Path) -> Iterator[tuple[int, Event]]:
    """Yield the offset after each line that holds an event, and the event."""
    offset = 0
    with path.open("rb") as file:
        for line in file:
            offset += len(line)
            try:
                event = json.loads(line.rpartition(b"\0")[2])
            except ValueError:
                continue
            if isinstance(event, dict) and "event" in event:
                yield offset, event


def _read_head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(HEAD_BYTES)


def _read_state(events_path: Path) -> dict[str, Any]:
    """Return the state file's fields, with `size` and `published` as offsets in the present events file."""
    with suppress(FileNotFoundError, *_MALFORMED):
        state = json.loads(get_state_path(events_path).read_bytes())
        is_same_file = _read_head(events_path).decode("latin-1").startswith(state["head"])
        offsets = {key: state[key] if is_same_file else 0 for key in ("size", "published")}
        hours = {tuple(key.split("\n")): totals for key, totals in state["totals"]["hours"].items()}
        return (
            {key: state["totals"][key] for key in ("last_frame", "last_track", "last_time")}
            | offsets
            | {"hours": hours}
        )
    return {"size": 0, "published": math.inf, "hours": {}, "last_frame": {}, "last_track": {}, "last_time": {}}


def _read_totals_file(path: Path | None) -> dict[TotalsKey, list[float]]:
    """Return the rows of a totals file as the state file has them. It has no exits, so they equal the entries."""
    totals = {}
    if path and path.exists():
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            for row in csv.DictReader(file):
                with suppress(*_MALFORMED):
                    camera, name = (row[column].removeprefix("'") for column in ("camera", "name"))
                    exit_count = max(int(row["entered"]), 1) if row["mean_dwell_seconds"] else 0
                    counts = [int(row[column]) for column in ("in", "out", "entered")]
                    totals[row["hour"], camera, name] = [
                        *counts,
                        exit_count,
                        exit_count * float(row["mean_dwell_seconds"] or 0),
                    ]
    return totals
