"""Coverage and width of the count check's 90% interval. The answers are simulated from the public labels.

The labelled footage lasts about a minute, so a day is built by resampling its stretches, with quiet ones between them.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

import adaptdet
from adaptdet.io.datasets import locate
from adaptdet_runtime import Line, Model
from adaptdet_runtime.counting.camera_counter import CameraCounter
from adaptdet_runtime.counting.events import count_trajectories
from adaptdet_runtime.counting.trajectories import Trajectories
from adaptdet_runtime.detection.motion_gate import GatedModel
from adaptdet_runtime.geometry import compute_sizes
from adaptdet_runtime.video.base import FramePixels
from adaptdet_runtime.web.checks.check import MIN_ANSWER_COUNT
from adaptdet_runtime.web.checks.estimate import estimate_true_count
from adaptdet_runtime.web.checks.sampling import Crossing, MotionProbe, Reservoir, Segment, Segmenter
from benchmarks.measure import Options, print_table
from benchmarks.splits import Split, select_splits

LINE_POSITIONS = (0.3, 0.5, 0.7)  # Of the frame's width
HIGH_THRESHOLD = 0.85  # Makes a counter that misses people, to test the interval around a large error too.
DAY_SECONDS = 4 * 3600
STRETCH_SECONDS = (10, 30)
MEAN_QUIET_SECONDS = 40
DRAW_COUNT = 100  # Per line


class Footage(NamedTuple):
    """One line's data. Crossings are (N, 2) seconds and columns, where column 0 is in and 1 is out."""

    times: np.ndarray
    motion: np.ndarray
    counted: np.ndarray
    labelled: np.ndarray


def run_checks(options: Options) -> None:
    columns = "split", "counter", "true error, %", "clips", "minutes", "coverage (by line), %", "median width, points"
    rows = (
        row
        for split in select_splits(options, ("crowd", "campus"))
        for row in simulate_checks(split.name, load_footage(split, options), options)
    )
    print_table("The 90% interval of a check, with answers simulated from the labels", columns, rows)


def load_footage(split: Split, options: Options) -> dict[str, list[Footage]]:
    """Each counter's footage for each line."""
    video = split.test_video
    size = video.width, video.height
    lines = [Line.parse(str(x), [x * size[0], 0, x * size[0], size[1]]) for x in LINE_POSITIONS]
    model = Model.load(split.adapt(options))
    gated_model = GatedModel(model)
    thresholds = {"adapted": model.threshold, f"threshold {HIGH_THRESHOLD}": HIGH_THRESHOLD}
    counters = {name: CameraCounter(lines, threshold=threshold) for name, threshold in thresholds.items()}
    probes = [MotionProbe(line, *size) for line in lines]
    pieces: dict[str, list[Trajectories]] = {name: [] for name in counters}
    motion = []
    for number, image in video:
        seconds = float(video.times[number])
        detections = gated_model.detect(FramePixels(image.numpy()), seconds)
        motion.append([probe.detect_motion(image.numpy()[..., 1]) for probe in probes])
        for name, counter in counters.items():
            pieces[name].append(counter.update(detections, seconds, number, size, gated_model.image).points)

    labels = adaptdet.read_labels(locate(split.test_on))
    rows = np.flatnonzero(np.isin(labels.frames, video.numbers))
    rows = rows[np.argsort(labels.frames.numpy()[rows], kind="stable")]
    boxes = labels.boxes.float().numpy()[rows]
    frames = labels.frames.numpy()[rows]
    feet = boxes[:, [0, 2]].mean(1), boxes[:, 3]
    times = np.asarray(video.times)
    truth = Trajectories(labels.tracks.numpy()[rows], times[frames], frames, *feet, compute_sizes(boxes), frames < 0)

    def list_crossings(points: Trajectories, line: Line) -> np.ndarray:
        events = count_trajectories(points, [line], [], size)[line.name]
        return np.column_stack([events["seconds"], events["sign"] < 0])

    footage = {}
    for name, counter in counters.items():
        points = Trajectories.concatenate([*pieces[name], counter.flush().points])
        footage[name] = [
            Footage(times[list(video.numbers)], flags, list_crossings(points, line), list_crossings(truth, line))
            for line, flags in zip(lines, np.transpose(motion), strict=True)
        ]
    return footage


