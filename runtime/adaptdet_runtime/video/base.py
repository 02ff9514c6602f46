"""The interface of every source of frames."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

ASSUMED_FPS = 25.0
SAMPLED_FRAME_COUNT = 16
HEAD_FRAME_COUNT = 4


class FramePixels:
    """A frame's pixels. A decoder's subclass converts them only on request. Any thread may call it."""

    video_range = False  # Whether `to_grey` runs from 16 to 235

    def __init__(self, image: np.ndarray) -> None:
        self._image = image

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of `to_rgb`."""
        return self._image.shape[1], len(self._image)

    def to_rgb(self) -> np.ndarray:
        """Return the (H, W, 3) uint8 image."""
        return self._image

    def to_grey(self) -> np.ndarray:
        """Return the (h, w) uint8 luma of the whole frame, as a view. Its size may differ from `size`."""
        return self._image[..., 1]

    def with_min_size(self, width: int, height: int) -> "FramePixels":
        """Return the frame at a lower resolution of at least this size, where that is cheaper to convert."""
        return self


class TimedFrame(NamedTuple):
    """A frame with its time."""

    number: int  # From 0
    seconds: float  # From the source's first frame
    wall_time: datetime | None  # Where it is known
    pixels: FramePixels


@dataclass
class DecodeOptions:
    """How frames are decoded. The consumer may change `is_scene_still` between frames."""

    hardware: str | None = None  # One of FFmpeg's device types, or "auto"
    is_scene_still: bool = False  # Skip non-reference frames. Each is delivered as the previous `FramePixels` object.


class Clip(ABC):
    """The frames of one file or one directory."""

    name: str
    length: int
    width: int
    height: int
    fps: float | None = None  # None where the source does not state it
    forced_fps: float | None = None  # From a seqinfo.ini. It replaces the timestamps.
    started: datetime | None = None  # The clock time of the first frame, where a file's name or metadata gives it
    stream_start: float | None = None  # The first frame's time on a recorder's running clock
    image_names: Sequence[str] = ()  # Each frame's file name, where frames are files
    random_access = True  # Whether a frame can be read without decoding others
    key_frames: Sequence[int] = ()  # Otherwise the frames at which decoding can start, if they are known

    @abstractmethod
    def read(self, numbers: Sequence[int]) -> Iterator[Any]:
        """Yield the (H, W, 3) uint8 images at these ascending frame numbers."""

    def read_timestamps(self) -> np.ndarray | None:
        """Return the (length,) seconds from the first frame, or None where frames are evenly spaced at `fps`."""
        return None

    def iterate_frames(self, options: DecodeOptions | None = None) -> Iterator[tuple[float | None, FramePixels]]:
        """Yield every frame in order, with its seconds from the first if it has a timestamp, without indexing."""
        return ((None, FramePixels(image)) for image in self.read(range(self.length)))

    @cached_property
    def identity(self) -> str:
        """The cached result of `compute_content_hash`."""
        return self.compute_content_hash()

    @cached_property
    def sample_hashes(self) -> tuple[str, str]:
        """The cached result of `compute_sample_hashes`."""
        return self.compute_sample_hashes()

    def compute_content_hash(self) -> str:
        """Return a hash that changes whenever any frame does."""
        return self._hash_frames(f"{self.width}x{self.height}", range(self.length))

    def compute_sample_hashes(self) -> tuple[str, str]:
        """Return a hash of samples of the whole clip, and one of its name and start, which appending leaves as is."""
        numbers = np.unique(np.linspace(0, self.length - 1, SAMPLED_FRAME_COUNT).astype(int)).tolist()
        head_numbers = range(min(HEAD_FRAME_COUNT, self.length))
        return self._hash_frames(str(self.length), numbers), self._hash_frames(repr(self.name), head_numbers)

    def _hash_frames(self, prefix: str, numbers: Sequence[int]) -> str:
        digest = hashlib.sha256(prefix.encode())
        for image in self.read(numbers):
            digest.update(np.ascontiguousarray(image).data)
        return digest.hexdigest()
