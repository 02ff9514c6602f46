"""`adaptdet update`: to other weather, ten times in a row, and to remove a poster."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

import adaptdet
from adaptdet.copy_paste.cutouts import Cutout
from adaptdet.io.datasets import locate
from adaptdet_runtime.geometry import compute_iou
from adaptdet_runtime.video.writer import VideoWriter
from benchmarks.measure import ADAPTDET, Options, print_table, time_command
from benchmarks.retention import extract_labelled_people, paste_person
from benchmarks.splits import Split, read_splits

UPDATE_COUNT = 10
POSTER_HEIGHT = 125
POSTER_FOOT = np.array([170.0, 470])


def run(options: Options) -> None:
    """Print the tables of updates from new footage and from one correction."""
    columns = "model", "AP in sun (S2L2)", "AP in cloud (S2L1)", "replaced", "seconds"
    print_table("On the second halves, which none has seen", columns, _measure_weather_updates(options))
    columns = "model", "frames with a box on it", "recall"
    print_table("A life-size poster in the campus's later footage", columns, _measure_poster_correction(options))


def _run_update(directory: Path, output_name: str, *arguments: str | Path) -> Path:
    """Update the run in `directory` into its sibling `output_name`, unless that is already finished."""
    output_directory = directory.with_name(output_name)
    if not (output_directory / "metrics.json").exists():
        time_command(*ADAPTDET, "update", directory, *arguments, "--out", output_directory)
    return output_directory


def _measure_weather_updates(options: Options) -> Iterator[tuple]:
    sunny = read_splits()["crowd"]
    cloudy = read_splits()["campus"]

    def score_run(name: str, directory: Path) -> tuple:
        metrics = json.loads((directory / "metrics.json").read_text())
        precisions = (split.score_model(directory, options.work)["average_precision"] for split in (sunny, cloudy))
        return name, *precisions, metrics["method"].get("replaced"), metrics["total_seconds"]

    yield score_run("adapted in sun", sunny.adapt(options))
    directory = cloudy.adapt(options)
    yield score_run("adapted in cloud", directory)
    directory = _run_update(directory, "updated", locate(sunny.adapt_on), "--frames", sunny.adapt_frames)
    yield score_run("...and updated in sun", directory)
    for index in range(1 if options.quick else UPDATE_COUNT):
        split = sunny if index % 2 else cloudy
        first_frame = 1 + 30 * (index // 2)
        frame_range = f"{first_frame}:{first_frame + 89}"
        directory = _run_update(directory, f"updated-{index + 1}", locate(split.adapt_on), "--frames", frame_range)
        yield score_run(f"update {index + 1}, on 90 frames of {split.name}", directory)


def _write_poster_video(split: Split, options: Options) -> tuple[Path, torch.Tensor]:
    """Return the path of the split's whole video with a poster pasted in, and the poster's box."""
    video_path = options.work / "poster.mp4"
    box_path = options.work / "poster-box.json"
    if not box_path.exists():
        video = split.test_video
        first_image = next(iter(video)).image.numpy()
        cutouts = extract_labelled_people(read_splits()["entrance"], 1 if options.quick else 8)
        cutout = cutouts[0] if options.quick else _select_highest_scoring(cutouts, first_image)
        with VideoWriter(video_path, video.fps) as writer:
            for frame_number, frame_image in video.select(range(video.length)):
                image, box = paste_person(frame_image.numpy(), cutout, POSTER_FOOT, POSTER_HEIGHT)
                writer.add(image, frame_number / video.fps)
        box_path.write_text(json.dumps(box.tolist()))
    return video_path, torch.tensor(json.loads(box_path.read_text()))


def _select_highest_scoring(cutouts: list[Cutout], background: np.ndarray) -> Cutout:
    """Return the cut-out that the teacher scores highest, because a run rejects a doubtful poster by itself."""
    teacher = adaptdet.load("detr", zoom=1.0)

    def score_cutout(cutout: Cutout) -> float:
        image, box = paste_person(background, cutout, POSTER_FOOT, POSTER_HEIGHT)
        detections = teacher.detect(image)
        return float(detections.scores[compute_iou(detections.boxes, box) > 0.5][:1].sum())

    return max(cutouts, key=score_cutout)


def _measure_poster_correction(options: Options) -> Iterator[tuple]:
    split = read_splits()["campus"]
    video_path, poster_box = _write_poster_video(split, options)
    directory = options.work / "poster"
    if not (directory / "metrics.json").exists():
        overrides = ["method.steps=2"] if options.quick else []
        time_command(*ADAPTDET, "adapt", video_path, "--frames", split.adapt_frames, "--out", directory, *overrides)
    corrections_path = options.work / "poster.json"
    corrections_path.write_text(
        json.dumps({"corrections": [{"frame": 1, "box": poster_box.tolist(), "person": False}]})
    )
    corrected_directory = _run_update(directory, "no-poster", "--corrections", corrections_path)
    for name, run_directory in (("as adapted", directory), ("after one answer", corrected_directory)):
        model = adaptdet.load(run_directory)
        detections = model.scan(adaptdet.open_video(video_path).select(split.test_video.numbers))
        reported = detections.above(model.threshold)
        poster_frames = reported.frames[compute_iou(reported.boxes, poster_box) > 0.3].unique()
        recall = split.score(detections, model.threshold, options.work)["recall"]
        yield name, f"{len(poster_frames)} of {len(split.test_video)}", recall
