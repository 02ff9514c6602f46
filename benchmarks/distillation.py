"""The default method on later footage: accuracy, the cost of adapting, and latency beside YOLO11n."""

import json
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch

import adaptdet
from adaptdet import Detections
from adaptdet.io.datasets import locate
from adaptdet_runtime import Model
from benchmarks import contenders, peers
from benchmarks.measure import Options, format_spread, measure_min_time, print_table, run_isolated
from benchmarks.splits import Split, select_splits

TIMED_FRAME_COUNT = 20
YOLO_THRESHOLD = 0.25


def run(options: Options) -> None:
    """Print the tables of accuracy and of latency."""
    columns = "split", "YOLO11n AP", "AP", "F1 at its threshold", "best F1", "adapting, s", "peak MB"
    rows = (_measure_accuracy(split, options) for split in select_splits(options))
    print_table(f"Later footage, {options.seeds} seeds", columns, rows)
    columns = "split", "network's input", "YOLO11n, ms", "`Model.detect`, ms", "times as fast", "`Detector.detect`, ms"
    print_table("One core, from a decoded frame to boxes", columns, _measure_latencies(options))


def score_seeds(split: Split, options: Options, offline: bool = False) -> list[str]:
    """Return AP, F1 at the model's threshold and the best F1, each formatted as its mean and range over the seeds."""
    directories = [split.adapt(options, seed, offline=offline) for seed in range(options.seeds)]
    results = [split.score_model(directory, options.work) for directory in directories]
    return [format_spread([result[name] for result in results]) for name in ("average_precision", "f1", "best_f1")]


def compute_yolo_detections(split: Split, options: Options) -> Detections:
    """Return YOLO11n's detections in the later footage. They are cached, because they take minutes."""
    path = options.work / f"yolo11n-{split.name}{'-quick' if options.quick else ''}.txt"
    if not path.exists():
        detect = peers.load_yolo11n(locate(peers.YOLO11N_PATH))
        video = split.test_video.spread(3) if options.quick else split.test_video
        detections = (
            Detections.of(*map(torch.from_numpy, detect(image.numpy(), 0.001)), frame_number)
            for frame_number, image in video
        )
        adaptdet.write_detections(path, Detections.cat(detections))
    return adaptdet.read_detections(path)


def _measure_accuracy(split: Split, options: Options) -> tuple:
    cost = json.loads((split.adapt(options) / "cost.json").read_text())
    yolo_ap = split.score(compute_yolo_detections(split, options), YOLO_THRESHOLD, options.work)["average_precision"]
    return split.name, yolo_ap, *score_seeds(split, options), round(cost["seconds"]), round(cost["megabytes"])


def _measure_latencies(options: Options) -> Iterator[tuple]:
    speedups = []
    for split in select_splits(options):
        directory = split.adapt(options)
        frames_path = contenders.save_frames(split.test_video, TIMED_FRAME_COUNT, options)
        yolo_ms, runtime_ms, package_ms = run_isolated(
            _time_detectors, directory, frames_path, locate(peers.YOLO11N_PATH)
        )
        decoding = adaptdet.load(directory).make_decoding()
        width, height = decoding.compute_input_size(split.test_video.width, split.test_video.height)
        speedups.append(yolo_ms / runtime_ms)
        yield split.name, f"{width}×{height}", yolo_ms, runtime_ms, speedups[-1], package_ms
    yield "geometric mean", None, None, None, statistics.geometric_mean(speedups), None


def _time_detectors(directory: Path, frames_path: Path, yolo_path: Path) -> list[float]:
    """Return the milliseconds per frame of YOLO11n, the runtime and the package, each at its own threshold."""
    images = np.load(frames_path)

    def time_detector(detect: Callable) -> float:
        return 1000 * measure_min_time(lambda: [detect(image) for image in images]) / len(images)

    detectors = peers.load_yolo11n(yolo_path), Model.load(directory).detect, adaptdet.load(directory).detect
    return [time_detector(detect) for detect in detectors]
