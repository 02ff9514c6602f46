import shutil
import threading
from collections import Counter
from datetime import datetime
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from stub_scene import (
    DOOR,
    HALL,
    draw_frames,
    read_counts,
    read_events,
    read_rows,
    run_watch,
    sum_column,
    write_segments,
    write_video,
)

pytestmark = pytest.mark.usefixtures("stub_detector", "set_timezone")
IMAGES, DIRECTIONS = draw_frames(seconds=14)
START = datetime(2027, 1, 31, 9, 30)


@pytest.fixture
def events(tmp_path):
    return tmp_path / "events.jsonl"


def count_files(events, *arguments):
    run_watch(*arguments, "--name", "shop", *DOOR, *HALL, "--events", events)


def count_crossings(events):
    return sum_column(events, "in") + sum_column(events, "out")


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (0, 2, 1)])
@pytest.mark.parametrize("boundaries", [(0, 20, 35), (0, 18, 37)], ids=["exact names", "rounded names"])
def test_separate_runs_on_segments_count_each_visit_once(order, boundaries, events, tmp_path):
    segments = write_segments(tmp_path, IMAGES, START, boundaries)
    for index in order:
        count_files(events, segments[index])
    visit_count = len(DIRECTIONS)
    expected = {"door": (DIRECTIONS.count("in"), DIRECTIONS.count("out"), 0), "hall": (0, 0, visit_count)}
    assert {name: counts for (_, name), counts in read_counts(events).items()} == expected
    reported = Counter(
        event.get("direction", event["event"]) for event in read_events(events, "cross", "enter", "leave")
    )
    reported.subtract(event["retracts"] for event in read_events(events, "retract"))
    assert +reported == Counter(DIRECTIONS) + Counter(enter=visit_count, leave=visit_count)


def test_regrouped_footage_is_counted_once(events, tmp_path):
    count_files(events, *write_segments(tmp_path / "parts", IMAGES, START, (0, 20, 45))[:2])
    count_files(events, *write_segments(tmp_path / "whole", IMAGES, START, (0,)))
    assert count_crossings(events) == len(DIRECTIONS)
    assert sum_column(events, "observed_seconds", "door") == 14


@pytest.mark.parametrize("name", ["a.mp4", "a_20270131_093000.mp4"])
def test_renamed_file_keeps_its_camera_and_is_not_counted_again(name, events, tmp_path, set_timezone):
    file = write_video(tmp_path / name, IMAGES)
    run_watch(file, *DOOR, "--events", events)
    first_lines = events.read_text()
    set_timezone("IST-5:30")
    for other in (file, shutil.copy(file, tmp_path / "copy.mp4")):
        run_watch(other, *DOOR, "--inside", "shop=door", "--events", events)
    run_watch(file, *DOOR, "--fps", "2", "--tracks", tmp_path / "tracks.txt", "--events", events)
    assert events.read_text() == first_lines
    assert count_crossings(events) == len(DIRECTIONS)


def test_different_files_with_no_clock_all_count_although_one_was_interrupted(events, tmp_path):
    other_images, other_directions = draw_frames(1, seconds=14)
    first = write_video(tmp_path / "first/clip.mp4", IMAGES)
    count_files(events, first, "--frames", "1:20")
    count_files(events, write_video(tmp_path / "second/clip.mp4", other_images))
    count_files(events, first)
    assert count_crossings(events) == len(DIRECTIONS) + len(other_directions)
    assert {event["time"] for event in read_events(events, "cross")} == {None}


