"""Norpix .seq files, in which the Caltech benchmark comes."""

import io
import logging
import math
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from adaptdet_runtime.errors import InputError
from adaptdet_runtime.files import hash_file
from adaptdet_runtime.video.base import Clip
from adaptdet_runtime.video.images import as_array, check_frame_size, decode_image

_HEADER_BYTES = 1024
_MAGIC = b"\xed\xfe\x00\x00"
_COMPRESSED_FORMATS = {1, 2, 102, 201}
_RAW_FORMATS = {100, 200}
_LENGTH_BYTES = 4
_TIMESTAMP_BYTES = 8
_PADDING_BYTES = 8

logger = logging.getLogger(__name__)


class NorpixClip(Clip):
    """A sequence of JPEG, PNG or raw frames."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = path.stem
        file_bytes = path.stat().st_size
        with path.open("rb") as file:
            header = file.read(_HEADER_BYTES)
            if len(header) < _HEADER_BYTES or not header.startswith(_MAGIC):
                raise InputError(f"{path} is not a Norpix sequence.")
            self.width, self.height, bits, _, _, image_format, header_length, _, stride, fps = struct.unpack_from(
                "<9Id", header, 548
            )
            check_frame_size(self.width, self.height, path)
            self._is_raw = image_format in _RAW_FORMATS
            raw_bytes = self.width * self.height * bits // 8
            if image_format in _COMPRESSED_FORMATS:
                spans = list(_iterate_spans(file, file_bytes))
            elif self._is_raw and bits in (8, 24) and 0 < raw_bytes <= stride:
                spans = [(start, raw_bytes) for start in range(_HEADER_BYTES, file_bytes - raw_bytes + 1, stride)]
            else:
                raise InputError(
                    f"{path} has Norpix format {image_format} at {bits} bits. Export it as JPEG, PNG or 8-bit raw."
                )
        self._spans = spans[: header_length or None]
        self.length = len(self._spans)
        self.fps = fps if 0 < fps < math.inf else None
        if not self.length:
            raise InputError(f"There are no frames in {path}.")
        if self.length < header_length:
            logger.warning(
                "%s ends early: its header promises %d frames, but it holds %d.", path, header_length, self.length
            )

    def read(self, numbers: Sequence[int]) -> Iterator[np.ndarray]:
        with self.path.open("rb") as file:
            for number in numbers:
                start, size = self._spans[number]
                file.seek(start)
                data = file.read(size)
                if self._is_raw:
                    yield as_array(np.frombuffer(data, np.uint8).reshape(self.height, self.width, -1)[..., ::-1])
                else:
                    yield decode_image(io.BytesIO(data), f"Frame {number + 1} of {self.path}")

    def compute_content_hash(self) -> str:
        return hash_file(self.path)


def _iterate_spans(file: BinaryIO, file_bytes: int) -> Iterator[tuple[int, int]]:
    """Yield the start and size of each whole compressed image."""

    def read_length(position: int) -> int:
        file.seek(position)
        return int.from_bytes(file.read(_LENGTH_BYTES), "little")

    position = _HEADER_BYTES
    length = read_length(position)
    padding = _PADDING_BYTES if read_length(position + length + _TIMESTAMP_BYTES) == 0 else 0
    while _LENGTH_BYTES < length <= file_bytes - position:
        yield position + _LENGTH_BYTES, length - _LENGTH_BYTES
        position += length + _TIMESTAMP_BYTES + padding
        length = read_length(position)
