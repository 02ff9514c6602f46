"""POST stored alerts to a webhook, in order and with retries. The URL is a secret, so only its host is shown."""

import base64
import json
import logging
import re
import threading
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import unquote, urlsplit

from adaptdet_runtime import __version__
from adaptdet_runtime.counting.events import Event
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.service.supervisor import Service

TIMEOUT_SECONDS = 5.0
RETRY_DELAYS = (1, 2, 5, 15, 30, *[60] * 1440)  # Seconds, about one day in total
CURSOR_KEY = "alerts.webhook_cursor"

logger = logging.getLogger(__name__)


class DeliveryError(InputError):
    """The webhook did not accept a request. The message holds neither the URL nor the response body."""

    def __init__(self, message: str, is_retryable: bool) -> None:
        super().__init__(message)
        self.is_retryable = is_retryable


def parse_webhook_url(url: Any) -> str | None:
    """Return `url`, which may be None.

    Raises:
        InputError: if it is not an HTTP or HTTPS URL in printable ASCII.
    """
    if url is None:
        return None
    try:
        parts = urlsplit(str(url))
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not re.fullmatch(r"[!-~]+", url):
        raise InputError("webhook must be an http:// or https:// address. Percent-encode spaces and other symbols.")
    return url


def post_event(url: str, event: Event, event_id: int | None = None) -> None:
    """POST the event as JSON. Redirects are not followed.

    The body repeats `message` as `text`, which is the key that Slack and Mattermost display.

    Raises:
        DeliveryError: unless the status is 2xx.
    """
    parts = urlsplit(url)
    headers = {"Content-Type": "application/json", "User-Agent": f"adaptdet/{__version__}"}
    if parts.username:
        credentials = unquote(f"{parts.username}:{parts.password or ''}").encode()
        headers["Authorization"] = f"Basic {base64.b64encode(credentials).decode()}"
    body = json.dumps(event | {"id": event_id, "text": event["message"]})
    target = parts._replace(scheme="", netloc="", fragment="").geturl() or "/"
    connection_class = HTTPSConnection if parts.scheme == "https" else HTTPConnection
    try:
        with closing(connection_class(parts.netloc.rpartition("@")[2], timeout=TIMEOUT_SECONDS)) as connection:
            connection.request("POST", target if target.startswith("/") else f"/{target}", body, headers)
            status = connection.getresponse().status
    except (OSError, HTTPException, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or type(error).__name__
        raise DeliveryError(f"The webhook cannot be reached: {reason}.", is_retryable=True) from None
    if not 200 <= status < 300:
        raise DeliveryError(f"The webhook answered with status {status}.", status >= 500 or status in (408, 429))


class WebhookSender:
    """Delivers at least once. Its cursor is in the database, so delivery resumes after a restart."""

    def __init__(self, service: Service, url: str | None) -> None:
        self._service = service
        self.url = url
        self.error: str | None = None  # Of the latest attempt
        self._wakeup = threading.Event()
        self._is_closing = False
        self._cursor = service.database.get_value(CURSOR_KEY, 0)
        self._unsubscribe = service.subscribe_events(self._handle_event)
        self._thread = threading.Thread(target=self._run_loop, name="webhook", daemon=True)
        self._thread.start()

    def set_url(self, url: str | None) -> None:
        """Use another URL, and retry any pending alert at once."""
        if url != self.url:
            self.url = url
            self.error = None
            self._wakeup.set()

    def close(self) -> None:
        """Try the pending alerts once more, and stop."""
        self._unsubscribe()
        self._is_closing = True
        self._wakeup.set()
        self._thread.join(2 * TIMEOUT_SECONDS)

    def _handle_event(self, event: Event) -> None:
        if event["event"] == "alert":
            self._wakeup.set()

    def _run_loop(self) -> None:
        while True:
            is_last_pass = self._is_closing
            self._wakeup.clear()
            pending = self._service.history.read_events(self._cursor, ["alert"], limit=1)
            if pending:
                event_id, event = pending[0]
                if not self._deliver_event(event_id, event):
                    return
                self._cursor = event_id
                with suppress(OSError):  # On a full disk, the cursor in memory still advances.
                    self._service.database.set_value(CURSOR_KEY, event_id)
            elif is_last_pass:
                return
            elif not self._is_closing:
                self._wakeup.wait()

    def _deliver_event(self, event_id: int, event: Event) -> bool:
        """Returns False if the event is still pending because the sender is closing."""
        for delay in RETRY_DELAYS:
            self._wakeup.clear()
            try:
                if self.url:
                    post_event(self.url, event, event_id)
                self.error = None
                return True
            except DeliveryError as error:
                message = f"{error} The alert {'will be sent again' if error.is_retryable else 'was dropped'}."
                if message != self.error:
                    logger.warning("%s", message)
                self.error = message
                if not error.is_retryable:
                    return True
            if self._is_closing:
                return False
            self._wakeup.wait(delay)
        logger.warning("The alert %s was dropped after %d attempts.", event["name"], len(RETRY_DELAYS))
        return True
