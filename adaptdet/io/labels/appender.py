"""Append to a MOT file frame by frame, so that it always holds complete frames."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from adaptdet.boxes import Detections
from adaptdet.io.labels.mot import format_detection_lines
from adaptdet_runtime.outputs.append import append_bytes, open_to_append, read_tail

_LINE_PATTERN = rb"\d+,-1(?:,[^,\n]+){5},-1,-1,-1"


class DetectionAppender:
    """An open MOT file. `next_frame` is the 0-based frame after the last one in the file."""

    def __init__(self, file: io.FileIO) -> None:
        self._file = file
        lines = read_tail(file).splitlines()
        self.next_frame = int(lines[-1].partition(b",")[0]) if lines else 0

    def add(self, detections: Detections) -> None:
        """Append one frame's boxes."""
        append_bytes(self._file, "".join(format_detection_lines(detections)).encode())


@contextmanager
def open_detection_appender(path: Path) -> Iterator[DetectionAppender]:
    """Open or create a MOT file of detections, and lock it for appending."""
    with open_to_append(path, _LINE_PATTERN, "detections") as file:
        yield DetectionAppender(file)
