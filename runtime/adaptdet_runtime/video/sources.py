"""Open the files and directories that a user names. Every file in them is read, or named as skipped."""

import configparser
import logging
import math
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from adaptdet_runtime.errors import NOT_AN_ADDRESS, InputError, looks_like_address
from adaptdet_runtime.video.base import Clip
from adaptdet_runtime.video.image_directory import ImageClip, list_files
from adaptdet_runtime.video.images import IMAGE_SUFFIXES
from adaptdet_runtime.video.norpix import NorpixClip

# Only for finding videos in a directory: a file given by name may end in anything.
VIDEO_SUFFIXES = frozenset(
    {".264", ".265", ".3g2", ".3gp", ".asf", ".avc", ".avi", ".dav", ".divx", ".dv", ".f4v", ".flv", ".h264", ".h265"}
    | {".hevc", ".ivf", ".m2t", ".m2ts", ".m2v", ".m4v", ".mjpeg", ".mjpg", ".mkv", ".mod", ".mov", ".mp4", ".mpeg"}
    | {".mpg", ".mts", ".mxf", ".nut", ".ogv", ".ps", ".qt", ".seq", ".tod", ".ts", ".vob", ".webm", ".wmv", ".y4m"}
)
# Files that are plainly not footage. Any other that is left out is named.
SIDECAR_SUFFIXES = frozenset(
    {".csv", ".db", ".html", ".idl", ".ini", ".json", ".jsonl", ".log", ".md", ".onnx", ".safetensors", ".srt", ".txt"}
    | {".vbb", ".xml", ".yaml", ".yml"}
)
MAX_LISTED_NAMES = 5
DEVICE = re.compile(r"camera:.+|/dev/video\d+")

OpenFile = Callable[[Path], Clip]

logger = logging.getLogger(__name__)


def is_live(source: str) -> bool:
    """Return whether the text names a camera or a network stream, however mistyped."""
    return bool(DEVICE.fullmatch(source)) or (looks_like_address(source) and not os.path.exists(source))  # noqa: PTH110


def open_video_file(path: Path, indexed: bool = True) -> Clip:
    """Open a file that FFmpeg reads. See `PyAVClip` for `indexed`."""
    from adaptdet_runtime.video.pyav import PyAVClip

    return PyAVClip(path, indexed)


def open_paths(sources: Sequence[str | os.PathLike], opener: OpenFile = open_video_file) -> list[Clip]:
    """Open video files, directories of videos or images, and MOTChallenge sequences, in the order given.

    Raises:
        InputError: if a source does not exist, or none is readable. Otherwise unreadable files are logged and skipped.
    """
    paths = [_resolve_path(source) for source in sources]
    if all(path.suffix.lower() in IMAGE_SUFFIXES and path.is_file() for path in paths):
        return [ImageClip(paths, paths[0].parent.name if len(paths) > 1 else paths[0].stem)]
    return _open_readable(paths, opener)


def check_one_camera(clips: Sequence[Clip]) -> None:
    """Raise `InputError` for clips of different sizes."""
    first = clips[0]
    for clip in clips[1:]:
        if (clip.width, clip.height) != (first.width, first.height):
            raise InputError(
                f"{clip.name} is {clip.width}x{clip.height}, but {first.name} is {first.width}x{first.height}. "
                "Clips must come from one camera."
            )


def warn_skipped(paths: Sequence[Path], reason: str) -> None:
    """Log that these files or directories are skipped."""
    if paths:
        remainder = f" and {len(paths) - MAX_LISTED_NAMES} remainder" if len(paths) > MAX_LISTED_NAMES else ""
        names = ", ".join(path.name for path in paths[:MAX_LISTED_NAMES])
        logger.warning("Skipped %s%s in %s: %s.", names, remainder, paths[0].parent, reason)


def list_unknown_files(directory: Path) -> list[Path]:
    """Return the directory's visible files whose suffix is neither that of footage nor that of a sidecar."""
    known_suffixes = VIDEO_SUFFIXES | IMAGE_SUFFIXES | SIDECAR_SUFFIXES
    return sorted(
        path for path in directory.glob("[!.]*") if path.is_file() and path.suffix.lower() not in known_suffixes
    )


