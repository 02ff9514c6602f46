"""Draw: lines and zones, recent paths, and the recount of a draft."""

from typing import Any

import numpy as np

from adaptdet_runtime.counting.events import count_trajectories
from adaptdet_runtime.counting.shapes import Line, Zone
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.storage.cameras import scale_shape
from adaptdet_runtime.web import paths
from adaptdet_runtime.web.api.request import ApiRequest, RouteTable
from adaptdet_runtime.web.history import DateRange

DRAWN_TRACK_COUNT = 150
SUGGESTION_TRACK_COUNT = 400
MAX_PREVIEW_WORK = 2_000_000  # Trajectory points times vertices, which bounds the time of a recount


def get_paths(request: ApiRequest) -> dict[str, Any]:
    status = request.get_camera()
    if status.frame_size is None:
        return {"paths": [], "suggestions": [], "weak_areas": []}
    recent = request.application.paths.get_paths(status.name, status.frame_size)
    points = paths.select_latest_tracks(recent.points, SUGGESTION_TRACK_COUNT)
    lines = paths.suggest_lines(points, status.frame_size, status.lines)
    events = count_trajectories(points, lines, [], status.frame_size)
    return {
        "paths": paths.list_paths(paths.select_latest_tracks(points, DRAWN_TRACK_COUNT)),
        "suggestions": [{"points": line.points.tolist(), **_count_directions(events[line.name])} for line in lines],
        "weak_areas": recent.weak_areas.tolist(),
    }


def preview_shape(request: ApiRequest) -> dict[str, Any]:
    """What the shape in the body would have counted over the latest stored tracks."""
    status = request.get_camera()
    shape = _parse_shape(request, "draft")
    if status.frame_size is None:
        return {"since": None}
    recent = request.application.paths.get_paths(status.name, status.frame_size)
    points = recent.points[-MAX_PREVIEW_WORK // len(shape.points) :]
    if not len(points):
        return {"since": None}
    start_time = float(points.seconds.min())
    preview: dict[str, Any] = {"since": DateRange.from_time(start_time, 1).format_time(start_time)}
    if isinstance(shape, Zone):
        events = count_trajectories(points, [], [shape], status.frame_size)[shape.name]
        dwells = events["dwell"][events["sign"] < 0]
        mean_dwell = round(float(dwells.mean()), 1) if len(dwells) else None
        return preview | {"visits": _count_directions(events)["in"], "mean_dwell": mean_dwell}
    if paths.intersects_areas(shape, recent.weak_areas):
        preview["warning"] = "This line runs through an area where the model often loses people. It may miss some."
    return preview | _count_directions(count_trajectories(points, [shape], [], status.frame_size)[shape.name])


def save_shape(request: ApiRequest) -> None:
    """Add a shape, or replace the one named in the query."""
    status = request.get_camera()
    shape = _parse_shape(request, request.get_name())
    if status.frame_size and ((shape.points.min(0) > status.frame_size).any() or (shape.points.max(0) < 0).any()):
        raise InputError(f"{shape.name} lies outside the camera's picture.")
    settings = request.application.configuration.get_camera(status.name)
    if settings and settings.frame_size and status.frame_size:  # The file's coordinates refer to its `frame_size`.
        shape = scale_shape(shape, status.frame_size, settings.frame_size)
    points = shape.points.round().astype(int)
    with request.application.configuration.edit_document() as document:
        if isinstance(shape, Line):
            document.set_shape(status.name, "line", shape.name, points.ravel().tolist(), request.query.get("name"))
            if request.body.get("is_entrance") is not None:
                document.set_entrance(status.name, shape.name, request.get_field("is_entrance", bool))
        else:
            value = {"points": points.tolist(), "min_stay": shape.min_stay} if shape.min_stay else points.tolist()
            document.set_shape(status.name, "zone", shape.name, value, request.query.get("name"))


def remove_shape(request: ApiRequest) -> None:
    with request.application.configuration.edit_document() as document:
        document.remove_shape(request.get_camera().name, request.query.get("name", ""))


def _parse_shape(request: ApiRequest, name: str) -> Line | Zone:
    kind = request.get_field("kind", str)
    points = request.get_field("points", list)
    if kind == "line":
        return Line.parse(name, points)
    if kind == "zone":
        return Zone.parse(name, points, request.get_field("min_stay", float, 0))
    raise InputError("`kind` must be line or zone.")


def _count_directions(events: np.ndarray) -> dict[str, int]:
    return {"in": int((events["sign"] > 0).sum()), "out": int((events["sign"] < 0).sum())}


ROUTES: RouteTable = [
    ("GET", "paths", get_paths),
    ("POST", "preview", preview_shape),
    ("POST", "shape", save_shape),
    ("PUT", "shape", save_shape),
    ("DELETE", "shape", remove_shape),
]
