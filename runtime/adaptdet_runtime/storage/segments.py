"""Where each file of a recording lies on its camera's timeline, so that no time span is counted twice."""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from sqlite3 import Connection
from typing import NamedTuple

from adaptdet_runtime.errors import InputError
from adaptdet_runtime.storage.cameras import find_camera_id
from adaptdet_runtime.storage.checkpoints import list_interruptions
from adaptdet_runtime.storage.database import Database
from adaptdet_runtime.storage.hours import DAY_SECONDS, MIN_DATED_TIME
from adaptdet_runtime.storage.intervals import ALL_ORIGINS, CountedSpans, read_spans
from adaptdet_runtime.storage.signatures import Overlap, compare_overlap
from adaptdet_runtime.video.base import Clip

ROUNDING_SECONDS = 1.0  # The times in file names are rounded, so consecutive files may overlap by less than this.
RESERVED_SECONDS = 30 * DAY_SECONDS  # For the rest of a file with no clock that was not read to its end
MAX_RECORDER_OVERLAP_SECONDS = 10.0  # By which a recorder starts a file before it ends the previous one

logger = logging.getLogger(__name__)


class Segment(NamedTuple):
    """A row of the table `segments`."""

    camera_id: int
    content_hash: str
    head_hash: str  # It stays the same while a file grows.
    stated_time: str  # The start as the name, the metadata or the user stated it, with no time zone; or ""
    start_time: float
    frame_count: int | None  # None until the file has been read to its end
    duration: float | None
    name: str


