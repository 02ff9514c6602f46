"""True crossings and visits from labelled tracks, by a fixed rule that shares no code with the counter, and scores.

A person crosses a line, or a zone's boundary, when their anchor passes it by a tenth of their box's height.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import cv2
import numpy as np

MARGIN = 0.1
MAX_TIME_ERROR = 1.0  # Seconds
MAX_LABEL_GAP = 1.0  # Seconds. Joined clips use a track number again.

Crossings = dict[tuple[str, str], list[float]]  # From a line's name and a direction to the times in seconds


class LabelledTracks(NamedTuple):
    """N labelled boxes."""

    tracks: np.ndarray  # (N,)
    seconds: np.ndarray  # (N,)
    boxes: np.ndarray  # (N, 4)
    anchor: str  # "feet" or "centre"

    def iterate_tracks(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield each track's (M,) seconds, (M, 2) anchors and (M,) margins in pixels."""
        order = np.lexsort((self.seconds, self.tracks))
        boxes = self.boxes[order]
        anchors = (boxes[:, :2] + boxes[:, 2:]) / 2
        if self.anchor == "feet":
            anchors[:, 1] = boxes[:, 3]
        heights = boxes[:, 3] - boxes[:, 1]
        is_break = (np.diff(self.tracks[order]) != 0) | (np.diff(self.seconds[order]) > MAX_LABEL_GAP)
        is_break |= np.hypot(*np.diff(anchors, axis=0).T) > 2 * heights[1:].clip(20)
        for rows in np.split(np.arange(len(order)), np.flatnonzero(is_break) + 1):
            yield self.seconds[order[rows]], anchors[rows], MARGIN * heights[rows]


def make_lines(width: int, height: int) -> dict[str, dict[str, np.ndarray]]:
    """Return the groups of lines to score, each as a mapping from a name to its (2, 2) ends in pixels."""
    grid = [(x, y) for x in (0.2, 0.4, 0.6, 0.8) for y in (0.35, 0.55, 0.75)]
    fractions = {
        "three": [(x, 0, x, 1) for x in (0.3, 0.5, 0.7)],
        "vertical": [(x, 0, x, 1) for x in (0.15, 0.22, 0.37, 0.43, 0.57, 0.63, 0.78, 0.85)],
        "horizontal": [(0, y, 1, y) for y in (0.33, 0.4, 0.47, 0.54, 0.61, 0.7, 0.8)],
        "diagonal": [(x, y, x + 0.5, 1 - y) for x in (0.05, 0.25, 0.45) for y in (0, 1)],
        "short": [(x, y - 0.1, x, y + 0.1) for x, y in grid],
        "border": [(0.04, 0, 0.04, 1), (0.96, 0, 0.96, 1), (0, 0.94, 1, 0.94)],
    }
    return {
        group: {f"{group}{index}": np.reshape(ends, (2, 2)) * (width, height) for index, ends in enumerate(lines)}
        for group, lines in fractions.items()
    }


def make_rectangle(width: int, height: int, limits: tuple[float, ...] = (0.25, 0.25, 0.75, 0.75)) -> np.ndarray:
    """Return the (4, 2) corners in pixels, from the left, top, right and bottom as fractions of the frame."""
    left, top, right, bottom = limits
    return np.float32([(left, top), (right, top), (right, bottom), (left, bottom)]) * np.float32([width, height])


def find_true_crossings(labels: LabelledTracks, lines: dict[str, np.ndarray]) -> Crossings:
    """Return the labels' crossings. A line whose end is at 0 spans the frame, so it has no ends."""
    crossings = defaultdict(list)
    for seconds, anchors, margins in labels.iterate_tracks():
        for name, (start, end) in lines.items():
            length = np.hypot(*(end - start))
            unit = (end - start) / length
            distances = (anchors - start) @ (unit[1], -unit[0])
            rows = np.flatnonzero(np.abs(distances) >= margins)
            for row in rows[1:][np.diff(distances[rows] > 0)]:
                nearest = np.flatnonzero((distances[:row] > 0) != (distances[row] > 0))[-1]
                if 0 in (*start, *end) or 0 <= (anchors[nearest : nearest + 2].mean(0) - start) @ unit <= length:
                    crossings[name, "in" if distances[row] > 0 else "out"].append(float(seconds[row]))
    return crossings


def find_true_visits(labels: LabelledTracks, polygon: np.ndarray) -> np.ndarray:
    """Return the (V, 2) seconds at which the labels' visits start and end."""
    visits = []
    for seconds, anchors, margins in labels.iterate_tracks():
        depths = np.array([cv2.pointPolygonTest(polygon, anchor, True) for anchor in anchors.tolist()]) / margins
        start = seconds[0] if depths[0] > 0 else None
        for time, depth in zip(seconds, depths, strict=True):
            if start is None and depth > 1:
                start = time
            elif start is not None and depth < -1:
                visits.append((start, time))
                start = None
        if start is not None:
            visits.append((start, seconds[-1]))
    return np.reshape(visits, (-1, 2))


def match_times(actual: Iterable[float], expected: Iterable[float]) -> tuple[int, list[float], list[float]]:
    """Return the size of a maximum matching within `MAX_TIME_ERROR`, then the unmatched times of each side."""
    pending = sorted(expected)
    match_count = 0
    extra = []
    missed = []
    for time in sorted(actual):
        while pending and pending[0] < time - MAX_TIME_ERROR - 1e-6:
            missed.append(pending.pop(0))
        if pending and pending[0] <= time + MAX_TIME_ERROR + 1e-6:
            pending.pop(0)
            match_count += 1
        else:
            extra.append(time)
    return match_count, extra, missed + pending


def score_crossings(actual: Crossings, expected: Crossings, names: Iterable[str]) -> np.ndarray:
    """Return the numbers of matched, counted and true crossings of the lines in `names`."""
    totals = np.zeros(3)
    for name in names:
        for key in ((name, "in"), (name, "out")):
            times = actual.get(key, []), expected.get(key, [])
            totals += match_times(*times)[0], *map(len, times)
    return totals


def score_visits(actual: np.ndarray, expected: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Return the errors in percent of the occupancy at `seconds` (MAE over the mean), the visits and the mean dwell."""
    if not len(actual):
        return np.array([100.0, -100.0, -100.0])
    occupancy, true_occupancy = (
        ((visits[:, :1] <= seconds + 1e-6) & (seconds + 1e-6 < visits[:, 1:])).sum(0) for visits in (actual, expected)
    )
    occupancy_error = np.abs(occupancy - true_occupancy).mean() / true_occupancy.mean()
    dwell_error = np.diff(actual).mean() / np.diff(expected).mean() - 1
    return 100 * np.array([occupancy_error, len(actual) / len(expected) - 1, dwell_error])
