"""Choose frames: those to label, those to hold out for validation, and weighted subsets of them."""

import numpy as np

from adaptdet.io.video import Video
from adaptdet.mining.links import Clock
from adaptdet.mining.segments import sample_segments, subsample_frames

SUFFICIENT_FRAME_COUNT = 250  # Beyond this many, frames that are close in time add only cost.
BLOCK_SECONDS = 1.0
HOLD_OUT_PERIOD = 7  # One block in this many is held out.


def select_frames_to_label(video: Video, max_frames: int) -> Video:
    """Return at most `max_frames` frames in contiguous segments, cached on disk for repeated reading."""
    return subsample_frames(sample_segments(video, max_frames), SUFFICIENT_FRAME_COUNT).with_disk_cache()


def select_held_out_frames(video: Video) -> list[int]:
    """Return the frame numbers of short blocks spread over the video."""
    block_length = round(BLOCK_SECONDS / Clock.of(video).frame_interval)
    block_length = max(min(block_length, len(video) // (3 * HOLD_OUT_PERIOD)), 1)
    return [
        frame_number
        for index, frame_number in enumerate(video.numbers)
        if index // block_length % HOLD_OUT_PERIOD == HOLD_OUT_PERIOD // 2
    ]


def select_key_frames(video: Video, weights: np.ndarray, held_out_frames: list[int], count: int) -> list[int]:
    """Return at most `count` frame numbers, sampled by the (frames,) `weights` and stratified by `held_out_frames`."""
    frame_numbers = np.array(video.numbers)
    is_held_out = np.isin(frame_numbers, held_out_frames)
    held_out_count = min(round(count * is_held_out.mean()), count - 1) if count < len(video) else int(is_held_out.sum())
    key_frames = []
    for mask, stratum_count in ((is_held_out, held_out_count), (~is_held_out, count - held_out_count)):
        if stratum_count and mask.any():
            key_frames += frame_numbers[mask][sample_systematically(weights[mask], stratum_count)].tolist()
    return sorted(key_frames)


def sample_systematically(weights: np.ndarray, count: int) -> list[int]:
    """Return at most `count` ascending indices, evenly spaced in the cumulative sum of the positive (N,) `weights`."""
    if count >= len(weights):
        return list(range(len(weights)))
    weights = weights / weights.sum()
    for _ in range(5):  # An index can be drawn only once, so its excess weight goes to the others.
        weights = np.minimum(weights, 1 / count)
        weights /= weights.sum()
    indices = np.searchsorted(weights.cumsum(), (np.arange(count) + 0.5) / count)
    return np.unique(indices.clip(max=len(weights) - 1)).tolist()
