"""A camera or a network stream, read as it plays. Its address may hold a password, so only the host is ever shown."""

import logging
import queue
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from itertools import chain, repeat
from typing import Any, NamedTuple

import av
from av.container import InputContainer

from adaptdet_runtime.errors import InputError, looks_like_address
from adaptdet_runtime.video.base import ASSUMED_FPS, DecodeOptions, TimedFrame
from adaptdet_runtime.video.decoder import StreamDecoder, make_hardware_options
from adaptdet_runtime.video.display import DecodedPixels, DisplayTransform
from adaptdet_runtime.video.sources import DEVICE
from adaptdet_runtime.video.stream import METADATA_OPTIONS, get_header_frame_rate, select_main_stream

SCHEMES = ("rtsp", "rtsps", "http", "https")
PROTOCOLS = "tcp,tls,rtp,http,https,crypto"  # So that a playlist cannot name a local file
TIMEOUT_SECONDS = 10.0  # Of connecting and of reading
RETRY_DELAYS = (0.1, 1, 2, 4, 8, 15)  # Seconds. The last repeats for ever.
MAX_LAG_SECONDS = 2.0
MAX_QUEUED_PACKETS = 400
POLL_SECONDS = 0.2
RESIZE_AREA_RATIO = 1.5  # Frames that are this much larger set a new size. Others are scaled to the current one.

logger = logging.getLogger(__name__)


class _Arrival(NamedTuple):
    decoder: StreamDecoder  # One for each connection
    packet: av.Packet | None  # None once the connection has ended
    monotonic_time: float
    wall_time: float