class CameraTimeline:
    """Places the files of one run. What was counted before the run, or earlier in it, is not counted again.

    Args:
        is_name_inferred: also skip the files that have been read whole under another camera's name, and refuse
            a file whose content differs from the counted footage of its time.
        fps: the frame rate that replaces the files' timestamps, if any.
        origins: the origins of the intervals that are not counted again.
    """

    def __init__(
        self,
        database: Database,
        camera_id: int,
        is_name_inferred: bool,
        fps: float | None,
        origins: Sequence[str] = ALL_ORIGINS,
    ) -> None:
        self._fps = fps
        self._is_name_inferred = is_name_inferred
        self._database = database
        self._camera_id = camera_id
        with database.read() as connection:
            self._counted = read_spans(connection, camera_id, origins)
            self._interruptions = list_interruptions(connection, camera_id, -math.inf, math.inf)

    def locate(self, clip: Clip, start: datetime | None, is_start_reliable: bool, pause: float) -> Segment:
        """Return the clip's segment, which is stored if it is new.

        Args:
            start: the clock time of its first frame, if known.
            is_start_reliable: False for a time from metadata, which may be that of an export, or that of a whole set.
            pause: the seconds for which the recorder stopped before it.

        Raises:
            InputError: if the name is inferred, and the camera has different footage of the same time.
        """
        with self._database.read() as connection:
            matches = _find_segments(connection, clip, start)
            segments = [row for row in matches if row.camera_id == self._camera_id]
            foreign_segments = [row for row in matches if row.frame_count and self._is_name_inferred]
            for segment in segments + foreign_segments:
                if segment.content_hash == clip.sample_hashes[0]:
                    if start and segment.start_time < MIN_DATED_TIME:
                        logger.warning("%s was counted with no clock before, and stays so.", clip.name)
                    elif start and segment.stated_time not in ("", _format_stated_time(start)):
                        logger.warning(
                            "%s was counted as starting at %s, and stays so.", clip.name, segment.stated_time
                        )
                    return segment
            copies = connection.execute(
                "SELECT stated_time FROM segments WHERE content_hash = ? AND camera_id = ?",
                (clip.sample_hashes[0], self._camera_id),
            )
            for (stated_time,) in copies.fetchmany(1):
                logger.warning(
                    "%s was also counted as starting at %s. Both times are in the totals.", clip.name, stated_time
                )
            if segments:
                start_time = segments[0].start_time
            elif start and start.timestamp() >= MIN_DATED_TIME:
                start_time = self._resolve_start(connection, clip, start, is_start_reliable)
            else:
                start_time = self._find_undated_end(connection) + pause
        segment = Segment(
            self._camera_id, *clip.sample_hashes, _format_stated_time(start), start_time, None, None, _format_name(clip)
        )
        self._store(segment)
        return segment

    def locate_download(self, content_hash: str) -> Segment:
        """Return the segment of a file with no clock that an address serves, which is stored if it is new."""
        with self._database.read() as connection:
            query = "SELECT * FROM segments WHERE content_hash = ? AND camera_id = ?"
            row = connection.execute(query, (content_hash, self._camera_id)).fetchone()
            if row:
                return Segment._make(row)
            start_time = self._find_undated_end(connection)
        segment = Segment(self._camera_id, content_hash, content_hash, "", start_time, None, None, "")
        self._store(segment)
        return segment

    def get_counted_spans(self, segment: Segment) -> CountedSpans:
        """Return the spans in which the segment's frames are skipped."""
        overlap = self._counted.find_span(segment.start_time)
        rounding_end = segment.start_time + ROUNDING_SECONDS
        is_started = segment.frame_count or any(
            segment.start_time < time < rounding_end for time in self._interruptions
        )
        if overlap and overlap[1] < rounding_end - 1e-3 and not is_started:
            return CountedSpans([span for span in self._counted.spans if span != overlap])
        return self._counted

    def is_counted(self, segment: Segment) -> bool:
        """Return whether all of the segment is known to be counted, without decoding it."""
        if segment.camera_id != self._camera_id:
            return True
        span = self._counted.find_span(segment.start_time + 1e-3)
        return bool(span and segment.duration and span[1] >= segment.start_time + segment.duration - 1e-3)

    def finish(self, segment: Segment, is_counted: bool) -> None:
        """Store the length of a segment that has been read to its end, and note whether all of it is now counted."""
        if is_counted:
            self.add_counted_segment(segment)
        with suppress(OSError):  # The length only spares a later run the decoding.
            self._store(segment)

    def add_counted_segment(self, segment: Segment) -> None:
        """Skip the span of a segment that has been read to its end, for the rest of this run."""
        assert segment.duration
        self._counted = CountedSpans(
            [*self._counted.spans, (segment.start_time, segment.start_time + segment.duration)]
        )

    def _resolve_start(self, connection: Connection, clip: Clip, start: datetime, is_start_reliable: bool) -> float:
        """Return the start time of a clip that has not been seen before."""
        start_time = start.timestamp()
        span = self._counted.find_span(start_time + ROUNDING_SECONDS)
        if not is_start_reliable:
            if span:
                logger.warning(
                    "The time in the metadata of %s lies within other footage, so it is counted after that footage. "
                    "Give --start-time, or put the time in its name.",
                    clip.name,
                )
            return span[1] if span else start_time
        repeated_time = compute_repeated_time(start_time)
        if repeated_time > start_time:
            overlap = compare_overlap(connection, self._camera_id, clip, start_time, self._fps)
            is_long_overlap = span and span[1] - start_time > MAX_RECORDER_OVERLAP_SECONDS
            if overlap is Overlap.DIFFERENT or (overlap is Overlap.UNKNOWN and is_long_overlap):
                start_time = repeated_time
        if self._is_name_inferred and has_other_footage(connection, self._camera_id, clip, start_time, self._fps):
            raise InputError(
                f"{clip.name} differs from the footage of the same time in this recording. "
                "Run each camera separately, or give --name if this is one camera."
            )
        return start_time

    def _find_undated_end(self, connection: Connection) -> float:
        (segments_end,) = connection.execute(
            "SELECT coalesce(max(start_time + coalesce(duration, ?)), 0) FROM segments AS segment "
            "WHERE camera_id = ? AND start_time < ? AND (duration OR NOT EXISTS (SELECT 1 FROM segments "
            "WHERE head_hash = segment.head_hash AND camera_id = segment.camera_id AND duration))",
            (RESERVED_SECONDS, self._camera_id, MIN_DATED_TIME),
        ).fetchone()
        return max([segments_end, *(end for _, end in self._counted.spans if end < MIN_DATED_TIME)])

    def _store(self, segment: Segment) -> None:
        with self._database.write() as connection:
            connection.execute("REPLACE INTO segments VALUES (?, ?, ?, ?, ?, ?, ?, ?)", segment)


