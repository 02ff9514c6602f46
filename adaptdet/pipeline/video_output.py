"""Draw detections into MP4 files."""

from pathlib import Path
from typing import Any

from adaptdet.boxes import Detections
from adaptdet.detectors.loader import load
from adaptdet.io.labels import read_detections
from adaptdet.io.movie import write_movie
from adaptdet.io.video import Video
from adaptdet.mining.links import Clock
from adaptdet.pipeline.inputs import parse_frame_range
from adaptdet.pipeline.run_directory import COMPARISON_VIDEO_FILE, WEIGHTS_FILE
from adaptdet.progress import track_progress
from adaptdet.report.drawing import draw_frames
from adaptdet_runtime.files import replace_output
from adaptdet_runtime.outputs.drawing import draw_people
from adaptdet_runtime.video.writer import VideoWriter


def write_comparison_video(directory: Path, video: Video, metrics: dict[str, Any], baseline_threshold: float) -> None:
    """Write before_after.mp4 from a finished run's files, so that it can also be requested later.

    Args:
        directory: the run directory.
        video: the test video, with any excluded region masked.
        metrics: the run's metrics.json, which lists the frames that both detectors scanned.
        baseline_threshold: the threshold for generic.txt. adapted.txt uses that of the saved model.
    """
    frame_ranges = [parse_frame_range(text, range(video.length)) for text in metrics["generic_frames"]]
    video = video.select(number for frame_range in frame_ranges for number in frame_range)
    results = {
        "before": read_detections(directory / "generic.txt").above(baseline_threshold),
        "after": read_detections(directory / "adapted.txt").above(load(directory / WEIGHTS_FILE).threshold),
    }
    write_movie(directory / COMPARISON_VIDEO_FILE, draw_frames(video, results), 1 / Clock.of(video).frame_interval)


def write_annotated_video(path: Path, video: Video, detections: Detections) -> None:
    """Write `video` to `path` with its boxes and track numbers, keeping the frames' timestamps."""
    rows_by_frame = dict(detections.group_by_frame())
    fps = 1 / Clock.of(video).frame_interval
    with replace_output(path) as temporary_path, VideoWriter(temporary_path, fps) as writer:
        for number, image in track_progress(video, "Drawing"):
            frame_detections = detections[rows_by_frame.get(number, slice(0))]
            canvas = image.numpy().copy()
            draw_people(canvas, frame_detections.boxes.numpy(), frame_detections.tracks.numpy() + 1)
            writer.add(canvas, video.times[number] - video.times[video.numbers[0]])
