"""Video files decoded by decord, verified against PyAV because decord misreads some files without an error."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from adaptdet_runtime.errors import InputError
from adaptdet_runtime.files import hash_file
from adaptdet_runtime.video.base import Clip

_SAFE_CONTAINERS = {"mov", "matroska", "avi"}
_BATCH_PIXELS = 20_000_000
_MAX_PIXEL_DIFFERENCE = 3  # Grey levels by which two builds of FFmpeg may differ in converting to RGB.


class DecordClip(Clip):
    """A video file for which decord and PyAV decode the same frames.

    Raises:
        InputError: decord is not installed, or would misread the file.
    """

    random_access = False

    def __init__(self, path: Path) -> None:
        try:
            import decord  # noqa: F401
        except ImportError:
            raise InputError("decord is not installed; it has wheels for x86 only. Use reader=pyav.") from None
        from adaptdet_runtime.video.pyav import PyAVClip

        reference = PyAVClip(path)
        self.path = path
        self.name = reference.name
        self.fps = reference.fps
        self.length = reference.length
        self.width = reference.width
        self.height = reference.height
        self.key_frames = reference.key_frames
        self.started = reference.started
        self._timestamps = reference.read_timestamps()
        if reference.container not in _SAFE_CONTAINERS:
            raise self._make_error(f"it drops frames from {reference.container} files")
        if reference.timeline is None or reference.timeline.has_open_groups:
            raise self._make_error(
                "it seeks to wrong frames where timestamps are unsure or groups of pictures are open"
            )
        probe_numbers = sorted({0, self.length // 2, self.length - 1})
        for number, expected, actual in zip(
            probe_numbers, reference.read(probe_numbers), self.read(probe_numbers), strict=True
        ):
            if expected.shape != actual.shape:
                raise self._make_error(
                    f"it gives {actual.shape[1]}x{actual.shape[0]} frames, not {self.width}x{self.height}"
                )
            if abs(expected.astype(np.int16) - actual).max() > _MAX_PIXEL_DIFFERENCE:
                raise self._make_error(f"its frame {number + 1} differs from FFmpeg's")

    def read_timestamps(self) -> np.ndarray:
        return self._timestamps

    def read(self, numbers: Sequence[int]) -> Iterator[np.ndarray]:
        import decord

        try:
            reader = decord.VideoReader(str(self.path), num_threads=1)
            if len(reader) != self.length:
                raise self._make_error(f"it counts {len(reader)} frames where {self.length} decode")
            batch_size = max(_BATCH_PIXELS // (self.width * self.height), 1)
            last_image = None
            for start in range(0, len(numbers), batch_size):
                # Batches overlap by a frame, which shows whether the seek between them landed where it should.
                batch = reader.get_batch(list(numbers[max(start - 1, 0) : start + batch_size])).asnumpy()
                reader.seek(0)  # Otherwise it buffers gigabytes of frames ahead of a slow consumer.
                if last_image is not None and not np.array_equal(batch[0], last_image):
                    raise self._make_error(f"it seeks to a wrong position at frame {numbers[start] + 1}")
                last_image = batch[-1].copy()
                yield from (image.copy() for image in batch[bool(start) :])
        except (RuntimeError, StopIteration, UnicodeError, decord.DECORDError, decord.DECORDLimitReachedError):
            raise self._make_error("it fails to decode it") from None

    def compute_content_hash(self) -> str:
        return f"decord {hash_file(self.path)}"

    def _make_error(self, reason: str) -> InputError:
        return InputError(f"decord cannot read {self.path} faithfully: {reason}. Use reader=pyav.")
