"""The video stream of a file, and which of its frames decode."""

import math
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.frame import PictureType
from av.video.stream import VideoStream

from adaptdet_runtime.errors import InputError
from adaptdet_runtime.video.images import check_frame_size

_TIMED_CONTAINERS = {"mov", "matroska", "mpegts", "flv", "avi"}  # Elsewhere, FFmpeg may be guessing the timestamps.
_TEXT_CODECS = {"ansi", "bintext", "xbin", "idf"}  # FFmpeg will play a text file as a video of its letters.
_CHECKED_FRAME_COUNT = 16
_NO_TIMESTAMPS = 0x80  # FFmpeg's flag on the formats of bare streams
_PROBED_PACKET_COUNT = 1500
_PROBED_KEY_FRAME_COUNT = 4
# Before version 19, PyAV fails on a title that is not UTF-8 unless told otherwise.
METADATA_OPTIONS: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}


@contextmanager
def open_stream(path: Path, **options: Any) -> Iterator[VideoStream]:
    """Open the main video stream of a file, with further `options` of `av.open`, or raise `InputError`."""
    try:
        # An absolute path, because FFmpeg reads "a:b.mp4" as a protocol.
        container = av.open(
            str(path.absolute()), container_options={"protocol_whitelist": "file"}, **METADATA_OPTIONS, **options
        )
    except av.FFmpegError as error:
        raise InputError(f"{path} is not a video, or is damaged: {error.strerror}.") from None
    with container:
        assert isinstance(container, av.container.InputContainer)
        yield select_main_stream(container, path)


def select_main_stream(container: av.container.InputContainer, name: object) -> VideoStream:
    """Return the largest video stream that is neither text nor cover art, or raise `InputError`."""
    streams = [
        stream
        for stream in container.streams.video
        if stream.codec_context
        and stream.codec_context.name not in _TEXT_CODECS
        and not stream.disposition & av.stream.Disposition.attached_pic
    ]
    if not streams:
        raise InputError(f"{name} holds no video that FFmpeg can decode.")
    largest = max(streams, key=lambda stream: stream.codec_context.width * stream.codec_context.height)
    check_frame_size(largest.codec_context.width, largest.codec_context.height, name)
    return largest


def get_container_format(stream: VideoStream) -> str:
    """Return FFmpeg's short name for the file's format."""
    return stream.container.format.name.split(",")[0]


def iterate_packets(stream: VideoStream) -> Iterator[av.Packet]:
    """Yield the stream's packets, as far as the file can be read."""
    assert isinstance(stream.container, av.container.InputContainer)
    with suppress(av.InvalidDataError, av.EOFError, IndexError):  # The last: a stream that first appears midway.
        yield from (packet for packet in stream.container.demux(stream) if packet.size)


def decode_packets(stream: VideoStream, packets: Iterable[av.Packet]) -> Iterator[av.VideoFrame]:
    """Yield every frame that these packets give, in display order."""
    for packet in chain(packets, [None]):
        with suppress(av.FFmpegError):  # One damaged packet must not end the decoding of the file.
            yield from stream.codec_context.decode(packet)


@dataclass(frozen=True, eq=False)
class Timeline:
    """Each frame's timestamp, known without decoding, so that a reader can leave out whole groups of pictures."""

    timestamps: np.ndarray  # (N,) int64, ascending: frame k has the k-th
    key_timestamps: np.ndarray  # (K,) int64, ascending: where decoding can start
    has_open_groups: bool  # Whether some frames refer to frames on both sides of a key frame

    def decode_frames(self, stream: VideoStream, targets: np.ndarray) -> Iterator[av.VideoFrame]:
        """Yield the frames at the timestamps `targets`, among others, up to a key frame that is not self-contained."""
        group = 1  # The first group starts as it does when every packet is decoded.
        for frame in decode_packets(stream, self.select_packets(stream, targets)):
            frame_group = int(self.key_timestamps.searchsorted(frame.pts or 0, "right"))
            if frame_group > group:
                if frame.pts != self.key_timestamps[frame_group - 1] or frame.pict_type != PictureType.I:
                    return
                group = frame_group
            yield frame

    def select_packets(self, stream: VideoStream, targets: np.ndarray) -> Iterator[av.Packet]:
        """Yield the packets that decode the frames with the ascending timestamps `targets`."""
        target_groups = self.key_timestamps.searchsorted(targets, "right")
        required_groups = set(target_groups.tolist())
        group = 0
        for packet in iterate_packets(stream):
            if packet.is_keyframe:
                group += 1
            elif group and packet.pts < self.key_timestamps[group - 1] and not packet.is_discard:
                # In an open group, frames displayed before the key frame are stored after it, and refer to both.
                if group - 1 in required_groups:
                    yield packet
                continue
            if group in required_groups or (packet.is_keyframe and group - 1 in required_groups):
                yield packet
            elif group > target_groups[-1]:
                return