def test_growing_file_adds_only_its_new_frames(events, tmp_path):
    data = write_video(tmp_path / "whole.ts", IMAGES, size=(640, 480), g="1", qp="0").read_bytes()
    assert len(data) > 160_000
    for size in (len(data) // 2 // 188 * 188, len(data)):
        (tmp_path / "live.ts").write_bytes(data[:size])
        count_files(events, tmp_path / "live.ts", "--frame-size", "240x180")
    assert count_crossings(events) == len(DIRECTIONS)
    assert sum_column(events, "observed_seconds", "door") == pytest.approx(14, abs=0.21)


def test_files_with_one_metadata_time_all_count(events, tmp_path):
    metadata = {"creation_time": "2027-01-31T09:30:00Z"}
    files = [write_video(tmp_path / f"{first}.mp4", IMAGES[first : first + 35], metadata=metadata) for first in (0, 35)]
    for _ in range(2):
        count_files(events, *files)
        assert count_crossings(events) == len(DIRECTIONS)


def test_repeated_hour_at_the_end_of_daylight_saving_time_has_two_rows(events, tmp_path, set_timezone):
    set_timezone("CET-1CEST,M3.5.0,M10.5.0/3")
    other_images, other_directions = draw_frames(1, seconds=14)
    files = [
        write_video(tmp_path / f"{index}/20271031_023000.mp4", images)
        for index, images in enumerate((IMAGES, other_images))
    ]
    for _ in range(2):
        count_files(events, *files)
    rows = [(row["hour"], int(row["entered"])) for row in read_rows(events) if row["name"] == "hall"]
    assert rows == [("2027-10-31T02:00+02:00", len(DIRECTIONS)), ("2027-10-31T02:00+01:00", len(other_directions))]


def test_hours_do_not_overlap_after_a_change_of_time_zone(events, tmp_path, set_timezone):
    count_files(events, write_video(tmp_path / "a.mp4", IMAGES), "--start-time", "2027-01-31T09:40:00Z")
    set_timezone("IST-5:30")
    count_files(events, write_video(tmp_path / "b.mp4", IMAGES, qp="12"), "--start-time", "2027-01-31T10:10:00Z")
    assert count_crossings(events) == 2 * len(DIRECTIONS)
    assert {row["hour"] for row in read_rows(events)} == {"2027-01-31T09:00+00:00", "2027-01-31T15:00+05:30"}


def test_frame_ranges_keep_the_numbers_and_add_up_to_the_whole(events, tmp_path):
    file = write_video(tmp_path / "a.mp4", IMAGES)
    count_files(tmp_path / "whole.jsonl", file, "--start-time", "2027-01-31T09:30")
    for frames in ("41:", ":20", "15:45"):
        count_files(events, file, "--start-time", "2027-01-31T09:30", "--frames", frames)
    assert read_events(events, "heartbeat")[0]["frame"] == 41
    assert read_events(events, "heartbeat")[0]["time"] == "2027-01-31T09:30:08.000+00:00"
    assert read_counts(events) == read_counts(tmp_path / "whole.jsonl")


def test_lines_follow_a_change_of_resolution(events, tmp_path):
    count_files(events, write_video(tmp_path / "20270131_090000.mp4", IMAGES))
    count_files(events, write_video(tmp_path / "20270131_100000.mp4", IMAGES, size=(480, 360)))
    first, second = (
        [event["seconds"] for event in read_events(events, "cross") if f"T{hour}" in event["time"]]
        for hour in ("09", "10")
    )
    assert len(first) == len(DIRECTIONS)
    assert second == pytest.approx(first, abs=0.1)


def test_files_counted_under_their_own_names_are_not_counted_again_together(events, tmp_path):
    segments = write_segments(tmp_path, IMAGES, START, (0, 10, 20))
    for files, shapes in ((segments[:1], DOOR), (segments[2:], HALL), (segments, DOOR)):
        run_watch(*files, *shapes, "--events", events)
    assert sum_column(events, "observed_seconds") == 14


def test_overlapping_files_of_one_recorder_are_one_camera_without_a_name(events, tmp_path):
    run_watch(write_video(tmp_path / "gate_20270131_093000.mp4", IMAGES[:50]), *DOOR, "--events", events)
    run_watch(write_video(tmp_path / "gate_20270131_093002.mp4", IMAGES[10:]), *DOOR, "--events", events)
    assert count_crossings(events) == len(DIRECTIONS)


def test_undated_file_with_the_same_name_and_other_shapes_is_refused(events, tmp_path, capsys):
    run_watch(write_video(tmp_path / "front/a.mp4", IMAGES[:20]), *DOOR, "--events", events)
    with pytest.raises(SystemExit, match="2"):
        run_watch(write_video(tmp_path / "back/a.mp4", IMAGES[20:40]), *HALL, "--events", events)
    assert "Give --name" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "line", "expected_camera"),
    [
        ("20270131_093000", DOOR, "20270131_093000~2"),
        ("20270131_093000", ("--line", "door=119,0,119,180"), "20270131_093000~2"),
        ("20270131_093002", DOOR, "20270131_093002"),
        ("20270131_092955", DOOR, "20270131_092955"),
    ],
)
def test_different_footage_of_the_same_time_is_another_camera(name, line, expected_camera, events, tmp_path):
    other_images, other_directions = draw_frames(1, seconds=14)
    first = write_video(tmp_path / "a/20270131_093000.mp4", IMAGES)
    second = write_video(tmp_path / f"b/{name}.mp4", other_images)
    for _ in range(2):
        run_watch(first, *DOOR, "--events", events)
        run_watch(second, *line, "--events", events)
    counts = {
        row["camera"]: int(row["in"]) + int(row["out"]) for row in read_rows(events) if row["camera"] == first.stem
    }
    assert counts == {first.stem: len(DIRECTIONS)}
    assert count_crossings(events) == len(DIRECTIONS) + len(other_directions)
    assert {row["camera"] for row in read_rows(events)} == {first.stem, expected_camera}


