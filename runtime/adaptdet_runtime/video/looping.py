"""A recording that plays at its real speed for ever, in place of a live camera."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from itertools import cycle

from adaptdet_runtime.video import live
from adaptdet_runtime.video.base import Clip, DecodeOptions, TimedFrame
from adaptdet_runtime.video.timing import get_frame_interval, iterate_clip


class LoopingSource:
    """Has the interface of `LiveSource`."""

    is_recording = False
    connected = True
    failure = None

    def __init__(self, clips: Sequence[Clip], fps: float | None, options: DecodeOptions) -> None:
        self._clips = clips
        self._fps = fps
        self._options = options
        self._close_signal = threading.Event()
        self.name = clips[0].name
        self.skipped = 0
        self.lag = 0.0
        self.frame_interval = get_frame_interval(clips[0], fps)

    def close(self) -> None:
        """End the iteration, from any thread."""
        self._close_signal.set()

    def iterate_frames(self, on_idle: Callable[[], None]) -> Iterator[TimedFrame]:
        """Yield each frame at its time. `on_idle` is called for each that is dropped to keep up."""
        start_time = time.monotonic()
        number = 0
        seconds = -self.frame_interval
        for clip in cycle(self._clips):
            clip_seconds = seconds + self.frame_interval
            for offset, pixels in iterate_clip(clip, self._fps, self._options):
                seconds = clip_seconds + offset
                if self._close_signal.wait(start_time + seconds - time.monotonic()):
                    return
                self.lag = max(time.monotonic() - start_time - seconds, 0.0)
                if self.lag > live.MAX_LAG_SECONDS:
                    self.skipped += 1
                    on_idle()
                else:
                    yield TimedFrame(
                        number, seconds, datetime.fromtimestamp(time.time() - self.lag).astimezone(), pixels
                    )
                number += 1
