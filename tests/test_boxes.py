import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_iou

from adaptdet.boxes import Detections, suppress_non_maxima, vote_boxes
from adaptdet_runtime.geometry import compute_ioa, compute_iou


def sample_boxes(count, seed):
    generator = torch.Generator().manual_seed(seed)
    corner, size = torch.rand(2, count, 2, generator=generator) * 60
    return torch.cat([corner, corner + size + 1], 1), torch.randn(count, generator=generator)


@given(st.integers(0, 40), st.integers(0, 99), st.floats(0.1, 0.9), st.booleans())
def test_nms_keeps_exactly_the_uncovered_boxes(count, seed, overlap, of_smaller):
    boxes, scores = sample_boxes(count, seed)
    kept = suppress_non_maxima(boxes, scores, overlap, of_smaller)
    fractions = compute_ioa(boxes[:, None], boxes)
    fractions = fractions.maximum(fractions.T) if of_smaller else fractions
    is_suppressed = ((fractions[:, kept] > overlap) & (scores[kept] > scores[:, None])).any(1)
    assert sorted(kept.tolist()) == (~is_suppressed).nonzero()[:, 0].tolist()


@given(st.integers(1, 60), st.integers(0, 99), st.floats(0.2, 0.9))
def test_voting_averages_overlapping_boxes(count, seed, overlap):
    (boxes, scores) = sample_boxes(count, seed)
    rows = torch.arange(0, count, 3)
    weights = (compute_iou(boxes[rows, None], boxes) > overlap) * scores.exp()
    torch.testing.assert_close(vote_boxes(boxes, scores.exp(), rows, overlap), weights @ boxes / weights.sum(1, True))
    assert torch.equal(vote_boxes(boxes, scores.exp(), rows, 1), boxes[rows])


def test_iou_matches_torchvision_and_is_zero_for_empty_boxes():
    boxes, _ = sample_boxes(20, 0)
    torch.testing.assert_close(compute_iou(boxes[:, None], boxes), box_iou(boxes, boxes))
    assert compute_iou(torch.zeros(4), torch.zeros(4)) == compute_ioa(torch.zeros(4), boxes[0]) == 0


def test_rows_group_by_frame_and_by_track():
    detections = Detections(*sample_boxes(4, 0), torch.tensor([7, 2, 7, 3]), torch.tensor([0, 0, -1, 4]))
    assert {frame: rows.tolist() for frame, rows in detections.group_by_frame()} == {2: [1], 3: [3], 7: [0, 2]}
    assert {track: rows.tolist() for track, rows in detections.group_by_track()} == {0: [1, 0], 4: [3]}
    assert list(Detections.cat([]).group_by_track()) == []


def test_mismatched_column_lengths_are_rejected():
    with pytest.raises(ValueError, match="shapes"):
        Detections.of(torch.zeros(2, 4), torch.zeros(3))
