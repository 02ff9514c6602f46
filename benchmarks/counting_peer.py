"""The peer's counts: ByteTrack from `trackers`, with supervision's `LineZone` and `PolygonZone`."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import product

import numpy as np
import supervision
from supervision import Position

from adaptdet_runtime.detection.model import FrameDetections
from benchmarks import peers
from benchmarks.counting_scores import Crossings

THRESHOLDS = 0.15, 0.3, 0.5
LOST_SECONDS = 1, 3
CONFIRMATION_COUNTS = 1, 2, 4  # supervision's `minimum_crossing_threshold`, in frames
ANCHORS = {"feet": Position.BOTTOM_CENTER, "centre": Position.CENTER}

TrackedFrames = list[tuple[float, supervision.Detections]]  # Each frame's seconds and tracked boxes


def iterate_tracker_settings(detections: list[FrameDetections], seconds: np.ndarray) -> Iterator[TrackedFrames]:
    """Yield ByteTrack's output for each combination of `THRESHOLDS` and `LOST_SECONDS`."""
    for threshold, lost_seconds in product(THRESHOLDS, LOST_SECONDS):
        update = peers.make_bytetrack(threshold, 1 / np.diff(seconds).mean(), lost_seconds)
        tracked = (update(*frame_detections) for frame_detections in detections)
        frames = [supervision.Detections(boxes, tracker_id=ids) for boxes, ids in tracked]
        yield list(zip(seconds.tolist(), frames, strict=True))


def iterate_crossings(frames: TrackedFrames, lines: dict[str, np.ndarray]) -> Iterator[Crossings]:
    """Yield the crossings of vertical `lines` for each anchor setting and each of `CONFIRMATION_COUNTS`."""
    anchor_sets = [Position.CENTER], [Position.CENTER_LEFT, Position.CENTER_RIGHT]
    for anchors, confirmation_count in product(anchor_sets, CONFIRMATION_COUNTS):
        crossings = defaultdict(list)
        for name, ends in lines.items():
            line = supervision.LineZone(*(supervision.Point(*end) for end in ends), anchors, confirmation_count)
            for seconds, detections in frames:
                for direction, mask in zip(("in", "out"), line.trigger(detections), strict=True):
                    crossings[name, direction] += [seconds] * int(mask.sum())
        yield crossings


def iterate_visits(frames: TrackedFrames, polygon: np.ndarray, anchor: str) -> Iterator[np.ndarray]:
    """Yield the (V, 2) starts and ends of the visits for each of `CONFIRMATION_COUNTS`.

    A visit lasts from a track's first frame inside until it is seen outside or for the last time.
    """
    for confirmation_count in CONFIRMATION_COUNTS:
        zone = supervision.PolygonZone(
            polygon.astype(int), [ANCHORS[anchor]], minimum_crossing_threshold=confirmation_count
        )
        open_visits = {}
        visits = []
        for seconds, detections in frames:
            for track, is_inside in zip(detections.tracker_id.tolist(), zone.trigger(detections), strict=True):
                if is_inside:
                    open_visits.setdefault(track, [seconds, seconds])[1] = seconds
                elif track in open_visits:
                    visits.append([open_visits.pop(track)[0], seconds])
        yield np.reshape([*visits, *open_visits.values()], (-1, 2))
