"""Open the database with its outputs, and keep the outputs up to date on one thread."""

import json
import logging
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from adaptdet_runtime.callbacks import Callbacks
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.outputs import events_file, mqtt
from adaptdet_runtime.outputs.events_file import EventsFile
from adaptdet_runtime.outputs.totals_file import TotalsFile, has_totals_rows, make_overwrite_error
from adaptdet_runtime.storage.database import Database, write_value
from adaptdet_runtime.storage.event_log import BATCH_SIZE, prune_heartbeats, read_last_event_id, read_logged_events
from adaptdet_runtime.storage.groups import LineGroup
from adaptdet_runtime.storage.takeover import get_state_path, import_events, is_current_totals_file

TOTALS_INTERVAL_SECONDS = 2.0
MAX_TOTALS_DUTY = 0.05  # The fraction of the time spent on the totals file while old hours keep changing

logger = logging.getLogger(__name__)


class Dispatcher:
    """Delivers the database's events and totals. An output that fails catches up when it works again.

    Args:
        database_path: None for a temporary database, of which nothing carries over to the next start.
        events_path: None to print the events, unless `is_printing` is false.

    Raises:
        InputError: if a file holds something that would be lost, or another process writes to it.
    """

    def __init__(
        self,
        database_path: Path | None,
        events_path: Path | None,
        totals_path: Path | None,
        mqtt_url: str | None,
        is_printing: bool = True,
    ) -> None:
        self.groups: Sequence[LineGroup] = ()
        self.event_callbacks = Callbacks()
        self.publisher = mqtt.Publisher(mqtt_url) if mqtt_url else None
        self.is_pipe_closed = False
        self._is_printing = is_printing and events_path is None
        self._failing_outputs: set[str] = set()
        self._stop_signal = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._next_totals_time = 0.0
        self._pruned_id = 0
        has_events = bool(events_path and (events_path.exists() or get_state_path(events_path).exists()))
        if (
            totals_path
            and not (database_path and database_path.exists())
            and has_totals_rows(totals_path)
            and not has_events
        ):
            raise make_overwrite_error(totals_path)
        with ExitStack() as stack:
            self._open_outputs(stack, database_path, events_path)
            self._totals_file = TotalsFile(totals_path, self.database) if totals_path else None
            has_rows = self._totals_file and not self._totals_file.is_known and has_totals_rows(self._totals_file.path)
            if self._events_file:
                if self.database.get_value(events_file.CURSOR_KEY) is None:
                    self._import_events_file(self._events_file)
                self._events_file.resume(self.database)
            if self._totals_file:
                if has_rows and not self._totals_file.is_known:
                    raise make_overwrite_error(self._totals_file.path)
                with self.database.write() as connection:
                    self._totals_file.claim(connection)
            if self.publisher:
                self.publisher.attach(self.database)
            with self.database.read() as connection:
                self._announced_id = read_last_event_id(connection)
            self._resources = stack.pop_all()

    def start(self) -> None:
        """Start delivering."""
        self._thread.start()
        if self.publisher:
            self.publisher.start()

    def close(self) -> None:
        """Deliver what is left, and close the database.

        Raises:
            OSError: if an output is still failing. The next start delivers the rest.
        """
        with self._resources:
            self._stop_signal.set()
            self.database.commit_signal.set()
            if self._thread.is_alive():
                self._thread.join()
            if self.publisher:
                self._resources.callback(self.publisher.close)
            self.flush()

    def flush(self) -> None:
        """Bring the printed events and both files up to date on the calling thread, while the other is not running."""
        self._announce_events()
        self._deliver_events_file()
        self._update_totals_file()

    def _open_outputs(self, stack: ExitStack, database_path: Path | None, events_path: Path | None) -> None:
        """Open the file that exists first, so that its refusal leaves no new file."""
        path = database_path or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="adaptdet-")), "events.db")
        self._events_file = None
        if events_path and events_path.exists():
            self._events_file = stack.enter_context(closing(EventsFile(events_path)))
        self.database = stack.enter_context(closing(Database(path)))
        if events_path and not self._events_file:
            self._events_file = stack.enter_context(closing(EventsFile(events_path)))

    def _import_events_file(self, file: EventsFile) -> None:
        """Take over a file that is new to the database, with its totals, in one transaction."""
        totals_path = self._totals_file.path if self._totals_file and not self._totals_file.is_known else None
        if self._totals_file and totals_path and is_current_totals_file(totals_path):
            self._totals_file.save_backup()  # Its database is lost, and not all of its columns can be imported.
        size = file.repair(None)
        with self.database.write() as connection:
            takeover = import_events(connection, file.path, totals_path)
            write_value(connection, events_file.CURSOR_KEY, {"id": read_last_event_id(connection), "size": size})
            if self.publisher and takeover.count_total:
                write_value(connection, mqtt.CURSOR_KEY, takeover.published_id)
            if self._totals_file:
                self._totals_file.claim(connection)
        if takeover.count_total:
            logger.info("%d earlier counts of %s are now in %s.", takeover.count_total, file.path, self.database.path)

    def _run(self) -> None:
        while not self._stop_signal.is_set():
            self.database.commit_signal.clear()
            self._attempt("Events cannot be printed", self._announce_events)
            self._attempt("Events cannot be written", self._deliver_events_file)
            if self.publisher:
                self.publisher.wake_signal.set()
            start = time.monotonic()
            if start >= self._next_totals_time:
                self._attempt("Totals cannot be written", self._update_totals_file)
                self._attempt("Old heartbeats cannot be deleted", self._prune_heartbeats)
                self._next_totals_time = start + max(
                    TOTALS_INTERVAL_SECONDS, (time.monotonic() - start) / MAX_TOTALS_DUTY
                )
            self.database.commit_signal.wait(0 if self._stop_signal.is_set() else TOTALS_INTERVAL_SECONDS / 2)

    def _attempt(self, description: str, deliver: Callable[[], None]) -> None:
        try:
            deliver()
            self._failing_outputs.discard(description)
        except (OSError, InputError) as error:
            if description not in self._failing_outputs:
                logger.warning(
                    "%s: %s. They are held until there is room.", description, getattr(error, "strerror", error)
                )
            self._failing_outputs.add(description)

    def _announce_events(self) -> None:
        while True:
            with self.database.read() as connection:
                events = read_logged_events(connection, self._announced_id)
            if not events:
                return
            if self._is_printing and not self.is_pipe_closed:
                try:
                    print(*(event.line for event in events), sep="\n", file=sys.stdout, flush=True)
                except BrokenPipeError:
                    self.is_pipe_closed = True
            self._announced_id = events[-1].id
            for event in events if self.event_callbacks else ():
                self.event_callbacks.call(json.loads(event.line))

    def _deliver_events_file(self) -> None:
        if self._events_file:
            self._events_file.deliver(self.database)

    def _update_totals_file(self) -> None:
        if self._totals_file:
            self._totals_file.update(self.groups)

    def _prune_heartbeats(self) -> None:
        delivered_id = min(
            [self._announced_id, *(output.last_id for output in (self._events_file, self.publisher) if output)]
        )
        if delivered_id >= self._pruned_id + 2 * BATCH_SIZE:
            with self.database.write() as connection:
                prune_heartbeats(connection, delivered_id)
            self._pruned_id = delivered_id
