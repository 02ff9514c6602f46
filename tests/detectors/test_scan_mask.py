from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from adaptdet import load
from adaptdet.boxes import make_person_boxes
from adaptdet.demo import small_scene
from adaptdet.detectors.scan_mask import MIN_CHANGE, ScanMask
from adaptdet.features.crops import compute_box_means
from adaptdet.kernels.dispatch import allocate_aligned
from adaptdet.kernels.masks import find_row_runs
from adaptdet.scene.background import Background
from adaptdet.scene.priors import ScenePriors
from adaptdet_runtime.geometry import compute_iou

VIDEO, PEOPLE, _ = small_scene()
IMAGE = next(iter(VIDEO.select([20]))).image
PRIORS = ScenePriors(VIDEO.width, VIDEO.height, background=Background.learn(VIDEO, PEOPLE))
both_kinds = pytest.mark.parametrize("kind", ["dpm", "cascade"])


def assert_recall_is_kept(detector):
    exact = detector.with_settings(skip_unchanged=False).detect(IMAGE, -0.5)
    detections = detector.detect(IMAGE, -0.7)
    overlaps, rows = compute_iou(exact.boxes[:, None], detections.boxes).max(1)
    assert len(exact) and overlaps.min() > 0.9
    torch.testing.assert_close(detections.scores[rows], exact.scores, atol=0.02, rtol=0)


@both_kinds
def test_skipping_unchanged_windows_keeps_recall(kind):
    detector = load(kind).with_priors(PRIORS)
    assert_recall_is_kept(detector)
    centres = np.arange(30.0, 150, 4), np.arange(10.0, 230, 4)
    assert ScanMask.from_detector(detector, IMAGE, PRIORS).select_windows(*centres, 60).mean() < 0.6


@both_kinds
def test_people_in_background_are_detected(kind):
    assert_recall_is_kept(load(kind).with_priors(replace(PRIORS, background=Background(IMAGE))))


@both_kinds
def test_empty_scene_mask_covers_only_person_like_regions(kind):
    empty = PRIORS.background.image
    centres = (np.arange(30.0, 150), np.arange(10.0, 230))
    assert (
        0 < ScanMask.from_detector(load(kind, floor=-0.5), empty, PRIORS).select_windows(*centres, 60).mean() < 0.25
    )  # The poster
    assert not ScanMask.from_detector(load(kind, floor=9), empty, PRIORS).select_windows(*centres, 60).any()
    assert not len(load(kind, floor=9).with_priors(PRIORS).detect(empty))


@given(st.integers(0, 99), st.floats(20, 90))
def test_mask_thresholds_box_means_and_runs_cover_it(seed, height):
    interest = (torch.rand(45, 60, generator=torch.Generator().manual_seed(seed)) < 0.1).float()
    # The irrational start keeps box edges off half cells, which the kernel rounds up and torch rounds to even.
    rows = np.arange(np.pi / 10, 180, 1.7)
    columns = np.arange(np.pi / 10, 240, 5.3)
    mask = ScanMask.from_map(interest, IMAGE).select_windows(rows, columns, height)
    centres = torch.cartesian_prod(torch.from_numpy(rows), torch.from_numpy(columns)).flip(1)
    means = compute_box_means(interest, make_person_boxes(centres, torch.full_like(centres[:, 0], height)) / 4).view(
        mask.shape
    )
    assert (mask == (means >= MIN_CHANGE).numpy())[(means - MIN_CHANGE).abs() > 1e-6].all()
    is_covered = np.zeros_like(mask)
    for top, left, bottom, right in find_row_runs(mask):
        is_covered[top:bottom, left:right] = True
    assert (is_covered == mask).all()


def test_memory_is_recycled_only_when_unreferenced():
    kept = torch.from_numpy(allocate_aligned(300, 1000))[5:]
    address = kept.data_ptr() - 20_000
    other = allocate_aligned(300, 1000)
    assert other.ctypes.data != address
    del kept
    assert allocate_aligned(300, 1000).ctypes.data == address
