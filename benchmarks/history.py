"""The cost of `adaptdet-watch`'s database with a long history, and the time of a recount."""

import json
import math
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from sqlite3 import Connection

import numpy as np

from adaptdet_runtime.counting.shapes import Line, Zone
from adaptdet_runtime.counting.trajectories import Trajectories
from adaptdet_runtime.outputs.dispatcher import Dispatcher
from adaptdet_runtime.service.settings import CameraSettings, Settings
from adaptdet_runtime.service.supervisor import Service
from adaptdet_runtime.storage.cameras import StoredCamera, store_shapes
from adaptdet_runtime.storage.database import Database
from adaptdet_runtime.storage.groups import LineGroup
from adaptdet_runtime.storage.history import History
from adaptdet_runtime.storage.hours import DAY_SECONDS, ensure_hours
from adaptdet_runtime.storage.intervals import add_interval
from adaptdet_runtime.storage.recount import recount_shapes
from adaptdet_runtime.storage.session import CountingSession, SessionContext
from adaptdet_runtime.storage.trajectories import STORED_POINT_DTYPE, append_points, to_frame_index
from adaptdet_runtime.video.writer import VideoWriter
from benchmarks.measure import Options, get_peak_megabytes, measure_min_time, print_table, run_isolated

FRAME_SIZE = (240, 180)
SHAPES = (
    Line.parse("door", "120,0,120,180"),
    Line.parse("side", "40,0,40,90"),
    Zone.parse("hall", "90,0 190,0 190,180 90,180"),
)
GROUP = LineGroup("shop", [("camera0", "door")])
POINT_COUNT = 20  # Of a trajectory, which lasts 10 seconds
BUSY_PEOPLE_COUNT = 10_000  # A day
EVENT_COUNT = 200


def run(options: Options) -> None:
    days = 3 if options.quick else 365
    with tempfile.TemporaryDirectory(dir=options.work) as name:
        directory = Path(name)
        for day_count in (0, days):
            build_history(directory / f"{day_count}/events.db", day_count)
        empty, full = (_measure_service(directory / f"{day_count}/events.jsonl") for day_count in (0, days))
        print_table(
            f"16 cameras with no history, and with {days} days of 100 people a day each",
            ("figure", "none", "history", "ratio"),
            ((label, empty[label], full[label], full[label] / empty[label]) for label in empty),
        )
        print_table("Queries of that history", ("query", "ms"), _measure_queries(directory / f"{days}/events.db"))
        shutil.rmtree(directory / str(days))
        print_table(
            f"A new shape over {min(days, 30)} days of {BUSY_PEOPLE_COUNT:,} people a day",
            ("figure", "value"),
            _measure_recount(directory / "busy.db", min(days, 30)),
        )


def build_history(path: Path, days: int = 365, camera_count: int = 16, people_count: int = 100) -> None:
    """Create a database whose history ends at the last midnight, with `people_count` people a day for each camera.

    The cameras are camera0, camera1 and so on, each with `SHAPES`. One day is counted, and the others are its copies.
    """
    end = datetime.now().replace(hour=0, minute=0, second=0, microsecond=0).timestamp()
    start = end - days * DAY_SECONDS
    with closing(Database(path)) as database:
        for index in range(camera_count):
            points = make_trajectories(start + np.linspace(60, DAY_SECONDS - 60, people_count), 1, index)
            with database.write() as connection:
                camera = store_shapes(connection, f"camera{index}", [], FRAME_SIZE)
                if days:
                    ensure_hours(connection, [(start, start + DAY_SECONDS - 1)])
                    add_interval(connection, camera.id, (start, end))
                    append_points(connection, camera, points)
                    connection.execute(
                        "UPDATE cameras SET next_track = ? WHERE id = ?", (days * people_count + 1, camera.id)
                    )
                store_shapes(connection, camera.name, SHAPES, FRAME_SIZE)
            recount_shapes(database, camera.name, threading.Event())
        with database.write() as connection:
            _copy_first_day(connection, start, days, people_count)


