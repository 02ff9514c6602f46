"""A video: numbered frames, streamed from one or more clips of one camera."""

import hashlib
import logging
import operator
import os
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from adaptdet.io.decord import DecordClip
from adaptdet.io.frame_store import FrameStore
from adaptdet.io.images import as_image
from adaptdet.io.memory_clips import IndexedClip, SpooledClip
from adaptdet_runtime.errors import InputError, check_range
from adaptdet_runtime.video.base import ASSUMED_FPS, Clip
from adaptdet_runtime.video.images import CHANNEL_COUNTS
from adaptdet_runtime.video.sources import check_one_camera, open_paths, open_video_file
from adaptdet_runtime.video.timing import compute_frame_times, is_visually_continuous

READERS = ("pyav", "decord")
MAX_CLIP_GAP_SECONDS = 2.0  # Beyond one frame interval. A longer gap between clips is a recording break.
MAX_CACHED_BYTES = 8 * 10**9  # 1,286 frames of 1080p. The rest are decoded again.
MAX_CACHED_DISK_FRACTION = 0.25  # Of the free space

logger = logging.getLogger(__name__)


class Frame(NamedTuple):
    """An image with its frame number. Its timestamp is `video.times[number]`."""

    number: int  # 0-based, in the source
    image: Tensor  # (H, W, 3) uint8 RGB, contiguous


@dataclass(frozen=True, eq=False)
class Recording:
    """All clips of a source on one time axis, shared by every selection of its frames."""

    clips: tuple[Clip, ...]
    forced_fps: float | None = None  # Replaces the timestamps.

    @cached_property
    def times(self) -> np.ndarray:
        return compute_frame_times(self.clips, self.forced_fps)

    @cached_property
    def starts(self) -> tuple[int, ...]:
        return tuple(accumulate((clip.length for clip in self.clips[:-1]), initial=0))

    @cached_property
    def breaks(self) -> tuple[int, ...]:
        """The first frame of each clip whose time or image is not continuous with the previous clip."""
        return tuple(
            start
            for start, (previous_clip, next_clip) in zip(self.starts[1:], pairwise(self.clips), strict=True)
            if self.times[start] - self.times[start - 1] > MAX_CLIP_GAP_SECONDS + 1 / (previous_clip.fps or 1)
            or not is_visually_continuous(previous_clip, next_clip)
        )


@dataclass(frozen=True, eq=False)
class Video:
    """Frames that can be read any number of times, one at a time. Make one with `open_video`.

    Example:
        >>> video = open_video(np.zeros((10, 48, 64, 3), np.uint8), fps=5).select([2, 7])
        >>> [(number, tuple(image.shape), float(video.times[number])) for number, image in video]
        [(2, (48, 64, 3), 0.4), (7, (48, 64, 3), 1.4000000000000001)]
    """

    name: str
    fps: float  # The nominal frame rate. `times` has each frame's timestamp.
    recording: Recording = field(repr=False)
    numbers: Sequence[int] = field(repr=False)  # The frames that iteration yields, ascending.
    scene_cuts: tuple[int, ...] | None = field(default=None, repr=False)  # None until cut detection has run.
    store: FrameStore | None = field(default=None, repr=False)
    transform: Callable[[Frame], Tensor] | None = field(default=None, repr=False)

    @classmethod
    def from_function(
        cls, render_frame: Callable[[int], Tensor], length: int, fps: float, name: str, identity: str
    ) -> "Video":
        """Create a video whose frames are rendered on demand. `identity` must change whenever the images do."""
        return cls(name, fps, Recording((IndexedClip(render_frame, length, name, identity),), fps), range(length))

    @property
    def clips(self) -> tuple[Clip, ...]:
        return self.recording.clips

    @property
    def times(self) -> np.ndarray:
        """(length,) the seconds from the source's first frame to each of its frames, by their timestamps."""
        return self.recording.times

    @property
    def width(self) -> int:
        return self.clips[0].width

    @property
    def height(self) -> int:
        return self.clips[0].height

    @property
    def length(self) -> int:
        """The number of frames in the whole source, selected or not."""
        return sum(clip.length for clip in self.clips)

    @property
    def cuts(self) -> tuple[int, ...]:
        """The frames that are not continuous with their predecessor: recording breaks and known scene cuts."""
        return tuple(sorted({*self.recording.breaks, *(self.scene_cuts or ())}))

    @property
    def key_frames(self) -> list[int]:
        """The frames at which decoding can start, for the clips that have an index."""
        return [
            start + key_frame
            for start, clip in zip(self.recording.starts, self.clips, strict=True)
            for key_frame in clip.key_frames
        ]

    @property
    def image_names(self) -> list[str]:
        """The file name of each frame of the source; empty unless all frames are image files."""
        names = [name for clip in self.clips for name in clip.image_names]
        return names if len(names) == self.length else []

    def __len__(self) -> int:
        return len(self.numbers)

    def __iter__(self) -> Iterator[Frame]:
        for frame in self._iterate_cached(self.store) if self.store else self._decode_frames(self.numbers):
            yield Frame(frame.number, self.transform(frame)) if self.transform else frame

    def _iterate_cached(self, store: FrameStore) -> Iterator[Frame]:
        cached = {number for number in self.numbers if number in store}
        decoded = self._decode_frames([number for number in self.numbers if number not in cached])
        for number in self.numbers:
            frame = Frame(number, store.get(number)) if number in cached else next(decoded)
            if number not in store and store.size < min(MAX_CACHED_BYTES, MAX_CACHED_DISK_FRACTION * store.free_bytes):
                store.put(*frame)
            yield frame

    def _decode_frames(self, requested: Sequence[int]) -> Iterator[Frame]:
        for start, clip in zip(self.recording.starts, self.clips, strict=True):
            numbers = requested[bisect_left(requested, start) : bisect_left(requested, start + clip.length)]
            if not numbers:
                continue
            for number, image in zip(numbers, clip.read(_offset_numbers(numbers, -start)), strict=True):
                if image.shape[:2] != (self.height, self.width):
                    raise InputError(
                        f"Frame {number - start + 1} of {clip.name} is {image.shape[1]}x{image.shape[0]}, "
                        f"but the first is {self.width}x{self.height}. All frames must have one size."
                    )
                yield Frame(number, as_image(image))

    def select(self, numbers: Iterable[int] | Tensor) -> "Video":
        """Return these frames of the source, in ascending order. They keep their frame numbers.

        Raises:
            InputError: a number is outside the source.
        """
        if isinstance(numbers, range) and numbers.step > 0:
            selected: Sequence[int] = numbers
        else:
            selected = tuple(
                sorted(set(map(operator.index, numbers.tolist() if isinstance(numbers, Tensor) else numbers)))
            )
        if selected and not (selected[0] >= 0 and selected[-1] < self.length):
            raise InputError(
                f"Frames {selected[0] + 1} to {selected[-1] + 1} were asked for, "
                f"but {self.name} has frames 1 to {self.length}."
            )
        return replace(self, numbers=selected)

    def spread(self, count: int) -> "Video":
        """Return at most `count` evenly spaced frames of the selection, including its first and last."""
        if count >= len(self):
            return self
        return self.select(
            self.numbers[index] for index in np.linspace(0, len(self) - 1, max(count, 0)).round().astype(int)
        )

    def with_disk_cache(self) -> "Video":
        """Return the same frames, cached in a temporary file so that repeated passes decode them only once."""
        if self.store or all(clip.random_access for clip in self.clips):
            return self
        return replace(self, store=FrameStore(self.height, self.width))

    def with_transform(self, transform: Callable[[Frame], Tensor] | None) -> "Video":
        """Return a video whose images are `transform(frame)`. It replaces any previous transform."""
        return replace(self, transform=transform)

    def compute_fingerprint(self) -> str:
        """Hash the source's content and the selection, but not its name, frame rate or transform."""
        digest = hashlib.sha256(repr([(clip.identity, clip.length) for clip in self.clips]).encode())
        digest.update(np.fromiter(self.numbers, np.int64).tobytes())
        return digest.hexdigest()

    def compute_source_fingerprint(self) -> str:
        """Hash the source's content, independently of which frames are selected."""
        return self.select(()).compute_fingerprint()


