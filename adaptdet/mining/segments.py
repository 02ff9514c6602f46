"""Sampling of segments from a video that has more frames than the budget. A segment is a sequence of frame numbers."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from adaptdet.io.video import Video
from adaptdet.mining.links import Clock

MIN_TRACKING_FPS = 6.0  # Pedestrians link reliably at this rate, and a higher one adds little information.
SEGMENT_SECONDS = 4.0
SHORT_VIDEO_FRAMES = 1000  # Frames. Up to this length, a video is cheap to scan whole and to decode again.


def sample_segments(video: Video, budget: int) -> Video:
    """Select at most `budget` frames: first by lowering the frame rate, then as evenly spaced contiguous segments."""
    if len(video) <= budget:
        return video
    stride, length = plan_sampling(video, budget)
    runs = [run[::stride] for run in split_contiguous_runs(video)]
    if sum(map(len, runs)) <= budget:
        segments = runs
    elif len(runs) == 1:
        starts = np.linspace(0, len(runs[0]) - length, budget // length).astype(int)
        segments = [runs[0][start : start + length] for start in starts]
    else:
        segments = select_segments(split_segments(runs, length), budget)
    frames = video.select(number for segment in segments for number in segment)
    return frames.with_disk_cache() if len(video) > SHORT_VIDEO_FRAMES else frames


def subsample_frames(video: Video, min_count: int) -> Video:
    """Select every nth frame, with the largest n that leaves `min_count` frames and `MIN_TRACKING_FPS`."""
    stride = min(plan_sampling(video, min_count)[0], len(video) // min_count)
    return video.select(video.numbers[:: max(stride, 1)])


def plan_sampling(video: Video, budget: int) -> tuple[int, int]:
    """Return the stride through the video's selected frames within a segment, and a segment's length in frames."""
    fps = 1 / Clock.of(video).frame_interval
    stride = max(int(fps / MIN_TRACKING_FPS), 1)
    return stride, min(max(round(SEGMENT_SECONDS * fps / stride), 2), budget)


def split_contiguous_runs(video: Video) -> list[Sequence[int]]:
    """Split the video's selected frame numbers at scene cuts and at gaps."""
    numbers = np.fromiter(video.numbers, np.int64)
    gap_indices = np.flatnonzero(np.diff(numbers) > 2 * Clock.of(video).stride) + 1
    boundaries = sorted({0, *gap_indices.tolist(), *numbers.searchsorted(video.cuts).tolist(), len(numbers)})
    return [video.numbers[start:stop] for start, stop in pairwise(boundaries)]


def split_segments(runs: Sequence[Sequence[int]], length: int) -> list[Sequence[int]]:
    """Split `runs` into segments of `length` frames, dropping the remainders. A shorter run is one segment."""
    return [run[start : start + length] for run in runs for start in range(0, max(len(run) - length, 0) + 1, length)]


def select_segments(candidates: Sequence[Sequence[int]], budget: int) -> list[Sequence[int]]:
    """Select as many evenly spaced `candidates` as fit in `budget` frames."""
    count = min(budget * len(candidates) // sum(map(len, candidates)), len(candidates))
    while True:
        segments = [candidates[index] for index in np.linspace(0, len(candidates) - 1, count).round().astype(int)]
        if sum(map(len, segments)) <= budget:
            return segments
        count -= 1
