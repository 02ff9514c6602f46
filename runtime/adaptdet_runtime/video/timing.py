"""The times of frames: within a stream, by the clock, and from one of a recorder's files to the next."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import pairwise

import numpy as np

from adaptdet_runtime.video.base import ASSUMED_FPS, Clip, DecodeOptions, FramePixels

CLOCK_TOLERANCE_SECONDS = 2.0  # The times in file names are rounded to one second.
NAME_TIME_PATTERN = re.compile(r"(?<!\d)(20\d\d)[-_.]?(\d\d)[-_.]?(\d\d)[-_T. ]{0,3}(\d\d)[-_.:h]?(\d\d)[-_.:m]?(\d\d)")
THUMBNAIL_SIDE = 64
MIN_CHANGE_LEVELS = 16


class TimestampNormaliser:
    """Converts a stream's timestamps to strictly increasing seconds from its first frame.

    Args:
        step: the seconds to add for a frame whose timestamp is missing, or not later than the previous one.
    """

    def __init__(self, step: float) -> None:
        self._step = step
        self._timestamp: float | None = None
        self._seconds = -step

    def to_seconds(self, timestamp: float | None) -> float:
        """Return the time of the next frame, given its timestamp in seconds."""
        if timestamp is None and self._timestamp is not None:
            timestamp = self._timestamp + self._step
        if timestamp is not None and self._timestamp is not None and timestamp > self._timestamp:
            self._seconds += timestamp - self._timestamp
        else:
            self._seconds += self._step
        self._timestamp = timestamp
        return self._seconds


def parse_name_time(name: str) -> datetime | None:
    """Return the local time in a file's name, such as 20260131_084500."""
    match = NAME_TIME_PATTERN.search(name)
    with suppress(ValueError):
        if match:
            year, month, day, hour, minute, second = map(int, match.groups())
            return datetime(year, month, day, hour, minute, second).astimezone()
    return None


def infer_start_time(name: str, creation_time: str | None) -> datetime | None:
    """Return the time at which a file starts, from its name or else from its metadata."""
    name_time = parse_name_time(name)
    with suppress(ValueError):
        if creation_time and not name_time:
            metadata_time = datetime.fromisoformat(creation_time)
            return metadata_time.astimezone() if metadata_time.year > 2000 else None
    return name_time


def compute_gap_seconds(earlier: Clip, later: Clip, duration: float) -> float:
    """Return the seconds for which the recorder stopped after `earlier`, which lasts `duration`; 0 if none is known."""
    if earlier.started and later.started:
        pause = (later.started - earlier.started).total_seconds() - duration
    elif earlier.stream_start is not None and later.stream_start is not None:
        pause = later.stream_start - earlier.stream_start - duration
    else:
        return 0.0
    return pause if pause > CLOCK_TOLERANCE_SECONDS else 0.0


def get_frame_interval(clip: Clip, fps: float | None) -> float:
    """Return the nominal seconds between the clip's frames. `fps` replaces the clip's rate."""
    return 1 / (fps or clip.forced_fps or clip.fps or ASSUMED_FPS)


def compute_frame_times(clips: Sequence[Clip], fps: float | None) -> np.ndarray:
    """Return the (frames,) seconds from the first clip's first frame to every frame. `fps` replaces the timestamps."""
    parts = []
    start = 0.0
    for clip, following in pairwise([*clips, None]):
        assert clip
        step = get_frame_interval(clip, fps)
        timestamps = None if fps or clip.forced_fps else clip.read_timestamps()
        offsets = np.arange(clip.length) * step if timestamps is None else timestamps
        parts.append(start + offsets)
        start += offsets[-1] + step + (compute_gap_seconds(clip, following, offsets[-1] + step) if following else 0)
    return np.concatenate(parts)


def iterate_clip(clip: Clip, fps: float | None, options: DecodeOptions) -> Iterator[tuple[float, FramePixels]]:
    """Yield each frame with its seconds from the clip's first, as `compute_frame_times` gives them."""
    step = get_frame_interval(clip, fps)
    for index, (timestamp, pixels) in enumerate(clip.iterate_frames(options)):
        yield index * step if fps or clip.forced_fps or timestamp is None else timestamp, pixels


def is_visually_continuous(earlier: Clip, later: Clip) -> bool:
    """Return whether about as little changes from one clip's last frame to the next one's first as within them."""
    if min(earlier.length, later.length) < 2:
        return False
    step = max(min(earlier.width, earlier.height) // THUMBNAIL_SIDE, 1)
    images = [*earlier.read([earlier.length - 2, earlier.length - 1]), *later.read([0, 1])]
    thumbnails = [np.asarray(image)[::step, ::step].astype(np.int16) for image in images]
    earlier_change, boundary_change, later_change = (
        float((abs(second - first) > MIN_CHANGE_LEVELS).any(2).mean()) for first, second in pairwise(thumbnails)
    )
    return boundary_change <= 2 * max(earlier_change, later_change) + 0.004
