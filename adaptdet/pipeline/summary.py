"""Print the final table of a run or a sweep."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from adaptdet.pipeline.run_directory import COMPARISON_VIDEO_FILE
from adaptdet.pipeline.scoring import METRIC_TITLES
from adaptdet.pipeline.sweep import MEANS_FILE, PLOT_FILE, TABLE_FILE
from adaptdet.report.sweep import (
    SEED_KEY,
    SWEEP_METRIC_TITLES,
    SweepPoint,
    build_mean_rows,
    build_sweep_rows,
    find_grouping_keys,
    find_varied_settings,
    select_main_metric,
)

COLUMN_TITLES = dict(list(METRIC_TITLES.items())[:4]) | {"boxes_per_frame": "people a frame"}
RESULT_TITLES = {"generic": "before", "adapted": "after", "tracks": "after, with tracks"}


def print_summary(directory: Path, metrics: dict[str, Any]) -> None:
    """Print the results, the verdict and the notes from the metrics.json of the run in `directory`."""
    console = _create_console()
    columns = [name for name in COLUMN_TITLES if name in metrics["results"]["generic"]]
    table = Table(
        Column("", no_wrap=True),
        *(Column(COLUMN_TITLES[name], justify="right") for name in columns),
        title=f"{metrics['video']}, {metrics['frames']} frames",
        caption=metrics["subset"] and f"In percent, for {metrics['subset']}",
    )
    for result_name, values in metrics["results"].items():
        table.add_row(RESULT_TITLES.get(result_name, result_name), *(f"{values[name]:.1f}" for name in columns))
    console.print(table)
    for line in dict.fromkeys((f"{metrics['verdict']}.", *metrics["method"].get("problems", ()), *metrics["notes"])):
        console.print(line)
    console.print(
        f"Took {metrics['total_seconds']:.0f} s. The results are in {directory}: open {directory / 'report.html'}",
        soft_wrap=True,
    )
    if (directory / COMPARISON_VIDEO_FILE).exists():
        console.print(f"The video is {directory / COMPARISON_VIDEO_FILE}", soft_wrap=True)


def print_sweep(directory: Path, points: Sequence[SweepPoint]) -> None:
    """Print the columns of a sweep's table that fit a terminal, unless every run failed."""
    if not any(point.metrics for point in points):
        return
    console = _create_console()
    console.print(_build_sweep_table(points))
    if SEED_KEY in find_varied_settings(points):
        console.print(_build_means_table(points, caption=str(directory / MEANS_FILE)))
    for point in points:
        if point.error:
            console.print(f"{point.name} failed: {point.error}", soft_wrap=True)
    console.print(f"The table is {directory / TABLE_FILE}, and the plot {directory / PLOT_FILE}", soft_wrap=True)


def _build_sweep_table(points: Sequence[SweepPoint]) -> Table:
    rows = build_sweep_rows(points)
    metric = select_main_metric(points)
    titles = {key: key for key in ("run", *find_varied_settings(points))}
    titles |= {f"{result_name}_{metric}": title for result_name, title in RESULT_TITLES.items()}
    titles |= {"kept": "kept", "generic_frames_scanned": "frames scanned", "total_seconds": "seconds"}
    keys = [key for key in titles if key in rows[0]]
    columns = [Column(titles[key], justify="right", overflow="fold") for key in keys]
    table = Table(*columns, title=SWEEP_METRIC_TITLES[metric])
    for row in rows:
        if row.get("error"):
            row[f"generic_{metric}"] = "failed"
        table.add_row(*(_format_cell(row[key]) for key in keys))
    return table


def _build_means_table(points: Sequence[SweepPoint], caption: str) -> Table:
    metric = select_main_metric(points)
    keys = [*find_grouping_keys(points), "seeds"]
    table = Table(*keys, *RESULT_TITLES.values(), title="Mean ± standard deviation over the seeds", caption=caption)
    for row in build_mean_rows(points):
        cells = [str(row[key]) for key in keys]
        for result_name in RESULT_TITLES:
            statistics = (row[f"{result_name}_{metric}"], row.get(f"{result_name}_{metric}_sd"))
            cells.append(" ± ".join(_format_cell(value) for value in statistics if value is not None))
        table.add_row(*cells)
    return table


def _format_cell(value: object) -> str:
    if value is None:
        return ""
    return f"{value:.1f}" if isinstance(value, float) else str(value)


def _create_console() -> Console:
    """Create a console that prints users' text verbatim."""
    return Console(markup=False, highlight=False, emoji=False)
