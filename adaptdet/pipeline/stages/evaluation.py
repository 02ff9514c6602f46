"""Scan the test video with adapted detectors, write the detection files, and evaluate them."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from adaptdet.boxes import Detections
from adaptdet.detectors.base import Detector
from adaptdet.evaluation import Evaluation
from adaptdet.io.labels import write_detections
from adaptdet.io.track_summary import write_track_summary
from adaptdet.io.video import Video
from adaptdet.methods.base import Adaptation
from adaptdet.methods.distill.result import DistillAdaptation
from adaptdet.pipeline.cache import CachedScan
from adaptdet.pipeline.detection import compute_final_tracks
from adaptdet.pipeline.stages.baseline import Coverage
from adaptdet.pipeline.stages.preparation import PreparedRun
from adaptdet.progress import time_stage
from adaptdet.report.sections import Series


class TrackedScan(NamedTuple):
    """One detector's output on a video."""

    detections: Detections
    tracks: Detections
    video: Video  # With its scene cuts marked


@dataclass(frozen=True, eq=False)
class Result:
    """One detection file of a run, with its metrics."""

    detections: Detections  # In `Coverage.compared`
    threshold: float
    evaluation: Evaluation | None  # On `Coverage.scored`. None without labels.
    metrics: dict[str, float]  # Those of `evaluation`, and the boxes per frame
    all_frames_metrics: dict[str, float]  # On every labelled test frame. Empty unless those exceed `Coverage.scored`.
    is_shown: bool = True  # Whether the report shows it. metrics.json has every result.


def record_result(
    prepared: PreparedRun,
    coverage: Coverage,
    detector: Detector,
    detections: Detections,
    path: Path,
    covers_all_frames: bool,
) -> Result:
    """Write the `detections` of `detector` to `path` in MOT format, and evaluate them.

    `covers_all_frames` says whether they cover the whole test video, or only `coverage.compared`.
    """
    detections = detections.above(prepared.run.get_min_output_score(detector))
    write_detections(path, detections)
    evaluation = _evaluate(prepared, detections, coverage.scored)
    all_frames_metrics = {}
    if evaluation and covers_all_frames and coverage.compared is not coverage.test:
        full_evaluation = _evaluate(prepared, detections, coverage.test)
        if full_evaluation and full_evaluation.frames > evaluation.frames:
            all_frames_metrics = full_evaluation.figures()
    detections = detections.select_frames(coverage.compared.numbers)
    metrics = {"boxes_per_frame": len(detections.above(detector.threshold)) / len(coverage.compared)}
    if evaluation:
        metrics |= evaluation.figures()
    return Result(detections, detector.threshold, evaluation, metrics, all_frames_metrics)


def scan_adapted(
    prepared: PreparedRun, coverage: Coverage, detector: Detector, baseline: Result, scan: CachedScan
) -> TrackedScan:
    """Scan and track with the saved `detector`. A teacher that was not distilled reuses the `baseline` detections."""
    with time_stage("adapted scan"):
        if coverage.scans_all_frames:
            return _scan_and_track(prepared, detector, coverage.test, scan, "After adaptation")
        video = replace(coverage.compared, scene_cuts=())
        tracks = compute_final_tracks(baseline.detections, video, detector, prepared.run.tracks)
        return TrackedScan(baseline.detections, tracks, video)


def record_adapted(
    prepared: PreparedRun, coverage: Coverage, detector: Detector, output: TrackedScan, directory: Path
) -> dict[str, Result]:
    """Write adapted.txt, tracks.txt and tracks.people.csv into `directory`, and return the results by name."""
    covers_all = coverage.scans_all_frames
    adapted = record_result(prepared, coverage, detector, output.detections, directory / "adapted.txt", covers_all)
    tracks = record_result(prepared, coverage, detector, output.tracks, directory / "tracks.txt", covers_all)
    write_track_summary(directory / "tracks.people.csv", output.tracks, output.video.times, detector.threshold)
    with time_stage("evaluate"):
        confident_tracks = output.tracks.above(detector.threshold)
        identity_metrics = prepared.inputs.evaluate_identities(confident_tracks, output.video, prepared.min_height)
    if tracks.all_frames_metrics:
        tracks = replace(tracks, all_frames_metrics=tracks.all_frames_metrics | identity_metrics)
    else:
        tracks = replace(tracks, metrics=tracks.metrics | identity_metrics)
    return {"adapted": adapted, "tracks": tracks}


def record_comparison(
    prepared: PreparedRun, coverage: Coverage, name: str, detector: Detector, scan: CachedScan, directory: Path
) -> dict[str, Result]:
    """Scan with the `detector` of the comparison `name`, write its two files into `directory`, and return both."""
    with time_stage("comparison scans"):
        output = _scan_and_track(prepared, detector, coverage.test, scan, name)
    tracks_name = f"{name}, tracks"
    result = record_result(prepared, coverage, detector, output.detections, directory / f"{name}.txt", True)
    tracks = record_result(prepared, coverage, detector, output.tracks, directory / f"{tracks_name}.txt", True)
    return {name: result, tracks_name: replace(tracks, is_shown=False)}


def compute_miss_rate_series(
    prepared: PreparedRun, coverage: Coverage, adaptation: Adaptation, results: dict[str, Result], scan: CachedScan
) -> Series:
    """Compute the miss rate by outer loop (`score_rounds`) and by comparison (`compare_axis`), as far as requested."""
    run = prepared.run
    series: Series = {}
    if prepared.inputs.labels and run.score_rounds:
        lines: dict[str, list[tuple[float, float]]] = {"frame by frame": [], "with tracks": []}
        for loop, detector in enumerate([prepared.baseline_detector, *adaptation.rounds]):
            is_teacher = loop == 0 and isinstance(adaptation, DistillAdaptation)
            video = coverage.compared if is_teacher else coverage.test
            with time_stage("comparison scans"):
                output = _scan_and_track(prepared, detector, video, scan, f"Scoring loop {loop}")
            for points, detections in zip(lines.values(), (output.detections, output.tracks), strict=True):
                if evaluation := _evaluate(prepared, detections, coverage.scored):
                    points.append((loop, evaluation.figures()["miss_rate"]))
        series["outer loop"] = lines
    if prepared.inputs.labels and run.compare_axis:
        points = sorted((float(name), results[name].metrics["miss_rate"]) for name in run.compare)
        series[run.compare_axis] = {"frame by frame": points}
    return series


def _scan_and_track(
    prepared: PreparedRun, detector: Detector, video: Video, scan: CachedScan, description: str
) -> TrackedScan:
    detections, video, colours = scan.scan_for_tracking(detector, video, description)
    with time_stage("final tracks"):
        tracks = compute_final_tracks(detections, video, detector, prepared.run.tracks, colours)
    return TrackedScan(detections, tracks, video)


def _evaluate(prepared: PreparedRun, detections: Detections, frames: Video) -> Evaluation | None:
    with time_stage("evaluate"):
        return prepared.inputs.evaluate(detections, frames, prepared.min_height)
