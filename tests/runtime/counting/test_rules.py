from itertools import pairwise

import cv2
import numpy as np
import pytest

from adaptdet_runtime import InputError, Line, Trajectories, Zone, count_trajectories
from adaptdet_runtime.counting import events as events_module
from adaptdet_runtime.counting.events import EventDetector
from adaptdet_runtime.counting.trajectories import POINT_DTYPE

SQUARE = "100,100 200,100 200,200 100,200"


def make_trajectory(path, track=1, step_seconds=1.0):
    records = np.zeros(len(path), POINT_DTYPE)
    records["track"] = track
    records["seconds"] = step_seconds * np.arange(len(path))
    records["frame"] = 10 * np.arange(len(path))
    records["x"], records["y"] = np.transpose(path)
    records["size"] = 50
    records["is_last"][-1] = True
    return Trajectories.from_records(records)


def count_signs(shape, path, frame_size=None, step_seconds=1.0):
    shapes = ([shape], []) if isinstance(shape, Line) else ([], [shape])
    trajectory = make_trajectory(path, step_seconds=step_seconds)
    return count_trajectories(trajectory, *shapes, frame_size)[shape.name]["sign"].tolist()


def make_random_walks(seed):
    rng = np.random.default_rng(seed)
    paths = [150 + rng.normal(0, rng.uniform(3, 40), (rng.integers(1, 40), 2)).cumsum(0) for _ in range(30)]
    return [make_trajectory(path, track) for track, path in enumerate(paths)]


@pytest.mark.parametrize(
    ("kind", "text", "cause"),
    [
        (Line, "1,2,3", "needs a name and its points"),
        (Line, "5,5,5,5", "same point"),
        (Line, "0.5,0,0.5,1", "in pixels"),
        (Line, "0,0,5," + "9" * 50, "beyond"),
        (Line, "1,2," * 300, "limit is 256"),
        (Zone, "0,0 5,5 9,9", "one line"),
    ],
)
def test_invalid_shapes_are_refused(kind, text, cause):
    with pytest.raises(InputError, match=cause):
        kind.parse("a", text)


def test_crossing_is_timed_at_first_frame_past_margin():
    events = count_trajectories(make_trajectory([(80, 50), (120, 50)]), [Line.parse("a", "100,0,100,200")])["a"]
    assert events[["frame", "sign"]].tolist() == [(7, 1)]
    assert events["seconds"] == pytest.approx([0.7])


def test_step_across_outage_crosses_no_line():
    assert not count_signs(Line.parse("a", "100,0,100,200"), [(80, 50), (120, 50)], step_seconds=60)


def test_polyline_counts_each_segment_but_not_its_opening():
    line = Line.parse("a", [[100, 100], [100, 200], [200, 200], [200, 100]])
    assert count_signs(line, [(50, 150), (150, 150), (250, 150)]) == [1, -1]
    assert count_signs(line, [(150, 50), (150, 150), (150, 250)]) == [-1]
    assert not count_signs(line, [(50, 150), (50, 50), (150, 50), (250, 50), (250, 150)])


def test_polyline_counts_path_through_sharp_vertex_once():
    assert count_signs(Line.parse("a", "100,0,150,200,200,0"), [(150, 260), (150, 205), (150, 100)]) == [1]


def test_shapes_on_border_extend_past_it():
    path = [(50, 320), (150, 320), (250, 320)]
    for shape, expected in [
        (Line.parse("a", "100,0,100,298"), [1]),
        (Zone.parse("a", "100,100 200,100 200,299 100,299"), [1, -1]),
        (Zone.parse("a", "100,299 200,299 200,295 100,295"), [1, -1]),
        (Line.parse("a", "100,0,100,250"), []),
        (Zone.parse("a", SQUARE), []),
    ]:
        assert count_signs(shape, path, (400, 300)) == expected
    assert count_signs(Zone.parse("a", "0,0 400,0 400,300 0,300"), [(-20, 320), (200, 150), (420, -9)], (400, 300)) == [
        1,
        -1,
    ]


def test_min_stay_drops_short_visits_and_keeps_entry_time():
    zone = Zone.parse("a", SQUARE, min_stay=3)
    assert not count_signs(zone, [(50, 150), (150, 150), (250, 150)])
    events = count_trajectories(make_trajectory([(50, 150), *[(150, 150)] * 4, (250, 150)]), zones=[zone])["a"]
    assert events["seconds"] == pytest.approx([0.6, 4.6])
    assert events["dwell"] == pytest.approx([0, 4])


@pytest.mark.parametrize("seed", range(5))
def test_zone_distances_equal_opencv(seed):
    rng = np.random.default_rng(seed)
    zone = Zone("a", rng.uniform(0, 300, (6, 2)).astype(np.float32))
    points = rng.uniform(0, 300, (100, 2)).astype(np.float32)
    expected = [cv2.pointPolygonTest(zone.points, point, True) for point in points.tolist()]
    assert zone.compute_distances(*points.T) == pytest.approx(expected, abs=1e-2)


@pytest.mark.parametrize("seed", range(5))
def test_net_crossings_equal_change_of_side(seed):
    line = Line.parse("a", "150,-9000,150,9000")
    for trajectory in make_random_walks(seed):
        signs = count_trajectories(trajectory, [line])["a"]["sign"]
        first, last = trajectory.x[[0, -1]] - 150
        assert (np.diff(signs) != 0).all()
        if min(abs(first), abs(last)) > 5:
            assert signs.sum() == (np.sign(last) - np.sign(first)) / 2


@pytest.mark.parametrize("seed", range(5))
def test_pieces_and_chunks_give_same_events(seed, monkeypatch):
    lines = [Line.parse("line", "150,50,140,150,190,220")]
    zones = [Zone.parse("zone", SQUARE), Zone.parse("queue", SQUARE, min_stay=2.5)]
    points = Trajectories.concatenate(make_random_walks(seed))
    points = points[np.argsort(points.seconds, kind="stable")]
    detector = EventDetector(lines, zones)
    limits = [0, *np.sort(np.random.default_rng(seed).integers(0, len(points), 40)), len(points)]
    live_events = [event for start, stop in pairwise(limits) for event in detector.update(points[start:stop])]
    monkeypatch.setattr(events_module, "CHUNK_POINT_COUNT", 50)
    for name, events in count_trajectories(points, lines, zones).items():
        actual = [(event["track"], event["seconds"], event["frame"]) for event in live_events if event["name"] == name]
        assert actual
        assert sorted(actual) == sorted(events[["track", "seconds", "frame"]].tolist())
        for track in np.unique(events["track"]) if name != "line" else ():
            entries, exits = events[events["track"] == track].reshape(-1, 2).T
            assert (entries["sign"] == 1).all()
            assert exits["dwell"] == pytest.approx(exits["seconds"] - entries["seconds"])
    assert detector.occupancy == {"zone": 0, "queue": 0}


def test_empty_history_has_no_events():
    assert not len(count_trajectories(Trajectories.concatenate([]), zones=[Zone.parse("a", SQUARE)])["a"])
