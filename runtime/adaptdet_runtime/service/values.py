"""Parse the values that the command line and the config file have in common."""

import datetime
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from adaptdet_runtime.counting.shapes import Line, Zone
from adaptdet_runtime.detection.model import BUNDLED_MODEL_NAME, MODEL_FILE
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.service.settings import CameraSettings
from adaptdet_runtime.storage.groups import LineGroup
from adaptdet_runtime.video.sources import is_live


def build_camera(name: str, values: Mapping[str, Any], directory: Path) -> CameraSettings:
    """Build a camera's settings.

    Args:
        values: by the keys of the config file. `lines` and `zones` are sequences of parsed shapes.
        directory: the directory from which relative paths count.
    """
    fields = dict(values)
    sources = map(str, values["source"] if isinstance(values["source"], list) else [values["source"]])
    fields["source"] = [source if is_live(source) else str(directory / Path(source).expanduser()) for source in sources]
    for key in values.keys() & {"model", "tracks", "video", "collect"}:
        fields[key] = directory / Path(values[key]).expanduser()
    if str(values.get("model")) == BUNDLED_MODEL_NAME and not (fields["model"] / MODEL_FILE).exists():
        del fields["model"]
    for key, parse in (("frames", parse_frames), ("start_time", parse_time), ("frame_size", parse_frame_size)):
        if key in values:
            fields[key] = parse(str(values[key]))
    if "anchor" in values:
        fields["anchor"] = values["anchor"].lower().replace("center", "centre")
    return CameraSettings(name, **fields)


def parse_shape_arguments(lines: Iterable[str], zones: Iterable[str], min_stay: float | None) -> dict[str, Any]:
    """Return the `lines` and `zones` of NAME=COORDINATES arguments."""
    return {
        "lines": [Line.parse(*split_assignment(text)) for text in lines],
        "zones": [Zone.parse(*split_assignment(text), min_stay or 0.0) for text in zones],
    }


def split_assignment(text: str) -> tuple[str, str]:
    """Return the name and the value of NAME=VALUE."""
    name, _, value = text.partition("=")
    return name.strip(), value


def parse_frames(text: str) -> range:
    """Return the frame numbers, from 0, of FIRST:LAST, which counts from 1 and is inclusive."""
    match = re.fullmatch(r"\s*(\d*)\s*:\s*(\d*)\s*", text)
    frames = range(int(match[1] or 1) - 1, int(match[2] or sys.maxsize)) if match else range(0)
    if not 0 <= frames.start < frames.stop:
        raise InputError(f"--frames takes FIRST:LAST, counted from 1, as in 1:500, but is {text}.")
    return frames


def parse_time(text: str) -> datetime.datetime:
    """Parse an ISO 8601 date or time. Without an offset, it is local."""
    with suppress(ValueError, OverflowError):
        time = datetime.datetime.fromisoformat(text.strip()).astimezone()
        if time.year >= 2000:
            return time
    raise InputError(f"A time must be ISO 8601 from the year 2000, as in 2027-01-31T09:00:00, but is {text}.")


def parse_frame_size(text: str) -> tuple[int, int]:
    """Parse WIDTHxHEIGHT, or a list of the two."""
    match = re.fullmatch(r"\[?\s*([1-9]\d{0,4})\s*[xX×,]\s*([1-9]\d{0,4})\s*\]?", text)
    if not match:
        raise InputError(f"frame_size must be a width and a height, as in 1280x720, but is {text}.")
    return int(match[1]), int(match[2])


def parse_group(name: str, members: Iterable[str], reset: object, line_keys: Sequence[tuple[str, str]]) -> LineGroup:
    """Parse an `inside` group.

    Args:
        members: each is CAMERA/LINE, or LINE for every camera's line of that name.
        reset: HH:MM or an hour, or None for midnight.
        line_keys: the camera and the name of every line.
    """
    match = re.fullmatch(r"([01]?\d|2[0-3])(?::([0-5]\d)(?::00)?)?", str(reset or 0).strip())
    if not match:
        raise InputError(f"The reset of {name} must be a time of day, such as 04:00, but is {reset}.")
    lines = []
    for member in map(str.strip, members):
        keys = [key for key in line_keys if member in ("/".join(key), key[1])]
        if not (keys or "/" in member):
            raise InputError(
                f"`inside` names the line {member or '(none)'}, which no camera has. Write it as in shop=front,back."
            )
        lines += keys or [member.rpartition("/")[::2]]
    return LineGroup(name, lines, datetime.time(int(match[1]), int(match[2] or 0)))


def list_line_keys(cameras: Iterable[CameraSettings]) -> list[tuple[str, str]]:
    """Return the camera and the name of every line."""
    return [(camera.name, line.name) for camera in cameras for line in camera.lines]
