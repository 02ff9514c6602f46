"""Attach alerts, the webhook, Home Assistant and the web page to a service, as its settings request."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from importlib.util import find_spec
from pathlib import Path

from adaptdet_runtime.alerts.monitor import AlertMonitor
from adaptdet_runtime.alerts.webhook import WebhookSender
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.extension_settings import parse_extension_settings
from adaptdet_runtime.integrations.home_assistant import HomeAssistantPublisher
from adaptdet_runtime.service.supervisor import Service

WEB_MODULES = ("starlette", "uvicorn", "ruamel")


@contextmanager
def attach_extensions(
    service: Service, password_file: Path | None = None, allowed_hosts: Sequence[str] = ()
) -> Iterator[str | None]:
    """Enter it before `service.run()`.

    Args:
        password_file: the value of --password-file.
        allowed_hosts: the values of --allow-host.

    Yields:
        The page's URL, or None if `service.settings.web` is not set.

    Raises:
        InputError: if a setting is invalid, the `web` extra is missing, or the page's address is in use.
    """
    settings = parse_extension_settings(service.settings)
    with ExitStack() as stack:
        webhook = stack.enter_context(closing(WebhookSender(service, settings.webhook)))
        alerts = stack.enter_context(closing(AlertMonitor(service, settings.alerts)))
        if settings.home_assistant:
            stack.enter_context(closing(HomeAssistantPublisher(service)))
        url = None
        if service.settings.web:
            if not all(map(find_spec, WEB_MODULES)):
                raise InputError('The web page needs the `web` extra: pip install "./runtime[web]".')
            from adaptdet_runtime.web.application import Application
            from adaptdet_runtime.web.security import AccessPolicy
            from adaptdet_runtime.web.server import start_server

            policy = AccessPolicy.from_options(service.settings.web, password_file, allowed_hosts)
            application = stack.enter_context(closing(Application(service, settings, alerts, webhook)))
            url = stack.enter_context(start_server(application, policy))
        yield url
