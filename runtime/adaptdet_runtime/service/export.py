"""`--export`: write stored totals or counts, or those of other lines and zones over the stored trajectories."""

import argparse
import json
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import groupby

import numpy as np

from adaptdet_runtime.counting.shapes import Line, Zone, check_unique_names
from adaptdet_runtime.errors import InputError, format_suggestion
from adaptdet_runtime.files import check_replaceable, replace_output
from adaptdet_runtime.outputs.totals_file import format_totals_csv, read_inside_values
from adaptdet_runtime.service.config_file import read_config
from adaptdet_runtime.service.settings import Settings
from adaptdet_runtime.service.values import parse_frame_size, parse_shape_arguments, parse_time
from adaptdet_runtime.storage.cameras import StoredCamera, check_shapes_in_frame, require_camera, scale_shape
from adaptdet_runtime.storage.database import Database
from adaptdet_runtime.storage.history import COUNT_KINDS, Count, History, TotalsRow, make_totals_row
from adaptdet_runtime.storage.hours import format_time, read_hours
from adaptdet_runtime.storage.recount import count_stored_tracks
from adaptdet_runtime.storage.totals import compute_hour_totals, compute_observed_seconds, merge_totals


def run_export(options: argparse.Namespace) -> None:
    """Carry out the export. The database is only read, so a service may be writing to it.

    Raises:
        InputError: if the options name no database or an unknown camera, or the file would be overwritten.
    """
    if options.source:
        raise InputError("--export reads the database and takes no SOURCE.")
    paths = {"events": options.events, "database": options.database}
    settings = read_config(options.config.expanduser(), False, **paths) if options.config else Settings([], **paths)
    if settings.database is None:
        raise InputError("--export needs --database, --events or --config.")
    is_printed = str(options.export) == "-"
    if not is_printed:
        check_replaceable(options.export)
    with closing(Database(settings.database, read_only=True)) as database:
        text = _format_export(database, settings, options)
    if is_printed:
        sys.stdout.write(text)
    else:
        with replace_output(options.export) as temporary:
            temporary.write_text(text, encoding="utf-8", newline="")


def _format_export(database: Database, settings: Settings, options: argparse.Namespace) -> str:
    history = History(database)
    cameras = history.list_cameras()
    if options.name and options.name not in cameras:
        raise InputError(
            f"{database.path} has no camera named {options.name}.{format_suggestion(options.name, cameras)}"
        )
    cameras = [options.name] if options.name else cameras
    start = parse_time(options.since).timestamp() if options.since else -math.inf
    end = parse_time(options.until).timestamp() if options.until else math.inf
    period = options.by or "hour"
    if options.line or options.zone:
        return _format_recount(database, cameras, options, start, end)
    if period == "event":
        keys = [(camera, name) for camera in cameras for name in history.read_running_totals(camera)]
        return _format_counts({key: history.read_counts(*key, start, end) for key in keys})
    with database.read() as connection:
        inside = read_inside_values(connection, settings.groups, start) if period == "hour" else None
    return format_totals_csv(history.read_totals(start, end, period, options.name), period, inside)


def _format_recount(
    database: Database, cameras: Sequence[str], options: argparse.Namespace, start: float, end: float
) -> str:
    if len(cameras) != 1:
        raise InputError(
            f"Give --name to choose the camera of the lines and zones: {', '.join(cameras) or 'there is none'}."
        )
    with database.read() as connection:
        camera = require_camera(connection, cameras[0])
    parsed = parse_shape_arguments(options.line, options.zone, options.min_stay)
    check_unique_names(**parsed)
    frame_size = parse_frame_size(options.frame_size) if options.frame_size else camera.frame_size
    shapes = sorted([*parsed["lines"], *parsed["zones"]], key=lambda shape: shape.name)
    check_shapes_in_frame(shapes, frame_size, camera.name)
    events = count_stored_tracks(
        database, camera, [scale_shape(shape, frame_size, camera.frame_size) for shape in shapes]
    )
    if options.by == "event":
        return _format_counts(
            {(camera.name, shape.name): _to_counts(events[shape.name], shape, start, end) for shape in shapes}
        )
    period = options.by or "hour"
    rows = [row for shape in shapes for row in _summarise(database, camera, shape, events[shape.name], period)]
    return format_totals_csv(
        sorted((row for row in rows if start <= row.start_time < end), key=lambda row: row.start_time), period
    )


def _summarise(
    database: Database, camera: StoredCamera, shape: Line | Zone, events: np.ndarray, period: str
) -> Iterator[TotalsRow]:
    events["dwell"] = events["dwell"].round(2)
    times = events["seconds"].copy()
    max_dwell = events["dwell"].max(initial=0)
    parts = []
    with database.read() as connection:
        for hour in read_hours(connection, -math.inf, math.inf):
            nearby_events = events[slice(*times.searchsorted([hour.start_time, hour.end_time + max_dwell]))]
            totals = compute_hour_totals(
                nearby_events, hour, compute_observed_seconds(connection, camera.id, hour), isinstance(shape, Zone)
            )
            if totals.observed_seconds or totals.positive_count or totals.negative_count:
                parts.append(
                    (
                        (hour.label, hour.start_time) if period == "hour" else (hour.day_label, hour.day_start_time),
                        totals,
                    )
                )
    for (label, start_time), group in groupby(parts, lambda part: part[0]):
        hour_totals = [totals for _, totals in group]
        totals = hour_totals[0] if period == "hour" else merge_totals(hour_totals)
        yield make_totals_row(label, camera.name, shape.name, _get_kind(shape), start_time, *totals[:-1])


def _to_counts(events: np.ndarray, shape: Line | Zone, start: float, end: float) -> list[Count]:
    rows = events[["seconds", "sign", "track", "dwell"]].tolist()
    kind = _get_kind(shape)
    return [
        Count(time, COUNT_KINDS[kind, sign], track, dwell) for time, sign, track, dwell in rows if start <= time < end
    ]


def _get_kind(shape: Line | Zone) -> str:
    return "zone" if isinstance(shape, Zone) else "line"


def _format_counts(counts: dict[tuple[str, str], list[Count]]) -> str:
    lines = []
    for count, camera, name in sorted((count, *key) for key, shape_counts in counts.items() for count in shape_counts):
        is_crossing = count.kind in ("in", "out")
        event = {"event": "cross" if is_crossing else count.kind, "camera": camera, "time": format_time(count.time)}
        fields = {"timestamp": round(count.time, 3), "name": name, "track": count.track}
        details = (
            {"direction": count.kind}
            if is_crossing
            else {"dwell": round(count.dwell, 2)}
            if count.kind == "leave"
            else {}
        )
        lines.append(f"{json.dumps(event | fields | details)}\n")
    return "".join(lines)
