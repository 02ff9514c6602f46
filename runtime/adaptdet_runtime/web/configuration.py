"""Validate an edit of cameras.yaml, save it, and apply it to the running service."""

import re
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from adaptdet_runtime.counting.shapes import Line, Zone
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.extension_settings import ExtensionSettings, parse_extension_settings
from adaptdet_runtime.files import write_atomically
from adaptdet_runtime.service.config_file import read_config
from adaptdet_runtime.service.settings import CameraSettings, Settings
from adaptdet_runtime.service.supervisor import Service
from adaptdet_runtime.storage.cameras import scale_shape
from adaptdet_runtime.video.live import SCHEMES
from adaptdet_runtime.video.sources import VIDEO_SUFFIXES, is_live
from adaptdet_runtime.web.config_document import ConfigDocument

# On Linux, any other text after `camera:` is opened as a path.
DEVICE_PATTERN = re.compile(r"camera:\d+|/dev/video\d+" if sys.platform == "linux" else r"camera:[^/\\]+")


class Configuration:
    """The config file is the source of truth, so a page's edit also applies any edit made by hand since the last one.

    Args:
        on_change: called with the new settings after each edit has been applied.
    """

    def __init__(self, service: Service, on_change: Callable[[ExtensionSettings], None]) -> None:
        self._service = service
        self._on_change = on_change
        self._cameras = {camera.name: camera for camera in service.settings.cameras}
        self._lock = threading.Lock()

    @property
    def path(self) -> Path:
        """Raises `InputError` if the service was started without a config file."""
        if self._service.settings.config is None:
            raise InputError("Settings can be changed on the page only if the command has --config cameras.yaml.")
        return self._service.settings.config

    def get_camera(self, name: str) -> CameraSettings | None:
        """The camera's settings as the config file states them, or None if they are invalid."""
        return self._cameras.get(name)

    @contextmanager
    def edit_document(self) -> Iterator[ConfigDocument]:
        """Yield the file's document. An edit that is invalid or cannot be saved changes nothing."""
        with self._lock:
            self._read_settings(self.path, is_strict=False)  # The edits assume a valid structure.
            document = ConfigDocument(self.path.read_text(encoding="utf-8-sig"))
            yield document
            text = document.to_text()
            # Beside the file, since relative paths are resolved from its directory.
            with tempfile.NamedTemporaryFile(dir=self.path.parent, prefix=".edit-", delete=False) as file:
                file.write(text.encode())
            try:
                settings, extension_settings = self._read_settings(Path(file.name))
            finally:
                Path(file.name).unlink()
            write_private_file(self.path, text)
            self._apply_settings(settings)
            self._on_change(extension_settings)

    def parse_source(self, text: str) -> str:
        """Validate a source entered on the page, and return it with an absolute path if it is a file.

        Raises:
            InputError: unless it is a stream's address, a capture device, or a regular file with a video's suffix.
        """
        source = text.strip().strip('"')
        if not source.isprintable():
            raise InputError("A source must be one line of plain text.")
        if DEVICE_PATTERN.fullmatch(source) or source.lower().startswith(tuple(f"{name}://" for name in SCHEMES)):
            return source
        if is_live(source):
            raise InputError("A camera's address must start with rtsp://, rtsps://, http:// or https://.")
        try:
            path = (self.path.parent / Path(source).expanduser()).absolute()
            is_video = {path.suffix.lower(), path.resolve().suffix.lower()} <= VIDEO_SUFFIXES and path.is_file()
        except (OSError, RuntimeError):  # The latter: an unknown ~user, or a loop of links.
            is_video = False
        if not is_video:  # One message for every cause, so that the page cannot probe for other files.
            raise InputError("That is neither a camera's rtsp:// address nor a video file on this computer.")
        return str(path)

    def _read_settings(self, path: Path, is_strict: bool = True) -> tuple[Settings, ExtensionSettings]:
        current = self._service.settings
        try:
            settings = read_config(path, is_strict, web=current.web, mqtt=current.mqtt)
            return settings, parse_extension_settings(settings)
        except InputError as error:
            raise InputError(str(error).replace(str(path), self.path.name)) from None

    def _apply_settings(self, settings: Settings) -> None:
        service = self._service
        for name in service.get_statuses().keys() - {camera.name for camera in settings.cameras}:
            service.remove_camera(name)
            self._cameras.pop(name, None)
        for camera in settings.cameras:
            previous = self._cameras.get(camera.name)
            if previous is None:
                service.add_camera(camera)
            elif replace(previous, lines=camera.lines, zones=camera.zones, model=camera.model) != camera:
                service.restart_camera(camera.name, camera)
            else:
                if _describe_shapes(previous) != _describe_shapes(camera):
                    self._apply_shapes(camera)
                if previous.model != camera.model:
                    service.set_model(camera.name, camera.model)
            self._cameras[camera.name] = camera
        service.set_groups(settings.groups)

    def _apply_shapes(self, camera: CameraSettings) -> None:
        frame_size = self._service.get_statuses()[camera.name].frame_size
        if camera.frame_size and frame_size is None:
            self._service.restart_camera(camera.name, camera)
            return
        shapes = camera.shapes
        if camera.frame_size and frame_size:
            shapes = [scale_shape(shape, camera.frame_size, frame_size) for shape in shapes]
        lines = [shape for shape in shapes if isinstance(shape, Line)]
        self._service.set_shapes(camera.name, lines, [shape for shape in shapes if isinstance(shape, Zone)])


def write_private_file(path: Path, text: str) -> None:
    """Write atomically with mode 600, since the file may hold passwords. A symbolic link is kept."""
    with write_atomically(path.resolve()) as temporary:
        temporary.touch(0o600)
        temporary.write_text(text, encoding="utf-8")


def _describe_shapes(camera: CameraSettings) -> list[tuple]:
    lines = [(line.name, line.points.tolist()) for line in camera.lines]
    return [*lines, *((zone.name, zone.points.tolist(), zone.min_stay) for zone in camera.zones)]
