from datetime import datetime

import pytest

from adaptdet_runtime.alerts.monitor import RuleEvaluator
from adaptdet_runtime.alerts.rules import AlertRule, parse_rules
from adaptdet_runtime.counting.shapes import Zone
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.service.settings import CameraSettings

CAMERAS = [CameraSettings("door", ["camera:0"], None, zones=[Zone.parse("queue", "0,0 9,0 9,9")])]
QUEUE = {"when": "occupancy", "camera": "door", "zone": "queue", "more_than": 2}
NIGHT = {"when": "after_hours", "camera": "door", "zone": "queue", "hours": "08:00-18:00"}


def list_alert_times(values, occupancies):
    """`occupancies` maps a time to the zone's occupancy, or to None if the camera is away."""
    evaluator = RuleEvaluator(parse_rules({"rule": values}, CAMERAS), {})
    return [
        time
        for time, count in occupancies.items()
        for _ in evaluator.update("door", time, {"queue": count or 0}, count is None)
    ]


@pytest.mark.parametrize(
    ("occupancies", "expected"),
    [
        ({0: 2, 50: 2}, []),
        ({0: 3, 9: 2, 10: 3, 19: 3}, []),
        ({0: 3, 10: 3, 500: 4}, [10]),
        ({0: 3, 15: 0}, [15]),
        ({0: 3, 10: 3, 11: 0, 12: 3, 30: 3, 31: 0, 200: 0}, [10]),
        ({0: 3, 10: 3, 11: 0, 12: 3, 30: 3, 70: 3}, [10, 70]),
    ],
)
def test_occupancy_alert_respects_duration_and_cooldown(occupancies, expected):
    assert list_alert_times(QUEUE | {"seconds": 10, "cooldown": 60}, occupancies) == expected


def test_camera_away_alert_ignores_short_outage():
    assert list_alert_times({"when": "camera_away", "camera": "door"}, {0: None, 30: 0, 40: None, 100: None}) == [100]


def test_after_hours_alert_fires_for_person_who_stays_past_closing():
    noon, closing = (datetime(2027, 1, 4, hour).timestamp() for hour in (12, 18))
    assert list_alert_times(NIGHT, {noon: 1, closing - 1: 1, closing: 1}) == [closing]


@pytest.mark.parametrize(
    ("hours", "time", "expected"),
    [
        ("08:00-18:00", "2027-01-08T08:00", True),
        ("08:00-18:00", "2027-01-08T07:59", False),
        ("08:00-18:00", "2027-01-09T12:00", False),
        ("20:00-02:00", "2027-01-09T01:59", True),
        ("20:00-02:00", "2027-01-08T01:00", False),
        ("0:00-24:00", "2027-01-08T23:59", True),
    ],
)
def test_opening_hours_belong_to_their_first_day(hours, time, expected):
    rule = AlertRule("rule", "after_hours", "door", "queue", hours=hours, days=("fri",))
    assert rule.is_open(datetime.fromisoformat(time)) == expected


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"camera": "door"}, "needs `when`"),
        (QUEUE | {"cooldwn": 1}, "Did you mean cooldown"),
        (QUEUE | {"more_than": None}, "needs `more_than`"),
        (QUEUE | {"more_than": "4"}, "must be a number"),
        (QUEUE | {"seconds": float("nan")}, "at least 0"),
        (QUEUE | {"camera": "lobby"}, "camera lobby"),
        (QUEUE | {"zone": "till"}, "zone till"),
        (NIGHT | {"hours": "8 to 6"}, "08:00-18:00"),
        (NIGHT | {"days": ["someday"]}, "list of days"),
    ],
)
def test_invalid_rule_is_refused(values, message):
    with pytest.raises(InputError, match=message):
        parse_rules({"rule": values}, CAMERAS)
