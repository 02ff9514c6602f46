"""Store counts so that they always equal what the stored trajectories give.

Tracks that already have counts are replayed after a restart, an edit of a shape or a join of two segments. A replayed
event that matches a stored count is not reported again, and a stored count that nothing matches is retracted.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from sqlite3 import Connection
from typing import NamedTuple

from adaptdet_runtime.counting.events import Event, EventDetector
from adaptdet_runtime.counting.shapes import Line
from adaptdet_runtime.counting.trajectories import Trajectories
from adaptdet_runtime.storage.cameras import StoredCamera, StoredShape
from adaptdet_runtime.storage.groups import LineGroup, read_inside
from adaptdet_runtime.storage.intervals import Span, is_retracked
from adaptdet_runtime.storage.trajectories import read_tracks

MATCH_SECONDS = 2.0
MATCH_DWELL_SECONDS = 0.5


class StoredCount(NamedTuple):
    """A row of the table `counts`."""

    id: int
    shape_id: int
    time: float
    sign: int
    track: int
    dwell: float


class Reconciler:
    """Derives events from points, and stores those that are not stored yet. Discard it after a rollback.

    Args:
        tracks: the stored tracks to replay. Later points may continue them.
    """

    def __init__(self, connection: Connection, camera: StoredCamera, tracks: Collection[int]) -> None:
        self.camera = camera
        self._shapes = {shape.name: shape for shape in camera.shapes}
        self._detector = EventDetector(camera.lines, camera.zones, camera.frame_size)
        self.pending_events = self._detector.update(read_tracks(connection, camera.id, tracks))
        self.changed_spans: list[Span] = []  # The times whose totals `write` has invalidated
        self._unmatched_counts = self._read_counts(connection, tracks)

    def update(self, points: Trajectories) -> None:
        """Add the events that the next points decide to `pending_events`."""
        self.pending_events += self._detector.update(points)

    def finish(self, points: Trajectories, are_exits_reported: bool) -> None:
        """Like `update`, for the points that end all tracks. The exits that only this ending causes are optional."""
        end_times = dict(zip(points.track.tolist(), points.seconds.tolist(), strict=True))
        self.pending_events += [
            event
            for event in self._detector.update(points)
            if are_exits_reported or event["event"] != "leave" or event["seconds"] < end_times[event["track"]]
        ]

    def replay_joined_tracks(self, connection: Connection, joins: Mapping[int, int]) -> None:
        """Replace the pending events of the keys of `joins` with those of the tracks that they are now part of."""
        tracks = list(joins.values())
        self.pending_events = [event for event in self.pending_events if event["track"] not in joins]
        self.pending_events += self._detector.update(read_tracks(connection, self.camera.id, tracks))
        self._unmatched_counts = [count for count in self._unmatched_counts if count.track not in joins]
        self._unmatched_counts += self._read_counts(connection, tracks)

    def write(self, connection: Connection, groups: Sequence[LineGroup]) -> list[Event]:
        """Store the counts of `pending_events`, and return the events that are new."""
        new_events = []
        for event in self.pending_events:
            shape = self._shapes[event["name"]]
            sign = -1 if event["event"] == "leave" or event.get("direction") == "out" else 1
            count = StoredCount(0, shape.id, event["seconds"], sign, event["track"], event.get("dwell", 0.0))
            if shape.is_imported and is_retracked(connection, self.camera.id, count.time, count.dwell):
                continue
            match = self._find_match(count)
            if match:
                self._delete(connection, match)
            connection.execute("INSERT INTO counts VALUES (NULL, ?, ?, ?, ?, ?)", count[1:])
            self.changed_spans.append((count.time - count.dwell, count.time))
            if not match:
                new_events.append(event | self._describe_groups(connection, groups, shape, count.time))
        self.pending_events = []
        return new_events

    def retract(self, connection: Connection, tracks: Collection[int] | None = None) -> list[Event]:
        """Delete the unmatched counts of `tracks`, or of all tracks, and return a `retract` event for each."""
        shapes = {shape.id: shape for shape in self.camera.shapes}
        events = []
        for count in [count for count in self._unmatched_counts if tracks is None or count.track in tracks]:
            self._delete(connection, count)
            shape = shapes[count.shape_id]
            kinds = ("in", "out") if isinstance(shape.geometry, Line) else ("enter", "leave")
            event = {"event": "retract", "seconds": count.time, "name": shape.name, "track": count.track}
            events.append(event | {"retracts": kinds[count.sign < 0]})
        return events

    def _read_counts(self, connection: Connection, tracks: Collection[int]) -> list[StoredCount]:
        rows = connection.execute(
            "SELECT * FROM counts INDEXED BY counts_by_track WHERE shape_id IN (SELECT value FROM json_each(?)) "
            "AND track IN (SELECT value FROM json_each(?))",
            (json.dumps([shape.id for shape in self.camera.shapes]), json.dumps(list(tracks))),
        )
        return list(map(StoredCount._make, rows))

    def _find_match(self, count: StoredCount) -> StoredCount | None:
        candidates = [
            stored
            for stored in self._unmatched_counts
            if (stored.shape_id, stored.track, stored.sign) == (count.shape_id, count.track, count.sign)
            and abs(stored.time - count.time) <= MATCH_SECONDS
            and abs(stored.dwell - count.dwell) <= MATCH_DWELL_SECONDS
        ]
        return min(candidates, key=lambda stored: abs(stored.time - count.time), default=None)

    def _delete(self, connection: Connection, count: StoredCount) -> None:
        connection.execute("DELETE FROM counts WHERE id = ?", (count.id,))
        self._unmatched_counts.remove(count)
        self.changed_spans.append((count.time - count.dwell, count.time))

    def _describe_groups(
        self, connection: Connection, groups: Sequence[LineGroup], shape: StoredShape, time: float
    ) -> Event:
        key = (self.camera.name, shape.name)
        inside = {group.name: read_inside(connection, group, time) for group in groups if key in group.lines}
        return {"inside": inside} if inside else {}
