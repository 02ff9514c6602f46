"""The command with a real network, on the released run and its clip."""

import json
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from stub_scene import DOOR, read_events, read_rows, sum_column, write_video
from support import encode_video, read_images, run_command, run_rejected_command

from adaptdet import load, open_video, read_detections
from adaptdet.boxes import compute_max_overlaps
from adaptdet.demo import small_scene
from adaptdet.detectors.net.export import save_for_runtime
from adaptdet_runtime import Model
from adaptdet_runtime.detection.model import BUNDLED_INPUT_AREA
from adaptdet_runtime.outputs import frame_collector
from adaptdet_runtime.service import frame_detector
from adaptdet_runtime.service.frame_detector import FrameDetector

RUN = Path(__file__).parents[1] / "released/run-0.3.0"
VIDEO = RUN.with_name("square_20270104_085955.mp4")
DIRECTIONS = ["in", "in", "out", "out", "out"]
HALL = ("--zone", "hall=120,0 240,0 240,180 120,180")


def read_directions(events):
    return [event["direction"] for event in read_events(events, "cross")]


def compute_true_directions(people):
    sides = [(people.boxes[rows, ::2].mean(1) > 120).int() for _, rows in people.group_by_track()]
    return sorted("in" if step > 0 else "out" for side in sides for step in side.diff().tolist() if step)


def test_recording_gives_events_totals_tracks_and_a_video_and_counts_once(square, tmp_path):
    file = shutil.copy(square.file, tmp_path / "=gate_20260131_085958.mp4")
    events = tmp_path / "events.jsonl"
    outputs = ("--events", events, "--tracks", tmp_path / "t.txt", "--video", tmp_path / "seen.mp4")
    for _ in range(2):
        run_command("watch", file, "--model", square.run, *DOOR, *HALL, *outputs)
    expected = compute_true_directions(square.people)
    assert sorted(read_directions(events)) == expected == DIRECTIONS
    assert read_events(events, "cross")[-1]["time"].startswith("2026-01-31T09:00:0")
    assert read_events(events, "heartbeat")[-1]["fps"] > 0
    assert len(read_events(events, "enter")) == len(read_events(events, "leave")) > 0
    assert sum_column(events, "in") == expected.count("in")
    assert read_rows(events)[0]["camera"].startswith("'=gate")
    assert (compute_max_overlaps(square.clear, read_detections(tmp_path / "t.txt")) > 0.4).float().mean() > 0.85
    assert len(open_video(tmp_path / "seen.mp4")) == len(square.video)


def test_segments_are_one_recording(tmp_path):
    images = read_images(open_video(VIDEO))
    (tmp_path / "camera").mkdir()
    for part in range(3):
        encode_video(tmp_path / f"camera/{part}.mp4", images[30 * part : 30 * part + 30])
    for source, name in ((tmp_path / "camera", "parts.txt"), (VIDEO, "whole.txt")):
        run_command("watch", source, "--model", RUN, "--tracks", tmp_path / name)
    part_tracks, whole_tracks = (
        read_detections(tmp_path / name).tracks.unique() for name in ("parts.txt", "whole.txt")
    )
    assert len(part_tracks) <= len(whole_tracks) + 1 < 10


