"""Frames, adapted models, and the time that a detector or a peer takes on them."""

import math
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import adaptdet
from adaptdet.io.datasets import locate
from adaptdet.io.video import Video
from benchmarks import peers
from benchmarks.measure import ADAPTDET, Cost, Options, get_peak_megabytes, measure_min_time, run_isolated, time_command

CROWD = "PETS09-S2L2"
REFERENCE_DPM = "models/inriaperson_final.mat"
METHODS = {"dpm": "structural", "cascade": "boosted", "net": "distill"}
PEERS = {"dpm": "OpenCV DPM", "cascade": "OpenCV HOG", "net": "YOLOX-nano"}


def open_scene(name: str = CROWD) -> Video:
    return adaptdet.open_video(locate(f"scenes/{name}"))


def save_frames(video: Video, count: int, options: Options) -> Path:
    """A file of decoded frames, spread over the video."""
    path = options.work / "frames.npy"
    np.save(path, np.stack([frame.image.numpy() for frame in video.spread(count)]))
    return path


def load_generic(kind: str) -> Path | str:
    """The DPM has the same weights as its peer."""
    return locate(REFERENCE_DPM) if kind == "dpm" else kind


def get_adapted_model(kind: str, options: Options) -> Path:
    """A model adapted to the crowd. The first call takes minutes, unless the model was given."""
    path = options.models.get(kind, options.work / f"{kind}.safetensors")
    if kind not in options.models and not path.exists():
        settings = {"dpm": [f"weights={load_generic('dpm')}"], "cascade": [], "net": ["method.keep=network"]}[kind]
        with tempfile.TemporaryDirectory() as out:
            time_command(
                *ADAPTDET, "adapt", locate(f"scenes/{CROWD}"), "--out", out, f"method={METHODS[kind]}", *settings
            )
            shutil.move(Path(out, "model.safetensors"), path)
    return path


def time_stream(model: Path | str, frames: Path, seconds: float, device: str = "cpu") -> Cost:
    """A frame's share of `stream`, down to the floor, over frames in memory: the fastest of three passes.

    A pass repeats the frames to last about `seconds`. One core counts CPU time, and anything else wall time.
    """
    detector = adaptdet.load(model).to(device)
    images = torch.from_numpy(np.load(frames))
    clock = time.process_time if torch.get_num_threads() == 1 and device == "cpu" else time.perf_counter

    def each(count: int, repeats: int) -> float:
        video = Video.from_function(lambda number: images[number % len(images)], count, 25, "frames", "frames")
        return measure_min_time(lambda: detector.scan(video), repeats, clock) / count

    rounds = math.ceil(seconds / each(min(len(images), 3), 1) / len(images))
    return Cost(each(rounds * len(images), 3), get_peak_megabytes())


def time_detector(model: Path | str, frames: Path, options: Options, cores: int = 1) -> Cost:
    return run_isolated(time_stream, model, frames, 0.01 if options.quick else 0.8, cores=cores)


def time_peer(kind: str, frames: Path) -> Cost | str:
    """Its cost, or what it lacks."""
    try:
        if kind == "cascade":
            return run_isolated(peers.measure_opencv_hog, frames)
        run, model = {
            "dpm": (peers.measure_opencv_dpm, "inriaperson.xml"),
            "net": (peers.measure_yolox_nano, "yolox_nano.onnx"),
        }[kind]
        return run_isolated(run, frames, locate(f"models/{model}"))
    except (peers.MissingPeerError, adaptdet.InputError) as error:
        return f"needs {error}"
