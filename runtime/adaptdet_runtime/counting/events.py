"""Apply the counting rules to stored trajectories at once, or to live ones piece by piece."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from adaptdet_runtime.counting.rules import (
    EVENT_DTYPE,
    LINE_STATE_DTYPE,
    ZONE_STATE_DTYPE,
    Steps,
    detect_crossings,
    detect_visits,
)
from adaptdet_runtime.counting.shapes import Line, Zone, check_unique_names
from adaptdet_runtime.counting.trajectories import POINT_DTYPE, Trajectories

CHUNK_POINT_COUNT = 1 << 17  # So that the intermediate arrays stay in the CPU's cache

Event = dict[str, Any]
Shape = TypeVar("Shape", Line, Zone)


def count_trajectories(
    trajectories: Trajectories,
    lines: Sequence[Line] = (),
    zones: Sequence[Zone] = (),
    frame_size: tuple[int, int] | None = None,
) -> dict[str, np.ndarray]:
    """Count lines and zones over stored trajectories, by the rules of live counting.

    Args:
        trajectories: the points of any number of tracks. A track without an `is_last` point is still in progress.
        frame_size: the camera's width and height. With it, shapes at the border extend past it, as in live counting.

    Returns:
        For each line's and zone's name, its events in time order, as an array of `EVENT_DTYPE`.

    Raises:
        InputError: if two shapes have the same name.
    """
    check_unique_names(lines, zones)
    lines = _extend_shapes(lines, frame_size)
    zones = _extend_shapes(zones, frame_size)
    points = trajectories.sort_by_track()
    parts = {name: [np.zeros(0, EVENT_DTYPE)] for name in [line.name for line in lines] + [zone.name for zone in zones]}
    chunk_starts = np.unique(np.searchsorted(points.track, points.track[::CHUNK_POINT_COUNT]))
    for start, stop in pairwise([*chunk_starts, len(points)]):
        chunk = points[start:stop]
        is_first = _mark_track_starts(chunk)
        steps = Steps(chunk, is_first.cumsum() - 1, is_first, np.ones(len(chunk), bool))
        for line in lines:
            parts[line.name].append(detect_crossings(line, steps, np.zeros(is_first.sum(), LINE_STATE_DTYPE)))
        for zone in zones:
            parts[zone.name].append(detect_visits(zone, steps, np.zeros(is_first.sum(), ZONE_STATE_DTYPE)))
    return {name: _sort_by_time(np.concatenate(events)) for name, events in parts.items()}


class EventDetector:
    """Applies the counting rules to consecutive pieces of trajectories.

    Args:
        frame_size: as for `count_trajectories`. It may be changed between calls.

    Raises:
        InputError: if two shapes have the same name.
    """

    def __init__(self, lines: Sequence[Line], zones: Sequence[Zone], frame_size: tuple[int, int] | None = None) -> None:
        check_unique_names(lines, zones)
        self.lines = list(lines)
        self.zones = list(zones)
        self.frame_size = frame_size
        fields = [
            ("point", POINT_DTYPE),
            ("lines", LINE_STATE_DTYPE, (len(lines),)),
            ("zones", ZONE_STATE_DTYPE, (len(zones),)),
        ]
        self.states = np.zeros(0, fields)  # Of the tracks in progress, sorted by track

    @property
    def occupancy(self) -> dict[str, int]:
        """For each zone, its `enter` events minus its `leave` events."""
        counts = self.states["zones"]["is_reported"].sum(0).tolist()
        return {zone.name: count for zone, count in zip(self.zones, counts, strict=True)}

    def update(self, piece: Trajectories) -> list[Event]:
        """Return the events that the next points decide, in time order."""
        if not len(piece) or not (self.lines or self.zones):
            return []
        occupancy = self.occupancy
        previous = Trajectories.from_records(self.states["point"])
        points = Trajectories.concatenate([previous, piece])
        order = np.argsort(points.track, kind="stable")
        points = points[order]
        is_start = _mark_track_starts(points)
        is_new = order >= len(previous)
        steps = Steps(points, is_start.cumsum() - 1, is_start & is_new, is_new)
        states = np.zeros(is_start.sum(), self.states.dtype)
        states[steps.state_rows[~is_new]] = self.states
        states["point"] = points[np.roll(is_start, -1)].to_records()

        events: list[Event] = []
        for index, line in enumerate(_extend_shapes(self.lines, self.frame_size)):
            for track, seconds, frame, sign, _ in detect_crossings(line, steps, states["lines"][:, index]).tolist():
                event = {"event": "cross", "seconds": seconds, "frame": frame, "name": line.name, "track": track}
                events.append(event | {"direction": "in" if sign > 0 else "out"})
        for index, zone in enumerate(_extend_shapes(self.zones, self.frame_size)):
            visits = _sort_by_time(detect_visits(zone, steps, states["zones"][:, index]))
            for track, seconds, frame, sign, dwell in visits.tolist():
                occupancy[zone.name] += sign
                event = {"event": "enter", "seconds": seconds, "frame": frame, "name": zone.name, "track": track}
                if sign < 0:
                    event |= {"event": "leave", "dwell": round(dwell, 2)}
                events.append(event | {"occupancy": occupancy[zone.name]})
        self.states = states[~states["point"]["is_last"]]
        return sorted(events, key=lambda event: event["seconds"])


def _extend_shapes(shapes: Sequence[Shape], frame_size: tuple[int, int] | None) -> Sequence[Shape]:
    return [shape.extend_past_border(frame_size) for shape in shapes] if frame_size else shapes


def _mark_track_starts(points: Trajectories) -> np.ndarray:
    return np.append(True, (points.track[1:] != points.track[:-1]) | points.is_last[:-1])


def _sort_by_time(events: np.ndarray) -> np.ndarray:
    return events[np.argsort(events["seconds"], kind="stable")]
