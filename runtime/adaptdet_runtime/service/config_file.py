"""Read the settings from a YAML file. Paths in it count from its directory, and ${NAME} is from the environment."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from adaptdet_runtime.counting.shapes import Line, Zone
from adaptdet_runtime.errors import InputError, format_suggestion
from adaptdet_runtime.service.settings import CameraSettings, Settings
from adaptdet_runtime.service.values import build_camera, list_line_keys, parse_group
from adaptdet_runtime.storage.groups import LineGroup

MAX_CONFIG_BYTES = 10**6
MAX_VALUE_COUNT = 10**6  # After aliases are expanded
PATH_KEYS = ("events", "totals", "database")
EXTENSION_TYPES: dict[str, Any] = dict.fromkeys(("alerts", "webhook", "home_assistant", "blur"), object)
TOP_LEVEL_TYPES: dict[str, Any] = {
    **dict.fromkeys((*PATH_KEYS, "mqtt", "web"), str),
    "heartbeat": float,
    "inside": dict,
    "cameras": dict | list,
    **EXTENSION_TYPES,
}
CAMERA_TYPES: dict[str, Any] = {
    "source": str | list,
    **dict.fromkeys(
        ("model", "anchor", "tracks", "video", "collect", "frames", "start_time", "hardware_decoding"), str
    ),
    **dict.fromkeys(("lines", "zones"), dict),
    **dict.fromkeys(("threshold", "fps"), float),
    **dict.fromkeys(("every_frame", "loop"), bool),
    "frame_size": str | list,
}


class _Loader(yaml.SafeLoader):
    """Keeps names such as `no` and `007` as written, and refuses a duplicate key. 4:00 and 010 are not base 60 or 8."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys: set[str] = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(problem_mark=key.start_mark)
            if key.value in keys - {"<<"}:
                raise InputError(
                    f"has {key.value} twice in one place, at line {key.start_mark.line + 1}. Rename or remove one."
                )
            keys.add(key.value)
        self.flatten_mapping(node)
        return {key.value: self.construct_object(value, True) for key, value in node.value}

    def construct_integer(self, node: yaml.ScalarNode) -> int | str:
        return int(node.value) if re.fullmatch(r"[-+]?\d{1,30}", node.value) else node.value


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def load_yaml(path: Path) -> Any:
    """Return the file's document, with ${NAME} left as it is.

    Raises:
        InputError: if the file is not YAML, has a duplicate key, or is larger than `MAX_CONFIG_BYTES`.
    """
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise InputError(f"{path} is too large to be a list of cameras.")
    try:
        document = yaml.load(path.read_bytes(), _Loader)
        _check_value_count(document)
    except InputError as error:
        raise InputError(f"{path} {error}") from None
    except yaml.reader.ReaderError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (
        yaml.YAMLError,
        RecursionError,
        ValueError,
    ) as error:  # Its text quotes the line, which may hold a password.
        mark = getattr(error, "problem_mark", None)
        hint = " Indent with spaces, not tabs." if "\\t" in str(getattr(error, "problem", "")) else ""
        raise InputError(f"{path} is not YAML{f' at line {mark.line + 1}' if mark else ''}.{hint}") from None
    return document


def read_config(path: Path, is_strict: bool = True, **overrides: Any) -> Settings:
    """Read a config file.

    Args:
        is_strict: False to put the errors of single cameras in `camera_errors`, as long as another camera is valid.
        overrides: fields of `Settings` that replace the file's, unless they are None.

    Raises:
        InputError: naming the first invalid key or value.
    """
    document = _check_section(load_yaml(path) or {}, TOP_LEVEL_TYPES, str(path))
    sections = _index_cameras(document.pop("cameras", {}), path)
    document = _expand_variables(document, str(path))
    cameras = []
    errors = {}
    for name, values in sections.items():
        try:
            cameras.append(parse_camera(name, values, path.parent))
        except InputError as error:
            errors[name] = f"{path}: {error}"
    if errors and (is_strict or not cameras):
        raise InputError(next(iter(errors.values())))
    fields = {key: document[key] for key in document.keys() & {"mqtt", "heartbeat", "web"}}
    fields |= {key: path.parent / Path(document[key]).expanduser() for key in PATH_KEYS if key in document}
    fields |= {key: value for key, value in overrides.items() if value is not None}
    if not (cameras or fields.get("web")):
        raise InputError(f"{path} must have `cameras:`, with each camera's settings under its name.")
    line_keys = list_line_keys(cameras) + [(name, line) for name in errors for line in _list_line_names(sections[name])]
    return Settings(
        cameras,
        groups=[_parse_group(name, values, line_keys) for name, values in document.get("inside", {}).items()],
        extensions={key: document[key] for key in EXTENSION_TYPES if key in document},
        config=path,
        is_service=True,
        camera_errors=errors,
        **fields,
    )


