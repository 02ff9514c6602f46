"""The one definition of a crossing and of a visit, for live counting and for stored trajectories.

Each rule is a state machine per track. It is vectorised over tracks, and runs only on the steps at which a track's
signed distance from the shape changes level.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from adaptdet_runtime.counting.shapes import Line, Zone
from adaptdet_runtime.counting.trajectories import Trajectories

MARGIN = 0.1  # The hysteresis around a line or a zone's boundary, as a fraction of the person's size
RETURN_MARGIN = 0.2  # A crossing is reversed only after the person has been this far from the line, on either side.
MAX_STEP_SECONDS = 10.0  # A longer step spans an outage, so it crosses no line.
MAX_ZONE_MARGIN = 0.125  # As a fraction of the square root of the zone's area, so that a small zone can be entered

LINE_STATE_DTYPE = np.dtype(
    [
        ("side", np.int8),  # 1 for "in", -1 for "out", and 0 until the person has been clear of the line
        ("is_armed", bool),  # Whether `MARGIN` suffices for the next crossing
        ("is_through", bool),  # Whether the last change of sign was between the line's ends
    ]
)
ZONE_STATE_DTYPE = np.dtype([("is_inside", bool), ("is_reported", bool), ("seconds", np.float64), ("frame", np.int64)])
EVENT_DTYPE = np.dtype(
    [
        ("track", np.int64),
        ("seconds", np.float64),
        ("frame", np.int64),
        ("sign", np.int8),  # 1 for "in" or enter, -1 for "out" or leave
        ("dwell", np.float64),  # Of a leave, in seconds; otherwise 0
    ]
)


class Steps(NamedTuple):
    """Points grouped by track. Each row is the step from the previous row, or a track's first point."""

    points: Trajectories
    state_rows: np.ndarray  # (N,) the row of each point's track in the state array
    is_first: np.ndarray  # (N,) whether the point starts its track
    is_new: np.ndarray  # (N,) False for a point that an earlier call processed, which only starts the next step


def detect_crossings(line: Line, steps: Steps, states: np.ndarray) -> np.ndarray:
    """Return the crossings as `EVENT_DTYPE`, and update `states`, which has `LINE_STATE_DTYPE`, in place."""
    points = steps.points
    distances = line.compute_distances(points.x, points.y) / points.size
    signs = np.where(distances > 0, np.int8(1), np.int8(-1))
    magnitudes = np.abs(distances)
    levels = signs * (np.int8(1) + (magnitudes >= MARGIN) + (magnitudes >= RETURN_MARGIN))
    states[steps.state_rows[steps.is_first]] = (0, True, False)
    states["side"][steps.state_rows[steps.is_first]] = (signs * (magnitudes >= MARGIN))[steps.is_first]

    events = [np.zeros(0, EVENT_DTYPE)]
    is_active = ((levels != np.roll(levels, 1)) | points.is_last) & steps.is_new & ~steps.is_first
    for rows in _iterate_rounds(is_active, steps.state_rows):
        state = states[steps.state_rows[rows]]
        is_flipped = signs[rows] != signs[rows - 1]
        flipped_rows = rows[is_flipped]
        starts, ends = (np.column_stack([points.x[row], points.y[row]]) for row in (flipped_rows - 1, flipped_rows))
        is_observed = points.seconds[flipped_rows] - points.seconds[flipped_rows - 1] <= MAX_STEP_SECONDS
        state["is_through"][is_flipped] = line.compute_intersection_mask(starts, ends) & is_observed

        margins = np.where(state["is_armed"] | points.is_last[rows], MARGIN, RETURN_MARGIN)
        is_switched = (signs[rows] != state["side"]) & (magnitudes[rows] >= margins)
        is_counted = is_switched & state["is_through"] & (state["side"] != 0)
        events.append(_interpolate_events(points, distances, rows[is_counted], (margins * signs[rows])[is_counted]))
        state["side"][is_switched] = signs[rows[is_switched]]
        state["is_armed"] = (state["is_armed"] & ~is_counted) | (magnitudes[rows] >= RETURN_MARGIN)
        states[steps.state_rows[rows]] = state
    return np.concatenate(events)