class LiveSource:
    """Yields a `TimedFrame` for each frame, and reconnects whenever the stream is lost, unless it is a recording.

    A separate thread receives, so every frame gets its time of arrival. Frames for which a slow consumer has no time
    are dropped, and the numbers of those lost in an outage are left out.

    Args:
        fps: a rate to use in place of the frames' timestamps.
        is_waiting: connect in the background and keep trying, as a service that starts before its camera must.

    Raises:
        InputError: if the address is malformed, or the first connection fails without `is_waiting`. Iteration raises it
            if the camera refuses the password before it has ever connected.
    """

    def __init__(
        self, address: str, fps: float | None = None, is_waiting: bool = False, options: DecodeOptions | None = None
    ) -> None:
        self._address, self._open_options = _build_open_arguments(address)
        self._fps = fps
        self._options = options or DecodeOptions()
        self.name = get_public_name(address)
        self.skipped = 0  # Frames that were dropped to keep up
        self.lag = 0.0  # The seconds for which the latest frame waited
        self.frame_interval = 1 / (fps or ASSUMED_FPS)  # A running mean
        self.connected = False
        self.failure: str | None = None  # Why there is no connection
        self.is_recording = False  # Whether the address serves a file, which has an end and no clock
        self._arrivals: queue.Queue[_Arrival | InputError | None] = queue.Queue(MAX_QUEUED_PACKETS)
        self._close_signal = threading.Event()
        try:
            container = None if is_waiting else self._connect()
        except av.FFmpegError as error:
            raise InputError(f"{self.name} cannot be opened: {_describe_error(error)}.") from None
        threading.Thread(target=self._receive, args=(container,), daemon=True).start()

    def close(self) -> None:
        """End the iteration, from any thread."""
        self._close_signal.set()

    def __iter__(self) -> Iterator[TimedFrame]:
        return self.iterate_frames(lambda: None)

    def iterate_frames(self, on_idle: Callable[[], None]) -> Iterator[TimedFrame]:
        """Yield the frames, and call `on_idle` a few times a second while none can be yielded."""
        number = -1
        seconds = due_time = 0.0
        previous: _Arrival | None = None
        previous_timestamp = display = pixels = None
        try:
            for arrival, timestamp, frame in self._decode_arrivals(on_idle):
                if previous is None or previous.decoder is not arrival.decoder:
                    elapsed = (
                        max(arrival.monotonic_time - previous.monotonic_time, self.frame_interval) if previous else 0.0
                    )
                    number += max(round(elapsed / self.frame_interval), 1)
                    due_time = arrival.monotonic_time
                else:
                    elapsed = self._measure_interval(previous, arrival, previous_timestamp, timestamp)
                    number += 1
                    self.frame_interval += (elapsed - self.frame_interval) / min(number, 50)
                    # Frames that come in a burst are not late until their own time.
                    due_time = min(
                        max(arrival.monotonic_time, due_time + elapsed), arrival.monotonic_time + TIMEOUT_SECONDS
                    )
                seconds += elapsed
                previous = arrival
                previous_timestamp = timestamp
                if frame is not None:
                    if (
                        display is None
                        or frame.width * frame.height > RESIZE_AREA_RATIO * display.width * display.height
                    ):
                        display = DisplayTransform(arrival.decoder.stream, frame, self.name)
                    pixels = DecodedPixels(frame, display)
                self.lag = max(time.monotonic() - due_time, 0.0)
                if self.lag > MAX_LAG_SECONDS and not self.is_recording:
                    self.skipped += 1
                    on_idle()
                elif pixels:
                    wall_time = None if self.is_recording else datetime.fromtimestamp(arrival.wall_time).astimezone()
                    yield TimedFrame(number, seconds, wall_time, pixels)
        finally:
            self.close()
            self._arrivals = queue.Queue()  # Queued packets would keep the connection open.

    def _measure_interval(
        self, previous: _Arrival, arrival: _Arrival, previous_timestamp: float | None, timestamp: float | None
    ) -> float:
        if self._fps:
            return 1 / self._fps
        if (
            timestamp is not None
            and previous_timestamp is not None
            and 0 < timestamp - previous_timestamp < TIMEOUT_SECONDS
        ):
            return timestamp - previous_timestamp
        if self.is_recording:
            return 1 / (get_header_frame_rate(arrival.decoder.stream) or ASSUMED_FPS)
        return max(arrival.monotonic_time - previous.monotonic_time, 1e-3)

    def _decode_arrivals(
        self, on_idle: Callable[[], None]
    ) -> Iterator[tuple[_Arrival, float | None, av.VideoFrame | None]]:
        frame_time = time.monotonic()
        while not self._close_signal.is_set():
            try:
                arrival = self._arrivals.get(timeout=POLL_SECONDS)
            except queue.Empty:
                on_idle()
                continue
            if arrival is None:
                return
            if isinstance(arrival, InputError):
                raise arrival
            for timestamp, frame in arrival.decoder.decode(arrival.packet):
                frame_time = time.monotonic()
                yield arrival, timestamp, frame
            if arrival.packet is None:
                arrival.decoder.stream.container.close()
            elif time.monotonic() - frame_time > POLL_SECONDS:  # Packets arrive, but none decodes.
                on_idle()

    def _connect(self) -> InputContainer:
        options = self._open_options | METADATA_OPTIONS | make_hardware_options(self._options)
        container = av.open(self._address, "r", timeout=TIMEOUT_SECONDS, **options)
        assert isinstance(container, InputContainer)
        self.is_recording = bool(container.duration) or ("://" in self._address and (container.size or 0) > 0)
        return container

    def _receive(self, container: InputContainer | None) -> None:
        delays = _iterate_retry_delays()
        has_connected = False
        while not self._close_signal.is_set():
            try:
                container = container or self._connect()
            except av.FFmpegError as error:
                reason = _describe_error(error)
                if not has_connected and isinstance(error, av.HTTPUnauthorizedError | av.HTTPForbiddenError):
                    self._enqueue(InputError(f"{self.name} cannot be opened: {reason}."))
                    return
                if self.failure is None:
                    logger.warning("%s cannot be opened: %s. Trying until it can.", self.name, reason)
                self.failure = reason
            else:
                has_connected = self.connected = True
                self.failure = None
                packet_count, read_failure = self._forward_packets(container)
                container = None
                self.connected = False
                self.failure = read_failure or "it ended"
                if self.is_recording:
                    self._enqueue(InputError(f"{self.name} broke off: {read_failure}.") if read_failure else None)
                    return
                if not self._close_signal.is_set():
                    logger.warning("%s was lost: %s. Connecting again.", self.name, self.failure)
                delays = _iterate_retry_delays() if packet_count else delays
            self._close_signal.wait(next(delays))

    def _forward_packets(self, container: InputContainer) -> tuple[int, str | None]:
        """Queue the connection's packets until it ends. Return their number, and the reason if it failed."""
        try:
            decoder = StreamDecoder(select_main_stream(container, self.name), self._options)
        except InputError as error:
            container.close()
            return 0, str(error).rstrip(".")
        packet_count = 0
        failure = None
        is_dropping = False
        while not self._close_signal.is_set():
            try:
                for packet in container.demux(decoder.stream):
                    # Where even decoding cannot keep up, whole groups of pictures are dropped.
                    is_dropping = not self.is_recording and (
                        self._arrivals.full() or (is_dropping and not packet.is_keyframe)
                    )
                    if self._close_signal.is_set():
                        break
                    if packet.size and not is_dropping:
                        self._enqueue(_Arrival(decoder, packet, time.monotonic(), time.time()))
                        packet_count += 1
            except av.BlockingIOError:  # A device has no frame ready yet.
                time.sleep(0.005)
                continue
            except av.FFmpegError as error:
                failure = _describe_error(error)
            except IndexError:  # PyAV's error for a stream that first appears midway
                failure = "its streams changed"
            break
        self._enqueue(_Arrival(decoder, None, time.monotonic(), time.time()))
        return packet_count, failure

    def _enqueue(self, item: _Arrival | InputError | None) -> None:
        while not self._close_signal.is_set():
            with suppress(queue.Full):
                self._arrivals.put(item, timeout=POLL_SECONDS)
                return


