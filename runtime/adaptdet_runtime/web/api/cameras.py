"""Set up and Watch: the status, cameras, frames and adaptation."""

import time
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from adaptdet_runtime import __version__
from adaptdet_runtime.detection.model import BUNDLED_MODEL_NAME, Model
from adaptdet_runtime.errors import check_range
from adaptdet_runtime.service.recording_reader import open_recording
from adaptdet_runtime.service.snapshot import Snapshot
from adaptdet_runtime.service.status import CameraStatus
from adaptdet_runtime.service.supervisor import Service
from adaptdet_runtime.video.live import get_public_name
from adaptdet_runtime.video.sources import is_live
from adaptdet_runtime.web.api.request import ApiRequest, RouteTable
from adaptdet_runtime.web.application import Application
from adaptdet_runtime.web.config_document import ENTRANCE_GROUP
from adaptdet_runtime.web.history import DateRange
from adaptdet_runtime.web.images import blur_boxes, encode_jpeg, limit_width, to_data_url

DEFAULT_FRAME_WIDTH = 1280
BLUR_THRESHOLD = 0.1


def get_status(request: ApiRequest) -> dict[str, Any]:
    application = request.application
    service = request.service
    inside_counts = {group.name: service.history.read_inside(group) for group in service.groups}
    return {
        "version": __version__,
        "time": datetime.now().astimezone().isoformat(timespec="seconds"),
        "blur": application.settings.blur,
        "can_adapt": application.adapt_command is not None,
        "cameras": [_describe_camera(application, status, inside_counts) for status in service.get_statuses().values()],
    }


def add_camera(request: ApiRequest) -> None:
    configuration = request.application.configuration
    values: dict[str, Any] = {"source": configuration.parse_source(request.get_field("source", str))}
    if request.get_field("loop", bool, False) and not is_live(values["source"]):
        values["loop"] = True
    with configuration.edit_document() as document:
        document.add_camera(request.get_name(), values)


def change_source(request: ApiRequest) -> None:
    configuration = request.application.configuration
    values: dict[str, Any] = {"source": configuration.parse_source(request.get_field("source", str))}
    if is_live(values["source"]):
        values["loop"] = None
    with configuration.edit_document() as document:
        document.update_camera(request.get_camera().name, values)


def remove_camera(request: ApiRequest) -> None:
    name = request.get_camera().name
    request.application.cancel_adaptation(name)
    with request.application.configuration.edit_document() as document:
        document.remove_camera(name)


def get_frame(request: ApiRequest) -> dict[str, Any]:
    """The latest frame with its tracks, encoded on request. If its id equals `previous`, only the id is returned."""
    status = request.get_camera()
    max_width = request.get_query_integer("width", DEFAULT_FRAME_WIDTH)
    check_range("width", max_width, 16)
    is_blurred = request.application.settings.blur or bool(request.get_query_integer("blur", 0))
    snapshot = request.service.get_snapshot(status.name)
    if snapshot is None and status.state != "finished":
        return {"id": None}
    frame_id = f"{snapshot.time if snapshot else status.since:.3f}-{max_width}-{is_blurred:d}"
    if frame_id == request.query.get("previous"):
        return {"id": frame_id}
    snapshot = snapshot or _read_first_frame(request.service, status.name)
    frame = snapshot.pixels.to_rgb()
    image = limit_width(frame, max_width)
    if is_blurred:
        blur_boxes(image, np.vstack([snapshot.boxes, snapshot.detections.boxes]) * image.shape[1] / frame.shape[1])
    boxes, anchors = (np.round(values).astype(int).tolist() for values in (snapshot.boxes, snapshot.anchors))
    return {
        "id": frame_id,
        "image": to_data_url(encode_jpeg(image), "image/jpeg"),
        "size": frame.shape[1::-1],
        "shift": [round(float(offset), 1) for offset in snapshot.shift],
        "tracks": [
            {"id": track, "box": box, "anchor": anchor}
            for track, box, anchor in zip(snapshot.ids.tolist(), boxes, anchors, strict=True)
        ],
    }


def start_adaptation(request: ApiRequest) -> None:
    request.application.start_adaptation(request.get_camera().name, request.get_field("seconds", float, 600))


def cancel_adaptation(request: ApiRequest) -> None:
    request.application.cancel_adaptation(request.get_camera().name)


def _read_first_frame(service: Service, camera: str) -> Snapshot:
    """A recording that was counted before this start is not decoded again, so the service has no frame of it."""
    settings = service.get_camera(camera)
    _, pixels = next(open_recording(settings)[0].iterate_frames())
    detections = Model.load(settings.model or BUNDLED_MODEL_NAME).detect(pixels.to_rgb(), threshold=BLUR_THRESHOLD)
    return Snapshot(camera, 0, 0, pixels, np.zeros((0, 4)), np.zeros(0), np.zeros((0, 2)), detections, (0, 0))


def _describe_camera(application: Application, status: CameraStatus, inside_counts: dict[str, int]) -> dict[str, Any]:
    """The counts are today's for a live camera, and those of all its footage for a recording."""
    service = application.service
    settings = application.configuration.get_camera(status.name)
    if status.is_live:
        today = DateRange.from_time(time.time(), 1)
        rows = service.history.read_totals(today.start, today.end, "day", status.name)
        totals = {row.name: (row.inward, row.outward, row.entered) for row in rows}
    else:
        totals = service.history.read_running_totals(status.name)
    groups = [group for group in service.groups if status.name in dict(group.lines)]
    entrances = [member for group in groups if group.name == ENTRANCE_GROUP for member in group.lines]
    source = settings.source[0] if settings else ""
    job = application.adaptations.get(status.name)
    return {
        "name": status.name,
        "source": get_public_name(source) if is_live(source) else Path(source).name,
        "is_live": status.is_live,
        "state": status.state,
        "error": status.reason,
        "size": status.frame_size,
        "fps": status.fps,
        "view": status.view,
        "is_recounting": status.is_recounting,
        "has_adapted_model": bool(settings and settings.model),
        "adaptation": job and {"is_running": job.is_running, "message": job.message, "progress": job.progress},
        "lines": [
            {
                "name": line.name,
                "points": line.points.tolist(),
                "is_entrance": (status.name, line.name) in entrances,
                **dict(zip(("in", "out"), totals.get(line.name, (0, 0)), strict=False)),
            }
            for line in status.lines
        ],
        "zones": [
            {
                "name": zone.name,
                "points": zone.points.tolist(),
                "min_stay": zone.min_stay,
                "occupancy": status.occupancy.get(zone.name, 0),
                "visits": totals.get(zone.name, (0, 0, 0))[2],
            }
            for zone in status.zones
        ],
        "groups": [{"name": group.name, "inside": inside_counts.get(group.name, 0)} for group in groups],
    }


ROUTES: RouteTable = [
    ("GET", "status", get_status),
    ("POST", "cameras", add_camera),
    ("PUT", "camera", change_source),
    ("DELETE", "camera", remove_camera),
    ("GET", "frame", get_frame),
    ("POST", "adaptation", start_adaptation),
    ("DELETE", "adaptation", cancel_adaptation),
]