def _resolve_path(source: str | os.PathLike) -> Path:
    path = Path(os.path.abspath(Path(source).expanduser()))  # noqa: PTH100 (resolve would rename a linked video)
    if str(source) and os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        return path
    raise InputError(NOT_AN_ADDRESS if looks_like_address(source) else f"The video {source} does not exist.")


def _open_readable(paths: Sequence[Path], opener: OpenFile) -> list[Clip]:
    """Skip a file that is damaged or still being recorded, unless no other opens."""
    clips: list[Clip] = []
    errors = []
    for path in paths:
        try:
            clips += _open_directory(path, opener) if path.is_dir() else [_open_file(path, opener)]
        except OSError as error:
            errors.append(InputError(f"{path} cannot be read: {error.strerror}."))
        except InputError as error:
            errors.append(error)
    if not clips:
        raise errors[0]
    for skip_error in errors:
        logger.warning("Skipped a file. %s", skip_error)
    return clips


def _open_file(path: Path, opener: OpenFile) -> Clip:
    if not path.is_file():
        raise InputError(f"{path} is a pipe or a device, which cannot be read twice. Record it to a file first.")
    if not path.stat().st_size:
        raise InputError(f"The video {path} is empty.")
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return ImageClip([path], path.stem)
    return NorpixClip(path) if path.suffix.lower() == ".seq" else opener(path)


def _open_directory(directory: Path, opener: OpenFile) -> list[Clip]:
    sequence = directory.parent if directory.name == "img1" else directory
    image_directory, fps, stated_length, *_ = read_sequence_info(sequence)
    images = list_files(
        directory / image_directory if (directory / image_directory).is_dir() else directory, IMAGE_SUFFIXES
    )
    videos = list_files(directory, VIDEO_SUFFIXES)
    if not (images or videos):
        raise InputError(f"There are no images or videos directly in {directory}.")
    if images and (not videos or len(images) > sum(map(_count_frames, videos))):
        clips: list[Clip] = [ImageClip(images, sequence.name)]
        warn_skipped(videos, "the directory's images are read instead, since they hold remainder frames")
    else:
        clips = _open_readable(videos, opener)
        warn_skipped(images, "the directory's videos are read instead of its images")
    warn_skipped(list_unknown_files(directory), "not a known kind of video. Give such a file by name to have it tried")
    if not (sequence / "seqinfo.ini").exists():
        subdirectories = [
            path for path in sorted(directory.glob("[!.]*/")) if path.is_dir() and list_files(path, VIDEO_SUFFIXES)
        ]
        warn_skipped(subdirectories, "subdirectories are not searched. Give each by name")
    for clip in clips:
        clip.forced_fps = fps
    if len(clips) == 1:
        clips[0].name = sequence.name
    length = sum(getattr(clip, "length", stated_length or 0) for clip in clips)
    if stated_length and stated_length != length:
        logger.warning("%s has %d frames, but its seqinfo.ini says %d.", sequence, length, stated_length)
    return clips


def _count_frames(path: Path) -> int:
    try:
        return _open_file(path, open_video_file).length
    except InputError:
        return 0


class SequenceInfo(NamedTuple):
    """What a MOTChallenge seqinfo.ini states."""

    image_directory: str
    fps: float | None
    length: int | None
    size: tuple[int, int] | None
    min_size: float | None  # Of the people who are scored. Adaptation never uses it.


def read_sequence_info(directory: Path) -> SequenceInfo:
    """Read the directory's seqinfo.ini, if it has one. A malformed file raises `InputError`."""
    path = directory / "seqinfo.ini"
    info = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=(";", "#"))
    try:
        info.read(path, encoding="utf-8-sig")
        values = {key: value.strip("\"'") for section in info.values() for key, value in section.items() if value}
        fps = float(values["framerate"]) if "framerate" in values else None
        length = int(values["seqlength"]) if "seqlength" in values else None
        size = (int(values["imwidth"]), int(values["imheight"])) if values.keys() >= {"imwidth", "imheight"} else None
        min_size = float(values["minsize"]) if "minsize" in values else None
    except (configparser.Error, ValueError) as error:
        raise InputError(f"{path} cannot be read: {str(error).splitlines()[0]}") from None
    if fps is not None and not 0 < fps < math.inf:
        raise InputError(f"frameRate in {path} must be a positive number, but is {fps:g}.")
    return SequenceInfo(values.get("imdir", "img1"), fps, length, size, min_size)
