"""A service's state in Prometheus' text exposition format, version 0.0.4."""

import zlib
from collections.abc import Iterator

from adaptdet_runtime.counting.shapes import Line, Zone
from adaptdet_runtime.service.supervisor import Service

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
METRIC_HELP = {
    "adaptdet_camera_up": "Whether frames of the camera are being counted.",
    "adaptdet_camera_frames_per_second": "Frames processed per second.",
    "adaptdet_camera_people": "People tracked in the camera's view.",
    "adaptdet_line_crossings_total": "Crossings of the line, by direction.",
    "adaptdet_zone_visits_total": "Entries into the zone.",
    "adaptdet_zone_occupancy": "People in the zone.",
    "adaptdet_group_inside": "In minus out over the group's lines since its daily reset.",
}
LABEL_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def format_metrics(service: Service) -> str:
    """The body of /metrics."""
    families = {
        name: [f"# HELP {name} {text}", f"# TYPE {name} {'counter' if name.endswith('_total') else 'gauge'}"]
        for name, text in METRIC_HELP.items()
    }
    for name, labels, value in _collect_samples(service):
        label_text = ",".join(f'{key}="{text.translate(LABEL_ESCAPES)}"' for key, text in labels.items())
        families[name].append(f"{name}{{{label_text}}} {value}")
    return "".join(f"{line}\n" for lines in families.values() for line in lines)


def _collect_samples(service: Service) -> Iterator[tuple[str, dict[str, str], float]]:
    for camera, status in service.get_statuses().items():
        labels = {"camera": camera}
        yield "adaptdet_camera_up", labels, int(status.state == "running")
        yield "adaptdet_camera_frames_per_second", labels, status.fps
        yield "adaptdet_camera_people", labels, status.people
        for zone in status.zones:
            yield "adaptdet_zone_occupancy", labels | {"zone": zone.name}, status.occupancy.get(zone.name, 0)
        if status.is_recounting:
            continue
        totals = service.history.read_running_totals(camera)
        for line in status.lines:
            line_labels = labels | {"line": line.name, "geometry": _hash_geometry(line)}
            for direction, count in zip(("in", "out"), totals.get(line.name, (0, 0)), strict=False):
                yield "adaptdet_line_crossings_total", line_labels | {"direction": direction}, count
        for zone in status.zones:
            zone_labels = labels | {"zone": zone.name, "geometry": _hash_geometry(zone)}
            yield "adaptdet_zone_visits_total", zone_labels, totals.get(zone.name, (0, 0, 0))[2]
    for group in service.groups:
        yield "adaptdet_group_inside", {"group": group.name}, service.history.read_inside(group)


def _hash_geometry(shape: Line | Zone) -> str:
    """Editing a shape recounts its total. Prometheus would read a lower total as a reset, so it starts a new series."""
    return f"{zlib.crc32(repr((shape.points.tolist(), getattr(shape, 'min_stay', 0.0))).encode()):08x}"
