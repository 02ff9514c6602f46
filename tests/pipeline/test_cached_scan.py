import tracemalloc

import numpy as np
import pytest
import torch
from support import ConstantDetector, make_drawn_video, read_images

from adaptdet import InputError
from adaptdet.demo import small_scene
from adaptdet.pipeline import cache
from adaptdet.pipeline.cache import CachedScan


def draw_frame(number):
    return np.full((48, 64, 3), number * 37 % 256, np.uint8)


def test_cached_scan_scans_each_frame_once_and_rebuilds_corrupt_file(tmp_path):
    video = make_drawn_video(draw_frame, 200)
    detector = ConstantDetector([[5, 5, 20, 40], [30, 5, 45, 40]], [0.0, 1])
    scan = CachedScan(tmp_path, "")
    expected = detector.scan(video)
    for numbers, scanned_count in ((range(0, 200, 2), 100), (range(0, 100, 4), 0), (range(200), 100), (range(200), 0)):
        detector.scanned = 0
        detections = scan(detector, video.select(numbers))
        assert detector.scanned == scanned_count
        torch.testing.assert_close(vars(detections), vars(expected.select_frames(numbers)))
    min(tmp_path.rglob("*.safetensors")).write_bytes(b"corrupt")
    torch.testing.assert_close(vars(scan(detector, video)), vars(expected))


def test_cached_scan_memory_excludes_frames(tmp_path):
    """The frames are NumPy arrays, whose memory tracemalloc sees."""
    detector = ConstantDetector([[5, 5, 20, 40]], [0.0])
    peak_bytes = []
    for length in (100, 2000):
        tracemalloc.start()
        video = make_drawn_video(lambda _: draw_frame(1), length)
        detections, *_ = CachedScan(tmp_path, "").scan_for_tracking(detector, video)
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert len(detections) == length
    assert peak_bytes[1] - peak_bytes[0] < 1900 * 200


def test_resumed_scan_detects_cut_at_its_first_frame(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "CHECKPOINT_SECONDS", 0)
    (image,) = read_images(small_scene(seconds=0.1).video)
    interrupted_frames = [130]

    def draw_with_cut(number):
        if number in interrupted_frames:
            interrupted_frames.clear()
            raise KeyboardInterrupt
        return image if number < 120 else image.flip(0)

    video = make_drawn_video(draw_with_cut, 150)
    detector = ConstantDetector([[5, 5, 20, 40]], [0.0])
    scan = CachedScan(tmp_path, "")
    with pytest.raises(KeyboardInterrupt):
        scan.scan_for_tracking(detector, video)
    detections, marked_video, _ = scan.scan_for_tracking(detector, video)
    assert scan.cache_misses == [30]
    assert marked_video.cuts == (120,)
    torch.testing.assert_close(vars(detections), vars(detector.scan(video)))


def test_scan_rejects_too_many_boxes(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_DETECTIONS", 5)
    with pytest.raises(InputError, match="over 5 boxes"):
        CachedScan(tmp_path, "")(ConstantDetector([[0, 0, 4, 8]], [0.0]), make_drawn_video(draw_frame, 6))


def test_every_scanning_code_pattern_matches_a_file():
    for directory, patterns in cache.SCANNING_CODE.items():
        assert [pattern for pattern in patterns if not any(directory.glob(pattern))] == []
