"""Counting lines and zones, and the signed distance of points from them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import cv2
import numpy as np

from adaptdet_runtime.errors import InputError, check_range

MAX_VERTEX_COUNT = 256
MAX_COORDINATE = 1e6
BORDER_TOLERANCE = 0.02  # A vertex within this fraction of the frame from its border is on the border.


@dataclass(frozen=True, eq=False)
class Line:
    """A polyline. Across a line drawn from top to bottom, "in" is to the right. Reverse it to swap the directions."""

    name: str
    points: np.ndarray  # (K, 2) vertices in pixels, K >= 2

    @classmethod
    def parse(cls, name: str, coordinates: Any) -> Self:
        """Parse "x1,y1,x2,y2", with any further vertices, or a flat or nested list of those numbers.

        Raises:
            InputError: if the name is empty, or the coordinates are not at least two distinct vertices in pixels.
        """
        points = _parse_points(name, coordinates, "line", 2, "door=100,0,100,480")
        if len(points) < 2:
            raise InputError(f"The two ends of the line {name} are the same point.")
        return cls(name, points)

    def extend_past_border(self, frame_size: tuple[int, int]) -> Self:
        """Return the line with each end that meets the frame's border extended outward.

        The anchor of someone who is cut off by the border is outside the frame, and must still cross the line.
        """
        points = self.points.copy()
        normals = _compute_border_normals(self.points, frame_size)
        for end, neighbour in ((0, 1), (-1, -2)):
            direction = self.points[end] - self.points[neighbour]
            direction /= np.hypot(*direction)
            if (direction * normals[end]).max() > 0.2:  # A line that runs along the border keeps its length.
                points[end] += direction * max(frame_size)
        return replace(self, points=points)

    def compute_distances(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the (N,) signed distances in pixels, positive on the "in" side.

        Beyond an end of the line, the distance is that from the extension of its end segment.
        """
        if len(self.points) == 2:
            return _project_onto_segment(x, y, *self.points)[0]
        min_squares = np.full_like(x, np.inf)
        distances = np.zeros_like(x)
        for start, end in pairwise(self.points):
            normal, overshoot = _project_onto_segment(x, y, start, end)
            # Where a shared vertex is nearest, the segment with the smaller overshoot gives the correct sign.
            squares = normal**2 + 1.001 * overshoot**2
            distances = np.where(squares < min_squares, normal, distances)
            min_squares = np.minimum(squares, min_squares)
        return distances

    def compute_intersection_mask(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Return the (N,) mask of the steps from (N, 2) `starts` to (N, 2) `ends` that intersect the line."""
        mask = np.zeros(len(starts), bool)
        step_x, step_y = (ends - starts).T
        for start, end in pairwise(self.points):
            start_side, end_side = (
                _project_onto_segment(xy[:, 0], xy[:, 1], start, end)[0] > 0 for xy in (starts, ends)
            )
            first_area, second_area = (
                step_x * (vertex[1] - starts[:, 1]) - step_y * (vertex[0] - starts[:, 0]) for vertex in (start, end)
            )
            mask |= (start_side != end_side) & (first_area * second_area <= 0)
        return mask


@dataclass(frozen=True, eq=False)
class Zone:
    """A polygon. A stay shorter than `min_stay` seconds is not a visit."""

    name: str
    points: np.ndarray  # (K, 2) vertices in pixels, K >= 3
    min_stay: float = 0.0

    def __post_init__(self) -> None:
        check_range("min_stay", self.min_stay, 0)

    @classmethod
    def parse(cls, name: str, coordinates: Any, min_stay: float = 0.0) -> Self:
        """Parse "x,y x,y x,y ...", or a list of those pairs.

        Raises:
            InputError: if the name is empty, the coordinates are not a polygon in pixels, or `min_stay` is negative.
        """
        points = _parse_points(name, coordinates, "zone", 3, '"queue=0,0 200,0 200,100"')
        if not cv2.contourArea(cv2.convexHull(points)):
            raise InputError(f"The corners of the zone {name} lie on one line.")
        return cls(name, points, min_stay)

    def extend_past_border(self, frame_size: tuple[int, int]) -> Self:
        """Return the zone with each edge that runs along the frame's border moved outward.

        The anchor of someone who is cut off by the border is outside the frame, and must still be in the zone.
        """
        normals = _compute_border_normals(self.points, frame_size)
        edge_normals = np.where(normals == np.roll(normals, -1, 0), normals, 0)
        x, y = self.points.T
        orientation = np.sign(x @ np.roll(y, -1) - y @ np.roll(x, -1))
        outward = orientation * (np.roll(self.points, -1, 0) - self.points)[:, ::-1] * (1, -1)
        # The inner edge of a narrow zone is near the border too, but faces away from it.
        offsets = np.where(edge_normals * outward > 0, edge_normals, 0) * max(frame_size)
        points = []
        for point, incoming, outgoing in zip(self.points, np.roll(offsets, 1, 0), offsets, strict=True):
            points.append(point + incoming)
            if incoming.any() and outgoing.any():
                points.append(point + np.where(incoming, incoming, outgoing))
            points.append(point + outgoing)
        return replace(self, points=_remove_repeats(np.array(points, np.float32)))

    def compute_distances(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the (N,) signed distances from the boundary in pixels, positive inside by the even-odd rule."""
        min_squares = np.full_like(x, np.inf)
        is_inside = np.zeros(len(x), bool)
        for start, end in pairwise([*self.points, self.points[0]]):
            if (start == end).all():
                continue
            normal, overshoot = _project_onto_segment(x, y, start, end)
            min_squares = np.minimum(normal**2 + overshoot**2, min_squares)
            is_inside ^= ((start[1] > y) != (end[1] > y)) & ((normal > 0) == (end[1] > start[1]))
        return np.where(is_inside, np.float32(1), np.float32(-1)) * np.sqrt(min_squares)


def check_unique_names(lines: Sequence[Line], zones: Sequence[Zone]) -> None:
    """Raise `InputError` if two of the lines and zones have the same name."""
    names = [line.name for line in lines] + [zone.name for zone in zones]
    duplicates = [name for name in names if names.count(name) > 1]
    if duplicates:
        raise InputError(f"Two lines or zones are named {duplicates[0]}. Rename one.")


def _compute_border_normals(points: np.ndarray, frame_size: tuple[int, int]) -> np.ndarray:
    """Return (K, 2): per axis, -1 or 1 for a vertex on or past the frame's lower or upper limit, and otherwise 0."""
    fractions = points / frame_size
    return (fractions >= 1 - BORDER_TOLERANCE).astype(int) - (fractions <= BORDER_TOLERANCE)


def _project_onto_segment(
    x: np.ndarray, y: np.ndarray, start: np.ndarray, end: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each point's signed distance along the segment's normal, and its distance past the nearer end."""
    length = np.hypot(*(end - start))
    unit_x, unit_y = (end - start) / length
    offset_x = x - start[0]
    offset_y = y - start[1]
    tangential = offset_x * unit_x + offset_y * unit_y
    return offset_x * unit_y - offset_y * unit_x, tangential - tangential.clip(0, length)


def _parse_points(name: str, coordinates: Any, kind: str, min_vertex_count: int, example: str) -> np.ndarray:
    """Return the (K, 2) vertices, without consecutive repeats."""
    text = str(coordinates.tolist() if isinstance(coordinates, np.ndarray) else coordinates)
    numbers = [float(token) for token in re.findall(r"-?(?:\d+\.?\d*|\.\d+)", text)]
    has_vertices = len(numbers) >= 2 * min_vertex_count and len(numbers) % 2 == 0
    if not name or not has_vertices or not re.fullmatch(r"[-\d\s.,;()\[\]]*", text):
        raise InputError(
            f"A {kind} needs a name and its points in pixels, as in {example}, but is {name}={coordinates}."
        )
    if len(numbers) > 2 * MAX_VERTEX_COUNT:
        raise InputError(f"The {kind} {name} has {len(numbers) // 2} vertices. The limit is {MAX_VERTEX_COUNT}.")
    if max(map(abs, numbers)) > MAX_COORDINATE:
        raise InputError(f"The {kind} {name} has a coordinate beyond {MAX_COORDINATE:.0f} pixels.")
    if 0 < max(numbers) <= 1:
        raise InputError(f"The {kind} {name} is in fractions of the frame. Give it in pixels.")
    return _remove_repeats(np.array(numbers, np.float32).reshape(-1, 2))


def _remove_repeats(points: np.ndarray) -> np.ndarray:
    return points[np.append(True, np.diff(points, axis=0).any(1))]
