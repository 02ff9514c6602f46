"""Publish the database's events to an MQTT broker in order, across any outage of the broker."""

import logging
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

from adaptdet_runtime.callbacks import Callbacks
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.storage.database import Database
from adaptdet_runtime.storage.event_log import LoggedEvent, read_last_event_id, read_logged_events

PORTS = {"mqtt": 1883, "mqtts": 8883}
CURSOR_KEY = "mqtt"
BATCH_SIZE = 20  # Messages in flight
CLOSE_TIMEOUT_SECONDS = 5.0

logger = logging.getLogger(__name__)


def escape_topic_level(name: str) -> str:
    """Return a name as one level of a topic, with no separator or wildcard."""
    return re.sub(r"[/+#]", "_", name)


class Publisher:
    """Publishes to PREFIX/CAMERA/EVENT with QoS 1, on its own thread.

    Args:
        url: mqtt://[USER:PASSWORD@]HOST[:PORT][/PREFIX], or mqtts:// for TLS. The prefix is "adaptdet" by default.

    Raises:
        InputError: if `url` has another form.
    """

    def __init__(self, url: str) -> None:
        from paho.mqtt.client import Client
        from paho.mqtt.enums import CallbackAPIVersion

        parts = _parse_url(url)
        port = parts.port or PORTS[parts.scheme]
        self.prefix = parts.path.strip("/") or "adaptdet"
        self.name = f"{parts.hostname}:{port}"
        self.last_id = 0  # Of the latest event that the broker has acknowledged
        self.wake_signal = threading.Event()
        self._stop_signal = threading.Event()
        self._is_reachable = True
        self._acknowledged_ids: set[int] = set()
        self._connect_callbacks = Callbacks()
        self._subscriptions: dict[str, Callbacks] = {}
        self._will: tuple[str, str | bytes] | None = None
        self._thread: threading.Thread | None = None
        self._client = Client(CallbackAPIVersion.VERSION2)
        if parts.username:
            self._client.username_pw_set(unquote(parts.username), parts.password and unquote(parts.password))
        if parts.scheme == "mqtts":
            self._client.tls_set()
        self._client.reconnect_delay_set(1, 8)
        self._client.on_connect = self._handle_connect
        self._client.on_connect_fail = lambda *_: self._report_failure("it does not answer")
        self._client.on_publish = lambda _client, _data, message_id, *_: self._acknowledged_ids.add(message_id)
        self._client.connect_async(str(parts.hostname), port, keepalive=20)

    @property
    def is_connected(self) -> bool:
        return self._client.is_connected()

    def set_will(self, topic: str, payload: str | bytes) -> None:
        """Set the retained message that is published when this process stops or is lost. Call it before `start`."""
        self._will = (topic, payload)
        self._client.will_set(topic, payload, qos=1, retain=True)

    def add_connect_callback(self, callback: Callable[[], object]) -> None:
        """Call `callback` on the network thread after every successful connection."""
        self._connect_callbacks.add(callback)

    def subscribe(self, topic: str, callback: Callable[[bytes], object]) -> None:
        """Call `callback` on the network thread with the payload of each message on `topic`."""
        callbacks = self._subscriptions.setdefault(topic, Callbacks())
        callbacks.add(callback)
        self._client.message_callback_add(topic, lambda _client, _data, message: callbacks.call(message.payload))
        self._client.subscribe(topic, 1)

    def publish(self, topic: str, payload: str | bytes, retain: bool = False) -> None:
        """Publish a message with QoS 1. It is dropped while there is no connection."""
        if self.is_connected:
            self._client.publish(topic, payload, qos=1, retain=retain)

    def attach(self, database: Database) -> None:
        """Find the first event to send. Events from before a database's first use of a broker are not sent."""
        self._database = database
        if database.get_value(CURSOR_KEY) is None:
            with database.read() as connection:
                database.set_value(CURSOR_KEY, read_last_event_id(connection))
        self.last_id = database.get_value(CURSOR_KEY)

    def start(self) -> None:
        """Connect, and send the events of the attached database."""
        self._thread = threading.Thread(target=self._send_events, daemon=True)
        self._client.loop_start()
        self._thread.start()

    def close(self) -> None:
        """Disconnect, once the last events are sent or `CLOSE_TIMEOUT_SECONDS` have passed."""
        if self._thread is None:
            return
        deadline = time.monotonic() + CLOSE_TIMEOUT_SECONDS
        self.wake_signal.set()
        while self._read_batch() and time.monotonic() < deadline and self._is_reachable:
            time.sleep(0.02)
        self._stop_signal.set()
        self.wake_signal.set()
        self._thread.join()
        if self._read_batch():
            logger.warning(
                "Some events have not reached the broker at %s. With --events, the next start sends them.", self.name
            )
        if self._will and self.is_connected:  # The broker discards the will at a clean disconnection.
            with suppress(RuntimeError, ValueError):
                self._client.publish(*self._will, qos=1, retain=True).wait_for_publish(1.0)
        self._client.disconnect()
        self._client.loop_stop()

    def _handle_connect(self, _client: Any, _data: Any, _flags: Any, reason: Any, _properties: Any) -> None:
        if reason.is_failure:
            self._report_failure(str(reason))
            return
        self._is_reachable = True
        for topic in list(self._subscriptions):
            self._client.subscribe(topic, 1)
        self._connect_callbacks.call()
        self.wake_signal.set()

    def _report_failure(self, reason: str) -> None:
        if self._is_reachable:
            logger.warning("The broker at %s cannot be reached: %s. Events wait for it.", self.name, reason)
        self._is_reachable = False

    def _read_batch(self) -> list[LoggedEvent]:
        with self._database.read() as connection:
            return read_logged_events(connection, self.last_id, BATCH_SIZE)

    def _send_events(self) -> None:
        while not self._stop_signal.is_set():
            self.wake_signal.clear()
            with suppress(OSError):  # While the disk fails, `last_id` is still known in memory.
                events = self._read_batch() if self.is_connected else []
                if events and self._send_batch(events):
                    self.last_id = events[-1].id
                    self._database.set_value(CURSOR_KEY, self.last_id)
                    continue
            self.wake_signal.wait(0 if self._stop_signal.is_set() else 0.5)

    def _send_batch(self, events: list[LoggedEvent]) -> bool:
        """Return whether the broker acknowledged all events before a stop. The client resends after a reconnection."""
        self._acknowledged_ids.clear()
        topics = (
            f"{self.prefix}/{escape_topic_level(event.camera)}/{escape_topic_level(event.kind)}" for event in events
        )
        message_ids = [
            self._client.publish(topic, event.line, qos=1).mid for topic, event in zip(topics, events, strict=True)
        ]
        while not all(message_id in self._acknowledged_ids for message_id in message_ids):
            if self._stop_signal.wait(0.002 if self.is_connected else 0.1):
                return False
        return True


def _parse_url(url: str) -> SplitResult:
    with suppress(ValueError):
        parts = urlsplit(url)
        is_plain = not (parts.fragment or re.search(r"[@+#?]", parts.path + parts.query))
        if parts.hostname and parts.scheme in PORTS and parts.port != 0 and is_plain:
            return parts
    raise InputError("--mqtt takes mqtt:// or mqtts://, and then HOST[:PORT][/PREFIX]. Percent-encode a password.")