def simulate_checks(split_name: str, footage: dict[str, list[Footage]], options: Options) -> Iterator[tuple]:
    """A row per counter for all the clips, and one for the fewest with which a check may be finished."""
    rng = np.random.default_rng(0)
    for counter_name, lines in footage.items():
        days = [_segment_day(_build_day(line, 600 if options.quick else DAY_SECONDS, rng)) for line in lines]
        true_errors = [100 * (sum(sum(segment.counts) for segment in day) / _count_true(day) - 1) for day in days]
        results: dict[int | None, list[tuple]] = {None: [], MIN_ANSWER_COUNT: []}
        for day, _ in product(days, range(2 if options.quick else DRAW_COUNT)):
            reservoir = Reservoir(rng)
            for segment in day:
                reservoir.add_segment(segment, lambda _: None)
            sample, threshold = reservoir.draw_sample()
            for clip_limit, draws in results.items():
                segments = [member.segment for member in sample[:clip_limit]]
                estimate = estimate_true_count(
                    sample, threshold, [day[segment] for segment in segments], reservoir.counts
                )
                _, low, high = estimate.compute_errors() or (0, 0, np.inf)
                is_covered = estimate.true_low <= _count_true(day) <= estimate.true_high
                draws.append(
                    (len(segments), sum(segment.duration for segment in segments) / 60, is_covered, high - low)
                )
        for draws in results.values():
            clip_counts, minutes, is_covered, widths = np.transpose(draws)
            line_coverages = 100 * is_covered.reshape(len(days), -1).mean(1)
            yield (
                *(split_name, counter_name, ", ".join(f"{error:+.1f}" for error in true_errors)),
                *(round(clip_counts.mean()), minutes.max()),
                f"{100 * is_covered.mean():.0f} ({', '.join(f'{value:.0f}' for value in line_coverages)})",
                100 * float(np.median(widths)),
            )


def _build_day(footage: Footage, seconds: float, rng: np.random.Generator) -> Footage:
    step = float(np.median(np.diff(footage.times)))
    parts = []
    day_time = 0.0
    while day_time < seconds:
        frame_count = min(round(rng.uniform(*STRETCH_SECONDS) / step), len(footage.times))
        first = rng.integers(len(footage.times) - frame_count + 1)
        start = footage.times[first]
        motion = np.append(
            footage.motion[first : first + frame_count],
            np.zeros(round(rng.exponential(MEAN_QUIET_SECONDS) / step), bool),
        )
        counted, labelled = (
            crossings[(crossings[:, 0] >= start) & (crossings[:, 0] < start + frame_count * step)]
            + (day_time - start, 0)
            for crossings in (footage.counted, footage.labelled)
        )
        parts.append((day_time + step * np.arange(len(motion)), motion, counted, labelled))
        day_time += step * len(motion)
    return Footage(*map(np.concatenate, zip(*parts, strict=True)))


def _segment_day(day: Footage) -> dict[Segment, tuple[int, int]]:
    """Each segment with its true counts in and out."""

    def select_crossings(crossings: np.ndarray, start: float, end: float) -> np.ndarray:
        return crossings[slice(*crossings[:, 0].searchsorted([start, end]))]

    def read_crossings(start: float, end: float) -> list[Crossing]:
        return [Crossing(time, "out" if column else "in") for time, column in select_crossings(day.counted, start, end)]

    segmenter = Segmenter(read_crossings)
    frames = zip(day.times.tolist(), day.motion.tolist(), strict=True)
    segments = [segment for frame in frames for segment in segmenter.add_frame(*frame)]
    true_counts = {}
    for segment in [*segments, *segmenter.flush()]:
        columns = select_crossings(day.labelled, segment.start, segment.end)[:, 1].tolist()
        true_counts[segment] = columns.count(0), columns.count(1)
    return true_counts


def _count_true(day: dict[Segment, tuple[int, int]]) -> int:
    return sum(map(sum, day.values()))
