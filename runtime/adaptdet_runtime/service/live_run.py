"""Count a live source, across its outages and across restarts of the process."""

import hashlib
import logging
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from itertools import chain

import numpy as np

from adaptdet_runtime.outputs.frame_writers import open_live_track_file
from adaptdet_runtime.service.camera_run import CameraRun
from adaptdet_runtime.service.recording_reader import open_recording
from adaptdet_runtime.service.settings import CameraSettings
from adaptdet_runtime.storage.cameras import read_camera
from adaptdet_runtime.storage.checkpoints import Checkpoint, read_open_checkpoints
from adaptdet_runtime.storage.intervals import MERGE_TOLERANCE
from adaptdet_runtime.storage.segments import CameraTimeline
from adaptdet_runtime.storage.session import CountingSession
from adaptdet_runtime.storage.takeover import compute_source_id
from adaptdet_runtime.video.base import TimedFrame
from adaptdet_runtime.video.live import LiveSource, get_public_name
from adaptdet_runtime.video.looping import LoopingSource
from adaptdet_runtime.video.sources import is_live

SUSPEND_SECONDS = 3.0  # Without a frame, after which the crossings that still wait are reported
MAX_OUTAGE_SECONDS = 120.0  # After a longer outage, whoever was in a zone has left.
MAX_CLOCK_JUMP_SECONDS = 30.0  # Between two frames. A smaller step of the clock is followed gradually.
MAX_BLANK_LEVELS = 16  # The range of luma in a frame that is too uniform to identify a file

logger = logging.getLogger(__name__)


