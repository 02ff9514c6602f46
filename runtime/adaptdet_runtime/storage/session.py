"""Counting of contiguous frames of one camera, committed together with the checkpoint from which it can resume."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from sqlite3 import Connection
from typing import NamedTuple

import numpy as np

from adaptdet_runtime.counting.camera_counter import CameraCounter
from adaptdet_runtime.counting.events import Event
from adaptdet_runtime.counting.trajectories import Trajectories
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.storage import trajectories
from adaptdet_runtime.storage.cameras import FrameSize, require_camera
from adaptdet_runtime.storage.checkpoints import (
    MIN_FOLLOWING_SECONDS,
    Checkpoint,
    list_interruptions,
    read_checkpoints,
    read_latest_checkpoint,
    write_checkpoint,
)
from adaptdet_runtime.storage.database import Database
from adaptdet_runtime.storage.event_log import append_events
from adaptdet_runtime.storage.groups import LineGroup
from adaptdet_runtime.storage.hours import ensure_hours
from adaptdet_runtime.storage.intervals import MERGE_TOLERANCE, TRACKED, Span, add_interval
from adaptdet_runtime.storage.reconciler import Reconciler
from adaptdet_runtime.storage.stitching import stitch_tracks
from adaptdet_runtime.storage.totals import refresh_totals

BATCH_SECONDS = 0.25  # Points become events in batches, on a grid of the footage's time so that runs are repeatable.
MAX_OBSERVED_GAP_SECONDS = 2.0  # Between frames, or three frame intervals if that is longer
RETRACTION_DELAY_SECONDS = 15.0  # After a replay, the time for a hidden person's events to match their stored counts
# A join waits if counting was interrupted this soon after the boundary, before the later tracks were stored.
MIN_JOIN_SECONDS = 1.0
MIN_OPEN_JOIN_SECONDS = 3.0  # An open checkpoint still holds the points of its last seconds.
MAX_PENDING_POINT_COUNT = 1_000_000  # Held in memory while the disk is full: about 50,000 people
# The counter's time advances by the frames' timestamps, and follows the source's clock gradually. These are its error
# in seconds, and the correction in seconds a second. It tolerates being ahead, since live frames may come in bursts.
CLOCK_ERRORS = (-60, -30, -0.5, 0.5, 2, 5)
CLOCK_CORRECTIONS = (-0.5, -0.02, -0.02, 0.02, 0.05, 0.5)


class SessionContext(NamedTuple):
    """What the sessions of one camera have in common."""

    database: Database
    camera_name: str
    describe_event: Callable[[Event], Event]  # Completes an event whose `seconds` is the counter's time
    get_groups: Callable[[], Sequence[LineGroup]]


class CountingSession:
    """Tracks people, and stores their trajectories, counts and events, and the observed time.

    Nothing is stored before `commit`, `suspend` or `close`. Each of those is one transaction, and may be called again
    after an `OSError`.

    Args:
        checkpoint: where to resume. It must have this `frame_size` and `anchor`.
    """

    def __init__(
        self, context: SessionContext, frame_size: FrameSize, anchor: str, checkpoint: Checkpoint | None = None
    ) -> None:
        self._context = context
        self.frame_size = frame_size
        self.counter = CameraCounter(anchor=anchor)
        self._points: list[Trajectories] = []
        self._detected_count = 0  # The number of entries of `_points` that the reconciler has seen
        self._events: list[Event] = []
        self._spans: list[Span] = []
        self._reconciler: Reconciler | None = None
        self._retraction_time = math.inf
        self._is_resuming = checkpoint is not None
        with context.database.read() as connection:
            camera = require_camera(connection, context.camera_name)
            self._scale = np.divide(camera.frame_size, frame_size).tolist()
            self._checkpoint = checkpoint or Checkpoint(
                None, camera.id, math.nan, math.nan, True, False, *frame_size, anchor, [], b""
            )
            self._restore_counter(connection)
        self.counter.tracker.next_id = max(self.counter.tracker.next_id, camera.next_track)
        self.time = self._checkpoint.counter_time  # Of the latest frame, as the counter has it
        self.end_time = self._checkpoint.end_time  # The end of that frame, by the source's clock
        self.is_batch_end = False  # Whether the latest frame is one after which to commit

    @property
    def checkpoint_id(self) -> int | None:
        return self._checkpoint.id

    @property
    def has_events(self) -> bool:
        return bool(self._events or (self._reconciler and self._reconciler.pending_events))

    def advance(self, source_time: float, elapsed: float, step: float, is_live: bool) -> None:
        """Move on to the next frame, and record it as observed.

        Args:
            source_time: the frame's time by the source's clock.
            elapsed: the seconds since the previous frame, by the timestamps.
            step: the source's frame interval.
            is_live: whether `source_time` is a time of arrival, which jitters.
        """
        previous_time = self.time
        if math.isnan(previous_time):
            self.time = source_time
        else:
            correction = np.interp(source_time - previous_time - elapsed, CLOCK_ERRORS, CLOCK_CORRECTIONS)
            self.time += elapsed + min(elapsed, 1.0) * float(correction)
        self.is_batch_end = self.time // BATCH_SECONDS != previous_time // BATCH_SECONDS
        start = self.time if is_live else source_time
        is_contiguous = start - self.end_time <= max(MAX_OBSERVED_GAP_SECONDS, 3 * step)
        span = (min(start, self.end_time) if is_contiguous else start, start + step)
        if is_contiguous and self._spans:
            self._spans[-1] = (self._spans[-1][0], max(self._spans[-1][1], span[1]))
        else:
            self._spans.append(span)
        self.end_time = span[1]

    def add_points(self, points: Trajectories) -> None:
        """Take the points that `counter` has finalised with the latest frame, in the frame's pixels."""
        if len(points):
            self._points.append(self._to_stored_pixels(points))
        if self.is_batch_end and self._reconciler:
            self._detect_events(self._reconciler)

    def add_event(self, event: Event) -> None:
        """Add an event of the latest frame that is not a count, such as a change of the view."""
        self._events.append(event | {"seconds": self.time})

    def commit(self) -> None:
        """Store everything up to the latest frame.

        Raises:
            OSError: if the database cannot be written.
            InputError: if that has lasted for `MAX_PENDING_POINT_COUNT` points.
        """
        try:
            self._store(None, is_open=True)
        except OSError as error:
            if sum(map(len, self._points)) > MAX_PENDING_POINT_COUNT:
                raise InputError(f"Counts are being lost, because the database cannot be written: {error}") from None
            raise

    def suspend(self) -> None:
        """Commit, and report the crossings that still wait. Stays go on if a later session resumes this one."""
        self._store(self._compute_final_points(), is_open=True)

    def close(self, max_gap: float | None, is_segment_end: bool = False) -> None:
        """Commit, and end every track. A later session may still resume this one, and retracts what that changes.

        Args:
            max_gap: join the tracks to those of counted footage that follows within these seconds. None for no join.
            is_segment_end: whether the latest frame was the last of a file.
        """
        self._checkpoint = self._checkpoint._replace(is_segment_end=is_segment_end)
        self._store(self._compute_final_points(), is_open=False, max_gap=max_gap)

    def _restore_counter(self, connection: Connection) -> None:
        source = (
            self._checkpoint if self._is_resuming else read_latest_checkpoint(connection, self._checkpoint.camera_id)
        )
        if source is None or (source.width, source.height, source.anchor) != (
            *self.frame_size,
            self._checkpoint.anchor,
        ):
            return
        with suppress(InputError):  # Another version saved the state.
            self.counter.load_state(source.state)
            if not self._is_resuming:  # Only what the counter has learned about the scene is kept.
                self.counter.flush()
            return
        points = trajectories.read_tracks(connection, source.camera_id, self._checkpoint.tracks, with_provisional=False)
        last_points = points[np.diff(points.track, append=-1) != 0]
        self._points.append(replace(last_points, is_last=np.ones(len(last_points), bool))[~last_points.is_last])

    def _compute_final_points(self) -> Trajectories:
        counter = CameraCounter(anchor=self._checkpoint.anchor)
        counter.load_state(self.counter.save_state())
        return self._to_stored_pixels(counter.flush().points)

    def _to_stored_pixels(self, points: Trajectories) -> Trajectories:
        scale_x, scale_y = self._scale
        return replace(points, x=points.x * scale_x, y=points.y * scale_y, size=points.size * scale_y)

    def _detect_events(self, reconciler: Reconciler) -> None:
        if len(self._points) > self._detected_count:
            reconciler.update(Trajectories.concatenate(self._points[self._detected_count :]))
        self._detected_count = len(self._points)

    def _store(self, final_points: Trajectories | None, is_open: bool, max_gap: float | None = None) -> None:
        reconciler = self._reconciler
        self._reconciler = None  # After a rollback, the next attempt replays the tracks.
        with self._context.database.write() as connection:
            reconciler = self._prepare_reconciler(connection, reconciler)
            camera = reconciler.camera
            points = Trajectories.concatenate(self._points)
            trajectories.append_points(connection, camera, points)
            ended_tracks = set(points.track[points.is_last].tolist())
            tracks = {*self._checkpoint.tracks, *points.track.tolist()} - ended_tracks
            if final_points is not None:
                trajectories.append_points(connection, camera, final_points, is_provisional=True)
                reconciler.finish(final_points, are_exits_reported=not is_open)
                tracks.update(final_points.track.tolist())
            boundary = None if max_gap is None else self._find_boundary(connection, max_gap)
            if boundary is not None:
                reconciler.replay_joined_tracks(connection, stitch_tracks(connection, camera.id, tracks, boundary))
                add_interval(connection, camera.id, (min(self.end_time, boundary), boundary))
                reconciler.changed_spans.append((boundary - MERGE_TOLERANCE, boundary))
                tracks.clear()
            counts = reconciler.write(connection, self._context.get_groups())
            is_settled = final_points is not None or self.time >= self._retraction_time
            events = reconciler.retract(connection, None if is_settled else ended_tracks) + counts
            for span in self._spans:
                add_interval(connection, camera.id, span)
            checkpoint = self._checkpoint._replace(
                end_time=self.end_time,
                counter_time=self.time,
                is_open=is_open,
                is_segment_end=boundary is not None or (self._checkpoint.is_segment_end and not is_open),
                tracks=sorted(tracks),
                state=self.counter.save_state(),
            )
            checkpoint = write_checkpoint(connection, checkpoint)
            connection.execute(
                "UPDATE cameras SET next_track = max(next_track, ?) WHERE id = ?",
                (self.counter.tracker.next_id, camera.id),
            )
            observed_spans = [(start, max(start, end - MERGE_TOLERANCE)) for start, end in self._spans]
            hours = ensure_hours(connection, observed_spans + reconciler.changed_spans)
            for shape in camera.shapes:
                refresh_totals(connection, shape.id, hours)
            events = sorted(self._events + events, key=lambda event: event["seconds"])
            append_events(connection, map(self._context.describe_event, events))
        reconciler.changed_spans.clear()
        self._reconciler = reconciler
        self._checkpoint = checkpoint
        self._is_resuming = False
        self._detected_count = 0
        for pending in (self._points, self._events, self._spans):
            pending.clear()

    def _prepare_reconciler(self, connection: Connection, reconciler: Reconciler | None) -> Reconciler:
        """Return a reconciler that has the current shapes, and has seen every point."""
        camera = require_camera(connection, self._context.camera_name)
        if self._is_resuming:
            trajectories.delete_provisional_points(connection, camera.id, self._checkpoint.tracks)
        if reconciler is None or reconciler.camera.shape_revisions != camera.shape_revisions:
            reconciler = Reconciler(connection, camera, self._checkpoint.tracks)
            self._retraction_time = self.time + RETRACTION_DELAY_SECONDS
            self._detected_count = 0
        self._detect_events(reconciler)
        return reconciler

    def _find_boundary(self, connection: Connection, max_gap: float) -> float | None:
        """Return the start of the counted footage that follows the latest frame within `max_gap` seconds, if any."""
        row = connection.execute(
            "SELECT start_time FROM intervals WHERE camera_id = ? AND origin = ? AND end_time > ? AND start_time <= ? "
            "ORDER BY end_time",
            (self._checkpoint.camera_id, TRACKED, self.end_time + MIN_FOLLOWING_SECONDS, self.end_time + max_gap),
        ).fetchone()
        if row is None:
            return None
        boundary = max(row[0], self.end_time - MIN_FOLLOWING_SECONDS)
        camera_id = self._checkpoint.camera_id
        start = max(boundary, self.end_time) + MERGE_TOLERANCE
        is_too_short = list_interruptions(connection, camera_id, start, start + MIN_JOIN_SECONDS) or any(
            checkpoint.is_open
            for checkpoint in read_checkpoints(connection, camera_id, start, start + MIN_OPEN_JOIN_SECONDS)
        )
        return None if is_too_short else boundary
