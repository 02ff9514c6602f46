"""The speed and memory of `adaptdet-watch`, beside YOLO11n in int8 with ByteTrack."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import av
import numpy as np

from benchmarks import history, peers
from benchmarks.measure import Options, get_peak_megabytes, limit_cores, print_table, run_isolated

WATCH = sys.executable, "-c", "from adaptdet_runtime.cli import main; main()"
LINE_POSITIONS = 0.3, 0.5, 0.7  # Fractions of the frame's width
FULL_HD = (1920, 1080)


def run(options: Options) -> None:
    print_table(
        "One core, from an H.264 file to events, in ms of CPU a frame",
        ("footage", "decoding", "YOLO11n int8 with ByteTrack", "watch", "times as fast", "over decoding"),
        _measure_speeds(options),
    )
    print_table("The process", ("figure", "value"), _measure_process(options))
    history.run(options)


def run_endurance(options: Options) -> None:
    """Repeat a small camera's clip, with someone in view for about a third of the time."""
    from benchmarks.long_video import repeat_clip
    from benchmarks.splits import read_splits

    split = read_splits()["office"]
    frame_count = 2000 if options.quick else 10**6
    images = (image.numpy() for _, image in split.training_video.select(range(750)))
    file = options.work / "million.mkv"
    repeat_clip(_encode_footage("office", images, (180, 120), 30, options), file, frame_count)
    shapes = ("--line=a=60,0,60,120", "--zone=b=70,0 180,0 180,120 70,120")
    peaks = {}  # By the fifth of the run
    with subprocess.Popen([*WATCH, file, "--model", split.adapt(options), *shapes], stdout=subprocess.PIPE) as process:
        for line in process.stdout:
            peaks[-(-json.loads(line)["frame"] * 5 // frame_count)] = get_peak_megabytes(process.pid)
    print_table(
        "Memory over a long run",
        ("frames", "peak MB"),
        ((f"{part * frame_count // 5:,}", peak) for part, peak in peaks.items() if part <= 5),
    )


def _encode_footage(
    name: str, images: Iterator[np.ndarray], size: tuple[int, int], fps: int, options: Options, b_frame_count: int = 3
) -> Path:
    path = options.work / f"{name}{'-quick' if options.quick else ''}.mp4"
    if not path.exists():
        with av.open(str(path), "w") as container:
            stream = container.add_stream(
                "libx264", fps, options={"preset": "veryfast", "g": "50", "bf": str(b_frame_count)}
            )
            stream.codec_context.width, stream.codec_context.height = size
            for image in islice(images, 20 if options.quick else None):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(image).reformat(*size, "yuv420p")))
            container.mux(stream.encode())
    return path


def _prepare_footage(options: Options) -> dict[str, tuple[Path, Path]]:
    """Return each file with its model. The large ones are stretched to 1920×1080."""
    # Imported here, so that the measured processes do not load PyTorch.
    from adaptdet.scene.background import Background
    from benchmarks.long_video import repeat_clip
    from benchmarks.splits import read_splits

    def iterate_empty_frames() -> Iterator[np.ndarray]:
        """Yield the background with a sensor's noise."""
        scene = Background.learn(splits["campus"].training_video).image.numpy()
        random = np.random.default_rng(0)
        for _ in range(400):
            yield (scene + 2 * random.standard_normal(scene.shape, np.float32)).clip(0, 255).astype(np.uint8)

    splits = read_splits()
    footage = {}
    for name in ("crowd", "campus"):
        run_directory = splits[name].adapt(options)
        models = {"768×576": run_directory, "1080p": _stretch_model(run_directory, options.work / f"{name}-1080p.onnx")}
        for label, size, fps in (("768×576", (768, 576), 7), ("1080p", FULL_HD, 10)):
            images = (image.numpy() for _, image in splits[name].test_video)
            footage[f"{name}, {label}"] = _encode_footage(f"{name}, {label}", images, size, fps, options), models[label]
    for label, b_frame_count in (("empty, 1080p", 3), ("empty, 1080p, no B-frames", 0)):
        clip = _encode_footage(label, iterate_empty_frames(), FULL_HD, 10, options, b_frame_count)
        file = clip.with_stem(f"{clip.stem}, repeated")
        repeat_clip(clip, file, 20 if options.quick else 1600)
        footage[label] = file, models["1080p"]
    return footage


