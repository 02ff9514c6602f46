"""Crossings, occupancy and dwell against labelled tracks, beside YOLO11n with ByteTrack and supervision."""

import math
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from adaptdet_runtime import CameraCounter, Line, Model, Trajectories, Zone, count_trajectories
from adaptdet_runtime.detection.model import FrameDetections
from benchmarks import counting_peer
from benchmarks.counting_scenes import (
    DRAWN_SCENES,
    Scene,
    detect_with_model,
    detect_with_yolo,
    export_bundled_model,
    load_scene,
)
from benchmarks.counting_scores import (
    find_true_crossings,
    find_true_visits,
    make_lines,
    make_rectangle,
    score_crossings,
    score_visits,
)
from benchmarks.measure import Options, format_spread, measure_min_time, print_table
from benchmarks.splits import read_splits

MAX_SEED_COUNTS = {"crowd": 3, "campus": 3, "corridor": 1, "short": 1, "overhead": 1}  # Of the adapted models
SCENES = (*MAX_SEED_COUNTS, "front", *DRAWN_SCENES)
PEER_LINE_SCENES = "crowd", "campus"  # The others have too few crossings of the three lines to choose settings by.
LOW_FRAME_RATE = 2  # The upper limit
MAX_PHASE_COUNT = 4  # Of the ways to pick frames at the low rate, whose results are pooled
COLUMNS = (
    "scene",
    "frames a second",
    "counter",
    "three lines: true crossings",
    "F1",
    "count error",
    "all lines: true crossings",
    "F1",
    "count error",
    "true visits",
    "occupancy error",
    "error in visits",
    "error in mean dwell",
)


class Truth(NamedTuple):
    """A scene's shapes, and their counts by the labels."""

    lines: dict[str, np.ndarray]
    three_lines: dict[str, np.ndarray]
    polygon: np.ndarray
    crossings: dict[tuple[str, str], list[float]]
    visits: np.ndarray


def run(options: Options) -> None:
    names = [name for name in SCENES if name in options.splits] or SCENES
    rows = (row for name in names[: 1 if options.quick else None] for row in _score_scene(name, options))
    print_table("Counts against the labels, in percent", COLUMNS, rows)
    print_table("The cost of counting, on one core", ("work", "time"), _measure_costs(options))


