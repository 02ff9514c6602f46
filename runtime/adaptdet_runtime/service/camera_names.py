"""Choose the camera of a recording that has no stated name."""

import re
from collections.abc import Sequence
from itertools import chain, count
from sqlite3 import Connection

from adaptdet_runtime.counting.shapes import Line, Zone
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.service.recording_reader import is_start_reliable
from adaptdet_runtime.service.settings import CameraSettings
from adaptdet_runtime.storage.cameras import StoredCamera, require_camera
from adaptdet_runtime.storage.segments import compute_repeated_time, find_camera_name, has_other_footage, has_segment_at
from adaptdet_runtime.storage.signatures import compute_view_distance
from adaptdet_runtime.video.base import Clip
from adaptdet_runtime.video.timing import NAME_TIME_PATTERN


def resolve_camera_name(connection: Connection, settings: CameraSettings, clips: Sequence[Clip]) -> str:
    """Return the name of the stored camera to which the clips belong, or else the name inferred from their file.

    They belong to a camera that has read any of them, or that has their shapes and their name with another time in it,
    unless it has different footage of the same time. If the inferred name is taken then, `~2`, `~3`, ... is appended.

    Raises:
        InputError: if a stored camera has the inferred name, other shapes, and a file of the same time that is not
            known to differ.
    """
    known_name = find_camera_name(connection, clips, settings.start_time)
    if known_name:
        return known_name
    start = settings.start_time or clips[0].started
    names = [name for (name,) in connection.execute("SELECT name FROM cameras WHERE width ORDER BY id")]
    cameras = [require_camera(connection, name) for name in names if _to_pattern(name) == _to_pattern(settings.name)]
    cameras = [
        camera
        for camera in sorted(cameras, key=lambda camera: camera.name != settings.name)
        if camera.name == settings.name or (settings.shapes and _has_shapes(camera, settings))
    ]
    if start and len(cameras) > 1:
        cameras.sort(key=lambda camera: compute_view_distance(connection, camera.id, clips[0], start.timestamp()))
    for camera in cameras:
        if _has_conflict(connection, camera, settings, clips):
            continue
        if not _has_shapes(camera, settings) and has_segment_at(connection, camera.id, start):
            raise InputError(
                f"The database has other footage and other shapes of a camera named {settings.name}. "
                "Give --name: that name if this is the same camera, or a new one."
            )
        return camera.name
    candidates = chain([settings.name], (f"{settings.name}~{index}" for index in count(2)))
    return next(name for name in candidates if name not in names)


def _to_pattern(name: str) -> str:
    return NAME_TIME_PATTERN.sub("/", re.sub(r"~\d+$", "", name))


def _has_conflict(
    connection: Connection, camera: StoredCamera, settings: CameraSettings, clips: Sequence[Clip]
) -> bool:
    """Return whether any of the clips differs from the camera's counted footage of the same time."""
    for clip in clips[:1] if settings.start_time else clips:
        start = settings.start_time or clip.started
        if start and is_start_reliable(settings, clip):
            start_times = {start.timestamp(), compute_repeated_time(start.timestamp())}
            if all(has_other_footage(connection, camera.id, clip, time, settings.fps) for time in start_times):
                return True
    return False


def _has_shapes(camera: StoredCamera, settings: CameraSettings) -> bool:
    return _list_points([*camera.lines, *camera.zones]) == _list_points(settings.shapes)


def _list_points(shapes: Sequence[Line | Zone]) -> dict[str, list[list[float]]]:
    return {shape.name: shape.points.round().tolist() for shape in shapes}