def make_trajectories(start_times: np.ndarray, first_track: int, seed: int = 0) -> Trajectories:
    """Return people who walk across the frame in either direction, at any height."""
    random = np.random.default_rng(seed)
    shape = (len(start_times), POINT_COUNT)
    progress = np.linspace(0, 1, POINT_COUNT)
    seconds = (start_times[:, None] + progress * random.uniform(7, 13, (shape[0], 1))).ravel()
    x = FRAME_SIZE[0] * np.where(random.random((shape[0], 1)) < 0.5, progress, 1 - progress)
    y = random.uniform(20, 160, (shape[0], 1)) + random.normal(0, 1.5, shape).cumsum(1)
    tracks = np.arange(first_track, first_track + shape[0]).repeat(POINT_COUNT)
    x, y, sizes = (values.ravel().astype(np.float32) for values in (x, y, np.full(shape, 45)))
    return Trajectories(tracks, seconds, to_frame_index(seconds), x, y, sizes, np.tile(progress == 1, shape[0]))


def _copy_first_day(connection: Connection, start: float, days: int, people_count: int) -> None:
    pieces = connection.execute("SELECT camera_id, track, start_time, points FROM trajectories").fetchall()
    points = np.frombuffer(b"".join(piece[3] for piece in pieces), STORED_POINT_DTYPE).reshape(-1, POINT_COUNT).copy()
    for table in ("counts", "totals", "heat_maps"):
        connection.execute(f"CREATE TEMP TABLE first_{table} AS SELECT * FROM {table}")
    for day in range(1, days):
        shift = {"seconds": day * DAY_SECONDS, "tracks": day * people_count}
        ensure_hours(connection, [(start + shift["seconds"], start + shift["seconds"] + DAY_SECONDS - 1)])
        points["seconds"] += DAY_SECONDS
        rows = (
            (camera_id, track + shift["tracks"], start_time + shift["seconds"], track_points.tobytes())
            for (camera_id, track, start_time, _), track_points in zip(pieces, points, strict=True)
        )
        connection.executemany("INSERT INTO trajectories VALUES (NULL, ?, ?, ?, 0, ?)", rows)
        for statement in (
            "INSERT INTO counts SELECT NULL, shape_id, time + :seconds, sign, track + :tracks, dwell FROM first_counts",
            "INSERT INTO heat_maps SELECT camera_id, day_start_time + :seconds, seconds FROM first_heat_maps",
            "INSERT OR IGNORE INTO totals SELECT period, shape_id, "
            "iif(period = 'day', day_start_time, hours.start_time), "
            "iif(period = 'day', day_label, hours.label), revision, positive_count, negative_count, dwell_seconds, "
            "median_dwell, observed_seconds, occupied_seconds, max_occupancy, dwell_samples "
            "FROM first_totals JOIN hours ON hours.start_time = first_totals.start_time + :seconds",
        ):
            connection.execute(statement, shift)
    line = json.dumps({"event": "cross", "camera": "camera0", "name": "door", "direction": "in", "source": "0" * 120})
    connection.execute("INSERT INTO events SELECT NULL, 'camera0', 'cross', ? FROM counts", (line,))


def _measure_service(events: Path) -> dict[str, float]:
    Dispatcher(events.with_suffix(".db"), events, events.with_suffix(".totals.csv"), None).close()  # Writes the CSV.
    runs = np.array([run_isolated(_start_service, events, index) for index in range(5)])
    return {
        "start-up and a first second of footage, ms of CPU": 1000 * runs[:, 0].min(),
        "the same without the imports": 1000 * runs[:, 1].min(),
        "peak MB": runs[:, 2].min(),
        "an event into the database, events file and CSV, ms of CPU": min(
            run_isolated(_store_events, events, index) for index in range(3)
        ),
    }


