"""A model of each kind and format version. The files are never written again: every release must open them."""

import json
from pathlib import Path

import pytest

from adaptdet import load
from adaptdet.io.images import read_image
from adaptdet_runtime import Model

RELEASED_DIRECTORY = Path(__file__).parent


@pytest.mark.parametrize(
    ("name", "expected_detection"), json.loads((RELEASED_DIRECTORY / "best_boxes.json").read_text()).items()
)
def test_format_1_model_reproduces_its_detections(name, expected_detection):
    detector = load(RELEASED_DIRECTORY / f"{name}.safetensors")
    assert detector.settings.min_height == 52
    for member in (detector.first, detector.second) if detector.kind == "blend" else (detector,):
        assert member.priors.perspective and member.priors.background
    detections = detector.detect(read_image(RELEASED_DIRECTORY / "frame.png"), threshold=-1)
    assert detections.boxes[0].tolist() == pytest.approx(expected_detection[:4], abs=1)
    assert float(detections.scores[0]) == pytest.approx(expected_detection[4], abs=0.1)


@pytest.mark.parametrize(
    ("name", "opener"), [("net-2.safetensors", load), ("net-2.onnx", load), ("net-2.onnx", Model.load)]
)
def test_format_2_network_reproduces_its_detections(name, opener):
    model = opener(RELEASED_DIRECTORY / name)
    camera = getattr(model, "camera", model)
    detections = model.detect(read_image(RELEASED_DIRECTORY / "frame.png").numpy())
    assert camera.view is not None and camera.light == (119.7, 123.4)
    expected = [[54.1, 20.8, 74.5, 88.0], [65.3, 29.6, 88.8, 106.2], [139.8, 23.0, 159.6, 80.7]]
    assert sorted(detections.boxes.tolist()) == [pytest.approx(box, abs=2) for box in expected]
    assert detections.scores.tolist() == pytest.approx([0.989, 0.985, 0.977], abs=0.02)
