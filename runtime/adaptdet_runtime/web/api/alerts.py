"""Alerts: rules, recent alerts and the webhook."""

from dataclasses import asdict
from datetime import datetime
from typing import Any

from adaptdet_runtime.alerts.webhook import parse_webhook_url, post_event
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.video.live import get_public_name
from adaptdet_runtime.web.api.request import ApiRequest, RouteTable

RECENT_ALERT_COUNT = 50


def get_alerts(request: ApiRequest) -> dict[str, Any]:
    settings = request.application.settings
    mqtt = request.service.mqtt
    events = request.service.history.read_events(kinds=["alert"], limit=RECENT_ALERT_COUNT, newest_first=True)
    return {
        "rules": [asdict(rule) for rule in settings.alerts],
        "recent": [event for _, event in events],
        "webhook": settings.webhook and get_public_name(settings.webhook),
        "webhook_error": request.application.webhook.error,
        "mqtt": mqtt
        and {"name": mqtt.name, "is_connected": mqtt.is_connected, "has_discovery": settings.home_assistant},
    }


def add_alert(request: ApiRequest) -> None:
    rule = request.get_field("rule", dict)
    items = [item for value in rule.values() for item in (value if isinstance(value, list) else [value])]
    if "<<" in rule or any(isinstance(item, list | dict) for item in items):
        raise InputError("`rule` must hold only the keys of an alert, with plain values.")
    with request.application.configuration.edit_document() as document:
        document.add_alert(request.get_name(), rule)


def remove_alert(request: ApiRequest) -> None:
    with request.application.configuration.edit_document() as document:
        document.remove_alert(request.query.get("name", ""))


def set_webhook(request: ApiRequest) -> None:
    with request.application.configuration.edit_document() as document:
        document.set_value("webhook", parse_webhook_url(request.body.get("url")))


def send_test_alert(request: ApiRequest) -> None:
    url = request.application.settings.webhook
    if url is None:
        raise InputError("No webhook is set.")
    now = datetime.now().astimezone().isoformat(timespec="milliseconds")
    post_event(url, {"event": "alert", "time": now, "name": "Test", "when": "test", "message": "A test from adaptdet."})


ROUTES: RouteTable = [
    ("GET", "alerts", get_alerts),
    ("POST", "alerts", add_alert),
    ("DELETE", "alerts", remove_alert),
    ("PUT", "webhook", set_webhook),
    ("POST", "webhook/test", send_test_alert),
]
