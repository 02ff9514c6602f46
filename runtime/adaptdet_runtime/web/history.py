"""The History view's data: one camera's totals as series over the hours of a day, or the days of a longer period."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, tzinfo
from datetime import time as time_of_day
from typing import Any, Self

from adaptdet_runtime.errors import InputError, check_range
from adaptdet_runtime.service.supervisor import Service
from adaptdet_runtime.storage.groups import LineGroup
from adaptdet_runtime.storage.history import TotalsRow
from adaptdet_runtime.storage.hours import HOUR_SECONDS, MIN_DATED_TIME

MAX_DAY_COUNT = 366
FIRST_DATE = date(1970, 1, 1)
FIRST_DATED_DATE = datetime.fromtimestamp(MIN_DATED_TIME, UTC).date()
LAST_DATE = date(2200, 1, 1)
MIN_OUTAGE_SECONDS = 5


@dataclass(frozen=True)
class DateRange:
    """Whole local days. Footage with no clock starts at 1970-01-01 00:00 UTC."""

    last_date: date
    day_count: int

    def __post_init__(self) -> None:
        check_range("days", self.day_count, 1, MAX_DAY_COUNT)
        if not FIRST_DATE <= self.last_date < LAST_DATE:
            raise InputError(f"`end` must be a date from {FIRST_DATE} to {LAST_DATE}, but is {self.last_date}.")

    @classmethod
    def from_time(cls, time: float, day_count: int) -> Self:
        """The range that ends with the day of the Unix `time`."""
        return cls(datetime.fromtimestamp(time, UTC if time < MIN_DATED_TIME else None).date(), day_count)

    @property
    def timezone(self) -> tzinfo | None:
        """None is local time."""
        return UTC if self.last_date < FIRST_DATED_DATE else None

    @property
    def dates(self) -> list[date]:
        return [self.last_date - timedelta(days=offset) for offset in reversed(range(self.day_count))]

    @property
    def interval(self) -> str:
        return "hour" if self.day_count == 1 else "day"

    @property
    def bucket_starts(self) -> Sequence[float]:
        """The Unix time at which each `interval` starts."""
        if self.interval == "hour":
            return range(int(self.start), int(self.end), HOUR_SECONDS)
        return [self.to_timestamp(day) for day in self.dates]

    @property
    def start(self) -> float:
        return self.to_timestamp(self.last_date - timedelta(days=self.day_count - 1))

    @property
    def end(self) -> float:
        return self.to_timestamp(self.last_date + timedelta(days=1))

    def to_timestamp(self, day: date) -> float:
        """The Unix time of the day's first moment."""
        return datetime.combine(day, time_of_day(), self.timezone).timestamp()

    def format_time(self, time: float) -> str:
        return datetime.fromtimestamp(time, UTC).astimezone(self.timezone).isoformat(timespec="seconds")


def build_history(service: Service, camera: str, dates: DateRange) -> dict[str, Any]:
    """One camera's totals. Each series has one value per entry of `starts`, or None where nothing is stored."""
    starts = dates.bucket_starts
    status = service.get_statuses()[camera]
    rows: dict[str, list[TotalsRow | None]] = {
        name: [None] * len(starts)
        for name in [line.name for line in status.lines] + [zone.name for zone in status.zones]
    }
    for row in service.history.read_totals(dates.start, dates.end, dates.interval, camera):
        if row.name in rows:
            rows[row.name][bisect.bisect_right(starts, row.start_time) - 1] = row

    return {
        "end": dates.last_date.isoformat(),
        "is_undated": dates.timezone is not None,
        "interval": dates.interval,
        "starts": [dates.format_time(start) for start in starts],
        "observed_seconds": _compute_observed_seconds(service, camera, [*starts, dates.end]),
        "lines": [_summarise_line(line.name, rows[line.name]) for line in status.lines],
        "zones": [_summarise_zone(zone.name, rows[zone.name]) for zone in status.zones],
        "outages": [
            {"start": dates.format_time(start), "seconds": round(end - start)}
            for start, end in service.history.read_outages(camera, dates.start, dates.end)
            if end - start >= MIN_OUTAGE_SECONDS and status.is_live
        ],
    }


def summarise_group(service: Service, group: LineGroup, dates: DateRange) -> dict[str, Any]:
    """The maximum, in each interval, of `inside` at the end of an hour."""
    starts = dates.bucket_starts
    buckets: list[list[int]] = [[] for _ in starts]
    for hour_start, inside in service.history.read_inside_series(group, dates.start, dates.end):
        buckets[max(bisect.bisect_right(starts, hour_start) - 1, 0)].append(inside)
    return {"name": group.name, "inside": [max(bucket, default=None) for bucket in buckets]}


def _compute_observed_seconds(service: Service, camera: str, edges: Sequence[float]) -> list[int]:
    seconds = [0.0] * (len(edges) - 1)
    for start, end in service.history.read_observed_intervals(camera, edges[0], edges[-1]):
        for index in range(bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, end)):
            seconds[index] += min(end, edges[index + 1]) - max(start, edges[index])
    return [round(value) for value in seconds]


def _summarise_line(name: str, rows: Sequence[TotalsRow | None]) -> dict[str, Any]:
    series = {"in": _get_series(rows, "inward"), "out": _get_series(rows, "outward")}
    return {"name": name, **series, "total": {key: sum(filter(None, values)) for key, values in series.items()}}


def _summarise_zone(name: str, rows: Sequence[TotalsRow | None]) -> dict[str, Any]:
    series = {key: _get_series(rows, key) for key in ("max_occupancy", "mean_occupancy", "mean_dwell", "median_dwell")}
    stored_rows = [row for row in rows if row]
    total = {
        "visits": sum(row.entered for row in stored_rows),
        "max_occupancy": max((row.max_occupancy or 0 for row in stored_rows), default=0),
        "mean_occupancy": _compute_weighted_mean([(row.mean_occupancy, row.observed_seconds) for row in stored_rows]),
        "mean_dwell": _compute_weighted_mean([(row.mean_dwell, row.entered) for row in stored_rows]),
    }
    return {"name": name, "visits": _get_series(rows, "entered"), **series, "total": total}


def _get_series(rows: Sequence[TotalsRow | None], field: str) -> list[float | None]:
    values = (getattr(row, field) if row else None for row in rows)
    return [None if value is None else round(value, 2) for value in values]


def _compute_weighted_mean(pairs: Sequence[tuple[float | None, float]]) -> float | None:
    valid_pairs = [(value, weight) for value, weight in pairs if value is not None]
    total_weight = sum(weight for _, weight in valid_pairs)
    return round(sum(value * weight for value, weight in valid_pairs) / total_weight, 2) if total_weight else None
