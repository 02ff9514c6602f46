import logging

import cv2
import numpy as np
import pytest
import torch
from support import make_drawn_video

from adaptdet import load, open_video
from adaptdet.detectors import detr
from adaptdet.detectors.base import Detector
from adaptdet.methods.distill.labelling_settings import LabellingSettings
from adaptdet.methods.distill.profiling import profile_scene
from adaptdet.methods.distill.settings import DistillSettings
from adaptdet.methods.distill.teacher import Teacher, load_default_teacher
from adaptdet.methods.distill.verification_crops import CropQuery
from adaptdet_runtime.geometry import compute_iou


def detect_upright_bars(image):
    stats = cv2.connectedComponentsWithStats((image[..., 0] > 200).view(np.uint8))[2][1:]
    stats = stats[stats[:, 3] > 2 * stats[:, 2]]
    return np.hstack([stats[:, :2], stats[:, :2] + stats[:, 2:4]]), np.full(len(stats), 0.9)


def test_verification_crop_is_rotated_upright_and_result_is_mapped_back():
    image = np.zeros((200, 200, 3), np.uint8)
    image[100:110, 80:116] = 255
    box = torch.tensor([80.0, 100, 116, 110])
    queries = [CropQuery(0, box, 0.0), CropQuery(0, box, 90.0)]
    results = Teacher(load(detect_upright_bars)).verify_crops(open_video([image], fps=1), queries)
    assert results.scores[0] == -1
    assert results.scores[1] > 0.5
    assert compute_iou(results.boxes[1], box) > 0.8


@pytest.mark.parametrize(
    ("bar_size", "strategy", "expected_is_overhead"),
    [((10, 36), "auto", False), ((36, 10), "auto", True), ((36, 10), "key_frames", False), ((10, 36), "crops", True)],
)
def test_profile_is_overhead_when_only_rotated_crops_show_people(bar_size, strategy, expected_is_overhead):
    width, height = bar_size
    background = np.random.default_rng(0).integers(40, 80, (120, 240, 3), np.uint8)

    def draw_frame(frame_number):
        image = background.copy()
        image[40 : 40 + height, 10 + 5 * frame_number : 10 + 5 * frame_number + width] = 255
        return torch.from_numpy(image)

    settings = DistillSettings(teacher_seconds=2, labelling=LabellingSettings(strategy))
    teacher = Teacher.from_detector(load(detect_upright_bars), Detector.scan, settings)
    scene, _, _ = profile_scene(teacher, make_drawn_video(draw_frame, 30, fps=10), settings)
    assert scene.is_overhead == expected_is_overhead
    if strategy == "auto":
        assert scene.person_size == pytest.approx(36, abs=2)


def test_default_teacher_falls_back_when_download_fails(monkeypatch, caplog):
    def raise_network_error(*_, **__):
        raise OSError("The name does not resolve. More detail.")

    monkeypatch.delenv("ADAPTDET_OFFLINE")
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", raise_network_error)
    detr.load_pretrained.cache_clear()
    with caplog.at_level(logging.WARNING):
        assert load_default_teacher().kind == "net"
    assert "could not be fetched: The name does not resolve." in caplog.text
