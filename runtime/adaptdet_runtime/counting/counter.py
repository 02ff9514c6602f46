"""Count a `Tracker`'s boxes as they come, with no delay."""

import math
from dataclasses import dataclass, field

import numpy as np

from adaptdet_runtime.counting.events import Event, EventDetector
from adaptdet_runtime.counting.ground_point import compute_anchors
from adaptdet_runtime.counting.shapes import Line, Zone, check_unique_names
from adaptdet_runtime.counting.trajectories import POINT_DTYPE, Trajectories
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.geometry import compute_sizes, match_optimal
from adaptdet_runtime.tracking.tracker import Tracks

GRACE_SECONDS = 3.0  # For which a visit whose track has ended waits for a new track to continue it


@dataclass
class Counter:
    """Turns each frame's tracks into events at once.

    It applies the rules of `CameraCounter` to unsmoothed boxes, so it is a little less accurate.

    Args:
        anchor: "feet" is the middle of a box's lower edge, and "centre" suits a view from above.

    Raises:
        InputError: if `anchor` is neither, or two shapes have the same name.

    Example:
        >>> counter = Counter([Line.parse("door", "50,0,50,100")])
        >>> for second, x in enumerate((10, 70)):
        ...     tracks = Tracks(np.array([[x, 10.0, x + 20, 60]]), np.ones(1), np.array([7]), np.array([0]))
        ...     events = counter.update(tracks, {7}, second)
        >>> events
        [{'event': 'cross', 'name': 'door', 'track': 7, 'direction': 'in'}]
    """

    lines: list[Line] = field(default_factory=list)
    zones: list[Zone] = field(default_factory=list)
    anchor: str = "feet"

    def __post_init__(self) -> None:
        if self.anchor not in ("feet", "centre"):
            raise InputError(f"anchor must be feet or centre, but is {self.anchor!r}.")
        check_unique_names(self.lines, self.zones)
        self._crossings = EventDetector(self.lines, [])
        self._visits = EventDetector([], self.zones)
        self._visitor_ids: dict[int, int] = {}  # From a track to the identity in its zone events
        self._deadlines: dict[int, float] = {}  # From such an identity to the time at which its visits end
        self._frame = 0

    @property
    def occupancy(self) -> dict[str, int]:
        """The number of open visits to each zone."""
        return self._visits.occupancy

    def update(
        self, tracks: Tracks, alive: set[int], seconds: float, shift: tuple[float, float] = (0, 0)
    ) -> list[Event]:
        """Return the events of the next frame.

        Args:
            tracks: the result of `Tracker.update`.
            alive: the identities that have not timed out.
            seconds: the frame's timestamp.
            shift: the pixels by which the scene has moved in the frame. Lines and zones move with it.
        """
        self._frame += 1
        points = np.zeros(len(tracks.ids), POINT_DTYPE)
        points["track"] = tracks.ids
        points["seconds"] = seconds
        points["frame"] = self._frame
        points["x"], points["y"] = (compute_anchors(tracks.boxes, self.anchor == "centre") - shift).T
        points["size"] = compute_sizes(tracks.boxes)
        alive = alive | set(tracks.ids.tolist())
        events = _detect_events(self._crossings, points, alive) if self.lines else []
        if self.zones:
            points["track"] = self._assign_visitor_ids(points, alive)
            self._deadlines = {key: deadline for key, deadline in self._deadlines.items() if deadline > seconds}
            self._deadlines |= dict.fromkeys(self._visitor_ids.values(), seconds + GRACE_SECONDS)
            events += _detect_events(self._visits, points, set(self._deadlines))
        return events

    def finish(self) -> list[Event]:
        """End every track, as at the end of a recording, and return the remaining events."""
        self._visitor_ids = {}
        self._deadlines = {}
        points = np.zeros(0, POINT_DTYPE)
        return _detect_events(self._crossings, points, set()) + _detect_events(self._visits, points, set())

    def _assign_visitor_ids(self, points: np.ndarray, alive: set[int]) -> list[int]:
        """Return each point's identity in zones. A new track within a person's size of a lost visitor is that one."""
        visitor_ids = {track: key for track, key in self._visitor_ids.items() if track in alive}
        tracks = points["track"].tolist()
        new_points = points[np.isin(tracks, list(visitor_ids), invert=True)]
        if len(new_points):
            states = self._visits.states
            is_visible = np.isin(states["point"]["track"], [visitor_ids.get(track, math.nan) for track in tracks])
            lost_points = states["point"][states["zones"]["is_inside"].any(1) & ~is_visible]
            distances = np.hypot(*(new_points[axis][:, None] - lost_points[axis] for axis in "xy"))
            rows, columns = match_optimal(new_points["size"][:, None] - distances)
            links = dict(zip(new_points["track"][rows].tolist(), lost_points["track"][columns].tolist(), strict=True))
            visitor_ids = {track: key for track, key in visitor_ids.items() if key not in links.values()} | links
            for track in new_points["track"].tolist():
                # A track that reappears after another took over its visit needs an identity that is not in use.
                visitor_ids.setdefault(track, -track if track in visitor_ids.values() else track)
        self._visitor_ids = visitor_ids
        return [visitor_ids[track] for track in tracks]


def _detect_events(detector: EventDetector, points: np.ndarray, alive: set[int]) -> list[Event]:
    """Give `points` to `detector`, end its tracks that are not in `alive`, and return the events without times."""
    last_points = detector.states["point"]
    last_points = last_points[np.isin(last_points["track"], list(alive), invert=True)]
    last_points["is_last"] = True
    events = detector.update(Trajectories.from_records(np.concatenate([last_points, points])))
    for event in events:
        del event["seconds"], event["frame"]
        event["track"] = abs(event["track"])
    return events
