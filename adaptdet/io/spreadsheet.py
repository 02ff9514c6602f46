"""CSV files that are safe to open in a spreadsheet."""

import csv
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from adaptdet_runtime.files import write_atomically

FORMULA_PATTERN = re.compile(r"(?![-+]?[\d.]+([eE][-+]?\d+)?$)\s*[-+=@]")


def write_csv(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    """Write rows that share their keys. Text that a spreadsheet would evaluate gets a leading apostrophe."""
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="replace", newline="") as file,
    ):
        lines = [list(rows[0]), *(row.values() for row in rows)]
        csv.writer(file).writerows(
            [f"'{cell}" if FORMULA_PATTERN.match(str(cell)) else cell for cell in line] for line in lines
        )
