"""A processed frame, as subscribers and the web page get it."""

from typing import NamedTuple

import numpy as np

from adaptdet_runtime.detection.model import FrameDetections
from adaptdet_runtime.video.base import FramePixels


class Snapshot(NamedTuple):
    """It only refers to what the camera has computed anyway. Coordinates are in the frame's pixels."""

    camera: str
    time: float  # On the clock of the stored counts
    seconds: float  # From the source's first frame
    pixels: FramePixels  # Converted on request, and shared: do not write to it.
    boxes: np.ndarray  # (N, 4) of the tracked people
    ids: np.ndarray  # (N,)
    anchors: np.ndarray  # (N, 2)
    detections: FrameDetections  # Also the weak and the untracked ones
    shift: tuple[float, float]  # By which the scene has moved since the model learned it
