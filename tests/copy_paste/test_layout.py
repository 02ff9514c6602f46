import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from adaptdet.boxes import make_person_boxes
from adaptdet.copy_paste.layout import MAX_OCCLUDED_FRACTION, PlacementModel, sample_crop_positions
from adaptdet_runtime.geometry import compute_heights, compute_ioa

OBSERVED_BOXES = make_person_boxes(torch.tensor([[100.0, 80]] * 99 + [[300, 200]]), torch.tensor([50.0] * 99 + [100]))
PLACEMENT = PlacementModel(OBSERVED_BOXES, None, 400, 260)


def test_sampled_boxes_are_distinct_in_frame_and_balanced_over_positions():
    boxes = PLACEMENT.sample_boxes(1000, torch.Generator().manual_seed(0))
    assert 0.4 < (compute_heights(boxes) > 75).float().mean() < 0.6
    assert len(boxes.unique(dim=0)) > 700
    assert boxes[:, 3].max() < 266


@given(st.integers(0, 1000))
def test_frame_boxes_are_depth_sorted_with_bounded_occlusion(seed):
    boxes = PLACEMENT.sample_frame_boxes(torch.Generator().manual_seed(seed))
    assert len(boxes) and (boxes[:, 3].diff() >= 0).all()
    assert compute_ioa(boxes[:, None], boxes).triu(1).max() < MAX_OCCLUDED_FRACTION


@given(st.integers(0, 1000))
def test_crop_positions_are_depth_sorted_with_positive_sizes(seed):
    _, y, sizes = sample_crop_positions(128, 60, 0.4, np.random.default_rng(seed)).T
    assert (np.diff(y) >= 0).all()
    assert sizes.min() > 20
