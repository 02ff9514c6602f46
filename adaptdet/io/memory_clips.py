"""Clips whose frames come from Python: a sequence, a function or an iterator."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

from torch import Tensor

from adaptdet.io.frame_store import FrameStore
from adaptdet.io.images import as_image
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.video.base import Clip

MAX_SPOOLED_BYTES = 20 * 10**9


class IndexedClip(Clip):
    """Frames that a function returns by number. Without an `identity`, their pixels are hashed."""

    def __init__(self, get_frame: Callable[[int], Any], length: int, name: str, identity: str | None = None) -> None:
        if length < 1:
            raise InputError(f"There are no frames in {name}.")
        self.name = name
        self.length = length
        self._get_frame = get_frame
        self._identity = identity
        self.height, self.width = as_image(get_frame(0)).shape[:2]

    def read(self, numbers: Sequence[int]) -> Iterator[Tensor]:
        return (as_image(self._get_frame(number)).cpu() for number in numbers)

    @property
    def identity(self) -> str:
        return self.compute_content_hash()  # Not cached, since the caller may modify the array.

    def compute_content_hash(self) -> str:
        return super().compute_content_hash() if self._identity is None else self._identity


class SpooledClip(Clip):
    """Frames from an iterator, spooled to a temporary file so that they can be read repeatedly."""

    def __init__(self, first_frame: Any, other_frames: Iterator[Any]) -> None:
        if first_frame is None:
            raise InputError("The iterator gave no frames.")
        shape = as_image(first_frame).shape
        self.name = "frames"
        self.length = 0
        self.height, self.width = shape[:2]
        self._store = FrameStore(self.height, self.width)
        for image in map(as_image, chain([first_frame], other_frames)):
            if image.shape != shape:
                raise InputError(
                    f"Frame {self.length + 1} has shape {tuple(image.shape)}, but the first has {tuple(shape)}."
                )
            if self._store.size + image.numel() > MAX_SPOOLED_BYTES:
                raise InputError(
                    f"The iterator passed the limit of {MAX_SPOOLED_BYTES / 1e9:g} GB. Save it as a video."
                )
            self._store.put(self.length, image)
            self.length += 1

    def read(self, numbers: Sequence[int]) -> Iterator[Tensor]:
        return map(self._store.get, numbers)
