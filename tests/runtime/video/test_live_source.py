"""`LiveSource` against RTSP and MJPEG servers on loopback."""

import io
import socket
import threading
import time
from itertools import islice, pairwise

import pytest
from loopback import PASSWORD, Camera, fall_silent, h264_units, hang_up
from PIL import Image
from support import read_images

from adaptdet.demo import small_scene
from adaptdet_runtime.video import live


@pytest.fixture(scope="module")
def nal_units():
    return h264_units(read_images(small_scene(seconds=6).video))


@pytest.fixture(autouse=True)
def disable_frame_dropping(monkeypatch):
    monkeypatch.setattr(live, "MAX_LAG_SECONDS", 1000)


class FakeClock:
    """Replaces the `time` module. It advances only when a test changes `seconds`."""

    seconds = 0.0

    def monotonic(self):
        return self.seconds

    def time(self):
        return 1e9 + self.seconds


def encode_mjpeg_part():
    buffer = io.BytesIO()
    Image.new("RGB", (64, 48), "grey").save(buffer, "JPEG")
    return b"--b\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n" % (buffer.tell(), buffer.getvalue())


def start_mjpeg_server(*responses):
    """Answer each connection with the next of `responses`, which are iterables of byte strings. Returns the URL."""
    listener = socket.create_server(("127.0.0.1", 0))

    def serve_connections():
        with listener:
            for parts in responses:
                with listener.accept()[0] as connection:
                    connection.recv(4096)
                    connection.sendall(
                        b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace; boundary=b\r\n\r\n"
                    )
                    for part in parts:
                        connection.sendall(part)

    threading.Thread(target=serve_connections, daemon=True).start()
    return f"http://127.0.0.1:{listener.getsockname()[1]}/video"


@pytest.mark.parametrize("disconnect", [fall_silent, hang_up])
def test_source_reconnects_with_increasing_timestamps(nal_units, disconnect, monkeypatch, caplog):
    monkeypatch.setattr(live, "TIMEOUT_SECONDS", 1.0)
    monkeypatch.setattr(live, "RETRY_DELAYS", (0.5,))
    frames = list(islice(live.LiveSource(Camera(nal_units, disconnect, disconnect, disconnect).address), 150))
    assert frames[-1].number >= 149 + 8
    assert frames[30].seconds - frames[20].seconds == pytest.approx(1)
    assert all(earlier.seconds < later.seconds for earlier, later in pairwise(frames))
    assert "Connecting again" in caplog.text
    assert PASSWORD not in caplog.text


def test_slow_consumer_drops_frames(nal_units, monkeypatch):
    clock = FakeClock()
    monkeypatch.setattr(live, "time", clock)
    monkeypatch.setattr(live, "MAX_LAG_SECONDS", 0.25)
    source = live.LiveSource(Camera(nal_units, fall_silent).address, fps=10)
    while source._arrivals.qsize() < 59:
        time.sleep(0.01)
    numbers = []
    for frame in islice(source, 12):
        numbers.append(frame.number)
        clock.seconds += 0.5
    assert numbers == [0, *range(3, 55, 5)]
    assert source.skipped == 54 - len(numbers)


def test_mjpeg_stream_survives_malformed_line():
    part = encode_mjpeg_part()
    url = start_mjpeg_server([part] * 8 + [b"stray\r\n"], [part] * 20)
    assert len(list(islice(live.LiveSource(url), 20))) == 20


def test_slow_mjpeg_stream_uses_arrival_times_and_drops_nothing(monkeypatch):
    monkeypatch.setattr(live, "MAX_LAG_SECONDS", 0.5)

    def generate_at_5_fps():
        for _ in range(25):
            time.sleep(0.2)
            yield encode_mjpeg_part()

    source = live.LiveSource(start_mjpeg_server(generate_at_5_fps()))
    frames = list(islice(source, 20))
    assert [frame.number for frame in frames] == list(range(20))
    assert not source.skipped
    assert frames[-1].seconds > 2 * 19 / 25


def test_macos_camera_requests_supported_frame_rate(monkeypatch):
    monkeypatch.setattr(live.sys, "platform", "darwin")
    assert live._build_open_arguments("camera:0") == (
        "0",
        {"format": "avfoundation", "container_options": {"framerate": "30"}},
    )
