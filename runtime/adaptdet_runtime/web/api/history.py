"""History: series, the heat map and downloads."""

import time
from datetime import date
from typing import Any

from starlette.responses import Response

from adaptdet_runtime.errors import InputError
from adaptdet_runtime.outputs.totals_file import format_totals_csv
from adaptdet_runtime.web.api.request import ApiRequest, RouteTable
from adaptdet_runtime.web.history import DateRange, build_history, summarise_group
from adaptdet_runtime.web.images import encode_heat_map, to_data_url
from adaptdet_runtime.web.weekly_report import format_weekly_report

MAX_HOURLY_CSV_DAYS = 31


def get_history(request: ApiRequest) -> dict[str, Any]:
    service = request.service
    camera = request.get_camera().name
    dates = _parse_date_range(request)
    groups = [summarise_group(service, group, dates) for group in service.groups if camera in dict(group.lines)]
    return build_history(service, camera, dates) | {"groups": groups}


def get_heat_map(request: ApiRequest) -> dict[str, Any]:
    dates = _parse_date_range(request)
    person_seconds = request.service.history.read_heat_map(request.get_camera().name, dates.start, dates.end)
    return {"image": to_data_url(encode_heat_map(person_seconds), "image/png") if person_seconds.any() else None}


def download_csv(request: ApiRequest) -> Response:
    dates = _parse_date_range(request)
    interval = request.query.get("interval", "hour" if dates.day_count <= MAX_HOURLY_CSV_DAYS else "day")
    rows = request.service.history.read_totals(dates.start, dates.end, interval, request.get_camera().name)
    file_name = f"counts_{dates.dates[0]}_{dates.last_date}.csv"
    return _make_download(format_totals_csv(rows, interval), "text/csv", file_name)


def download_report(request: ApiRequest) -> Response:
    week = DateRange(_parse_date_range(request).last_date, 7)
    report = format_weekly_report(request.service, request.application.checks, week)
    return _make_download(report, "text/html", f"week_to_{week.last_date}.html")


def _parse_date_range(request: ApiRequest) -> DateRange:
    """Without `end`, the range ends today, or on a recording's last day."""
    day_count = request.get_query_integer("days", 1)
    if not request.query.get("end"):
        is_recording = "camera" in request.query and not request.get_camera().is_live
        last_time = request.service.history.get_last_time(request.query["camera"]) if is_recording else None
        return DateRange.from_time(time.time() if last_time is None else last_time, day_count)
    try:
        last_date = date.fromisoformat(request.query["end"])
    except ValueError:
        raise InputError("The query parameter `end` must be a date, such as 2027-01-31.") from None
    return DateRange(last_date, day_count)


def _make_download(text: str, media_type: str, file_name: str) -> Response:
    return Response(text, headers={"Content-Disposition": f'attachment; filename="{file_name}"'}, media_type=media_type)


ROUTES: RouteTable = [
    ("GET", "history", get_history),
    ("GET", "heatmap", get_heat_map),
    ("GET", "history.csv", download_csv),
    ("GET", "report.html", download_report),
]
