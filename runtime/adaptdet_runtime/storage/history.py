"""Read-only queries of the stored history. Times are Unix seconds, and a range excludes its end."""

import json
import math
import time as clock
from collections.abc import Iterator, Sequence
from itertools import pairwise
from sqlite3 import Connection
from typing import Any, NamedTuple

import numpy as np

from adaptdet_runtime.counting.events import Event
from adaptdet_runtime.counting.trajectories import Trajectories
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.storage import groups, trajectories
from adaptdet_runtime.storage.cameras import FrameSize, read_camera
from adaptdet_runtime.storage.database import Database
from adaptdet_runtime.storage.groups import LineGroup
from adaptdet_runtime.storage.hours import DAY_SECONDS, MIN_DATED_TIME, read_hours
from adaptdet_runtime.storage.intervals import Span, read_intervals
from adaptdet_runtime.storage.totals import compute_weighted_quantiles, parse_dwell_samples

PERIODS = ("hour", "day")
COUNT_KINDS = {("line", 1): "in", ("line", -1): "out", ("zone", 1): "enter", ("zone", -1): "leave"}
MIN_OUTAGE_SECONDS = 10.0  # A running camera's interval is stored every few seconds, so its end is that far behind.
_SHAPE_QUERY = "FROM shapes JOIN cameras ON cameras.id = camera_id"


class TotalsRow(NamedTuple):
    """One line's or zone's totals in one hour or day."""

    period_label: str
    camera: str
    name: str
    kind: str  # "line" or "zone"
    start_time: int
    inward: int
    outward: int
    entered: int
    mean_dwell: float | None  # Of the stays that ended in the period
    median_dwell: float | None
    observed_seconds: float
    mean_occupancy: float | None  # Over the observed seconds. None for a line.
    max_occupancy: int | None


class Count(NamedTuple):
    """One crossing, entry or exit, by the shape's current definition."""

    time: float
    kind: str  # "in", "out", "enter" or "leave"
    track: int
    dwell: float  # Of a "leave"; otherwise 0


class History:
    """Queries for any thread. An unknown camera or shape gives an empty result."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def list_cameras(self) -> list[str]:
        """Return the names of all stored cameras, also those that are no longer configured."""
        return [name for (name,) in self._fetch("SELECT name FROM cameras ORDER BY name")]

    def get_frame_size(self, camera: str) -> FrameSize | None:
        """Return the width and height to which the camera's stored trajectories refer."""
        with self._database.read() as connection:
            stored_camera = read_camera(connection, camera)
        return stored_camera.frame_size if stored_camera else None

    def get_last_time(self, camera: str) -> float | None:
        """Return the end of the camera's counted time."""
        query = "SELECT max(end_time) FROM intervals WHERE camera_id = (SELECT id FROM cameras WHERE name = ?)"
        return self._fetch(query, camera)[0][0]

    def read_totals(
        self, start: float, end: float, period: str = "hour", camera: str | None = None, name: str | None = None
    ) -> list[TotalsRow]:
        """Return the rows of the hours or days that start in the range, by time, camera and name."""
        with self._database.read() as connection:
            return list(iterate_totals(connection, start, end, period, camera, name))

    def read_running_totals(self, camera: str) -> dict[str, tuple[int, int, int]]:
        """Return each shape's crossings inward, crossings outward and entries over all time."""
        rows = self._fetch(
            f"SELECT shapes.name, kind, sum(positive_count), sum(negative_count) {_SHAPE_QUERY} "
            "CROSS JOIN totals ON period = 'day' AND shape_id = shapes.id WHERE cameras.name = ? GROUP BY shapes.id",
            camera,
        )
        return {name: _split_counts(kind, positive, negative) for name, kind, positive, negative in rows}

    def read_inside(self, group: LineGroup, time: float | None = None) -> int:
        """Return the group's crossings inward minus outward from its last reset until `time`, by default now."""
        with self._database.read() as connection:
            return groups.read_inside(connection, group, clock.time() if time is None else time)

    def read_inside_series(self, group: LineGroup, start: float, end: float) -> list[tuple[int, int]]:
        """Return the start time of each stored hour in the range, and `inside` at that hour's end."""
        with self._database.read() as connection:
            return [(hour.start_time, inside) for hour, inside in groups.iterate_inside(connection, group, start, end)]

    def read_counts(self, camera: str, name: str, start: float, end: float) -> list[Count]:
        """Return a shape's counts in time order."""
        rows = self._fetch(
            f"SELECT time, kind, sign, track, dwell {_SHAPE_QUERY} JOIN counts ON shape_id = shapes.id "
            "WHERE cameras.name = ? AND shapes.name = ? AND time >= ? AND time < ? ORDER BY time",
            *(camera, name, start, end),
        )
        return [Count(time, COUNT_KINDS[kind, sign], track, dwell) for time, kind, sign, track, dwell in rows]

    def read_dwell_quantiles(
        self, camera: str, name: str, start: float, end: float, quantiles: Sequence[float]
    ) -> np.ndarray:
        """Return quantiles, from 0 to 1, of a zone's dwell in seconds, or NaN if no stay ended in the range.

        The range selects whole hours, or whole days if it is longer than a month.
        """
        rows = self._fetch(
            f"SELECT dwell_samples {_SHAPE_QUERY} CROSS JOIN totals ON period = ? AND shape_id = shapes.id "
            "WHERE cameras.name = ? AND shapes.name = ? AND start_time >= ? AND start_time < ?",
            *("day" if end - start > 32 * DAY_SECONDS else "hour", camera, name, start, end),
        )
        samples = parse_dwell_samples(blob for (blob,) in rows)
        if not len(samples):
            return np.full(len(quantiles), np.nan)
        return compute_weighted_quantiles(samples, np.asarray(quantiles))

    def read_heat_map(self, camera: str, start: float, end: float) -> np.ndarray:
        """Return the (36, 64) person-seconds over the frame, of the whole days that overlap the range."""
        with self._database.read() as connection:
            hours = read_hours(connection, start, min(start + DAY_SECONDS, end))
            first_time = min(start, hours[0].day_start_time) if hours else start
            return trajectories.read_heat_map(connection, _read_camera_id(connection, camera), first_time, end)

    def read_observed_intervals(self, camera: str, start: float, end: float) -> list[Span]:
        """Return the spans of the range in which the camera's frames were counted."""
        with self._database.read() as connection:
            return read_intervals(connection, _read_camera_id(connection, camera), start, end)

    def read_outages(self, camera: str, start: float, end: float) -> list[Span]:
        """Return the spans of the range, from the camera's first frame until now, in which no frame was counted."""
        first_time = MIN_DATED_TIME if end > MIN_DATED_TIME else -math.inf
        intervals = self.read_observed_intervals(camera, first_time, math.inf)
        now = clock.time()
        if intervals and intervals[-1][1] < now - MIN_OUTAGE_SECONDS:
            intervals.append((now, now))
        gaps = ((max(earlier[1], start), min(later[0], end)) for earlier, later in pairwise(intervals))
        return [gap for gap in gaps if gap[0] < gap[1]]

    def read_trajectories(self, camera: str, start: float, end: float, limit: int | None = None) -> Trajectories:
        """Return the whole tracks that start in the range, or the latest `limit` of them."""
        with self._database.read() as connection:
            camera_id = _read_camera_id(connection, camera)
            tracks = trajectories.list_tracks(connection, camera_id, start, end, limit)
            return trajectories.read_tracks(connection, camera_id, tracks)

    def read_events(
        self,
        after_id: int = 0,
        kinds: Sequence[str] | None = None,
        camera: str | None = None,
        limit: int = 1000,
        newest_first: bool = False,
    ) -> list[tuple[int, Event]]:
        """Return events as they were reported, with their ids. Old heartbeats are not kept."""
        order = f"ORDER BY id {'DESC' if newest_first else 'ASC'} LIMIT ?"
        query = "SELECT id, line FROM events WHERE id > ? AND camera = coalesce(?, camera)"
        if kinds is None:
            rows = self._fetch(f"{query} {order}", after_id, camera, limit)
        else:  # One query a kind reads its index in order, and stops at the limit.
            rows = [
                row
                for kind in kinds
                for row in self._fetch(f"{query} AND kind = ? {order}", after_id, camera, kind, limit)
            ]
        return [(event_id, json.loads(line)) for event_id, line in sorted(rows, reverse=newest_first)[:limit]]

    def _fetch(self, query: str, *parameters: Any) -> list[Any]:
        with self._database.read() as connection:
            return connection.execute(query, parameters).fetchall()


