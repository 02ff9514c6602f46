"""A template tracker with a constant-velocity prior, which continues through frames with no detection.

This is the tracker of the boosted adaptation paper (section 2.1), which specifies only the confidence of Eq. 1.
"""

from bisect import bisect_right
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from adaptdet.boxes import Detections, make_person_boxes, set_aspect_ratio
from adaptdet.features.crops import Window, crop_windows
from adaptdet.io.video import Video
from adaptdet.mining.links import Clock
from adaptdet.progress import track_progress
from adaptdet_runtime.errors import InputError, check_numbers
from adaptdet_runtime.geometry import compute_centres, compute_heights, compute_ioa, compute_iou

TEMPLATE_WINDOW = Window(height=20, width=6, person_height=22)  # The body, with as little background as possible
MAX_SEARCH_RADIUS = 14  # Template pixels
# Standard deviations of the velocity, in person heights per second: for a new track, and once it has an estimate.
INITIAL_VELOCITY_STD = 1.0
VELOCITY_STD = 0.35
MOTION_WEIGHT = 0.15  # The cost, in log appearance error, of one squared standard deviation from the prediction
MAX_APPEARANCE_ERROR = 32.0  # Mean grey levels. Above it the person is occluded, and the prediction is used.
# Time constants of the moving averages, in seconds
POSITION_TIME_CONSTANT = 0.1
VELOCITY_TIME_CONSTANT = 0.3
HEIGHT_TIME_CONSTANT = 0.3
TEMPLATE_TIME_CONSTANT = 0.5


@dataclass(frozen=True)
class TemplateTrackerSettings:
    """The tracker's settings, including the constants of Eq. 1."""

    threshold: float = 0.3  # The "high precision setting": the score that starts a track or confirms it
    support_threshold: float = -0.3  # The score that still updates a track and keeps it active
    overlap: float = 0.5  # theta_1 of Eq. 1
    decay: float = 0.8  # mu of Eq. 1
    max_gap: float = 1.0  # Seconds for which a track continues with no detection
    min_confirmed: float = 0.4  # Seconds of confident detections, and at least 3 of them, that a track needs

    def __post_init__(self) -> None:
        check_numbers(self, ("threshold", "support_threshold"))
        if not (0 < self.overlap < 1 and 0 < self.decay < 1):
            raise InputError(f"overlap and decay must lie between 0 and 1, but are {self.overlap} and {self.decay}.")


class _TrackStates(NamedTuple):
    """The active tracks, one per row."""

    ids: Tensor  # (N,) int64
    centres: Tensor  # (N, 2)
    heights: Tensor  # (N,)
    velocities: Tensor  # (N, 2) pixels per second
    templates: Tensor  # (N, height, width, 3) float
    confidences: Tensor  # (N,) c of Eq. 1
    ages: Tensor  # (N,) seconds since the first detection
    gaps: Tensor  # (N,) seconds since the last detection

    @classmethod
    def from_boxes(cls, image: Tensor, boxes: Tensor, first_id: int) -> "_TrackStates":
        ids = first_id + torch.arange(len(boxes))
        centres = compute_centres(boxes)
        templates = crop_windows(image, boxes, TEMPLATE_WINDOW).float()
        zeros = torch.zeros(len(boxes))
        return cls(ids, centres, compute_heights(boxes), torch.zeros_like(centres), templates, zeros + 1, zeros, zeros)

    @property
    def boxes(self) -> Tensor:
        return make_person_boxes(self.centres, self.heights)

    def select_rows(self, rows: Tensor) -> "_TrackStates":
        return _TrackStates(*(column[rows] for column in self))

    def concatenate_rows(self, other: "_TrackStates") -> "_TrackStates":
        return _TrackStates(*(torch.cat(columns) for columns in zip(self, other, strict=True)))


