"""The service: every camera on its own thread, one database, and the outputs."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import cv2

from adaptdet_runtime.callbacks import Callbacks
from adaptdet_runtime.counting.events import Event
from adaptdet_runtime.counting.shapes import Line, Zone
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.outputs.dispatcher import Dispatcher
from adaptdet_runtime.service.camera_names import resolve_camera_name
from adaptdet_runtime.service.camera_run import RunContext
from adaptdet_runtime.service.camera_worker import CameraWorker, describe_error
from adaptdet_runtime.service.recording_reader import iterate_stored_frames
from adaptdet_runtime.service.recording_run import RecordingRun
from adaptdet_runtime.service.recounter import Recounter
from adaptdet_runtime.service.settings import CameraSettings, Settings
from adaptdet_runtime.service.snapshot import Snapshot
from adaptdet_runtime.service.status import CameraStatus
from adaptdet_runtime.storage.cameras import check_shapes_in_frame, require_camera
from adaptdet_runtime.storage.event_log import append_events
from adaptdet_runtime.storage.groups import LineGroup
from adaptdet_runtime.storage.history import History
from adaptdet_runtime.storage.hours import format_time
from adaptdet_runtime.video.base import FramePixels

POLL_SECONDS = 0.5

logger = logging.getLogger(__name__)


class Service:
    """A context manager. The constructor opens the database and the outputs, and `run` counts.

    Any thread may call the other methods. Those that take a camera's name raise `InputError` for an unknown one.

    Raises:
        InputError: if an output cannot be used, or the only camera of a command line cannot be opened.
    """

    def __init__(self, settings: Settings) -> None:
        cv2.setNumThreads(0)  # Cameras run side by side instead.
        self.settings = settings
        self._lock = threading.RLock()
        self._stop_signal = threading.Event()
        self._is_running = False
        self._start_time = time.time()
        self._camera_errors = dict(settings.camera_errors)
        is_waiting = settings.is_service or bool(settings.web)
        self._workers = {camera.name: CameraWorker(camera, is_waiting) for camera in settings.cameras}
        with ExitStack() as stack:
            stack.callback(self._stop_workers)
            if len(self._workers) == 1 and not is_waiting:
                self._open_only_camera()
            self._dispatcher = Dispatcher(
                settings.database, settings.events, settings.totals, settings.mqtt, not settings.web
            )
            stack.enter_context(closing(self._dispatcher))
            self._dispatcher.groups = settings.groups
            self.database = self._dispatcher.database
            self._adopt_stored_name()
            stack.pop_all()
        self.mqtt = self._dispatcher.publisher
        self.history = History(self.database)
        self._recounter = Recounter(self.database, self.write_event)
        self._context = RunContext(
            self.database,
            settings.heartbeat,
            lambda: self.groups,
            Callbacks(),
            self._recounter,
            self.write_event,
            threading.Event(),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with closing(self._dispatcher), closing(self._recounter):
            self._stop_workers()

    @property
    def groups(self) -> Sequence[LineGroup]:
        return self._dispatcher.groups

    def run(self) -> None:
        """Count until every camera has ended, `stop` is called, or Ctrl-C. With `web`, cameras may end.

        Raises:
            KeyboardInterrupt: if Ctrl-C interrupts a recording. It ends live cameras normally.
            Exception: without `web`, the error of the first camera that has failed for good, once all have ended.
        """
        for name, message in self._camera_errors.items():
            logger.error("%s is not started. %s", name, message)
        try:
            self._dispatcher.start()
            with self._lock:
                self._is_running = True
                for worker in self._workers.values():
                    worker.start(self._context)
            errors = self._supervise()
        except KeyboardInterrupt:
            if not self.settings.web and not all(
                worker.settings.is_live or worker.is_done for worker in self._list_workers()
            ):
                raise
            errors = []
        finally:
            self._is_running = False
            earlier_errors = [worker.error for worker in self._list_workers()]
            self._stop_workers()
        errors += [
            worker.error for worker in self._list_workers() if worker.error and worker.error not in earlier_errors
        ]
        if errors:
            raise errors[0]

    def stop(self) -> None:
        """Make `run` return."""
        self._stop_signal.set()
        self._context.end_signal.set()

    def add_camera(self, settings: CameraSettings) -> None:
        """Start another camera. A failure to open it shows in its status."""
        with self._lock:
            if settings.name in self._workers:
                raise InputError(f"There is a camera named {settings.name} already.")
            replace(
                self.settings, cameras=[*(worker.settings for worker in self._workers.values()), settings], groups=()
            )
            self._camera_errors.pop(settings.name, None)
            self._start_worker(settings)

    def remove_camera(self, name: str) -> None:
        """Stop a camera. Its history stays."""
        with self._lock:
            if self._camera_errors.pop(name, None) is None:
                self._stop_worker(name)
                del self._workers[name]

    def restart_camera(self, name: str, settings: CameraSettings | None = None) -> None:
        """Stop a camera, and start it with these settings or its present ones."""
        with self._lock:
            if settings and (settings.name != name or name in self._camera_errors):
                self.remove_camera(name)
                self.add_camera(settings)
            else:
                self._stop_worker(name)
                self._start_worker(settings or self.get_camera(name))

    def get_camera(self, name: str) -> CameraSettings:
        """Return a camera's current settings. Its `source` may hold a password."""
        return self._get_worker(name).settings

    def set_shapes(self, name: str, lines: Sequence[Line], zones: Sequence[Zone]) -> None:
        """Replace a camera's shapes, in the pixels of its current frames, with no gap. Its history is recounted."""
        self._get_worker(name).set_shapes(lines, zones)

    def set_model(self, name: str, path: Path | None) -> None:
        """Load a model, or the bundled one for None, and use it from the camera's next frame."""
        self._get_worker(name).set_model(path)

    def set_groups(self, groups: Sequence[LineGroup]) -> None:
        """Replace the `inside` groups."""
        self._dispatcher.groups = list(groups)

    def get_statuses(self) -> dict[str, CameraStatus]:
        """Return every camera's status, also of those whose settings are invalid."""
        statuses = {
            name: replace(worker.get_status(), is_recounting=self._recounter.is_pending(name))
            for name, worker in self._workers.copy().items()
        }
        errors = self._camera_errors.copy()
        return statuses | {
            name: CameraStatus(name, "failed", message, self._start_time) for name, message in errors.items()
        }

    def get_snapshot(self, name: str) -> Snapshot | None:
        """Return the camera's latest frame with its people, or None before its first."""
        run = None if name in self._camera_errors else self._get_worker(name).run
        return run.snapshot if run else None

    def iterate_recording_frames(self, name: str) -> Iterator[tuple[float, FramePixels]]:
        """Decode a camera's recording again, and yield each frame's time, on the clock of its counts, and pixels."""
        with self.database.read() as connection:
            camera_id = require_camera(connection, name).id
        return iterate_stored_frames(self.database, camera_id, self.get_camera(name))

    def subscribe_frames(self, callback: Callable[[Snapshot], object]) -> Callable[[], object]:
        """Call `callback` on each camera's thread with every frame. Return a function that unsubscribes it."""
        return self._context.frame_callbacks.add(callback)

    def subscribe_events(self, callback: Callable[[Event], object]) -> Callable[[], object]:
        """Call `callback` on the output thread with every stored event. Return a function that unsubscribes it."""
        return self._dispatcher.event_callbacks.add(callback)

    def write_event(self, camera: str, kind: str, fields: dict[str, Any]) -> None:
        """Store an event of the present time, and deliver it to every output.

        Raises:
            OSError: if the database cannot be written.
        """
        worker = self._workers.get(camera)
        run = worker.run if worker else None
        event = {"event": kind, "camera": camera, "time": format_time(time.time()), "seconds": 0.0, "frame": 0}
        with self.database.write() as connection:
            append_events(
                connection,
                [event | (run.get_position() if run else {}) | fields | {"source": run.source_id if run else ""}],
            )

    def _open_only_camera(self) -> None:
        """Refuse what can be refused before any file is created."""
        run = self._list_workers()[0].open()
        if isinstance(run, RecordingRun) and not (self.settings.database and self.settings.database.exists()):
            check_shapes_in_frame(run.settings.shapes, run.settings.frame_size or run.source_size, run.settings.name)

    def _adopt_stored_name(self) -> None:
        """Give a recording that is named after its file the name of the stored camera to which it belongs."""
        for worker in self._list_workers():
            if isinstance(worker.run, RecordingRun) and worker.settings.is_name_inferred:
                with self.database.read() as connection:
                    name = resolve_camera_name(connection, worker.settings, worker.run.clips)
                worker.settings = worker.run.settings = replace(worker.settings, name=name)
                self._workers = {name: worker}
                self.set_groups(
                    [replace(group, lines=[(name, line) for _, line in group.lines]) for group in self.groups]
                )

    def _supervise(self) -> list[Exception]:
        """Return the cameras' errors when nothing more will be counted."""
        reported: set[CameraWorker] = set()
        while not (self._stop_signal.is_set() or self._dispatcher.is_pipe_closed):
            self._context.end_signal.clear()
            workers = self._list_workers()
            # A live camera that has never had a frame is started again only as long as another camera keeps working.
            if not self.settings.web and all(
                worker.is_done or (worker.error and not worker.has_counted) for worker in workers
            ):
                self._recounter.wait()
                errors = [worker.error for worker in workers if worker.error]
                return errors + [InputError(message) for message in self._camera_errors.values()]
            for worker in set(workers) - reported:
                if worker.is_done and worker.error:
                    logger.error("%s has stopped: %s", worker.settings.name, describe_error(worker.error))
                    reported.add(worker)
            self._context.end_signal.wait(POLL_SECONDS)
        return []

    def _list_workers(self) -> list[CameraWorker]:
        return list(self._workers.copy().values())

    def _get_worker(self, name: str) -> CameraWorker:
        try:
            return self._workers[name]
        except KeyError:
            raise InputError(self._camera_errors.get(name) or f"There is no camera named {name}.") from None

    def _start_worker(self, settings: CameraSettings) -> None:
        self._workers[settings.name] = CameraWorker(settings, is_waiting=True)
        if self._is_running:
            self._workers[settings.name].start(self._context)

    def _stop_worker(self, name: str) -> None:
        worker = self._get_worker(name)
        worker.stop()
        worker.wait()

    def _stop_workers(self) -> None:
        with self._lock:
            for worker in self._workers.values():
                worker.stop()
            for worker in self._workers.values():
                worker.wait()
