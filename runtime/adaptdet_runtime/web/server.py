"""The Starlette application, served by uvicorn on a thread beside the cameras'."""

import logging
import mimetypes
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from adaptdet_runtime.console import format_error
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.integrations import prometheus
from adaptdet_runtime.web.api import alerts, cameras, checks, history, shapes
from adaptdet_runtime.web.api.request import ApiRequest, Handler
from adaptdet_runtime.web.application import Application
from adaptdet_runtime.web.security import AccessMiddleware, AccessPolicy

STATIC_DIRECTORY = Path(__file__).parent / "static"
API_ROUTES = [route for module in (cameras, shapes, history, checks, alerts) for route in module.ROUTES]
MAX_CONNECTIONS = 256
SHUTDOWN_TIMEOUT_SECONDS = 3

logger = logging.getLogger(__name__)


@contextmanager
def start_server(application: Application, policy: AccessPolicy) -> Iterator[str]:
    """Serve until the block ends, and yield the page's URL.

    Raises:
        InputError: if the address cannot be bound.
    """
    is_ipv6 = ":" in policy.host
    try:
        listener = socket.create_server(
            (policy.host, policy.port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET
        )
    except OSError as error:
        raise InputError(
            f"The page cannot be served: {error.strerror}. Choose another with --web [HOST:]PORT."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Inherited by connections; saves 40 ms a response.
    config = uvicorn.Config(
        create_app(application, policy),
        http="h11",
        ws="none",
        loop="asyncio",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,  # X-Forwarded-For would let a local client evade the password lockout.
        server_header=False,
        limit_concurrency=MAX_CONNECTIONS,
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="web", daemon=True)
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(policy.host, policy.host)
    url = f"http://{f'[{host}]' if is_ipv6 else host}:{listener.getsockname()[1]}"
    with listener:
        thread.start()
        logger.info("The page is at %s", url)
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


def create_app(application: Application, policy: AccessPolicy) -> ASGIApp:
    """All routes, behind the access checks."""
    mimetypes.add_type("text/javascript", ".js")  # Windows may register text/plain, which browsers refuse for modules.

    def get_page(_: Request) -> Response:
        return FileResponse(STATIC_DIRECTORY / "index.html")

    def get_metrics(_: Request) -> Response:
        return Response(prometheus.format_metrics(application.service), media_type=prometheus.CONTENT_TYPE)

    routes = [
        Route("/", get_page),
        Route("/metrics", get_metrics),
        Mount("/static", StaticFiles(directory=STATIC_DIRECTORY)),
        *(_make_route(application, *route) for route in API_ROUTES),
    ]
    handlers = dict.fromkeys((HTTPException, InputError, OSError, ClientDisconnect), _make_error_response)
    return AccessMiddleware(Starlette(routes=routes, exception_handlers=handlers), policy)


def _make_route(application: Application, method: str, path: str, handler: Handler) -> Route:
    def build_response(request: Request, body: bytes) -> Response:
        result = handler(ApiRequest(application, request.query_params, body))
        return result if isinstance(result, Response) else JSONResponse(result or {})

    async def handle_request(request: Request) -> Response:
        return await run_in_threadpool(build_response, request, await request.body())

    return Route(f"/api/{path}", handle_request, methods=[method])


def _make_error_response(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code)
    if isinstance(error, OSError):
        return JSONResponse({"error": format_error(error)}, 500)
    return JSONResponse({"error": format_error(InputError(error))}, 400)
