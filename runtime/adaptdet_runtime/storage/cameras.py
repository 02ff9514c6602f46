"""The stored cameras, and the definitions of their lines and zones."""

import json
from collections.abc import Sequence
from dataclasses import replace
from sqlite3 import Connection
from typing import NamedTuple, TypeVar

import numpy as np

from adaptdet_runtime.counting.shapes import Line, Zone
from adaptdet_runtime.errors import InputError

FrameSize = tuple[int, int]  # Width and height
Shape = TypeVar("Shape", Line, Zone, Line | Zone)
SAME_POINT_TOLERANCE = 0.05  # Pixels


class StoredShape(NamedTuple):
    """A line or zone. Its name identifies it across edits."""

    id: int
    name: str
    geometry: Line | Zone  # In the pixels of the camera's `frame_size`
    is_imported: bool  # Whether it has totals from a 0.3.0 events file
    revision: int  # Incremented by every edit
    recount_before: int | None  # Tracks with a lower id have not been counted with this geometry yet.


class StoredCamera(NamedTuple):
    """A camera with its active shapes."""

    id: int
    name: str
    frame_size: FrameSize  # The size of its first frame, in whose pixels its trajectories are stored
    next_track: int
    shapes: list[StoredShape]

    @property
    def shape_revisions(self) -> dict[int, int]:
        return {shape.id: shape.revision for shape in self.shapes}

    @property
    def lines(self) -> list[Line]:
        return [shape.geometry for shape in self.shapes if isinstance(shape.geometry, Line)]

    @property
    def zones(self) -> list[Zone]:
        return [shape.geometry for shape in self.shapes if isinstance(shape.geometry, Zone)]


def scale_shape(shape: Shape, source_size: Sequence[int], target_size: Sequence[int]) -> Shape:
    """Return a shape that was drawn on frames of `source_size` in the pixels of frames of `target_size`."""
    return replace(shape, points=(shape.points * np.divide(target_size, source_size)).astype(np.float32))


def check_shapes_in_frame(shapes: Sequence[Line | Zone], frame_size: FrameSize, camera_name: str) -> None:
    """Raise `InputError` for a shape that lies entirely outside the frame."""
    for shape in shapes:
        if (shape.points.min(0) > frame_size).any() or (shape.points.max(0) < 0).any():
            raise InputError(
                f"{shape.name} lies outside the {frame_size[0]}x{frame_size[1]} frames of {camera_name}. "
                "Give it in their pixels."
            )


def ensure_camera(connection: Connection, name: str) -> int:
    """Return the id of the camera with this name, which is stored if it is new."""
    connection.execute("INSERT OR IGNORE INTO cameras (name) VALUES (?)", (name,))
    return connection.execute("SELECT id FROM cameras WHERE name = ?", (name,)).fetchone()[0]


def find_camera_id(connection: Connection, name: str) -> int | None:
    """Return the id of the camera with this name, also if it has only imported counts."""
    row = connection.execute("SELECT id FROM cameras WHERE name = ?", (name,)).fetchone()
    return row[0] if row else None


def read_camera(connection: Connection, name: str) -> StoredCamera | None:
    """Return the camera with this name, or None if no frame of it has been seen."""
    row = connection.execute(
        "SELECT id, width, height, next_track FROM cameras WHERE name = ? AND width", (name,)
    ).fetchone()
    if row is None:
        return None
    camera_id, width, height, next_track = row
    rows = connection.execute(
        "SELECT id, name, kind, definition, is_imported, revision, recount_before FROM shapes "
        "WHERE camera_id = ? AND is_active ORDER BY id",
        (camera_id,),
    )
    shapes = [
        StoredShape(shape_id, shape_name, _parse_geometry(shape_name, kind, definition, (width, height)), *flags)
        for shape_id, shape_name, kind, definition, *flags in rows
    ]
    return StoredCamera(camera_id, name, (width, height), next_track, shapes)


def require_camera(connection: Connection, name: str) -> StoredCamera:
    """Return the camera with this name, or raise `InputError`."""
    camera = read_camera(connection, name)
    if camera is None:
        raise InputError(f"The database has no trajectories of a camera named {name}.")
    return camera