def _start_service(events: Path, index: int) -> tuple[float, float, float]:
    import onnxruntime  # noqa: F401

    video = events.with_name(f"{datetime.now():%Y%m%d}_00{index:02d}00.mp4")
    with VideoWriter(video, 10) as writer:
        for number in range(10):
            writer.add(np.full((*FRAME_SIZE[::-1], 3), 100, np.uint8), number / 10)
    cameras = [CameraSettings(f"camera{number}", [str(video)], None, SHAPES[:2], SHAPES[2:]) for number in range(16)]
    start = time.process_time()
    with Service(Settings(cameras, events, groups=[GROUP])) as service:
        service.run()
    return time.process_time(), time.process_time() - start, get_peak_megabytes()


def _store_events(events: Path, index: int) -> float:
    """Return the milliseconds of one person's commit and delivery, divided by their events."""
    start_time = datetime.now().replace(hour=1 + index, minute=0, second=0).timestamp()
    with closing(Dispatcher(events.with_suffix(".db"), events, events.with_suffix(".totals.csv"), None)) as dispatcher:
        dispatcher.groups = [GROUP]
        context = SessionContext(
            dispatcher.database, "camera0", lambda event: event | {"camera": "camera0"}, lambda: [GROUP]
        )
        session = CountingSession(context, FRAME_SIZE, "feet")
        first_id = dispatcher.database.get_value("events_file")["id"]
        start = time.process_time()
        for number in range(EVENT_COUNT):
            session.advance(start_time + 15 * (number + 1), 15, 15, is_live=False)
            session.add_points(
                make_trajectories(np.array([session.time - 14]), session.counter.tracker.next_id, number)
            )
            session.counter.tracker.next_id += 1
            session.commit()
            dispatcher.flush()
        return 1000 * (time.process_time() - start) / (dispatcher.database.get_value("events_file")["id"] - first_id)


def _measure_queries(path: Path) -> Iterator[tuple[str, float]]:
    end = time.time()
    year = (end - 366 * DAY_SECONDS, end)
    with closing(Database(path, read_only=True)) as database:
        history = History(database)
        queries = {
            "a year by day, all cameras": lambda: history.read_totals(*year, "day"),
            "a month by hour, all cameras": lambda: history.read_totals(end - 31 * DAY_SECONDS, end),
            "a year by hour, one camera": lambda: history.read_totals(*year, "hour", "camera3"),
            "running totals, all cameras": lambda: [
                history.read_running_totals(name) for name in history.list_cameras()
            ],
            "`inside` by hour, a year": lambda: history.read_inside_series(GROUP, *year),
            "dwell quantiles, a year": lambda: history.read_dwell_quantiles("camera3", "hall", *year, [0.5, 0.9]),
            "heat map, a year": lambda: history.read_heat_map("camera3", *year),
            "outages, a year": lambda: history.read_outages("camera3", *year),
            "the latest 5,000 trajectories": lambda: history.read_trajectories("camera3", *year, 5000),
            "the latest alerts": lambda: history.read_events(kinds=["alert"], newest_first=True),
        }
        for label, query in queries.items():
            yield label, 1000 * measure_min_time(query)


def _measure_recount(path: Path, days: int) -> Iterator[tuple[str, float]]:
    build_history(path, days, 1, BUSY_PEOPLE_COUNT)
    new_shapes = (Line.parse("gate", "200,0,200,180"), replace(SHAPES[2], name="lobby"))
    with closing(Database(path)) as database:
        for index, kind in enumerate(("line", "zone")):
            with database.write() as connection:
                camera: StoredCamera = store_shapes(
                    connection, "camera0", [*SHAPES, *new_shapes[: index + 1]], FRAME_SIZE
                )
            start = time.process_time()
            recount_shapes(database, camera.name, threading.Event())
            yield f"a new {kind}, seconds of CPU", time.process_time() - start
        rows = History(database).read_totals(0, math.inf, "day", name="gate")
        yield "crossings of the line", sum(row.inward + row.outward for row in rows)
