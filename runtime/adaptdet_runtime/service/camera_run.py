"""What counting a recording and counting a live source have in common: from each frame to its stored events."""

import logging
import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import NamedTuple

from adaptdet_runtime.callbacks import Callbacks
from adaptdet_runtime.counting.camera_counter import CameraCounter
from adaptdet_runtime.counting.events import Event
from adaptdet_runtime.counting.shapes import Line, Zone
from adaptdet_runtime.counting.trajectories import NO_POINTS, Trajectories
from adaptdet_runtime.files import check_replaceable
from adaptdet_runtime.outputs.frame_writers import TrackedFrame, WriteFrame, open_annotated_video
from adaptdet_runtime.service.frame_detector import FrameDetector
from adaptdet_runtime.service.frame_log import FrameLog
from adaptdet_runtime.service.recounter import Recounter, WriteEvent
from adaptdet_runtime.service.settings import CameraSettings
from adaptdet_runtime.service.snapshot import Snapshot
from adaptdet_runtime.storage.cameras import FrameSize, StoredCamera, scale_shape, store_shapes
from adaptdet_runtime.storage.checkpoints import Checkpoint
from adaptdet_runtime.storage.database import Database
from adaptdet_runtime.storage.event_log import append_events
from adaptdet_runtime.storage.groups import LineGroup, read_inside
from adaptdet_runtime.storage.hours import format_time
from adaptdet_runtime.storage.session import CountingSession, SessionContext
from adaptdet_runtime.storage.trajectories import to_frame_index
from adaptdet_runtime.video.base import DecodeOptions, TimedFrame

STILL_SECONDS = 2.0  # With no track and no motion, after which non-reference frames are skipped
TRACKING_STEP_SECONDS = 0.08  # Between tracked frames, where the frames' own interval is below the next value
MAX_REDUNDANT_STEP_SECONDS = 0.055
STILL_STEP_SECONDS = 0.19  # Between the frames of a still scene that are checked for change
CHECKPOINT_SECONDS = 5.0  # Of wall time, between commits when there is no event

logger = logging.getLogger(__name__)


class RunContext(NamedTuple):
    """What the service provides to every camera."""

    database: Database
    heartbeat_seconds: float
    get_groups: Callable[[], Sequence[LineGroup]]
    frame_callbacks: Callbacks
    recounter: Recounter
    write_event: WriteEvent
    end_signal: threading.Event  # Set when a camera has ended or failed


