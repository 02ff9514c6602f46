"""Tracklet reassociation, which repairs identity switches at crossings and joins tracks across long occlusions.

The flow's costs are pairwise, so two crossing tracks may exchange identities, and a long occlusion ends a track. Here
all tracks are split at successive times, and the tracklets before each split are assigned again to those after it,
using about a second of motion and appearance on each side.
"""

from dataclasses import dataclass
from itertools import count, pairwise, zip_longest
from typing import NamedTuple

import numpy as np
from torch import Tensor

from adaptdet.boxes import Detections
from adaptdet.mining.links import PRIOR_VELOCITY_STD, Clock, boxes_to_states

# In seconds
SPLIT_INTERVAL = 0.2
MOTION_TIME_CONSTANT = 0.5
APPEARANCE_TIME_CONSTANT = 1.5
CONTEXT_SECONDS = 2.5  # On each side of a split, beyond the longest gap
ERROR_CORRELATION_SECONDS = 0.15  # Boxes closer in time than this have correlated errors.
# Standard deviations of x and y in person heights, and of the natural logarithm of the height
POSITION_STD = np.array([0.1, 0.08, 0.1])
ACCELERATION_STD = np.array([0.28, 0.15, 0.06])  # Per second squared
APPEARANCE_STD = 0.5
MAX_CUE_COST = 4.0  # From velocity or appearance alone, because people do turn, and do walk into shade
GAP_COST = 0.7  # Per second
END_COST = 4.0  # Of ending a track, and again of starting one
FLOW_BONUS = 1.0  # For keeping the flow's association


class _Observations(NamedTuple):
    """Tracked boxes, one per row."""

    tracks: np.ndarray  # (N,)
    times: np.ndarray  # (N,) seconds
    states: np.ndarray  # (N, 3) from `boxes_to_states`
    descriptors: np.ndarray  # (N, D)
    visibility: np.ndarray  # (N,) from 0 to 1

    def select_rows(self, rows: np.ndarray) -> "_Observations":
        return _Observations(*(column[rows] for column in self))


@dataclass(frozen=True, eq=False)
class _Endpoints:
    """The estimated states of T tracklets at their ends nearest to a split."""

    tracks: np.ndarray  # (T,)
    times: np.ndarray  # (T,)
    states: np.ndarray  # (T, 3)
    velocities: np.ndarray  # (T, 3)
    velocity_variances: np.ndarray  # (T, 3) in the units of the standard deviations above, squared
    descriptors: np.ndarray  # (T, D)
    descriptor_confidences: np.ndarray  # (T,) from 0 to 1


@dataclass(frozen=True, eq=False)
class _AssignmentProblem:
    """The assignment of tracklets before a split to tracklets after it."""

    past_tracks: list[int]
    future_tracks: list[int]
    gains: np.ndarray  # (past, future) the cost saved by joining each pair

    def find_changes(self) -> dict[int, int | None]:
        """Map each future tracklet whose track number should change to its new number, or to None to start a track."""
        from scipy.optimize import linear_sum_assignment

        new_ids: dict[int, int | None] = {track: None for track in self.future_tracks if track in self.past_tracks}
        for row, column in zip(*linear_sum_assignment(self.gains, maximize=True), strict=True):
            if self.gains[row, column]:
                new_ids[self.future_tracks[column]] = self.past_tracks[row]
        return {old_id: new_id for old_id, new_id in new_ids.items() if old_id != new_id}

    def score_changes(self, changes: dict[int, int | None]) -> float:
        """Compute the gain of making `changes` at this split."""
        return sum(
            self._get_gain(new_id, old_id) - self._get_gain(old_id, old_id) / 2 for old_id, new_id in changes.items()
        )

    def _get_gain(self, past_track: int | None, future_track: int) -> float:
        if past_track is None or past_track not in self.past_tracks or future_track not in self.future_tracks:
            return 0
        return self.gains[self.past_tracks.index(past_track), self.future_tracks.index(future_track)]


