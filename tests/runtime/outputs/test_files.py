import errno
import shutil
from contextlib import closing
from datetime import datetime

import pytest
from stub_scene import DOOR, HALL, draw_frames, read_events, run_watch, wait_until, write_segments, write_video

from adaptdet_runtime.outputs import dispatcher as dispatcher_module
from adaptdet_runtime.outputs import events_file, totals_file
from adaptdet_runtime.outputs.append import open_to_append
from adaptdet_runtime.outputs.dispatcher import Dispatcher
from adaptdet_runtime.service import camera_run, recording_run
from adaptdet_runtime.storage import session
from adaptdet_runtime.storage.event_log import append_events

pytestmark = pytest.mark.usefixtures("stub_detector", "set_timezone")
IMAGES, DIRECTIONS = draw_frames(seconds=14)


def open_dispatcher(events):
    return closing(Dispatcher(events.with_suffix(".db"), events, None, None))


def add_events(dispatcher, numbers, kind="view"):
    with dispatcher.database.write() as connection:
        append_events(connection, [{"event": kind, "camera": "a", "number": number} for number in numbers])


def read_numbers(*paths):
    return [event["number"] for path in paths for event in read_events(path)]


@pytest.mark.parametrize("is_moved", [True, False], ids=["move", "copytruncate"])
def test_rotation_while_running_splits_the_events(is_moved, tmp_path):
    events = tmp_path / "e.jsonl"
    with open_dispatcher(events) as dispatcher:
        dispatcher.start()
        add_events(dispatcher, range(3))
        wait_until(lambda: len(read_events(events)) == 3)
        (shutil.move if is_moved else shutil.copy)(events, tmp_path / "old")
        if not is_moved:
            events.write_bytes(b"")
        add_events(dispatcher, range(3, 5))
    assert (read_numbers(tmp_path / "old"), read_numbers(events)) == ([0, 1, 2], [3, 4])


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-20],
        lambda data: data[:-70] + bytes(100_000),
        lambda data: data + b'{"event": "cr',
        lambda data: data[:-1],
    ],
    ids=["half a line", "NUL bytes", "extra fragment", "no line break"],
)
def test_damaged_end_of_the_events_file_is_restored(damage, tmp_path):
    events = tmp_path / "e.jsonl"
    with open_dispatcher(events) as dispatcher:
        add_events(dispatcher, range(4))
    events.write_bytes(damage(events.read_bytes()))
    with open_dispatcher(events) as dispatcher:
        add_events(dispatcher, [4])
    assert read_numbers(events) == list(range(5))


def test_torn_track_file_is_continued(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"1,2\n3,\0\0\0")
    open_to_append(tmp_path / "a.txt", rb"\d,\d", "pairs").close()
    assert (tmp_path / "a.txt").read_bytes() == b"1,2\n"


def test_only_delivered_heartbeats_are_pruned(tmp_path, monkeypatch):
    monkeypatch.setattr(dispatcher_module, "TOTALS_INTERVAL_SECONDS", 0.01)
    events = tmp_path / "e.jsonl"
    with open_dispatcher(events) as dispatcher:
        add_events(dispatcher, [0])
        add_events(dispatcher, range(1, 3000), "heartbeat")
        dispatcher.start()
        with dispatcher.database.write() as connection:
            pass
        wait_until(lambda: connection.execute("SELECT count(*) FROM events").fetchone() == (1001,))
    assert read_numbers(events) == list(range(3000))


@pytest.mark.parametrize(("module", "name"), [(events_file, "append_bytes"), (session, "append_events")])
def test_full_disk_loses_no_event(module, name, tmp_path, monkeypatch, caplog):
    file = write_video(tmp_path / "a.mp4", IMAGES)
    run_watch(file, *DOOR, *HALL, "--events", tmp_path / "clean.jsonl")
    write = getattr(module, name)
    attempts = []

    def write_unless_full(*arguments):
        attempts.append(None)
        if 2 <= len(attempts) <= 5:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(*arguments)

    monkeypatch.setattr(module, name, write_unless_full)
    monkeypatch.setattr(camera_run, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(recording_run.RecordingRun, "event_commit_seconds", 0)
    run_watch(file, *DOOR, *HALL, "--events", tmp_path / "e.jsonl")
    events, expected = (read_events(tmp_path / f"{stem}.jsonl", "cross", "enter", "leave") for stem in ("e", "clean"))
    assert events == expected
    assert caplog.text.count("held until there is room") == 1


def test_totals_file_is_rewritten_only_from_the_changed_hour(tmp_path, monkeypatch):
    files = [write_segments(tmp_path, IMAGES, datetime(2027, 1, 31, hour), [0])[0] for hour in (9, 11, 10)]
    arguments = ("--name", "=shop", *DOOR, "--events", tmp_path / "e.jsonl")
    run_watch(*files[:2], *arguments)
    format_rows = totals_file._format_rows
    labels = set()

    def record_labels(rows, inside):
        rows = list(rows)
        labels.update(row.period_label[11:13] for row in rows)
        return format_rows(rows, inside)

    monkeypatch.setattr(totals_file, "_format_rows", record_labels)
    run_watch(files[2], *arguments)
    assert labels == {"10", "11"}
    text = (tmp_path / "e.totals.csv").read_text()
    assert text.count(",'=shop,") == 3
    (tmp_path / "e.totals.csv").unlink()
    run_watch(files[2], *arguments)
    assert (tmp_path / "e.totals.csv").read_text() == text


def test_totals_of_other_events_are_not_overwritten(tmp_path, capsys):
    file = write_video(tmp_path / "a.mp4", IMAGES[:10])
    run_watch(file, *DOOR, "--events", tmp_path / "a.jsonl")
    run_watch(file, *DOOR, "--events", tmp_path / "b.jsonl")
    for events in ("b.jsonl", "c.jsonl"):
        with pytest.raises(SystemExit, match="2"):
            run_watch(file, *DOOR, "--events", tmp_path / events, "--totals", tmp_path / "a.totals.csv")
        assert "would be overwritten" in capsys.readouterr().err


@pytest.mark.parametrize("edit", [lambda text: text.replace(",", ";"), lambda text: f"{text}my note,1\n"])
def test_edited_totals_file_is_kept_as_a_backup(edit, tmp_path):
    arguments = (write_video(tmp_path / "a.mp4", IMAGES[:10]), *DOOR, "--events", tmp_path / "e.jsonl")
    run_watch(*arguments)
    text = (tmp_path / "e.totals.csv").read_text()
    (tmp_path / "e.totals.csv").write_text(edit(text))
    run_watch(*arguments)
    assert (tmp_path / "e.totals.csv").read_text() == text
    assert [path.read_text() for path in tmp_path.glob("*backup*")] == [edit(text)]