def parse_camera(name: str, values: Any, directory: Path) -> CameraSettings:
    """Build a camera's settings from its section of a config file in `directory`, or raise `InputError`."""
    location = f"The camera {name}"
    fields = _check_section(_expand_variables(values, location), CAMERA_TYPES, location)
    if "source" not in fields:
        raise InputError(f"{location} has no source.")
    fields["lines"] = [Line.parse(key.strip(), points) for key, points in fields.get("lines", {}).items()]
    fields["zones"] = [_parse_zone(key.strip(), zone) for key, zone in fields.get("zones", {}).items()]
    return build_camera(name, fields, directory)


def _parse_zone(name: str, values: Any) -> Zone:
    if not isinstance(values, dict):
        return Zone.parse(name, values)
    fields = _check_section(values, {"points": object, "min_stay": float}, f"The zone {name}")
    return Zone.parse(name, fields.get("points", ""), fields.get("min_stay", 0.0))


def _parse_group(name: str, values: Any, line_keys: list[tuple[str, str]]) -> LineGroup:
    section = values if isinstance(values, dict) else {"lines": values}
    fields = _check_section(section, {"lines": str | list, "reset": str}, f"The `inside` group {name}")
    members = fields.get("lines", [])
    return parse_group(
        name, members.split(",") if isinstance(members, str) else map(str, members), fields.get("reset"), line_keys
    )


def _list_line_names(section: Any) -> list[str]:
    lines = section.get("lines") if isinstance(section, dict) else None
    return list(lines) if isinstance(lines, dict) else []


def _index_cameras(cameras: dict[str, Any] | list[Any], path: Path) -> dict[str, Any]:
    if isinstance(cameras, dict):
        return cameras
    if not all(isinstance(camera, dict) and "name" in camera for camera in cameras):
        raise InputError(f"{path} must have `cameras:`, with each camera's settings under its name.")
    sections = {str(camera["name"]): {key: camera[key] for key in camera if key != "name"} for camera in cameras}
    if len(sections) < len(cameras):
        raise InputError(f"Two cameras in {path} have the same name. Rename one.")
    return sections


def _check_section(values: Any, types: Mapping[str, Any], location: str) -> dict[str, Any]:
    """Return the values that are not null, converted to their types."""
    if not isinstance(values, dict):
        raise InputError(f"{location} must be a list of `key: value` lines.")
    fields = {}
    for key, value in values.items():
        if key not in types:
            raise InputError(f"{location} has no setting {key}.{format_suggestion(key, types)}")
        if value is None:
            continue
        if types[key] is float and re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", str(value)):
            value = float(value)
        elif types[key] is str and type(value) is int:
            value = str(value)
        if not isinstance(value, types[key]):
            raise InputError(f"{location} has a {type(value).__name__} for {key}. docs/watch.md shows the form.")
        fields[key] = value
    return fields


def _expand_variables(value: Any, location: str) -> Any:
    def read_variable(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise InputError(f"{location} uses ${{{match[1]}}}, which is not set in the environment.")
        return os.environ[match[1]]

    if isinstance(value, dict):
        return {key: _expand_variables(item, location) for key, item in value.items()}
    if isinstance(value, list):
        return [_expand_variables(item, location) for item in value]
    return re.sub(r"\$\{(\w+)\}", read_variable, value) if isinstance(value, str) else value


def _check_value_count(document: Any) -> None:
    """Raise `InputError` for a document whose aliases expand without bound."""
    stack = [document]
    for _ in range(MAX_VALUE_COUNT):
        if not stack:
            return
        value = stack.pop()
        if isinstance(value, dict | list):
            stack += value.values() if isinstance(value, dict) else value
    raise InputError("is too large to be a list of cameras.")
