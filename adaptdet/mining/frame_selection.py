"""Selection of training frames: one view of the camera and, in a long video, the segments with the most motion."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from adaptdet.io.video import Video
from adaptdet.mining.links import Clock
from adaptdet.mining.segments import plan_sampling, select_segments, split_contiguous_runs, split_segments
from adaptdet.progress import track_progress
from adaptdet.scene.cuts import compute_cut_score, find_dominant_view, has_view_change, make_thumbnail, mark_cuts

# A probe is the first two frames of a candidate segment, whose difference measures the segment's activity.
PROBE_INTERVAL = 10.0  # Seconds
PROBES_PER_SEGMENT_RANGE = (3, 40)  # For each segment that fits in the budget
MIN_PIXEL_CHANGE = 12  # Grey levels
MAX_CHANGE_FREQUENCY = 0.6  # A pixel that changes in a larger fraction of the probes shows leaves, water or a clock.
# Of the activity of the last segment that would fit in the budget. Above it, segments are chosen by even spacing.
MIN_RELATIVE_ACTIVITY = 0.5


@dataclass(frozen=True, eq=False)
class FrameSelection:
    """The training frames, and sentences that tell the user how they were chosen."""

    frames: Video  # With its scene cuts marked
    notes: list[str]


def select_training_frames(video: Video, budget: int) -> FrameSelection:
    """Select at most `budget` frames of `video`, all of its dominant view unless the camera moves."""
    frames = video
    other_view_frames: list[int] = []
    if len(video) > budget:
        frames, other_view_frames = _select_active_segments(video, budget)
    thumbnails = [make_thumbnail(frame.image) for frame in track_progress(frames, "Detecting scene cuts")]
    cut_scores = _compute_cut_scores(thumbnails)
    is_dominant = _mask_dominant_view(thumbnails, cut_scores)
    numbers = torch.tensor(list(frames.numbers), dtype=torch.int64)
    frames = mark_cuts(frames, cut_scores).select(numbers[is_dominant])
    other_view_frames += numbers[~is_dominant].tolist()
    notes = []
    if len(video) > budget:
        notes.append(f"Of {len(video):,} frames, the {len(frames):,} with the most motion were chosen for training.")
    if other_view_frames:
        notes.append(
            f"The view changes: frame {min(other_view_frames) + 1} shows a different view from frame "
            f"{frames.numbers[0] + 1}. Only the most frequent view was used for training. To adapt to another, give "
            "its frames with --frames."
        )
    return FrameSelection(frames, notes)


def _select_active_segments(video: Video, budget: int) -> tuple[Video, list[int]]:
    """Return the selected segments' frames, and the numbers of the probed frames that show another view."""
    stride, length = plan_sampling(video, budget)
    runs = split_contiguous_runs(video)
    if sum(len(run[::stride]) for run in runs) <= budget:
        return video.select(number for run in runs for number in run[::stride]).with_disk_cache(), []
    segment_count = budget // length
    candidates = _split_at_key_frames(runs, video.key_frames, stride, length)
    if len(candidates) < 1.5 * segment_count:
        candidates = split_segments([run[::stride] for run in runs], length)
    duration = len(video) * Clock.of(video).frame_interval
    probe_count = int(np.clip(duration / PROBE_INTERVAL, *(segment_count * np.array(PROBES_PER_SEGMENT_RANGE))))
    candidates = select_segments(candidates, probe_count * length)

    probe_frames = video.select(number for segment in candidates for number in segment[:2])
    thumbnails = {number: make_thumbnail(image) for number, image in track_progress(probe_frames, "Measuring activity")}
    first_thumbnails = [thumbnails[segment[0]] for segment in candidates]
    is_dominant = _mask_dominant_view(first_thumbnails, _compute_cut_scores(first_thumbnails))
    other_view_frames = [candidates[index][0] for index in (~is_dominant).nonzero()[:, 0].tolist()]
    candidates = [candidates[index] for index in is_dominant.nonzero()[:, 0].tolist()]
    activity = _measure_activity([(thumbnails[segment[0]], thumbnails[segment[:2][-1]]) for segment in candidates])
    segments = _select_by_activity(candidates, activity, budget)
    return video.select(number for segment in segments for number in segment).with_disk_cache(), other_view_frames


def _select_by_activity(candidates: Sequence[Sequence[int]], activity: Tensor, budget: int) -> list[Sequence[int]]:
    """Select evenly spaced segments among the most active. If too few have any activity, all of those are included."""
    ranking = activity.argsort(descending=True, stable=True).tolist()
    fitting_count = int(np.searchsorted(np.cumsum([len(candidates[index]) for index in ranking]), budget, "right"))
    min_activity = MIN_RELATIVE_ACTIVITY * activity.topk(fitting_count).values[-1]
    required_count = int((activity > 0).sum()) if min_activity == 0 else 0
    required = [candidates[index] for index in ranking[:required_count]]
    optional = [candidates[index] for index in sorted(ranking[required_count : int((activity >= min_activity).sum())])]
    return required + (select_segments(optional, budget - sum(map(len, required))) if optional else [])


def _split_at_key_frames(
    runs: Sequence[Sequence[int]], key_frames: Sequence[int], stride: int, length: int
) -> list[Sequence[int]]:
    """Return disjoint segments that start at key frames, so that a probe decodes few frames."""
    segments = []
    for run in runs:
        stop = 0
        for key_frame in key_frames[bisect_left(key_frames, run[0]) : bisect_left(key_frames, run[-1])]:
            start = bisect_left(run, key_frame)
            if stop <= start <= len(run) - stride * length:
                stop = start + stride * length
                segments.append(run[start:stop:stride])
    return segments


def _measure_activity(probes: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """(N,) the number of pixels that change between the two thumbnails of each probe."""
    change_masks = []
    for first, second in probes:
        difference = second.short() - first
        change_masks.append((difference - difference.median()).abs() > MIN_PIXEL_CHANGE)
    is_stable = sum(mask.short() for mask in change_masks) <= MAX_CHANGE_FREQUENCY * len(change_masks)
    return torch.stack([(mask & is_stable).sum() for mask in change_masks])


def _compute_cut_scores(thumbnails: Sequence[Tensor]) -> Tensor:
    """(N,) the cut score of each thumbnail against the previous one, and 0 for the first."""
    scores = [0.0, *(compute_cut_score(previous, current) for previous, current in pairwise(thumbnails))]
    return torch.tensor(scores[: len(thumbnails)])


def _mask_dominant_view(thumbnails: Sequence[Tensor], cut_scores: Tensor) -> Tensor:
    if has_view_change(thumbnails, cut_scores):
        return find_dominant_view(thumbnails)
    return torch.ones_like(cut_scores, dtype=torch.bool)
