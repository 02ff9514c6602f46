"""A run directory that version 0.3.0 saved on the drawn scene. Every release must open it and continue it.

Its config.yaml names the video relative to this directory.
"""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
import yaml
from support import run_command

from adaptdet import load, open_video, read_detections
from adaptdet.boxes import compute_max_overlaps
from adaptdet.io.models import ModelFile
from adaptdet.methods.distill.labelling_settings import CropStrategySettings, LabellingSettings
from adaptdet.methods.distill.replay_buffer import ReplayBuffer

RELEASED_DIRECTORY = Path(__file__).parent
RUN = "run-0.3.0"
VIDEO = "square_20270104_085955.mp4"


@pytest.fixture
def run_copy(tmp_path, monkeypatch):
    shutil.copytree(RELEASED_DIRECTORY / RUN, tmp_path / RUN)
    shutil.copy(RELEASED_DIRECTORY / VIDEO, tmp_path)
    monkeypatch.chdir(tmp_path)


def test_released_run_reproduces_its_saved_detections():
    detector = load(RELEASED_DIRECTORY / RUN)
    video = open_video(RELEASED_DIRECTORY / VIDEO).select(range(40))
    expected = read_detections(RELEASED_DIRECTORY / RUN / "adapted.txt").above(0.8)
    assert len(expected) > 50
    assert compute_max_overlaps(expected, detector.scan(video).above(0.6)).min() > 0.85


def test_update_applies_corrections_to_released_run(run_copy):
    correction = {"frame": 1, "box": [0, 0, 20, 40], "person": False}
    Path("corrections.json").write_text(json.dumps({"corrections": [correction]}))
    run_command("update", RUN, "--corrections", "corrections.json", "--out", "updated", "method.steps=2")
    before = ReplayBuffer.read(Path(RUN, "memory.safetensors"))
    after = ReplayBuffer.read(Path("updated", "memory.safetensors"))
    assert after.jpegs.keys() == before.jpegs.keys()
    assert len(after.labels.positives) == len(before.labels.positives) > 50
    assert len(after.labels) == len(before.labels) + 1


def test_update_adds_footage_to_released_run(run_copy):
    overrides = "method.steps=2", "method.teacher_seconds=1", "method.labelling.crops.trial_count=3"
    run_command("update", RUN, VIDEO, "--frames", "61:75", "--out", "updated", *overrides)
    labelling = yaml.safe_load(Path("updated", "config.yaml").read_text())["method"]["labelling"]
    assert labelling == asdict(LabellingSettings(crops=CropStrategySettings(trial_count=3)))
    before = ReplayBuffer.read(Path(RUN, "memory.safetensors"))
    after = ReplayBuffer.read(Path("updated", "memory.safetensors"))
    assert len(after.jpegs) == len(before.jpegs) + 15
    assert load("updated").kind == "net"


def test_replay_buffer_is_saved_in_released_format(tmp_path):
    released_path = RELEASED_DIRECTORY / RUN / "memory.safetensors"
    ReplayBuffer.read(released_path).save(tmp_path / "memory.safetensors")
    expected = ModelFile.read(released_path)
    actual = ModelFile.read(tmp_path / "memory.safetensors")
    assert (actual.kind, actual.description) == (expected.kind, expected.description)
    torch.testing.assert_close(actual.tensors, expected.tensors, rtol=0, atol=0)
