"""The CSV file of hourly totals. Only its end is rewritten, from the earliest hour that has changed."""

import csv
import io
import logging
import math
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import groupby
from pathlib import Path
from sqlite3 import Connection
from typing import Any, BinaryIO

from adaptdet_runtime.errors import InputError
from adaptdet_runtime.files import write_atomically
from adaptdet_runtime.storage.database import Database, read_value, write_value
from adaptdet_runtime.storage.groups import LineGroup, iterate_inside
from adaptdet_runtime.storage.history import TotalsRow, iterate_totals

RELEASED_HEADER = "hour,camera,name,in,out,entered,mean_dwell_seconds"  # The columns of 0.3.0, which come first
HEADER = f"{RELEASED_HEADER},observed_seconds,median_dwell_seconds,mean_occupancy,max_occupancy,inside"
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
CURSOR_KEY = "totals_file"
# The header, a row, or what a power cut leaves of one
LINE_PATTERN = re.compile(rb"hour,camera,|hour \d+,|\d{4}-\d\d-\d\dT\d\d:\d\d[-+]\d\d:\d\d,|.*\0|$")

logger = logging.getLogger(__name__)

InsideValues = Mapping[tuple[str, str], Mapping[int, int]]  # By camera and line, then by the period's start time


def escape_spreadsheet_cell(cell: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_PREFIXES) else cell


def format_totals_csv(rows: Iterable[TotalsRow], period: str = "hour", inside: InsideValues | None = None) -> str:
    """Return the rows as CSV with a header. The first column is named after `period`."""
    return f"{period}{HEADER.removeprefix('hour')}\n{_format_rows(rows, inside or {})}"


def read_inside_values(connection: Connection, groups: Sequence[LineGroup], start: float) -> InsideValues:
    """Return, for each line of the groups, its group's `inside` at the end of each hour from `start`."""
    values: dict[tuple[str, str], dict[int, int]] = {}
    for group in groups:
        series = {hour.start_time: inside for hour, inside in iterate_inside(connection, group, start, math.inf)}
        values |= dict.fromkeys(group.lines, series)
    return values


def has_totals_rows(path: Path) -> bool:
    """Return whether the file holds rows of totals.

    Raises:
        InputError: if it exists and is not a totals file.
    """
    if not path.exists():
        return False
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        header = file.readline(1000).strip("\0\n")
        if header and header not in (RELEASED_HEADER, HEADER):
            raise make_overwrite_error(path)
        return bool(file.read(1).strip("\0"))


def make_overwrite_error(path: Path) -> InputError:
    """Return the error for a file that the database cannot restore."""
    return InputError(f"{path} would be overwritten, and it is not these events' totals. Choose another file.")


class TotalsFile:
    """Keeps the file equal to the database. One that was changed, removed or left half written is written anew."""

    def __init__(self, path: Path, database: Database) -> None:
        self.path = path
        self._database = database
        self._name = os.path.relpath(path.resolve(), database.path.resolve().parent)

    @property
    def is_known(self) -> bool:
        """Whether this database has written to this path before."""
        return self._name in self._database.get_value(CURSOR_KEY, {}).get("paths", [])

    def claim(self, connection: Connection) -> None:
        """Record that the path belongs to the database, before the first write."""
        paths = read_value(connection, CURSOR_KEY, {}).get("paths", [])
        if self._name not in paths:
            write_value(connection, CURSOR_KEY, {"paths": [*paths, self._name]})

    def update(self, groups: Sequence[LineGroup]) -> None:
        """Write the rows that have changed, and those after them."""
        with self._database.read() as connection:
            cursor = read_value(connection, CURSOR_KEY)
            (revision,) = connection.execute("SELECT coalesce(max(revision), 0) FROM totals").fetchone()
            is_intact = cursor.get("signature") == self._compute_signature(groups)
            if is_intact and revision == cursor["revision"]:
                return
            if is_intact:
                offsets = self._rewrite_end(connection, groups, cursor["revision"])
            else:
                if self.path.exists() and not all(map(LINE_PATTERN.match, self.path.read_bytes().splitlines())):
                    self.save_backup()
                with write_atomically(self.path) as temporary, temporary.open("wb") as file:
                    file.write(f"{HEADER}\n".encode())
                    offsets = list(_write_hours(file, connection, groups, -math.inf))
        with self._database.write() as connection:
            connection.executemany("UPDATE hours SET csv_offset = ? WHERE start_time = ?", offsets)
            write_value(
                connection, CURSOR_KEY, cursor | {"revision": revision, "signature": self._compute_signature(groups)}
            )

    def save_backup(self) -> None:
        """Copy the file before it is replaced, because it holds something that the database does not."""
        backup = self.path.with_stem(f"{self.path.stem}.backup-{datetime.now():%Y%m%d-%H%M%S}")
        shutil.copyfile(self.path, backup)
        logger.warning("%s is written anew. Its earlier content is in %s.", self.path, backup)

    def _rewrite_end(self, connection: Connection, groups: Sequence[LineGroup], revision: int) -> list[tuple[int, int]]:
        (start,) = connection.execute(
            "SELECT min(start_time) FROM totals INDEXED BY totals_by_revision WHERE revision > ?", (revision,)
        ).fetchone()
        row = connection.execute(
            "SELECT csv_offset FROM hours WHERE start_time >= ? AND csv_offset ORDER BY start_time", (start,)
        ).fetchone()
        with self.path.open("rb+") as file:
            file.seek(row[0] if row else file.seek(0, os.SEEK_END))
            offsets = list(_write_hours(file, connection, groups, start))
            file.truncate()
            os.fsync(file.fileno())
        return offsets

    def _compute_signature(self, groups: Sequence[LineGroup]) -> str:
        status = self.path.stat() if self.path.exists() else None
        return repr((self._name, status and (status.st_size, status.st_mtime_ns), list(groups)))


def _write_hours(
    file: BinaryIO, connection: Connection, groups: Sequence[LineGroup], start: float
) -> Iterator[tuple[int, int]]:
    """Write the rows from `start` on, and yield each hour's offset in the file and its start time."""
    inside = read_inside_values(connection, groups, start)
    for start_time, rows in groupby(iterate_totals(connection, start, math.inf, "hour"), lambda row: row.start_time):
        yield file.tell(), start_time
        file.write(_format_rows(rows, inside).encode())


def _format_rows(rows: Iterable[TotalsRow], inside: InsideValues) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        (
            row.period_label,
            escape_spreadsheet_cell(row.camera),
            escape_spreadsheet_cell(row.name),
            row.inward,
            row.outward,
            row.entered,
            _round_optional(row.mean_dwell, 1),
            round(row.observed_seconds, 1),
            _round_optional(row.median_dwell, 1),
            _round_optional(row.mean_occupancy, 2),
            row.max_occupancy,
            inside.get((row.camera, row.name), {}).get(row.start_time),
        )
        for row in rows
    )
    return text.getvalue()


def _round_optional(value: float | None, digit_count: int) -> float | None:
    return None if value is None else round(value, digit_count)
