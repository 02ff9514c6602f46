"""Atomic writes, the cache directory, and outputs that replace only what adaptdet wrote."""

import hashlib
import os
import re
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from adaptdet_runtime.errors import InputError

# The name of a file that `write_atomically` has not finished
PARTIAL_FILE_PATTERN = re.compile(r"\.partial-[0-9a-f]{32}(\.\w+)?")


@contextmanager
def write_atomically(path: Path | str) -> Iterator[Path]:
    """Provide a temporary path, with the same suffix, that replaces `path` once the block ends without an error."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".partial-{uuid.uuid4().hex}{path.suffix}")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path | str, text: str) -> None:
    """Write UTF-8, atomically."""
    with write_atomically(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def hash_file(path: Path) -> str:
    """Return the SHA-256 of a file's bytes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_cache_directory() -> Path:
    """Return `$ADAPTDET_CACHE`, or the user's cache directory or, where that is read-only, a temporary one."""
    directory = Path(os.environ.get("ADAPTDET_CACHE") or platformdirs.user_cache_dir("adaptdet"))
    ancestors = (directory.absolute(), *directory.absolute().parents)
    existing_ancestor = next(filter(os.path.exists, ancestors))
    if os.environ.get("ADAPTDET_CACHE") or (existing_ancestor.is_dir() and os.access(existing_ancestor, os.W_OK)):
        return directory
    private_directory = Path(tempfile.gettempdir(), f"adaptdet-{getattr(os, 'getuid', str)()}")
    private_directory.mkdir(mode=0o700, exist_ok=True)
    private_directory.chmod(0o700)  # Fails if another user made it.
    return private_directory


def is_own_output(path: Path) -> bool:
    """Return whether the file is empty, or adaptdet wrote exactly this content under this name."""
    return path.is_file() and (not path.stat().st_size or _get_marker_path(path, path.name).exists())


def check_replaceable(*paths: Path) -> None:
    """Raise `InputError` for a path that exists and is not `is_own_output`. Call it before any work."""
    for path in paths:
        if (path.exists() or path.is_symlink()) and not is_own_output(path):
            raise InputError(
                f"{path} would be overwritten, and it is not an unchanged output of adaptdet. "
                "Choose another name, or delete it."
            )


@contextmanager
def replace_output(path: Path) -> Iterator[Path]:
    """Like `write_atomically`, for an output that the user named: a later command may replace it, and nothing else."""
    check_replaceable(path)
    with write_atomically(path) as temporary:
        yield temporary
        check_replaceable(path)
        mark_own_output(temporary, path.name)


def mark_own_output(path: Path, name: str) -> None:
    """Record that this file's content, under that name, is adaptdet's."""
    with suppress(OSError):  # Without its marker, the file is only protected from replacement.
        marker = _get_marker_path(path, name)
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


def _get_marker_path(path: Path, name: str) -> Path:
    return get_cache_directory() / "written" / hashlib.sha256(os.fsencode(name) + hash_file(path).encode()).hexdigest()
