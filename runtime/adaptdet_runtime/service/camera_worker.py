"""One camera's thread. It opens the source, counts, and starts a live camera again after a failure."""

import logging
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, repeat
from pathlib import Path

from adaptdet_runtime.console import format_error
from adaptdet_runtime.counting.shapes import Line, Zone
from adaptdet_runtime.detection.model import BUNDLED_MODEL_NAME, Model
from adaptdet_runtime.errors import InputError, get_first_line, redact_addresses
from adaptdet_runtime.service.camera_run import CameraRun, RunContext
from adaptdet_runtime.service.live_run import LiveRun
from adaptdet_runtime.service.recording_run import RecordingRun
from adaptdet_runtime.service.settings import CameraSettings
from adaptdet_runtime.service.status import CameraStatus

RESTART_DELAYS = (1, 5, 15, 60)  # Seconds. The last repeats: cameras lock out a client that retries a password quickly.

logger = logging.getLogger(__name__)


class CameraWorker:
    """Any thread may call its methods.

    Args:
        is_waiting: wait for a live source that does not answer, and start again after any failure.
    """

    def __init__(self, settings: CameraSettings, is_waiting: bool) -> None:
        self.settings = settings
        self.run: CameraRun | None = None  # The current attempt, or the latest
        self.error: Exception | None = None  # Of the latest attempt, until a later one has a frame
        self.has_counted = False
        self._is_waiting = is_waiting
        self._lock = threading.Lock()
        self._stop_signal = threading.Event()
        self._done_signal = threading.Event()
        self._state = ("connecting", time.time())

    @property
    def is_done(self) -> bool:
        return self._done_signal.is_set()

    def open(self) -> CameraRun:
        """Load the model and open the source on the calling thread, or raise `InputError`."""
        with self._lock:
            self.run = (
                LiveRun(self.settings, self._is_waiting) if self.settings.is_live else RecordingRun(self.settings)
            )
            return self.run

    def start(self, context: RunContext) -> None:
        """Start the thread."""
        self._context = context
        threading.Thread(target=self._work, name=f"camera {self.settings.name}", daemon=True).start()

    def stop(self) -> None:
        """Ask the thread to store what it has counted, and to end."""
        self._stop_signal.set()
        if self.run:
            self.run.stop()

    def wait(self, timeout: float | None = None) -> bool:
        """Return whether the thread has ended, or never started, within `timeout` seconds."""
        return not hasattr(self, "_context") or self._done_signal.wait(timeout)

    def set_shapes(self, lines: Sequence[Line], zones: Sequence[Zone]) -> None:
        """Replace the shapes, in the pixels of the current frames, or raise `InputError`."""
        with self._lock:
            settings = replace(self.settings, lines=lines, zones=zones, frame_size=None)
            if self.run:
                self.run.set_shapes(lines, zones)
            self.settings = settings

    def set_model(self, path: Path | None) -> None:
        """Load a model and use it from the next frame, or raise `InputError`."""
        with self._lock:
            if self.run:
                self.run.detector.set_model(path)
            else:
                Model.load(path.absolute() if path else BUNDLED_MODEL_NAME)
            self.settings = replace(self.settings, model=path)

    def get_status(self) -> CameraStatus:
        """Return the current status."""
        settings = self.settings
        run = self.run
        state, reason = self._get_state(run)
        if state != self._state[0]:
            self._state = (state, time.time())
        model = str(settings.model or BUNDLED_MODEL_NAME)
        status = CameraStatus(
            settings.name,
            state,
            reason,
            self._state[1],
            settings.is_live,
            model,
            settings.anchor,
            settings.lines,
            settings.zones,
        )
        if run is None:
            return status
        return replace(
            status,
            anchor=run.anchor,
            lines=[shape for shape in run.shapes if isinstance(shape, Line)],
            zones=[shape for shape in run.shapes if isinstance(shape, Zone)],
            frame_size=run.frame_size,
            fps=run.fps if state == "running" else 0.0,
            people=run.people_count,
            occupancy=run.occupancy,
            view=run.detector.monitor.state,
        )

    def _get_state(self, run: CameraRun | None) -> tuple[str, str | None]:
        if isinstance(run, LiveRun) and run.is_receiving and not run.stop_signal.is_set():
            return "running", None
        if self.error:
            return "failed", describe_error(self.error)
        if self.is_done:
            return "finished", None
        if isinstance(run, LiveRun) and (run.source.failure or run.snapshot):
            return "away", f"{run.source.name}: {run.source.failure or 'it sends no frames'}."
        return "running" if run and run.snapshot else "connecting", None

    def _work(self) -> None:
        delays = chain(RESTART_DELAYS, repeat(RESTART_DELAYS[-1]))
        run = self.run
        try:
            while not self._attempt_run(run) and not self._stop_signal.wait(next(delays)):
                run = None
                self._is_waiting = True
        finally:
            self._done_signal.set()
            self._context.end_signal.set()

    def _attempt_run(self, run: CameraRun | None) -> bool:
        """Return whether the camera has ended for good."""
        previous_error = self.error
        try:
            run = run or self.open()
            if self._stop_signal.is_set():
                run.stop()
            self.error = None
            run.run(self._context)
        except InterruptedError:
            return True
        except Exception as error:  # Whatever it is, it must not affect the other cameras.
            self.error = error
            self.has_counted |= bool(run and run.snapshot)
            if run:
                run.stop()
            is_final = not self.settings.is_live or (isinstance(run, LiveRun) and run.source.is_recording)
            if not is_final and (self._is_waiting or self.has_counted):
                self._report_failure(error, is_repeat=str(error) == str(previous_error))
                self._context.end_signal.set()
                return False
        return True

    def _report_failure(self, error: Exception, is_repeat: bool) -> None:
        if not is_repeat:
            logger.error("%s has stopped, and is started again: %s", self.settings.name, describe_error(error))
        with suppress(OSError):
            heartbeat = {"fps": 0.0, "lag": 0.0, "scanned": 0.0, "people": 0, "connected": False, "skipped": 0}
            self._context.write_event(self.settings.name, "heartbeat", heartbeat | {"occupancy": {}, "view": "normal"})


def describe_error(error: Exception) -> str:
    """Return one line about any error, with no address in it."""
    if isinstance(error, InputError | OSError):
        return format_error(error)
    return redact_addresses(f"{type(error).__name__}: {get_first_line(error)}")
