"""The local hours by which totals are grouped.

An hour is stored when it is first used, and never changes. Hours therefore do not overlap, also after a change of the
time zone. Footage with no clock has its own timeline, which starts at 0.
"""

import math
from collections.abc import Iterable
from datetime import datetime, timedelta, tzinfo
from sqlite3 import Connection
from typing import NamedTuple

HOUR_SECONDS = 3600
DAY_SECONDS = 24 * HOUR_SECONDS
MIN_DATED_TIME = 900_000_000  # A Unix time in 1998. Earlier times are on the timeline of footage with no clock.
_COLUMNS = "start_time, end_time, label, day_start_time, day_label"


class Hour(NamedTuple):
    """The times from `start_time` up to `end_time`, in Unix seconds."""

    start_time: int
    end_time: int
    label: str  # "2027-01-31T09:00+01:00", or "hour 0"
    day_start_time: int
    day_label: str  # "2027-01-31", or "day 0"


def format_time(time: float) -> str | None:
    """Return a Unix time as local ISO 8601 with milliseconds, or None for footage with no clock."""
    if time < MIN_DATED_TIME:
        return None
    return datetime.fromtimestamp(round(time, 3)).astimezone().isoformat(timespec="milliseconds")


def read_hours(connection: Connection, start: float, end: float) -> list[Hour]:
    """Return the stored hours that overlap the times from `start` up to `end`."""
    rows = connection.execute(
        f"SELECT {_COLUMNS} FROM hours WHERE start_time > ? AND start_time < ? AND end_time > ? ORDER BY start_time",
        (start - HOUR_SECONDS, end, start),
    )
    return list(map(Hour._make, rows))


def ensure_hour(connection: Connection, time: float, timezone: tzinfo | None = None) -> Hour:
    """Return the hour that contains `time`. A new one is stored, in `timezone` or else in local time."""
    second = math.floor(time)
    for hour in read_hours(connection, second, second + 1):
        return hour
    hour = _make_hour(second, timezone)
    for neighbour in read_hours(connection, hour.start_time, hour.end_time):
        if neighbour.end_time <= second:
            hour = hour._replace(start_time=neighbour.end_time)
        else:
            hour = hour._replace(end_time=min(hour.end_time, neighbour.start_time))
    same_day = connection.execute("SELECT day_start_time FROM hours WHERE day_label = ?", (hour.day_label,)).fetchone()
    if same_day:
        hour = hour._replace(day_start_time=same_day[0])
    connection.execute(f"INSERT INTO hours ({_COLUMNS}) VALUES (?, ?, ?, ?, ?)", hour)
    return hour


def ensure_hours(connection: Connection, spans: Iterable[tuple[float, float]]) -> list[Hour]:
    """Return, in order, the hours that contain any time of the inclusive (start, end) spans."""
    hours: list[Hour] = []
    for start, end in sorted(spans):
        time = max(start, hours[-1].end_time) if hours else start
        while time <= end:
            hours.append(ensure_hour(connection, time))
            time = hours[-1].end_time
    return hours


def _make_hour(second: int, timezone: tzinfo | None) -> Hour:
    if second < MIN_DATED_TIME:
        index = second // HOUR_SECONDS
        day = second // DAY_SECONDS
        return Hour(index * HOUR_SECONDS, (index + 1) * HOUR_SECONDS, f"hour {index}", day * DAY_SECONDS, f"day {day}")
    start = datetime.fromtimestamp(second).astimezone(timezone).replace(minute=0, second=0, fold=0)
    midnight = start.replace(hour=0, tzinfo=timezone)
    return Hour(
        int(start.timestamp()),
        int((start + timedelta(hours=1)).timestamp()),
        start.isoformat(timespec="minutes"),
        int(midnight.timestamp()),
        start.date().isoformat(),
    )
