from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import encode_video, make_drawn_video, read_images

from adaptdet import open_video
from adaptdet.io import video as video_module
from adaptdet.mining.frame_selection import select_training_frames
from adaptdet.mining.links import Clock
from adaptdet.mining.segments import sample_segments, split_contiguous_runs
from adaptdet_runtime.video.pyav import PyAVClip

BACKGROUND = torch.randint(40, 160, (12, 16, 1), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
BACKGROUND = BACKGROUND.repeat_interleave(4, 0).repeat_interleave(4, 1).repeat(1, 1, 3)
ACTIVE_RANGES = (range(3000, 3600), range(16000, 16600))


def draw_frame(number):
    """One corner flickers in every frame, and an object moves only in `ACTIVE_RANGES`."""
    image = BACKGROUND.clone()
    image[:16, :16] = number * 37 % 256
    if any(number in active_range for active_range in ACTIVE_RANGES):
        image[24:40, number % 56 : number % 56 + 6] = 255
    return image


def test_selection_prefers_active_segments_and_reads_few_frames():
    draw_spy = Mock(side_effect=draw_frame)
    frames = select_training_frames(make_drawn_video(draw_spy, 20_000), 100).frames
    starts = [run[0] for run in split_contiguous_runs(frames)]
    assert len(frames) == 100
    assert draw_spy.call_count < 400
    assert all(any(start in active_range for start in starts) for active_range in ACTIVE_RANGES)
    assert all(any(start in active_range for active_range in ACTIVE_RANGES) for start in starts)


def test_selection_keeps_only_dominant_view():
    video = make_drawn_video(lambda number: draw_frame(number).flip(0) if number < 6000 else draw_frame(number), 20_000)
    selection = select_training_frames(video, 100)
    assert len(selection.frames) == 100
    assert selection.frames.numbers[0] >= 6000
    assert "The view changes" in selection.notes[1]


@pytest.mark.parametrize(("cache_bytes", "decoded_count"), [(10**9, 0), (20 * BACKGROUND.numel(), 30)])
def test_selected_frames_are_cached_up_to_byte_limit(cache_bytes, decoded_count, tmp_path, monkeypatch):
    video = open_video(encode_video(tmp_path / "a.mp4", [draw_frame(number) for number in range(600)], fps=25))
    monkeypatch.setattr(video_module, "MAX_CACHED_BYTES", cache_bytes)
    frames = select_training_frames(video, 50).frames
    assert all(run[0] in video.key_frames for run in split_contiguous_runs(frames))
    expected = read_images(video.select(frames.numbers))
    decoded_numbers = []
    original_read = PyAVClip.read

    def record_read(clip, numbers):
        decoded_numbers.extend(numbers)
        return original_read(clip, numbers)

    monkeypatch.setattr(PyAVClip, "read", record_read)
    assert torch.equal(torch.stack(read_images(frames)), torch.stack(expected))
    assert len(decoded_numbers) == decoded_count


def test_segments_do_not_cross_cuts_or_gaps():
    video = replace(make_drawn_video(draw_frame, 4000), scene_cuts=tuple(range(130, 4000, 130)))
    sampled = sample_segments(video, 300)
    for frames, segment_count in ((sampled, 12), (sample_segments(sampled, 100), 4)):
        assert [len(run) for run in split_contiguous_runs(frames)] == [25] * segment_count


@given(st.integers(1, 5000), st.sampled_from([1, 7, 25, 60]), st.integers(2, 300))
def test_segments_fit_budget(length, fps, budget):
    sampled = sample_segments(make_drawn_video(draw_frame, length, fps), budget)
    assert 0 < len(sampled) <= budget
    assert len(sampled) == length or length > budget
    assert Clock.of(sampled).frame_interval <= max(1 / 6, 1 / fps)
