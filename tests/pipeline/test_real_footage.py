"""Whole commands on footage that is long, cut, partly excluded or empty, and on the benchmarks' file layouts."""

import io
import json
import struct

import numpy as np
import pytest
import scipy.io
import torch
from PIL import Image
from pycocotools.coco import COCO
from support import PRIORS_ONLY, encode_video, read_images, run_command, run_rejected_command

from adaptdet import config, load, open_video, read_detections, read_labels
from adaptdet.boxes import set_aspect_ratio
from adaptdet.demo import small_scene
from adaptdet.io.labels import Labels, write_labels
from adaptdet.pipeline import adaptation
from adaptdet.pipeline.inputs import parse_frame_range
from adaptdet.scene.region import Region
from adaptdet_runtime.geometry import compute_iou

MOST_CROWDED_VIDEOS = [
    f"set{name}" for name in ("07/V000", "10/V011", "07/V011", "07/V010", "07/V005", "09/V006", "10/V009", "06/V002")
]
EXCLUDED_POLYGON = "0,0 50,0 50,180 0,180"


@pytest.fixture(scope="module")
def scene():
    return small_scene(seconds=12)


@pytest.fixture(scope="module")
def images(scene):
    return read_images(scene.video)


@pytest.fixture(scope="module")
def long_run(scene, images, tmp_path_factory):
    """The directory of a run on 120 labelled frames and then 25 of another view, with a budget of 80 frames."""
    directory = tmp_path_factory.mktemp("long")
    video = encode_video(directory / "a, b.mp4", [*images, *(image.flip(1) for image in images[:25])])
    people = scene.people
    write_labels(directory / "gt.txt", Labels(people.boxes, people.frames, people.tracks, scene.visibility < 0.65))
    options = ["--labels", directory / "gt.txt", "--exclude", EXCLUDED_POLYGON, "max_frames=80"]
    run_command("adapt", video, "--out", directory / "run", *options, *PRIORS_ONLY)
    return directory / "run"


def read_metrics(directory):
    return json.loads((directory / "metrics.json").read_bytes())


def read_frame_numbers(path):
    return set(read_detections(path).frames.tolist())


def test_baseline_is_scanned_and_compared_on_frame_sample(long_run):
    metrics = read_metrics(long_run)
    compared_frames = {number for text in metrics["generic_frames"] for number in parse_frame_range(text, range(145))}
    mined_frames = read_frame_numbers(long_run / "mined.txt")
    assert mined_frames <= read_frame_numbers(long_run / "generic.txt") <= compared_frames < set(range(120))
    assert len(mined_frames) <= 80
    assert max(read_frame_numbers(long_run / "adapted.txt")) == 144
    assert [result["frames"] for result in metrics["results"].values()] == [80] * 3
    assert metrics["results_on_all_frames"]["tracks"]["frames"] == 120
    assert metrics["results_on_all_frames"]["tracks"]["idf1"] > 50
    assert any("cover them all" in note for note in metrics["notes"])


def test_cut_is_reported_and_ends_all_tracks(long_run):
    tracks = read_detections(long_run / "tracks.txt")
    assert read_metrics(long_run)["cuts"] == [121]
    assert "at frame 121" in (long_run / "report.html").read_text()
    assert not torch.isin(tracks.tracks[tracks.frames < 120], tracks.tracks[tracks.frames >= 120]).any()
    assert len((long_run / "tracks.people.csv").read_text().splitlines()) > 3


def test_excluded_region_is_saved_in_model(long_run, tmp_path):
    region = Region.read(EXCLUDED_POLYGON, 240, 180)
    for name in ("generic", "adapted", "tracks", "mined"):
        detections = read_detections(long_run / f"{name}.txt")
        assert not region.covers_tensors(detections.boxes[detections.frames < 120], 240, 180).any()
    arguments = ["detect", long_run.parent / "a, b.mp4", "--model", long_run, "--out", tmp_path / "a.txt"]
    run_command(*arguments, "--tracks")
    assert (tmp_path / "a.txt").read_text() == (long_run / "tracks.txt").read_text()
    run_command(*arguments, "--exclude", "none", "--frames", "1:120:6")
    assert region.covers_tensors(read_detections(tmp_path / "a.txt").boxes, 240, 180).any()
    assert [path.name for path in tmp_path.iterdir()] == ["a.txt"]  # The stale a.people.csv is deleted.


def test_samples_agree_across_formats_and_contain_people(long_run, tmp_path, capsys):
    run_command("samples", long_run, "--out", tmp_path / "set", "--synthetic", "6")
    for name, image_count in (("mined", len(read_frame_numbers(long_run / "mined.txt"))), ("synthetic", 6)):
        directory = tmp_path / "set" / name
        video = open_video(directory)
        expected = read_labels(directory, video)
        assert len(video) == image_count == len(COCO(directory / "coco.json").imgs)
        for path in (directory / "coco.json", directory / "labels"):
            labels = read_labels(path, video)
            torch.testing.assert_close(labels.boxes, expected.boxes, atol=0.01, rtol=0)
            assert labels.frames.equal(expected.frames)
        detections = load("cascade").scan(video.select(range(6)))
        overlaps = compute_iou(set_aspect_ratio(expected.boxes)[:, None], set_aspect_ratio(detections.boxes))
        is_detected = ((overlaps > 0.5) & (expected.frames[:, None] == detections.frames)).any(1)
        assert is_detected[expected.frames < 6].float().mean() > 0.5
    arguments = ["samples", long_run, "--out", tmp_path / "other", "--video", tmp_path / "set/mined"]
    assert "not the video" in run_rejected_command(capsys, *arguments)


