"""Turn a tracker's boxes into smooth, linked and thinned trajectories, one second behind the video.

The horizon is the time up to which trajectories are final. It advances in steps of `SAMPLE_SECONDS`. At each step, new
tracks are linked to lost ones or start a trajectory, and every visible trajectory gets a point.
"""

import math

import numpy as np

from adaptdet_runtime.counting.ground_point import select_anchor, update_overhead_evidence
from adaptdet_runtime.counting.linking import find_duplicates, link_tracks
from adaptdet_runtime.counting.observations import ObservationBuffer, select_by_serial
from adaptdet_runtime.counting.rules import MAX_STEP_SECONDS
from adaptdet_runtime.counting.smoothing import MOTION_DTYPE, Window
from adaptdet_runtime.counting.trajectories import POINT_DTYPE
from adaptdet_runtime.tracking.tracker import Tracker

SAMPLE_SECONDS = 0.5
DELAY_SECONDS = 1.0  # Of the horizon, behind the latest frame
HISTORY_SECONDS = 2.0  # Of the observations that are kept behind the horizon
TIME_TOLERANCE = 1e-4  # So that rounding in timestamps moves no frame across the horizon
MAX_FRAME_SECONDS = 1.0  # The rest of a longer interval between frames is an outage, in which no track times out.

MIN_HIT_SECONDS = 0.4  # A track with fewer seconds of boxes above the threshold is a flicker.
# How long a lost trajectory waits to be continued.
WALKING_TIMEOUT = 8.0
STANDING_TIMEOUT = 10.0
BORDER_TIMEOUT = 1.0  # For someone who was leaving the frame
MIN_WALKING_SPEED = 0.2  # In the person's sizes per second
# People are detected a little after they appear, and are lost a little before they go. The ends of a trajectory are
# extended by this much of their velocity.
EXTRAPOLATION_SECONDS = 0.5

DEAD_BAND = 0.03  # In the person's sizes. A smaller movement leaves the anchor where it is.
MAX_POINT_INTERVAL = 5.0  # The seconds between the stored points of someone who stands still

TRAJECTORY_DTYPE = np.dtype(
    [
        ("serial", np.int64),  # Of the track that continues it
        ("is_centre", bool),  # The anchor, which is fixed when the trajectory starts
        ("point", POINT_DTYPE),  # The latest
        ("emitted_seconds", np.float64),  # The time of the latest point that thinning kept
        ("end", MOTION_DTYPE),  # At the latest observation
        ("outage_seconds", np.float64),  # Since the latest observation
    ]
)
BUILDER_DTYPE = np.dtype(
    [
        ("first_seconds", np.float64),  # Of the first frame since the start or the last flush
        ("seconds", np.float64),  # Of the latest frame
        ("horizon", np.float64),
        ("anchor", "U6"),
        ("overhead_evidence", np.float64, 2),
    ]
)


