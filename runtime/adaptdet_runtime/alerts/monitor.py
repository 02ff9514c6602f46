"""Evaluate alert rules on a service's events and camera states."""

import logging
import math
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from adaptdet_runtime.alerts.rules import AlertRule
from adaptdet_runtime.counting.events import Event
from adaptdet_runtime.service.supervisor import Service
from adaptdet_runtime.storage.hours import format_time

POLL_SECONDS = 0.5
ALERT_TIMES_KEY = "alerts.last_times"

logger = logging.getLogger(__name__)


@dataclass
class _Episode:
    """An unbroken period in which a rule's condition holds."""

    start: float
    is_reported: bool = False


class RuleEvaluator:
    """A rule fires at most once per episode, and never within its cool-down. It has no clock of its own.

    Args:
        alert_times: the time of each rule's latest alert, by name. It is updated in place.
    """

    def __init__(self, rules: Sequence[AlertRule], alert_times: dict[str, float]) -> None:
        self.rules = rules
        self.alert_times = alert_times
        self._episodes: dict[AlertRule, _Episode] = {}

    def update(self, camera: str, now: float, occupancy: Mapping[str, int], is_away: bool) -> Iterator[AlertRule]:
        """Yield the rules that fire, given the camera's state from the Unix time `now` on."""
        for rule in self.rules:
            if rule.camera != camera:
                continue
            # An episode that ends now is still checked, since it lasted until now.
            if rule.is_met(now, occupancy, is_away):
                episode: _Episode | None = self._episodes.setdefault(rule, _Episode(now))
            else:
                episode = self._episodes.pop(rule, None)
            if episode is None or episode.is_reported or max(now - episode.start, 0) < rule.seconds:
                continue
            # The absolute value keeps a clock that was set back from silencing the rule.
            if abs(now - self.alert_times.get(rule.name, -math.inf)) >= rule.cooldown:
                episode.is_reported = True
                self.alert_times[rule.name] = now
                yield rule


class AlertMonitor:
    """Writes an `alert` event whenever a rule fires. A recording is evaluated by the times of its own events."""

    def __init__(self, service: Service, rules: Sequence[AlertRule]) -> None:
        self._service = service
        self.evaluator = RuleEvaluator(rules, service.database.get_value(ALERT_TIMES_KEY, {}))
        self._occupancy: dict[str, dict[str, int]] = {}
        self._cursor = max(
            (event_id for event_id, _ in service.history.read_events(limit=1, newest_first=True)), default=0
        )
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run_loop, name="alerts", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Evaluate the remaining events, and stop."""
        self._stop.set()
        self._thread.join()

    def _run_loop(self) -> None:
        is_stopping = False
        while not is_stopping:
            is_stopping = self._stop.wait(POLL_SECONDS)
            try:
                self._read_new_events()
                if self.evaluator.rules and not is_stopping:
                    self._poll_cameras()
            except OSError as error:
                logger.warning("An alert cannot be stored: %s.", error.strerror)

    def _read_new_events(self) -> None:
        while events := self._service.history.read_events(self._cursor):
            for event_id, event in events:
                self._cursor = event_id
                self._handle_event(event)

    def _handle_event(self, event: Event) -> None:
        if event["event"] not in ("enter", "leave", "heartbeat") or event.get("connected") is False:
            return
        occupancy = self._occupancy.setdefault(event["camera"], {})
        occupancy.update(event["occupancy"] if event["event"] == "heartbeat" else {event["name"]: event["occupancy"]})
        event_time = datetime.fromisoformat(event["time"]).timestamp() if event["time"] else event["seconds"]
        self._evaluate_rules(event["camera"], event_time, is_away=False)

    def _poll_cameras(self) -> None:
        """Time passes for a live camera even when it produces no event."""
        for name, status in self._service.get_statuses().items():
            if status.is_live or status.state == "failed":
                is_away = status.state not in ("running", "finished")
                self._occupancy[name] = {} if is_away else dict(status.occupancy)
                self._evaluate_rules(name, time.time(), is_away)

    def _evaluate_rules(self, camera: str, now: float, is_away: bool) -> None:
        occupancy = self._occupancy[camera]
        for rule in self.evaluator.update(camera, now, occupancy, is_away):
            fields: Event = {
                "time": format_time(now),
                "name": rule.name,
                "when": rule.when,
                "message": rule.format_message(),
            }
            if rule.zone is not None:
                fields["zone"] = rule.zone
            self._service.write_event(camera, "alert", fields)
            self._service.database.set_value(ALERT_TIMES_KEY, self.evaluator.alert_times)
