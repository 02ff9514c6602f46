import json

import numpy as np
import pytest
import torch
from support import encode_video, read_images, run_command, run_rejected_command

from adaptdet import Detections, adapt, load, open_video, write_detections
from adaptdet.demo import small_scene
from adaptdet.io.labels import write_coco, write_cvat, write_yolo
from adaptdet.methods.distill import Distill, replay_buffer, student
from adaptdet.methods.distill.corrections import Corrections
from adaptdet.methods.distill.replay_buffer import ID_STRIDE, ReplayBuffer
from adaptdet.methods.distill.update import VideoCorrections, update_network
from adaptdet.pseudolabels import LabelKind, LabelSource
from adaptdet_runtime.geometry import compute_iou

POSTER_BOX = torch.tensor([8.0, 2, 28, 52])
POSTER_PIXELS = torch.from_numpy(np.random.default_rng(0).integers(0, 255, (50, 20, 3), np.uint8))


def make_scene_with_poster(directory, frame_numbers):
    """Return frames of the synthetic scene with a poster at POSTER_BOX, and a teacher that detects it and everyone."""
    video, people, _ = small_scene(seconds=5, fixture_count=0)
    x1, y1, x2, y2 = POSTER_BOX.long().tolist()
    images = read_images(video.select(frame_numbers))
    for image in images:
        image[y1:y2, x1:x2] = POSTER_PIXELS
    people = people.select_frames(frame_numbers)
    boxes = torch.cat([people.boxes, POSTER_BOX.expand(len(images), 4)])
    frames = torch.cat([people.frames - frame_numbers[0], torch.arange(len(images))])
    path = directory / f"detections-{frame_numbers[0]}.txt"
    write_detections(path, Detections.of(boxes, torch.full((len(boxes),), 0.9), frames))
    return open_video(images, fps=10), load(path)


def test_rejected_poster_is_trained_as_negative_in_all_later_updates(tmp_path, monkeypatch):
    """The teacher is fixed and training is only recorded, so every label is exact on any CPU.

    `make bench PARTS=updating` measures the effect on a trained model.
    """
    training_labels = []
    monkeypatch.setattr(student, "fit_network", lambda _, sample, *__: training_labels.append(sample.__self__.labels))
    first_video, first_teacher = make_scene_with_poster(tmp_path, range(25))
    later_video, later_teacher = make_scene_with_poster(tmp_path, range(25, 50))
    method = Distill(rounds=1, synthetic=0)
    first = adapt(first_video, first_teacher, method)
    assert first.still_figures.is_person.tolist() == [True]

    def run_update(previous, video, teacher=None, corrections=None):
        previous.distillation.replay_buffer.save(tmp_path / "memory.safetensors")
        buffer = ReplayBuffer.read(tmp_path / "memory.safetensors")
        return update_network(previous.detector, buffer, video, teacher, corrections, method)

    def select_poster_kinds(labels, zoom=1.0):
        """Return the frame number and the kind of the labels on the poster."""
        labels = labels[compute_iou(labels.boxes / zoom, POSTER_BOX) > 0.55]
        return sorted(set(zip(labels.frames.tolist(), labels.kinds.tolist(), strict=True)))

    def select_walkers(adaptation):
        return adaptation.mined[compute_iou(adaptation.mined.boxes, POSTER_BOX) < 0.35].boxes

    rejection = Corrections(negatives=Detections.of(POSTER_BOX[None], torch.ones(1), 6))
    uncorrected = run_update(first, later_video, later_teacher)
    corrected = run_update(first, first_video, corrections=VideoCorrections(rejection, first_video))
    later = run_update(corrected, later_video, later_teacher)
    for adaptation, expected_kind in (
        (first, LabelKind.POSITIVE),
        (uncorrected, LabelKind.POSITIVE),
        (corrected, LabelKind.NEGATIVE),
        (later, LabelKind.NEGATIVE),
    ):
        assert select_poster_kinds(adaptation.distillation.labels) == [(frame, expected_kind) for frame in range(25)]
    assert len(select_walkers(first)) > 25
    assert torch.equal(select_walkers(corrected), select_walkers(first))
    buffer = later.distillation.replay_buffer
    expected = [(frame, LabelKind.NEGATIVE) for frame in buffer.jpegs if frame not in buffer.held_out_frames]
    assert len(buffer.jpegs) == 50
    assert select_poster_kinds(training_labels[-1], later.facts["zoom"]) == expected


