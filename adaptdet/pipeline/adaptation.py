"""A whole run: connect the stages of `adaptdet.pipeline.stages`, from the settings to a complete run directory."""

import json
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from adaptdet.io.labels import write_labels
from adaptdet.mining.frame_selection import select_training_frames
from adaptdet.mining.redaction import mask_region
from adaptdet.pipeline.cache import CachedScan
from adaptdet.pipeline.detection import describe_cuts
from adaptdet.pipeline.identity import RunIdentity
from adaptdet.pipeline.run_directory import (
    COMPARISON_VIDEO_FILE,
    CONFIG_FILE,
    METRICS_FILE,
    claim_run_directory,
    find_run_directory,
    is_complete,
    list_output_files,
)
from adaptdet.pipeline.saved_config import format_saved_config
from adaptdet.pipeline.settings import Run
from adaptdet.pipeline.stages.baseline import scan_baseline
from adaptdet.pipeline.stages.evaluation import (
    compute_miss_rate_series,
    record_adapted,
    record_comparison,
    record_result,
    scan_adapted,
)
from adaptdet.pipeline.stages.preparation import PreparedRun, prepare_run
from adaptdet.pipeline.stages.reporting import build_metrics, build_report
from adaptdet.pipeline.stages.training import adapt_detector, save_adaptation
from adaptdet.pipeline.video_output import write_comparison_video
from adaptdet.progress import collect_timings, time_stage
from adaptdet.report.page import write_report
from adaptdet_runtime.files import get_cache_directory, write_text


def run_adaptation(run: Run, config: dict[str, Any]) -> tuple[Path, dict[str, Any]]:
    """Execute a run, or resume it. A complete run is not repeated.

    Args:
        run: the settings.
        config: `run` in its saved form.

    Returns:
        The run directory, and the contents of its metrics.json.

    Raises:
        InputError: for invalid input, or if the output directory belongs to another run.
    """
    start_time = time.perf_counter()
    with collect_timings() as stage_seconds:
        with time_stage("open"):
            prepared = prepare_run(run)
            previous_identity = prepared.previous_run.identity if prepared.previous_run else None
            identity = RunIdentity.from_run(run, config, prepared.inputs, prepared.initial_detector, previous_identity)
        directory = Path(run.out).expanduser() if run.out else find_run_directory(identity)
        with claim_run_directory(directory, identity) as work_directory:
            if not is_complete(directory):
                (directory / METRICS_FILE).unlink(missing_ok=True)
                metrics = _run_stages(prepared, config, stage_seconds, directory, work_directory)
                metrics["seconds"] = stage_seconds
                metrics["total_seconds"] = time.perf_counter() - start_time
                metrics["files"] = list_output_files(directory)
                # Written last, because it marks the run as finished.
                write_text(directory / METRICS_FILE, json.dumps(metrics, indent=2))
            metrics = json.loads((directory / METRICS_FILE).read_bytes())
            if run.write_video and not (directory / COMPARISON_VIDEO_FILE).exists():
                video = mask_region(prepared.inputs.test, prepared.region)
                write_comparison_video(directory, video, metrics, prepared.baseline_detector.threshold)
    return directory, metrics


def _run_stages(
    prepared: PreparedRun,
    config: dict[str, Any],
    stage_seconds: dict[str, float],
    directory: Path,
    work_directory: Path,
) -> dict[str, Any]:
    """Write every output but metrics.json into `directory`, and return the metrics."""
    run = prepared.run
    inputs = prepared.inputs
    write_text(directory / CONFIG_FILE, format_saved_config(config))
    if run.scene.video is None and run.scene.labels is None and inputs.labels:
        write_labels(directory / "labels.txt", inputs.labels)
    # Other runs can reuse the initial detector's scans. The remaining scans only serve to resume this run.
    initial_scan = CachedScan(get_cache_directory() / "scans" if run.cache else work_directory, run.reader)
    test_scan = CachedScan(work_directory, run.reader)

    with time_stage("choose frames"):
        selection = select_training_frames(inputs.training, prepared.frame_budget)
    adaptation = adapt_detector(prepared, run.method, selection, initial_scan, work_directory / "adaptation")
    save_adaptation(adaptation, directory)

    with time_stage("generic scan"):
        coverage, detections = scan_baseline(prepared, adaptation, selection.frames, initial_scan)
    baseline = record_result(
        prepared, coverage, prepared.baseline_detector, detections, directory / "generic.txt", covers_all_frames=False
    )
    output = scan_adapted(prepared, coverage, adaptation.detector, baseline, test_scan)
    results = {"generic": baseline} | record_adapted(prepared, coverage, adaptation.detector, output, directory)
    adaptation = replace(adaptation, notes=[*adaptation.notes, *coverage.describe(), *describe_cuts(output.video)])

    for index, (name, method) in enumerate(run.compare.items()):
        detector = adaptation.detector
        if method != run.method:
            checkpoint_directory = work_directory / f"comparison {index}"
            detector = adapt_detector(prepared, method, selection, initial_scan, checkpoint_directory).detector
        results |= record_comparison(prepared, coverage, name, detector, test_scan, directory / "compare")
    series = compute_miss_rate_series(prepared, coverage, adaptation, results, test_scan)

    with time_stage("report"):
        report = build_report(prepared, coverage, adaptation, results, series, stage_seconds, config, directory)
        write_report(directory, report)
    return build_metrics(report, coverage, results, output.video.cuts, sum(initial_scan.cache_misses))
