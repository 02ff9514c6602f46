"""Decoded frames as a player displays them: upright, with square pixels, and all of one size."""

import threading
from typing import cast

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter
from av.video.stream import VideoStream

from adaptdet_runtime.video.base import FramePixels
from adaptdet_runtime.video.images import check_frame_size

YUV420_FORMATS = ("yuv420p", "yuvj420p")
LUMA_FIRST_FORMATS = (*YUV420_FORMATS, "yuv422p", "yuvj422p", "yuv444p", "yuvj444p", "nv12")
FULL_RANGE = 2  # FFmpeg's AVCOL_RANGE_JPEG


class _ThreadState(threading.local):
    """A reformatter caches its conversion context, which is not thread-safe."""

    def __init__(self) -> None:
        self.reformatter = VideoReformatter()


_thread_state = _ThreadState()


class DisplayTransform:
    """The scaling, rotation and mirroring of a stream. Every frame is scaled to the size of `example`."""

    def __init__(self, stream: VideoStream, example: av.VideoFrame, name: object) -> None:
        pixel_aspect = stream.sample_aspect_ratio or stream.codec_context.sample_aspect_ratio or 1
        self.stored_size = (max(round(example.width * pixel_aspect), 1), example.height)  # Before any rotation
        check_frame_size(*self.stored_size, name)
        self._is_transposed, self._x_step, self._y_step = _read_orientation(example)
        self.width, self.height = self.stored_size[:: -1 if self._is_transposed else 1]

    def to_rgb(self, frame: av.VideoFrame, stored_size: tuple[int, int] | None = None) -> np.ndarray:
        """Return the (height, width, 3) uint8 image, or one of another `stored_size`."""
        converted = _thread_state.reformatter.reformat(frame, *stored_size or self.stored_size, format="rgb24")
        return np.ascontiguousarray(self.apply_orientation(converted.to_ndarray()))

    def apply_orientation(self, pixels: np.ndarray) -> np.ndarray:
        """Return a view of stored pixels with the rotation or mirror tag applied."""
        return (pixels.swapaxes(0, 1) if self._is_transposed else pixels)[:: self._y_step, :: self._x_step]


class DecodedPixels(FramePixels):
    """A frame in the decoder's pixel format.

    Args:
        halving_count: the number of times that `to_rgb` halves the resolution, before it converts the colours.
    """

    def __init__(self, frame: av.VideoFrame, display: DisplayTransform, halving_count: int = 0) -> None:
        self._frame = frame
        self._display = display
        self._halving_count = halving_count
        self._format = frame.format.name
        self._rgb: np.ndarray | None = None
        self.video_range = (
            self._format in LUMA_FIRST_FORMATS and "j" not in self._format and frame.color_range != FULL_RANGE
        )

    @property
    def size(self) -> tuple[int, int]:
        return self._display.width >> self._halving_count, self._display.height >> self._halving_count

    def to_rgb(self) -> np.ndarray:
        if self._rgb is None and self._halving_count:
            frame = _halve_yuv420(self._frame, self._halving_count)
            self._rgb = self._display.to_rgb(frame, (frame.width, frame.height))
        elif self._rgb is None:
            self._rgb = self._display.to_rgb(self._frame)
        return self._rgb

    def to_grey(self) -> np.ndarray:
        if self._format not in LUMA_FIRST_FORMATS:
            return self.to_rgb()[..., 1]
        return self._display.apply_orientation(_view_plane(self._frame, 0))

    def with_min_size(self, width: int, height: int) -> FramePixels:
        if self._format not in YUV420_FORMATS or (self._frame.width, self._frame.height) != self._display.stored_size:
            return self
        count = 0
        # The chroma planes must stay whole.
        while all(
            side >> count >= 2 * minimum and side % (4 << count) == 0
            for side, minimum in zip(self.size, (width, height), strict=True)
        ):
            count += 1
        return DecodedPixels(self._frame, self._display, count) if count else self


def _view_plane(frame: av.VideoFrame, index: int) -> np.ndarray:
    plane = frame.planes[index]
    return np.frombuffer(cast(bytes, plane), np.uint8).reshape(-1, plane.line_size)[: plane.height, : plane.width]


def _halve_yuv420(frame: av.VideoFrame, count: int) -> av.VideoFrame:
    """Average blocks of pixels in each plane. That is several times faster than FFmpeg's scaler."""
    halved = av.VideoFrame(frame.width >> count, frame.height >> count, frame.format.name)
    halved.colorspace = frame.colorspace
    halved.color_range = frame.color_range
    for index in range(3):
        plane = _view_plane(frame, index)
        for _ in range(count):
            plane = cv2.resize(plane, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        _view_plane(halved, index)[:] = plane
    return halved


def _read_orientation(frame: av.VideoFrame) -> tuple[bool, int, int]:
    """Return whether to transpose, and then the steps in x and y, that apply the frame's rotation or mirror tag."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, 1, 1
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()  # Displayed at (a x + c y, b x + d y)
    is_transposed = abs(b) > abs(a)
    x_scale, y_scale = (c, b) if is_transposed else (a, d)
    return is_transposed, -1 if x_scale < 0 else 1, -1 if y_scale < 0 else 1
