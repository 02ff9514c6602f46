"""Time and peak memory against a video's length. A short clip is encoded once, and repeated by copying its packets.

python benchmarks/long_video.py ratios CLIP --size 320x240 --minutes 1 method=boosted
python benchmarks/long_video.py hour CLIP
python benchmarks/long_video.py make CLIP --video hour.mp4
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from fractions import Fraction
from itertools import count
from pathlib import Path

import av

FPS = 25
KEY_FRAME_EVERY = 50
FINAL_PASS = ("adapted scan", "final tracks")


def encode_clip(source: Path, path: Path, width: int, height: int) -> None:
    """The source's frames at another size, repeated or left out so that they keep their speed at FPS."""
    with av.open(str(source)) as parsed, av.open(str(path), "w") as generated_path:
        stream = generated_path.add_stream("libx264", FPS, options={"preset": "veryfast", "g": str(KEY_FRAME_EVERY)})
        stream.codec_context.width = width
        stream.codec_context.height = height
        step = FPS / (parsed.streams.video[0].guessed_rate or FPS)
        for position, frame in enumerate(parsed.decode(video=0)):
            frame = frame.reformat(width, height, "yuv420p")
            for number in range(math.ceil(position * step), math.ceil((position + 1) * step)):
                frame.pts = number
                frame.time_base = Fraction(1, FPS)
                frame.pict_type = av.video.frame.PictureType.NONE
                generated_path.mux(stream.encode(frame))
        generated_path.mux(stream.encode())


def repeat_clip(clip: Path, path: Path, frames: int) -> None:
    """The clip over and over, up to the first key frame after that many frames."""
    with av.open(str(clip)) as parsed, av.open(str(path), "w") as generated_path:
        source = parsed.streams.video[0]
        stream = generated_path.add_stream_from_template(source)
        duration = source.duration
        written = 0
        for repetition in count():
            parsed.seek(0)
            for packet in (packet for packet in parsed.demux(source) if packet.size):
                if written >= frames and packet.is_keyframe:
                    return
                packet.pts = packet.pts + repetition * duration
                packet.dts = packet.dts + repetition * duration
                packet.stream = stream
                generated_path.mux(packet)
                written += 1


def measure_run(*arguments: object) -> tuple[float, float]:
    """The seconds and the peak resident megabytes of one adaptdet command."""
    start = time.perf_counter()
    command = [sys.executable, "-c", "from adaptdet.cli import main; main()", *map(str, arguments)]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"adaptdet {arguments[0]} failed.")
    seconds = time.perf_counter() - start
    print(f"{arguments[0]} {Path(str(arguments[1])).name}: {seconds:.1f} s, ", end="")
    print(f"{usage.ru_utime + usage.ru_stime:.1f} s of CPU, {usage.ru_maxrss / 1024:.0f} MB", flush=True)
    return seconds, usage.ru_maxrss / 1024


def print_ratios(clip: Path, directory: Path, frames: int, settings: list[str]) -> None:
    measured = []
    for length in (frames, 10 * frames):
        video = directory / f"{length}.mp4"
        run = directory / f"run{length}"
        repeat_clip(clip, video, length)
        adapting = measure_run("adapt", video, "--out", run, "cache=false", *settings)
        model = directory / f"run{frames}" / "model.safetensors"
        measured.append(
            (adapting, measure_run("detect", video, "--model", model, "--tracks", "--out", directory / "d.txt"))
        )
    for name, short, long in zip(("adapt", "detect --tracks"), *measured, strict=True):
        print(f"{name}, ten times as long: {long[0] / short[0]:.2f} x the time, {long[1] / short[1]:.2f} x the memory")


def print_hour_costs(video: Path, run: Path, settings: list[str]) -> None:
    measure_run("adapt", video, "--out", run, "cache=false", *settings)
    metrics = json.loads((run / "metrics.json").read_bytes())
    final = sum(metrics["seconds"][stage] for stage in FINAL_PASS)
    print({stage: round(seconds, 1) for stage, seconds in metrics["seconds"].items()})
    print(f"All but the final pass: {(metrics['total_seconds'] - final) / 60:.1f} minutes")
    print(f"Final pass: {metrics['frames'] / final:.1f} frames a second, of a video that plays at {FPS}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=("ratios", "hour", "make"))
    parser.add_argument("clip", type=Path, help="a short video file of people")
    parser.add_argument("--size", default="1920x1080")
    parser.add_argument("--minutes", type=float, default=60, help="for ratios, of the shorter video")
    parser.add_argument("--video", type=Path, help="where to keep the long video; it is made unless it is there")
    options, settings = parser.parse_known_args()
    frames = math.ceil(options.minutes * 60 * FPS)
    if options.task == "make" and not options.video:
        parser.error("make needs --video")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        clip = directory / "clip.mp4"
        video = options.video or directory / "long.mp4"
        if options.task == "ratios" or not video.exists():
            encode_clip(options.clip, clip, *map(int, options.size.split("x")))
        if options.task == "ratios":
            print_ratios(clip, directory, frames, settings)
        elif not video.exists():
            repeat_clip(clip, video, frames)
        if options.task == "hour":
            print_hour_costs(video, directory / "run", settings)


if __name__ == "__main__":
    main()
