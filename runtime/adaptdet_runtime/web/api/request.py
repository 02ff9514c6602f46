"""A request's parameters, with validation."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from adaptdet_runtime.errors import InputError
from adaptdet_runtime.service.status import CameraStatus
from adaptdet_runtime.web.application import Application

MAX_NAME_LENGTH = 60
TYPE_NAMES = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}


class ApiRequest:
    """Its methods raise `InputError` for a missing or invalid parameter, and never repeat the value."""

    def __init__(self, application: Application, query: Mapping[str, str], body: bytes) -> None:
        self.application = application
        self.service = application.service
        self.query = query
        try:
            self.body = json.loads(body or b"{}", parse_float=_parse_number, parse_constant=_parse_number)
            json.dumps(self.body, ensure_ascii=False).encode()  # Raises on a lone surrogate.
        except (ValueError, RecursionError):
            self.body = None
        if not isinstance(self.body, dict):
            raise InputError("The request body must be a JSON object.")

    def get_camera(self) -> CameraStatus:
        """The status of the camera named in the query. An unknown name gives 404."""
        status = self.service.get_statuses().get(self.query.get("camera", ""))
        if status is None:
            raise HTTPException(404, "The query parameter `camera` must name a camera.")
        return status

    def get_query_integer(self, key: str, default: int) -> int:
        text = self.query.get(key, str(default))
        if not (text.isdecimal() and len(text) <= 9):
            raise InputError(f"The query parameter `{key}` must be a whole number.")
        return int(text)

    def get_field(self, key: str, expected_type: type, default: Any = None) -> Any:
        """A field of the body. It is required unless it has a `default`."""
        value = default if self.body.get(key) is None else self.body[key]
        is_number = type(value) is int and abs(value) < 2**53 and expected_type in (int, float)
        if not (is_number or (type(value) is expected_type and expected_type is not int)):
            raise InputError(f"`{key}` must be {TYPE_NAMES[expected_type]}.")
        return value

    def get_name(self) -> str:
        """The body's `name`, for a new camera, line, zone or alert."""
        name = self.get_field("name", str).strip()
        if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()) or name == "<<" or "${" in name:
            raise InputError(f"A name must be one line of 1 to {MAX_NAME_LENGTH} characters, without ${{.")
        return name


def _parse_number(text: str) -> float:
    if not math.isfinite(float(text)):
        raise ValueError("A number must be finite.")
    return float(text)


Handler = Callable[[ApiRequest], dict[str, Any] | Response | None]
RouteTable = list[tuple[str, str, Handler]]
