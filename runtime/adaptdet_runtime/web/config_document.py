"""Edit cameras.yaml as a document, so that its comments, order, anchors and ${NAME} references are kept."""

import io
import json
from collections.abc import Mapping
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.constructor import RoundTripConstructor
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from adaptdet_runtime.errors import InputError

ENTRANCE_GROUP = "Inside"  # The line group that the page's "entrance" toggle edits
SHAPE_SECTIONS = {"line": "lines", "zone": "zones"}


class _TextKeyConstructor(RoundTripConstructor):
    """Keys such as `007` stay text, as they do when the service reads the file."""

    def construct_mapping(self, node: Any, maptyp: Any, deep: bool = False) -> Any:  # type: ignore[override]
        for key_node, _ in node.value:
            if key_node.value != "<<":
                key_node.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, maptyp, deep)


class ConfigDocument:
    """The edits that the page makes. Each raises `InputError` for a name that is missing or already in use."""

    def __init__(self, text: str) -> None:
        self._yaml = YAML()
        self._yaml.Constructor = _TextKeyConstructor
        self._yaml.preserve_quotes = True
        self._yaml.width = 4096
        self._yaml.indent(mapping=2, sequence=4, offset=2)
        try:
            self._root = self._yaml.load(text)
        except YAMLError:  # Its message quotes the line, which may hold a password.
            self._root = None
        if not isinstance(self._root, dict):
            raise InputError("The config file is not a YAML mapping, so the page cannot change it.")

    def to_text(self) -> str:
        stream = io.StringIO()
        self._yaml.dump(self._root, stream)
        return stream.getvalue()

    def set_value(self, key: str, value: Any) -> None:
        """Set a top-level key, or remove it if `value` is None."""
        _set_or_remove(self._root, key, value)

    def add_camera(self, name: str, values: dict[str, Any]) -> None:
        if name in self._list_cameras():
            raise InputError(f"There is already a camera named {name}.")
        if isinstance(self._root.get("cameras"), list):
            self._root["cameras"].append(_to_yaml({"name": name} | values))
        else:
            _open_section(self._root, "cameras")[name] = _to_yaml(values)

    def update_camera(self, name: str, values: Mapping[str, Any]) -> None:
        """Set the camera's keys. None removes one."""
        for key, value in values.items():
            _set_or_remove(self._get_camera(name), key, value)

    def remove_camera(self, name: str) -> None:
        """Also removes the alerts and the group members that name it."""
        camera = self._get_camera(name)
        for line_name in camera.get("lines") or ():
            self._rename_in_groups(f"{name}/{line_name}", None)
        for alert_name in self._find_alerts(name):
            self.remove_alert(alert_name)
        cameras = self._root["cameras"]
        del cameras[cameras.index(camera) if isinstance(cameras, list) else name]

    def set_shape(self, camera_name: str, kind: str, name: str, value: Any, old_name: str | None = None) -> None:
        """Add a line or zone, or replace the one named `old_name` and update the references to it."""
        camera = self._get_camera(camera_name)
        if name != old_name and any(name in (camera.get(key) or ()) for key in SHAPE_SECTIONS.values()):
            raise InputError(f"{camera_name} already has a line or zone named {name}.")
        shapes = _open_section(camera, SHAPE_SECTIONS[kind])
        if old_name is not None and old_name not in shapes:
            raise InputError(f"{camera_name} has no {kind} named {old_name}.")
        if old_name is None or old_name == name:
            shapes[name] = _to_yaml(value)
            return
        shapes.insert(list(shapes).index(old_name), name, _to_yaml(value))
        del shapes[old_name]
        self._rename_in_groups(f"{camera_name}/{old_name}", f"{camera_name}/{name}")
        for alert_name in self._find_alerts(camera_name, old_name):
            self._root["alerts"][alert_name]["zone"] = _to_yaml(name)

    def remove_shape(self, camera_name: str, name: str) -> None:
        camera = self._get_camera(camera_name)
        sections = [key for key in SHAPE_SECTIONS.values() if name in (camera.get(key) or ())]
        if not sections:
            raise InputError(f"{camera_name} has no line or zone named {name}.")
        alert_names = self._find_alerts(camera_name, name)
        if alert_names:
            raise InputError(f"The alert {alert_names[0]} uses the zone {name}. Delete the alert first.")
        del _open_section(camera, sections[0])[name]
        self._rename_in_groups(f"{camera_name}/{name}", None)

    def set_entrance(self, camera_name: str, line_name: str, is_entrance: bool) -> None:
        """Add the line to `ENTRANCE_GROUP`, or remove it."""
        reference = f"{camera_name}/{line_name}"
        if not is_entrance:
            self._rename_in_groups(reference, None, ENTRANCE_GROUP)
            return
        groups = _open_section(self._root, "inside")
        members = _get_members(groups.setdefault(ENTRANCE_GROUP, _to_yaml({"lines": []})))
        if reference not in members:
            members.append(_to_yaml(reference))

    def add_alert(self, name: str, values: dict[str, Any]) -> None:
        alerts = _open_section(self._root, "alerts")
        if name in alerts:
            raise InputError(f"There is already an alert named {name}.")
        alerts[name] = _to_yaml(values)

    def remove_alert(self, name: str) -> None:
        if name not in (self._root.get("alerts") or ()):
            raise InputError(f"There is no alert named {name}.")
        del self._root["alerts"][name]

    def _list_cameras(self) -> dict[str, Any]:
        cameras = self._root.get("cameras") or {}
        return {str(camera["name"]): camera for camera in cameras} if isinstance(cameras, list) else cameras

    def _get_camera(self, name: str) -> Any:
        cameras = self._list_cameras()
        if name not in cameras:
            raise InputError(f"The config file has no camera named {name}.")
        return cameras[name]

    def _find_alerts(self, camera_name: str, zone_name: str | None = None) -> list[str]:
        return [
            name
            for name, values in (self._root.get("alerts") or {}).items()
            if str(values["camera"]) == camera_name and zone_name in (None, str(values.get("zone", "")))
        ]

    def _rename_in_groups(self, old_reference: str, reference: str | None, group_name: str | None = None) -> None:
        """None removes the member, and a group with it if it was the last."""
        groups = self._root.get("inside") or {}
        for name, group in list(groups.items()):
            members = _get_members(group)
            if old_reference not in members or group_name not in (None, name):
                continue
            if reference:
                members[members.index(old_reference)] = _to_yaml(reference)
            elif len(members) > 1:
                members.remove(old_reference)
            else:
                del groups[name]


def _get_members(group: Any) -> Any:
    return group["lines"] if isinstance(group, dict) else group


def _open_section(parent: Any, key: str) -> Any:
    """The mapping under `key`, created if missing. It is copied, since an alias or merge key may share it."""
    section = parent[key].copy() if parent.get(key) else CommentedMap()
    section.yaml_set_anchor(None)
    parent[key] = section
    return section


def _set_or_remove(mapping: Any, key: str, value: Any) -> None:
    if value is None:
        mapping.pop(key, None)
    else:
        mapping[key] = _to_yaml(value)


def _to_yaml(value: Any) -> Any:
    """Strings are quoted, because the service's YAML 1.1 parser reads a plain `no` or `8:00` as another type."""
    if "${" in json.dumps(value):
        raise InputError("Text entered on the page cannot contain ${. Write environment references in cameras.yaml.")
    if isinstance(value, dict):
        return CommentedMap({key: _to_yaml(item) for key, item in value.items()})
    if isinstance(value, list):
        sequence = CommentedSeq(map(_to_yaml, value))
        sequence.fa.set_flow_style()
        return sequence
    return DoubleQuotedScalarString(value) if isinstance(value, str) else value
