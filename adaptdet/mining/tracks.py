"""Offline tracks for one chunk of video: linked by the flow, reassociated, interpolated, smoothed and rescored."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from adaptdet.boxes import (
    CONFIDENT_MARGIN,
    UNTRACKED,
    WEAK_MARGIN,
    Detections,
    clip_boxes,
    make_person_boxes,
    probability_to_margin,
)
from adaptdet.io.video import Video
from adaptdet.mining.appearance import compute_video_descriptors, compute_visibility
from adaptdet.mining.links import Clock, boxes_to_states
from adaptdet.mining.network import FlowCosts, Network
from adaptdet.mining.reassociation import reassociate_tracklets
from adaptdet.mining.smoothing import compute_local_mean, fit_local_line
from adaptdet_runtime.errors import check_range
from adaptdet_runtime.geometry import compute_areas, compute_heights, compute_iou

MAX_FLOW_GAP = 1.5  # Seconds. Longer gaps are left to `reassociate_tracklets`, which uses more than two boxes.


@dataclass(frozen=True)
class TrackSettings:
    """The settings of offline tracking. docs/tracks.md describes them."""

    costs: FlowCosts = field(
        default_factory=lambda: FlowCosts(xi2=-0.95, entry=0.1, misfit=0.06, gap=0.05, max_gap=3.0)
    )
    refine: bool = True  # If false, the boxes are unchanged and Y only ranks them, as in the structural paper.
    untangle: bool = True  # Reassociate tracklets at crossings and across long occlusions.
    appearance: bool = True  # Use colour descriptors in reassociation, which decodes the video again.
    smoothing: float = 0.3  # The bandwidth of box smoothing, in seconds
    memory: float = 0.6  # The bandwidth of score smoothing, in seconds
    own_share: float = 0.25  # The weight of a box's unsmoothed score
    caution: float = 1.0  # A score is scaled by this power of the local mean IoU of smoothed and detected boxes.
    brief: float = 0.7  # A track of t seconds keeps t / (t + brief) of its score above the floor.

    def __post_init__(self) -> None:
        for name in ("smoothing", "memory"):
            check_range(f"tracks.{name}", getattr(self, name), 0.01, 60)
        check_range("tracks.own_share", self.own_share, 0, 1)
        check_range("tracks.caution", self.caution, 0, 20)
        check_range("tracks.brief", self.brief, 0, 60)


def track_chunk(
    detections: Detections,
    video: Video,
    floor: float,
    settings: TrackSettings | None = None,
    colours: Tensor | None = None,
) -> Detections:
    """Join detections into tracks with one flow. The arguments and the result are those of `make_tracks`."""
    if detections.probabilities:
        tracks = track_chunk(detections.as_margins(), video, probability_to_margin(floor), settings, colours)
        scores = WEAK_MARGIN + (tracks.scores + 1) / 2 * (CONFIDENT_MARGIN - WEAK_MARGIN)
        return replace(tracks, scores=scores.clamp(0, 1), probabilities=True)
    settings = settings or TrackSettings()
    clock = Clock.of(video)
    costs = settings.costs
    if settings.refine and settings.untangle:
        costs = replace(costs, max_gap=min(costs.max_gap, MAX_FLOW_GAP))
    tracks = replace(detections, tracks=Network.build(detections, clock, costs).solve(detections.scores).tracks)
    if settings.refine:
        if settings.untangle:
            tracks = _reassociate_tracks(tracks, video, clock, settings, colours)
        frame_numbers = torch.tensor(list(video.numbers), dtype=torch.int64)
        tracks = Detections.cat(
            _refine_track(tracks[rows], frame_numbers, clock, floor, settings) for _, rows in tracks.group_by_track()
        )
        tracks = replace(tracks, boxes=clip_boxes(tracks.boxes, video.width, video.height))
        tracks = tracks[compute_areas(tracks.boxes) > 0]
    else:
        tracks = _demote_untracked(tracks, floor)
    return tracks[tracks.frames.argsort(stable=True)]


def _reassociate_tracks(
    detections: Detections, video: Video, clock: Clock, settings: TrackSettings, colours: Tensor | None
) -> Detections:
    """Return the tracked rows of `detections` in frame order, with new track numbers."""
    rows = detections.frames.argsort(stable=True)
    rows = rows[detections.tracks[rows] != UNTRACKED]
    tracks = detections[rows]
    appearance = None
    if settings.appearance:
        descriptors = compute_video_descriptors(tracks, video) if colours is None else colours[rows]
        appearance = (descriptors, compute_visibility(tracks))
    return replace(tracks, tracks=reassociate_tracklets(tracks, clock, settings.costs.max_gap, appearance))


def _refine_track(
    track: Detections, frame_numbers: Tensor, clock: Clock, floor: float, settings: TrackSettings
) -> Detections:
    """Interpolate one track to every scanned frame between its ends, and smooth its boxes and scores."""
    first, last = torch.searchsorted(frame_numbers, track.frames[[0, -1]]).tolist()
    frames = frame_numbers[first : last + 1]
    detected_rows = torch.searchsorted(frames, track.frames)
    times = clock.to_relative_seconds(frames)
    aspect_ratios = (track.boxes[:, 2] - track.boxes[:, 0]) / compute_heights(track.boxes)
    states = torch.cat([boxes_to_states(track.boxes), aspect_ratios[:, None]], 1)
    states, _ = fit_local_line(times, _interpolate_values(times[detected_rows], states, times), settings.smoothing)
    boxes = make_person_boxes(states[:, :2], states[:, 2].exp(), states[:, 3])

    raw_scores = torch.zeros_like(times).index_put((detected_rows,), track.scores - floor)
    mean_scores = compute_local_mean(times, raw_scores, settings.memory)
    scores = settings.own_share * raw_scores + (1 - settings.own_share) * mean_scores
    # A box that is interpolated, or that smoothing has moved far from its detection, is less likely to be correct.
    overlaps = torch.zeros_like(times).index_put((detected_rows,), compute_iou(boxes[detected_rows], track.boxes))
    scores = scores * compute_local_mean(times, overlaps, settings.smoothing) ** settings.caution
    duration = float(clock.get_frame_durations(track.frames).sum())
    scores = floor + scores * duration / (duration + settings.brief)
    return Detections(boxes, scores, frames, track.tracks[:1].repeat(len(frames)))


def _interpolate_values(times: Tensor, values: Tensor, query_times: Tensor) -> Tensor:
    """Interpolate (N, D) `values` at sorted `times` linearly, to (M, D)."""
    right = torch.searchsorted(times, query_times).clamp(max=len(times) - 1)
    left = (right - 1).clamp(min=0)
    fractions = (query_times - times[left]) / (times[right] - times[left]).clamp(min=1e-9)
    return values[left].lerp(values[right], fractions[:, None])


def _demote_untracked(detections: Detections, floor: float) -> Detections:
    """Rank every detection in Y above every other. Each detection outside Y becomes a track of one box."""
    if not len(detections):
        return detections
    is_untracked = detections.tracks == UNTRACKED
    scores = torch.where(is_untracked, detections.scores - (detections.scores.max() - floor), detections.scores)
    tracks = torch.where(is_untracked, detections.tracks.max() + is_untracked.cumsum(0), detections.tracks)
    return replace(detections, scores=scores, tracks=tracks)
