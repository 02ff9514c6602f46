"""Totals by hour and by day. A row is always recomputed from the counts, never incremented, so it cannot drift."""

from collections.abc import Iterable, Sequence
from sqlite3 import Connection
from typing import NamedTuple

import numpy as np

from adaptdet_runtime.storage.hours import Hour
from adaptdet_runtime.storage.intervals import OBSERVED_ORIGINS, TRACKED, read_intervals

COUNT_DTYPE = np.dtype([("seconds", np.float64), ("sign", np.int8), ("dwell", np.float64), ("track", np.int64)])
UNKNOWN_TRACK = 0  # Of a count that was imported as part of an hourly total, so its time and dwell are not its own
LONG_STAY_SECONDS = 900  # The limit of the partial index `long_stays`
MAX_DWELL_SAMPLE_COUNT = 128


class PeriodTotals(NamedTuple):
    """The totals of one shape in one hour or day, in the order of the table's columns."""

    positive_count: int  # Crossings inward, or entries
    negative_count: int  # Crossings outward, or exits
    dwell_seconds: float  # Summed over the exits
    median_dwell: float | None
    observed_seconds: float
    occupied_seconds: float  # Person-seconds of the stays that have ended
    max_occupancy: int
    dwell_samples: bytes  # (N, 2) float32: a dwell, and the number of exits that it represents


_COLUMNS = ", ".join(PeriodTotals._fields)


def compute_hour_totals(counts: np.ndarray, hour: Hour, observed_seconds: float, is_zone: bool) -> PeriodTotals:
    """Summarise one hour.

    Args:
        counts: with the fields of `COUNT_DTYPE`: those in the hour, and the later exits of stays that overlap it.
    """
    counts = counts[counts["seconds"] >= hour.start_time]
    in_hour = counts[counts["seconds"] < hour.end_time]
    exits = in_hour[in_hour["sign"] < 0]
    if not is_zone:
        return PeriodTotals(len(in_hour) - len(exits), len(exits), 0.0, None, observed_seconds, 0.0, 0, b"")
    dwells = exits["dwell"][exits["track"] != UNKNOWN_TRACK]
    stays = counts[(counts["sign"] < 0) & (counts["track"] != UNKNOWN_TRACK)]
    starts = np.sort((stays["seconds"] - stays["dwell"]).clip(hour.start_time, hour.end_time))
    ends = np.sort(stays["seconds"].clip(hour.start_time, hour.end_time))
    occupancies = np.arange(1, len(starts) + 1) - ends.searchsorted(starts, "right")
    return PeriodTotals(
        len(in_hour) - len(exits),
        len(exits),
        float(exits["dwell"].sum()),
        float(np.median(dwells)) if len(dwells) else None,
        observed_seconds,
        float((ends - starts).sum()),
        int(occupancies.max(initial=0)),
        _reduce_samples(np.column_stack([dwells, np.ones(len(dwells))])).tobytes(),
    )


def merge_totals(parts: Sequence[PeriodTotals]) -> PeriodTotals:
    """Combine the totals of several periods. The median is exact up to `MAX_DWELL_SAMPLE_COUNT` exits a period."""
    samples = parse_dwell_samples(part.dwell_samples for part in parts)
    return PeriodTotals(
        sum(part.positive_count for part in parts),
        sum(part.negative_count for part in parts),
        sum(part.dwell_seconds for part in parts),
        float(compute_weighted_quantiles(samples, 0.5)) if len(samples) else None,
        sum(part.observed_seconds for part in parts),
        sum(part.occupied_seconds for part in parts),
        max(part.max_occupancy for part in parts),
        _reduce_samples(samples).tobytes(),
    )


def parse_dwell_samples(blobs: Iterable[bytes]) -> np.ndarray:
    """Return the (N, 2) dwells and weights in values of the `dwell_samples` column."""
    return np.frombuffer(b"".join(blobs), "<f4").reshape(-1, 2)


