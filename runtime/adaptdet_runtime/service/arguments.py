"""Build the settings from the parsed command line."""

import argparse
import os
from pathlib import Path

from adaptdet_runtime.errors import InputError
from adaptdet_runtime.service.settings import CameraSettings, Settings
from adaptdet_runtime.service.values import (
    build_camera,
    list_line_keys,
    parse_group,
    parse_shape_arguments,
    split_assignment,
)
from adaptdet_runtime.video.live import get_public_name
from adaptdet_runtime.video.sources import is_live

SHARED_OPTIONS = ("events", "totals", "database", "mqtt", "heartbeat", "web")
CAMERA_OPTIONS = (
    *("model", "anchor", "threshold", "fps", "every_frame", "tracks", "video", "collect"),
    *("frames", "start_time", "frame_size", "hardware_decoding"),
)
CONFIG_OPTIONS = ("source", *CAMERA_OPTIONS, "line", "zone", "min_stay", "name", "inside", "inside_reset")


def read_settings(options: argparse.Namespace) -> Settings:
    """Return the settings of the options, or of their config file, or raise `InputError`."""
    values = {
        key: value for key, value in vars(options).items() if not (value is None or value is False or value == [])
    }
    shared = {key: values[key] for key in SHARED_OPTIONS if key in values}
    if options.config:
        from adaptdet_runtime.service.config_file import read_config  # Only this needs PyYAML.

        for key in values.keys() & CONFIG_OPTIONS:
            option = "a SOURCE" if key == "source" else f"--{key.replace('_', '-')}"
            raise InputError(f"With --config, {option} belongs in the file.")
        return read_config(options.config.expanduser(), is_strict=False, **shared)
    if not options.source:
        raise InputError("Give a SOURCE, or --config.")
    cameras = _build_cameras(options, {key: values[key] for key in CAMERA_OPTIONS if key in values})
    if options.inside_reset and not options.inside:
        raise InputError("--inside-reset needs --inside.")
    groups = [
        parse_group(name, members.split(","), options.inside_reset, list_line_keys(cameras))
        for name, members in map(split_assignment, options.inside)
    ]
    return Settings(cameras, groups=groups, **shared)


def _build_cameras(options: argparse.Namespace, values: dict[str, object]) -> list[CameraSettings]:
    """Files and directories are one recording, in order. Each live address is a separate camera."""
    values |= parse_shape_arguments(options.line, options.zone, options.min_stay)
    values["is_name_inferred"] = not options.name
    recording = [source for source in options.source if not is_live(source)]
    source_lists = [[source] for source in options.source if is_live(source)]
    if recording:
        source_lists.append(recording)
    if len(source_lists) > 1 and (options.name or values.keys() & {"tracks", "video", "collect"}):
        raise InputError("--name, --tracks, --video and --collect are for one camera. For several, use --config.")
    names = [options.name or _infer_name(sources[0]) for sources in source_lists]
    names = [f"{name}-{index + 1}" if names.count(name) > 1 else name for index, name in enumerate(names)]
    return [
        build_camera(name, values | {"source": sources}, Path())
        for name, sources in zip(names, source_lists, strict=True)
    ]


def _infer_name(source: str) -> str:
    if is_live(source):
        name = get_public_name(source)
        return "camera" if name.startswith("The ") else name.rpartition("://")[2]
    path = Path(os.path.abspath(source))  # noqa: PTH100 (resolve would rename a linked video)
    return os.fsencode(path.name if path.is_dir() else path.stem).decode(errors="replace") or "camera"