def detect_visits(zone: Zone, steps: Steps, states: np.ndarray) -> np.ndarray:
    """Return the entries and exits as `EVENT_DTYPE`, and update `states`, which has `ZONE_STATE_DTYPE`, in place."""
    points = steps.points
    max_margin = MAX_ZONE_MARGIN * math.sqrt(cv2.contourArea(cv2.convexHull(zone.points)))
    depths = zone.compute_distances(points.x, points.y) / np.minimum(MARGIN * points.size, max_margin)
    levels = (depths > 1).astype(np.int8) - (depths < -1)
    is_batch_end = np.append(steps.state_rows[1:] != steps.state_rows[:-1], True)
    states[steps.state_rows[steps.is_first]] = (False, False, 0, 0)

    events = [np.zeros(0, EVENT_DTYPE)]
    is_active = ((levels != np.roll(levels, 1)) | steps.is_first | is_batch_end) & steps.is_new
    for rows in _iterate_rounds(is_active, steps.state_rows):
        state = states[steps.state_rows[rows]]
        is_first = steps.is_first[rows]
        is_entering = ~state["is_inside"] & (depths[rows] > np.where(is_first, 0, 1))
        entries = _interpolate_events(points, depths, rows[is_entering], np.where(is_first, np.nan, 1)[is_entering])
        state["is_inside"] |= is_entering
        state["seconds"][is_entering] = entries["seconds"]
        state["frame"][is_entering] = entries["frame"]

        is_outside = depths[rows] < -1
        exits = _interpolate_events(points, depths, rows, np.where(is_outside & state["is_inside"], -1, np.nan))
        exits["sign"] = -1
        exits["dwell"] = exits["seconds"] - state["seconds"]
        is_visit = state["is_inside"] & (exits["dwell"] >= zone.min_stay)
        is_due = is_visit & ~state["is_reported"]
        entries = np.zeros(is_due.sum(), EVENT_DTYPE)
        entries["track"] = exits["track"][is_due]
        entries["seconds"] = state["seconds"][is_due]
        entries["frame"] = state["frame"][is_due]
        entries["sign"] = 1
        is_leaving = is_outside | points.is_last[rows]
        events += [entries, exits[is_visit & is_leaving]]
        state["is_inside"] &= ~is_leaving
        state["is_reported"] = is_visit & ~is_leaving
        states[steps.state_rows[rows]] = state
    return np.concatenate(events)


def _iterate_rounds(is_active: np.ndarray, state_rows: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the first active row of every track, then the second, and so on."""
    rows = np.flatnonzero(is_active)
    has_successor = np.append(state_rows[rows[1:]] == state_rows[rows[:-1]], False)
    indices = np.flatnonzero(~np.roll(has_successor, 1)[: len(rows)])
    while len(indices):
        yield rows[indices]
        indices = indices[has_successor[indices]] + 1


def _interpolate_events(points: Trajectories, values: np.ndarray, rows: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return an event at the first frame of each step in `rows` at which `values` reaches its entry of `targets`.

    The event is at the step's end if the target is NaN or is not reached.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        remainders = (values[rows] - targets) / (values[rows] - values[rows - 1])
    remainders = np.where((remainders >= 0) & (remainders <= 1), remainders, 0)
    frame_counts = points.frame[rows] - points.frame[rows - 1]
    frame_offsets = (remainders * frame_counts).astype(np.int64)
    frame_seconds = (points.seconds[rows] - points.seconds[rows - 1]) / np.maximum(frame_counts, 1)
    events = np.zeros(len(rows), EVENT_DTYPE)
    events["track"] = points.track[rows]
    events["seconds"] = points.seconds[rows] - frame_offsets * frame_seconds
    events["frame"] = points.frame[rows] - frame_offsets
    events["sign"] = np.where(targets < 0, -1, 1)
    return events
