import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import make_drawn_video

from adaptdet.methods.distill.sampling import sample_systematically, select_held_out_frames


@given(st.lists(st.floats(0.001, 100), min_size=1, max_size=50), st.integers(1, 60))
def test_systematic_sample_is_sorted_unique_and_within_count(weights, count):
    indices = sample_systematically(np.array(weights), count)
    assert 0 < len(indices) <= count
    assert indices == sorted(set(indices))
    assert indices[-1] < len(weights)


def test_held_out_frames_form_blocks_over_whole_video():
    frame_numbers = np.array(select_held_out_frames(make_drawn_video(lambda _: torch.zeros(8, 8).byte(), 700, fps=10)))
    assert len(frame_numbers) == 100
    assert (np.diff(frame_numbers) > 1).sum() == 9
    assert frame_numbers[-1] > 630
