from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from adaptdet.boxes import Detections, make_person_boxes
from adaptdet.copy_paste.selection import compute_neighbour_overlaps, sample_balanced_rows, subsample_tracks
from adaptdet_runtime.geometry import compute_ioa


@pytest.mark.parametrize("reduce", [torch.amax, torch.sum])
@given(st.integers(1, 12), st.integers(0, 1000))
def test_neighbour_overlaps_exclude_same_box_and_other_frames(reduce, count, seed):
    generator = torch.Generator().manual_seed(seed)
    centres = 40 * torch.rand(count, 2, generator=generator)
    boxes = make_person_boxes(centres, 20 + 80 * torch.rand(count, generator=generator))
    people = Detections.of(boxes, torch.ones(count), torch.randint(3, (count,), generator=generator))
    is_neighbour = (people.frames[:, None] == people.frames) & ~torch.eye(count, dtype=torch.bool)
    expected = reduce(compute_ioa(boxes[:, None], boxes) * is_neighbour, 1)
    torch.testing.assert_close(compute_neighbour_overlaps(people[::2], people, reduce), expected[::2])


def test_subsample_tracks_drops_from_longest_track_first():
    tracks = torch.tensor([0] * 30 + [1] * 3 + [2] * 10)
    people = replace(Detections.of(torch.zeros(43, 4), torch.ones(43), torch.arange(43)), tracks=tracks)
    subsample = subsample_tracks(people, 15, torch.Generator().manual_seed(0))
    assert subsample.tracks.bincount().tolist() == [6, 3, 6]
    assert (subsample.frames.diff() > 0).all()


def test_balanced_rows_are_uniform_over_groups():
    group_indices = torch.tensor([0] * 98 + [3, 7])
    rows = sample_balanced_rows(group_indices, 3000, torch.Generator().manual_seed(0))
    assert group_indices[rows].unique(return_counts=True)[1].tolist() == pytest.approx([1000] * 3, rel=0.1)
