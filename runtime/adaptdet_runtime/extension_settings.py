"""The config file's top-level keys `alerts`, `webhook`, `home_assistant` and `blur`."""

from dataclasses import dataclass, field

from adaptdet_runtime.alerts.rules import AlertRule, parse_rules
from adaptdet_runtime.alerts.webhook import parse_webhook_url
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.service.settings import Settings


@dataclass(frozen=True)
class ExtensionSettings:
    """docs/web.md describes the fields."""

    alerts: list[AlertRule]
    webhook: str | None = field(repr=False)
    home_assistant: bool
    blur: bool


def parse_extension_settings(settings: Settings) -> ExtensionSettings:
    """Validate `settings.extensions`.

    Raises:
        InputError: if a value is invalid.
    """
    values = settings.extensions
    # Off without the page, so that a subscriber of PREFIX/# that expects only events receives nothing else.
    flags = {"home_assistant": bool(settings.web and settings.mqtt), "blur": False}
    for key, default in flags.items():
        flags[key] = values.get(key, default)
        if not isinstance(flags[key], bool):
            raise InputError(f"{key} must be true or false.")
    if flags["home_assistant"] and not settings.mqtt:
        raise InputError("home_assistant needs `mqtt`, the URL of the broker that Home Assistant uses.")
    alerts = parse_rules(values.get("alerts"), settings.cameras, settings.camera_errors)
    return ExtensionSettings(alerts, parse_webhook_url(values.get("webhook")), **flags)