class LiveRun(CameraRun):
    """Every live frame is counted, also after the clock has been set back. A file that an address serves counts once.

    Args:
        is_waiting: connect in the background and keep trying, instead of refusing a source that does not answer.
    """

    event_commit_seconds = 0.0

    def __init__(self, settings: CameraSettings, is_waiting: bool) -> None:
        super().__init__(settings)
        address = settings.source[0]
        self.source_id = compute_source_id(settings.name, get_public_name(address), settings.shapes, settings.anchor)
        self.source: LiveSource | LoopingSource
        if is_live(address):
            self.source = LiveSource(address, settings.fps, is_waiting, self.decode_options)
        else:
            self.source = LoopingSource(open_recording(settings), settings.fps, self.decode_options)
        self._previous: TimedFrame | None = None
        self._arrival_time = time.monotonic()  # Of the latest frame, or of the start
        self._heartbeat_time = time.monotonic()
        self._has_open_checkpoints = True
        self._start_time = 0.0  # Of a served file, on the timeline of footage with no clock

    @property
    def is_receiving(self) -> bool:
        """Whether frames are arriving."""
        idle_seconds = time.monotonic() - self._arrival_time
        return self._previous is not None and self.source.connected and idle_seconds < self._get_suspend_seconds()

    def stop(self) -> None:
        super().stop()
        self.source.close()

    def _count_frames(self, stack: ExitStack) -> None:
        stack.enter_context(closing(self.source))
        if self.settings.tracks:
            write_tracks, last_id = stack.enter_context(open_live_track_file(self.settings.tracks))
            self._writers.append(write_tracks)
            self._counter.tracker.next_id = last_id + 1
        self._open_video(stack, 1 / self.source.frame_interval)
        frames = self._iterate_frames()
        for frame in frames:
            if self.source.is_recording:
                self._count_download(frame, frames)
            else:
                self._handle_frame(frame)
        if self._session and self.source.is_recording:
            self._session.close(None)
            self._session = None
            self._write_heartbeat()
        elif self._session:
            self._session.suspend()

    def _count_download(self, first_frame: TimedFrame, frames: Iterator[TimedFrame]) -> None:
        """Count the frames of a served file that no earlier run has counted."""
        self._set_frame_size(first_frame.pixels.size)
        timeline = CameraTimeline(self._context.database, self._camera.id, False, None)
        segment = timeline.locate_download(_hash_download(self.settings.source[0], first_frame))
        self._start_time = segment.start_time
        counted_span = timeline.get_counted_spans(segment).find_span(segment.start_time + MERGE_TOLERANCE)
        # The span may include a later file, but a file of known length has been counted whole.
        counted_seconds = segment.duration or (counted_span[1] - segment.start_time if counted_span else 0.0)
        frame = first_frame
        for frame in chain([first_frame], frames):
            if frame.seconds + self.source.frame_interval / 2 >= counted_seconds:
                self._handle_frame(frame)
            elif self.settings.tracks or self.settings.video or self.settings.collect:
                self._process_frame(frame, self._get_source_time(frame))
        if counted_seconds:
            logger.info(
                "%.1f s of %s were counted before, and are not counted again.", counted_seconds, self.source.name
            )
        if self._session and not self.stop_signal.is_set():
            self._session.commit()  # Before the length, which marks the file as counted
            timeline.finish(
                segment._replace(frame_count=frame.number + 1, duration=frame.seconds + self.source.frame_interval),
                True,
            )

    def _iterate_frames(self) -> Iterator[TimedFrame]:
        try:
            yield from self.source.iterate_frames(self._handle_idle)
        except Exception:
            if self._session:  # The source failed between two frames, so the session is whole.
                self._session.suspend()
            raise

    def _handle_frame(self, frame: TimedFrame) -> None:
        previous = self._previous
        source_time = self._get_source_time(frame)
        elapsed = frame.seconds - previous.seconds if previous else 0.0
        is_resized = frame.pixels.size != self.frame_size
        if self._session and previous:
            clock_jump = abs(source_time - self._get_source_time(previous) - elapsed)
            if is_resized or elapsed > MAX_OUTAGE_SECONDS or clock_jump > MAX_CLOCK_JUMP_SECONDS:
                self._session.close(None)
                self._session = None
        if is_resized:
            self._set_frame_size(frame.pixels.size)
        session = self._session
        if session is None:
            session = self._resume_session(source_time)
            elapsed = max(self.source.frame_interval, source_time - session.time)
        session.advance(source_time, elapsed, self.source.frame_interval, is_live=True)
        self._previous = frame
        self._arrival_time = time.monotonic()
        if previous is None or self._is_heartbeat_due():
            self._write_heartbeat()
        self._process_frame(frame, session.time)
        if session.is_batch_end:
            self._commit_if_due(session)

    def _get_source_time(self, frame: TimedFrame) -> float:
        return frame.wall_time.timestamp() if frame.wall_time else self._start_time + frame.seconds

    def _resume_session(self, source_time: float) -> CountingSession:
        """Continue the latest tracks if the outage was short, and end all others."""
        checkpoints = self._read_open_checkpoints()
        session = self._start_session(
            [row for row in checkpoints if abs(source_time - row.end_time) <= MAX_OUTAGE_SECONDS]
        )
        self._close_checkpoints([row for row in checkpoints if row.id != session.checkpoint_id])
        self._has_open_checkpoints = True
        return session

    def _handle_idle(self) -> None:
        idle_seconds = time.monotonic() - self._arrival_time
        if self._session and idle_seconds > self._get_suspend_seconds():
            with suppress(OSError):
                self._session.suspend()
                self._session = None
        if not self._session and self._has_open_checkpoints and idle_seconds > MAX_OUTAGE_SECONDS:
            self._has_open_checkpoints = False
            self._close_checkpoints(self._read_open_checkpoints())
        if self._is_heartbeat_due():
            self._write_heartbeat()

    def _get_suspend_seconds(self) -> float:
        return max(SUSPEND_SECONDS, 3 * self.source.frame_interval)

    def _read_open_checkpoints(self) -> list[Checkpoint]:
        with self._context.database.read() as connection:
            camera = read_camera(connection, self.settings.name)
            return read_open_checkpoints(connection, camera.id) if camera else []

    def _close_checkpoints(self, checkpoints: list[Checkpoint]) -> None:
        for checkpoint in checkpoints:
            with suppress(OSError):  # It stays open, and is closed at the next opportunity.
                self._create_session(checkpoint).close(None)

    def _is_heartbeat_due(self) -> bool:
        return time.monotonic() - self._heartbeat_time >= self._context.heartbeat_seconds

    def _write_heartbeat(self) -> None:
        self._heartbeat_time = time.monotonic()
        frame = self._previous
        event_time = self._get_source_time(frame) if frame and self.source.is_recording else time.time()
        heartbeat = self._make_heartbeat(
            event_time, self.source.lag, connected=self.source.connected, skipped=self.source.skipped
        )
        with suppress(OSError):
            self._write_event(
                self._format_event(
                    heartbeat, event_time, frame.seconds if frame else 0.0, frame.number if frame else -1
                )
            )


def _hash_download(address: str, first_frame: TimedFrame) -> str:
    """Return the identity of a served file. It is new each time for a blank first frame, which any file may have."""
    luma = np.ascontiguousarray(first_frame.pixels.to_grey())
    if np.ptp(luma) <= MAX_BLANK_LEVELS:
        return uuid.uuid4().hex
    return hashlib.sha256(luma.tobytes() + address.encode(errors="replace")).hexdigest()
