"""The run directory. A run with the same identity resumes it, and any other run is rejected."""

import json
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from adaptdet.pipeline.identity import RunIdentity
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.files import PARTIAL_FILE_PATTERN, write_text

DEFAULT_PARENT_DIRECTORY = Path("outputs")
WORK_DIRECTORY = ".work"  # The scans and checkpoints from which an interrupted run resumes
IDENTITY_FILE = ".run.json"
WEIGHTS_FILE = "model.safetensors"
METRICS_FILE = "metrics.json"
CONFIG_FILE = "config.yaml"
REPLAY_BUFFER_FILE = "memory.safetensors"
PSEUDO_LABELS_FILE = "pseudolabels.safetensors"
COMPARISON_VIDEO_FILE = "before_after.mp4"  # Optional: a run is complete without it.
OUTPUT_FILES = (
    WEIGHTS_FILE,
    "model.onnx",
    REPLAY_BUFFER_FILE,
    PSEUDO_LABELS_FILE,
    "generic.txt",
    "adapted.txt",
    "tracks.txt",
    "mined.txt",
    "labels.txt",
    METRICS_FILE,
    CONFIG_FILE,
    "report.html",
    "plots",
    "compare",
    "tracks.people.csv",
)


def read_identity(directory: Path) -> dict[str, Any]:
    """Read the stored identity of the run in `directory`. Raises `InputError` if the file is damaged."""
    path = directory / IDENTITY_FILE
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise InputError(f"{path} is damaged. Choose another directory, or delete this one.") from None


def is_complete(directory: Path) -> bool:
    """Whether the run in `directory` finished, and every file that it wrote still exists."""
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        return all((directory / name).exists() for name in json.loads((directory / METRICS_FILE).read_bytes())["files"])
    return False


def list_output_files(directory: Path) -> list[str]:
    """List the relative paths of the run's output files, which `is_complete` later checks."""
    paths = [path for name in OUTPUT_FILES for path in (directory / name, *sorted((directory / name).glob("*")))]
    return [path.relative_to(directory).as_posix() for path in paths if path.is_file()]


def make_timestamped_path() -> Path:
    """Return a path under outputs/ that is named by the current time. It is not created."""
    return DEFAULT_PARENT_DIRECTORY / time.strftime("%Y-%m-%d_%H-%M-%S")


def find_run_directory(identity: RunIdentity) -> Path:
    """Return the directory under outputs/ in which a run with this identity was interrupted, or create a new one."""
    for work_directory in sorted(DEFAULT_PARENT_DIRECTORY.glob(f"*/{WORK_DIRECTORY}"), reverse=True):
        with suppress(InputError, FileNotFoundError):
            if not identity.find_differences(read_identity(work_directory.parent)):
                with lock_directory(work_directory):  # Raises if that run is still active.
                    return work_directory.parent
    DEFAULT_PARENT_DIRECTORY.mkdir(exist_ok=True)
    base_path = make_timestamped_path()
    for attempt in count(1):
        directory = base_path if attempt == 1 else base_path.with_name(f"{base_path.name}_{attempt}")
        with suppress(FileExistsError):
            directory.mkdir()
            break
    return directory


@contextmanager
def claim_run_directory(directory: Path, identity: RunIdentity) -> Iterator[Path]:
    """Lock `directory` for the run with this identity, and yield its work directory.

    A new run that raises `InputError` before it has saved a model leaves no files, so that the corrected command can
    use the same directory.

    Raises:
        InputError: if the directory is locked, holds another run, or holds a user's file that would be overwritten.
    """
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} is a file, but a run needs a directory.")
    work_directory = directory / WORK_DIRECTORY
    directory_existed = directory.exists()
    _check_ownership(directory, identity)
    with lock_directory(work_directory):
        _check_ownership(directory, identity)  # Another run may have started and finished since the first check.
        for path in list(directory.rglob(".partial-*")):
            if PARTIAL_FILE_PATTERN.fullmatch(path.name):
                path.unlink()
        is_new_run = not (directory / IDENTITY_FILE).exists()
        if is_new_run:
            write_text(directory / IDENTITY_FILE, json.dumps(identity.values))
        try:
            yield work_directory
        except InputError:
            if is_new_run and not (directory / WEIGHTS_FILE).exists():
                _remove_failed_run(directory, keep_directory=directory_existed)
            raise
    shutil.rmtree(work_directory, ignore_errors=True)


@contextmanager
def lock_directory(work_directory: Path) -> Iterator[None]:
    """Create `work_directory` and hold its lock. Raises `InputError` if another process holds it."""
    work_directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(work_directory / "lock").acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"Another run is writing to {work_directory.parent}. Wait for it, or choose another --out."
        ) from None
    with lock:
        yield


def _remove_failed_run(directory: Path, keep_directory: bool) -> None:
    shutil.rmtree(directory / WORK_DIRECTORY, ignore_errors=True)
    for name in (CONFIG_FILE, "labels.txt", "generic.txt", IDENTITY_FILE):
        (directory / name).unlink(missing_ok=True)
    if not keep_directory:
        with suppress(OSError):
            directory.rmdir()


def _check_ownership(directory: Path, identity: RunIdentity) -> None:
    if (directory / IDENTITY_FILE).exists():
        if differences := identity.find_differences(read_identity(directory)):
            raise InputError(
                f"{directory} holds a run with another {differences[0]}. Choose another directory, or delete it."
            )
        return
    paths = [directory / name for name in (*OUTPUT_FILES, COMPARISON_VIDEO_FILE)]
    conflicts = [path.name for path in paths if path.exists() or path.is_symlink()]
    work_directory = directory / WORK_DIRECTORY
    has_work_files = any(path.name != "lock" for path in work_directory.glob("*"))
    if work_directory.is_symlink() or work_directory.is_file() or has_work_files:
        conflicts.append(WORK_DIRECTORY)
    if conflicts:
        raise InputError(
            f"{directory} is not a run, and its {conflicts[0]} would be overwritten. Choose another directory."
        )
