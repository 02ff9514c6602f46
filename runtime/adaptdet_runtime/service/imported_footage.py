"""Recognise a recording that 0.3.0 has counted. Its events identify it only by a hash that includes the shapes."""

import hashlib
from collections.abc import Sequence
from itertools import accumulate
from sqlite3 import Connection

from adaptdet_runtime.errors import InputError
from adaptdet_runtime.service.settings import CameraSettings
from adaptdet_runtime.storage.cameras import find_camera_id
from adaptdet_runtime.storage.database import Database, read_value
from adaptdet_runtime.storage.hours import MIN_DATED_TIME
from adaptdet_runtime.storage.intervals import ASSUMED, IMPORTED, read_intervals
from adaptdet_runtime.storage.segments import find_start_time
from adaptdet_runtime.storage.takeover import SOURCES_KEY, hash_source
from adaptdet_runtime.video.base import Clip

SETUPS_KEY = "imported_setups"  # By camera, the shapes and anchors with which a source id of 0.3.0 has been matched


def compute_origin(clips: Sequence[Clip]) -> str:
    """Return the part of a recording's source id that depends on its files."""
    return hashlib.sha256(next(clips[0].iterate_frames())[1].to_rgb().data).hexdigest() + clips[0].name


def match_imported_frames(database: Database, settings: CameraSettings, clips: Sequence[Clip], origin: str) -> int:
    """Return the number of leading frames that were counted before the import, and store the shapes that match.

    Raises:
        InputError: if the recording has no clock, and may have been counted with shapes that are not known.
    """
    frame_counts = database.get_value(SOURCES_KEY, {})
    setups = database.get_value(SETUPS_KEY, {})
    known_setups = setups.setdefault(settings.name, [])
    shapes = [[shape.name, shape.points.tolist()] for shape in settings.shapes]
    current_setup = [shapes, settings.anchor]
    current_count = frame_counts.get(hash_source(settings.name, origin, shapes, settings.anchor), 0)
    if current_count and current_setup not in known_setups:
        known_setups.append(current_setup)
        database.set_value(SETUPS_KEY, setups)
    if frame_counts and not known_setups:
        with database.read() as connection:
            _check_not_imported(connection, settings, clips)
    source_ids = [hash_source(settings.name, origin, *setup) for setup in known_setups]
    return max((frame_counts.get(source_id, 0) for source_id in source_ids), default=0)


def _check_not_imported(connection: Connection, settings: CameraSettings, clips: Sequence[Clip]) -> None:
    camera_id = find_camera_id(connection, settings.name)
    if camera_id is None or settings.start_time or clips[0].started:
        return
    if not read_intervals(connection, camera_id, 0, MIN_DATED_TIME, (IMPORTED, ASSUMED)):
        return
    if find_start_time(connection, camera_id, clips[0], None) is not None:
        return
    imported_counts = set(read_value(connection, SOURCES_KEY).values())
    if imported_counts.intersection(accumulate(sum(1 for _ in clip.iterate_frames()) for clip in clips)):
        raise InputError(
            f"{clips[0].name} has no clock and the length of footage imported for {settings.name}, so it may have been "
            "counted with other lines or zones. Run once on an imported file with the lines and zones that it was "
            "counted with. If this footage is new, give --start-time or another --name."
        )
