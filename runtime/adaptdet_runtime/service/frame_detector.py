"""Detection in consecutive frames of one camera, with a model that can be replaced while it runs."""

import logging
import math
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from adaptdet_runtime.counting.events import Event
from adaptdet_runtime.detection.model import BUNDLED_MODEL_PATH, NO_DETECTIONS, Model, resolve_model_file
from adaptdet_runtime.detection.motion_gate import GatedModel
from adaptdet_runtime.detection.view_monitor import ViewMonitor, compute_brightness
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.outputs.frame_collector import FrameCollector
from adaptdet_runtime.service.settings import CameraSettings
from adaptdet_runtime.tracking.tracker import Tracker
from adaptdet_runtime.video.base import TimedFrame

MODEL_CHECK_SECONDS = 1.0
MIN_SUB_STREAM_WIDTH = 640
SUB_STREAM_RATIO = 2  # A stream this many times as wide as the model needs is reported.

logger = logging.getLogger(__name__)


class FrameDetector:
    """Runs the model, the view monitor and the frame collector.

    Raises:
        InputError: if the model cannot be loaded, or the directory to collect in holds other files.
    """

    def __init__(self, settings: CameraSettings) -> None:
        self._settings = settings
        self.set_model(settings.model)
        self._collector = FrameCollector(settings.collect) if settings.collect else None
        self._check_time = time.monotonic()
        self._gate = GatedModel(self._model)
        self._gate_key: tuple[Model, tuple[int, int]] | None = None
        self._brightness = 128.0
        self._scan_count = 0  # Consecutive frames in which the network has run
        self.monitor = ViewMonitor()
        self.detections = NO_DETECTIONS  # Of the latest frame, in its pixels
        self.scanned = 0.0  # Frames' worth of pixels that the network has seen

    @property
    def threshold(self) -> float:
        """The score from which a box starts a track."""
        return self._gate.model.threshold if self._settings.threshold is None else self._settings.threshold

    @property
    def image(self) -> np.ndarray | None:
        """The RGB image from which `detections` come. Its resolution may be lower than the frame's."""
        return self._gate.image

    @property
    def has_motion(self) -> bool:
        """Whether the network has run on two frames in a row, which its periodic refresh does not cause."""
        return self._scan_count > 1

    def set_model(self, path: Path | None) -> None:
        """Load a model on the calling thread, or raise `InputError`. It is in use from the next frame."""
        file = resolve_model_file(path.absolute()) if path else BUNDLED_MODEL_PATH
        signature = _read_signature(file)
        self._model = Model.load(file)
        self._file = file
        self._signature = signature

    def detect(self, frame: TimedFrame) -> list[Event]:
        """Update `detections`, and return the `view` events."""
        self._check_model_file()
        size = frame.pixels.size
        if self._gate_key != (self._model, size):
            self._build_gate(self._model, size)
        gate = self._gate
        pixels = frame.pixels if self._settings.every_frame else frame.pixels.with_min_size(*self._input_size)
        scanned = gate.scanned
        detections = gate.detect(pixels, frame.seconds)
        if gate.scanned > scanned and gate.image is not None:
            self.detections = detections._replace(boxes=detections.boxes * (size[1] / len(gate.image)))
            self.scanned += gate.scanned - scanned
        self._scan_count = self._scan_count + 1 if gate.scanned > scanned else 0
        events = []
        if self.monitor.is_due(frame.seconds):
            grey = frame.pixels.to_grey()
            self._brightness = compute_brightness(grey, frame.pixels.video_range)
            events = self.monitor.check_view(gate.model, grey, self._brightness, frame.seconds)
        if self._collector and self.monitor.state != "blocked":
            self._collector.consider_frame(
                frame, self.detections, gate.model, self._brightness, self.monitor.state != "normal"
            )
        return events

    def _build_gate(self, model: Model, size: tuple[int, int]) -> None:
        self._gate_key = (model, size)
        self._input_size = model.decoding.compute_input_size(*size)
        if not self._settings.every_frame:
            model = replace(model, decoding=model.decoding.with_frame_size(*size))
        threshold = model.threshold if self._settings.threshold is None else self._settings.threshold
        self._gate = GatedModel(model, self._settings.every_frame, min(Tracker.floor, threshold))
        required_width = max(self._input_size[0], MIN_SUB_STREAM_WIDTH)
        if size[0] >= SUB_STREAM_RATIO * required_width:
            logger.info(
                "%s has %dx%d frames, and its model reads them at %dx%d. The camera's sub-stream would do if it has at "
                "least %dx%d, and would take a fraction of the time to decode.",
                *(
                    self._settings.name,
                    *size,
                    *self._input_size,
                    required_width,
                    math.ceil(required_width * size[1] / size[0]),
                ),
            )

    def _check_model_file(self) -> None:
        """Load a replaced file on another thread, while frames go on through the previous model."""
        if time.monotonic() - self._check_time >= MODEL_CHECK_SECONDS:
            self._check_time = time.monotonic()
            signature = _read_signature(self._file)
            if signature and signature != self._signature:
                self._signature = signature
                threading.Thread(target=self._reload_model, args=(self._file,), daemon=True).start()

    def _reload_model(self, file: Path) -> None:
        try:
            model = Model.load(file)
        except (InputError, OSError) as error:
            logger.warning("%s keeps its model. %s", self._settings.name, error)
            return
        if file == self._file:
            self._model = model
            logger.info("%s now uses the new %s.", self._settings.name, file)


def _read_signature(path: Path) -> tuple[int, int, int] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_mtime_ns, status.st_size, status.st_ino
    return None
