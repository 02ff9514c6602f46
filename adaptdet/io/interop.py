"""Conversion of detections to other libraries' types."""

from typing import Any

import numpy as np

from adaptdet.boxes import UNTRACKED, Detections
from adaptdet_runtime.errors import InputError


def to_supervision(detections: Detections) -> Any:
    """Convert one frame's detections to `supervision.Detections`, with confidences from 0 to 1.

    Raises:
        InputError: supervision is not installed, or the detections span several frames.
    """
    try:
        import supervision
    except ImportError:
        raise InputError("This needs supervision. Install it with: pip install 'adaptdet[supervision]'") from None
    frame_count = len(detections.frames.unique())
    if frame_count > 1:
        raise InputError(f"supervision holds one frame at a time, but these boxes are in {frame_count} frames.")
    boxes, scores, tracks = (
        column.detach().cpu().numpy().copy()
        for column in (detections.boxes, detections.as_probabilities().scores, detections.tracks)
    )
    return supervision.Detections(
        xyxy=boxes,
        confidence=scores,
        class_id=np.zeros(len(detections), int),
        tracker_id=None if (tracks == UNTRACKED).any() else tracks,
        data={"class_name": np.full(len(detections), "person")},
    )
