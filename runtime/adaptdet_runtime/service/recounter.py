"""Recount edited shapes over the stored history, while the cameras keep counting."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from adaptdet_runtime.errors import InputError
from adaptdet_runtime.storage.database import Database
from adaptdet_runtime.storage.history import History
from adaptdet_runtime.storage.recount import recount_shapes

WriteEvent = Callable[[str, str, dict[str, Any]], None]  # Takes the camera's name, the event's kind and its fields.

logger = logging.getLogger(__name__)


class Recounter:
    """Works on one camera at a time, on its own thread. What `close` interrupts is done after the next start."""

    def __init__(self, database: Database, write_event: WriteEvent) -> None:
        self._database = database
        self._write_event = write_event
        self._stop_signal = threading.Event()
        self._executor = ThreadPoolExecutor(1, "recount")
        self._jobs: dict[str, Future[None]] = {}

    def request(self, camera_name: str) -> Future[None]:
        """Queue a recount of those shapes of the camera that are marked for one."""
        self._jobs[camera_name] = self._executor.submit(self._recount, camera_name)
        return self._jobs[camera_name]

    def is_pending(self, camera_name: str) -> bool:
        """Return whether a recount of the camera is queued or running."""
        return camera_name in self._jobs and not self._jobs[camera_name].done()

    def wait(self) -> None:
        """Wait for the queued recounts."""
        wait(self._jobs.copy().values())

    def close(self) -> None:
        """Stop after the current transaction."""
        self._stop_signal.set()
        self._executor.shutdown()

    def _recount(self, camera_name: str) -> None:
        try:
            shapes = recount_shapes(self._database, camera_name, self._stop_signal)
            totals = History(self._database).read_running_totals(camera_name) if shapes else {}
            for shape in shapes:
                logger.info(
                    "%s of %s is new or edited, and was counted over the stored history.", shape.name, camera_name
                )
                counts = dict(zip(("in", "out", "entered"), totals.get(shape.name, (0, 0, 0)), strict=True))
                points = shape.geometry.points.astype(float).round(1).tolist()
                self._write_event(camera_name, "recount", {"name": shape.name, "points": points} | counts)
        except (OSError, InputError) as error:
            logger.warning("The history of %s cannot be recounted until its next start: %s", camera_name, error)
        except Exception as error:  # A future would hide it.
            logger.exception("The recount of %s failed: %r", camera_name, error)
