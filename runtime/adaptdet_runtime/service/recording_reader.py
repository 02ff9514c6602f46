"""The frames of a recording, each with its time on the camera's timeline and whether it has been counted before."""

import sys
from collections.abc import Generator, Iterator, Sequence
from datetime import datetime, timedelta
from functools import partial
from typing import NamedTuple

from adaptdet_runtime.errors import InputError
from adaptdet_runtime.service.settings import CameraSettings
from adaptdet_runtime.storage.cameras import StoredCamera
from adaptdet_runtime.storage.database import Database
from adaptdet_runtime.storage.hours import MIN_DATED_TIME
from adaptdet_runtime.storage.intervals import ASSUMED, add_interval
from adaptdet_runtime.storage.retracking import Retracker
from adaptdet_runtime.storage.segments import CameraTimeline, Segment, find_start_time, has_repeated_time
from adaptdet_runtime.storage.signatures import SignatureWriter
from adaptdet_runtime.video.base import Clip, DecodeOptions, FramePixels, TimedFrame
from adaptdet_runtime.video.sources import check_one_camera, open_paths, open_video_file
from adaptdet_runtime.video.timing import compute_gap_seconds, get_frame_interval, iterate_clip, parse_name_time


class RecordedFrame(NamedTuple):
    """A frame and its position on the timeline."""

    frame: TimedFrame
    time: float
    step: float  # The file's frame interval
    is_counted: bool
    is_segment_start: bool


def open_recording(settings: CameraSettings) -> list[Clip]:
    """Open the camera's files without indexing them, or raise `InputError`."""
    clips = open_paths(settings.source, partial(open_video_file, indexed=False))
    check_one_camera(clips)
    return clips


def is_start_reliable(settings: CameraSettings, clip: Clip) -> bool:
    """Return whether the user or the file's name states the clip's start, and not only its metadata."""
    return bool(settings.start_time or parse_name_time(getattr(clip, "path", clip).name))


def iterate_stored_frames(
    database: Database, camera_id: int, settings: CameraSettings
) -> Iterator[tuple[float, FramePixels]]:
    """Yield the time and the pixels of each frame of those files of a recording that have been read before."""
    clips = open_recording(settings)
    seconds = 0.0
    for clip, following in zip(clips, [*clips[1:], None], strict=True):
        with database.read() as connection:
            start_time = find_start_time(connection, camera_id, clip, _get_start(settings, clip, seconds))
        if start_time is None:
            return
        offset = 0.0
        for offset, pixels in iterate_clip(clip, settings.fps, DecodeOptions()):
            yield start_time + offset, pixels
        seconds += _compute_advance(clip, following, offset + get_frame_interval(clip, settings.fps))


class RecordingReader:
    """Iterates over the frames within `settings.frames`.

    Args:
        imported_frame_count: the number of leading frames that 0.3.0 has counted.
        is_skipping_files: leave out the files that have been counted whole, without decoding them.
    """

    def __init__(
        self,
        database: Database,
        camera: StoredCamera,
        settings: CameraSettings,
        clips: Sequence[Clip],
        imported_frame_count: int,
        is_skipping_files: bool,
    ) -> None:
        self._database = database
        self._camera_id = camera.id
        self._settings = settings
        self._clips = clips
        self._is_skipping_files = is_skipping_files
        self._timeline = CameraTimeline(database, camera.id, settings.is_name_inferred, settings.fps)
        self._retracker = Retracker(database, camera)
        self._frames = settings.frames or range(sys.maxsize)
        self._imported_frame_count = imported_frame_count
        self.skipped_seconds = 0.0  # That were counted before
        self.is_at_segment_end = False

    def iterate_frames(self, options: DecodeOptions) -> Iterator[RecordedFrame | None]:
        """Yield the frames, and None in place of a file that is left out."""
        number = 0
        seconds = pause = 0.0
        for clip, following in zip(self._clips, [*self._clips[1:], None], strict=True):
            start = _get_start(self._settings, clip, seconds)
            segment = self._timeline.locate(clip, start, is_start_reliable(self._settings, clip), pause)
            if (
                self._is_skipping_files
                and self._timeline.is_counted(segment)
                and not self._retracker.has_frames(segment)
            ):
                self.skipped_seconds += segment.duration or 0.0
                yield None
            else:
                segment = yield from self._iterate_segment(clip, segment, number, seconds, options)
            if segment.frame_count is None or segment.duration is None:
                return
            number += segment.frame_count
            pause = _compute_advance(clip, following, segment.duration) - segment.duration
            seconds += segment.duration + pause
            if number >= self._frames.stop:
                return
        if number <= self._frames.start:
            raise InputError(
                f"--frames starts at {self._frames.start + 1}, but {self._settings.name} has {number} frames."
            )

    def _iterate_segment(
        self, clip: Clip, segment: Segment, first_number: int, first_seconds: float, options: DecodeOptions
    ) -> Generator[RecordedFrame, None, Segment]:
        """Yield the clip's frames, and return the segment, with no `frame_count` unless it was read to its end."""
        step = get_frame_interval(clip, self._settings.fps)
        counted_spans = self._timeline.get_counted_spans(segment)
        is_whole_counted = self._timeline.is_counted(segment)  # Also if `fps` now gives it another duration
        signatures = SignatureWriter(self._database, self._camera_id)
        self._retracker.start_segment(segment)
        index = -1
        offset = imported_end = 0.0
        for index, (offset, pixels) in enumerate(iterate_clip(clip, self._settings.fps, options)):
            number = first_number + index
            time = segment.start_time + offset
            if number >= self._frames.stop:
                self.is_at_segment_end = False
                signatures.flush()
                return segment._replace(frame_count=None)
            if number < self._imported_frame_count:
                imported_end = time + step
            if number < self._frames.start:
                options.is_scene_still = self._frames.start - number > 32  # More than a decoder's delay
                continue
            is_counted = (
                is_whole_counted
                or number < self._imported_frame_count
                or bool(counted_spans.find_span(time + step / 2))
            )
            is_counted = is_counted and not self._retracker.claim_frame(time + step / 2)
            self.skipped_seconds += step if is_counted else 0.0
            wall_time = datetime.fromtimestamp(time).astimezone() if time >= MIN_DATED_TIME else None
            is_in_totals = not is_counted or number < self._imported_frame_count
            if wall_time and is_in_totals and (self._settings.is_name_inferred or has_repeated_time(time)):
                signatures.add_frame(time, pixels)
            yield RecordedFrame(
                TimedFrame(number, first_seconds + offset, wall_time, pixels), time, step, is_counted, index == 0
            )
        signatures.flush()
        self.is_at_segment_end = True
        segment = segment._replace(frame_count=index + 1, duration=offset + step)
        if imported_end:  # So that these frames stay counted after an edit, which changes the source id.
            with self._database.write() as connection:
                add_interval(connection, self._camera_id, (segment.start_time, imported_end), ASSUMED)
        if first_number >= self._frames.start:
            self._retracker.finish_segment(segment)
        if not is_whole_counted:
            self._timeline.finish(segment, is_counted=first_number >= self._frames.start)
        return segment


def _get_start(settings: CameraSettings, clip: Clip, seconds: float) -> datetime | None:
    return settings.start_time + timedelta(seconds=seconds) if settings.start_time else clip.started


def _compute_advance(clip: Clip, following: Clip | None, duration: float) -> float:
    return duration + (compute_gap_seconds(clip, following, duration) if following else 0.0)
