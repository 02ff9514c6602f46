"""A service with its page in the test's process, and the peers that it talks to on loopback."""

import http.client
import json
import shutil
import socket
import struct
import subprocess
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count, cycle
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode

import av
import pytest
import yaml
from loopback import Camera, h264_units
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from adaptdet_runtime.extensions import attach_extensions
from adaptdet_runtime.service.config_file import read_config
from adaptdet_runtime.service.supervisor import Service

CLIP = Path(__file__).parent / "released" / "square_20270104_085955.mp4"
MODEL = CLIP.parent / "run-0.3.0" / "model.onnx"
MARKUP_NAME = '=<img src=x onerror="alert(1)">+#\\'  # Unsafe in HTML, a spreadsheet, a topic and a label
MOSQUITTO = shutil.which("mosquitto") or shutil.which("mosquitto", path="/usr/sbin")
LINE = [120, 0, 120, 180]
ZONE = [[40, 20], [200, 20], [200, 180], [40, 180]]


def wait_until(get_value, timeout=60):
    """Return the first truthy value."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        value = get_value()
        if value:
            return value
        time.sleep(0.1)
    raise TimeoutError(f"The condition was not met within {timeout} s.")


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Response(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def parse_json(self):
        return json.loads(self.body)


class Server:
    """A context manager that runs `directory`/cameras.yaml, which it writes from `config`."""

    def __init__(self, directory, config=None, password_file=None):
        self.directory = directory
        self.config_path = directory / "cameras.yaml"
        self.config_path.write_text(yaml.safe_dump({"events": "events.jsonl", "cameras": {}} | (config or {})))
        self.password_file = password_file
        self.port = find_free_port()

    def __enter__(self):
        with ExitStack() as stack:
            self.service = stack.enter_context(Service(read_config(self.config_path, web=str(self.port))))
            self.url = stack.enter_context(attach_extensions(self.service, self.password_file))
            thread = threading.Thread(target=self.service.run, daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(self.service.stop)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def restart(self):
        self.__exit__()
        self.__enter__()

    def send_request(self, method, path, body=None, headers=None, **query):
        """`body` is sent as JSON unless it is bytes."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            all_headers = {"Content-Type": "application/json"} | (headers or {})
            connection.request(method, f"{path}?{urlencode(query)}", data, all_headers)
            response = connection.getresponse()
            return Response(response.status, response.headers, response.read())

    def call_api(self, method, path, body=None, **query):
        response = self.send_request(method, f"/api/{path}", body, **query)
        assert response.status == 200, response.body
        return response.parse_json()

    def get_camera(self, index=0):
        return self.call_api("GET", "status")["cameras"][index]

    def wait_for_state(self, state):
        wait_until(lambda: self.get_camera()["state"] == state and not self.get_camera()["is_recounting"])

    def read_config(self):
        return yaml.safe_load(self.config_path.read_text())

    def read_events(self, kind):
        return [event for _, event in self.service.history.read_events(kinds=[kind])]


class LiveCamera(Camera):
    """A context manager. It plays `CLIP` in a loop and in real time to every client."""

    def __init__(self):
        self.connection_count = 0
        self._closed = threading.Event()
        with av.open(str(CLIP)) as container:
            images = [frame.to_ndarray(format="rgb24") for frame in container.decode()]
        super().__init__(h264_units(images), *[lambda connection: None] * 20)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._closed.set()

    def play(self, connection):
        self.connection_count += 1
        start = time.monotonic()
        sequence = count()
        for index, units in enumerate(cycle(self.units)):
            if self._closed.wait(start + index / 10 - time.monotonic()):
                return
            for unit in units:
                packet = (
                    struct.pack("!BBHII", 0x80, 96 | (unit is units[-1]) << 7, next(sequence) % 2**16, 9000 * index, 1)
                    + unit
                )
                connection.sendall(struct.pack("!cBH", b"$", 0, len(packet)) + packet)


@contextmanager
def run_webhook(*statuses):
    """Yield a URL and the list of (path, JSON) that it receives. It answers with `statuses`, and then with 200."""
    requests = []
    remaining_statuses = iter(statuses)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            self.send_response(next(remaining_statuses, 200))
            self.send_header("Location", "/redirected")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/hook?token=hook-secret", requests
        finally:
            server.shutdown()


@contextmanager
def run_broker():
    """Yield the port of a mosquitto that listens on loopback."""
    if not MOSQUITTO:
        pytest.skip("needs mosquitto")
    port = find_free_port()

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([MOSQUITTO, "-p", str(port)], stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(is_listening)
            yield port
        finally:
            process.terminate()


def read_retained_messages(port):
    """What a subscriber that connects now is sent, by topic."""
    messages = {}
    received_marker = threading.Event()

    def handle_message(_client, _data, message):
        if message.retain:
            messages[message.topic] = message.payload.decode()
        elif message.topic == "marker":
            received_marker.set()

    client = Client(CallbackAPIVersion.VERSION2)
    client.on_message = handle_message
    client.connect("127.0.0.1", port)
    client.subscribe("#")
    client.publish("marker")  # The broker sends it after the retained messages.
    client.loop_start()
    assert received_marker.wait(30)
    client.disconnect()
    client.loop_stop()
    return messages
