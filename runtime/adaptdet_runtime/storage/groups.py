"""`inside`: crossings inward minus crossings outward over a group of lines, since a daily reset."""

import datetime
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from sqlite3 import Connection

from adaptdet_runtime.errors import InputError
from adaptdet_runtime.storage.hours import DAY_SECONDS, HOUR_SECONDS, MIN_DATED_TIME, Hour, read_hours

MAX_DAY_SECONDS = DAY_SECONDS + 2 * HOUR_SECONDS  # A day on which daylight saving time ends is longer.


@dataclass(frozen=True)
class LineGroup:
    """The entrances of one space, each drawn so that "in" leads into it.

    Raises:
        InputError: if `lines` is empty, or `reset` is not a whole hour.
    """

    name: str
    lines: Sequence[tuple[str, str]]  # The names of a camera and of one of its lines
    reset: datetime.time = datetime.time(0)  # The local time at which the count returns to 0

    def __post_init__(self) -> None:
        if not (self.name and self.name.isprintable() and self.lines):
            raise InputError("An `inside` group needs a name and at least one line, as in shop=front,back.")
        if self.reset != datetime.time(self.reset.hour):
            raise InputError(f"The reset of {self.name} must be a whole hour, such as 04:00, but is {self.reset}.")

    def get_day_index(self, hour: Hour) -> int:
        """Return a number that the hours between two resets have in common."""
        if hour.start_time < MIN_DATED_TIME:
            return 0  # With no clock, there is no time of day to reset at.
        return (datetime.datetime.fromisoformat(hour.label) - datetime.timedelta(hours=self.reset.hour)).toordinal()


def iterate_inside(connection: Connection, group: LineGroup, start: float, end: float) -> Iterator[tuple[Hour, int]]:
    """Yield each stored hour that overlaps the times from `start` up to `end`, with `inside` at its end."""
    first_time = start - MAX_DAY_SECONDS if start >= MIN_DATED_TIME else -HOUR_SECONDS
    changes = dict(
        connection.execute(
            "SELECT start_time, sum(positive_count - negative_count) FROM totals WHERE period = 'hour' "
            "AND shape_id IN (SELECT value FROM json_each(?)) AND start_time >= ? "
            "AND start_time < ? GROUP BY +start_time",
            (json.dumps(_read_shape_ids(connection, group)), first_time, end),
        )
    )
    day_index = None
    inside = 0
    for hour in read_hours(connection, first_time, end):
        if group.get_day_index(hour) != day_index:
            day_index = group.get_day_index(hour)
            inside = 0
        inside += changes.get(hour.start_time, 0)
        if hour.end_time > start:
            yield hour, inside


def read_inside(connection: Connection, group: LineGroup, time: float) -> int:
    """Return `inside` at `time`, including the crossings at that time."""
    (inside,) = connection.execute(
        "SELECT total(sign) FROM counts WHERE shape_id IN (SELECT value FROM json_each(?)) AND time BETWEEN ? AND ?",
        (json.dumps(_read_shape_ids(connection, group)), _compute_reset_time(group, time), time),
    ).fetchone()
    return int(inside)


def _compute_reset_time(group: LineGroup, time: float) -> float:
    if time < MIN_DATED_TIME:
        return -HOUR_SECONDS
    day = (datetime.datetime.fromtimestamp(time) - datetime.timedelta(hours=group.reset.hour)).date()
    return datetime.datetime.combine(day, group.reset).timestamp()


def _read_shape_ids(connection: Connection, group: LineGroup) -> list[int]:
    query = (
        "SELECT shapes.id FROM shapes JOIN cameras ON cameras.id = camera_id "
        "WHERE cameras.name = ? AND shapes.name = ? AND kind = 'line'"
    )
    return [shape_id for names in group.lines for (shape_id,) in connection.execute(query, names)]
