import threading
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime, timedelta
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from loopback import PASSWORD, Camera, fall_silent, h264_units, hang_up
from stub_scene import DOOR, draw_frames, read_events, run_watch, sum_column, wait_until, write_video

from adaptdet_runtime.counting.shapes import Line, Zone
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.service import camera_worker, live_run
from adaptdet_runtime.service.settings import CameraSettings, Settings
from adaptdet_runtime.service.supervisor import Service
from adaptdet_runtime.video import live
from adaptdet_runtime.video.base import FramePixels, TimedFrame

pytestmark = pytest.mark.usefixtures("stub_detector", "set_timezone")
IMAGES, DIRECTIONS = draw_frames(seconds=14)
LINE = Line.parse("door", "120,0,120,180")
ZONE = Zone.parse("hall", "90,0 190,0 190,180 90,180")
START = datetime(2027, 1, 31, 9, 30).astimezone()


@contextmanager
def run_service(settings):
    with Service(settings) as service:
        thread = threading.Thread(target=service.run)
        thread.start()
        try:
            yield service
        finally:
            service.stop()
            thread.join()


def play_live(monkeypatch, events, indices, clock_offset=lambda index: 0, on_frame=lambda service, index: None):
    """Run a live camera on these frames of `IMAGES`, and stop it."""

    def iterate_frames(on_idle):
        for index in indices:
            on_frame(service, index)
            wall_time = START + timedelta(seconds=index / 5 + clock_offset(index))
            yield TimedFrame(index, index / 5, wall_time, FramePixels(IMAGES[index]))

    state = {"connected": True, "is_recording": False, "failure": None, "lag": 0.0, "skipped": 0, "frame_interval": 0.2}
    source = SimpleNamespace(iterate_frames=iterate_frames, close=lambda: None, name="camera", **state)
    monkeypatch.setattr(live_run, "LiveSource", lambda *_: source)
    with Service(Settings([CameraSettings("shop", ["camera:0"], lines=[LINE], zones=[ZONE])], events)) as service:
        service.run()


def test_restart_continues_the_stays_of_a_live_camera(tmp_path, monkeypatch):
    events = tmp_path / "e.jsonl"
    play_live(monkeypatch, events, range(27))
    assert len(read_events(events, "enter")) > len(read_events(events, "leave"))
    play_live(monkeypatch, events, range(27, len(IMAGES)))
    assert sorted(event["direction"] for event in read_events(events, "cross")) == DIRECTIONS
    assert len(read_events(events, "enter")) == len(DIRECTIONS)
    assert not read_events(events, "retract")


def test_long_outage_ends_the_stays(tmp_path, monkeypatch):
    events = tmp_path / "e.jsonl"
    play_live(monkeypatch, events, range(27))
    play_live(monkeypatch, events, [len(IMAGES) - 1], lambda index: 3600)
    assert len(read_events(events, "enter")) == len(read_events(events, "leave")) > 0
    assert max(event["dwell"] for event in read_events(events, "leave")) < 6


@pytest.mark.parametrize("jump", [-3600, 86400, -5])
def test_clock_jump_loses_no_crossing_and_adds_no_dwell(jump, tmp_path, monkeypatch):
    events = tmp_path / "e.jsonl"
    play_live(monkeypatch, events, range(len(IMAGES)), lambda index: jump * (index >= 4))
    assert sum_column(events, "in") + sum_column(events, "out") == len(DIRECTIONS)
    assert sum_column(events, "observed_seconds", "door") == pytest.approx(
        14, rel=0.025
    )  # A small jump is followed at 2%.
    assert max(event["dwell"] for event in read_events(events, "leave")) < 7


def test_shapes_and_model_change_while_running_with_no_gap(tmp_path, monkeypatch):
    snapshots = []

    def edit_camera(service, index):
        if index == 0:
            service.subscribe_frames(snapshots.append)
            service.subscribe_frames(lambda snapshot: snapshot.seconds or 1 / 0)
        if index == 30:
            service.set_shapes("shop", [LINE, Line.parse("side", "60,0,60,180")], [ZONE])
            service.set_model("shop", None)
            service.write_event("shop", "alert", {"name": "hall"})
            with pytest.raises(InputError, match="outside"):
                service.set_shapes("shop", [Line.parse("far", "900,0,900,9")], [])
            with pytest.raises(InputError, match="There is no"):
                service.set_model("shop", tmp_path / "missing.onnx")

    events = tmp_path / "e.jsonl"
    play_live(monkeypatch, events, range(len(IMAGES)), on_frame=edit_camera)
    assert len(snapshots) == len(IMAGES)
    assert sum_column(events, "observed_seconds", "side") == 14
    for name in ("door", "side"):
        assert sum_column(events, "in", name) + sum_column(events, "out", name) == len(DIRECTIONS)
    assert sum_column(events, "entered") == len(DIRECTIONS)
    assert [event["frame"] for event in read_events(events, "alert")] == [30]


