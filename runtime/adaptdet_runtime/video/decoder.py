"""Decoding for `watch`: optionally on a hardware device, and without non-reference frames in a still scene."""

import logging
import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import av
from av.codec.hwaccel import HWAccel, hwdevices_available
from av.video.stream import VideoStream

from adaptdet_runtime.video.base import DecodeOptions
from adaptdet_runtime.video.stream import get_header_frame_rate, has_timestamps

MAX_SKIPPED_SECONDS = 0.6  # Between decoded frames. A stream with longer runs of non-reference frames skips none.
MIN_SKIPPING_FPS = 6.5

logger = logging.getLogger(__name__)


def make_hardware_options(options: DecodeOptions) -> dict[str, Any]:
    """Return the arguments of `av.open` for the requested device, or none if it cannot be opened."""
    device_type = options.hardware and _find_device_type(options.hardware)
    return {"hwaccel": HWAccel(device_type, allow_software_fallback=True)} if device_type else {}


@cache
def _find_device_type(requested: str) -> str | None:
    available = hwdevices_available()
    for device_type in available if requested == "auto" else set(available) & {requested}:
        with suppress(av.FFmpegError, RuntimeError, ValueError):
            if HWAccel(device_type, allow_software_fallback=False).create(av.Codec("h264", "r")):
                logger.info("Decoding on %s. A format that it lacks is decoded in software.", device_type)
                return device_type
    logger.warning(
        "No %s device can be opened, so frames are decoded in software. This build of PyAV supports: %s.",
        "hardware decoding" if requested == "auto" else requested,
        ", ".join(available) or "none",
    )
    return None


class StreamDecoder:
    """Decodes a stream's packets, and accounts for the frames that it skips while `options.is_scene_still` is set."""

    def __init__(self, stream: VideoStream, options: DecodeOptions) -> None:
        self.stream = stream
        self._options = options
        self._time_base = float(stream.time_base) if stream.time_base and has_timestamps(stream) else None
        self._can_skip = self._time_base is not None and (get_header_frame_rate(stream) or 0) >= MIN_SKIPPING_FPS
        self._is_skipping = False
        self._candidates: list[float] = []  # Timestamps of the packets that may have been skipped
        self._last_timestamp: float | None = None  # Of the latest decoded frame

    def decode(self, packet: av.Packet | None) -> Iterator[tuple[float | None, av.VideoFrame | None]]:
        """Yield the timestamp in seconds and the frame, or None for a skipped frame, in display order.

        Args:
            packet: None at the end of the stream. A damaged packet yields nothing.
        """
        timestamp = self._to_seconds(packet.pts) if packet is not None and not packet.is_discard else None
        is_skipping = self._options.is_scene_still and self._can_skip and None not in (timestamp, self._last_timestamp)
        if is_skipping != self._is_skipping:
            self.stream.codec_context.skip_frame = "NONREF" if is_skipping else "DEFAULT"
            self._is_skipping = is_skipping
        if is_skipping and timestamp is not None:
            self._candidates.append(timestamp)
        frames = []
        with suppress(av.FFmpegError):
            frames = self.stream.codec_context.decode(packet)
        for frame in frames:
            timestamp = self._to_seconds(frame.pts)
            if self._candidates and timestamp is not None:
                yield from self._pop_skipped(timestamp)
            self._last_timestamp = timestamp
            yield timestamp, frame
        if packet is None:
            yield from self._pop_skipped(math.inf)

    def _pop_skipped(self, timestamp: float) -> Iterator[tuple[float, None]]:
        previous = timestamp if self._last_timestamp is None else self._last_timestamp
        # Where the timestamps start again, the rest of the earlier run comes first.
        limits = (previous, math.inf) if timestamp < previous else (-math.inf, timestamp)
        skipped = sorted(candidate for candidate in self._candidates if limits[0] < candidate < limits[1])
        self._candidates = [candidate for candidate in self._candidates if candidate not in (*skipped, timestamp)]
        if skipped and timestamp - previous > MAX_SKIPPED_SECONDS:
            self._can_skip = False
        return ((candidate, None) for candidate in skipped)

    def _to_seconds(self, pts: int | None) -> float | None:
        return None if pts is None or self._time_base is None else pts * self._time_base
