"""The per-frame outputs of `watch`: tracks in MOT format, and an annotated video."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from adaptdet_runtime.counting.events import EventDetector
from adaptdet_runtime.counting.shapes import Line, Zone
from adaptdet_runtime.counting.trajectories import Trajectories
from adaptdet_runtime.files import replace_output
from adaptdet_runtime.outputs.append import append_bytes, find_last_line, open_to_append, read_tail
from adaptdet_runtime.outputs.drawing import draw_counts, draw_people
from adaptdet_runtime.tracking.tracker import Tracks
from adaptdet_runtime.video.base import TimedFrame
from adaptdet_runtime.video.writer import VideoWriter

TRACK_LINE_PATTERN = rb"\d+,\d+(?:,[^,\n]+){5},-1,-1,-1"

logger = logging.getLogger(__name__)


class TrackedFrame(NamedTuple):
    """A frame with what the counter made of it, in the frame's pixels."""

    frame: TimedFrame
    tracks: Tracks
    points: Trajectories  # Those that this frame has finalised
    shift: tuple[float, float]
    shapes: Sequence[Line | Zone]


WriteFrame = Callable[[TrackedFrame], None]


@contextmanager
def open_track_file(path: Path) -> Iterator[WriteFrame]:
    """Write a file that appears when the block ends without an error."""
    with replace_output(path) as temporary, temporary.open("wb") as file:
        yield lambda tracked: file.writelines([_format_tracks(tracked.frame.number + 1, tracked.tracks)])


@contextmanager
def open_live_track_file(path: Path) -> Iterator[tuple[WriteFrame, int]]:
    """Append to a file, with frame numbers that follow its last. Also provide the greatest of its latest ids."""
    with open_to_append(path, TRACK_LINE_PATTERN, "tracks") as file:
        last_frame = int(find_last_line(file)[1].partition(b",")[0] or 0)
        lines = read_tail(file).splitlines()
        last_id = max((int(line.split(b",")[1]) for line in lines[1:] or lines if b"\0" not in line), default=0)
        is_failing = False

        def write_tracks(tracked: TrackedFrame) -> None:
            nonlocal is_failing
            try:
                if len(tracked.tracks.ids):
                    append_bytes(file, _format_tracks(last_frame + tracked.frame.number + 1, tracked.tracks))
                    is_failing = False
            except OSError as error:
                if not is_failing:
                    logger.warning("Tracks cannot be written to %s for now: %s.", path, error.strerror)
                is_failing = True

        yield write_tracks, last_id


@contextmanager
def open_annotated_video(path: Path, fps: float) -> Iterator[WriteFrame]:
    """Write a video that appears when the block ends, with the shapes and their totals since its first frame."""
    totals: Counter[tuple[str, str]] = Counter()
    detector = EventDetector([], [])
    shapes: Sequence[Line | Zone] = ()

    def write_frame(tracked: TrackedFrame) -> None:
        nonlocal detector, shapes
        if tracked.shapes is not shapes:
            shapes = tracked.shapes
            lines = [shape for shape in shapes if isinstance(shape, Line)]
            zones = [shape for shape in shapes if isinstance(shape, Zone)]
            detector = EventDetector(lines, zones, tracked.frame.pixels.size)
        totals.update(
            (event["name"], event.get("direction") or event["event"]) for event in detector.update(tracked.points)
        )
        image = tracked.frame.pixels.to_rgb().copy()
        draw_counts(image, shapes, totals, tracked.shift)
        draw_people(image, tracked.tracks.boxes, tracked.tracks.ids)
        writer.add(image, tracked.frame.seconds)

    with replace_output(path) as temporary, VideoWriter(temporary, fps) as writer:
        yield write_frame


def _format_tracks(frame_number: int, tracks: Tracks) -> bytes:
    rows = zip(tracks.ids.tolist(), tracks.boxes.tolist(), tracks.scores.tolist(), strict=True)
    return "".join(
        f"{frame_number},{track},{x1 + 1:.3f},{y1 + 1:.3f},{x2 - x1:.3f},{y2 - y1:.3f},{score:.5f},-1,-1,-1\n"
        for track, (x1, y1, x2, y2), score in rows
    ).encode()
