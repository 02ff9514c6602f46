"""Help texts, argument types and override handling that several subcommands use."""

import argparse
import re
from collections.abc import Collection, Sequence

from adaptdet_runtime.errors import InputError

FRAMES_HELP = "only these frames, counted from 1, ends included; FIRST:LAST:STEP skips frames"
EXCLUDE_HELP = 'the region to ignore: a mask image, white there, or polygons in pixels, "x,y x,y x,y; x,y ..."'
PATH_KEYS = ("weights", "out", "exclude")
SECONDS_PER_UNIT = {None: 1, "s": 1, "m": 60, "min": 60, "h": 3600}


def parse_size(text: str) -> tuple[int, int]:
    """Parse WxH into (width, height)."""
    match = re.fullmatch(r"(\d+)[xX](\d+)", text)
    if not match:
        raise argparse.ArgumentTypeError(f"must be a width and a height, as in 1280x720, but is {text}")
    return int(match[1]), int(match[2])


def parse_duration(text: str) -> float:
    """Parse a positive duration such as 90s, 10m or 1h into seconds."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(s|m|min|h)?", text)
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"must be a duration, as in 90s, 10m or 1h, but is {text}")
    return float(match[1]) * SECONDS_PER_UNIT[match[2]]


def split_path_overrides(overrides: Sequence[str], exclude: str | None = None) -> tuple[list[str], dict[str, str]]:
    """Separate the overrides of `PATH_KEYS`, because Hydra's parser rejects many valid file names.

    Args:
        overrides: KEY=VALUE strings.
        exclude: the value of `--exclude`, which takes precedence over `exclude=`.

    Returns:
        The remaining overrides, and the paths by key.
    """
    remaining = []
    paths = {}
    for override in overrides:
        key, _, value = override.partition("=")
        if key in PATH_KEYS:
            paths[key] = value
        else:
            remaining.append(override)
    if exclude is not None:
        paths["exclude"] = exclude
    return remaining, paths


def reject_unused_overrides(
    overrides: Sequence[str], unused_keys: Collection[str], subcommand: str, advice: str = ""
) -> None:
    """Raise `InputError`, ending in `advice`, if an override sets one of `unused_keys` or a key below it."""
    for override in overrides:
        key = override.lstrip("+~").partition("=")[0]
        if key.partition(".")[0] in unused_keys:
            raise InputError(f"{key} has no effect on `adaptdet {subcommand}`.{advice}")
