"""A sweep's directory. Jobs may run on any machine that mounts it, so each writes a record for the summary."""

import json
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from adaptdet.io.spreadsheet import write_csv
from adaptdet.pipeline.run_directory import METRICS_FILE
from adaptdet.report import plots
from adaptdet.report.pictures import write_png
from adaptdet.report.sweep import (
    SEED_KEY,
    SweepPoint,
    build_mean_rows,
    build_sweep_rows,
    find_varied_settings,
    plot_sweep,
)
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.files import write_text

TABLE_FILE = "sweep.csv"
MEANS_FILE = "sweep_means.csv"
PLOT_FILE = "sweep.png"
RECORD_FILE_PATTERN = re.compile(r"\d{9}\.json|\.partial-.*|.*\.lock|gpu.*")  # All that the records directory may hold


@dataclass(frozen=True)
class Sweep:
    """The directory that holds a sweep's run directories, table and plot."""

    directory: Path

    @property
    def records_directory(self) -> Path:
        return self.directory / ".points"

    def prepare_directory(self) -> None:
        """Delete an earlier sweep's records. Its run directories stay, and resume if they are requested again.

        Raises:
            InputError: if the directory is not a sweep's, and holds a file that would be overwritten.
        """
        records = self.records_directory
        is_sweep = records.is_dir() and all(RECORD_FILE_PATTERN.fullmatch(path.name) for path in records.iterdir())
        for name in (records.name, TABLE_FILE, MEANS_FILE, PLOT_FILE, "multirun.yaml"):
            if not is_sweep and (self.directory / name).exists():
                raise InputError(
                    f"{self.directory} is not a sweep, and its {name} would be overwritten. Choose another."
                )
        shutil.rmtree(records, ignore_errors=True)
        (self.directory / MEANS_FILE).unlink(missing_ok=True)
        records.mkdir(parents=True)

    def record_point(self, job_number: int, run_directory: Path, overrides: Sequence[str], error: str | None) -> None:
        """Record that the job with these KEY=VALUE `overrides` has finished, or has failed with `error`."""
        settings = {key.lstrip("+"): value for key, _, value in (override.partition("=") for override in overrides)}
        if run_directory.name != str(job_number):  # It is named after its camera, so the video needs no column.
            settings.pop("scene.video", None)
        record = {"run": str(run_directory), "settings": settings, "error": error}
        write_text(self.records_directory / f"{job_number:09d}.json", json.dumps(record))

    def write_summary(self) -> list[SweepPoint]:
        """Write the tables and the plot, unless every run failed, and return the recorded points."""
        points = [_read_point(path) for path in sorted(self.records_directory.glob("[0-9]*.json"))]
        if any(point.metrics for point in points):
            write_csv(self.directory / TABLE_FILE, build_sweep_rows(points))
            if SEED_KEY in find_varied_settings(points):
                write_csv(self.directory / MEANS_FILE, build_mean_rows(points))
            write_png(self.directory / PLOT_FILE, plots.rendered(plot_sweep(points)))
        return points


def _read_point(record_path: Path) -> SweepPoint:
    record = json.loads(record_path.read_bytes())
    run_directory = Path(record["run"])
    metrics = {} if record["error"] else json.loads((run_directory / METRICS_FILE).read_bytes())
    return SweepPoint(run_directory.name, record["settings"], metrics, record["error"])
