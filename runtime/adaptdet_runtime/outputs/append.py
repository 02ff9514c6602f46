"""Append-only files of whole lines, with one writing process at a time."""

import io
import os
import re
import sys
from pathlib import Path

from adaptdet_runtime.errors import InputError

TAIL_BYTES = 1 << 16


def open_to_append(path: Path, line_pattern: bytes, kind: str) -> io.FileIO:
    """Open or create a file and lock it. A torn last line, as a power cut leaves one, is removed.

    Args:
        line_pattern: a pattern that the last whole line must match, if the file holds anything but NUL bytes.
        kind: what the file holds, for the error message.

    Raises:
        InputError: if the file holds something else, or another process has locked it.
    """
    file = open_locked(path)
    try:
        end, line = find_last_line(file)
        if not (re.fullmatch(line_pattern, line) if end else not read_tail(file).strip(b"\0")):
            raise InputError(f"{path} holds something else than {kind} to add to. Choose another file.")
        file.truncate(end)
    except BaseException:
        file.close()
        raise
    return file


def open_locked(path: Path) -> io.FileIO:
    """Open or create a file for appending, or raise `InputError` if another process has locked it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file = io.FileIO(path, "a+")
    try:
        _lock_file(file)
    except (BlockingIOError, PermissionError):
        file.close()
        raise InputError(f"Another run is writing to {path}. Stop it, or choose another file.") from None
    return file


def read_tail(file: io.FileIO) -> bytes:
    """Return the last `TAIL_BYTES` of the file."""
    file.seek(max(file.seek(0, os.SEEK_END) - TAIL_BYTES, 0))
    return file.readall()


def find_last_line(file: io.FileIO) -> tuple[int, bytes]:
    """Return the offset after the file's last line break, and the line that it ends, or 0 and no bytes."""
    for block_end in range(file.seek(0, os.SEEK_END), 0, -TAIL_BYTES):
        block_start = file.seek(max(block_end - TAIL_BYTES, 0))
        index = file.read(block_end - block_start).rfind(b"\n")
        if index >= 0:
            line_end = block_start + index
            line_start = file.seek(max(line_end - TAIL_BYTES, 0))
            return line_end + 1, file.read(line_end - line_start).rpartition(b"\n")[2].removesuffix(b"\r")
    return 0, b""


def append_bytes(file: io.FileIO, data: bytes) -> None:
    """Append all of `data` or, on an `OSError`, none of it."""
    size = file.seek(0, os.SEEK_END)
    try:
        while data:
            data = data[file.write(data) :]
    except OSError:
        file.truncate(min(size, file.seek(0, os.SEEK_END)))
        raise


def _lock_file(file: io.FileIO) -> None:
    """Lock the file itself, so that there is no lock file and a killed process holds nothing."""
    if sys.platform == "win32":
        import msvcrt

        file.seek(2**31 - 2)  # Far past the lines, which readers must still be able to read.
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
