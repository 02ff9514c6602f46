import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from adaptdet_runtime import Counter, InputError, Line, Tracker, Zone
from adaptdet_runtime.tracking.tracker import Tracks

DOOR = Line.parse("door", "100,0,100,200")
QUEUE = Zone.parse("queue", "100,0 200,0 200,200 100,200")


def make_tracks(positions):
    boxes = np.array([[x - 10, y - 50, x + 10, y] for x, y in positions.values()], np.float32).reshape(-1, 4)
    return Tracks(boxes, np.ones(len(boxes)), np.array(list(positions), int), np.arange(len(boxes)))


def count_path(path, ids=None, shift=(0, 0)):
    counter = Counter([DOOR], [QUEUE])
    events = []
    for index, position in enumerate(path):
        track = ids[index] if ids else 1
        events += counter.update(make_tracks({track: position}), {track}, index / 2, shift)
    return events + counter.finish()


def get_directions(events):
    return [event["direction"] for event in events if event["event"] == "cross"]


def test_crossings_have_direction_and_count_only_between_ends():
    assert get_directions(count_path([(60, 100), (140, 100), (60, 100)])) == ["in", "out"]
    assert not get_directions(count_path([(60, 300), (140, 300), (140, 100)]))
    assert not get_directions(count_path([(60, 100), (115, 100)], shift=(20, 0)))


@given(st.lists(st.floats(91, 109), max_size=30))
def test_oscillation_on_line_counts_once(positions):
    assert get_directions(count_path([(60, 100), *((x, 100) for x in positions), (140, 100)])) == ["in"]


def test_visit_survives_broken_track():
    path = [(60, 100), *[(150, 100)] * 9, (260, 100)]
    assert [event for event in count_path(path, [1] * 5 + [2] * 6) if event["name"] == "queue"] == [
        {"event": "enter", "name": "queue", "track": 1, "occupancy": 1},
        {"event": "leave", "name": "queue", "track": 1, "dwell": 4.5, "occupancy": 0},
    ]


def test_track_that_reappears_after_takeover_starts_new_visit():
    counter = Counter([], [QUEUE])
    for seconds, positions in enumerate([{1: (150, 100)}, {2: (150, 100)}, {1: (130, 100), 2: (160, 100)}]):
        counter.update(make_tracks(positions), {1, 2}, seconds)
    assert counter.occupancy == {"queue": 2}
    assert [event["event"] for event in counter.finish()] == ["leave", "leave"]


def test_visit_ends_after_track_times_out():
    counter = Counter([], [QUEUE])
    counter.update(make_tracks({1: (150, 100)}), {1}, 0)
    events = [counter.update(make_tracks({}), set(), seconds) for seconds in (1, 2, 4)]
    assert [len(frame_events) for frame_events in events] == [0, 0, 1]


def test_documented_loop_counts_crossing_in_last_frame_without_finish():
    tracker = Tracker(frame_rate=10)
    counter = Counter([DOOR])
    for frame, x in enumerate(range(66, 107, 4)):
        events = counter.update(tracker.update(([[x - 10, 50, x + 10, 100]], [0.9])), tracker.alive, frame / 10)
    assert get_directions(events) == ["in"]


def test_invalid_settings_are_refused():
    with pytest.raises(InputError, match="anchor"):
        Counter(anchor="head")
    with pytest.raises(InputError, match="named door"):
        Counter([DOOR], [Zone("door", QUEUE.points)])
