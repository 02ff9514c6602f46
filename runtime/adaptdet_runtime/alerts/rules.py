"""The `alerts` section of the config file."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from adaptdet_runtime.errors import InputError, check_range, format_suggestion
from adaptdet_runtime.service.settings import CameraSettings

MAX_RULE_COUNT = 500
WEEKDAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
HOURS_PATTERN = re.compile(r"([01]?\d|2[0-3]):([0-5]\d) *- *([01]?\d|2[0-4]):([0-5]\d)")
REQUIRED_KEYS = {"occupancy": ("zone", "more_than"), "after_hours": ("zone", "hours"), "camera_away": ()}
DEFAULT_AWAY_SECONDS = 60


@dataclass(frozen=True)
class AlertRule:
    """A condition that raises an alert once it has held for `seconds`. The fields are the config file's keys."""

    name: str
    when: str  # A key of REQUIRED_KEYS
    camera: str
    zone: str | None = None
    more_than: int = 0
    hours: str = ""  # The opening hours, as "08:00-18:00". They may span midnight.
    days: tuple[str, ...] = WEEKDAYS  # On which the opening hours begin
    seconds: float = 0
    cooldown: float = 600

    def is_met(self, time: float, occupancy: Mapping[str, int], is_away: bool) -> bool:
        """Whether the condition holds at the Unix `time`, given the camera's state."""
        if self.zone is None:
            return is_away
        if self.when == "after_hours" and self.is_open(datetime.fromtimestamp(time)):
            return False
        return occupancy.get(self.zone, 0) > self.more_than

    def is_open(self, local_time: datetime) -> bool:
        """Whether `local_time` is within the opening hours. Equal opening and closing times mean 24 hours."""
        match = HOURS_PATTERN.fullmatch(self.hours)
        assert match
        opening, closing = (timedelta(hours=int(match[group]), minutes=int(match[group + 1])) for group in (1, 3))
        duration = (closing - opening) % timedelta(days=1) or timedelta(days=1)
        shifted = local_time - opening
        elapsed = timedelta(hours=shifted.hour, minutes=shifted.minute)
        return WEEKDAYS[shifted.weekday()] in self.days and elapsed < duration

    def format_message(self) -> str:
        """The alert as a sentence."""
        duration = f" for {self.seconds:g} seconds" if self.seconds else ""
        if self.when == "camera_away":
            return f"The camera {self.camera} has sent no picture{duration}."
        if self.when == "after_hours":
            return f"Someone is in {self.zone} ({self.camera}) outside the opening hours."
        return f"The number of people in {self.zone} ({self.camera}) has been above {self.more_than}{duration}."


def parse_rules(
    section: Any, cameras: Sequence[CameraSettings], unchecked_cameras: Collection[str] = ()
) -> list[AlertRule]:
    """Parse the value of `alerts`, which may be None.

    Args:
        unchecked_cameras: the names of cameras whose own settings are invalid. Rules for them are accepted.

    Raises:
        InputError: if a key or value is invalid, or a rule names a camera or zone that is not in `cameras`.
    """
    if section is None:
        return []
    if not isinstance(section, dict) or len(section) > MAX_RULE_COUNT:
        raise InputError(f"`alerts` must hold at most {MAX_RULE_COUNT} alerts, each under its name.")
    zone_names = {camera.name: [zone.name for zone in camera.zones] for camera in cameras}
    rules = [_parse_rule(name, values) for name, values in section.items()]
    for rule in rules:
        if rule.camera in unchecked_cameras:
            continue
        if rule.camera not in zone_names:
            raise InputError(f"The alert {rule.name} names the camera {rule.camera}, which does not exist.")
        if rule.zone is not None and rule.zone not in zone_names[rule.camera]:
            raise InputError(f"The alert {rule.name} names the zone {rule.zone}, which {rule.camera} does not have.")
    return rules


def _parse_rule(name: str, values: Any) -> AlertRule:
    if not isinstance(values, dict) or str(values.get("when")) not in REQUIRED_KEYS:
        raise InputError(f"The alert {name} needs `when`, which is one of {', '.join(REQUIRED_KEYS)}.")
    required_keys = ("when", "camera", *REQUIRED_KEYS[values["when"]])
    valid_keys = [*required_keys, "seconds", "cooldown"]
    if values["when"] == "after_hours":
        valid_keys.append("days")
    for key in values:
        if key not in valid_keys:
            raise InputError(f"The alert {name} has no setting {key}.{format_suggestion(key, valid_keys)}")
    for key in required_keys:
        if values.get(key) is None:
            raise InputError(f"The alert {name} needs `{key}`.")
    fields: dict[str, Any] = {"seconds": DEFAULT_AWAY_SECONDS} if values["when"] == "camera_away" else {}
    for key, value in values.items():
        fields[key] = _parse_value(key, value, f"`{key}` of the alert {name}")
    return AlertRule(name, **fields)


def _parse_value(key: str, value: Any, label: str) -> Any:
    if key in ("more_than", "seconds", "cooldown"):
        if type(value) not in (int, float):
            raise InputError(f"{label} must be a number.")
        check_range(label, min(value, 1e18), 0, 1e9)
        return value
    if key == "days":
        if not isinstance(value, list) or any(str(day).lower() not in WEEKDAYS for day in value):
            raise InputError(f"{label} must be a list of days from {', '.join(WEEKDAYS)}.")
        return tuple(day.lower() for day in value)
    if key == "hours" and not HOURS_PATTERN.fullmatch(str(value)):
        raise InputError(f'{label} must have the form "08:00-18:00".')
    return str(value)
