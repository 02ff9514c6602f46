"""Choose the imported frames to track again, so that a shape that was added after the import gets their counts."""

from adaptdet_runtime.storage.cameras import StoredCamera
from adaptdet_runtime.storage.database import Database
from adaptdet_runtime.storage.hours import MIN_DATED_TIME
from adaptdet_runtime.storage.intervals import (
    ASSUMED,
    IMPORTED,
    RETRACKED,
    TRACKED,
    CountedSpans,
    Span,
    add_interval,
    read_spans,
)
from adaptdet_runtime.storage.segments import CameraTimeline, Segment


class Retracker:
    """Selects the dated, imported frames that have no trajectories, if the camera has a new shape."""

    def __init__(self, database: Database, camera: StoredCamera) -> None:
        self._database = database
        self._camera_id = camera.id
        self._timeline = CameraTimeline(database, camera.id, False, None, [TRACKED])
        self._tracked = CountedSpans([])
        self._marked_spans: set[Span] = set()
        has_new_shape = not all(shape.is_imported for shape in camera.shapes)
        with database.read() as connection:
            spans = read_spans(connection, camera.id, [IMPORTED, ASSUMED]).spans if has_new_shape else []
        self._imported = CountedSpans([span for span in spans if span[0] >= MIN_DATED_TIME])

    def has_frames(self, segment: Segment) -> bool:
        """Return whether a segment that has been read to its end has frames to track again."""
        end_time = segment.start_time + (segment.duration or 0)
        is_imported = any(start < end_time and segment.start_time < end for start, end in self._imported.spans)
        return is_imported and not self._timeline.is_counted(segment)

    def start_segment(self, segment: Segment) -> None:
        """Prepare for the segment's frames."""
        is_foreign = segment.camera_id != self._camera_id
        self._tracked = self._imported if is_foreign else self._timeline.get_counted_spans(segment)

    def claim_frame(self, time: float) -> bool:
        """Return whether to track the counted frame at `time` again. If so, its span is stored as `RETRACKED`."""
        span = self._imported.find_span(time)
        if span is None or self._tracked.find_span(time):
            return False
        if span not in self._marked_spans:
            with self._database.write() as connection:
                add_interval(connection, self._camera_id, span, RETRACKED)
            self._marked_spans.add(span)
        return True

    def finish_segment(self, segment: Segment) -> None:
        """Note that all of the segment has been read, so that an overlapping file is not tracked too."""
        if self._imported.spans and segment.camera_id == self._camera_id:
            self._timeline.add_counted_segment(segment)
