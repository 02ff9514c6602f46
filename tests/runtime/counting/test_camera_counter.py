import numpy as np
import pytest

from adaptdet_runtime import CameraCounter, InputError, Line, Trajectories, Zone, count_trajectories

FRAME_SIZE = 640, 480
DOOR = Line.parse("door", "320,0,320,480")
QUEUE = Zone.parse("queue", "220,200 420,200 420,400 220,400")
FRAME_RATES = 2, 7, 25


def make_box(x, y, height=100, aspect=0.4):
    return [x - aspect * height / 2, y - height, x + aspect * height / 2, y]


def make_walker(*waypoints, hidden=(0, 0), **shape):
    """Return a function from seconds to the boxes of someone who passes (seconds, x, y) waypoints."""
    times, x, y = np.transpose(waypoints)

    def get_boxes(seconds):
        if not times[0] <= seconds <= times[-1] or hidden[0] < seconds < hidden[1]:
            return []
        return [make_box(np.interp(seconds, times, x), np.interp(seconds, times, y), **shape)]

    return get_boxes


def detect_walkers(walkers, times, noise=1.0):
    """Return each frame's seconds and detections. Boxes are clipped, and found if 40% of them is in the frame."""
    rng = np.random.default_rng(0)
    frames = []
    for seconds in times.tolist():
        boxes = np.reshape([box for walker in walkers for box in walker(seconds)], (-1, 4))
        clipped = (boxes + rng.normal(0, noise, boxes.shape)).clip(0, FRAME_SIZE * 2)
        mask = (clipped[:, 2:] - clipped[:, :2]).prod(1) > 0.4 * (boxes[:, 2:] - boxes[:, :2]).prod(1)
        frames.append((seconds, (clipped[mask], np.full(mask.sum(), 0.9))))
    return frames


def run_counter(counter, frames, first_frame=0):
    return [
        counter.update(detections, seconds, frame, FRAME_SIZE)
        for frame, (seconds, detections) in enumerate(frames, first_frame)
    ]


def collect_events(results):
    return [event for result in results for event in result.events]


def count_walkers(walkers, lines=(), zones=(), fps=7, duration=12, **settings):
    counter = CameraCounter(lines, zones, **settings)
    frames = detect_walkers(walkers, np.arange(0, duration, 1 / fps))
    return collect_events([*run_counter(counter, frames), counter.flush()])


def get_kinds(events):
    return [event.get("direction", event["event"]) for event in events]


def make_random_frames(seed):
    rng = np.random.default_rng(seed)
    walkers = []
    for start in rng.uniform(0, 8, 6):
        positions = rng.uniform((220, 200), (420, 400)) + rng.normal(0, 90, (4, 2)).cumsum(0)
        positions[2] = positions[1]
        waypoints = np.column_stack([start + 3 * np.arange(4), positions])
        walkers.append(make_walker(*waypoints, hidden=start + np.sort(rng.uniform(0, 9, 2)) / 2))
    return detect_walkers(walkers, rng.uniform(0.05, 0.5, 70).cumsum())


@pytest.mark.parametrize("fps", FRAME_RATES)
def test_events_carry_their_time_and_come_within_two_seconds(fps):
    frames = detect_walkers([make_walker((0, 90, 300), (6, 570, 300))], np.arange(0, 8, 1 / fps))
    results = run_counter(CameraCounter([DOOR], [QUEUE]), frames)
    events = collect_events(results)
    assert get_kinds(events) == ["enter", "in", "leave"]
    assert [event["seconds"] for event in events] == pytest.approx([1.75, 3, 4.25], abs=1 / fps + 0.05)
    for (seconds, _), result in zip(frames, results, strict=True):
        for event in result.events:
            assert seconds - event["seconds"] <= 2
            assert event["seconds"] == pytest.approx(event["frame"] / fps)


@pytest.mark.parametrize("fps", FRAME_RATES)
@pytest.mark.parametrize(
    ("coordinates", "outside", "inside"),
    [
        ("15,0,15,480", (-60, 300), (200, 300)),
        ("625,480,625,0", (700, 300), (440, 300)),
        ("400,470,200,470", (300, 620), (300, 360)),
        ("200,50,400,50", (300, -20), (300, 240)),
    ],
    ids=["left", "right", "bottom", "top"],
)
def test_door_at_border_counts_both_directions(coordinates, outside, inside, fps):
    points = Line.parse("door", coordinates).points
    line = Line("door", points if outside[0] != inside[0] else points[::-1])
    walker = make_walker((1.2, *outside), (5, *inside), (6, *inside), (9.8, *outside))
    assert get_kinds(count_walkers([walker], [line], fps=fps)) == ["in", "out"]


