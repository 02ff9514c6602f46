"""The table and the plot that summarise the runs of a sweep."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, Any

from adaptdet.report import plots
from adaptdet.report.figures import MAIN_RESULTS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The metrics that the table holds for each of `MAIN_RESULTS`
SWEEP_METRIC_TITLES = {"miss_rate": "miss rate (%)", "average_precision": "AP (%)", "boxes_per_frame": "people a frame"}
SEED_KEY = "seed"
MIN_LOG_AXIS_RATIO = 20  # A setting whose values span this factor gets a logarithmic axis.


@dataclass(frozen=True)
class SweepPoint:
    """One run of a sweep."""

    name: str  # The name of its run directory
    settings: dict[str, str]  # Its overrides, as typed
    metrics: dict[str, Any]  # Its metrics.json. Empty if it failed.
    error: str | None = None

    def get_metric(self, result_name: str, metric: str) -> float | None:
        """Return one metric of one result, or None if the run does not have it."""
        return self.metrics.get("results", {}).get(result_name, {}).get(metric)


def find_varied_settings(points: Sequence[SweepPoint]) -> list[str]:
    """Return the keys whose values differ between the points."""
    keys = dict.fromkeys(key for point in points for key in point.settings)
    return [key for key in keys if len({point.settings.get(key) for point in points}) > 1]


def find_grouping_keys(points: Sequence[SweepPoint]) -> list[str]:
    """Return the varied keys other than the seed."""
    return [key for key in find_varied_settings(points) if key != SEED_KEY]


def select_main_metric(points: Sequence[SweepPoint]) -> str:
    """Return "miss_rate" if every finished run had labels, and otherwise "boxes_per_frame"."""
    has_labels = all(point.get_metric("adapted", "miss_rate") is not None for point in points if point.metrics)
    return "miss_rate" if has_labels else "boxes_per_frame"


def build_sweep_rows(points: Sequence[SweepPoint]) -> list[dict[str, Any]]:
    """Build a table row per point, without the columns that are empty in all of them."""
    keys = find_varied_settings(points)
    rows = []
    for point in points:
        row: dict[str, Any] = {"run": point.name} | {key: point.settings.get(key) for key in keys}
        for metric, result_name in product(SWEEP_METRIC_TITLES, MAIN_RESULTS):
            row[f"{result_name}_{metric}"] = point.get_metric(result_name, metric)
        row["kept"] = point.metrics.get("method", {}).get("kept")
        row |= {name: point.metrics.get(name) for name in ("generic_frames_scanned", "total_seconds", "verdict")}
        rows.append(row | {"error": point.error})
    return _compact_rows(rows)


def group_by_settings(points: Sequence[SweepPoint]) -> list[list[SweepPoint]]:
    """Group the finished points that differ only in their seed."""
    is_seed_varied = SEED_KEY in find_varied_settings(points)
    groups: dict[object, list[SweepPoint]] = {}
    for point in points:
        if point.metrics:
            settings = tuple((key, value) for key, value in point.settings.items() if key != SEED_KEY)
            groups.setdefault(settings if is_seed_varied else point.name, []).append(point)
    return list(groups.values())


def build_mean_rows(points: Sequence[SweepPoint]) -> list[dict[str, Any]]:
    """Build a row per group of `group_by_settings`, with each metric's mean and sample standard deviation."""
    keys = find_grouping_keys(points)
    rows = []
    for group in group_by_settings(points):
        row: dict[str, Any] = {key: group[0].settings.get(key) for key in keys} | {"seeds": len(group)}
        for metric, result_name in product(SWEEP_METRIC_TITLES, MAIN_RESULTS):
            mean, deviation = _compute_statistics(group, result_name, metric)
            row |= {f"{result_name}_{metric}": mean, f"{result_name}_{metric}_sd": deviation}
        rows.append(row)
    return _compact_rows(rows)


def plot_sweep(points: Sequence[SweepPoint]) -> "Figure":
    """Plot the main metric against the swept setting if that is one number, and otherwise as bars.

    Seeds are shown as a mean with its standard deviation. At least one point must have finished.
    """
    keys = find_grouping_keys(points)
    metric = select_main_metric(points)
    groups = group_by_settings(points)
    means = {}
    deviations = {}
    for result_name in MAIN_RESULTS:
        pairs = [_compute_statistics(group, result_name, metric) for group in groups]
        means[result_name] = [mean for mean, _ in pairs]
        deviations[result_name] = [deviation or 0.0 for _, deviation in pairs]
    x_values = [_parse_number(group[0].settings.get(keys[0], "")) for group in groups] if len(keys) == 1 else [math.nan]
    if all(map(math.isfinite, x_values)):
        lines = {result_name: list(zip(x_values, values, strict=True)) for result_name, values in means.items()}
        is_logarithmic = 0 < MIN_LOG_AXIS_RATIO * min(x_values) <= max(x_values)
        return plots.value_by_step(lines, keys[0], SWEEP_METRIC_TITLES[metric], is_logarithmic, deviations)
    names = [_describe_group(group, keys) for group in groups]
    return plots.plot_run_bars(names, means, SWEEP_METRIC_TITLES[metric], deviations)


def _describe_group(group: list[SweepPoint], keys: list[str]) -> str:
    if keys:
        return " ".join(f"{key}={group[0].settings.get(key)}" for key in keys)
    return "all seeds" if len(group) > 1 else group[0].name


def _compact_rows(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Drop the empty columns, and round floats to two decimals."""
    columns = [name for name in rows[0] if any(row[name] is not None for row in rows)]
    return [
        {name: round(row[name], 2) if isinstance(row[name], float) else row[name] for name in columns} for row in rows
    ]


def _compute_statistics(group: list[SweepPoint], result_name: str, metric: str) -> tuple[Any, Any]:
    """Return the mean and the sample standard deviation. Each is None if there are too few values for it."""
    optional_values = (point.get_metric(result_name, metric) for point in group)
    values = [value for value in optional_values if value is not None]
    mean = statistics.fmean(values) if values else None
    deviation = statistics.stdev(values) if len(values) > 1 else None
    return mean, deviation


def _parse_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
