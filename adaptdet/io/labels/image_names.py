"""Frame numbers for label formats that identify images by name."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePosixPath

from adaptdet.io.video import Video
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.video.image_directory import make_natural_sort_key
from adaptdet_runtime.video.images import IMAGE_SUFFIXES

logger = logging.getLogger(__name__)


def get_stem(name: str) -> str:
    """Return an image's name without its directories and suffix."""
    path = PurePosixPath(name.replace("\\", "/"))
    return path.stem if path.suffix.lower() in IMAGE_SUFFIXES else path.name


def resolve_frame_numbers(names: Sequence[str], video: Video | None, source: object) -> list[int]:
    """Return the frame of each named image: by the video's file names, by 0-based counters, or by sort order.

    Raises:
        InputError: a name is repeated, or the names cannot be matched to the frames of `video`.
    """
    if len(set(names)) < len(names):
        raise InputError(f"{source} lists the image {Counter(names).most_common(1)[0][0]} more than once.")
    stems = [get_stem(name) for name in names]
    if video is not None and video.image_names:
        frames_by_stem = {get_stem(name): frame for frame, name in enumerate(video.image_names)}
        unknown_stems = [stem for stem in stems if stem not in frames_by_stem]
        if len(frames_by_stem) == video.length and len(set(stems)) == len(stems) and len(unknown_stems) < len(stems):
            if unknown_stems:
                raise InputError(f"{source} labels the image {unknown_stems[0]}, which {video.name} does not have.")
            return [frames_by_stem[stem] for stem in stems]

    numbers = parse_name_counters(stems)
    if numbers and min(numbers) == 0:
        return numbers
    is_one_based = numbers is not None and max(numbers) == len(numbers)
    if video is not None and names and len(names) != video.length and not is_one_based:
        raise InputError(
            f"{source} labels {len(names)} images, and their names do not say which of the {video.length} frames of "
            f"{video.name} they are. Give the directory of those images as the video."
        )
    if video is None and numbers and not is_one_based:
        logger.warning(
            "The images in %s are not numbered 1, 2, 3, ..., so they count in the order of their names.", source
        )
    indices = {name: index for index, name in enumerate(sorted(names, key=make_natural_sort_key))}
    return [indices[name] for name in names]


def parse_name_counters(stems: Sequence[str]) -> list[int] | None:
    """Return the one number in which the names differ, or None if they differ in anything else."""
    parts = [re.split(r"([0-9]+)", stem) for stem in stems]
    if len({tuple(pieces[::2]) for pieces in parts}) != 1:
        return None
    columns = [[int(digits) for digits in column] for column in zip(*(pieces[1::2] for pieces in parts), strict=True)]
    varying_columns = [column for column in columns if len(set(column)) > 1] if len(columns) > 1 else columns
    return varying_columns[0] if len(varying_columns) == 1 and len(set(varying_columns[0])) == len(stems) else None