def test_worse_model_does_not_replace_previous_model(square, tmp_path, monkeypatch):
    monkeypatch.setattr(student, "fit_network", lambda network, *_: network.head.weight.zero_())
    path = tmp_path / "corrections.json"
    path.write_text(json.dumps({"corrections": [{"frame": 1, "box": [0, 0, 20, 40], "person": False}]}))
    run_command("update", square.run, "--corrections", path, "--out", tmp_path / "new")
    assert json.loads((tmp_path / "new/metrics.json").read_text())["method"]["replaced"] is False
    assert (tmp_path / "new/model.onnx").read_bytes() == (square.run / "model.onnx").read_bytes()


@pytest.mark.parametrize(("write", "name"), [(write_coco, "a.json"), (write_cvat, "a.xml"), (write_yolo, "yolo")])
def test_label_file_is_accepted_as_corrections(square, write, name, tmp_path):
    people = square.clear.select_frames([40])
    write(tmp_path / name, people, square.video.select([40]))
    run_command("update", square.run, "--corrections", tmp_path / name, "--out", tmp_path / "new", "method.steps=2")
    labels = ReplayBuffer.read(tmp_path / "new/memory.safetensors").labels.select_frames([40])
    assert (labels.sources == LabelSource.USER).all()
    assert compute_iou(people.boxes[:, None], labels.positives.boxes).amax(1).min() > 0.9


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"corrections": [{"frame": 1, "box": [0, 0, 9, 9], "person": true}], "video": "other"}', "another video"),
        ('{"corrections": [{"frame": 500, "box": [0, 0, 9, 9], "person": true}]}', "frame 500"),
        ('{"corrections": [{"frame": 1, "box": [900, 0, 990, 9], "person": true}]}', "inside this video's frame"),
        ('{"corrections": [{"frame": 1, "box": [0, 0, 9], "person": true}]}', "damaged"),
        ('{"corrections": [{"frame": 1, "box": [0, 0, 9, 9], "person": "no"}]}', "person"),
        ('{"corrections": [{"frame": 1, "bo', "not JSON"),
        ('{"corrections": []}', "no corrections"),
    ],
)
def test_invalid_corrections_are_rejected_with_cause(square, text, cause, tmp_path, capsys):
    path = tmp_path / "corrections.json"
    path.write_text(text)
    assert cause in run_rejected_command(capsys, "update", square.run, "--corrections", path, "--out", tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_update_rejects_its_own_directory_and_another_camera(square, tmp_path, capsys):
    assert "is an input" in run_rejected_command(capsys, "update", square.run, square.file, "--out", square.run)
    portrait = encode_video(tmp_path / "portrait.mp4", [torch.zeros(200, 100, 3, dtype=torch.uint8)] * 3)
    assert "100x200" in run_rejected_command(capsys, "update", square.run, portrait, "--out", tmp_path / "new")


def test_replay_buffer_stays_within_limit_and_keeps_every_video(square, monkeypatch):
    monkeypatch.setattr(replay_buffer, "MAX_FRAMES", 60)
    single = ReplayBuffer.read(square.run / "memory.safetensors")
    buffer = single
    for _ in range(5):
        buffer = buffer.append_video(single).limit_size()
    assert len(buffer.jpegs) <= 60
    assert np.bincount(np.array(list(buffer.jpegs)) // ID_STRIDE).min() >= 8
    assert buffer.held_out_frames
    assert set(buffer.labels.frames.tolist()) <= buffer.jpegs.keys()
