"""Rectangles that walk in separate lanes, and a detector that finds them by their brightness, for tests of `watch`."""

import csv
import json
import time
from datetime import timedelta
from fractions import Fraction

import av
import cv2
import numpy as np

from adaptdet_runtime.cli import main
from adaptdet_runtime.detection.model import FrameDetections

FPS = 5
SIZE = (240, 180)
DOOR = ("--line", "door=120,0,120,180")
HALL = ("--zone", "hall=90,0 190,0 190,180 90,180")


def draw_frames(seed=0, seconds=24, fps=FPS):
    """Return the frames, and the directions of the crossings of `DOOR`. Everyone who enters also leaves."""
    random = np.random.default_rng(seed)
    images = np.full((seconds * fps, SIZE[1], SIZE[0], 3), 40, np.uint8)
    directions = []
    for top in (8, 68, 128):
        start = random.uniform(0, 3)
        while True:
            pause = random.choice([0, 3])
            half_duration = 140 / random.uniform(35, 50)
            times = start + np.cumsum([0, half_duration * 160 / 140, pause, half_duration * 100 / 140])
            if times[-1] > seconds - 0.5:
                break
            is_inward = random.random() < 0.5
            positions = np.interp(np.arange(len(images)) / fps, times, [-10, 150, 150, 250])
            for image, x in zip(images, positions if is_inward else 240 - positions + 10, strict=True):
                if 0 < x < 240:
                    image[top : top + 44, max(round(x) - 8, 0) : round(x) + 8] = (230, 200 - top // 2, 150)
            directions.append("in" if is_inward else "out")
            start = times[-1] + random.uniform(3.5, 5)
    return images, sorted(directions)


def write_video(path, images, fps=FPS, size=SIZE, metadata=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        container.metadata.update(metadata or {})
        stream = container.add_stream(
            "libx264", Fraction(fps), {"preset": "ultrafast", "qp": "10", "threads": "1"} | options
        )
        stream.codec_context.width, stream.codec_context.height = size
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(cv2.resize(image, size))))
        container.mux(stream.encode())
    return path


def write_segments(directory, images, start, boundaries):
    """Write a file from each frame of `boundaries` to the next, named after its local time in whole seconds."""
    spans = zip(boundaries, [*boundaries[1:], len(images)], strict=True)
    return [
        write_video(directory / f"{start + timedelta(seconds=first / FPS):%Y%m%d_%H%M%S}.mp4", images[first:stop])
        for first, stop in spans
    ]


class StubGate:
    """Stands in for `GatedModel`."""

    def __init__(self, model, every_frame=False, floor=0.1):
        self.model = model
        self.scanned = 0.0
        self.image = None

    def detect(self, pixels, seconds):
        self.image = pixels.to_rgb()
        self.scanned += 1
        stats = cv2.connectedComponentsWithStats((self.image[..., 0] > 130).astype(np.uint8))[2][1:]
        stats = stats[stats[:, 4] > 30]
        boxes = np.hstack([stats[:, :2], stats[:, :2] + stats[:, 2:4]]).astype(np.float32)
        return FrameDetections(boxes, np.full(len(boxes), 0.9, np.float32))


def run_watch(*arguments):
    main(list(map(str, arguments)))


def read_events(path, *kinds):
    events = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
    return [event for event in events if not kinds or event["event"] in kinds]


def read_rows(events_path):
    return list(csv.DictReader(events_path.with_suffix(".totals.csv").read_text().splitlines()))


def read_counts(events_path):
    """Return the columns of the totals file that are whole numbers, by hour and name."""
    return {
        (row["hour"], row["name"]): tuple(int(row[column]) for column in ("in", "out", "entered"))
        for row in read_rows(events_path)
    }


def sum_column(events_path, column, name=None):
    return sum(float(row[column]) for row in read_rows(events_path) if name in (None, row["name"]))


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