def test_later_files_join_the_camera_with_their_view(events, tmp_path):
    for minute, directories in ((30, "ab"), (31, "ba")):
        for directory in directories:
            images = IMAGES[minute - 30 : 30].clip(90 if directory == "b" else 0)
            run_watch(
                write_video(tmp_path / f"{directory}/20270131_09{minute}00.mp4", images), *DOOR, "--events", events
            )
    heartbeats = [event for event in read_events(events, "heartbeat") if event["frame"] == 1]
    assert [event["camera"].endswith("~2") for event in heartbeats] == [False, True, True, False]


def test_reencoded_footage_is_counted_once_without_a_name(events, tmp_path):
    images, directions = draw_frames(seconds=14, fps=10)
    run_watch(write_video(tmp_path / "a/20270131_093000.mp4", images, 10), *DOOR, "--events", events)
    copy = write_video(tmp_path / "b/20270131_093001.mp4", images[15::2], 5, (480, 360), qp="35")
    run_watch(copy, *DOOR, "--events", events)
    assert count_crossings(events) == len(directions)
    assert len(read_rows(events)) == 1


def test_different_footage_of_the_same_time_in_one_recording_is_refused(events, tmp_path, capsys):
    first = write_video(tmp_path / "20270131_093000.mp4", IMAGES)
    second = write_video(tmp_path / "20270131_093002.mp4", draw_frames(1, seconds=14)[0])
    with pytest.raises(SystemExit, match="2"):
        run_watch(first, second, *DOOR, "--events", events)
    assert "Run each camera separately" in capsys.readouterr().err


@pytest.mark.parametrize("name_option", [(), ("--name", "shop")])
def test_counted_file_is_not_counted_at_another_time(name_option, events, tmp_path, capsys):
    file = write_video(tmp_path / "20270131_093000.mp4", IMAGES)
    arguments = (*name_option, *DOOR, "--events", events)
    run_watch(file, *arguments)
    expected_rows = read_rows(events)
    with pytest.raises(SystemExit, match="2"):
        run_watch(file, *arguments, *HALL, "--start-time", "2027-01-31T11:00")
    assert "Omit --start-time" in capsys.readouterr().err
    assert read_rows(events) == expected_rows
    assert count_crossings(events) == len(DIRECTIONS)


def test_file_counted_with_a_start_time_is_not_counted_again_without_it(events, tmp_path):
    file = write_video(tmp_path / "20270131_093000.mp4", IMAGES)
    count_files(events, file, "--start-time", "2027-01-31T11:00")
    count_files(events, file)
    assert count_crossings(events) == len(DIRECTIONS)


def test_served_file_is_counted_once_and_its_replacement_is_counted(events, tmp_path):
    other_images, other_directions = draw_frames(1, seconds=14)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            for images, top in ((IMAGES, 0), (IMAGES, 0), (other_images, 4), (IMAGES, 0), (other_images, 4)):
                textured_images = images.copy()
                textured_images[:, top : top + 4] = 100
                write_video(tmp_path / "latest.mkv", textured_images)
                count_files(events, f"http://127.0.0.1:{server.server_port}/latest.mkv")
        finally:
            server.shutdown()
    assert count_crossings(events) == len(DIRECTIONS) + len(other_directions)
    assert sum_column(events, "observed_seconds", "door") == pytest.approx(28, abs=0.1)


def test_identical_blank_files_are_all_observed(events, tmp_path):
    count_files(events, *write_segments(tmp_path, IMAGES[:20] * 0, START, (0, 10)))
    assert sum_column(events, "observed_seconds", "door") == 4


@pytest.mark.parametrize("first_stop", [45, 70])
def test_overlapping_files_in_the_repeated_hour_are_counted_once(first_stop, events, tmp_path, set_timezone):
    set_timezone("CET-1CEST,M3.5.0,M10.5.0/3")
    count_files(events, write_video(tmp_path / "20271031_025955.mp4", IMAGES[:first_stop]))
    count_files(events, write_video(tmp_path / "20271031_025957.mp4", IMAGES[10:]))
    assert count_crossings(events) == len(DIRECTIONS)
    assert sum_column(events, "observed_seconds", "door") == 14
