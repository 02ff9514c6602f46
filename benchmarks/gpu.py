"""The CUDA path on a real GPU beside the host's CPU: speed, parity, the top kernels, and one run of each method."""

import json
import math
import os
import shutil
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch
from torch.profiler import ProfilerActivity, profile

import adaptdet
from adaptdet.boxes import compute_max_overlaps
from adaptdet.detectors.base import Detector
from adaptdet.io.datasets import locate
from adaptdet.io.video import Video
from adaptdet_runtime.errors import InputError
from benchmarks.measure import CORES, HYDRA, Options, measure_min_time, print_table, time_command
from benchmarks.splits import read_splits

SCENE = "scenes/PETS09-S2L2"
REFERENCE_DPM = "models/inriaperson_final.mat"
EXPERIMENTS = {"DPM": "pets_s2l2", "cascade": "boosted_s2l2"}
FRAME_COUNT = 64
PASS_SECONDS = 0.7
TOP_KERNEL_COUNT = 8

Models = dict[str, Path | str]


def run(options: Options) -> None:
    if not torch.cuda.is_available():
        raise InputError("PyTorch sees no GPU.")
    options = replace(options, work=options.work / "gpu")
    shutil.rmtree(options.work, ignore_errors=True)  # A finished run would be resumed, and not timed.
    options.work.mkdir()
    images = [frame.image for frame in adaptdet.open_video(locate(SCENE)).spread(2 if options.quick else FRAME_COUNT)]
    card = torch.cuda.get_device_name()
    generic: Models = {"generic DPM": locate(REFERENCE_DPM), "generic cascade": "cascade", "generic network": "net"}
    adapted: Models = {}
    scan_columns = "detector", f"{len(CORES)} cores", "GPU", "GPU, ADAPTDET_TRITON=0", "peak MB", "CPU's boxes found, %"
    run_columns = (
        "run",
        "device",
        "seconds",
        "with start-up",
        "miss rate before",
        "after",
        "with tracks",
        "slowest stages",
    )
    # The first table also compiles the kernels, so that the runs' times do not include that.
    print_table(f"Frames a second on {card}", scan_columns, _measure_scans(generic, images))
    print_table(f"One run of each method on {card}", run_columns, _measure_runs(options, adapted))
    print_table(f"Frames a second on {card}, after adaptation", scan_columns, _measure_scans(adapted, images))
    for name, model in generic.items():
        print_table(
            f"Top kernels of the {name}", ("kernel", "launches a batch", "µs a frame"), _profile_scan(model, images)
        )


def _repeat_frames(images: list[torch.Tensor], count: int) -> Video:
    return Video.from_function(lambda number: images[number % len(images)], count, 25, "frames", "frames")


def _measure_frame_rate(detector: Detector, images: list[torch.Tensor]) -> float:
    """Return the frames a second of `scan` from frames in memory, in the faster of two passes."""

    def measure_pass(count: int, repeats: int) -> float:
        return count / measure_min_time(
            lambda: detector.scan(_repeat_frames(images, count)), repeats, time.perf_counter
        )

    return measure_pass(math.ceil(PASS_SECONDS * measure_pass(len(images), 1) / len(images)) * len(images), 2)


def _measure_scans(models: Models, images: list[torch.Tensor]) -> Iterator[tuple]:
    video = _repeat_frames(images, len(images))
    for name, model in models.items():
        detector = adaptdet.load(model)
        expected = detector.scan(video).above(detector.threshold)
        cpu_rate = _measure_frame_rate(detector, images)
        detector.to("cuda")
        torch.cuda.reset_peak_memory_stats()
        gpu_rate = _measure_frame_rate(detector, images)
        megabytes = torch.cuda.max_memory_allocated() / 1e6
        matched_fraction = float((compute_max_overlaps(expected, detector.scan(video)) > 0.8).float().mean())
        with patch.dict(os.environ, ADAPTDET_TRITON="0"):
            torch_rate = _measure_frame_rate(detector, images)
        torch.cuda.empty_cache()
        yield name, cpu_rate, gpu_rate, torch_rate, megabytes, 100 * matched_fraction


def _measure_runs(options: Options, adapted: Models) -> Iterator[tuple]:
    """Yield a row for each run, and add the models that the GPU adapted to `adapted`."""
    for name, experiment in EXPERIMENTS.items():
        for device in ("cpu", "cuda"):
            directory = options.work / f"{experiment}-{device}"
            settings = [f"+experiment={experiment}", f"device={device}", "cache=false", f"out='{directory}'"]
            settings += ['scene.frames="1:12"'] if options.quick else []
            cost = time_command(*HYDRA, *settings, cores=len(CORES))
            yield _describe_run(f"`+experiment={experiment}`", device, directory, cost.seconds)
        adapted[f"adapted {name}"] = directory
    is_offline = os.environ.get("ADAPTDET_OFFLINE") == "1"
    directory = read_splits()["crowd"].adapt(options, 0, "device=cuda", offline=is_offline, cores=len(CORES))
    teacher = json.loads((directory / "metrics.json").read_text())["method"]["teacher"]
    seconds = json.loads((directory / "cost.json").read_text())["seconds"]
    yield _describe_run(f"default, taught by {teacher}", "cuda", directory, seconds)
    adapted["adapted network"] = directory


def _describe_run(name: str, device: str, directory: Path, process_seconds: float) -> tuple:
    metrics = json.loads((directory / "metrics.json").read_text())
    miss_rates = (metrics["results"][result]["miss_rate"] for result in ("generic", "adapted", "tracks"))
    slowest = sorted(metrics["seconds"].items(), key=lambda stage: -stage[1])[:5]
    stages = ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in slowest)
    return name, device, metrics["total_seconds"], process_seconds, *miss_rates, stages


def _profile_scan(model: Path | str, images: list[torch.Tensor]) -> Iterator[tuple]:
    detector = adaptdet.load(model).to("cuda")
    batch = _repeat_frames(images, detector.max_batch_frames)
    detector.scan(batch)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        detector.scan(batch)
    events = [event for event in profiler.key_averages() if event.self_device_time_total]
    events.sort(key=lambda event: -event.self_device_time_total)
    for event in events[:TOP_KERNEL_COUNT]:
        yield event.key[:60], event.count, event.self_device_time_total / len(batch)
    yield (
        "all",
        sum(event.count for event in events),
        sum(event.self_device_time_total for event in events) / len(batch),
    )