def get_public_name(address: str) -> str:
    """Return the scheme and host. Cameras take passwords before the host, in the path and in the query, with any @."""
    scheme, separator, rest = address.partition("://")
    if not separator:
        return "The camera" if looks_like_address(address.removeprefix("camera:")) else address
    authority = re.split(r"[/?#]", rest)[0]
    host = authority.rpartition("@")[2]
    is_unambiguous = rest.count("@") == authority.count("@") and re.fullmatch(
        r"(\[[\w:.]+\]|[\w.\-]+)(:\d{1,5})?", host
    )
    return f"{scheme}://{host}" if is_unambiguous else f"The {scheme} stream"


def _iterate_retry_delays() -> Iterator[float]:
    return chain(RETRY_DELAYS, repeat(RETRY_DELAYS[-1]))


def _build_open_arguments(address: str) -> tuple[str, dict[str, Any]]:
    """Return FFmpeg's name for the source, and the options of `av.open`."""
    if not DEVICE.fullmatch(address):
        scheme, _, rest = address.partition("://")
        if scheme.lower() not in SCHEMES:
            raise InputError(f"A live address must start with one of {', '.join(f'{name}://' for name in SCHEMES)}.")
        # Probing the frame rate would delay the first frames for seconds.
        options = {"protocol_whitelist": PROTOCOLS, "fpsprobesize": "0"}
        if scheme.lower().startswith("rtsp"):
            options["rtsp_transport"] = "tcp"  # Over UDP, packets are lost.
        return f"{scheme.lower()}://{rest}", {"container_options": options}
    camera = address.removeprefix("camera:")
    if sys.platform == "darwin":  # Built-in cameras refuse AVFoundation's default of 29.97.
        return camera, {"format": "avfoundation", "container_options": {"framerate": "30"}}
    if sys.platform == "win32":
        return f"video={camera}", {"format": "dshow"}
    return f"/dev/video{camera}" if camera.isdecimal() else camera, {"format": "v4l2"}


def _describe_error(error: av.FFmpegError) -> str:
    """Return the reason alone. The error's whole text ends in the address."""
    return "it does not answer" if isinstance(error, av.ExitError) else str(error.strerror)