@pytest.mark.parametrize("fps", FRAME_RATES)
def test_track_that_starts_or_ends_on_line_counts(fps):
    walkers = [make_walker((1, 320, 200), (4, 500, 200)), make_walker((5, 500, 400), (8, 320, 400))]
    assert get_kinds(count_walkers(walkers, [DOOR], fps=fps)) == ["in", "out"]


@pytest.mark.parametrize("fps", FRAME_RATES)
def test_occlusion_beyond_tracker_timeout_is_linked(fps):
    walker = make_walker((0, 70, 300), (10, 570, 300), hidden=(2.5, 7.5))
    events = count_walkers([walker], [DOOR], [QUEUE], fps)
    assert [(event["event"], event["track"]) for event in events] == [("enter", 1), ("cross", 1), ("leave", 1)]
    assert events[1]["seconds"] == pytest.approx(5.2, abs=0.5)


def test_unrelated_tracks_are_not_linked():
    walkers = [make_walker((0, 100, 150), (3, 250, 150)), make_walker((5, 400, 420), (8, 550, 420))]
    assert not count_walkers(walkers, [DOOR])


@pytest.mark.parametrize("fps", FRAME_RATES)
def test_dwell_survives_occlusion(fps):
    walker = make_walker((0, 150, 300), (2, 310, 300), (14, 310, 300), (16, 150, 300), hidden=(4, 11))
    events = count_walkers([walker], zones=[QUEUE], fps=fps, duration=17)
    assert get_kinds(events) == ["enter", "leave"]
    assert events[1]["dwell"] == pytest.approx(14.25, abs=0.5)


@pytest.mark.parametrize(("shape", "expected"), [(QUEUE, ["enter", "leave"]), (DOOR, [])])
def test_outage_keeps_visit_and_crosses_no_line(shape, expected):
    walker = make_walker((0, 310, 300), (10, 310, 300), (50, 332, 300), (70, 332, 300))
    counter = CameraCounter(*(([], [shape]) if shape is QUEUE else ([shape], [])))
    frames = detect_walkers([walker], np.concatenate([np.arange(0, 4, 0.2), np.arange(60, 64, 0.2)]))
    assert get_kinds(collect_events([*run_counter(counter, frames), counter.flush()])) == expected


def test_flicker_and_duplicate_are_not_counted():
    flicker = make_walker((1, 300, 300), (1.25, 300, 300))
    assert not count_walkers([flicker], zones=[QUEUE], fps=25, duration=4)
    walkers = [make_walker((0, 100, 300), (8, 540, 300)), make_walker((2, 210, 260), (6, 430, 260), height=55)]
    assert get_kinds(count_walkers(walkers, [DOOR], [QUEUE])) == ["enter", "in", "leave"]


def test_companions_are_counted_separately():
    walkers = [make_walker((0, 100, 300), (8, 540, 300)), make_walker((0, 120, 290), (8, 560, 290))]
    assert get_kinds(count_walkers(walkers, [DOOR])) == ["in", "in"]


def test_oscillation_on_line_counts_once():
    waypoints = [(2 + 1.5 * index, 320 + 15 * (-1) ** index, 300) for index in range(12)]
    walker = make_walker((0, 200, 300), *waypoints, (21, 440, 300))
    assert get_kinds(count_walkers([walker], [DOOR], duration=21)) == ["in"]


@pytest.mark.parametrize("fps", FRAME_RATES)
def test_hidden_feet_cross_no_line(fps):
    def get_boxes(seconds):
        return [[300, 200, 340, 260 if 3 < seconds < 9 else 300]]

    assert not count_walkers([get_boxes], [Line.parse("a", "200,280,440,280")], fps=fps)


def test_person_with_cut_off_feet_is_in_zone_at_border():
    counter = CameraCounter(zones=[Zone.parse("till", "200,300 440,300 440,479 200,479")])
    events = collect_events(
        run_counter(counter, detect_walkers([make_walker((0, 300, 520), (9, 300, 520))], np.arange(0, 4, 0.2)))
    )
    assert get_kinds(events) == ["enter"]
    assert counter.occupancy == {"till": 1}


def test_people_count_and_occupancy_exclude_lost_tracks():
    walkers = [make_walker((0, 250, 300), (9, 250, 300)), make_walker((0, 380, 300), (2, 380, 300))]
    counter = CameraCounter(zones=[QUEUE])
    run_counter(counter, detect_walkers(walkers, np.arange(0, 3.5, 0.2)))
    assert len(counter.tracker.alive) == 2
    assert counter.people_count == 1
    assert counter.occupancy == {"queue": 1}


