"""An events file of 0.3.0 is taken over with its totals, once and whole."""

import json
import shutil
import time
from pathlib import Path

import pytest
from stub_scene import DOOR, read_counts, read_events, read_rows, run_watch, sum_column

from adaptdet_runtime.counting.shapes import Line, Zone
from adaptdet_runtime.service.imported_footage import compute_origin
from adaptdet_runtime.storage.takeover import compute_source_id
from adaptdet_runtime.video.sources import open_video_file

RELEASED = Path(__file__).parent
VIDEO = RELEASED / "square_20270104_085955.mp4"
HALL = ("--zone", "hall=120,0 240,0 240,180 120,180")
MOVED_HALL = ("--zone", "hall=100,0 240,0 240,180 100,180")


@pytest.fixture
def events(tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "UTC")
        time.tzset()
        yield shutil.copytree(RELEASED / "events-0.3.0", tmp_path / "events") / "events.jsonl"
    time.tzset()


def count_video(events, *arguments):
    run_watch(*arguments, "--model", RELEASED / "run-0.3.0", "--name", "square", "--events", events)


def tear_last_line(events):
    events.write_bytes(events.read_bytes() + b'{"event": "cross", "cam\0\0\0\0')


def remove_state(events):
    events.with_name(".events.jsonl.state").unlink()


def rotate_and_remove_state(events):
    events.unlink()
    remove_state(events)
    events.touch()


@pytest.mark.parametrize("zone", [HALL, MOVED_HALL], ids=["same zone", "moved zone"])
@pytest.mark.parametrize("prepare", [Path.exists, tear_last_line, Path.unlink, remove_state, rotate_and_remove_state])
def test_totals_are_kept_and_the_footage_is_not_counted_again(prepare, zone, events):
    expected_rows = sorted(tuple(row.values()) for row in read_rows(events))
    prepare(events)
    for _ in range(2):
        count_video(events, VIDEO, *DOOR, *zone)
        assert sorted(tuple(row.values())[:7] for row in read_rows(events)) == expected_rows
    released_lines = (RELEASED / "events-0.3.0/events.jsonl").read_text()
    assert events.read_text() == ("" if prepare in (Path.unlink, rotate_and_remove_state) else released_lines)


def test_undated_footage_is_not_counted_again_after_an_edit(tmp_path, capsys):
    """The events are the released ones, as 0.3.0 writes them for two copies of the clip with no time in their names."""
    files = [shutil.copy(VIDEO, tmp_path / name) for name in ("first.mp4", "second.mp4")]
    files[1].write_bytes(VIDEO.read_bytes() + b"\0\0\0\x08free")  # An empty box changes the content hash.
    shapes = [Line.parse(*DOOR[1].split("=")), Zone.parse(*HALL[1].split("="))]
    events = tmp_path / "events.jsonl"
    with events.open("w") as stream:
        for file in files:
            source_id = compute_source_id("square", compute_origin([open_video_file(file)]), shapes, "feet")
            for event in read_events(RELEASED / "events-0.3.0/events.jsonl"):
                print(json.dumps(event | {"time": None, "source": source_id}), file=stream)
    with pytest.raises(SystemExit, match="2"):
        count_video(events, files[0], *DOOR, *MOVED_HALL)
    assert "Run once on an imported file" in capsys.readouterr().err
    for file, zone in ((files[0], HALL), (files[1], MOVED_HALL), (files[0], MOVED_HALL)):
        count_video(events, file, *DOOR, *zone)
        assert (sum_column(events, "in"), sum_column(events, "out")) == (4, 6)


@pytest.mark.parametrize("is_read_before", [False, True])
@pytest.mark.parametrize("prepare", [Path.exists, Path.unlink])
def test_new_line_is_counted_over_imported_footage_that_is_given_again(prepare, is_read_before, events):
    expected = read_counts(events)
    expected |= {(hour, "side"): counts for (hour, name), counts in expected.items() if name == "door"}
    prepare(events)
    if is_read_before:
        count_video(events, VIDEO, *DOOR, *HALL)
    for zone in (HALL, HALL, MOVED_HALL):
        count_video(events, VIDEO, *DOOR, *zone, "--line", "side=121,0,121,180")
        assert read_counts(events) == expected


def test_new_footage_adds_to_the_imported_totals(events, tmp_path):
    released_counts = read_counts(events)
    released_event_count = len(read_events(events))
    count_video(events, shutil.copy(VIDEO, tmp_path / "20270104_091000.mp4"), *DOOR, *HALL)
    counts = read_counts(events)
    assert counts["2027-01-04T09:00+00:00", "door"] == (2, 6, 0)
    assert counts["2027-01-04T08:00+00:00", "door"] == released_counts["2027-01-04T08:00+00:00", "door"]
    assert [row["observed_seconds"] for row in read_rows(events)] == ["5.0", "5.0", "13.0", "13.0"]
    assert min(event.get("track", 99) for event in read_events(events)[released_event_count:]) > 5
