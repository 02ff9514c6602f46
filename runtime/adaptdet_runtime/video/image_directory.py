"""A directory of images, in natural order."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from adaptdet_runtime.errors import InputError
from adaptdet_runtime.files import hash_file
from adaptdet_runtime.video.base import Clip
from adaptdet_runtime.video.images import read_image, read_stored_size


def make_natural_sort_key(name: str) -> tuple[list[str | int], str]:
    """Return a key that sorts frame2 before frame10, and video.mp4 before "video (1).mp4"."""
    parts = re.split(r"([0-9]+)", Path(name).stem.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def list_files(directory: Path, suffixes: frozenset[str]) -> list[Path]:
    """Return the directory's visible files with these suffixes, in natural order."""
    paths = (path for path in directory.iterdir() if path.suffix.lower() in suffixes and not path.name.startswith("."))
    return sorted((path for path in paths if not path.is_dir()), key=lambda path: make_natural_sort_key(path.name))


class ImageClip(Clip):
    """Image files of one size, in the order given. A file of another size raises `InputError`."""

    def __init__(self, paths: Sequence[Path], name: str) -> None:
        self._paths = paths
        self.image_names = [path.name for path in paths]
        self.name = name
        self.length = len(paths)
        self.height, self.width = read_image(paths[0]).shape[:2]
        for path in paths:  # Headers are quick to read, and a stray file should not end a long run midway.
            width, height = read_stored_size(path)
            if {width, height} != {self.width, self.height}:
                raise InputError(
                    f"{path} is {width}x{height}, but {paths[0].name} is {self.width}x{self.height}. "
                    "All frames must have one size."
                )

    def read(self, numbers: Sequence[int]) -> Iterator[np.ndarray]:
        return (read_image(self._paths[number]) for number in numbers)

    def compute_content_hash(self) -> str:
        return hashlib.sha256("".join(map(hash_file, self._paths)).encode()).hexdigest()
