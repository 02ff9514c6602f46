"""The time spans of each camera that have been counted."""

import json
import math
from bisect import bisect_right
from collections.abc import Sequence
from sqlite3 import Connection

Span = tuple[float, float]  # From a start time up to an end time

TRACKED = "tracked"  # Observed, with stored trajectories
IMPORTED = "imported"  # Observed by 0.3.0, which stored no trajectories
ASSUMED = "assumed"  # Counted by 0.3.0 at least in part. It is not counted again, and is not reported as observed.
RETRACKED = "retracked"  # Imported, and tracked again for new shapes. Imported shapes get no counts from it.
OBSERVED_ORIGINS = (TRACKED, IMPORTED)
ALL_ORIGINS = (TRACKED, IMPORTED, ASSUMED)
MERGE_TOLERANCE = 1e-3  # Seconds
DWELL_TOLERANCE = 0.01  # Seconds, to which a dwell is rounded


class CountedSpans:
    """Time spans that are not to be counted again."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self.spans = merge_spans(spans)

    def find_span(self, time: float) -> Span | None:
        """Return the span that contains `time`."""
        index = bisect_right(self.spans, (time, math.inf)) - 1
        return self.spans[index] if index >= 0 and time < self.spans[index][1] else None


def add_interval(connection: Connection, camera_id: int, span: Span, origin: str = TRACKED) -> None:
    """Store a span, merged with those of the same origin that it touches."""
    start, end = span
    condition = "camera_id = ? AND origin = ? AND end_time >= ? AND start_time <= ?"
    parameters = (camera_id, origin, start - MERGE_TOLERANCE, end + MERGE_TOLERANCE)
    touching = connection.execute(
        f"SELECT start_time, end_time FROM intervals WHERE {condition}", parameters
    ).fetchall()
    connection.execute(f"DELETE FROM intervals WHERE {condition}", parameters)
    starts, ends = zip(span, *touching, strict=True)
    connection.execute("INSERT INTO intervals VALUES (NULL, ?, ?, ?, ?)", (camera_id, origin, min(starts), max(ends)))


def read_intervals(
    connection: Connection, camera_id: int, start: float, end: float, origins: Sequence[str] = OBSERVED_ORIGINS
) -> list[Span]:
    """Return the union of the intervals of these `origins`, clipped to `start` and `end`, in time order."""
    rows = connection.execute(
        "SELECT max(start_time, :start), min(end_time, :end) FROM intervals WHERE camera_id = :camera_id "
        "AND end_time > :start AND start_time < :end AND origin IN (SELECT value FROM json_each(:origins))",
        {"camera_id": camera_id, "start": start, "end": end, "origins": json.dumps(origins)},
    )
    return merge_spans(rows.fetchall())


def read_spans(connection: Connection, camera_id: int, origins: Sequence[str]) -> CountedSpans:
    """Return all of the camera's intervals of these `origins`."""
    return CountedSpans(read_intervals(connection, camera_id, -math.inf, math.inf, origins))


def is_retracked(connection: Connection, camera_id: int, time: float, dwell: float) -> bool:
    """Return whether a count at `time`, or the stay of `dwell` seconds that it ends, began in a `RETRACKED` span."""
    query = (
        "SELECT 1 FROM intervals INDEXED BY retracked_intervals WHERE origin = 'retracked' AND camera_id = ? "
        "AND ? BETWEEN start_time - ? AND end_time"
    )
    return bool(connection.execute(query, (camera_id, time - dwell, DWELL_TOLERANCE)).fetchone())


def merge_spans(spans: Sequence[Span], max_gap: float = MERGE_TOLERANCE) -> list[Span]:
    """Return the spans in time order, with those merged that are at most `max_gap` seconds apart."""
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1] + max_gap:
            merged[-1] = (merged[-1][0], max(merged[-1][1], end))
        else:
            merged.append((start, end))
    return merged
