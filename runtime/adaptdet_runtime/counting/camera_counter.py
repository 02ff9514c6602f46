"""One camera's tracking and counting, from each frame's detections to events and trajectories."""

import io
import math
import zipfile
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from adaptdet_runtime.counting.builder import TrajectoryBuilder
from adaptdet_runtime.counting.events import Event, EventDetector
from adaptdet_runtime.counting.ground_point import compute_anchors
from adaptdet_runtime.counting.shapes import Line, Zone
from adaptdet_runtime.counting.trajectories import NO_POINTS, Trajectories
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.tracking.tracker import NO_TRACKS, Tracker, parse_detections

ANCHORS = ("auto", "feet", "centre")
PRESENCE_SECONDS = 0.6  # For how long after their last detection someone counts as present


class CountingResult(NamedTuple):
    """What one call has made final."""

    events: list[Event]  # Each with the `seconds` and `frame` at which it happened
    points: Trajectories  # The next thinned points. `count_trajectories` finds the same events in them.


class CameraCounter:
    """Tracks and counts the people in consecutive frames of one camera.

    The events of someone who is visible come at most 2 seconds late. Those of someone who is hidden wait until they
    reappear or time out, and an `enter` event waits for its zone's `min_stay`.

    Args:
        anchor: "feet", "centre" for a view from above, or "auto" to choose from the scene.
        threshold: the probability from which a box starts a track.
        next_id: the first identity.

    Raises:
        InputError: if `anchor` is unknown, `threshold` is out of range, or two shapes have the same name.

    Example:
        >>> counter = CameraCounter([Line.parse("door", "50,0,50,100")])
        >>> events = []
        >>> for frame in range(20):
        ...     detections = np.array([[4 * frame, 10, 4 * frame + 20, 60]]), np.array([0.9])
        ...     events += counter.update(detections, frame / 10, frame, (200, 100)).events
        >>> [(event["direction"], event["frame"]) for event in events + counter.flush().events]
        [('in', 12)]
    """

    def __init__(
        self,
        lines: Sequence[Line] = (),
        zones: Sequence[Zone] = (),
        anchor: str = "auto",
        threshold: float = 0.5,
        next_id: int = 1,
    ) -> None:
        if anchor not in ANCHORS:
            raise InputError(f"anchor must be auto, feet or centre, but is {anchor!r}.")
        self.lines = list(lines)
        self.zones = list(zones)
        self.tracker = Tracker(threshold=threshold, next_id=next_id)
        self.tracks = NO_TRACKS  # Of the latest frame
        self._builder = TrajectoryBuilder(self.tracker, anchor)
        self._detector = EventDetector(lines, zones)

    @property
    def anchor(self) -> str:
        """The anchor in use: "feet" or "centre"."""
        return self._builder.anchor

    @property
    def anchors(self) -> np.ndarray:
        """The (N, 2) anchors of the boxes in `tracks`, in the frame's pixels."""
        return compute_anchors(self.tracks.boxes, self.anchor == "centre")

    @property
    def people_count(self) -> int:
        """The number of people in view now. A track that was lost more than `PRESENCE_SECONDS` ago is not counted."""
        return len(self._find_present_serials())

    @property
    def occupancy(self) -> dict[str, int]:
        """`count_occupancy` of the counter's zones."""
        return self.count_occupancy(self._detector.zones)

    def count_occupancy(self, zones: Sequence[Zone]) -> dict[str, int]:
        """Return, for each zone's name, how many of the people in view are in it now, whatever its `min_stay`."""
        observations = self._builder.buffer.observations[::-1]
        serials, rows = np.unique(observations["serial"], return_index=True)
        latest = observations[rows[np.isin(serials, self._find_present_serials())]]
        x, y = compute_anchors(latest["box"], self.anchor == "centre").T
        y += latest["hidden_height"] * (self.anchor == "feet")
        if self._detector.frame_size:
            zones = [zone.extend_past_border(self._detector.frame_size) for zone in zones]
        return {zone.name: int((zone.compute_distances(x, y) > 0).sum()) for zone in zones}

    def update(
        self,
        detections: Any,
        seconds: float,
        frame: int,
        frame_size: tuple[int, int],
        image: np.ndarray | None = None,
        shift: tuple[float, float] = (0, 0),
    ) -> CountingResult:
        """Process the next frame. Call it for frames without people too.

        Args:
            detections: as for `Tracker.update`, including weak ones.
            seconds: the frame's timestamp. One that is earlier than the last ends every track, as `flush` does.
            frame: the frame's number, which increases.
            frame_size: the width and height of the frame that the boxes refer to.
            image: the (H, W, 3) frame at any resolution. With it, colours help to tell people apart.
            shift: the pixels by which the scene has moved in the frame. Lines and zones move with it.

        Raises:
            InputError: if `detections` has another form, or `seconds` is not finite.
        """
        if not math.isfinite(seconds):
            raise InputError(f"seconds must be finite, but is {seconds}.")
        detections = parse_detections(detections)
        pieces = [self._end_tracks()] if seconds < self.tracker.seconds else []
        self._detector.frame_size = frame_size
        self.tracks = self.tracker.update(detections, seconds, image, frame_size)
        self._builder.buffer.append(self.tracker, detections, frame, frame_size, shift)
        points = self._builder.update(seconds)
        return self._detect_events(np.concatenate([*pieces, points]) if pieces else points)

    def flush(self) -> CountingResult:
        """End every track, at the end of a source or before a long gap. The next frame may have any timestamp."""
        return self._detect_events(self._end_tracks())

    def save_state(self) -> bytes:
        """Return everything that `load_state` needs to continue with the next frame as if there had been no stop."""
        file = io.BytesIO()
        np.savez(file, allow_pickle=False, **self._get_arrays())
        return file.getvalue()

    def load_state(self, state: bytes) -> None:
        """Continue from the result of `save_state`.

        Raises:
            InputError: if `state` is damaged, or was saved by another version or with other lines or zones.
        """
        expected = self._get_arrays()
        try:
            with np.load(io.BytesIO(state)) as archive:
                arrays = {name: archive[name] for name in expected}
        except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile):
            raise InputError("The counter's saved state is damaged.") from None
        has_same_layout = all(arrays[name].dtype == expected[name].dtype for name in expected)
        if not has_same_layout or arrays["shapes"] != expected["shapes"]:
            raise InputError("The counter's state was saved by another version, or with other lines or zones.")
        self.tracker.states = arrays["tracks"]
        self.tracker.seconds = arrays["seconds"].item()
        self.tracker.next_id, self.tracker.next_serial = arrays["counters"].tolist()
        self._builder.state = arrays["builder"]
        self._builder.trajectories = arrays["trajectories"]
        self._builder.buffer.observations = arrays["observations"]
        self._builder.buffer.heights = arrays["heights"]
        self._detector.states = arrays["rules"]
        width, height = arrays["frame_size"].tolist()
        self._detector.frame_size = (width, height) if width else None

    def _get_arrays(self) -> dict[str, np.ndarray]:
        shapes = [(line.name, line.points.tolist()) for line in self.lines]
        shapes += [(zone.name, [zone.points.tolist(), float(zone.min_stay)]) for zone in self.zones]
        return {
            "shapes": np.array(repr(shapes)),
            "tracks": self.tracker.states,
            "seconds": np.array(self.tracker.seconds, np.float64),
            "counters": np.array([self.tracker.next_id, self.tracker.next_serial], np.int64),
            "builder": self._builder.state,
            "trajectories": self._builder.trajectories,
            "observations": self._builder.buffer.observations,
            "heights": self._builder.buffer.heights,
            "rules": self._detector.states,
            "frame_size": np.array(self._detector.frame_size or (0, 0), np.int64),
        }

    def _find_present_serials(self) -> np.ndarray:
        states = self.tracker.states
        is_recent = self.tracker.seconds - states["last_seconds"] <= PRESENCE_SECONDS
        return states["serial"][(states["id"] > 0) & is_recent]

    def _end_tracks(self) -> np.ndarray:
        points = self._builder.flush()
        self.tracker.reset()
        self.tracks = NO_TRACKS
        return points

    def _detect_events(self, records: np.ndarray) -> CountingResult:
        points = Trajectories.from_records(records) if len(records) else NO_POINTS
        return CountingResult(self._detector.update(points), points)