def test_invalid_cameras_do_not_stop_a_valid_one(tmp_path, capsys):
    write_video(tmp_path / "a.mp4", IMAGES)
    (tmp_path / "cameras.yaml").write_text(
        "events: e.jsonl\ncameras:\n"
        "  bad_line: {source: a.mp4, lines: {door: [1, 2, 3]}}\n"
        "  far_line: {source: a.mp4, lines: {door: [900, 0, 900, 9]}}\n"
        "  bad_model: {source: a.mp4, model: missing}\n"
        "  bad_source: {source: missing.mp4}\n"
        "  good: {source: a.mp4, lines: {door: [120, 0, 120, 180]}}\n"
    )
    with pytest.raises(SystemExit, match="2"):
        run_watch("--config", tmp_path / "cameras.yaml")
    assert sorted(event["direction"] for event in read_events(tmp_path / "e.jsonl", "cross")) == DIRECTIONS
    messages = capsys.readouterr().err
    assert all(name in messages for name in ("bad_line", "far_line", "bad_model", "bad_source"))


def test_live_camera_reports_its_state_and_follows_a_new_resolution(tmp_path, monkeypatch):
    monkeypatch.setattr(live, "MAX_LAG_SECONDS", 1000)
    monkeypatch.setattr(live_run, "SUSPEND_SECONDS", 0.5)
    monkeypatch.setattr(camera_worker, "RESTART_DELAYS", (0.05,))
    images, directions = draw_frames(seconds=12, fps=10)
    disconnect_signal = threading.Event()
    camera = Camera(
        h264_units(images), lambda connection: disconnect_signal.wait() and hang_up(connection), fall_silent
    )
    locked = Camera([], hang_up, hang_up)
    events = tmp_path / "e.jsonl"
    failing = CameraSettings("front", [camera.address], tmp_path / "missing.onnx", [LINE])
    with run_service(Settings([failing], events, heartbeat=0.1, web="0")) as service:
        wait_until(lambda: service.get_statuses()["front"].state == "failed")
        assert "missing.onnx" in service.get_statuses()["front"].reason
        service.set_model("front", None)
        wait_until(lambda: len(read_events(events, "cross")) == len(directions))
        assert any(event["connected"] for event in read_events(events, "heartbeat"))
        camera.units = h264_units([cv2.resize(image, (480, 360)) for image in images])
        disconnect_signal.set()
        wait_until(lambda: len(read_events(events, "cross")) == 2 * len(directions))
        wait_until(lambda: service.get_statuses()["front"].state == "away")
        status = service.get_statuses()["front"]
        assert status.frame_size == service.get_snapshot("front").pixels.size == (480, 360)
        np.testing.assert_array_equal(status.lines[0].points, 2 * LINE.points)
        monkeypatch.setattr(camera_worker, "RESTART_DELAYS", (60,))
        service.add_camera(replace(failing, name="back", model=None, source=[locked.address.replace("admin", "guest")]))
        wait_until(lambda: service.get_statuses()["back"].state == "failed")
        assert "401" in service.get_statuses()["back"].reason
        assert PASSWORD not in repr(service.get_statuses())
        service.remove_camera("back")
        assert list(service.get_statuses()) == ["front"]
    assert not any(PASSWORD.encode() in path.read_bytes() for path in tmp_path.iterdir())


def test_looped_file_plays_as_a_live_camera(tmp_path):
    file = write_video(tmp_path / "a.mp4", IMAGES[:3], fps=50)
    with run_service(Settings([CameraSettings("demo", [str(file)], loop=True)], tmp_path / "e.jsonl")) as service:
        wait_until(lambda: service.get_snapshot("demo") and service.get_snapshot("demo").seconds > 0.2)
        assert service.get_statuses()["demo"].is_live
        assert service.get_snapshot("demo").time > 1e9


def test_recording_frames_come_again_on_the_clock_of_the_counts(tmp_path):
    file = write_video(tmp_path / "20270131_090000.mp4", IMAGES[:10])
    times = []
    with Service(Settings([CameraSettings("shop", [str(file)])], tmp_path / "e.jsonl")) as service:
        service.subscribe_frames(lambda snapshot: times.append(snapshot.time))
        service.run()
        assert [time for time, _ in service.iterate_recording_frames("shop")] == pytest.approx(times, abs=1e-3)


def test_events_are_printed_without_an_events_file(tmp_path, capsys):
    run_watch(write_video(tmp_path / "a.mp4", IMAGES), *DOOR)
    assert capsys.readouterr().out.count('"event": "cross"') == len(DIRECTIONS)
    assert [path.name for path in tmp_path.iterdir()] == ["a.mp4"]


def test_fast_recording_is_tracked_at_half_its_rate_unless_tracks_are_written(tmp_path):
    images, directions = draw_frames(seconds=12, fps=25)
    file = write_video(tmp_path / "a.mp4", images, 25)
    run_watch(file, *DOOR, "--events", tmp_path / "half.jsonl")
    run_watch(file, *DOOR, "--events", tmp_path / "full.jsonl", "--tracks", tmp_path / "tracks.txt")
    half, full = (read_events(tmp_path / f"{name}.jsonl") for name in ("half", "full"))
    assert (half[-1]["scanned"], full[-1]["scanned"]) == pytest.approx((0.5, 1), abs=0.03)
    half_frames, full_frames = ([event["frame"] for event in events if "track" in event] for events in (half, full))
    assert len(full_frames) == len(directions)
    assert half_frames == pytest.approx(full_frames, abs=1)