class TrajectoryBuilder:
    """Builds trajectories from `tracker`, and gives a linked track the identity of the one that it continues.

    Args:
        anchor: "feet", "centre", or "auto" to choose between them from the shapes of walkers' boxes.
    """

    def __init__(self, tracker: Tracker, anchor: str) -> None:
        self._tracker = tracker
        self._requested_anchor = anchor
        self.buffer = ObservationBuffer()
        self.trajectories = np.zeros(0, TRAJECTORY_DTYPE)  # Those in progress
        self.state = np.array((math.nan, math.nan, math.nan, "feet", (0, 0)), BUILDER_DTYPE)
        self._pieces: list[np.ndarray] = []

    @property
    def anchor(self) -> str:
        """The anchor of new trajectories: "feet" or "centre"."""
        return str(self.state["anchor"]) if self._requested_anchor == "auto" else self._requested_anchor

    def update(self, seconds: float) -> np.ndarray:
        """Return the `POINT_DTYPE` points that become final once the frame at `seconds` is in `buffer`."""
        horizon = ((seconds + TIME_TOLERANCE) // SAMPLE_SECONDS) * SAMPLE_SECONDS - DELAY_SECONDS
        if math.isnan(self.state["seconds"]):
            self.state["first_seconds"] = seconds
            self.state["horizon"] = horizon
            self.state["seconds"] = seconds
        outage_seconds = max(seconds - self.state["seconds"] - MAX_FRAME_SECONDS, 0)
        self.state["seconds"] = seconds
        if horizon > self.state["horizon"]:
            self._advance_horizon(horizon)
            self.trajectories["outage_seconds"] += outage_seconds * (self.trajectories["end"]["seconds"] < seconds)
            self._end_trajectories(self._find_timeouts())
        return self._take_points()

    def flush(self) -> np.ndarray:
        """End every trajectory, and return the remaining points. The next frame may have any timestamp."""
        self._advance_horizon(self.state["seconds"] + SAMPLE_SECONDS)
        self._end_trajectories(np.ones(len(self.trajectories), bool))
        self.buffer = ObservationBuffer()
        self.state["seconds"] = math.nan
        return self._take_points()

    def _take_points(self) -> np.ndarray:
        points = np.concatenate(self._pieces) if self._pieces else np.zeros(0, POINT_DTYPE)
        self._pieces = []
        return points

    def _advance_horizon(self, horizon: float) -> None:
        seconds = self.buffer.observations["seconds"]
        step_ends = np.unique(np.ceil((seconds - TIME_TOLERANCE) / SAMPLE_SECONDS)) * SAMPLE_SECONDS
        step_ends = step_ends[(step_ends > self.state["horizon"]) & (step_ends <= horizon)]
        if len(seconds):
            window = Window(self.buffer.observations)
            self._update_ends(window)
            for step_end in step_ends.tolist():
                self._start_trajectories(window, step_end + TIME_TOLERANCE)
                self._sample_trajectories(window, step_end + TIME_TOLERANCE)
        self.state["horizon"] = horizon
        self.buffer.discard_before(horizon - HISTORY_SECONDS)

    def _fit_motion(self, window: Window, rows: np.ndarray) -> np.ndarray:
        """Return the `MOTION_DTYPE` of each of the window's tracks at its observation in `rows`."""
        is_centre = np.full(len(rows), self.anchor == "centre")
        trajectory_rows, indices = self._locate_trajectories(window)
        is_centre[indices] = self.trajectories["is_centre"][trajectory_rows]
        motion = window.fit_motion(rows, is_centre)
        tracks = select_by_serial(self._tracker.states, window.serials)
        motion["colours"] = tracks["colours"]
        motion["colour_weight"] = tracks["colour_weight"]
        return motion

    def _locate_trajectories(self, window: Window) -> tuple[np.ndarray, ...]:
        """Return the rows of the trajectories that have observations, and their tracks' indices in `window`."""
        return np.nonzero(self.trajectories["serial"][:, None] == window.serials)

    def _update_ends(self, window: Window) -> None:
        """Record each trajectory's latest motion, and learn the anchor from it."""
        ends = self._fit_motion(window, window.last_rows)
        rows, indices = self._locate_trajectories(window)
        is_newer = ends["seconds"][indices] > self.trajectories["end"]["seconds"][rows]
        self.trajectories["end"][rows[is_newer]] = ends[indices[is_newer]]
        self.trajectories["outage_seconds"][rows[is_newer]] = 0

        speeds = _compute_speeds(ends)
        mask = (speeds > MIN_WALKING_SPEED) & ~ends["is_cut"].any(1) & (ends["seconds"] == self.state["seconds"])
        boxes = window.observations["box"][window.last_rows[mask]]
        evidence = update_overhead_evidence(self.state["overhead_evidence"], boxes, speeds[mask] * SAMPLE_SECONDS)
        self.state["overhead_evidence"] = evidence
        self.state["anchor"] = select_anchor(evidence, self.anchor)

    def _start_trajectories(self, window: Window, horizon: float) -> None:
        """Link each confirmed track that has no trajectory, or start one for it if it is no flicker or duplicate."""
        tracks = select_by_serial(self._tracker.states, window.serials)
        past_counts = window.count_until(horizon - SAMPLE_SECONDS)
        is_ready = (tracks["id"] > 0) & (window.count_until(horizon) > past_counts)
        is_ready[self._locate_trajectories(window)[1]] = False
        if not is_ready.any():
            return
        indices = np.flatnonzero(is_ready)
        starts = self._fit_motion(window, np.minimum(window.first_rows + past_counts, window.last_rows))
        ends = self._fit_motion(window, window.last_rows)

        rows, columns = link_tracks(self.trajectories["end"], starts[indices], ends["seconds"][indices])
        linked = indices[columns]
        self._tracker.remove_tracks(self.trajectories["serial"][rows])
        self._tracker.assign_ids(window.serials[linked], self.trajectories["point"]["track"][rows])
        self.trajectories["serial"][rows] = window.serials[linked]
        self.trajectories["end"][rows] = ends[linked]
        self.trajectories["outage_seconds"][rows] = 0

        indices = np.delete(indices, columns)
        indices = indices[tracks["hit_seconds"][indices] >= MIN_HIT_SECONDS]
        indices = indices[~find_duplicates(window, indices, self._locate_trajectories(window)[1])]
        starts = starts[indices]
        trajectories = np.zeros(len(indices), TRAJECTORY_DTYPE)
        trajectories["serial"] = window.serials[indices]
        trajectories["is_centre"] = self.anchor == "centre"
        trajectories["point"] = _make_points(tracks["id"][indices], starts)
        trajectories["emitted_seconds"] = starts["seconds"]
        trajectories["end"] = ends[indices]
        # Someone who is there in the first frame did not just appear.
        is_extended = (starts["seconds"] > self.state["first_seconds"]) & (_compute_speeds(starts) > MIN_WALKING_SPEED)
        starts["position"] -= EXTRAPOLATION_SECONDS * starts["velocity"]
        self._pieces += [_make_points(tracks["id"][indices], starts)[is_extended], trajectories["point"]]
        self.trajectories = np.concatenate([self.trajectories, trajectories])

    def _sample_trajectories(self, window: Window, horizon: float) -> None:
        """Extend each trajectory to its last observation up to `horizon`."""
        counts = window.count_until(horizon)
        motion = self._fit_motion(window, window.first_rows + (counts - 1).clip(0))
        rows, indices = self._locate_trajectories(window)
        is_newer = (counts[indices] > 0) & (motion["seconds"][indices] > self.trajectories["point"]["seconds"][rows])
        rows = rows[is_newer]
        self._append_points(rows, _make_points(self.trajectories["point"]["track"][rows], motion[indices[is_newer]]))

    def _append_points(self, rows: np.ndarray, points: np.ndarray) -> None:
        """Add a point to each trajectory in `rows`. Of a run of equal positions, emit the ends and few others."""
        previous = self.trajectories["point"][rows]
        emitted_seconds = self.trajectories["emitted_seconds"][rows]
        is_still = np.hypot(points["x"] - previous["x"], points["y"] - previous["y"]) < DEAD_BAND * previous["size"]
        for name in ("x", "y", "size"):
            points[name][is_still] = previous[name][is_still]
        is_emitted = ~is_still | points["is_last"] | (points["seconds"] - emitted_seconds >= MAX_POINT_INTERVAL)
        self._pieces.append(previous[~is_still & (previous["seconds"] > emitted_seconds)])
        durations = points["seconds"] - previous["seconds"]
        is_gap = ~is_still & (durations > 2 * SAMPLE_SECONDS) & (durations <= MAX_STEP_SECONDS)
        self._pieces += [*map(_fill_gap, previous[is_gap], points[is_gap]), points[is_emitted]]
        self.trajectories["point"][rows] = points
        self.trajectories["emitted_seconds"][rows[is_emitted]] = points["seconds"][is_emitted]

    def _find_timeouts(self) -> np.ndarray:
        ends = self.trajectories["end"]
        outward_speeds = np.hstack([-ends["velocity"], ends["velocity"]]) / ends["size"][:, None]
        timeouts = np.where(_compute_speeds(ends) > MIN_WALKING_SPEED, WALKING_TIMEOUT, STANDING_TIMEOUT)
        timeouts[(ends["is_cut"] & (outward_speeds > MIN_WALKING_SPEED)).any(1)] = BORDER_TIMEOUT
        return self.state["seconds"] - ends["seconds"] - self.trajectories["outage_seconds"] >= timeouts

    def _end_trajectories(self, mask: np.ndarray) -> None:
        if not mask.any():
            return
        ends = self.trajectories["end"][mask]
        # Someone who is there in the last frame did not disappear.
        is_extended = (ends["seconds"] < self.state["seconds"]) & (_compute_speeds(ends) > MIN_WALKING_SPEED)
        ends["position"][is_extended] += EXTRAPOLATION_SECONDS * ends["velocity"][is_extended]
        points = _make_points(self.trajectories["point"]["track"][mask], ends)
        points["is_last"] = True
        self._append_points(np.flatnonzero(mask), points)
        self._tracker.remove_tracks(self.trajectories["serial"][mask])
        self.trajectories = self.trajectories[~mask]


def _compute_speeds(motion: np.ndarray) -> np.ndarray:
    """Return the (N,) speeds in the people's sizes per second."""
    return np.hypot(*motion["velocity"].T) / motion["size"]


def _fill_gap(start: np.void, end: np.void) -> np.ndarray:
    """Return evenly spaced points between two, so that a zone that someone crossed while hidden is visited."""
    step_count = min(math.ceil((end["seconds"] - start["seconds"]) / SAMPLE_SECONDS), end["frame"] - start["frame"])
    points = np.full(max(step_count - 1, 0), start, POINT_DTYPE)
    points["frame"] = np.linspace(start["frame"], end["frame"], len(points) + 2)[1:-1]
    for name in ("seconds", "x", "y", "size"):
        points[name] = np.interp(points["frame"], (start["frame"], end["frame"]), (start[name], end[name]))
    return points


def _make_points(tracks: np.ndarray, motion: np.ndarray) -> np.ndarray:
    points = np.zeros(len(motion), POINT_DTYPE)
    points["track"] = tracks
    for name in ("seconds", "frame", "size"):
        points[name] = motion[name]
    points["x"], points["y"] = motion["position"].T
    return points