def track_people(video: Video, detections: Detections, settings: TemplateTrackerSettings | None = None) -> Detections:
    """Track the detections through `video`. No track crosses a scene cut.

    Static false positives are tracked too: `mining.static` removes them.

    Returns:
        The tracking responses of the confirmed tracks, numbered from 0. Their scores are the confidences of Eq. 1.
    """
    settings = settings or TemplateTrackerSettings()
    detections = detections.to("cpu").above(min(settings.threshold, settings.support_threshold))
    detections = replace(detections, boxes=set_aspect_ratio(detections.boxes))[compute_heights(detections.boxes) >= 1]
    detections_by_frame = {number: detections[rows] for number, rows in detections.group_by_frame()}
    cuts = video.cuts
    responses = []
    next_id = 0
    for _, shot in groupby(track_progress(video, "Tracking people"), lambda frame: bisect_right(cuts, frame.number)):
        states = None
        previous_number = 0
        for number, image in shot:
            frame_detections = detections_by_frame.get(number, Detections.empty())
            elapsed = float(video.times[number] - video.times[previous_number])
            states, new_count = _process_frame(states, image.cpu(), elapsed, frame_detections, next_id, settings)
            next_id += new_count
            previous_number = number
            frames = torch.full_like(states.ids, number)
            responses.append(Detections(states.boxes, states.confidences, frames, states.ids))
    return _select_confirmed_tracks(Detections.cat(responses), video, settings)


def _process_frame(
    states: _TrackStates | None,
    image: Tensor,
    elapsed: float,
    detections: Detections,
    next_id: int,
    settings: TemplateTrackerSettings,
) -> tuple[_TrackStates, int]:
    """Update, start and end tracks, `elapsed` seconds after the last frame. Also returns the number started."""
    starts_track = detections.scores >= settings.threshold
    if states is not None:
        states = states.select_rows(states.gaps + elapsed <= max(settings.max_gap, elapsed) + 1e-4)
    if states is None or not len(states.ids):
        return _TrackStates.from_boxes(image, detections.boxes[starts_track], next_id), int(starts_track.sum())
    states, matched_rows = _update_states(states, image.float(), elapsed, detections, settings)
    starts_track[matched_rows] = False
    starts_track &= ~(compute_iou(detections.boxes[:, None], states.boxes[states.gaps == 0]) > settings.overlap).any(1)
    new_states = _TrackStates.from_boxes(image, detections.boxes[starts_track], next_id)
    states = states.concatenate_rows(new_states)
    is_in_frame = compute_ioa(states.boxes, torch.tensor([0, 0, image.shape[1], image.shape[0]])) > 0.5
    # A lost track that drifts onto a detected person would duplicate their track.
    is_on_detection = (compute_iou(states.boxes[:, None], states.boxes[states.gaps == 0]) > 0.75).any(1)
    is_duplicate = is_on_detection & (states.gaps > 0.3)
    return states.select_rows(is_in_frame & ~is_duplicate), len(new_states.ids)


def _update_states(
    states: _TrackStates, image: Tensor, elapsed: float, detections: Detections, settings: TemplateTrackerSettings
) -> tuple[_TrackStates, Tensor]:
    """Advance the tracks by one frame. Also returns the rows of `detections` that they matched."""
    centres = _match_templates(states, image, elapsed)
    rows, detection_rows = _assign_detections(make_person_boxes(centres, states.heights), detections, settings)
    matched = detections[detection_rows]
    gaps = states.gaps + elapsed
    ages = states.ages + elapsed

    def compute_gains(time_constant: float, interval: Tensor) -> Tensor:
        """(N,) the weight of a new measurement: that of a cumulative mean at first, then of an exponential one."""
        return (1 - (-interval / time_constant).exp()).maximum(interval / (ages + elapsed))

    position_gains = compute_gains(POSITION_TIME_CONSTANT, gaps)[rows, None]
    centres[rows] = centres[rows].lerp(compute_centres(matched.boxes), position_gains)
    heights = states.heights.clone()
    heights[rows] = heights[rows].lerp(compute_heights(matched.boxes), compute_gains(HEIGHT_TIME_CONSTANT, gaps)[rows])
    velocity_gains = (elapsed / ages).maximum(compute_gains(VELOCITY_TIME_CONSTANT, torch.tensor(elapsed)))
    velocities = states.velocities.lerp((centres - states.centres) / elapsed, velocity_gains[:, None])
    patches = crop_windows(image, make_person_boxes(centres, heights)[rows], TEMPLATE_WINDOW)
    templates = states.templates.clone()
    templates[rows] = templates[rows].lerp(patches, compute_gains(TEMPLATE_TIME_CONSTANT, gaps)[rows, None, None, None])
    gaps[rows] = 0

    confidences = settings.decay * states.confidences  # Eq. 1
    confidences[rows[matched.scores >= settings.threshold]] = 1
    return _TrackStates(states.ids, centres, heights, velocities, templates, confidences, ages, gaps), detection_rows


