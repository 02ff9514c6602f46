"""The open checks, at most one per camera, and the results of finished ones."""

import shutil
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from adaptdet_runtime.errors import InputError, check_range
from adaptdet_runtime.service.supervisor import Service
from adaptdet_runtime.web.checks.check import Check, CheckState

CLIP_DIRECTORY = ".check-clips"
MIN_PERIOD_SECONDS = 10
MAX_PERIOD_SECONDS = 86_400
MAX_AGE_SECONDS = 7 * 86_400
EXPIRY_INTERVAL_SECONDS = 600
MAX_RESULT_COUNT = 50  # Per camera
OPEN_KEY = "check.open.{}"
RESULTS_KEY = "check.results.{}"


class CheckManager:
    """Resumes the checks that were open, and deletes every clip that belongs to none."""

    def __init__(self, service: Service, data_directory: Path) -> None:
        self._service = service
        self._directory = data_directory / CLIP_DIRECTORY
        self._checks: dict[str, Check] = {}
        self._lock = threading.RLock()
        for camera in service.settings.cameras:
            values = service.database.get_value(OPEN_KEY.format(camera.name), None)
            if values and (self._directory / values["id"]).is_dir():
                self._open_check(CheckState(**values))
        for path in set(self._directory.glob("*")) - {check.directory for check in self._checks.values()}:
            shutil.rmtree(path, ignore_errors=True)
        self.delete_stale_checks()
        self._closed = threading.Event()
        threading.Thread(target=self._run_expiry, name="check-expiry", daemon=True).start()

    def close(self) -> None:
        """Save the open checks for the next start."""
        self._closed.set()
        with self._lock:
            for check in self._checks.values():
                check.suspend()

    def start_check(self, camera: str, line_name: str, seconds: float) -> None:
        """Collect clips from the next `seconds` of a live camera, or from the whole of a recording.

        Raises:
            InputError: if the line does not exist, the camera has an open check, or its counts are not ready.
        """
        check_range("seconds", seconds, MIN_PERIOD_SECONDS, MAX_PERIOD_SECONDS)
        with self._lock:
            status = self._service.get_statuses()[camera]
            points = self._get_line_points(camera, line_name)
            if camera in self._checks:
                raise InputError(f"{camera} already has an open check. Finish or cancel it first.")
            if points is None:
                raise InputError(f"{camera} has no line named {line_name}.")
            if status.frame_size is None:
                raise InputError(f"{camera} has sent no picture yet.")
            if not status.is_live and (status.state != "finished" or status.is_recounting):
                raise InputError(f"{camera} is still being counted. Start the check when it has finished.")
            now = time.time()
            end_time = now + seconds if status.is_live else None
            size = list(status.frame_size)
            self._open_check(CheckState(uuid.uuid4().hex, camera, line_name, points, size, now, end_time))

    @contextmanager
    def lock_check(self, camera: str) -> Iterator[Check]:
        """Yield the camera's open check, or raise `InputError`."""
        with self._lock:
            if camera not in self._checks:
                raise InputError(f"{camera} has no open check.")
            yield self._checks[camera]

    def finish_check(self, camera: str) -> None:
        """Store the result, and delete the clips."""
        with self.lock_check(camera) as check:
            results = [check.compute_result(), *self.read_results(camera)]
            self._service.database.set_value(RESULTS_KEY.format(camera), results[:MAX_RESULT_COUNT])
            self.delete_check(camera)

    def delete_check(self, camera: str) -> None:
        with self.lock_check(camera) as check:
            check.delete()
            del self._checks[camera]

    def delete_stale_checks(self) -> None:
        """Delete the checks that have expired, or whose line was removed, or moved while clips were being collected."""
        with self._lock:
            for camera, check in list(self._checks.items()):
                state = check.state
                points = self._get_line_points(camera, state.line)
                is_moved = state.stage == "collecting" and points != state.points
                if points is None or is_moved or time.time() - state.start_time > MAX_AGE_SECONDS:
                    self.delete_check(camera)

    def read_results(self, camera: str) -> list[dict[str, Any]]:
        """Newest first."""
        return self._service.database.get_value(RESULTS_KEY.format(camera), [])

    def describe_checks(self, camera: str) -> dict[str, Any]:
        """The JSON of the camera's open check and its results."""
        with self._lock:
            check = self._checks.get(camera)
            return {"open": check and check.to_json(), "results": self.read_results(camera)}

    def _open_check(self, state: CheckState) -> None:
        key = OPEN_KEY.format(state.camera)
        self._checks[state.camera] = Check(self._service, key, state, self._directory / state.id)

    def _get_line_points(self, camera: str, name: str) -> list[list[float]] | None:
        status = self._service.get_statuses().get(camera)
        return next((line.points.tolist() for line in status.lines if line.name == name), None) if status else None

    def _run_expiry(self) -> None:
        while not self._closed.wait(EXPIRY_INTERVAL_SECONDS):
            self.delete_stale_checks()
