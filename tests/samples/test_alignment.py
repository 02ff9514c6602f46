from dataclasses import replace

import torch
from hypothesis import given
from hypothesis import strategies as st

from adaptdet.boxes import Detections, make_person_boxes
from adaptdet.demo import small_scene
from adaptdet.mining.links import Clock
from adaptdet.samples.alignment import MIN_PIXEL_STD, compute_alignment_scores, select_aligned, smooth_tracks
from adaptdet_runtime.geometry import compute_iou


@given(st.integers(1, 12), st.integers(0, 1000))
def test_alignment_scores_sum_gaussian_densities(count, seed):
    patches = torch.randint(256, (count, 4, 3, 3), generator=torch.Generator().manual_seed(seed)).float()
    model = torch.distributions.Normal(patches.mean(0), (patches.var(0, correction=0) + MIN_PIXEL_STD**2).sqrt())
    torch.testing.assert_close(compute_alignment_scores(patches.byte()), model.log_prob(patches).exp().sum((1, 2, 3)))


def test_select_aligned_rejects_shifted_boxes():
    video, people, visibility = small_scene(people=2, fixture_count=0)
    people = people[visibility == 1]
    is_shifted = people.frames % 5 == 0
    signs = 1 - 2 * (people.frames % 2)
    responses = replace(people, boxes=people.boxes + (is_shifted * signs)[:, None] * torch.tensor([10, 6, 10, 6]))
    is_aligned = select_aligned(video, responses)
    assert not is_aligned[is_shifted].any()
    assert is_aligned[~is_shifted].float().mean() > 0.7
    assert select_aligned(video, responses, eta=0).all()


def test_smooth_tracks_removes_jitter_without_lag():
    frames = torch.arange(50)
    expected = make_person_boxes(torch.stack([20 + 3.0 * frames, torch.full((50,), 80.0)], 1), 60 + 0.3 * frames)
    jitter = 3.5 * torch.randn(50, 4, generator=torch.Generator().manual_seed(0))
    track = Detections(expected + jitter, torch.ones(50), frames, torch.zeros_like(frames))
    assert compute_iou(track.boxes, expected).mean() < 0.8
    assert compute_iou(smooth_tracks(track, Clock(25)).boxes, expected).mean() > 0.9
    assert compute_iou(smooth_tracks(replace(track, boxes=expected), Clock(25)).boxes, expected).min() > 0.98