class CameraRun(ABC):
    """One attempt at a source. The constructor opens all that can be refused, and `run` works on any thread.

    Raises:
        InputError: if the model, the source or an output cannot be used.
    """

    event_commit_seconds: float  # The wall time from a commit to the next that has events

    def __init__(self, settings: CameraSettings) -> None:
        self.settings = settings
        self.detector = FrameDetector(settings)
        check_replaceable(*filter(None, [settings.video]))
        self.decode_options = DecodeOptions(settings.hardware_decoding)
        self.stop_signal = threading.Event()
        self.snapshot: Snapshot | None = None
        self.frame_size: FrameSize | None = None
        self.shapes: Sequence[Line | Zone] = settings.shapes  # In the pixels of `frame_size`
        self.fps = 0.0
        self.source_id = ""
        self._session: CountingSession | None = None
        self._counter = CameraCounter(anchor=settings.anchor)  # The session's, or one whose results are not stored
        self._writers: list[WriteFrame] = []
        self._shapes_lock = threading.Lock()
        self._frame_log = FrameLog()
        self._frame_count = 0
        self._active_seconds = 0.0  # Of the latest frame with a track or motion
        self._detection_seconds = -math.inf  # Of the latest frame that the detector has seen
        self._commit_time = -math.inf
        self._is_commit_failing = False
        self._heartbeat_baseline = (time.monotonic(), 0, 0.0)  # The time, frames and scans at the latest heartbeat

    @property
    def anchor(self) -> str:
        return self._counter.anchor

    @property
    def people_count(self) -> int:
        return self._counter.people_count if self._session else 0

    @property
    def occupancy(self) -> dict[str, int]:
        zones = [shape for shape in self.shapes if isinstance(shape, Zone)]
        return (
            self._counter.count_occupancy(zones) if self._session else dict.fromkeys((zone.name for zone in zones), 0)
        )

    def run(self, context: RunContext) -> None:
        """Count until the source ends or `stop` is called."""
        self._context = context
        with ExitStack() as stack:
            self._count_frames(stack)

    def stop(self) -> None:
        """Make `run` return, from any thread."""
        self.stop_signal.set()

    def set_shapes(self, lines: Sequence[Line], zones: Sequence[Zone]) -> None:
        """Count these shapes, in the pixels of the current frames, from the next commit on. For any thread."""
        with self._shapes_lock:
            settings = replace(self.settings, lines=lines, zones=zones, frame_size=None)
            self.shapes = self._store_shapes(settings, self.frame_size) if self.frame_size else settings.shapes
            self.settings = settings
        self._commit_time = -math.inf

    def describe_event(self, event: Event) -> Event:
        """Return the event as it is reported, given one whose `seconds` is the counter's time."""
        return self._format_event(event, event["seconds"], *self._frame_log.find_frame(event["seconds"]))

    def get_position(self) -> Event:
        """Return the `seconds` and `frame` of the latest frame, if there is one. For any thread."""
        position = self._frame_log.latest
        return {"seconds": round(position.seconds, 3), "frame": position.number + 1} if position else {}

    @abstractmethod
    def _count_frames(self, stack: ExitStack) -> None:
        """Read the source. Outputs are opened on `stack`."""

    def _format_event(self, event: Event, event_time: float, seconds: float, number: int) -> Event:
        position = {"time": format_time(event_time), "seconds": round(seconds, 3), "frame": number + 1}
        return (
            {"event": event["event"], "camera": self.settings.name}
            | position
            | event
            | position
            | {"source": self.source_id}
        )

    def _write_event(self, event: Event) -> None:
        with self._context.database.write() as connection:
            append_events(connection, [event])

    def _set_frame_size(self, frame_size: FrameSize) -> None:
        with self._shapes_lock:
            self.shapes = self._store_shapes(self.settings, frame_size)
            self.frame_size = frame_size
        for shape, configured in zip(self.shapes, self.settings.shapes, strict=True):
            if abs(shape.points - configured.points).max() > 1 and not self.settings.frame_size:
                logger.info(
                    "The frames of %s are now %dx%d, and %s is scaled from the size on which it was drawn. "
                    "--frame-size states that size.",
                    *(self.settings.name, *frame_size, shape.name),
                )

    def _store_shapes(self, settings: CameraSettings, frame_size: FrameSize) -> list[Line | Zone]:
        with self._context.database.write() as connection:
            shape_size = settings.frame_size or frame_size
            self._camera: StoredCamera = store_shapes(
                connection, settings.name, settings.shapes, shape_size, bool(settings.frame_size)
            )
        self._recount_job = self._context.recounter.request(settings.name)
        geometries = {shape.name: shape.geometry for shape in self._camera.shapes}
        return [scale_shape(geometries[shape.name], self._camera.frame_size, frame_size) for shape in settings.shapes]

    def _open_video(self, stack: ExitStack, fps: float) -> None:
        if self.settings.video:
            self._writers.append(stack.enter_context(open_annotated_video(self.settings.video, fps)))

    def _create_session(self, checkpoint: Checkpoint | None) -> CountingSession:
        context = SessionContext(
            self._context.database, self.settings.name, self.describe_event, self._context.get_groups
        )
        if checkpoint:
            return CountingSession(context, (checkpoint.width, checkpoint.height), checkpoint.anchor, checkpoint)
        assert self.frame_size
        return CountingSession(context, self.frame_size, self.settings.anchor)

    def _start_session(self, checkpoints: Sequence[Checkpoint]) -> CountingSession:
        """Resume the first of the checkpoints that has the current frame size and anchor, or else start afresh."""
        setup = (self.frame_size, self.settings.anchor)
        self._session = self._create_session(
            next((row for row in checkpoints if ((row.width, row.height), row.anchor) == setup), None)
        )
        tracker = self._session.counter.tracker
        tracker.next_id = max(tracker.next_id, self._counter.tracker.next_id)
        self._counter = self._session.counter
        self._commit_time = -math.inf
        return self._session

    def _process_frame(self, frame: TimedFrame, frame_time: float) -> None:
        """Detect and track in a frame whose time, as the counter is to have it, is `frame_time`."""
        snapshot = self.snapshot
        is_redundant = self._is_redundant(frame, frame_time)
        self._frame_log.add(frame, frame_time)
        self._frame_count += 1
        if snapshot and (is_redundant or frame.pixels is snapshot.pixels):
            points = NO_POINTS
            snapshot = snapshot._replace(time=frame_time, seconds=frame.seconds, pixels=frame.pixels)
        else:
            snapshot, points = self._track_people(frame, frame_time)
        if self._session:
            self._session.add_points(points)
        self.snapshot = snapshot
        self._context.frame_callbacks.call(snapshot)
        for write_frame in self._writers:
            write_frame(TrackedFrame(frame, self._counter.tracks, points, snapshot.shift, self.shapes))

    def _is_redundant(self, frame: TimedFrame, frame_time: float) -> bool:
        """Return whether the frame follows the previous ones so closely that it would not change the counts."""
        if self.decode_options.is_scene_still:
            return frame.seconds - self._detection_seconds < STILL_STEP_SECONDS
        if self._writers or self.settings.every_frame or not self._frame_log.latest:
            return False
        previous_time = self._frame_log.latest.time
        # A grid of the time selects the same frames after a restart. Its offset keeps it off the usual frame times.
        previous_cell, cell = ((value + 0.007) // TRACKING_STEP_SECONDS for value in (previous_time, frame_time))
        return cell == previous_cell and frame_time - previous_time < MAX_REDUNDANT_STEP_SECONDS

    def _track_people(self, frame: TimedFrame, frame_time: float) -> tuple[Snapshot, Trajectories]:
        detector = self.detector
        counter = self._counter
        for event in detector.detect(frame):
            if self._session:
                self._session.add_event(event)
        size = frame.pixels.size
        shift = (detector.monitor.shift[0] * size[0], detector.monitor.shift[1] * size[1])
        counter.tracker.threshold = detector.threshold
        frame_index = int(to_frame_index(frame_time))
        points = counter.update(detector.detections, frame_time, frame_index, size, detector.image, shift).points
        self._detection_seconds = frame.seconds
        if len(counter.tracker) or detector.has_motion or self.settings.video or self.settings.every_frame:
            self._active_seconds = frame.seconds
        self.decode_options.is_scene_still = frame.seconds - self._active_seconds >= STILL_SECONDS
        people = (counter.tracks.boxes, counter.tracks.ids, counter.anchors, detector.detections)
        return Snapshot(self.settings.name, frame_time, frame.seconds, frame.pixels, *people, shift), points

    def _commit_if_due(self, session: CountingSession) -> None:
        is_urgent = session.has_events and not self._is_commit_failing
        if time.monotonic() - self._commit_time < (self.event_commit_seconds if is_urgent else CHECKPOINT_SECONDS):
            return
        self._commit_time = time.monotonic()
        try:
            session.commit()
            self._is_commit_failing = False
        except OSError as error:
            if not self._is_commit_failing:
                logger.warning(
                    "The counts of %s cannot be stored: %s. They are held until there is room.",
                    self.settings.name,
                    error.strerror,
                )
            self._is_commit_failing = True

    def _make_heartbeat(self, event_time: float, lag: float = 0.0, **source_fields: object) -> Event:
        """Return the statistics since the previous heartbeat."""
        previous_time, previous_frame_count, previous_scanned = self._heartbeat_baseline
        self._heartbeat_baseline = (time.monotonic(), self._frame_count, self.detector.scanned)
        frame_count = self._frame_count - previous_frame_count
        self.fps = round(frame_count / max(time.monotonic() - previous_time, 1e-3), 1)
        event = {
            "event": "heartbeat",
            "fps": self.fps,
            "lag": round(lag, 2),
            "scanned": round((self.detector.scanned - previous_scanned) / max(frame_count, 1), 3),
            "people": self.people_count,
            **source_fields,
            "occupancy": self.occupancy,
            "view": self.detector.monitor.state,
        }
        groups = [group for group in self._context.get_groups() if self.settings.name in dict(group.lines)]
        if groups:
            with suppress(OSError), self._context.database.read() as connection:
                event["inside"] = {group.name: read_inside(connection, group, event_time) for group in groups}
        return event
