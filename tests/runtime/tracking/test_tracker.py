import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

from adaptdet_runtime import InputError, Tracker
from adaptdet_runtime.geometry import match_optimal


def make_boxes(*feet):
    return np.array([[x - 10, y - 50, x + 10, y] for x, y in feet], np.float32).reshape(-1, 4)


@pytest.mark.parametrize("fps", [2, 7, 30])
def test_identities_survive_occlusion_at_any_frame_rate(fps):
    tracker = Tracker()
    rng = np.random.default_rng(0)
    pairs = set()
    for seconds in np.arange(0, 8, 1 / fps):
        boxes = make_boxes((40 * seconds, 100), (320 - 40 * seconds, 110)) + rng.normal(0, 0.7, (2, 4))
        visible_count = 1 if abs(seconds - 4) < 0.6 else 2
        tracks = tracker.update((boxes[:visible_count], np.full(visible_count, 0.9)), seconds)
        pairs |= set(zip(tracks.rows.tolist(), tracks.ids.tolist(), strict=True))
    assert pairs == {(0, 1), (1, 2)}


def test_weak_box_continues_track_but_starts_none():
    tracker = Tracker(frame_rate=10)
    for frame in range(20):
        scores = [0.9 if frame < 5 else 0.2, 0.2, 0.9 if frame == 10 else 0]
        tracks = tracker.update((make_boxes((frame, 100), (200, 100), (400, 100)), scores))
    assert tracks.ids.tolist() == [1]
    assert tracker.next_id == 2


def test_overhead_box_is_tracked_at_two_sizes_a_second():
    tracker = Tracker(frame_rate=2)
    ids = [tracker.update(([[0, 40 * frame, 40, 40 * frame + 40]], [0.9])).ids.tolist() for frame in range(5)]
    assert ids == [[], [1], [1], [1], [1]]


@pytest.mark.parametrize("reduction", [1, 4])
def test_colour_resolves_ambiguous_match_at_any_image_resolution(reduction):
    tracker = Tracker(frame_rate=1)
    for red_x, blue_x in [(92, 108), (92, 108), (92, 108), (104, 96)]:
        image = np.zeros((120, 200, 3), np.uint8)
        image[:, red_x - 4 : red_x + 4, 0] = 255
        image[:, blue_x - 4 : blue_x + 4, 2] = 255
        detections = make_boxes((red_x, 100), (blue_x, 100)), [0.9, 0.9]
        tracks = tracker.update(detections, image=image[::reduction, ::reduction], frame_size=(200, 120))
    assert tracks.ids.tolist() == [1, 2]


def test_update_accepts_adaptdet_and_supervision_detections():
    import torch

    from adaptdet import Detections, to_supervision

    detections = Detections.of(torch.from_numpy(make_boxes((50, 100))), torch.ones(1))
    for converted in (detections, to_supervision(detections)):
        tracker = Tracker(frame_rate=2)
        assert [tracker.update(converted).ids.tolist() for _ in range(2)] == [[], [1]]
    with pytest.raises(InputError, match="pair"):
        Tracker().update(np.zeros((3, 5)))


@given(st.integers(0, 7), st.integers(0, 7), st.integers(0, 10**6))
def test_match_optimal_equals_scipy(row_count, column_count, seed):
    gains = np.random.default_rng(seed).normal(0.3, 1, (row_count, column_count))
    expected = gains.clip(0)[linear_sum_assignment(-gains.clip(0))].sum()
    assert gains[match_optimal(gains)].sum() == pytest.approx(expected)