def _score_scene(name: str, options: Options) -> Iterator[tuple]:
    scene = load_scene(name, options)
    groups = make_lines(*scene.frame_size)
    lines = {line: ends for group in groups.values() for line, ends in group.items()}
    polygon = make_rectangle(*scene.frame_size)
    crossings = find_true_crossings(scene.labels, lines)
    truth = Truth(lines, groups["three"], polygon, crossings, find_true_visits(scene.labels, polygon))
    three_count, all_count = (int(score_crossings({}, crossings, names)[2]) for names in (groups["three"], lines))
    seeds = range(min(options.seeds, MAX_SEED_COUNTS.get(name, 0)))
    models = {
        "adapted model": {str(seed): Model.load(read_splits()[name].adapt(options, seed)) for seed in seeds},
        "bundled `net`": {"net": Model.load(export_bundled_model(options))},
    }
    frame_rate = 1 / np.median(np.diff(scene.seconds))
    for step in (1, math.ceil(frame_rate / LOW_FRAME_RATE - 1e-6)):
        phases = [slice(start, None, step) for start in range(0, step, -(-step // MAX_PHASE_COUNT))]
        results = {
            counter: [_score_model(scene, truth, label, model, phases, options) for label, model in variants.items()]
            for counter, variants in models.items()
            if variants
        }
        if seeds:
            results["peer"] = [_score_peer(scene, truth, phases, options)]
        for counter, figures in results.items():
            cells = ["" if np.isnan(values).any() else format_spread(values) for values in np.transpose(figures)]
            crossing_cells = three_count, *cells[:2], all_count, *cells[2:4]
            yield name, f"{frame_rate / step:.2g}", counter, *crossing_cells, len(truth.visits), *cells[4:]


def _track_scene(scene: Scene, detections: list[FrameDetections], threshold: float, frames: slice) -> Trajectories:
    counter = CameraCounter(threshold=threshold)
    pieces = [
        counter.update(detections[index], scene.seconds[index], index, scene.frame_size, scene.images[index]).points
        for index in range(len(detections))[frames]
    ]
    return Trajectories.concatenate([*pieces, counter.flush().points])


def _score_model(
    scene: Scene, truth: Truth, label: str, model: Model, phases: list[slice], options: Options
) -> list[float]:
    detections = detect_with_model(scene, label, model, options)
    lines = [Line.parse(name, ends) for name, ends in truth.lines.items()]
    totals = np.zeros((2, 3))
    visit_errors = []
    for frames in phases:
        trajectories = _track_scene(scene, detections, model.threshold, frames)
        events = count_trajectories(trajectories, lines, [Zone("zone", truth.polygon)], scene.frame_size)
        crossings = {
            (name, direction): events[name]["seconds"][events[name]["sign"] == sign].tolist()
            for name in truth.lines
            for direction, sign in (("in", 1), ("out", -1))
        }
        totals += [score_crossings(crossings, truth.crossings, names) for names in (truth.three_lines, truth.lines)]
        exits = events["zone"][events["zone"]["sign"] < 0]
        visits = np.column_stack([exits["seconds"] - exits["dwell"], exits["seconds"]])
        visit_errors.append(score_visits(visits, truth.visits, scene.seconds))
    return [*_summarise_crossings(totals[0]), *_summarise_crossings(totals[1]), *np.mean(visit_errors, 0)]


def _score_peer(scene: Scene, truth: Truth, phases: list[slice], options: Options) -> list[float]:
    """Return the figures of the settings with the best F1, and of those with the least sum of errors in the zone."""
    detections = detect_with_yolo(scene, options)
    lines = truth.three_lines if scene.name in PEER_LINE_SCENES else {}
    totals = []
    visit_errors = []
    for frames in phases:
        for tracked_frames in counting_peer.iterate_tracker_settings(detections[frames], scene.seconds[frames]):
            for crossings in counting_peer.iterate_crossings(tracked_frames, lines):
                totals.append(score_crossings(crossings, truth.crossings, lines))
            for visits in counting_peer.iterate_visits(tracked_frames, truth.polygon, scene.labels.anchor):
                visit_errors.append(score_visits(visits, truth.visits, scene.seconds))
    crossing_figures = max(map(_summarise_crossings, np.reshape(totals, (len(phases), -1, 3)).sum(0)))
    zone_figures = min(np.reshape(visit_errors, (len(phases), -1, 3)).mean(0), key=lambda errors: np.abs(errors).sum())
    return [*crossing_figures, np.nan, np.nan, *zone_figures]


def _summarise_crossings(totals: np.ndarray) -> tuple[float, float]:
    """Return the F1 and the signed count error in percent, or NaN if there is no true crossing."""
    match_count, actual_count, true_count = totals
    if not true_count:
        return np.nan, np.nan
    return 200 * match_count / (actual_count + true_count), 100 * (actual_count / true_count - 1)


def _measure_costs(options: Options) -> Iterator[tuple[str, str]]:
    for name in ("campus", "crowd")[options.quick :]:
        scene = load_scene(name, options)
        model = Model.load(read_splits()[name].adapt(options))
        detections = detect_with_model(scene, "0", model, options)
        images = scene.images
        start = time.process_time()
        for image in images:
            model.detect(image)
        yield f"{name}: detection, a frame", f"{1000 * (time.process_time() - start) / len(images):.1f} ms"
        start = time.process_time()
        trajectories = _track_scene(scene, detections, model.threshold, slice(None))
        yield f"{name}: tracking, a frame", f"{1000 * (time.process_time() - start) / len(images):.1f} ms"

    track_count = len(np.unique(trajectories.track))
    repeat_count = (500 if options.quick else 500_000) // track_count
    history = trajectories.sort_by_track()[np.tile(np.arange(len(trajectories)), repeat_count)]
    copy_indices = np.repeat(np.arange(repeat_count), len(trajectories))
    history.track[:] += copy_indices * trajectories.track.max()
    history.seconds[:] += copy_indices * np.ptp(scene.seconds)
    description = f"{repeat_count * track_count:,} stored trajectories of {len(history) / 1e6:.0f} million points"
    line = Line.parse("line", make_lines(*scene.frame_size)["three"]["three1"])
    zone = Zone("zone", make_rectangle(*scene.frame_size))
    line_seconds = measure_min_time(lambda: count_trajectories(history, [line], [], scene.frame_size), 1)
    yield f"a line over {description}", f"{line_seconds:.1f} s"
    zone_seconds = measure_min_time(lambda: count_trajectories(history, [], [zone], scene.frame_size), 1)
    yield "a zone over the same", f"{zone_seconds:.1f} s"