@pytest.mark.parametrize(
    ("anchor", "aspect", "end_x", "expected"),
    [("auto", 0.4, 400, "feet"), ("auto", 1, 400, "centre"), ("auto", 1, 100, "feet"), ("feet", 1, 400, "feet")],
)
def test_anchor_follows_shape_of_walkers_unless_specified(anchor, aspect, end_x, expected):
    counter = CameraCounter(anchor=anchor)
    walker = make_walker((0, 100, 300), (4, end_x, 300), aspect=aspect)
    points = Trajectories.concatenate(
        [result.points for result in run_counter(counter, detect_walkers([walker], np.arange(0, 4, 0.2)))]
    )
    assert counter.anchor == expected
    assert [*points.y, counter.anchors[0, 1]] == pytest.approx(
        [300 if expected == "feet" else 250] * (len(points) + 1), abs=4
    )


def test_camera_shift_moves_lines_with_scene():
    counter = CameraCounter([DOOR])
    frames = detect_walkers([make_walker((0, 200, 300), (3, 350, 300))], np.arange(0, 3, 0.2))
    results = [counter.update(boxes, seconds, 0, FRAME_SIZE, shift=(60, 0)) for seconds, boxes in frames]
    assert not collect_events([*results, counter.flush()])


def test_stationary_person_is_stored_sparsely_and_incrementally():
    frames = detect_walkers([make_walker((0, 300, 300), (60, 300, 300))], np.arange(0, 60, 0.5), noise=0.5)
    points = Trajectories.concatenate([result.points for result in run_counter(CameraCounter(), frames)])
    assert 10 <= len(points) <= 14
    assert not points.is_last.any()


def test_backward_timestamp_ends_tracks():
    counter = CameraCounter(zones=[QUEUE])
    frames = detect_walkers([make_walker((0, 300, 300), (9, 300, 300))], np.arange(0, 3, 0.5))
    events = collect_events([*run_counter(counter, frames * 2), counter.flush()])
    assert [(event["event"], event["track"]) for event in events] == [
        ("enter", 1),
        ("leave", 1),
        ("enter", 2),
        ("leave", 2),
    ]


@pytest.mark.parametrize("seed", range(6))
def test_live_events_equal_recount(seed):
    zones = [QUEUE, Zone("slow", QUEUE.points, min_stay=2)]
    counter = CameraCounter([DOOR], zones)
    results = [*run_counter(counter, make_random_frames(seed)), counter.flush()]
    points = Trajectories.concatenate([result.points for result in results]).sort_by_track()
    assert (points.is_last == np.append(np.diff(points.track) > 0, True)).all()
    assert (np.diff(points.seconds)[~points.is_last[:-1]] >= 0).all()
    live_events = collect_events(results)
    assert live_events
    for name, events in count_trajectories(points, [DOOR], zones, FRAME_SIZE).items():
        actual = [(event["track"], event["seconds"], event["frame"]) for event in live_events if event["name"] == name]
        assert sorted(actual) == sorted(events[["track", "seconds", "frame"]].tolist())
        assert name == "door" or events["sign"].sum() == 0


@pytest.mark.parametrize("seed", range(4))
def test_restored_counter_continues_identically(seed):
    frames = make_random_frames(seed)
    stop = int(np.random.default_rng(seed).integers(0, 50))
    counter = CameraCounter([DOOR], [QUEUE])
    run_counter(counter, frames[:stop])
    restored = CameraCounter([DOOR], [QUEUE])
    restored.load_state(counter.save_state())
    expected, actual = ([*run_counter(copy, frames[stop:], stop), copy.flush()] for copy in (counter, restored))
    assert collect_events(actual) == collect_events(expected)
    assert [result.points.to_records().tolist() for result in actual] == [
        result.points.to_records().tolist() for result in expected
    ]


def test_invalid_input_is_refused():
    state = CameraCounter([DOOR]).save_state()
    with pytest.raises(InputError, match="other lines"):
        CameraCounter([Line.parse("door", "5,0,5,9")]).load_state(state)
    for damaged_state in (b"", b"text", state[:-40]):
        with pytest.raises(InputError, match="damaged"):
            CameraCounter([DOOR]).load_state(damaged_state)
    with pytest.raises(InputError, match="anchor"):
        CameraCounter(anchor="head")
    with pytest.raises(InputError, match="finite"):
        CameraCounter().update(([], []), float("nan"), 0, FRAME_SIZE)
    assert not CameraCounter().flush().events
