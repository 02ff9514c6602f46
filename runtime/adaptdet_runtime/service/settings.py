"""The settings of the service and of its cameras. docs/watch.md describes each."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from adaptdet_runtime.counting.camera_counter import ANCHORS
from adaptdet_runtime.counting.shapes import Line, Zone, check_unique_names
from adaptdet_runtime.errors import InputError, check_range
from adaptdet_runtime.storage.groups import LineGroup
from adaptdet_runtime.video.sources import is_live

MAX_NAME_LENGTH = 255
MAX_LINK_DEPTH = 40


@dataclass(frozen=True)
class CameraSettings:
    """The settings of one source.

    Raises:
        InputError: if a value is out of range, or does not apply to this kind of source.
    """

    name: str
    source: list[str] = field(repr=False)  # One live address, or the files and directories of one recording
    model: Path | None = None  # None for the bundled network
    lines: Sequence[Line] = ()
    zones: Sequence[Zone] = ()
    anchor: str = "auto"
    threshold: float | None = None
    fps: float | None = None
    every_frame: bool = False
    tracks: Path | None = None
    video: Path | None = None
    collect: Path | None = None
    frames: range | None = None  # Frame numbers from 0
    start_time: datetime | None = None
    frame_size: tuple[int, int] | None = None  # The resolution to which the coordinates refer
    hardware_decoding: str | None = None
    loop: bool = False
    is_name_inferred: bool = False  # Whether `name` is the file's, so that footage read before keeps its earlier name

    def __post_init__(self) -> None:
        check_range("threshold", self.threshold, 0, 1)
        check_range("fps", self.fps, 0, above=True)
        check_unique_names(self.lines, self.zones)
        if self.anchor not in ANCHORS:
            raise InputError(f"anchor must be auto, feet or centre, but is {self.anchor!r}.")
        names = (self.name, *(shape.name for shape in self.shapes))
        if not all(name.isprintable() and 0 < len(name) <= MAX_NAME_LENGTH for name in names):
            raise InputError(
                f"The names of cameras, lines and zones must be one line of plain text, "
                f"of up to {MAX_NAME_LENGTH} characters."
            )
        if self.video and self.video.suffix.lower() != ".mp4":
            raise InputError(f"--video must name an .mp4 file, not {self.video}.")
        if not self.source or (len(self.source) > 1 and any(map(is_live, self.source))):
            raise InputError(f"The source of {self.name} must be one live address, or the files of one recording.")
        if self.is_live and (self.frames or self.start_time):
            raise InputError(f"--frames and --start-time are for recordings, but {self.name} is live.")

    @property
    def shapes(self) -> list[Line | Zone]:
        return [*self.lines, *self.zones]

    @property
    def is_live(self) -> bool:
        """Whether frames come at their own pace, with the wall clock."""
        return self.loop or is_live(self.source[0])


@dataclass(frozen=True)
class Settings:
    """The settings of one process. With `events`, `totals` and `database` default to files beside it.

    Raises:
        InputError: if a path has two uses, or a group names a line that no camera has.
    """

    cameras: Sequence[CameraSettings]
    events: Path | None = None
    totals: Path | None = None
    database: Path | None = None
    mqtt: str | None = field(default=None, repr=False)
    heartbeat: float = 10.0
    groups: Sequence[LineGroup] = ()
    web: str | None = None
    extensions: Mapping[str, Any] = field(default_factory=dict, repr=False)  # Config keys of the web page and alerts
    config: Path | None = None
    is_service: bool = False  # Whether a camera that does not answer at the start is waited for
    camera_errors: Mapping[str, str] = field(default_factory=dict)  # Why each camera that is not in `cameras` is not

    def __post_init__(self) -> None:
        check_range("heartbeat", self.heartbeat, 0.1)
        if self.events and not self.events.name:
            raise InputError(f"--events must name a file, not {self.events}.")
        if self.events:
            self._set_default_paths(self.events)
        self._check_paths()
        check_groups(self.groups, self.cameras, tuple(self.camera_errors))

    def _set_default_paths(self, events: Path) -> None:
        if _is_descriptor(events) or (events.exists() and not events.is_file()):
            raise InputError(f"{events} is not a regular file. Without --events, the events are printed.")
        if self.totals is None:
            stem = events.name if events.suffix[1:].isdigit() else events.stem
            object.__setattr__(self, "totals", events.with_name(f"{stem}.totals.csv"))
        if self.database is None:
            stem = events.name.removesuffix(".jsonl") if events.suffix else f"{events.name}.events"
            object.__setattr__(self, "database", events.with_name(f"{stem}.db"))

    def _check_paths(self) -> None:
        camera_outputs = (path for camera in self.cameras for path in (camera.tracks, camera.video, camera.collect))
        outputs = [path.resolve() for path in (self.events, self.totals, self.database, *camera_outputs) if path]
        inputs = {Path(source).resolve() for camera in self.cameras for source in camera.source if not is_live(source)}
        for path in outputs:
            if outputs.count(path) > 1 or path in inputs:
                raise InputError(f"{path} is named twice, as an output and as another output or a source. Rename one.")


def _is_descriptor(path: Path) -> bool:
    """Return whether `path` is, or links to, an open file descriptor, as /dev/stdout does."""
    for _ in range(MAX_LINK_DEPTH):
        if re.fullmatch(r"/dev/fd|/proc/.+/fd", os.path.realpath(path.parent)):
            return True
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return False


def check_groups(
    groups: Sequence[LineGroup], cameras: Sequence[CameraSettings], unchecked_cameras: Sequence[str] = ()
) -> None:
    """Raise `InputError` if a group names a line that does not exist, or one that is already in a group."""
    lines = {(camera.name, line.name) for camera in cameras for line in camera.lines}
    members = [key for group in groups for key in group.lines]
    for camera_name, line_name in members:
        if (camera_name, line_name) not in lines and camera_name not in unchecked_cameras:
            raise InputError(f"`inside` names {camera_name}/{line_name}, but that camera has no such line.")
        if members.count((camera_name, line_name)) > 1:
            raise InputError(f"`inside` names {camera_name}/{line_name} twice. A line belongs to one group.")
