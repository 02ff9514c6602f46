"""Tables of numbers in text, as programs and spreadsheets save them."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import numpy as np

from adaptdet.io.labels.parsing import ENCODING
from adaptdet_runtime.errors import InputError

_MAX_HEADING_LINES = 10
_PADDING_CHARACTERS = ' \t\r\n,;|"'
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}([,.])\d{3}")
_DECIMAL_POINT = re.compile(r"(?<!\d)0?\.\d|\d{4}\.|\.(?:\d{1,2}|\d{4,})(?!\d)")  # One that cannot mark thousands


def read_table(
    path: Path, min_columns: int, select_columns: Callable[[list[str]], list[int]] | None = None
) -> np.ndarray:
    """Read an (N, C) float64 table whose cells are separated by commas, semicolons, tabs, bars or spaces.

    Args:
        min_columns: the minimum of C.
        select_columns: given the header, returns the indices of the columns to read. Titles may precede the header.

    Raises:
        ValueError: a row has another length than the first, or a cell is not a finite number.
        InputError: a comma or point may be either a thousands separator or a decimal separator.
    """
    first_lines = list(islice(_iterate_lines(path), _MAX_HEADING_LINES + 1))
    start = next((index for index, (_, line) in enumerate(first_lines) if _starts_with_number(line)), len(first_lines))
    if start == len(first_lines):
        names = (
            _split_cells(first_lines[-1][1], _detect_separator(first_lines[-1][1], min_columns)) if first_lines else []
        )
        if start > 1 or (first_lines and len(names) < min_columns):
            raise ValueError("it has no rows of numbers")
        return np.empty((0, min_columns))

    first_line_number, first_row = first_lines[start]
    separator = _detect_separator(first_row, min_columns)
    column_count = len(_split_cells(first_row, separator))
    if column_count < min_columns:
        raise ValueError(f"line {first_line_number} has {column_count} columns, and at least {min_columns} are needed")
    header = (
        _split_cells(first_lines[start - 1][1], _detect_separator(first_lines[start - 1][1], min_columns))
        if start
        else []
    )
    if len(header) >= min_columns and sum(bool(_NUMBER.fullmatch(name)) for name in header) > len(header) / 2:
        raise ValueError(f"line {first_lines[start - 1][0]} has {header[0]!r} where a number should be")
    columns = select_columns(header[:column_count]) if select_columns and len(header) >= min_columns else None

    try:
        lines = (line.rstrip(_PADDING_CHARACTERS[:-1]) for _, line in islice(_iterate_lines(path), start, None))
        rows = np.loadtxt(lines, delimiter=separator, quotechar='"', comments=None, ndmin=2, usecols=columns)
        # Spreadsheets that part cells with semicolons or tabs may write 1338 as 1.338.
        has_decimal_points = separator in (",", None) or any(
            _DECIMAL_POINT.search(line) for _, line in islice(_iterate_lines(path), start, None)
        )
        if np.isfinite(rows).all() and has_decimal_points:
            return rows
    except ValueError:
        pass  # The slower parser below accepts decimal commas, and reports the invalid line.
    return _read_cell_by_cell(path, start, separator, column_count, columns or range(column_count))


def _iterate_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield numbered lines, without blank lines and comments. A comment on line 1 may be the header."""
    with path.open(encoding=ENCODING) as file:
        for number, line in enumerate(file, 1):
            if number == 1 and line.startswith("#") and not _starts_with_number(line[1:]):
                line = line[1:]
            elif line.startswith(("# ", "#\n")):  # Not a spreadsheet's #REF!, which stands for a lost number.
                continue
            if line.strip(_PADDING_CHARACTERS):
                yield number, line


def _starts_with_number(line: str) -> bool:
    return all(
        _NUMBER.fullmatch(cell) for cell in re.split(r'[\s,;|"]+', line.strip(_PADDING_CHARACTERS), maxsplit=2)[:2]
    )


def _detect_separator(line: str, min_columns: int) -> str | None:
    """Return the cell separator, or None for whitespace."""
    return next((character for character in ";\t|," if line.count(character) >= min_columns - 1), None)


def _split_cells(line: str, separator: str | None) -> list[str]:
    line = line.rstrip(_PADDING_CHARACTERS[:-1])
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True)) if separator else line.split()
    cells = [cell.strip().strip('"') for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _read_cell_by_cell(
    path: Path, start: int, separator: str | None, column_count: int, columns: Sequence[int]
) -> np.ndarray:
    ambiguous_cells: dict[str, str] = {}
    decimal_marks: set[str] = set()

    def parse_row(line_number: int, line: str) -> list[float]:
        cells = _split_cells(line, separator)
        if len(cells) != column_count:
            raise ValueError(f"line {line_number} has {len(cells)} columns, but the first row has {column_count}")
        cells = [cells[column] for column in columns]
        for cell in cells:
            if not _NUMBER.fullmatch(cell) or not np.isfinite(float(cell.replace(",", "."))):
                raise ValueError(f"line {line_number} has {cell!r} where a number should be")
            if match := _THOUSANDS.fullmatch(cell):
                ambiguous_cells.setdefault(match[1], f"{cell} on line {line_number}")
            else:
                decimal_marks.update({".", ","} & set(cell))
        return [float(cell.replace(",", ".")) for cell in cells]

    rows = np.fromiter(
        chain.from_iterable(parse_row(*line) for line in islice(_iterate_lines(path), start, None)), float
    )
    for character, location in ambiguous_cells.items():
        if decimal_marks != {character} and (character == "," or separator not in (",", None)):
            name = "comma" if character == "," else "point"
            raise InputError(f"In {path}, the {name} in {location} may mark thousands or decimals. Save plain numbers.")
    return rows.reshape(-1, len(columns))
