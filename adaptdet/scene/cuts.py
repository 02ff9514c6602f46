"""Scene cut detection, and the dominant view of a fixed camera that has been moved."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from adaptdet.features.crops import downscale_image, to_bytes
from adaptdet.io.video import Frame, Video
from adaptdet.progress import track_progress
from adaptdet.scene.motion import SAMPLED_FRAMES, has_view_drift
from adaptdet.scene.view_matching import EDGE_PIXELS, compute_edges, is_same_view

SUBSAMPLED_SIDE = 256
# Mean changes of log brightness from one frame to the next.
MAX_STATIC_DIFFERENCE = 0.02  # Below this, the view is the same.
MIN_BLANK_DIFFERENCE = 0.12  # Above this, a change to or from a textureless image is a cut.
NEIGHBOUR_COUNT = 6  # Frames in each direction whose scores a cut must exceed
STATIC_FACTOR = 1.5  # The factor by which it must exceed a neighbour that kept the view
MOVING_FACTOR = 2.5  # The factor for a neighbour that changed the view
PROBE_COUNT = 24
MIN_VIEW_PROBES = 3  # Probes that a fixed view must contain
MIN_FIXED_FRACTION = 0.75  # Of all probes. If fewer are in fixed views, the camera is moving.


def make_thumbnail(image: Tensor) -> Tensor:
    """Return a small (h, w, 1) uint8 grey copy of an (H, W, 3) image."""
    step = max(min(image.shape[:2]) // SUBSAMPLED_SIDE, 1)
    return to_bytes(downscale_image(image[::step, ::step].contiguous().cpu(), EDGE_PIXELS).mean(0)[..., None])


def compute_cut_score(before: Tensor, after: Tensor) -> float:
    """Return the exposure-invariant difference of two thumbnails: positive if the view changed, else negative."""
    first, second = ((grey / grey.mean().clamp(min=20) + 0.15).log() for grey in (before.float(), after.float()))
    difference = second - first
    magnitude = float((difference - difference.mean()).abs().mean())
    is_same = magnitude < MAX_STATIC_DIFFERENCE or is_same_view(compute_edges(before), compute_edges(after))
    return magnitude if is_same is False or (is_same is None and magnitude > MIN_BLANK_DIFFERENCE) else -magnitude


class CutScorer:
    """Computes the cut score of each frame during another pass over the video."""

    def __init__(self) -> None:
        self.into: dict[int, float] = {}
        self.latest: Tensor | None = None  # A thumbnail

    def observe(self, frame: Frame) -> Tensor:
        """Record the cut score of this frame against the previous one, and return its image."""
        before = self.latest
        self.latest = make_thumbnail(frame.image)
        self.into[frame.number] = 0.0 if before is None else compute_cut_score(before, self.latest)
        return frame.image


def mark_cuts(video: Video, cut_scores: Tensor) -> Video:
    """Return the video with `scene_cuts` set, given the (N,) cut score of each selected frame."""
    padded_scores = F.pad(cut_scores, (NEIGHBOUR_COUNT, NEIGHBOUR_COUNT))
    cuts = []
    for index in (cut_scores > 0).nonzero()[:, 0].tolist():
        neighbours = padded_scores[index : index + 2 * NEIGHBOUR_COUNT + 1]
        limits = torch.where(neighbours > 0, MOVING_FACTOR * neighbours, -STATIC_FACTOR * neighbours)
        # The largest limit is its own, and the second may be the cut back after a flash.
        if cut_scores[index] > limits.topk(3).values[-1]:
            cuts.append(video.numbers[index])
    return replace(video, scene_cuts=tuple(cuts))


def detect_cuts(video: Video) -> Video:
    """Return the video with `scene_cuts` set. It is read once, unless they are known."""
    if video.scene_cuts is not None:
        return video
    scorer = CutScorer()
    for frame in track_progress(video, "Looking for cuts"):
        scorer.observe(frame)
    return mark_cuts(video, torch.tensor(list(scorer.into.values())))


def find_dominant_view(thumbnails: Sequence[Tensor]) -> Tensor:
    """Return an (N,) mask of the thumbnails, in time order, that show the commonest view: all, if the camera moves."""
    all_frames = torch.ones(len(thumbnails), dtype=torch.bool)
    probes = {index: compute_edges(thumbnails[index]) for index in _sample_evenly(range(len(thumbnails)), PROBE_COUNT)}
    probes = {index: view for index, view in probes.items() if is_same_view(view, view)}
    views = [view for view in _group_by_view(probes) if len(view) >= MIN_VIEW_PROBES]
    fixed_views = [
        view for view in views if not has_view_drift([probes[index] for index in _sample_evenly(view, SAMPLED_FRAMES)])
    ]
    if not fixed_views or sum(map(len, fixed_views)) < MIN_FIXED_FRACTION * len(probes):
        return all_frames
    dominant = max(fixed_views, key=len)

    def is_dominant(index: int) -> bool:
        view = compute_edges(thumbnails[index])
        nearest = sorted(dominant, key=lambda probe: abs(probe - index))[:2]
        return any(is_same_view(probes[probe], view) for probe in nearest)

    return torch.tensor([is_dominant(index) for index in range(len(thumbnails))])


def _group_by_view(probes: dict[int, Tensor]) -> list[list[int]]:
    """Add each probe to the view whose latest probe it matches, so that a slow change of light splits no view."""
    views: list[list[int]] = []
    for index, edges in probes.items():
        view = next((view for view in reversed(views) if is_same_view(probes[view[-1]], edges)), None)
        if view:
            view.append(index)
        else:
            views.append([index])
    return views


def has_view_change(thumbnails: Sequence[Tensor], cut_scores: Tensor) -> bool:
    """Return whether the view changes between consecutive thumbnails, or gradually between sampled ones."""
    indices = _sample_evenly(range(len(thumbnails)), PROBE_COUNT)
    return bool((cut_scores > 0).any()) or any(
        compute_cut_score(thumbnails[a], thumbnails[b]) > 0 for a, b in pairwise(indices)
    )


def _sample_evenly(values: Sequence[int], count: int) -> list[int]:
    return [values[index] for index in np.linspace(0, len(values) - 1, min(count, len(values))).round().astype(int)]