def compute_repeated_time(time: float) -> float:
    """Return the last time with the same local time, which is later only as daylight saving time ends."""
    repeated_time = datetime.fromtimestamp(time).replace(fold=1).timestamp()
    return repeated_time if repeated_time > time + ROUNDING_SECONDS else time


def has_repeated_time(time: float) -> bool:
    """Return whether the local time of `time` occurs twice."""
    local_time = datetime.fromtimestamp(time)
    return local_time.replace(fold=0).timestamp() != local_time.replace(fold=1).timestamp()


def has_other_footage(connection: Connection, camera_id: int, clip: Clip, start_time: float, fps: float | None) -> bool:
    """Return whether the camera has counted different content at the times of a clip that starts at `start_time`."""
    return compare_overlap(connection, camera_id, clip, start_time, fps) is Overlap.DIFFERENT


def check_start_time(connection: Connection, camera_name: str, clip: Clip, start: datetime) -> None:
    """Raise `InputError` if the camera has counted the clip at another clock time than `start`."""
    camera_id = find_camera_id(connection, camera_name)
    for segment in _find_segments(connection, clip, start):
        is_moved = abs(segment.start_time - start.timestamp()) > ROUNDING_SECONDS
        if segment.camera_id == camera_id and is_moved and segment.stated_time not in ("", _format_stated_time(start)):
            raise InputError(
                f"{clip.name} has been counted as starting at {segment.stated_time}. "
                "Omit --start-time, or give another --events to count it at the new time."
            )


def find_start_time(connection: Connection, camera_id: int, clip: Clip, start: datetime | None) -> float | None:
    """Return the time at which the camera's timeline has the clip, if it has been read before."""
    return next((row.start_time for row in _find_segments(connection, clip, start) if row.camera_id == camera_id), None)


def find_camera_name(connection: Connection, clips: Sequence[Clip], start: datetime | None) -> str | None:
    """Return the name of a camera under which one of the clips has been read before.

    Args:
        start: the time that the user has stated for the first clip, if any.
    """
    for clip in clips:
        for segment in _find_segments(connection, clip, (start if clip is clips[0] else None) or clip.started):
            return connection.execute("SELECT name FROM cameras WHERE id = ?", (segment.camera_id,)).fetchone()[0]
    return None


def has_segment_at(connection: Connection, camera_id: int, start: datetime | None) -> bool:
    """Return whether the camera has a file that states this start, or one that states none if `start` is None."""
    query = "SELECT 1 FROM segments WHERE camera_id = ? AND stated_time = ?"
    return bool(connection.execute(query, (camera_id, _format_stated_time(start))).fetchone())


def _find_segments(connection: Connection, clip: Clip, start: datetime | None) -> list[Segment]:
    """Return the segments that are this clip under any time, or a copy or shorter version that states no other time."""
    rows = connection.execute(
        "SELECT * FROM segments WHERE (content_hash = ?1 OR head_hash = ?2) "
        "AND (?3 IN (stated_time, '') OR stated_time = '' OR (content_hash = ?1 AND name = ?4)) "
        "ORDER BY stated_time != ?3",
        (*clip.sample_hashes, _format_stated_time(start), _format_name(clip)),
    )
    return list(map(Segment._make, rows))


def _format_name(clip: Clip) -> str:
    return clip.name.encode(errors="replace").decode()  # SQLite refuses the surrogates of a name that is not UTF-8.


def _format_stated_time(start: datetime | None) -> str:
    return start.replace(tzinfo=None).isoformat() if start else ""