def iterate_totals(
    connection: Connection, start: float, end: float, period: str, camera: str | None = None, name: str | None = None
) -> Iterator[TotalsRow]:
    """Yield the rows that `History.read_totals` returns.

    Raises:
        InputError: if `period` is not "hour" or "day".
    """
    if period not in PERIODS:
        raise InputError(f"period must be hour or day, but is {period!r}.")
    tables = "totals INDEXED BY totals_by_time CROSS JOIN shapes CROSS JOIN cameras"
    if camera or name:
        tables = "cameras CROSS JOIN shapes CROSS JOIN totals"
    rows = connection.execute(
        "SELECT label, cameras.name, shapes.name, kind, start_time, positive_count, negative_count, dwell_seconds, "
        f"median_dwell, observed_seconds, occupied_seconds, max_occupancy FROM {tables} "
        "WHERE shapes.id = shape_id AND cameras.id = camera_id AND period = ? AND start_time >= ? AND start_time < ? "
        "AND cameras.name = coalesce(?, cameras.name) AND shapes.name = coalesce(?, shapes.name) "
        "ORDER BY start_time, cameras.name, shapes.name",
        (period, start, end, camera, name),
    )
    return (make_totals_row(*row) for row in rows)


def make_totals_row(
    label: str,
    camera: str,
    name: str,
    kind: str,
    start_time: int,
    positive_count: int,
    negative_count: int,
    dwell_seconds: float,
    median_dwell: float | None,
    observed_seconds: float,
    occupied_seconds: float,
    max_occupancy: int,
) -> TotalsRow:
    """Build a row from its key and the leading fields of `PeriodTotals`."""
    is_zone = kind == "zone"
    return TotalsRow(
        *(label, camera, name, kind, start_time),
        *_split_counts(kind, positive_count, negative_count),
        dwell_seconds / negative_count if is_zone and negative_count else None,
        median_dwell,
        observed_seconds,
        occupied_seconds / observed_seconds if is_zone and observed_seconds else None,
        max_occupancy if is_zone else None,
    )


def _split_counts(kind: str, positive_count: int, negative_count: int) -> tuple[int, int, int]:
    return (0, 0, positive_count) if kind == "zone" else (positive_count, negative_count, 0)


def _read_camera_id(connection: Connection, name: str) -> int:
    """Return 0, which no camera has, for an unknown name."""
    return connection.execute("SELECT coalesce(max(id), 0) FROM cameras WHERE name = ?", (name,)).fetchone()[0]
