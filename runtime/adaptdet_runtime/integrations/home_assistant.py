"""Home Assistant sensors through MQTT discovery, with retained state and a last will."""

import hashlib
import json
import re
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from adaptdet_runtime import __version__
from adaptdet_runtime.service.supervisor import Service

DISCOVERY_PREFIX = "homeassistant"
UPDATE_SECONDS = 1.0
TOPICS_KEY = "home_assistant.topics"
# Not total_increasing: a recount may lower a total, which that class would read as a reset to zero.
TOTAL = {"state_class": "total", "unit_of_measurement": "people", "icon": "mdi:walk"}
MEASUREMENT = {"state_class": "measurement", "unit_of_measurement": "people", "icon": "mdi:account-multiple"}
CONNECTIVITY = {"device_class": "connectivity", "entity_category": "diagnostic"}


class Entity(NamedTuple):
    component: str
    device: tuple[str, str]  # The kind, "camera" or "group", and the name
    name: str
    options: dict[str, str]
    state: int | str | None  # None is "unknown".


class HomeAssistantPublisher:
    """Keeps the broker's retained messages equal to the service's state. Create it before the service runs."""

    def __init__(self, service: Service) -> None:
        assert service.mqtt
        self._service = service
        self._mqtt = service.mqtt
        self._availability_topic = f"{self._mqtt.prefix}/status"
        self._published: dict[str, str] = {}
        self._topics = set(service.database.get_value(TOPICS_KEY, []))  # May hold a retained message of ours
        self._connected = threading.Event()
        self._stop = threading.Event()
        self._mqtt.set_will(self._availability_topic, "offline")
        self._mqtt.add_connect_callback(self._connected.set)
        self._thread = threading.Thread(target=self._run_loop, name="home-assistant", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Publish the final state. The MQTT client publishes the will when it closes."""
        self._stop.set()
        self._thread.join()
        self._publish_changes()

    def _run_loop(self) -> None:
        while not self._stop.wait(UPDATE_SECONDS):
            with suppress(OSError):  # The database is unavailable. The next update tries again.
                self._publish_changes()

    def _publish_changes(self) -> None:
        if not self._mqtt.is_connected:
            return
        if self._connected.is_set():  # The broker may have lost its retained messages.
            self._connected.clear()
            self._published = {}
        messages = {self._availability_topic: "online"}
        for entity in list_entities(self._service):
            messages |= self._build_messages(entity)
        # An empty retained message deletes the entity of a removed camera, line or zone.
        for topic, payload in (dict.fromkeys(self._topics, "") | messages).items():
            if self._published.get(topic) != payload:
                self._mqtt.publish(topic, payload, retain=True)
        self._published = messages
        if self._topics != messages.keys():
            self._topics = set(messages)
            self._service.database.set_value(TOPICS_KEY, sorted(messages))

    def _build_messages(self, entity: Entity) -> dict[str, str]:
        """The discovery message and the state message, by topic."""
        prefix = self._mqtt.prefix
        object_id = make_identifier(prefix, *entity.device, entity.name)
        state_topic = f"{prefix}/state/{object_id}"
        config: dict[str, Any] = {
            "name": entity.name,
            "unique_id": object_id,
            "state_topic": state_topic,
            "availability_topic": self._availability_topic,
            "qos": 1,
            "device": {
                "identifiers": [make_identifier(prefix, *entity.device)],
                "name": entity.device[1],
                "manufacturer": "adaptdet",
                "model": "People counter",
                "sw_version": __version__,
            },
            "origin": {"name": "adaptdet", "sw_version": __version__},
        }
        discovery_topic = f"{DISCOVERY_PREFIX}/{entity.component}/adaptdet/{object_id}/config"
        return {discovery_topic: json.dumps(config | entity.options), state_topic: str(entity.state)}


def list_entities(service: Service) -> Iterator[Entity]:
    """One device per camera and per line group, with its sensors."""
    for camera, status in service.get_statuses().items():
        device = "camera", camera
        is_running = status.state == "running"
        totals = service.history.read_running_totals(camera)
        yield Entity("binary_sensor", device, "Connected", CONNECTIVITY, "ON" if is_running else "OFF")
        for line in status.lines:
            in_count, out_count, _ = totals.get(line.name, (0, 0, 0))
            yield Entity("sensor", device, f"{line.name} in", TOTAL, in_count)
            yield Entity("sensor", device, f"{line.name} out", TOTAL, out_count)
        for zone in status.zones:
            occupancy = status.occupancy.get(zone.name, 0) if is_running else None
            yield Entity("sensor", device, f"{zone.name} occupancy", MEASUREMENT, occupancy)
            yield Entity("sensor", device, f"{zone.name} visits", TOTAL, totals.get(zone.name, (0, 0, 0))[2])
    for group in service.groups:
        yield Entity("sensor", ("group", group.name), "Inside", MEASUREMENT, service.history.read_inside(group))


def make_identifier(*parts: str) -> str:
    """A stable id in [a-z0-9_], which discovery topics allow. The hash separates names with the same slug."""
    slug = re.sub(r"[^a-z0-9]+", "_", " ".join(parts).lower())[:80].strip("_")
    return f"{slug}_{hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:8]}"
