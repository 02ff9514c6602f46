from dataclasses import replace

import pytest
import torch
from support import run_command

from adaptdet import InputError, load
from adaptdet.boxes import set_aspect_ratio
from adaptdet.demo import small_scene
from adaptdet.training.dpm.generic import DPMTraining, Shape, train_dpm
from adaptdet.training.still_images import Checkpoint
from adaptdet_runtime.geometry import compute_iou

SHAPE = Shape(rows=9, columns=4, parts=2, seen_at=(50, 70))
SMALL_TRAINING = DPMTraining(shapes=(SHAPE,), copies=2, root_rounds=2, part_rounds=2, cost=0.05)


@pytest.fixture(scope="module")
def image_set(write_image_set):
    """The extra box is below the minimum height."""
    return write_image_set(range(1, 7), 3, extra_boxes=[[0, 0, 3, 8]])


@pytest.fixture(scope="module")
def model_path(image_set, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "dpm.safetensors"
    train_dpm(*image_set, path, SMALL_TRAINING)
    return path


def test_trained_dpm_detects_held_out_people(model_path):
    video, people, _ = small_scene(0, fixture_count=0)
    dpm = load(model_path)
    overlaps = []
    for number, image in video.spread(8):
        top_box = set_aspect_ratio(dpm.detect(image, threshold=-1).boxes[0])
        overlaps.append(float(compute_iou(top_box, set_aspect_ratio(people.boxes[people.frames == number])).max()))
    assert sum(overlaps) / len(overlaps) > 0.6
    assert dpm.components[0].regression.abs().sum() > 0
    assert dpm.components[0].deformation[..., 0].min() > 0
    assert list(model_path.parent.iterdir()) == [model_path]


def test_interrupted_training_resumes_to_same_weights(image_set, model_path, tmp_path, monkeypatch, caplog):
    resumed_path = tmp_path / "dpm.safetensors"
    original_write = Checkpoint.write

    def interrupt_third_round(checkpoint, round_count, state):
        original_write(checkpoint, round_count, state)
        if round_count == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "write", interrupt_third_round)
    with pytest.raises(KeyboardInterrupt):
        train_dpm(*image_set, resumed_path, SMALL_TRAINING)
    assert "Skipping 1 people" in caplog.text
    with pytest.raises(InputError, match="other images or settings"):
        train_dpm(*image_set, resumed_path, replace(SMALL_TRAINING, seed=1))
    train_dpm(*image_set, resumed_path, SMALL_TRAINING)
    torch.testing.assert_close(load(resumed_path).weights(), load(model_path).weights(), atol=1e-4, rtol=0)


def test_train_command_builds_mixture(image_set, tmp_path):
    shapes = "shapes=[{rows: 6, columns: 3, parts: 1, heights: [0, 70]}, {rows: 7, columns: 3, parts: 2}]"
    path_options = ["--labels", image_set[0], "--negatives", image_set[1], "--out", tmp_path / "dpm.safetensors"]
    run_command("train", "dpm", *path_options, shapes, "copies=1", "root_rounds=1", "part_rounds=1")
    components = load(tmp_path / "dpm.safetensors").components
    geometry = [(len(component.root), len(component.parts), component.heights.tolist()) for component in components]
    assert geometry == [(6, 1, [0, 70]), (7, 2, [0, 0])]
