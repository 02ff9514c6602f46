"""Count a recording: each time span once, and each person once across the boundaries of its files."""

import logging
from concurrent.futures import wait
from contextlib import ExitStack, suppress

from adaptdet_runtime.counting.camera_counter import CameraCounter
from adaptdet_runtime.files import check_replaceable
from adaptdet_runtime.outputs.frame_writers import open_track_file
from adaptdet_runtime.service.camera_run import CameraRun
from adaptdet_runtime.service.imported_footage import compute_origin, match_imported_frames
from adaptdet_runtime.service.recording_reader import RecordedFrame, RecordingReader, open_recording
from adaptdet_runtime.service.settings import CameraSettings
from adaptdet_runtime.storage.checkpoints import read_checkpoints, read_open_checkpoints, read_unjoined_checkpoints
from adaptdet_runtime.storage.hours import MIN_DATED_TIME
from adaptdet_runtime.storage.intervals import ASSUMED, IMPORTED, read_intervals
from adaptdet_runtime.storage.segments import ROUNDING_SECONDS, check_start_time
from adaptdet_runtime.storage.session import CountingSession
from adaptdet_runtime.storage.takeover import compute_source_id
from adaptdet_runtime.video.timing import get_frame_interval

# People are followed across a gap this long between files. A longer one may be a file that is given later.
MAX_SEGMENT_GAP_SECONDS = 1.5
MAX_FRAME_GAP_SECONDS = 120.0  # The same within a file
CONTIGUOUS_SECONDS = 0.02  # The tolerance where no frame may be missing

logger = logging.getLogger(__name__)


