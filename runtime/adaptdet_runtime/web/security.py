"""Access control for every route: host, origin, password, content type and body size. docs/web.md states the rules."""

import base64
import binascii
import hashlib
import hmac
import ipaddress
import os
import socket
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from adaptdet_runtime.errors import InputError
from adaptdet_runtime.web.arguments import PASSWORD_VARIABLE

MAX_BODY_BYTES = 65_536
MAX_URL_BYTES = 4096
MIN_PASSWORD_LENGTH = 8
MAX_PASSWORD_LENGTH = 1024
MAX_FAILURES = 5  # Wrong passwords from one client address before the lockout
LOCKOUT_SECONDS = 30
MAX_TRACKED_CLIENTS = 10_000
READ_METHODS = ("GET", "HEAD")
SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; media-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


@dataclass(frozen=True)
class AccessPolicy:
    """Where the server listens, and which requests it accepts."""

    host: str
    port: int
    password: str | None = field(default=None, repr=False)
    allowed_hosts: frozenset[str] = frozenset()

    @classmethod
    def from_options(cls, address: str, password_file: Path | None = None, allowed_hosts: Iterable[str] = ()) -> Self:
        """Validate the command-line options.

        Args:
            address: `[HOST:]PORT`. HOST defaults to 127.0.0.1, and port 0 selects a free port.
            password_file: overrides the environment variable.
            allowed_hosts: names accepted in the Host header, besides the machine's name and addresses.

        Raises:
            InputError: if `address` is malformed, or other machines could connect and there is no valid password.
        """
        host, _, port = address.rpartition(":")
        if not (port.isdecimal() and len(port) <= 5 and int(port) < 2**16):
            raise InputError(f"The page's address must be [HOST:]PORT, such as 0.0.0.0:8080, but is {address}.")
        host = host.strip("[]").lower() or "127.0.0.1"
        names = {_strip_port(name) for name in allowed_hosts}
        password = _read_password(password_file)
        if password is None and (names or not _is_loopback(host)):
            raise InputError(
                f"The page needs a password when other machines can open it. Set {PASSWORD_VARIABLE} or "
                "--password-file."
            )
        if not _is_loopback(host):
            machine_name = socket.gethostname().lower()
            names |= {machine_name, f"{machine_name}.local"}
        return cls(host, int(port), password, frozenset({host, *names}))


class AccessMiddleware:
    """Rejects a request by its headers alone, before any of its body is read, and adds `SECURITY_HEADERS`."""

    def __init__(self, app: ASGIApp, policy: AccessPolicy) -> None:
        self._app = app
        self._policy = policy
        self._failures: dict[str, tuple[int, float]] = {}  # Client address -> count, monotonic time of the latest

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                response_headers = MutableHeaders(scope=message)
                for name, value in SECURITY_HEADERS.items():
                    response_headers.setdefault(name, value)
            await send(message)

        headers = Headers(scope=scope)
        rejection = (
            self._check_host(scope, headers)
            or _check_origin(scope, headers)
            or self._check_password(scope, headers)
            or _check_body(scope, headers)
        )
        await (rejection or self._app)(scope, receive, send_with_headers)

    def _check_host(self, scope: Scope, headers: Headers) -> Response | None:
        """Stops DNS rebinding, in which a foreign site's name resolves to this server."""
        host = _strip_port(headers.get("host", ""))
        local_address = scope["server"][0].removeprefix("::ffff:")
        if host in self._policy.allowed_hosts or host == local_address or _is_loopback(host):
            return None
        return _reject(403, "The Host header does not name this server. Start it with --allow-host NAME to add one.")

    def _check_password(self, scope: Scope, headers: Headers) -> Response | None:
        if self._policy.password is None:
            return None
        client = scope["client"][0]
        failure_count, failed_at = self._failures.get(client, (0, 0.0))
        if time.monotonic() - failed_at >= LOCKOUT_SECONDS:
            failure_count = 0
        if failure_count >= MAX_FAILURES:
            message = f"Too many wrong passwords. Try again in {LOCKOUT_SECONDS} seconds."
            return _reject(429, message, {"Retry-After": str(LOCKOUT_SECONDS)})
        if "authorization" in headers:
            if _is_password_correct(headers["authorization"], self._policy.password):
                return None
            self._failures.pop(client, None)
            self._failures[client] = failure_count + 1, time.monotonic()
            if len(self._failures) > MAX_TRACKED_CLIENTS:
                del self._failures[next(iter(self._failures))]
        challenge = {"WWW-Authenticate": 'Basic realm="adaptdet", charset="UTF-8"'}
        return _reject(401, "The password is required. Any user name is accepted.", challenge)


def _check_origin(scope: Scope, headers: Headers) -> Response | None:
    """Another site may link to the page, but its scripts, forms and images get nothing."""
    host = headers.get("host", "")
    is_foreign_origin = headers.get("origin") not in (None, f"http://{host}", f"https://{host}")
    is_foreign_site = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
    is_page_navigation = scope["path"] == "/" and headers.get("sec-fetch-mode") == "navigate"
    if is_foreign_origin or (is_foreign_site and not is_page_navigation):
        return _reject(403, "Requests from another origin are refused.")
    return None


def _check_body(scope: Scope, headers: Headers) -> Response | None:
    if len(scope["raw_path"]) + len(scope["query_string"]) > MAX_URL_BYTES:
        return _reject(414, f"The URL must be at most {MAX_URL_BYTES} bytes.")
    if "transfer-encoding" in headers:
        return _reject(411, "A request body needs a Content-Length header.")
    if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:  # The HTTP parser has validated the digits.
        return _reject(413, f"The request body must be at most {MAX_BODY_BYTES} bytes.")
    media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
    if scope["method"] not in READ_METHODS and media_type != "application/json":
        return _reject(415, "A request that changes anything needs Content-Type: application/json.")
    return None


def _reject(status_code: int, message: str, headers: dict[str, str] | None = None) -> Response:
    """The connection is closed, so that the rest of the body is never read."""
    return JSONResponse({"error": message}, status_code, {"Connection": "close", **(headers or {})})


def _is_password_correct(authorization: str, password: str) -> bool:
    """Compares digests, so that the time taken depends on neither the content nor the length of `password`."""
    scheme, _, credentials = authorization.partition(" ")
    try:
        candidate = base64.b64decode(credentials.encode("latin-1"), validate=True).partition(b":")[2]
    except binascii.Error:
        return False
    is_equal = hmac.compare_digest(hashlib.sha256(candidate).digest(), hashlib.sha256(os.fsencode(password)).digest())
    return is_equal and scheme.lower() == "basic"


def _read_password(password_file: Path | None) -> str | None:
    if password_file:
        with password_file.expanduser().open("rb") as file:
            password = os.fsdecode(file.readline(MAX_PASSWORD_LENGTH + 1).rstrip(b"\r\n"))
    elif os.environ.get(PASSWORD_VARIABLE):
        password = os.environ[PASSWORD_VARIABLE]
    else:
        return None
    if not MIN_PASSWORD_LENGTH <= len(password) <= MAX_PASSWORD_LENGTH:
        raise InputError(f"The page's password must have {MIN_PASSWORD_LENGTH} to {MAX_PASSWORD_LENGTH} characters.")
    return password


def _strip_port(authority: str) -> str:
    host, separator, port = authority.rpartition(":")
    return (host if separator and port.isdecimal() else authority).strip("[]").lower()


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
