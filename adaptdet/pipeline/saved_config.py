"""The two YAML forms of a run's settings: config.yaml for later commands, and a shareable one for the report."""

from pathlib import Path, PurePath
from typing import Any

import yaml

from adaptdet.detectors.loader import BUNDLED_MODEL_NAMES


def format_saved_config(config: dict[str, Any]) -> str:
    """Format config.yaml, with absolute input paths so that `update` and `samples` work from any directory."""
    scene = config["scene"] | {"video": _make_absolute(config["scene"]["video"])}
    return _dump_yaml(config | {"weights": _make_absolute(config["weights"]), "scene": scene})


def format_shareable_config(config: dict[str, Any]) -> str:
    """Format the settings with every absolute path reduced to its file name, since paths reveal user names."""
    return _dump_yaml(_strip_directories(config))


def _dump_yaml(config: dict[str, Any]) -> str:
    return yaml.safe_dump(config, sort_keys=False, allow_unicode=True)


def _make_absolute(value: Any) -> Any:
    if isinstance(value, list):
        return [_make_absolute(item) for item in value]
    if isinstance(value, str) and value not in (*BUNDLED_MODEL_NAMES, "detr") and Path(value).expanduser().exists():
        return str(Path(value).expanduser().absolute())
    return value


def _strip_directories(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _strip_directories(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strip_directories(item) for item in value]
    if not isinstance(value, str):
        return value
    scheme = "hf:" if value.startswith("hf:") else ""  # A Hugging Face model may be a local directory.
    path = PurePath(value.removeprefix(scheme))
    return scheme + path.name if path.is_absolute() else value
