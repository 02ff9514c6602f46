"""The camera, the broker and the process are killed in turn."""

import json
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import stub_scene
from loopback import PASSWORD, Camera, fall_silent, h264_units, hang_up
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion
from stub_scene import DOOR, draw_frames, read_events, sum_column, wait_until, write_video

MOSQUITTO = shutil.which("mosquitto") or shutil.which("mosquitto", path="/usr/sbin")
# A camera that sends its frames in a burst is no reason to skip any.
WATCH = f"""
import sys
sys.path.append({str(Path(stub_scene.__file__).parent)!r})
from stub_scene import StubGate, main
from adaptdet_runtime.service import frame_detector
from adaptdet_runtime.video import live
frame_detector.GatedModel = StubGate
live.MAX_LAG_SECONDS = 1e3
live.RETRY_DELAYS = (0.1,)
main()
"""


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture
def start_process(tmp_path):
    """Return a function that starts a process, which logs to `log` and is killed at the end."""
    with ExitStack() as stack:

        def start_logged(*words):
            log = stack.enter_context((tmp_path / "log").open("a"))
            process = stack.enter_context(
                subprocess.Popen(words, stdout=log, stderr=log, stdin=subprocess.DEVNULL, cwd=tmp_path)
            )
            stack.callback(process.kill)
            return process

        yield start_logged


class Broker:
    """Mosquitto, with a subscriber whose session outlasts a restart."""

    def __init__(self, directory, start_process):
        self.port = find_free_port()
        self.messages = []
        self._start_process = start_process
        self._config = directory / "mosquitto.conf"
        settings = f"listener {self.port} 127.0.0.1", "allow_anonymous true", "user root", "persistence true"
        self._config.write_text("\n".join([*settings, f"persistence_location {directory}/", ""]))
        self.start()
        subscribed = threading.Event()
        self.client = Client(CallbackAPIVersion.VERSION2, "listener", clean_session=False)
        self.client.on_connect = lambda client, *_: client.subscribe("shop/#", 1)
        self.client.on_subscribe = lambda *_: subscribed.set()
        self.client.on_message = lambda _, __, message: self.messages.append((message.topic, message.payload))
        self.client.reconnect_delay_set(1, 1)
        self.client.connect_async("127.0.0.1", self.port)
        self.client.loop_start()
        assert subscribed.wait(60)

    def start(self):
        self._process = self._start_process(MOSQUITTO, "-c", self._config)

    def stop(self):
        self._process.terminate()
        self._process.wait()


@pytest.mark.skipif(not MOSQUITTO, reason="needs mosquitto")
def test_totals_and_messages_survive_each_outage(tmp_path, start_process):
    images, directions = draw_frames(seconds=12, fps=10)
    events = tmp_path / "events.jsonl"
    disconnections = threading.Semaphore(0)

    def disconnect_on_request(connection):
        disconnections.acquire()
        hang_up(connection)

    def read_crossings():
        return [line for line in events.read_bytes().splitlines() if b'"cross"' in line] if events.exists() else []

    def read_published():
        return [payload for topic, payload in broker.messages if topic == "shop/front/cross"]

    def wait_for_playback(count):
        wait_until(lambda: len(read_crossings()) >= count * len(directions))

    units = h264_units([*images, *np.full_like(images[:60], 40)])
    camera = Camera(units, disconnect_on_request, disconnect_on_request, fall_silent, fall_silent)
    broker = Broker(tmp_path, start_process)
    arguments = [sys.executable, "-c", WATCH, camera.address, *DOOR, "--name", "front", "--events", events]
    arguments += ["--mqtt", f"mqtt://127.0.0.1:{broker.port}/shop", "--heartbeat", "0.5"]
    try:
        process = start_process(*arguments)
        wait_for_playback(1)
        wait_until(lambda: read_published() == read_crossings())
        disconnections.release()
        wait_for_playback(2)
        wait_until(lambda: read_published() == read_crossings())
        broker.stop()
        disconnections.release()
        wait_for_playback(3)
        process.kill()
        process.wait()
        broker.start()
        process = start_process(*arguments)
        wait_for_playback(4)
        wait_until(lambda: set(read_published()) == set(read_crossings()))
        process.terminate()
        assert process.wait(60) == 0
    finally:
        broker.client.loop_stop()
    assert [sum_column(events, direction) for direction in ("in", "out")] == [
        4 * directions.count(direction) for direction in ("in", "out")
    ]
    tracks = [json.loads(line)["track"] for line in read_crossings()]
    assert max(tracks[: 3 * len(directions)]) < min(tracks[3 * len(directions) :])
    # QoS 1 sends a message again if the broker stopped before it acknowledged it.
    assert list(dict.fromkeys(read_published())) == read_crossings()
    assert len(read_published()) <= 5 * len(directions)
    assert not any(PASSWORD.encode() in path.read_bytes() for path in tmp_path.iterdir())


@pytest.mark.skipif(not (shutil.which("mediamtx") and shutil.which("ffmpeg")), reason="needs mediamtx and ffmpeg")
def test_real_rtsp_server_is_waited_for_and_rejoined_at_another_resolution(tmp_path, start_process):
    port = find_free_port()
    protocols = "".join(f"{name}: false\n" for name in ("rtmp", "hls", "webrtc", "srt"))
    (tmp_path / "mediamtx.yml").write_text(
        f"rtspAddress: 127.0.0.1:{port}\nrtspTransports: [tcp]\n{protocols}paths: {{door: }}\n"
        f"authInternalUsers: [{{user: admin, pass: {PASSWORD}, "
        "permissions: [{action: publish}, {action: read}]}]\n"
    )
    address = f"rtsp://admin:{PASSWORD}@127.0.0.1:{port}/door"
    (tmp_path / "cameras.yaml").write_text(
        f"events: e.jsonl\nheartbeat: 0.2\ncameras:\n"
        f"  front: {{source: '{address}', lines: {{door: [120, 0, 120, 180]}}}}\n"
    )
    events = tmp_path / "e.jsonl"
    images, _ = draw_frames(seconds=12, fps=10)
    process = start_process(sys.executable, "-c", WATCH, "--config", "cameras.yaml")
    wait_until(lambda: read_events(events, "heartbeat"))
    start_process("mediamtx", "mediamtx.yml")
    wait_until(lambda: "listener opened" in (tmp_path / "log").read_text())
    for size in ((240, 180), (480, 360)):
        file = write_video(tmp_path / f"{size[0]}.mp4", images, 10, size, g="10")
        event_count = len(read_events(events))
        publisher = start_process(
            *("ffmpeg", "-v", "quiet", "-readrate", "4", "-stream_loop", "-1", "-i", file, "-c", "copy"),
            *("-f", "rtsp", "-rtsp_transport", "tcp", address),
        )
        wait_until(
            lambda start=event_count: sum(event["event"] == "cross" for event in read_events(events)[start:]) >= 4
        )
        assert read_events(events, "heartbeat")[-1]["connected"]
        publisher.kill()
        wait_until(lambda: not read_events(events, "heartbeat")[-1]["connected"])
    process.terminate()
    assert process.wait(60) == 0
    assert sum_column(events, "in") + sum_column(events, "out") == len(read_events(events, "cross"))
    assert "are now 480x360" in (tmp_path / "log").read_text()
    assert PASSWORD not in (tmp_path / "log").read_text() + events.read_text()
