import csv
import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from support import compute_recall, read_images, run_command

from adaptdet import Detections, adapt, load, read_detections, write_detections
from adaptdet.boxes import compute_max_overlaps, compute_person_iou
from adaptdet.demo import small_scene
from adaptdet.detectors.net.export import save_for_runtime
from adaptdet.io.models import ModelFile
from adaptdet.methods.distill import Distill, student
from adaptdet.methods.distill.result import Distillation
from adaptdet.pseudolabels import PseudoLabels
from adaptdet.report.assessment import assess_run
from adaptdet.scene.region import Region
from adaptdet_runtime import Model
from adaptdet_runtime.geometry import compute_centres, compute_heights

QUICK_METHOD = Distill(rounds=1, steps=40, teacher_seconds=3)
LONG_SCENE = small_scene(seconds=13, fixture_count=0)  # The `square` fixture is adapted on its first 90 frames.
LATER_VIDEO = LONG_SCENE.video.select(range(90, 130))
LATER_PEOPLE = LONG_SCENE.people[LONG_SCENE.visibility > 0.8].select_frames(LATER_VIDEO.numbers)


def write_precomputed_teacher(directory, people):
    write_detections(directory / "det.txt", Detections.of(people.boxes, torch.full((len(people),), 0.9), people.frames))
    return directory / "det.txt"


def test_student_detects_people_in_later_footage_with_probabilities(square):
    net = load(square.run)
    detections = net.scan(LATER_VIDEO)
    assert compute_recall(net, LATER_VIDEO, LATER_PEOPLE) > 0.9
    assert 0 < detections.scores.min() <= detections.scores.max() <= 1
    overlaps = compute_max_overlaps(detections.above(net.threshold), LONG_SCENE.people, compute_person_iou)
    assert (overlaps < 0.3).sum() < 0.1 * len(LATER_VIDEO)


def test_student_keeps_recall_in_darker_footage(square):
    dark_video = LATER_VIDEO.with_transform(lambda frame: (frame.image * 0.55).byte())
    assert compute_recall(load(square.run), dark_video, LATER_PEOPLE) > 0.85


def test_student_keeps_recall_at_unseen_person_size(square):
    video, people, visibility = small_scene(seconds=2, heights=(34, 50), fixture_count=0)
    assert compute_heights(people.boxes).median() < 0.7 * compute_heights(square.people.boxes).median()
    assert compute_recall(load(square.run), video, people[visibility > 0.8]) > 0.8


def test_run_saves_pseudo_labels_and_model_without_image(square):
    labels = PseudoLabels.from_tensors(ModelFile.read(square.run / "pseudolabels.safetensors").tensors)
    assert (compute_max_overlaps(labels.positives, square.people, compute_person_iou) > 0.5).float().mean() > 0.9
    tensors = ModelFile.read(square.run / "model.safetensors").tensors
    assert tensors.keys() - load("net").weights().keys() == {"camera.view", "scales"}
    assert tensors["camera.view"].ndim == 2
    metrics = json.loads((square.run / "metrics.json").read_text())
    assert "DETR-R50 was not downloaded" in metrics["notes"][0]
    assert metrics["method"]["validation"]["frames"] > 5