def reassociate_tracklets(
    people: Detections, clock: Clock, max_gap: float, appearance: tuple[Tensor, Tensor] | None
) -> Tensor:
    """Reassign track numbers. No track crosses one of the clock's cuts.

    Args:
        people: N tracked boxes in frame order.
        clock: of their frames.
        max_gap: the longest time, in seconds, across which two tracklets may be joined.
        appearance: (N, D) descriptors and (N,) visibility from `mining.appearance`, or None to use motion alone.

    Returns:
        (N,) track numbers from 0.
    """
    tracks = people.tracks.numpy().copy()  # Changed in place, split by split
    times = clock.to_seconds(people.frames).numpy()
    if appearance:
        descriptors, visibility = (column.numpy() for column in appearance)
    else:
        descriptors = np.zeros((len(people), 1))
        visibility = np.zeros(len(people))
    observations = _Observations(tracks, times, boxes_to_states(people.boxes).double().numpy(), descriptors, visibility)
    context = np.array([-1, 1]) * (max_gap + CONTEXT_SECONDS)

    def build_problem(start: int, split: int, stop: int) -> _AssignmentProblem:
        """For the rows from `start` to `stop`, split before row `split`."""
        first, last = start + times[start:stop].searchsorted(times[split] + context)
        past, future = (
            _estimate_endpoints(observations.select_rows(rows), clock.frame_interval)
            for rows in (np.arange(min(first, split - 1), split)[::-1], np.arange(split, last))
        )
        gains = _compute_gains(past, future, max_gap + clock.frame_interval)
        return _AssignmentProblem(past.tracks.tolist(), future.tracks.tolist(), gains)

    unused_ids = count(tracks.max(initial=0) + 1)
    for start, stop in pairwise(np.searchsorted(people.frames.numpy(), [0, *clock.cuts, np.inf])):
        splits = start + np.unique(times[start:stop] // SPLIT_INTERVAL, return_index=True)[1][1:]
        for split, next_split in zip_longest(splits, splits[1:]):
            problem = build_problem(start, split, stop)
            changes = problem.find_changes()
            if not changes:
                continue
            # A switch shows shortly before the tracks meet, so a change is deferred while its gain still rises.
            gain = problem.score_changes(changes)
            if next_split and build_problem(start, next_split, stop).score_changes(changes) > gain:
                continue
            old_tracks = tracks[split:stop].copy()
            for old_id, new_id in changes.items():
                tracks[split:stop][old_tracks == old_id] = next(unused_ids) if new_id is None else new_id
    return people.tracks.new_tensor(np.unique(tracks, return_inverse=True)[1])


def _estimate_endpoints(observations: _Observations, frame_interval: float) -> _Endpoints:
    """Fit each tracklet by exponentially weighted ridge regression. Rows are ordered by distance from the split."""
    from scipy.sparse import csc_array

    tracks, times, states, descriptors, visibility = observations
    ids, nearest_rows, track_indices = np.unique(tracks, return_index=True, return_inverse=True)
    offsets = times - times[nearest_rows][track_indices]
    sparsity_pattern = (track_indices, np.arange(len(tracks) + 1))
    independence = min(frame_interval / ERROR_CORRELATION_SECONDS, 1)
    weights = csc_array((np.exp(-abs(offsets) / MOTION_TIME_CONSTANT) * independence, *sparsity_pattern))
    total_weights = weights @ np.ones((len(tracks), 1))
    mean_offsets = weights @ offsets[:, None] / total_weights
    mean_states = weights @ states / total_weights
    centred_offsets = offsets[:, None] - mean_offsets[track_indices]
    precisions = weights @ centred_offsets**2 + (POSITION_STD / 2 / PRIOR_VELOCITY_STD) ** 2
    velocities = weights @ (centred_offsets * (states - mean_states[track_indices])) / precisions

    decay = np.exp(-abs(offsets) / APPEARANCE_TIME_CONSTANT)
    appearance_weights = csc_array((decay * visibility * frame_interval, *sparsity_pattern))
    visible_seconds = appearance_weights @ np.ones(len(tracks))
    return _Endpoints(
        tracks=ids,
        times=times[nearest_rows],
        states=mean_states - velocities * mean_offsets,
        velocities=velocities,
        velocity_variances=(POSITION_STD / 2) ** 2 / precisions,
        descriptors=appearance_weights @ descriptors / (visible_seconds[:, None] + 1e-9),
        descriptor_confidences=visible_seconds / (visible_seconds + 0.3),
    )


def _compute_gains(past: _Endpoints, future: _Endpoints, max_gap: float) -> np.ndarray:
    """(past, future) the cost saved by joining two tracklets, against ending the first and starting the second."""
    gaps = (future.times - past.times[:, None])[..., None]
    heights = np.exp((past.states[:, None, 2:] + future.states[:, 2:]) / 2)
    units = np.concatenate([heights, heights, np.ones_like(heights)], 2)
    past_variances = past.velocity_variances[:, None]
    summed_variances = past_variances + future.velocity_variances
    # The velocity across the gap is the inverse-variance weighted mean of the two.
    velocities = past.velocities[:, None] * future.velocity_variances + future.velocities * past_variances
    velocities /= summed_variances
    fused_variances = past_variances * future.velocity_variances / summed_variances
    position_variances = POSITION_STD**2 + gaps**2 * (fused_variances + ACCELERATION_STD**2 / 4)
    position_errors = ((future.states - past.states[:, None] - velocities * gaps) / units) ** 2 / position_variances
    velocity_changes = (future.velocities - past.velocities[:, None]) / units
    velocity_errors = velocity_changes**2 / (summed_variances + ACCELERATION_STD**2 * (1 + gaps))
    appearance_errors = ((future.descriptors - past.descriptors[:, None]) ** 2).sum(2) / APPEARANCE_STD**2 / 2
    appearance_confidences = np.minimum(past.descriptor_confidences[:, None], future.descriptor_confidences)

    costs = (position_errors + np.log(position_variances / POSITION_STD**2)).sum(2) / 2 + GAP_COST * gaps[..., 0]
    costs += np.minimum(velocity_errors.sum(2) / 2, MAX_CUE_COST)
    costs += (np.minimum(appearance_errors, MAX_CUE_COST) - 1) * appearance_confidences
    gains = (2 * END_COST - costs).clip(0)
    return np.where(past.tracks[:, None] == future.tracks, gains + FLOW_BONUS, gains * (gaps[..., 0] <= max_gap))
