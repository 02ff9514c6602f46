"""Online tracking with time constants in seconds, so that one set of defaults holds at 2 frames a second as at 30.

As in ByteTrack, a weak box continues a track but starts none. Boxes are matched by a Kalman filter's likelihood and by
colour, because at low frame rates they do not overlap.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from adaptdet_runtime.errors import InputError, check_range
from adaptdet_runtime.geometry import compute_iou, compute_side_lengths, match_optimal
from adaptdet_runtime.tracking import kalman
from adaptdet_runtime.tracking.appearance import (
    BANDS,
    compute_colour_costs,
    compute_colour_descriptors,
    compute_visibility,
)

MAX_COST = 7.5  # Of a match: a negative log likelihood, relative to that of a perfect match
MAX_WEAK_COST = 6.0  # The same for a box below the threshold
WEAK_NOISE_FACTOR = 3.0  # Of the variance of such a box
LOW_RATE_STEP = 0.4  # The seconds between frames from which the limits on the cost are relaxed
TENTATIVE_COST = 1.0  # So that a confirmed track has priority
TENTATIVE_TIMEOUT = 0.6  # Seconds
COLOUR_SECONDS = 3.0  # The time constant of a track's mean colours
MAX_NEW_IOU = 0.5  # A box that overlaps a matched one by more starts no track.

TRACK_DTYPE = np.dtype(
    [
        ("serial", np.int64),  # Unique from the track's first frame
        ("id", np.int64),  # 0 until the track is confirmed
        ("row", np.int64),  # Of its box in the latest detections, or -1
        *kalman.KALMAN_FIELDS,
        ("last_seconds", float),
        ("hit_seconds", float),  # For how long it had a box above the threshold
        ("hit_count", np.int64),
        ("colours", float, 3 * BANDS),
        ("colour_weight", float),  # From 0 to 1
    ]
)


class Tracks(NamedTuple):
    """The people in one frame who have an identity."""

    boxes: np.ndarray  # (N, 4) as they were detected
    scores: np.ndarray  # (N,)
    ids: np.ndarray  # (N,) int64, from 1
    rows: np.ndarray  # (N,) their rows in the frame's detections


NO_TRACKS = Tracks(np.zeros((0, 4), np.float32), np.zeros(0, np.float32), np.zeros(0, np.int64), np.zeros(0, np.int64))


@dataclass
class Tracker:
    """Assigns identities to detections, frame by frame.

    Args:
        frame_rate: used only when `update` gets no timestamp.
        threshold: the probability from which a box starts a track. Weaker ones, down to `floor`, only continue one.
        lost_seconds: the timeout of a track that has no detection.
        confirm_seconds: how long someone must be detected, in at least two frames, before they get an identity.
        next_id: the first identity.

    Raises:
        InputError: if a value is out of range.

    Example:
        >>> tracker = Tracker(frame_rate=5)
        >>> for x in (0, 8, 16):
        ...     tracks = tracker.update((np.array([[x, 0, x + 20, 50]]), np.array([0.9])))
        >>> tracks.ids.tolist()
        [1]
    """

    frame_rate: float = 25.0
    threshold: float = 0.5
    floor: float = 0.1
    lost_seconds: float = 3.0
    confirm_seconds: float = 0.2
    next_id: int = 1

    def __post_init__(self) -> None:
        check_range("frame_rate", self.frame_rate, 0, above=True)
        check_range("threshold", self.threshold, 0, 1)
        check_range("floor", self.floor, 0, 1)
        check_range("lost_seconds", self.lost_seconds, 0)
        check_range("confirm_seconds", self.confirm_seconds, 0)
        self.states = np.zeros(0, TRACK_DTYPE)  # Sorted by serial
        self.seconds = -math.inf  # The latest frame's timestamp
        self.next_serial = 0

    @property
    def alive(self) -> set[int]:
        """The identities that have not timed out."""
        return set(self.states["id"].tolist()) - {0}

    def __len__(self) -> int:
        return len(self.states)

    def update(
        self,
        detections: Any,
        seconds: float | None = None,
        image: np.ndarray | None = None,
        frame_size: tuple[int, int] | None = None,
    ) -> Tracks:
        """Process the next frame's detections. Include weak ones, which continue a partly occluded person's track.

        Args:
            detections: (N, 4) boxes and (N,) probabilities as a pair, or adaptdet's or supervision's `Detections`.
            seconds: the frame's timestamp.
            image: the (H, W, 3) frame. With it, people's colours help to tell them apart.
            frame_size: the width and height of the frame that the boxes refer to, if `image` is a resized copy.

        Raises:
            InputError: if `detections` has another form.
        """
        boxes, scores = parse_detections(detections)
        step = self._advance_time(seconds)
        rows = np.flatnonzero((scores >= min(self.floor, self.threshold)) & (compute_side_lengths(boxes) > 0).all(1))
        if not len(rows):
            return NO_TRACKS

        # Each detection is described as the track that it would start.
        candidates = np.zeros(len(rows), TRACK_DTYPE)
        kalman.initialise_filters(candidates, boxes[rows])
        candidates["row"] = rows
        candidates["last_seconds"] = self.seconds
        candidates["hit_count"] = scores[rows] >= self.threshold
        candidates["hit_seconds"] = candidates["hit_count"] * step
        if image is not None:
            image = np.asarray(image)
            scale = len(image) / frame_size[1] if frame_size else 1
            candidates["colours"] = compute_colour_descriptors(image, boxes[rows] * scale)
            candidates["colour_weight"] = compute_visibility(boxes[rows])

        track_indices = _match_candidates(self.states, candidates, self.seconds - step, step)
        is_matched = track_indices >= 0
        self._correct_tracks(track_indices[is_matched], candidates[is_matched], step)
        unmatched = candidates[~is_matched & (candidates["hit_count"] > 0)]
        if len(unmatched):
            overlaps = compute_iou(boxes[unmatched["row"], None], boxes[rows[is_matched]]).max(1, initial=0)
            self._start_tracks(unmatched[overlaps < MAX_NEW_IOU])
        self._confirm_tracks()

        indices = np.flatnonzero((self.states["row"] >= 0) & (self.states["id"] > 0))
        indices = indices[np.argsort(self.states["row"][indices])]
        rows = self.states["row"][indices]
        return Tracks(boxes[rows], scores[rows], self.states["id"][indices], rows)

    def remove_tracks(self, serials: np.ndarray) -> None:
        """End the tracks that have these serial numbers."""
        self.states = self.states[~np.isin(self.states["serial"], serials)]

    def assign_ids(self, serials: np.ndarray, ids: np.ndarray) -> None:
        """Give each existing track in `serials` the corresponding identity."""
        self.states["id"][np.searchsorted(self.states["serial"], serials)] = ids

    def reset(self) -> None:
        """End every track. The next frame may have any timestamp, and no identity is used again."""
        self.states = np.zeros(0, TRACK_DTYPE)
        self.seconds = -math.inf

    def _advance_time(self, seconds: float | None) -> float:
        """Drop the tracks that have timed out, predict the others, and return the time step in seconds."""
        is_first_frame = self.seconds == -math.inf
        if seconds is None:
            seconds = 0.0 if is_first_frame else self.seconds + 1 / self.frame_rate
        step = 1 / self.frame_rate if is_first_frame else max(seconds - self.seconds, 1e-3)
        self.seconds = seconds
        if len(self.states):
            timeouts = np.where(self.states["id"] > 0, self.lost_seconds, min(TENTATIVE_TIMEOUT, self.lost_seconds))
            is_alive = seconds - self.states["last_seconds"] <= timeouts + min(step, self.lost_seconds) + 1e-6
            if not is_alive.all():
                self.states = self.states[is_alive]
            self.states["row"] = -1
            kalman.predict_states(self.states, step)
        return step

    def _correct_tracks(self, indices: np.ndarray, candidates: np.ndarray, step: float) -> None:
        states = self.states[indices]
        noise_factors = np.where(candidates["hit_count"], 1, WEAK_NOISE_FACTOR)
        kalman.correct_states(states, candidates["mean"][:, 0], noise_factors, step)
        states["row"] = candidates["row"]
        states["last_seconds"] = self.seconds
        states["hit_count"] += candidates["hit_count"]
        states["hit_seconds"] += candidates["hit_seconds"]
        weights = candidates["colour_weight"] * min(step / COLOUR_SECONDS, 0.5)
        states["colour_weight"] += weights * (1 - states["colour_weight"])
        gains = weights / states["colour_weight"].clip(1e-6)
        states["colours"] += gains[:, None] * (candidates["colours"] - states["colours"])
        self.states[indices] = states

    def _start_tracks(self, candidates: np.ndarray) -> None:
        candidates["serial"] = self.next_serial + np.arange(len(candidates))
        candidates["colour_weight"] *= 0.2
        self.next_serial += len(candidates)
        self.states = np.concatenate([self.states, candidates], dtype=TRACK_DTYPE)

    def _confirm_tracks(self) -> None:
        states = self.states
        has_evidence = (states["hit_count"] > 1) & (states["hit_seconds"] >= self.confirm_seconds)
        indices = np.flatnonzero((states["id"] == 0) & has_evidence)
        states["id"][indices] = self.next_id + np.arange(len(indices))
        self.next_id += len(indices)


def parse_detections(detections: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return (N, 4) boxes and (N,) scores from any form that `Tracker.update` takes. A non-finite box scores -1."""
    if hasattr(detections, "xyxy"):
        confidence = np.ones(len(detections)) if detections.confidence is None else detections.confidence
        detections = detections.xyxy, confidence
    elif hasattr(detections, "as_probabilities"):
        detections = detections.boxes.detach().cpu(), detections.as_probabilities().scores.detach().cpu()
    try:
        boxes, scores = (np.asarray(column, np.float32) for column in detections)
        boxes = boxes.reshape(len(scores), 4)
    except (TypeError, ValueError):
        raise InputError("Detections must be (N, 4) boxes and (N,) probabilities, as a pair.") from None
    return boxes, np.where(np.isfinite(boxes).all(1), scores, np.float32(-1))


def _match_candidates(states: np.ndarray, candidates: np.ndarray, previous_seconds: float, step: float) -> np.ndarray:
    """Return the index of each candidate's track, or -1."""
    costs = kalman.compute_motion_costs(states, candidates["mean"][:, 0])
    colour_weights = np.minimum(2 * states["colour_weight"][:, None], candidates["colour_weight"])
    costs += compute_colour_costs(states["colours"], candidates["colours"]) * colour_weights
    costs += TENTATIVE_COST * (states["id"] == 0)[:, None]
    # At a low frame rate every prediction is uncertain, which must not end a track that was in the previous frame.
    was_visible = states["last_seconds"] > previous_seconds - step / 2
    costs -= 2 * math.log(max(step / LOW_RATE_STEP, 1)) * was_visible[:, None]
    rows, columns = match_optimal(np.where(candidates["hit_count"], MAX_COST, MAX_WEAK_COST) - costs)
    track_indices = np.full(len(candidates), -1)
    track_indices[columns] = rows
    return track_indices