def _match_templates(states: _TrackStates, image: Tensor, elapsed: float) -> Tensor:
    """(N, 2) the centres that minimise each template's appearance error plus its distance from the prediction."""
    window = TEMPLATE_WINDOW
    predicted_centres = states.centres + elapsed * states.velocities
    velocity_stds = torch.where(states.ages > 0, VELOCITY_STD, INITIAL_VELOCITY_STD)
    position_stds = window.person_height * velocity_stds * elapsed + 0.7
    radius = min(MAX_SEARCH_RADIUS, int(2 * position_stds.max()) + 1)
    search_window = Window(window.height + 2 * radius, window.width + 2 * radius, window.person_height)
    search_areas = crop_windows(image, make_person_boxes(predicted_centres, states.heights), search_window)
    patches = search_areas.unfold(1, window.height, 1).unfold(2, window.width, 1).permute(0, 1, 2, 4, 5, 3)
    errors = torch.cdist(patches.flatten(3).flatten(1, 2), states.templates.flatten(1)[:, None], p=1)[..., 0]
    errors /= states.templates[0].numel()
    steps = torch.arange(-radius, radius + 1.0)
    offsets = torch.cartesian_prod(steps, steps).flip(1)
    costs = (errors + 2).log() + MOTION_WEIGHT * offsets.square().sum(1) / position_stds[:, None] ** 2 / 2
    best_offsets = (-40 * costs).softmax(1) @ offsets  # A soft argmin has subpixel precision.
    is_visible = errors.gather(1, costs.argmin(1, keepdim=True)) < MAX_APPEARANCE_ERROR
    return predicted_centres + best_offsets * is_visible * states.heights[:, None] / window.person_height


def _assign_detections(
    boxes: Tensor, detections: Detections, settings: TemplateTrackerSettings
) -> tuple[Tensor, Tensor]:
    """Match rows of `boxes` and `detections` one to one at an IoU above theta_1, preferring confident detections."""
    overlaps = compute_iou(boxes[:, None], detections.boxes)
    gains = (overlaps + 0.25 * (detections.scores >= settings.threshold)) * (overlaps > settings.overlap)
    rows, columns = map(torch.from_numpy, linear_sum_assignment(gains.numpy(), maximize=True))
    is_matched = gains[rows, columns] > 0
    return rows[is_matched], columns[is_matched]


def _select_confirmed_tracks(responses: Detections, video: Video, settings: TemplateTrackerSettings) -> Detections:
    """Keep the tracks with `min_confirmed` seconds of confident detections, and renumber them from 0."""
    if not len(responses):
        return responses
    min_count = max(3, settings.min_confirmed / Clock.of(video).frame_interval)
    confirmed = responses[(torch.bincount(responses.tracks, responses.scores == 1) >= min_count)[responses.tracks]]
    return replace(confirmed, tracks=confirmed.tracks.unique(return_inverse=True)[1])