def test_excluded_region_follows_camera_shift_in_package_and_runtime(square, tmp_path):
    net = load(square.run).excluding(replace(Region.read("0,0 120,0 120,180 0,180", 240, 180), tied=True))
    save_for_runtime(net, tmp_path / "model.onnx")
    model = Model.load(tmp_path)
    shift = np.array([[1.0, 0, 20], [0, 1, 0]])
    images = [
        cv2.warpAffine(image.numpy() // 2, shift, (240, 180), borderMode=cv2.BORDER_REPLICATE)
        for _, image in square.video.spread(30)
    ]
    for image in images:
        np.testing.assert_allclose(model.detect(image).boxes, net.detect(image).boxes, atol=1e-3)

    def count_boxes_in_shifted_strip(detector):
        centre_x = compute_centres(detector.detect(images).boxes)[:, 0]
        return int(((centre_x > 123) & (centre_x < 137)).sum())

    assert count_boxes_in_shifted_strip(net.excluding(None)) > 0
    assert count_boxes_in_shifted_strip(net) == 0


def test_readapting_saved_model_is_deterministic_and_leaves_it_unchanged(square):
    initial = load(square.run)
    initial_fingerprint = initial.to_file().compute_fingerprint()
    method = replace(QUICK_METHOD, steps=2, teacher_seconds=0.5)
    first, repeated, reseeded = (
        adapt(square.video.select(range(15)), teacher, method, seed=seed).detector.to_file().compute_fingerprint()
        for teacher, seed in ((initial, 0), (square.run, 0), (initial, 1))
    )
    assert first == repeated != reseeded
    assert initial.to_file().compute_fingerprint() == initial_fingerprint


def test_failed_training_is_reported_first_and_survives_checkpoint(square, tmp_path, monkeypatch):
    monkeypatch.setattr(student, "fit_network", lambda network, *_: network.head.weight.zero_())
    result = adapt(square.video, write_precomputed_teacher(tmp_path, square.people), QUICK_METHOD)
    assert "teacher is still clearly better" in assess_run(result, {}, False).headline
    assert "Add more footage" in result.distillation.problems[0]
    result.distillation.save(tmp_path)
    restored = Distillation.read(tmp_path)
    assert restored.to_metrics() == result.distillation.to_metrics()
    torch.testing.assert_close(restored.labels.to_tensors(), result.distillation.labels.to_tensors())


def test_person_who_stops_is_still_detected():
    video, people, _ = small_scene(seconds=6, someone_stops=True, fixture_count=0)
    standing = people[(people.tracks == 0) & (people.frames >= 45)]
    assert compute_recall(adapt(video, "dpm", QUICK_METHOD).detector, video, standing) > 0.8


def test_moving_camera_adapts_without_background():
    video, people, visibility = small_scene(panning=True, fixture_count=0)
    net = adapt(video, "cascade", QUICK_METHOD).detector
    assert net.camera.view is None
    assert compute_recall(net, video, people[visibility > 0.8]) > 0.8


@pytest.mark.parametrize("video", [small_scene(people=0, fixture_count=0).video, LATER_VIDEO.select([93])])
def test_detector_is_unchanged_with_too_few_people(video):
    result = adapt(video, "net", QUICK_METHOD)
    assert not result.adapted
    assert result.detector.to_file().compute_fingerprint() == load("net").to_file().compute_fingerprint()


def test_commands_turn_precomputed_detections_into_track_summary(square, tmp_path):
    frame_directory = tmp_path / "frames"
    frame_directory.mkdir()
    for frame_number, image in enumerate(read_images(square.video)[:30]):
        Image.fromarray(image.numpy()).save(frame_directory / f"{frame_number:03}.png")
    teacher_path = write_precomputed_teacher(tmp_path, square.people.select_frames(range(30)))
    run_directory = tmp_path / "run"
    tracks_path = tmp_path / "tracks.txt"
    overrides = "fps=10", f"weights={teacher_path}", "method.steps=8", "method.keep=network"
    run_command("adapt", frame_directory, "--out", run_directory, *overrides)
    assert json.loads((run_directory / "metrics.json").read_text())["method"]["kept"] == "network"
    teacher_path.unlink()
    run_command("detect", frame_directory, "--model", run_directory, "--out", tracks_path, "--tracks", "fps=10")
    assert tracks_path.read_text() == (run_directory / "tracks.txt").read_text()
    rows = list(csv.DictReader((tmp_path / "tracks.people.csv").read_text().splitlines()))
    tracks = read_detections(tracks_path)
    assert rows
    for row in rows:
        frames = tracks.frames[tracks.tracks == int(row["track"]) - 1] + 1
        assert frames.min() <= int(row["first_frame"]) <= int(row["last_frame"]) <= frames.max()


def test_function_that_accepts_only_whole_frames_is_valid_teacher(square):
    boxes_by_image = {
        image.numpy().tobytes(): square.people.select_frames([frame_number]).boxes
        for frame_number, image in square.video
    }

    def detect_known_frame(image):
        boxes = boxes_by_image[image.tobytes()]
        return boxes, torch.full((len(boxes),), 0.9)

    result = adapt(square.video.select(range(20)), detect_known_frame, replace(QUICK_METHOD, steps=2, key_frames=10))
    assert result.adapted
    assert len(result.distillation.key_frames) == 10