def compute_weighted_quantiles(samples: np.ndarray, quantiles: float | np.ndarray) -> np.ndarray:
    """Return the quantiles, from 0 to 1, of (N, 2) values and weights, N > 0."""
    values, weights = samples[samples[:, 0].argsort()].astype(float).T
    return np.asarray(np.interp(quantiles, (weights.cumsum() - weights / 2) / weights.sum(), values))


def compute_observed_seconds(connection: Connection, camera_id: int, hour: Hour, is_imported: bool = False) -> float:
    """Return the seconds of the hour for which a shape has counts. Only an imported shape has any from 0.3.0."""
    origins = OBSERVED_ORIGINS if is_imported else (TRACKED,)
    return sum(end - start for start, end in read_intervals(connection, camera_id, *hour[:2], origins))


def refresh_totals(connection: Connection, shape_id: int, hours: Sequence[Hour]) -> None:
    """Recompute the shape's rows for these hours and for their days. An hour with no data gets no new row."""
    camera_id, kind, is_imported, revision = connection.execute(
        "SELECT camera_id, kind, is_imported, (SELECT coalesce(max(revision), 0) + 1 FROM totals) FROM shapes "
        "WHERE id = ?",
        (shape_id,),
    ).fetchone()
    insert = f"REPLACE INTO totals VALUES (?, ?, ?, ?, ?, {', '.join('?' * len(PeriodTotals._fields))})"
    days = {}
    for hour in hours:
        observed_seconds = compute_observed_seconds(connection, camera_id, hour, is_imported)
        counts = _read_hour_counts(connection, shape_id, hour, kind == "zone")
        totals = compute_hour_totals(counts, hour, observed_seconds, kind == "zone")
        key = ("hour", shape_id, hour.start_time)
        existing_row = connection.execute(
            "SELECT 1 FROM totals WHERE period = ? AND shape_id = ? AND start_time = ?", key
        )
        if existing_row.fetchone() or observed_seconds or totals.positive_count or totals.negative_count:
            connection.execute(insert, (*key, hour.label, revision, *totals))
            days[hour.day_label] = hour.day_start_time
    for label, start_time in days.items():
        rows = connection.execute(
            f"SELECT {_COLUMNS} FROM totals WHERE period = 'hour' AND shape_id = ? AND start_time IN "
            "(SELECT start_time FROM hours WHERE day_label = ?)",
            (shape_id, label),
        )
        totals = merge_totals(list(map(PeriodTotals._make, rows)))
        connection.execute(insert, ("day", shape_id, start_time, label, 0, *totals))


def _read_hour_counts(connection: Connection, shape_id: int, hour: Hour, is_zone: bool) -> np.ndarray:
    select = "SELECT time, sign, dwell, track FROM counts"
    end = hour.end_time + (LONG_STAY_SECONDS if is_zone else 0)
    rows = connection.execute(
        f"{select} WHERE shape_id = :shape_id AND time >= :start AND time < :end UNION ALL "
        f"{select} INDEXED BY long_stays WHERE shape_id = :shape_id AND dwell > {LONG_STAY_SECONDS} AND time >= :end "
        "AND time - dwell < :end",
        {"shape_id": shape_id, "start": hour.start_time, "end": end},
    )
    return np.array(rows.fetchall(), COUNT_DTYPE)


def _reduce_samples(samples: np.ndarray) -> np.ndarray:
    """Return at most `MAX_DWELL_SAMPLE_COUNT` float32 samples with the same distribution and total weight."""
    if len(samples) > MAX_DWELL_SAMPLE_COUNT:
        quantiles = (np.arange(MAX_DWELL_SAMPLE_COUNT) + 0.5) / MAX_DWELL_SAMPLE_COUNT
        weights = np.full(MAX_DWELL_SAMPLE_COUNT, samples[:, 1].sum() / MAX_DWELL_SAMPLE_COUNT)
        samples = np.column_stack([compute_weighted_quantiles(samples, quantiles), weights])
    return samples.astype("<f4")
