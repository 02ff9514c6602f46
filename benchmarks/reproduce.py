"""Redo the papers' figures on the data that can be had, and print the tables of docs/results.md.

Each run has a directory under --work, whose report draws its curves. Finished runs are kept, and others resume,
so delete that directory to measure again after changing the code.
"""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from adaptdet_runtime.console import report_errors
from benchmarks.measure import format_spread, print_table

CASES = {
    "structural/s2l2": "+experiment=structural_comparison",
    "structural/tud": "+experiment=tud_stadtmitte",
    "structural/eth": "+experiment=eth_sunnyday",
    "structural/bahnhof": "+experiment=eth_bahnhof",
    "structural/as_published_bahnhof": "+experiment=eth_bahnhof_paper",
    "structural/as_published": "+experiment=structural_comparison_paper",
    "structural/ablation": "+experiment=structural_ablation",
    "structural/convergence": "+experiment=structural_convergence",
    "boosted/s2l2": "+experiment=boosted_s2l2",
    "boosted/corridor": "+experiment=caviar",
    "boosted/as_published_s2l2": "+experiment=boosted_comparison_paper",
    "boosted/as_published_corridor": "+experiment=boosted_comparison_paper scene=caviar_corridor_unseen",
}
# With no filter update, nothing in these is random.
SEEDLESS = {"structural/as_published", "structural/as_published_bahnhof", "structural/ablation"}
METRICS = {"miss_rate": "miss rate", "average_precision": "AP", "recall_at_precision_90": "recall at precision 0.9"}
TRACK_METRICS = {"miss_rate": "tracks' miss rate", "average_precision": "tracks' AP"}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.reproduce", description=__doc__, epilog=", ".join(CASES))
    parser.add_argument("parts", nargs="*", metavar="PART", help="a case listed below, or its group (default: all)")
    parser.add_argument("--seeds", type=int, default=3, help="how many, counted from 0 (default: 3)")
    parser.add_argument("--work", type=Path, default=Path("outputs/reproduce"))
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="settings for every run")
    parser.add_argument("--finished", action="store_true", help="run nothing, and print what is there")
    parsed = parser.parse_args(arguments)
    selected = {part: [name for name in CASES if part in (name, name.split("/")[0])] for part in parsed.parts}
    if unknown := [part for part, names in selected.items() if not names]:
        parser.error(f"no part is called {unknown[0]}; --help lists them")
    with report_errors():
        for name in dict.fromkeys(name for names in selected.values() for name in names) or CASES:
            directories = [
                parsed.work / name / f"seed{seed}" for seed in range(1 if name in SEEDLESS else parsed.seeds)
            ]
            for seed, directory in enumerate(() if parsed.finished else directories):
                print(f"{name}, seed {seed}", file=sys.stderr)
                _run_case([*CASES[name].split(), *parsed.set, f"seed={seed}"], directory)
            files = (directory / "metrics.json" for directory in directories)
            if runs := [json.loads(file.read_bytes()) for file in files if file.exists()]:
                print_tables(name, runs)


def _run_case(overrides: list[str], directory: Path) -> None:
    from adaptdet.config import as_config, compose_run
    from adaptdet.pipeline.adaptation import run_adaptation

    run = compose_run(overrides, out=str(directory))
    run_adaptation(run, as_config(run))


def print_tables(name: str, runs: list[dict[str, Any]]) -> None:
    title = f"{name}, {len(runs)} {'seed' if len(runs) == 1 else 'seeds'}"
    print_table(title, ("", *METRICS.values(), *TRACK_METRICS.values()), _build_result_rows(runs))
    for step, lines in runs[0]["miss_rate_by"].items():
        series = {line: [dict(run["miss_rate_by"][step][line]) for run in runs] for line in lines}
        steps = sorted({x for seeds in series.values() for points in seeds for x in points})
        rows = (
            (line, *(format_spread([values[x] for values in seeds if x in values]) for x in steps))
            for line, seeds in series.items()
        )
        print_table(f"{title}: miss rate by {step}", ("", *(f"{x:g}" for x in steps)), rows)
    if stated := runs[0]["stated"]:
        rows = (
            (item["what"], f"{item['paper']:g}", format_spread([run["stated"][position]["here"] for run in runs]))
            for position, item in enumerate(stated)
        )
        print_table(f"{title}: gains in points", ("", "in the paper", "here"), rows)
    if overlaps := runs[0]["mean_overlap"]:
        rows = ((samples, format_spread([run["mean_overlap"][samples] for run in runs], 2)) for samples in overlaps)
        print_table(f"{title}: overlap with the labels", ("samples", "mean"), rows)


def _build_result_rows(runs: list[dict[str, Any]]) -> Iterator[tuple[str | None, ...]]:
    """A row for each detector, with its tracks beside it."""

    def format_cells(result: str, metrics: dict[str, str]) -> Iterator[str | None]:
        for metric in metrics:
            yield (
                format_spread([run["results"][result][metric] for run in runs])
                if result in runs[0]["results"]
                else None
            )

    for result in runs[0]["results"]:
        if result != "tracks" and not result.endswith(", tracks"):
            tracks = "tracks" if result == "adapted" else f"{result}, tracks"
            yield result, *format_cells(result, METRICS), *format_cells(tracks, TRACK_METRICS)


if __name__ == "__main__":
    main()