class RecordingRun(CameraRun):
    """Frames that have been counted before are tracked again only for `tracks`, `video` and `collect`."""

    event_commit_seconds = 1.0

    def __init__(self, settings: CameraSettings) -> None:
        super().__init__(settings)
        self.clips = open_recording(settings)
        self.source_size = (self.clips[0].width, self.clips[0].height)
        check_replaceable(*filter(None, [settings.tracks]))
        self._has_frame_outputs = bool(settings.tracks or settings.video or settings.collect)
        self._previous: RecordedFrame | None = None

    def _count_frames(self, stack: ExitStack) -> None:
        reader = self._open_reader()
        if self.settings.tracks:
            self._writers.append(stack.enter_context(open_track_file(self.settings.tracks)))
        self._open_video(stack, 1 / get_frame_interval(self.clips[0], self.settings.fps))
        for recorded in reader.iterate_frames(self.decode_options):
            if self.stop_signal.is_set():
                with suppress(OSError):
                    if self._session:
                        self._session.commit()
                raise InterruptedError(f"{self.settings.name} was interrupted.")  # So that no partial output appears
            if recorded is None:
                self._close_session(is_segment_end=True)
            else:
                self._handle_frame(recorded)
            self._previous = recorded
        self._close_session(reader.is_at_segment_end, has_heartbeat=True)
        self._close_checkpoints()
        if reader.skipped_seconds:
            self._report_skipped(reader.skipped_seconds)

    def _report_skipped(self, seconds: float) -> None:
        logger.info(
            "%.1f s of %s were counted before, with the model and settings of that run, and are not counted again. "
            "The totals are in %s. To count them anew, or as another camera, give another --events or --name.",
            *(seconds, self.settings.name, self._context.database.path),
        )
        with self._context.database.read() as connection:
            has_imported_spans = read_intervals(connection, self._camera.id, 0, MIN_DATED_TIME, (IMPORTED, ASSUMED))
        new_names = [shape.name for shape in self._camera.shapes if not shape.is_imported]
        if has_imported_spans and new_names:
            logger.warning("Imported footage with no clock adds nothing to %s.", ", ".join(new_names))

    def _close_checkpoints(self) -> None:
        """End the tracks that a killed run has left, and make the joins that had to wait for more footage."""
        with self._context.database.read() as connection:
            checkpoints = read_open_checkpoints(connection, self._camera.id)
            checkpoints += read_unjoined_checkpoints(connection, self._camera.id, MAX_SEGMENT_GAP_SECONDS)
        # Latest first, so that a track that spans several files has its final id when an earlier part is joined to it.
        for checkpoint in sorted(checkpoints, key=lambda checkpoint: -checkpoint.end_time):
            max_gap = MAX_SEGMENT_GAP_SECONDS if checkpoint.is_segment_end else CONTIGUOUS_SECONDS
            self._create_session(checkpoint).close(max_gap, checkpoint.is_segment_end)

    def _open_reader(self) -> RecordingReader:
        database = self._context.database
        settings = self.settings
        origin = compute_origin(self.clips)
        self.source_id = compute_source_id(settings.name, origin, settings.shapes, settings.anchor)
        # Both may refuse the recording, so they come before the shapes are stored.
        imported_frame_count = match_imported_frames(database, settings, self.clips, origin)
        if settings.start_time:
            with database.read() as connection:
                check_start_time(connection, settings.name, self.clips[0], settings.start_time)
        self._set_frame_size(self.source_size)
        # Before any frame, so that resumed tracks meet counts of the current shapes.
        while not (wait([self._recount_job], 0.2).done or self.stop_signal.is_set()):
            pass
        return RecordingReader(
            database, self._camera, self.settings, self.clips, imported_frame_count, not self._has_frame_outputs
        )

    def _handle_frame(self, recorded: RecordedFrame) -> None:
        previous = self._previous
        if self._session:
            gap = recorded.time - self._session.end_time
            max_gap = (
                MAX_SEGMENT_GAP_SECONDS if recorded.is_segment_start else max(MAX_FRAME_GAP_SECONDS, 2 * recorded.step)
            )
            if recorded.is_counted or not -ROUNDING_SECONDS - recorded.step < gap <= max_gap:
                self._close_session(recorded.is_segment_start, max(gap, 0) + recorded.step)
        if recorded.is_counted and not self._has_frame_outputs:
            self.decode_options.is_scene_still = False  # Counting may resume with any frame.
            self._frame_log.add(recorded.frame, recorded.time)
            return
        if recorded.is_counted:
            self._process_frame(recorded.frame, recorded.time)
            return
        is_first = self._session is None
        session = self._session or self._resume_session(recorded)
        elapsed = recorded.time - previous.time if previous and not recorded.is_segment_start else recorded.step
        session.advance(recorded.time, elapsed, recorded.step, is_live=False)
        interval = self._context.heartbeat_seconds
        if is_first or (previous and recorded.frame.seconds // interval > previous.frame.seconds // interval):
            session.add_event(self._make_heartbeat(session.time))
        self._process_frame(recorded.frame, session.time)
        if session.is_batch_end or is_first:
            self._commit_if_due(session)

    def _resume_session(self, recorded: RecordedFrame) -> CountingSession:
        """Continue the tracks of the counted footage that ends where this frame starts."""
        previous = recorded if recorded.is_segment_start else self._previous or recorded
        min_time = previous.time - CONTIGUOUS_SECONDS
        with self._context.database.read() as connection:
            start = min(min_time, recorded.time - MAX_SEGMENT_GAP_SECONDS)
            checkpoints = read_checkpoints(connection, self._camera.id, start, recorded.time + ROUNDING_SECONDS)
        return self._start_session(
            [
                row
                for row in checkpoints
                if row.end_time >= min_time or (row.is_segment_end and recorded.is_segment_start)
            ]
        )

    def _close_session(
        self, is_segment_end: bool, max_gap: float = CONTIGUOUS_SECONDS, has_heartbeat: bool = False
    ) -> None:
        session = self._session
        if session is None:
            return
        session.close(MAX_SEGMENT_GAP_SECONDS if is_segment_end else max_gap, is_segment_end)
        self._session = None
        self._counter = CameraCounter(anchor=self.settings.anchor, next_id=self._counter.tracker.next_id)
        if has_heartbeat:
            self._write_event(self.describe_event(self._make_heartbeat(session.time) | {"seconds": session.time}))
