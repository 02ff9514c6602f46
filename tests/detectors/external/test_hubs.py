from types import SimpleNamespace

import pytest
import torch

from adaptdet import InputError, load
from adaptdet.detectors.external import hubs

FRAME = torch.zeros(96, 128, 3, dtype=torch.uint8)


@pytest.fixture
def torchvision_models(monkeypatch):
    """`torchvision.models`, for a test that replaces `get_model` and so downloads nothing."""
    from torchvision import models

    monkeypatch.setattr(hubs, "announce_download", lambda *_: None)
    return models


def test_torchvision_detector_loads_by_name(torchvision_models, monkeypatch):
    model = torchvision_models.get_model("ssdlite320_mobilenet_v3_large", weights=None, weights_backbone=None)
    monkeypatch.setattr(torchvision_models, "get_model", lambda *_, **__: model)
    detector = load("torchvision:ssdlite320_mobilenet_v3_large")
    assert (detector.source.input_side, detector.source.person_class) == (320, 1)
    assert detector.detect(FRAME).boxes.shape[1] == 4
    with pytest.raises(InputError, match="ssdlite320"):
        load("torchvision:resnet18")


def test_torchvision_detector_tiles_by_shorter_side_and_has_no_box_limit(torchvision_models, monkeypatch):
    model = SimpleNamespace(
        transform=SimpleNamespace(fixed_size=None, min_size=(800,), max_size=1333),
        roi_heads=SimpleNamespace(score_thresh=0.05, detections_per_img=100),
        eval=lambda: model,
    )
    monkeypatch.setattr(torchvision_models, "get_model", lambda *_, **__: model)
    x1, _, x2, _ = load("torchvision:fasterrcnn_resnet50_fpn", min_height=24).plan_tiles(1920, 1080)[0]
    assert 24 * 800 / (x2 - x1) == pytest.approx(48, abs=1)
    assert model.roi_heads.detections_per_img >= 500
    assert model.roi_heads.score_thresh < 0.05


def test_hugging_face_directory_has_no_box_limit_and_fingerprint_follows_weights(tmp_path):
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.YolosConfig(**sizes, num_detection_tokens=150, image_size=[32, 32], id2label={0: "person"})
    model = transformers.YolosForObjectDetection(config)
    transformers.YolosImageProcessor(size={"shortest_edge": 32, "longest_edge": 64}).save_pretrained(tmp_path)
    fingerprints = set()
    for bias in (5.0, 6.0):
        model.class_labels_classifier.layers[-1].bias.data[0] = bias
        model.save_pretrained(tmp_path)
        detector = load(f"hf:{tmp_path}", seen_height=0)
        fingerprints.add(detector.to_file().compute_fingerprint())
    assert len(detector.detect(FRAME)) == 150
    assert len(fingerprints) == 2
