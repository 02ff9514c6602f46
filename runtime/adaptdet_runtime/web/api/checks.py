"""Check the counts. Every JSON handler returns the camera's open check and its results."""

from typing import Any

from starlette.responses import FileResponse

from adaptdet_runtime.web.api.request import ApiRequest, RouteTable


def get_checks(request: ApiRequest) -> dict[str, Any]:
    return request.application.checks.describe_checks(request.get_camera().name)


def start_check(request: ApiRequest) -> dict[str, Any]:
    seconds = request.get_field("seconds", float, 3600)
    request.application.checks.start_check(request.get_camera().name, request.get_field("line", str), seconds)
    return get_checks(request)


def stop_collecting(request: ApiRequest) -> dict[str, Any]:
    with request.application.checks.lock_check(request.get_camera().name) as check:
        check.stop_collecting()
    return get_checks(request)


def get_clip(request: ApiRequest) -> FileResponse:
    with request.application.checks.lock_check(request.get_camera().name) as check:
        return FileResponse(check.get_clip_path(request.query.get("id", "")), media_type="video/mp4")


def save_answer(request: ApiRequest) -> dict[str, Any]:
    with request.application.checks.lock_check(request.get_camera().name) as check:
        check.set_answer(*(request.get_field(key, int) for key in ("index", "in", "out")))
    return get_checks(request)


def finish_check(request: ApiRequest) -> dict[str, Any]:
    request.application.checks.finish_check(request.get_camera().name)
    return get_checks(request)


def cancel_check(request: ApiRequest) -> dict[str, Any]:
    request.application.checks.delete_check(request.get_camera().name)
    return get_checks(request)


ROUTES: RouteTable = [
    ("GET", "check", get_checks),
    ("POST", "check", start_check),
    ("DELETE", "check", cancel_check),
    ("POST", "check/stop", stop_collecting),
    ("GET", "check/clip", get_clip),
    ("PUT", "check/answer", save_answer),
    ("POST", "check/finish", finish_check),
]
