"""Record a camera, run `adaptdet adapt` in another process, and hand over the new model."""

import logging
import os
import re
import shutil
import subprocess
import sysconfig
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from adaptdet_runtime.console import format_error
from adaptdet_runtime.detection.model import MODEL_FILE, Model
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.files import hash_file
from adaptdet_runtime.service.supervisor import Service
from adaptdet_runtime.video.sources import is_live
from adaptdet_runtime.video.writer import VideoWriter
from adaptdet_runtime.web.frames import MAX_FPS, iterate_live_frames

PROGRESS_PATTERN = re.compile(r"adaptdet: ([^:]+): ([\d,]+) of ([\d,]+)")
NICENESS = 10  # Counting keeps priority over training.
WORK_DIRECTORY = ".adapting"

logger = logging.getLogger(__name__)


def find_adapt_command() -> list[str] | None:
    """The `adaptdet adapt` of this Python environment or of PATH, or None if only the runtime is installed."""
    executable = shutil.which("adaptdet", path=sysconfig.get_path("scripts")) or shutil.which("adaptdet")
    return [executable, "adapt"] if executable else None


class AdaptationJob:
    """Runs on its own thread. The recording and the run directory show people, so only the model is kept.

    Args:
        seconds: how long to record a live camera. A recording is adapted on as it is.
        install_model: called with the path of the new model, which is in `data_directory`/models.
    """

    def __init__(
        self,
        service: Service,
        camera: str,
        seconds: float,
        command: list[str],
        data_directory: Path,
        install_model: Callable[[Path], None],
    ) -> None:
        self.message = "Starting…"
        self.progress: float | None = None  # Of the current stage, from 0 to 1
        self._service = service
        self._camera = camera
        self._seconds = seconds
        self._command = command
        self._data_directory = data_directory
        self._work_directory = data_directory.absolute() / WORK_DIRECTORY
        self._install_model = install_model
        self._process: subprocess.Popen[str] | None = None
        self._cancelled = threading.Event()
        self._thread = threading.Thread(target=self._run_stages, name="adaptation", daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def cancel(self) -> None:
        """Stop the job, and wait until its files are deleted."""
        self._cancelled.set()
        while self.is_running:
            if self._process:
                self._process.kill()
            self._thread.join(0.1)

    def _run_stages(self) -> None:
        try:
            self._work_directory.mkdir(0o700, exist_ok=True)
            sources = self._service.get_camera(self._camera).source
            if is_live(sources[0]):
                sources = [str(self._record_camera())]
            model_path = self._adapt_model(sources)
            self._install_model(model_path)
            self.message = "Adapted. The new model is counting now."
        except (InputError, OSError) as error:
            self.message = f"Adapting did not finish, so the model is unchanged. {format_error(error)}"
            if self._cancelled.is_set():
                self.message = "Adapting was cancelled, so the model is unchanged."
        finally:
            self.progress = None
            shutil.rmtree(self._work_directory, ignore_errors=True)
        logger.info("%s: %s", self._camera, self.message)

    def _record_camera(self) -> Path:
        """Outages do not count toward the duration."""
        path = self._work_directory / "recording.mp4"
        frames = iterate_live_frames(self._service, self._camera, self._cancelled)
        seconds = 0.0
        previous_time = None
        with closing(frames), VideoWriter(path, MAX_FPS) as writer:
            for snapshot in frames:
                seconds += min(abs(snapshot.time - (previous_time or snapshot.time)), 2.0)
                previous_time = snapshot.time
                if seconds >= self._seconds:
                    break
                writer.add(snapshot.pixels.to_rgb(), seconds)
                self.progress = seconds / self._seconds
                remaining = time.strftime("%M:%S", time.gmtime(self._seconds - seconds))
                self.message = f"Step 1 of 2: recording, {remaining} left. Counting goes on."
        return path

    def _adapt_model(self, sources: list[str]) -> Path:
        if self._cancelled.is_set():
            raise InputError("Cancelled.")
        self.progress = None
        self.message = "Step 2 of 2: learning from the video. This takes several minutes, and counting goes on."
        run_directory = self._work_directory / "run"
        arguments = [*self._command, *map(os.path.abspath, sources), "--out", str(run_directory)]
        last_line = ""
        with subprocess.Popen(
            arguments,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        ) as process:
            self._process = process
            with suppress(AttributeError, OSError):  # Windows has no setpriority.
                os.setpriority(os.PRIO_PROCESS, process.pid, NICENESS)
            assert process.stdout
            for line in process.stdout:
                last_line = line.strip() or last_line
                self._update_progress(last_line)
        if process.returncode:
            raise InputError(last_line.removeprefix("adaptdet: ")[:300])
        if not (run_directory / MODEL_FILE).exists():
            raise InputError("The video showed too few people to learn from. Try again at a busier time.")
        Model.load(run_directory / MODEL_FILE)  # Raises before the config file names a damaged model.
        model_path = self._data_directory / "models" / f"{hash_file(run_directory / MODEL_FILE)[:12]}.onnx"
        model_path.parent.mkdir(exist_ok=True)
        return (run_directory / MODEL_FILE).replace(model_path)

    def _update_progress(self, line: str) -> None:
        match = PROGRESS_PATTERN.fullmatch(line)
        if match:
            completed, total = (int(number.replace(",", "")) for number in match.group(2, 3))
            self.progress = completed / max(total, 1)
            self.message = f"Step 2 of 2: learning from the video. {match[1]}, {self.progress:.0%}."
