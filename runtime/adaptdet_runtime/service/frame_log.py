"""The times of the latest frames, by which an event that is reported late finds its `seconds` and `frame`."""

import math
from bisect import bisect_left
from collections import deque
from typing import NamedTuple

from adaptdet_runtime.video.base import TimedFrame

MAX_LENGTH = 4096
TOLERANCE_SECONDS = 1e-3


class FramePosition(NamedTuple):
    """A frame's time as the counter has it, its seconds from the source's first frame, and its number from 0."""

    time: float
    seconds: float
    number: int


class FrameLog:
    """Any thread may read `latest`."""

    def __init__(self) -> None:
        self._positions: deque[FramePosition] = deque(maxlen=MAX_LENGTH)
        self.latest: FramePosition | None = None

    def add(self, frame: TimedFrame, time: float) -> None:
        """Append a frame. One with an earlier `time` than the latest starts the log anew."""
        if self.latest and time < self.latest.time:
            self._positions.clear()
        self.latest = FramePosition(time, frame.seconds, frame.number)
        self._positions.append(self.latest)

    def find_frame(self, time: float) -> tuple[float, int]:
        """Return the source's seconds at `time`, and the number of the first frame from then."""
        if not self._positions:
            return 0.0, 0
        index = min(bisect_left(self._positions, (time - TOLERANCE_SECONDS,)), len(self._positions) - 1)
        position = self._positions[index]
        seconds = max(position.seconds + time - position.time, 0.0)
        if index == 0 and position.seconds > seconds + TOLERANCE_SECONDS:
            return seconds, math.ceil(position.number * seconds / position.seconds)
        return seconds, position.number
