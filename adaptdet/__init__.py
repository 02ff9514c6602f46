"""Adapt a pedestrian detector to one camera from its unlabelled video.

video = adaptdet.open_video("lobby.mp4")
result = adaptdet.adapt(video)
result.detector.save("lobby.safetensors")
boxes = adaptdet.load("lobby.safetensors").detect(frame)
"""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from adaptdet_runtime import __version__
from adaptdet_runtime.errors import InputError

# Torch's idle threads otherwise spin, which makes a scan several times slower as soon as anything else wants a core.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

if TYPE_CHECKING:
    from adaptdet.boxes import Detections
    from adaptdet.detectors.loader import load
    from adaptdet.detectors.net.export import export_onnx
    from adaptdet.evaluation import evaluate
    from adaptdet.io.interop import to_supervision
    from adaptdet.io.labels import read_detections, read_labels, write_detections
    from adaptdet.io.video import open_video
    from adaptdet.methods.selection import adapt
    from adaptdet.mining.chunked_tracks import make_tracks
    from adaptdet.report.drawing import draw
    from adaptdet_runtime.tracking.tracker import Tracker

__all__ = [
    "Detections",
    "InputError",
    "Tracker",
    "__version__",
    "adapt",
    "draw",
    "evaluate",
    "export_onnx",
    "load",
    "make_tracks",
    "open_video",
    "read_detections",
    "read_labels",
    "to_supervision",
    "write_detections",
]

# Imported on first use, so that `adaptdet --help` does not wait for torch.
_MODULES = {
    "Detections": "boxes",
    "adapt": "methods.selection",
    "draw": "report.drawing",
    "evaluate": "evaluation",
    "export_onnx": "detectors.net.export",
    "load": "detectors.loader",
    "make_tracks": "mining.chunked_tracks",
    "open_video": "io.video",
    "read_detections": "io.labels",
    "read_labels": "io.labels",
    "to_supervision": "io.interop",
    "write_detections": "io.labels",
}


def __getattr__(name: str) -> Any:
    if name == "Tracker":
        return import_module("adaptdet_runtime.tracking.tracker").Tracker
    if name not in _MODULES:
        raise AttributeError(f"module 'adaptdet' has no attribute {name!r}")
    return getattr(import_module(f"adaptdet.{_MODULES[name]}"), name)


# Results draw themselves in Jupyter. That is registered here, since their classes lie below the code that draws.
if "IPython" in sys.modules and (_shell := sys.modules["IPython"].get_ipython()):
    import_module("adaptdet.report.notebook").register_formatters(_shell)
