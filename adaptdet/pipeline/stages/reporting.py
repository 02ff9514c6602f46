"""Assemble the contents of report.html and metrics.json. This stage writes no output itself."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from adaptdet.detectors.base import Detector
from adaptdet.evaluation import best_overlaps
from adaptdet.io.video import Video
from adaptdet.methods.base import Adaptation
from adaptdet.methods.boosted.result import BoostedAdaptation
from adaptdet.methods.distill.result import DistillAdaptation
from adaptdet.methods.selection import copy_to_device
from adaptdet.mining.redaction import mask_region
from adaptdet.parallel import open_deterministic_pool
from adaptdet.pipeline.inputs import RunInputs
from adaptdet.pipeline.saved_config import format_shareable_config
from adaptdet.pipeline.stages.baseline import Coverage
from adaptdet.pipeline.stages.evaluation import Result
from adaptdet.pipeline.stages.preparation import PreparedRun
from adaptdet.report.page import RunReport
from adaptdet.report.sections import Series

NETWORK_TIMING_CALLS = 9
DEFAULT_TIMING_CALLS = 2  # A DPM or a cascade takes much longer per frame.


def build_report(
    prepared: PreparedRun,
    coverage: Coverage,
    adaptation: Adaptation,
    results: dict[str, Result],
    series: Series,
    stage_seconds: dict[str, float],
    config: dict[str, Any],
    directory: Path,
) -> RunReport:
    """Collect what the report shows, with the excluded region masked and the config's directories removed.

    Args:
        prepared, coverage, adaptation, results, series: the outputs of the earlier stages.
        stage_seconds: the time of each stage so far.
        config: the run's settings in their saved form.
        directory: the run directory, for the commands that the report suggests.
    """
    inputs = prepared.inputs
    shown_results = {name: result for name, result in results.items() if result.is_shown}
    metrics = {name: result.metrics for name, result in results.items()}
    baseline_name = None
    call_count = DEFAULT_TIMING_CALLS
    if isinstance(adaptation, DistillAdaptation):
        baseline_name = "the earlier model" if prepared.previous_run else adaptation.distillation.teacher_name
        call_count = NETWORK_TIMING_CALLS
    return RunReport(
        title=inputs.test.name,
        video=mask_region(coverage.compared, prepared.region),
        results={name: result.detections for name, result in shown_results.items()},
        thresholds={name: result.threshold for name, result in shown_results.items()},
        evaluations={name: result.evaluation for name, result in shown_results.items() if result.evaluation},
        adaptation=adaptation,
        training_video=mask_region(inputs.training, prepared.region),
        series=series,
        overlaps=_compute_sample_overlaps(adaptation, inputs),
        stage_seconds=dict(stage_seconds),
        config_yaml=format_shareable_config(config),
        directory=directory,
        latency_ms=measure_frame_latency(adaptation.detector, inputs.test, call_count) if adaptation.adapted else None,
        stated_gains=[
            {"what": claim.what, "paper": claim.points, "here": claim.compute_gain(metrics)}
            for claim in prepared.run.stated
        ],
        baseline_name=baseline_name,
    )


def build_metrics(
    report: RunReport, coverage: Coverage, results: dict[str, Result], cuts: Sequence[int], scanned_frame_count: int
) -> dict[str, Any]:
    """Build metrics.json, except for the timings and the file list.

    Args:
        report, coverage, results: the outputs of the earlier stages.
        cuts: the 0-based frames at which the test video is discontinuous.
        scanned_frame_count: how many frames the initial detector scanned that were not in the cache.
    """
    adaptation = report.adaptation
    still_figures = adaptation.still_figures
    return {
        "video": coverage.test.name,
        "frames": len(coverage.test),
        "verdict": report.assessment.headline,
        "notes": adaptation.notes,
        "subset": next((evaluation.subset for evaluation in report.evaluations.values()), None),
        "results": {name: result.metrics for name, result in results.items()},
        "results_on_all_frames": {
            name: result.all_frames_metrics for name, result in results.items() if result.all_frames_metrics
        },
        "stated": report.stated_gains,
        "miss_rate_by": report.series,
        "mean_overlap": {name: float(overlaps.mean()) for name, overlaps in report.overlaps.items() if len(overlaps)},
        "method": adaptation.facts,
        "still_figures": [
            {"box": [round(coordinate) for coordinate in box], "kept": is_person}
            for box, is_person in zip(still_figures.boxes.tolist(), still_figures.is_person.tolist(), strict=True)
        ],
        "cuts": [cut + 1 for cut in cuts],
        "generic_frames": format_frame_ranges(coverage.compared),
        "generic_frames_scanned": scanned_frame_count,
    }


def measure_frame_latency(detector: Detector, video: Video, call_count: int) -> float:
    """Measure the milliseconds from a decoded frame to its boxes on one CPU core, as the best of `call_count` calls."""
    cpu = torch.device("cpu")
    detector = copy_to_device(detector, cpu)
    image = next(iter(video)).image
    durations = []
    with open_deterministic_pool(cpu):
        for _ in range(call_count):
            start_time = time.perf_counter()
            detector.detect(image)
            durations.append(time.perf_counter() - start_time)
    return 1000 * min(durations)


def format_frame_ranges(video: Video) -> list[str]:
    """Format the selected frames of `video` as FIRST:LAST:STEP ranges, counted from 1."""
    ranges: list[range] = []
    for number in video.numbers:
        if ranges and (len(ranges[-1]) == 1 or number == ranges[-1][-1] + ranges[-1].step):
            ranges[-1] = range(ranges[-1].start, number + 1, number - ranges[-1][-1])
        else:
            ranges.append(range(number, number + 1))
    return [f"{numbers.start + 1}:{numbers[-1] + 1}:{numbers.step}" for numbers in ranges]


def _compute_sample_overlaps(adaptation: Adaptation, inputs: RunInputs) -> dict[str, Tensor]:
    has_training_labels = inputs.training.clips == inputs.test.clips
    if not isinstance(adaptation, BoostedAdaptation) or inputs.labels is None or not has_training_labels:
        return {}
    return {name: best_overlaps(boxes, inputs.labels) for name, boxes in adaptation.sample_boxes.items()}
