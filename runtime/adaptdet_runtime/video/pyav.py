"""Video files, decoded in order by FFmpeg."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import av
import numpy as np
from av.video.stream import VideoStream

from adaptdet_runtime.errors import InputError
from adaptdet_runtime.files import hash_file
from adaptdet_runtime.video.base import ASSUMED_FPS, Clip, DecodeOptions, FramePixels
from adaptdet_runtime.video.decoder import StreamDecoder, make_hardware_options
from adaptdet_runtime.video.display import DecodedPixels, DisplayTransform
from adaptdet_runtime.video.stream import (
    decode_packets,
    find_representative_frame,
    get_container_format,
    get_header_frame_rate,
    iterate_packets,
    open_stream,
    read_timeline,
)
from adaptdet_runtime.video.timing import TimestampNormaliser, infer_start_time

SAMPLE_COUNT = 16
SAMPLE_BYTES = 1 << 16
HEADER_BYTES = 1 << 13  # A recorder may patch these when it closes a file.

logger = logging.getLogger(__name__)


class PyAVClip(Clip):
    """A video file.

    Args:
        indexed: count the frames and read their timestamps. Without that, only `iterate_frames` works.

    Raises:
        InputError: if no frame can be decoded.
    """

    random_access = False

    def __init__(self, path: Path, indexed: bool = True) -> None:
        self.path = path
        self.name = path.stem
        example = find_representative_frame(path)
        if example is None:
            raise InputError(f"No frame of {path} can be decoded.")
        with open_stream(path) as stream:
            self._display = DisplayTransform(stream, example, path)
            self.container = get_container_format(stream)
            self.width = self._display.width
            self.height = self._display.height
            self.fps = get_header_frame_rate(stream)
            self.started = infer_start_time(path.stem, stream.container.metadata.get("creation_time"))
            if self.container == "mpegts" and stream.start_time is not None and stream.time_base:
                self.stream_start = float(stream.start_time * stream.time_base)
            if indexed:
                self._build_index(stream)

    def read_timestamps(self) -> np.ndarray:
        return self._seconds

    def read(self, numbers: Sequence[int]) -> Iterator[np.ndarray]:
        for frame in self._decode_by_timestamp(numbers) if self.timeline else self._decode_by_count(numbers):
            yield self._display.to_rgb(frame)

    def iterate_frames(self, options: DecodeOptions | None = None) -> Iterator[tuple[float, FramePixels]]:
        options = options or DecodeOptions()
        normaliser = TimestampNormaliser(1 / (self.fps or ASSUMED_FPS))
        with open_stream(self.path, **make_hardware_options(options)) as stream:
            decoder = StreamDecoder(stream, options)
            for packet in chain(iterate_packets(stream), [None]):
                for timestamp, frame in decoder.decode(packet):
                    if frame is not None:  # The first never is.
                        pixels = DecodedPixels(frame, self._display)
                    yield normaliser.to_seconds(timestamp), pixels

    def compute_content_hash(self) -> str:
        return hash_file(self.path)

    def compute_sample_hashes(self) -> tuple[str, str]:
        size = self.path.stat().st_size
        digest = hashlib.sha256(str(size).encode())
        with self.path.open("rb") as file:
            for offset in np.linspace(0, max(size - SAMPLE_BYTES, 0), SAMPLE_COUNT).astype(int).tolist():
                file.seek(offset)
                digest.update(file.read(SAMPLE_BYTES))
            file.seek(HEADER_BYTES)
            head = file.read(SAMPLE_BYTES)
        head_digest = hashlib.sha256(repr(self.name).encode() + head) if len(head) == SAMPLE_BYTES else digest
        return digest.hexdigest(), head_digest.hexdigest()

    def _build_index(self, stream: VideoStream) -> None:
        self.timeline = read_timeline(self.path)
        if self.timeline and stream.time_base:
            self._seconds = (self.timeline.timestamps - self.timeline.timestamps[0]) * float(stream.time_base)
            self.key_frames = self.timeline.timestamps.searchsorted(self.timeline.key_timestamps).tolist()
        else:
            self._seconds = np.fromiter((seconds for seconds, _ in self.iterate_frames()), float)
        self.length = len(self._seconds)
        if self.length > 1:
            steps = np.diff(self._seconds)
            measured_fps = 1 / float(steps[steps <= 10 * np.median(steps)].mean())  # Without a recorder's pauses
            self.fps = self.fps if self.fps and abs(measured_fps / self.fps - 1) < 0.01 else measured_fps
        self._report_early_end(stream)

    def _decode_by_count(self, numbers: Sequence[int]) -> Iterator[av.VideoFrame]:
        with open_stream(self.path) as stream:
            frames = decode_packets(stream, iterate_packets(stream))
            position = 0
            for number in numbers:
                frame = next(islice(frames, number - position, None), None)
                if frame is None:
                    raise InputError(f"{self.path} has changed since it was opened: frame {number + 1} is gone.")
                position = number + 1
                yield frame

    def _decode_by_timestamp(self, numbers: Sequence[int], can_skip: bool = True) -> Iterator[av.VideoFrame]:
        assert self.timeline
        timestamps = self.timeline.timestamps[np.asarray(numbers)]
        has_warned = False
        with open_stream(self.path) as stream:
            frames = (
                self.timeline.decode_frames(stream, timestamps)
                if can_skip
                else decode_packets(stream, iterate_packets(stream))
            )
            current = upcoming = None
            for index, timestamp in enumerate(timestamps):
                while current is None or current.pts < timestamp:
                    upcoming = upcoming or next(frames, None)
                    if upcoming is None or (upcoming.pts is not None and upcoming.pts > timestamp):
                        break
                    if upcoming.pts is not None:
                        current = upcoming
                    upcoming = None
                if current is None or current.pts != timestamp:
                    if can_skip:  # With damage, or key frames that are not self-contained, every packet is needed.
                        yield from self._decode_by_timestamp(numbers[index:], can_skip=False)
                        return
                    if current is None or (upcoming is None and len(timestamps) - index > 1):
                        raise InputError(f"{self.path} cannot be decoded from frame {numbers[index] + 1} on.")
                    if not has_warned:
                        message = "%s is damaged at frame %d. Frames that do not decode repeat the one before."
                        logger.warning(message, self.path, numbers[index] + 1)
                    has_warned = True
                yield current

    def _report_early_end(self, stream: VideoStream) -> None:
        if not self.fps or not stream.time_base:
            return
        seconds = float(self._seconds[-1])
        if self.container == "avi":
            header_seconds = float(stream.frames * stream.time_base)
        elif self.container == "mov":
            header_seconds = float((stream.duration or 0) * stream.time_base)
        elif self.container == "matroska" and len(stream.container.streams) == 1:  # Audio may outlast the video.
            header_seconds = (getattr(stream.container, "duration", None) or 0) / av.time_base
        else:
            return
        if header_seconds > seconds + 2.5 / self.fps:
            message = "%s ends early: its header promises %.1f s, but the %d frames that decode last %.1f s."
            logger.warning(message, self.path, header_seconds, self.length, seconds + 1 / self.fps)