def test_run_completes_on_video_without_people(tmp_path, capsys, captured_reports):
    video = encode_video(tmp_path / "a.mp4", [torch.full((90, 120, 3), 99, dtype=torch.uint8)] * 5)
    run_command("adapt", video, "--out", tmp_path / "run", *PRIORS_ONLY)
    assert read_metrics(tmp_path / "run")["verdict"] == "Nothing was adapted"
    assert read_detections(tmp_path / "run/tracks.txt").boxes.shape == (0, 4)
    assert "Nobody was mined" in run_rejected_command(capsys, "samples", tmp_path / "run", "--out", tmp_path / "set")


def test_undistilled_teacher_is_scored_only_on_scanned_frames(tmp_path, captured_reports):
    video = encode_video(tmp_path / "a.mp4", [torch.full((90, 120, 3), 99, dtype=torch.uint8)] * 12)
    (tmp_path / "gt.txt").write_text("".join(f"{frame},1,20,10,30,70,1,-1,-1,-1\n" for frame in range(1, 13)))
    settings = ["detector=cascade", "method.key_frames=3"]
    run_command("adapt", video, "--labels", tmp_path / "gt.txt", "--out", tmp_path / "run", *settings)
    metrics = read_metrics(tmp_path / "run")
    assert any("cover only those too" in note for note in metrics["notes"])
    assert metrics["results"]["adapted"]["frames"] < 12
    assert metrics["results_on_all_frames"] == {}


def write_caltech_layout(root, images, people, frame_count):
    for name in ("videos", "annotations"):
        (root / "caltech" / name / "set07").mkdir(parents=True)
    header = bytearray(b"\xed\xfe".ljust(1024, b"\0"))
    struct.pack_into("<9Id", header, 548, 240, 180, 24, 8, 240 * 180 * 3, 102, frame_count, 0, 0, 30)
    records = []
    objects = np.empty((1, frame_count), object)
    box_on_border = [0, 50, 30, 120]
    for number in range(frame_count):
        buffer = io.BytesIO()
        Image.fromarray(images[number // 3].numpy()).save(buffer, "JPEG", quality=90)
        records.append(struct.pack("<I", buffer.tell() + 4) + buffer.getvalue() + b"\1" * 8)
        boxes = [*people.boxes[people.frames == number // 3].tolist(), box_on_border]
        rows = [(1, [x1 + 1, y1 + 1, x2 - x1, y2 - y1], [0] * 4) for x1, y1, x2, y2 in boxes]
        objects[0, number] = np.array(rows, [(name, object) for name in ("id", "pos", "posv")])
    (root / "caltech/videos/set07/V000.seq").write_bytes(bytes(header) + b"".join(records))
    annotation = {"nFrame": frame_count, "objLists": objects, "objLbl": np.array(["person"], object)}
    scipy.io.savemat(root / "caltech/annotations/set07/V000.vbb", {"A": annotation})


def write_bahnhof_layout(root, images, people, frame_count):
    (root / "scenes/ETH-Bahnhof/left").mkdir(parents=True)
    lines = []
    for number in range(frame_count):
        name = f"left/image_{number:08d}_0.png"
        Image.fromarray(images[number].numpy()).save(root / "scenes/ETH-Bahnhof" / name)
        boxes = people.boxes[people.frames == number].round().int().tolist()
        lines.append(f'"{name}": {", ".join(str(tuple(box)) for box in boxes)}')
    (root / "scenes/ETH-Bahnhof/annotations.idl").write_text(";\n".join(lines[1:]) + ".\n")  # Image 0 has no labels.


@pytest.mark.parametrize(
    ("experiment", "write_layout", "frame_count", "scored_count"),
    [("caltech_set07_v000", write_caltech_layout, 62, 2), ("eth_bahnhof", write_bahnhof_layout, 12, 11)],
)
def test_experiment_runs_from_benchmark_layout(
    experiment, write_layout, frame_count, scored_count, scene, images, tmp_path, monkeypatch, captured_reports
):
    write_layout(tmp_path, images, scene.people, frame_count)
    monkeypatch.setenv("ADAPTDET_DATA", str(tmp_path))
    settings = [f"+experiment={experiment}", "method.outer_loops=0", "max_frames=12", "min_height=56"]
    run = config.compose_run(settings, weights="dpm", out=str(tmp_path / "run"))
    _, metrics = adaptation.run_adaptation(run, config.as_config(run))
    generic = metrics["results"]["generic"]
    assert generic["frames"] == scored_count
    assert generic["average_precision"] > 40
    assert generic["people"] <= 3 * scored_count
    assert ("clear of the border" in metrics["subset"]) == (write_layout is write_caltech_layout)


def test_crowded_sweep_lists_eight_most_crowded_videos(monkeypatch):
    monkeypatch.setattr(config, "locate", lambda name, *_: name)
    experiment = config.OmegaConf.load(config.CONFIG_DIRECTORY / "experiment/caltech_crowded.yaml")
    scene_names = experiment.hydra.sweeper.params.scene.split(",")
    scenes = [config.compose_run([f"scene={name.strip()}"]).scene for name in scene_names]
    assert [scene.video for scene in scenes] == [f"caltech/videos/{name}.seq" for name in MOST_CROWDED_VIDEOS]
    assert [scene.labels for scene in scenes] == [f"caltech/annotations/{name}.vbb" for name in MOST_CROWDED_VIDEOS]