def read_timeline(path: Path) -> Timeline | None:
    """Return None if the timestamps do not identify the frames, or disagree with what decodes at either end."""
    packet_timestamps = array("q")
    packet_key_timestamps = array("q")
    last_dts = -math.inf
    has_open_groups = False
    with open_stream(path) as stream:
        container_format = get_container_format(stream)
        if container_format not in _TIMED_CONTAINERS or (
            container_format == "avi" and stream.codec_context.has_b_frames
        ):
            return None
        for packet in iterate_packets(stream):
            if packet.pts is None or (packet.dts is not None and packet.dts < last_dts):
                return None
            last_dts = last_dts if packet.dts is None else packet.dts
            if packet.is_keyframe:
                packet_key_timestamps.append(packet.pts)
            has_open_groups |= bool(packet_key_timestamps) and packet.pts < packet_key_timestamps[-1]
            if not packet.is_discard:
                packet_timestamps.append(packet.pts)
    timestamps = np.sort(packet_timestamps)
    key_timestamps = np.array(packet_key_timestamps)
    if not (
        len(timestamps) and len(key_timestamps) and np.diff(timestamps).all() and (np.diff(key_timestamps) > 0).all()
    ):
        return None

    # A recording may start between key frames and end within a frame, so both ends are decoded.
    with open_stream(path) as stream:
        head = [frame.pts for frame in islice(decode_packets(stream, iterate_packets(stream)), _CHECKED_FRAME_COUNT)]
    if not head or None in head or timestamps[timestamps >= head[0]][: len(head)].tolist() != head:
        return None
    timeline = Timeline(timestamps[timestamps >= head[0]], key_timestamps, has_open_groups)
    tail = timeline.timestamps[-_CHECKED_FRAME_COUNT:]
    with open_stream(path) as stream:
        decoded_tail = {frame.pts for frame in decode_packets(stream, timeline.select_packets(stream, tail))}
    missing = [timestamp for timestamp in tail.tolist() if timestamp not in decoded_tail]
    if len(missing) > 1 or missing == tail.tolist():
        return None
    return Timeline(timeline.timestamps[~np.isin(timeline.timestamps, missing)], key_timestamps, has_open_groups)


def get_header_frame_rate(stream: VideoStream) -> float | None:
    """Return the header's frame rate. For a bare stream, FFmpeg's average rate is 25 whatever the header says."""
    rates = stream.average_rate, stream.guessed_rate
    return float(next((rate for rate in (rates[::-1] if _is_bare(stream) else rates) if rate), 0)) or None


def has_timestamps(stream: VideoStream) -> bool:
    """Return whether the decoded frames' timestamps were recorded, and not generated by FFmpeg."""
    return not _is_bare(stream) and not (get_container_format(stream) == "avi" and stream.codec_context.has_b_frames)


def _is_bare(stream: VideoStream) -> bool:
    return bool(stream.container.format.flags & _NO_TIMESTAMPS) or "jpeg" in get_container_format(stream)


def find_representative_frame(path: Path) -> av.VideoFrame | None:
    """Return the largest frame near the start. A recording may begin with a few frames of a camera's substream."""
    with open_stream(path) as stream:
        first = next(decode_packets(stream, iterate_packets(stream)), None)
        if first is None or get_container_format(stream) in ("mov", "avi"):  # Their header fixes one size.
            return first
    with open_stream(path) as stream:
        key_packets = (packet for packet in islice(iterate_packets(stream), _PROBED_PACKET_COUNT) if packet.is_keyframe)
        stream.codec_context.skip_frame = "NONKEY"
        key_frames = decode_packets(stream, islice(key_packets, _PROBED_KEY_FRAME_COUNT))
        return max(chain([first], key_frames), key=lambda frame: frame.width * frame.height)
