"""Draw boxes, track ids, lines, zones and totals into frames."""

import colorsys
from collections.abc import Mapping, Sequence

import cv2
import numpy as np

from adaptdet_runtime.counting.shapes import Line, Zone

GOLDEN_ANGLE = 137.5  # Degrees of hue from one track id to the next
SHAPE_COLOUR = (255, 214, 0)
UNTRACKED_COLOUR = (40, 200, 110)


def draw_people(image: np.ndarray, boxes: np.ndarray, ids: np.ndarray) -> None:
    """Outline (N, 4) boxes in an RGB image, in place. A box with an id above 0 gets that id and its colour."""
    for (x1, y1, x2, y2), track in zip(boxes.round().astype(int).tolist(), ids.tolist(), strict=True):
        colour = tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(track * GOLDEN_ANGLE / 360 % 1, 0.65, 1))
        cv2.rectangle(image, (x1, y1), (x2, y2), colour if track > 0 else UNTRACKED_COLOUR, max(len(image) // 400, 1))
        if track > 0:
            _draw_label(image, str(track), x1, y1, colour)


def draw_counts(
    image: np.ndarray, shapes: Sequence[Line | Zone], totals: Mapping[tuple[str, str], int], shift: tuple[float, float]
) -> None:
    """Draw lines and zones in place, with their totals, and with an arrow toward "in" on each line.

    Args:
        totals: by the shape's name and "in", "out", "enter" or "leave". It must give 0 for a missing key.
        shift: the pixels by which the scene has moved.
    """
    thickness = max(len(image) // 300, 1)
    for shape in shapes:
        vertices = (shape.points + shift).round().astype(np.int32)
        cv2.polylines(image, [vertices], isinstance(shape, Zone), SHAPE_COLOUR, thickness, cv2.LINE_AA)
        if isinstance(shape, Line):
            start, end = shape.points[len(vertices) // 2 - 1 :][:2] + shift
            midpoint = (start + end) / 2
            normal = (end - start)[::-1] * (1, -1) / np.hypot(*(end - start))
            tail, tip = np.array([midpoint, midpoint + normal * len(image) / 20]).astype(int).tolist()
            cv2.arrowedLine(image, tail, tip, SHAPE_COLOUR, thickness, cv2.LINE_AA, tipLength=0.35)
            text = f"{totals[shape.name, 'in']} in, {totals[shape.name, 'out']} out"
        else:
            entry_count = totals[shape.name, "enter"]
            text = f"{entry_count - totals[shape.name, 'leave']} now, {entry_count} in all"
        _draw_label(image, f"{shape.name}: {text}", vertices[0, 0] + 4, vertices[0, 1], SHAPE_COLOUR)


def _draw_label(image: np.ndarray, text: str, x: float, y: float, colour: tuple[int, ...]) -> None:
    scale = max(len(image) / 1300, 0.36)
    (width, height), _ = cv2.getTextSize(text, cv2.FONT_HERSHEY_SIMPLEX, scale, 1)
    left = int(min(max(x, 0), image.shape[1] - width - 4))
    bottom = int(min(max(y, height + 4), len(image)))
    cv2.rectangle(image, (left, bottom - height - 4), (left + width + 3, bottom), colour, cv2.FILLED)
    cv2.putText(image, text, (left + 2, bottom - 3), cv2.FONT_HERSHEY_SIMPLEX, scale, (0, 0, 0), 1, cv2.LINE_AA)
