"""The frames and boxes of the page's before-and-after viewer."""

from collections.abc import Mapping
from typing import Any

import torch

from adaptdet.boxes import Detections
from adaptdet.io.video import Video
from adaptdet.report.pictures import encode_frame

FRAME_COUNT = 24
BOX_COLOURS = ("#ffb000", "#35e06f", "#3fc6ff", "#ff4fd8", "#f5f54a")  # Bright, to be visible on any footage
MAX_BOXES_PER_FRAME = 150


def build_viewer_data(
    video: Video, results: Mapping[str, Detections], thresholds: Mapping[str, float], titles: Mapping[str, str]
) -> dict[str, Any]:
    """Build the JSON values for `viewer.js`. All three mappings are keyed by result name.

    Each box is x1, y1, x2, y2, score, track. Frames count from 1, as in the detection files.
    """
    frames = []
    box_counts = []
    adapted = results.get("adapted", Detections.empty()).above(thresholds.get("adapted", 0))
    for number, image in video.spread(FRAME_COUNT):
        boxes = [_format_boxes(detections[detections.frames == number]) for detections in results.values()]
        frames.append({"number": number + 1, "image": encode_frame(image), "boxes": boxes})
        box_counts.append(int((adapted.frames == number).sum()))
    return {
        "start": box_counts.index(max(box_counts)) if box_counts else 0,  # The frame with the most people
        "colours": BOX_COLOURS,
        "width": video.width,
        "height": video.height,
        "frames": frames,
        "results": [
            {"name": titles[name], **_compute_slider_range(detections, thresholds.get(name, 0.0))}
            for name, detections in results.items()
        ],
    }


def _format_boxes(detections: Detections) -> list[list[float]]:
    best = detections[detections.scores.argsort(descending=True, stable=True)[:MAX_BOXES_PER_FRAME]]
    boxes = best.boxes.double().round(decimals=1)
    scores = best.scores.double().round(decimals=4)
    return torch.column_stack([boxes, scores, best.tracks]).tolist()


def _compute_slider_range(detections: Detections, threshold: float) -> dict[str, float]:
    low, high = map(float, detections.scores.aminmax()) if len(detections) else (threshold - 1, threshold + 1)
    return {"threshold": threshold, "low": min(low, threshold) - 0.01, "high": max(high, threshold) + 0.01}
