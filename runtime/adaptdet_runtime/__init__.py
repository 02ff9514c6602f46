"""Read video, run an adapted network, track and count, without PyTorch or Numba.

model = Model.load("lobby")
tracker = Tracker(frame_rate=10)
for frame in frames:
    tracks = tracker.update(model.detect(frame, threshold=0.1), image=frame)
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

# ONNX Runtime otherwise uploads usage events. It reads this variable once, when it is first imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from adaptdet_runtime.counting.camera_counter import CameraCounter
    from adaptdet_runtime.counting.counter import Counter
    from adaptdet_runtime.counting.events import count_trajectories
    from adaptdet_runtime.counting.shapes import Line, Zone
    from adaptdet_runtime.counting.trajectories import Trajectories
    from adaptdet_runtime.detection.model import Model
    from adaptdet_runtime.errors import InputError
    from adaptdet_runtime.tracking.tracker import Tracker

__version__ = "0.4.0"
__all__ = [
    "CameraCounter",
    "Counter",
    "InputError",
    "Line",
    "Model",
    "Tracker",
    "Trajectories",
    "Zone",
    "count_trajectories",
]

# Imported on first use, so that `adaptdet-watch --help` does not wait for OpenCV.
_MODULES = {
    "CameraCounter": "counting.camera_counter",
    "Counter": "counting.counter",
    "InputError": "errors",
    "Line": "counting.shapes",
    "Model": "detection.model",
    "Tracker": "tracking.tracker",
    "Trajectories": "counting.trajectories",
    "Zone": "counting.shapes",
    "count_trajectories": "counting.events",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'adaptdet_runtime' has no attribute {name!r}")
    return getattr(import_module(f"adaptdet_runtime.{_MODULES[name]}"), name)
