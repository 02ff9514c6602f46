"""Commands on a live source, which is an RTSP server on loopback."""

import json
import time
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from loopback import PASSWORD, Camera, fall_silent, h264_units, hang_up
from support import read_images, run_command

from adaptdet import read_detections
from adaptdet.demo import small_scene
from adaptdet.io.labels.appender import DetectionAppender, open_detection_appender
from adaptdet_runtime.video import live

RELEASED_DIRECTORY = Path(__file__).parents[1] / "released"


@pytest.fixture(scope="module")
def nal_units():
    return h264_units(read_images(small_scene(seconds=6).video))


@pytest.fixture(autouse=True)
def disable_frame_dropping(monkeypatch):
    monkeypatch.setattr(live, "MAX_LAG_SECONDS", 1000)


def run_detect(address, path, *arguments):
    run_command("detect", address, "--model", "cascade", "--out", path, "fps=10", "threshold=auto", *arguments)


def test_detect_appends_during_stream_and_hides_password(nal_units, tmp_path, capfd):
    path = tmp_path / "live.txt"
    was_written_during_stream = False

    def disconnect_after_output(connection):
        nonlocal was_written_during_stream
        for _ in range(3000):
            was_written_during_stream = path.exists() and b"\n50,-1," in path.read_bytes()
            if was_written_during_stream:
                break
            time.sleep(0.01)
        hang_up(connection)

    run_detect(Camera(nal_units, disconnect_after_output).address, path, "--frames", "1:60")
    assert was_written_during_stream
    assert read_detections(path).frames.unique().tolist() == list(range(60))
    assert PASSWORD not in "".join(capfd.readouterr()) + path.read_text()
    assert list(tmp_path.iterdir()) == [path]


def test_detect_keeps_output_on_interrupt_and_appends_on_rerun(nal_units, tmp_path, monkeypatch):
    camera = Camera(nal_units, fall_silent, fall_silent)
    path = tmp_path / "live.txt"
    add_detections = DetectionAppender.add

    def add_and_interrupt(appender, detections):
        add_detections(appender, detections)
        if detections.frames[0] == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(DetectionAppender, "add", add_and_interrupt)
    run_detect(camera.address, path)
    run_detect(camera.address, path, "--frames", "1:5:2")
    assert read_detections(path).frames.unique().tolist() == [0, 1, 2, 3, 4, 5, 7, 9]


def test_detect_rejects_locked_output(nal_units, tmp_path, capsys):
    with open_detection_appender(tmp_path / "live.txt"), pytest.raises(SystemExit, match="2"):
        run_detect(Camera(nal_units, hang_up).address, tmp_path / "live.txt")
    assert "Another run is writing" in capsys.readouterr().err


def test_adapt_records_live_source_and_saves_no_password(nal_units, tmp_path, capfd):
    settings = ["method.steps=2", "method.rounds=1", "method.teacher_seconds=0.5"]
    run_command("adapt", Camera(nal_units, fall_silent).address, "--record", "2s", "--out", tmp_path / "run", *settings)
    assert 19 <= json.loads((tmp_path / "run/metrics.json").read_text())["frames"] <= 22
    assert (tmp_path / "run/model.onnx").exists()
    assert not any(PASSWORD.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert PASSWORD not in "".join(capfd.readouterr())


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ("detect {wrong_user_url} --model cascade --out a.txt", "401"),
        ("detect {url} --model cascade --out a.txt --tracks", "whole video"),
        ("detect ftp://{authority}/a --model cascade --out a.txt", "rtsp://"),
        ("detect camera:/absent --model cascade --out a.txt", "cannot be opened"),
        ("detect a.mp4 {url} --model cascade --out a.txt", "not an address"),
        ("adapt {url}", "not an address"),
        ("demo scene.video={url}", "not an address"),
        ("{url}", "not an address"),
        ("detect rtsp:/{authority}/x --model cascade --out a.txt", "rtsp://"),
        ("detect {authority}/x --model cascade --out a.txt", "rtsp://"),
        ("adapt {authority}/x", "not an address"),
        (
            "watch {released}/square_20270104_085955.mp4 --model {released}/run-0.3.0 --mqtt mqt://{authority}",
            "mqtt://",
        ),
    ],
)
def test_error_message_omits_password(arguments, expected_text, nal_units, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    url = Camera(nal_units, hang_up).address
    values = {
        "wrong_user_url": url.replace("admin", "guest"),
        "authority": urlsplit(url).netloc,
        "released": RELEASED_DIRECTORY,
    }
    with pytest.raises(SystemExit, match="2"):
        run_command(*(argument.format(url=url, **values) for argument in arguments.split()))
    (line,) = capfd.readouterr().err.splitlines()
    assert expected_text in line
    assert PASSWORD not in line
    assert not list(tmp_path.iterdir())


def test_usage_error_omits_password(nal_units, capfd):
    with pytest.raises(SystemExit, match="2"):
        run_command("watch", Camera(nal_units, hang_up).address, "--modle", "absent")
    message = capfd.readouterr().err
    assert "Did you mean --model" in message
    assert PASSWORD not in message