def store_shapes(
    connection: Connection,
    name: str,
    shapes: Sequence[Line | Zone],
    frame_size: FrameSize,
    is_size_stated: bool = False,
) -> StoredCamera:
    """Make `shapes` the camera's active shapes, and mark the new and the edited ones for a recount.

    Args:
        frame_size: the size of the current frames, to which the coordinates of new and edited shapes refer. A shape
            with unchanged coordinates keeps the size on which it was drawn, so it follows a change of resolution.
        is_size_stated: whether all coordinates refer to `frame_size`, also the unchanged ones.

    Raises:
        InputError: if a new or edited shape lies outside the frame.
    """
    camera_id = ensure_camera(connection, name)
    connection.execute(
        "UPDATE cameras SET width = ?, height = ? WHERE id = ? AND width IS NULL", (*frame_size, camera_id)
    )
    _rename_shapes(connection, require_camera(connection, name), shapes, frame_size)
    camera = require_camera(connection, name)
    active_shapes = {shape.name: shape for shape in camera.shapes}
    definitions = dict(connection.execute("SELECT name, definition FROM shapes WHERE camera_id = ?", (camera_id,)))
    for shape in shapes:
        definition = {"points": shape.points.tolist(), "min_stay": getattr(shape, "min_stay", None)}
        previous = json.loads(definitions.get(shape.name) or "{}")
        is_unchanged = previous.get("points") == definition["points"] and not is_size_stated
        shape_size = previous["frame_size"] if is_unchanged else frame_size
        check_shapes_in_frame([shape], shape_size, name)
        kind = "line" if isinstance(shape, Line) else "zone"
        connection.execute(
            "INSERT INTO shapes (camera_id, name, kind, definition) VALUES (?, ?, ?, ?) "
            "ON CONFLICT (camera_id, name) DO UPDATE SET kind = excluded.kind, definition = excluded.definition "
            "WHERE definition IS NOT excluded.definition",
            (camera_id, shape.name, kind, json.dumps(definition | {"frame_size": shape_size})),
        )
        active_shape = active_shapes.pop(shape.name, None)
        if not (active_shape and _is_same(active_shape.geometry, scale_shape(shape, shape_size, camera.frame_size))):
            connection.execute(
                "UPDATE shapes SET is_active = 1, revision = revision + 1, recount_before = ? "
                "WHERE camera_id = ? AND name = ?",
                (camera.next_track, camera_id, shape.name),
            )
    connection.executemany(
        "UPDATE shapes SET is_active = 0 WHERE id = ?", [(shape.id,) for shape in active_shapes.values()]
    )
    return require_camera(connection, name)


def _rename_shapes(
    connection: Connection, camera: StoredCamera, shapes: Sequence[Line | Zone], frame_size: FrameSize
) -> None:
    """Give a removed shape's history to a new one with the same geometry, so that the totals do not hold it twice."""
    names = {shape.name for shape in shapes}
    for removed in (stored for stored in camera.shapes if stored.name not in names):
        for shape in shapes:
            is_same = _is_same(removed.geometry, scale_shape(shape, frame_size, camera.frame_size))
            query = "UPDATE OR IGNORE shapes SET name = ?, revision = revision + 1 WHERE id = ?"
            if is_same and connection.execute(query, (shape.name, removed.id)).rowcount:
                connection.execute(
                    "UPDATE totals SET revision = (SELECT max(revision) + 1 FROM totals) WHERE period = 'hour' "
                    "AND shape_id = ?",
                    (removed.id,),
                )
                break


def _parse_geometry(name: str, kind: str, definition: str, frame_size: FrameSize) -> Line | Zone:
    fields = json.loads(definition)
    points = np.array(fields["points"], np.float32)
    if kind == "line":
        return scale_shape(Line(name, points), fields["frame_size"], frame_size)
    return scale_shape(Zone(name, points, fields["min_stay"]), fields["frame_size"], frame_size)


def _is_same(first: Line | Zone, second: Line | Zone) -> bool:
    return (
        getattr(first, "min_stay", None) == getattr(second, "min_stay", None)
        and first.points.shape == second.points.shape
        and np.allclose(first.points, second.points, 0, SAME_POINT_TOLERANCE)
    )