def test_several_cameras_run_from_one_file(tmp_path, monkeypatch):
    monkeypatch.setenv("CLIP", str(VIDEO))
    (tmp_path / "cameras.yaml").write_text(
        f"events: all.jsonl\ncameras:\n  no:\n    source: ${{CLIP}}\n    model: {RUN}\n"
        "    lines: {door: [120, 0, 120, 180]}\n"
        f"  back:\n    source: {VIDEO}\n    model: {RUN}\n    lines: {{door: '120,180,120,0'}}\n",
        encoding="utf-8-sig",
    )
    run_command("watch", "--config", tmp_path / "cameras.yaml")
    crossings = read_events(tmp_path / "all.jsonl", "cross")
    front, back = ([event["direction"] for event in crossings if event["camera"] == name] for name in ("no", "back"))
    assert front == DIRECTIONS
    assert back == ["out", "out", "in", "in", "in"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--line", "door=500,0,500,100", "--events", "e.jsonl"], "outside the 240x180"),
        (["--events", "notes.txt"], "something else"),
        (["--tracks", "notes.txt"], "overwritten"),
        (["--totals", "notes.txt", "--events", "e.jsonl"], "overwritten"),
        (["--database", "notes.txt", "--events", "e.jsonl"], "not an adaptdet database"),
        (["--collect", "."], "other files"),
        (["--threshold", "2"], "threshold"),
        (["--frames", "9:3"], "FIRST:LAST"),
        (["--frames", "100:"], "has 90 frames"),
        (["--start-time", "31/01/2027"], "ISO 8601"),
        (["--inside", "shop=gate"], "no camera has"),
        (["--config", "notes.txt"], "belongs in the file"),
    ],
)
def test_refusal_changes_no_file(arguments, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("my notes\n")
    assert cause in run_rejected_command(capsys, "watch", VIDEO, "--model", RUN, *arguments)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["my notes\n"]


def test_bundled_graph_equals_the_bundled_weights(tmp_path):
    save_for_runtime(load("net"), tmp_path / "model.onnx")
    image = read_images(open_video(VIDEO))[30].numpy()
    bundled, exported = map(Model.load, ("net", tmp_path))
    np.testing.assert_allclose(bundled.session.run(image), exported.session.run(image), rtol=1e-4, atol=1e-4)
    assert vars(bundled.decoding) == vars(exported.decoding)
    assert np.prod(bundled.decoding.compute_input_size(3840, 2160)) == pytest.approx(BUNDLED_INPUT_AREA, rel=0.01)


@pytest.mark.parametrize("arguments", [(), ("--model", "net")])
def test_bundled_network_counts_before_any_adaptation(arguments, tmp_path):
    run_command("watch", VIDEO, *arguments, *DOOR, "--events", tmp_path / "e.jsonl")
    assert read_directions(tmp_path / "e.jsonl") == DIRECTIONS


def test_large_frames_after_a_still_scene_give_the_same_crossings(tmp_path, caplog):
    images = [image.numpy() for image in read_images(small_scene(seconds=1, people=0, fixture_count=0).video)[:1] * 40]
    images += [image.numpy() for image in read_images(open_video(VIDEO))]
    file = write_video(tmp_path / "a.mp4", images, 10, (1280, 960), bf="3", qp="25")
    run_command("watch", file, "--model", RUN, "--line", "door=640,0,640,960", "--events", tmp_path / "e.jsonl")
    assert read_directions(tmp_path / "e.jsonl") == DIRECTIONS
    frames = [event["frame"] - 40 for event in read_events(tmp_path / "e.jsonl", "cross")]
    assert frames == pytest.approx([10, 18, 52, 67, 86], abs=1)
    assert "sub-stream would do" in caplog.text


def test_blocked_moved_or_unfamiliar_view_is_an_event(square, tmp_path):
    scene = read_images(small_scene(seconds=1, people=0, fixture_count=0).video)[0]
    views = [scene, torch.full_like(scene, 20), scene, scene.roll(15, 1), scene, scene // 4]
    file = encode_video(tmp_path / "a.mp4", [view for view in views for _ in range(8)], fps=2)
    run_command("watch", file, "--model", square.run, "--events", tmp_path / "e.jsonl")
    states = [event["state"] for event in read_events(tmp_path / "e.jsonl", "view")]
    assert states == ["blocked", "normal", "moved", "normal", "unfamiliar"]


@pytest.mark.parametrize("failing_number", [25, 60])
def test_interrupted_recording_resumes_with_the_same_events(failing_number, tmp_path, monkeypatch):
    arguments = ("watch", VIDEO, "--model", RUN, *DOOR, *HALL, "--every-frame", "--events")
    run_command(*arguments, tmp_path / "whole.jsonl")
    detect = FrameDetector.detect
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("adaptdet_runtime.service.camera_run.CHECKPOINT_SECONDS", 0)
        patch.setattr(
            FrameDetector,
            "detect",
            lambda detector, frame: detect(detector, frame) if frame.number < failing_number else 1 / 0,
        )
        run_command(*arguments, tmp_path / "resumed.jsonl")
    run_command(*arguments, tmp_path / "resumed.jsonl")
    whole, resumed = (
        read_events(tmp_path / f"{name}.jsonl", "cross", "enter", "leave") for name in ("whole", "resumed")
    )
    assert resumed == whole
    assert read_rows(tmp_path / "resumed.jsonl") == read_rows(tmp_path / "whole.jsonl")


def test_replaced_model_is_used_without_dropping_a_frame(tmp_path, monkeypatch):
    shutil.copy(RUN / "model.onnx", tmp_path)
    thresholds = []
    detect = FrameDetector.detect

    def detect_and_replace_model(detector, frame):
        if frame.number == 10:
            (tmp_path / "model.onnx").write_bytes(b"half a file")
        if frame.number == 20:
            save_for_runtime(load(RUN, threshold=0.77), tmp_path / "model.onnx")
        threads = set(threading.enumerate())
        detector._check_model_file()
        for loader in set(threading.enumerate()) - threads:
            loader.join()
        events = detect(detector, frame)
        thresholds.append(detector.threshold)
        return events

    monkeypatch.setattr(frame_detector, "MODEL_CHECK_SECONDS", 0)
    monkeypatch.setattr(FrameDetector, "detect", detect_and_replace_model)
    run_command("watch", VIDEO, "--model", tmp_path)
    assert thresholds == [0.5] * 20 + [0.77] * 70


def test_collected_frames_are_bounded_and_feed_an_update(square, tmp_path, monkeypatch):
    monkeypatch.setattr(frame_collector, "MAX_FRAMES", 12)
    monkeypatch.setattr(frame_collector, "MAX_SECONDS", 1.0)
    dusk = encode_video(tmp_path / "dusk.mp4", [image // 2 for image in read_images(square.video)], fps=2)
    run_command("watch", dusk, "--model", square.run, "--collect", tmp_path / "moments")
    assert len(list((tmp_path / "moments").glob("*.jpg"))) == 12
    run_command("update", square.run, tmp_path / "moments", "--out", tmp_path / "new", "method.steps=10")
    assert json.loads((tmp_path / "new/metrics.json").read_text())["frames"] == 12