def _offset_numbers(numbers: Sequence[int], offset: int) -> Sequence[int]:
    if isinstance(numbers, range):
        return range(numbers.start + offset, numbers.stop + offset, numbers.step)
    return [number + offset for number in numbers]


def open_video(source: Any, *, fps: float | None = None, reader: str = "pyav") -> Video:
    """Open a video file, a directory of videos or images, a MOTChallenge sequence, or frames in memory.

    Args:
        source: one of those, or a list of them. The frames of a list are numbered consecutively.
        fps: a frame rate that overrides the source's timestamps.
        reader: "pyav" or "decord".

    Raises:
        InputError: the source cannot be read, or its clips differ in frame size.
    """
    check_range("fps", fps, 0, above=True)
    if isinstance(source, Video):
        return source if fps is None else replace(source, fps=fps, recording=Recording(source.clips, fps))
    if reader not in READERS:
        raise InputError(f"reader must be {' or '.join(READERS)}, but is {reader}.")
    clips = _open_clips(source, reader)
    check_one_camera(clips)
    longest = max(clips, key=lambda clip: clip.length)
    frame_rate = fps or longest.forced_fps or longest.fps
    if frame_rate is None:
        logger.warning(
            "%s states no frame rate, so %g is assumed. Set fps if that is wrong.", longest.name, ASSUMED_FPS
        )
    length = sum(clip.length for clip in clips)
    return Video(clips[0].name, float(frame_rate or ASSUMED_FPS), Recording(tuple(clips), fps), range(length))


def _open_clips(source: Any, reader: str) -> list[Clip]:
    if isinstance(source, Tensor | np.ndarray):
        if not (source.ndim == 4 or (source.ndim == 3 and {*source.shape[::2]}.isdisjoint(CHANNEL_COUNTS))):
            raise InputError(
                f"An array of frames must have shape (frames, height, width, 3), not {tuple(source.shape)}."
            )
        return [IndexedClip(source.__getitem__, len(source), "frames")]
    source = [source] if _is_path(source) else source
    if not isinstance(source, Iterable) or isinstance(source, bytes | Mapping):
        raise InputError(f"A video must be a path, an array or a series of frames, but is a {type(source).__name__}.")
    if not isinstance(source, Sequence):
        items = iter(source)
        first = next(items, None)
        if _is_path(first):  # Such as the result of a glob, whose order is arbitrary.
            raise InputError("Give the paths of clips as a list, in the order in which they were recorded.")
        return [SpooledClip(first, items)]
    if source and all(map(_is_path, source)):
        return open_paths(source, DecordClip if reader == "decord" else open_video_file)
    if source and (_is_path(source[0]) or isinstance(source[0], list) or getattr(source[0], "ndim", 0) == 4):
        return [clip for item in source for clip in _open_clips(item, reader)]
    return [IndexedClip(source.__getitem__, len(source), "frames")]


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)