def _stretch_model(run_directory: Path, path: Path) -> Path:
    """Save the model for its camera's frames stretched to 1080p. The network sees as many rows as before."""
    import adaptdet
    from adaptdet.detectors.net.export import save_for_runtime

    net = adaptdet.load(run_directory)
    factor = FULL_HD[1] / net.camera.size[1]
    net = net.with_settings(zoom=net.settings.zoom / factor, min_height=net.settings.min_height * factor)
    save_for_runtime(net.with_camera(net.camera.with_frame_size(*FULL_HD)), path)
    return path


def _measure_speeds(options: Options) -> Iterator[tuple]:
    from adaptdet.io.datasets import locate

    for name, (file, model) in _prepare_footage(options).items():
        rounds = [
            (
                run_isolated(_time_decoding, file),
                run_isolated(peers.measure_yolo11n_tracking, file, locate(peers.YOLO11N_PATH), 40),
                run_isolated(_time_watch, file, model),
            )
            for _ in range(options.seeds)
        ]
        decoding_ms, peer_ms, watch_ms = np.min(rounds, 0).tolist()
        yield name, decoding_ms, peer_ms, watch_ms, peer_ms / watch_ms, watch_ms / decoding_ms
        if name.endswith("1080p"):
            watch_ms = min(run_isolated(_time_watch, file, model, "--fps=25") for _ in range(options.seeds))
            yield (
                f"{name}, as 25 frames a second",
                decoding_ms,
                peer_ms,
                watch_ms,
                peer_ms / watch_ms,
                watch_ms / decoding_ms,
            )


def _time_decoding(file: Path) -> float:
    with av.open(str(file)) as container:
        start = time.process_time()
        frame_count = sum(1 for _ in container.decode(video=0))
    return 1000 * (time.process_time() - start) / frame_count


def _time_watch(file: Path, model: Path, *options: str) -> float:
    """Return the milliseconds a frame with three lines, including the start and all outputs, but not the imports."""
    from adaptdet_runtime import cli

    with av.open(str(file)) as container:
        frame_count = container.streams.video[0].frames
        codec = container.streams.video[0].codec_context
        lines = [f"--line={x}={x * codec.width},0,{x * codec.width},{codec.height}" for x in LINE_POSITIONS]
    with tempfile.TemporaryDirectory() as directory:
        arguments = [str(file), "--model", str(model), *lines, *options]
        cli.main([*arguments, "--frames", ":20", "--events", f"{directory}/imports.jsonl"])
        start = time.process_time()
        cli.main([*arguments, "--events", f"{directory}/events.jsonl"])
        return 1000 * (time.process_time() - start) / frame_count


def _measure_process(options: Options) -> Iterator[tuple]:
    file, model = _prepare_footage(options)["campus, 1080p"]
    yield "seconds from the start to the first event, 1080p", min(_time_first_event(file, model) for _ in range(5))
    yield "peak MB, one 1080p camera", _measure_peak_memory(file, model)


def _measure_peak_memory(file: Path, model: Path) -> float:
    with subprocess.Popen([*WATCH, file, "--model", model, "--heartbeat=1"], stdout=subprocess.PIPE) as process:
        return max(get_peak_megabytes(process.pid) for line in process.stdout if json.loads(line)["seconds"] < 30)


def _time_first_event(file: Path, model: Path) -> float:
    with limit_cores(1):
        start = time.perf_counter()
        with subprocess.Popen([*WATCH, file, "--model", model], stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            seconds = time.perf_counter() - start
            process.terminate()
    return seconds
