"""The web page: response times with a year of history, the cost with no viewer, and the count check's intervals."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np

from adaptdet_runtime.extensions import attach_extensions
from adaptdet_runtime.service.config_file import read_config
from adaptdet_runtime.service.supervisor import Service
from adaptdet_runtime.storage.cameras import require_camera
from adaptdet_runtime.storage.database import Database
from adaptdet_runtime.video.writer import VideoWriter
from adaptdet_runtime.web.paths import CACHE_SECONDS
from benchmarks.history import build_history
from benchmarks.measure import Options, print_table

WATCH = sys.executable, "-c", "from adaptdet_runtime.cli import main; main()"
CLIP = Path(__file__).parents[1] / "tests" / "released" / "square_20270104_085955.mp4"
CAMERA_COUNT = 16
IDLE_SECONDS = 40
OPENER = build_opener(ProxyHandler({}))
VIEW_REQUESTS = {
    "status, which every view polls": ["api/status?"],
    "Watch: a frame": ["api/frame?"],
    "Draw: paths and suggestions, uncached": ["api/paths?"],
    "History: a day": ["api/history?days=1&", "api/heatmap?days=1&"],
    "History: a month": ["api/history?days=30&", "api/heatmap?days=30&"],
    "History: a year": ["api/history?days=365&", "api/heatmap?days=365&"],
    "CSV: a month by hour": ["api/history.csv?days=30&"],
    "CSV: a year by day": ["api/history.csv?days=365&"],
    "weekly report of all cameras": ["api/report.html?"],
    "Check the counts": ["api/check?"],
    "Alerts": ["api/alerts?"],
    "/metrics": ["metrics?"],
}


def run(options: Options) -> None:
    from benchmarks.web_checks import run_checks  # It imports torch, which the other tables do not need.

    run_views(options)
    run_idle(options)
    run_checks(options)


def run_views(options: Options) -> None:
    title = "Requests with a year of history for 16 cameras: the minimum of 5, with the client in the same process"
    print_table(title, ("view", "CPU, ms", "wall, ms"), _time_views(options))


def run_idle(options: Options) -> None:
    columns = "camera", "CPU without the page, % of a core", "with it", "MB without the page", "with it"
    print_table(
        "With no viewer, after one has left", columns, _measure_idle_costs(1 if options.quick else IDLE_SECONDS)
    )


def _time_views(options: Options) -> Iterator[tuple]:
    with tempfile.TemporaryDirectory(dir=options.work) as directory, ExitStack() as stack:
        config_path = _prepare_history(Path(directory), 2 if options.quick else 365)
        service = stack.enter_context(Service(read_config(config_path, web="0")))
        url = stack.enter_context(attach_extensions(service))
        thread = threading.Thread(target=service.run)
        thread.start()
        stack.callback(thread.join)
        stack.callback(service.stop)
        while not all(
            status.state == "running" and not status.is_recounting for status in service.get_statuses().values()
        ):
            time.sleep(0.5)

        def time_requests(paths: list[str], body: Any = None) -> tuple[float, ...]:
            timings = []
            for _ in range(5):
                time.sleep(CACHE_SECONDS if "api/paths?" in paths else 0)
                start = np.array([time.process_time(), time.perf_counter()])
                for path in paths:
                    _fetch_url(f"{url}/{path}camera=camera0", body)
                timings.append(1000 * ([time.process_time(), time.perf_counter()] - start))
            return tuple(np.min(timings, 0).tolist())

        for view, paths in VIEW_REQUESTS.items():
            yield view, *time_requests(paths)
        line = service.get_camera("camera0").lines[0]
        yield (
            "Draw: one step of a drag",
            *time_requests(["api/preview?"], {"kind": "line", "points": line.points.tolist()}),
        )


def _prepare_history(directory: Path, day_count: int) -> Path:
    """A config file whose cameras have the stored shapes, and show a still image every 2 s to keep counting cheap."""
    build_history(directory / "counts.db", day_count, CAMERA_COUNT)
    with closing(Database(directory / "counts.db")) as database, database.read() as connection:
        cameras = [require_camera(connection, f"camera{index}") for index in range(CAMERA_COUNT)]
    with VideoWriter(directory / "still.mp4", 0.5) as writer:
        for index in range(30):
            writer.add(np.full((*cameras[0].frame_size[::-1], 3), 128, np.uint8), 2.0 * index)
    sections = {
        camera.name: {
            "source": "still.mp4",
            "loop": True,
            "lines": {line.name: line.points.tolist() for line in camera.lines},
            "zones": {zone.name: zone.points.tolist() for zone in camera.zones},
        }
        for camera in cameras
    }
    group = {"lines": [f"{camera.name}/{camera.lines[0].name}" for camera in cameras]}
    config_path = directory / "cameras.yaml"
    config_path.write_text(json.dumps({"database": "counts.db", "cameras": sections, "inside": {"all": group}}))
    return config_path


def _measure_idle_costs(seconds: float) -> Iterator[tuple]:
    """Pairs of processes run side by side. With the camera away, their difference is the server's cost alone."""
    sources = {
        "counting": {"source": str(CLIP), "loop": True},
        "away": {"source": f"rtsp://127.0.0.1:{_find_free_port()}/"},
    }
    for name, source in sources.items():
        with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
            port = _find_free_port()
            pids = []
            for index, arguments in enumerate(([], ["--web", str(port)])):
                config_path = Path(directory, f"{index}.yaml")
                camera = source | {"lines": {"door": [120, 0, 120, 180]}}
                config_path.write_text(json.dumps({"events": f"{index}.jsonl", "cameras": {"camera0": camera}}))
                process = subprocess.Popen([*WATCH, "--config", config_path, *arguments], stderr=subprocess.DEVNULL)
                stack.enter_context(process)
                stack.callback(process.terminate)
                pids.append(process.pid)
            _visit_every_view(port)
            start_seconds = np.array([_read_cpu_seconds(pid) for pid in pids])
            time.sleep(seconds)
            loads = 100 * ([_read_cpu_seconds(pid) for pid in pids] - start_seconds) / seconds
            yield name, *loads.tolist(), *map(_read_megabytes, pids)


def _visit_every_view(port: int) -> None:
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                break
        time.sleep(0.5)
    time.sleep(3)  # For the first frames
    for paths in VIEW_REQUESTS.values():
        for path in paths:
            _fetch_url(f"http://127.0.0.1:{port}/{path}camera=camera0")


def _fetch_url(url: str, body: Any = None) -> bytes:
    request = Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
    with OPENER.open(request) as response:
        return response.read()


def _find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _read_cpu_seconds(pid: int) -> float:
    user_ticks, system_ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK")


def _read_megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6
