"""The JSON-lines file, which receives each event of the database exactly once."""

import codecs
import glob
import io
import json
import os
from contextlib import suppress
from pathlib import Path

from adaptdet_runtime.errors import InputError
from adaptdet_runtime.outputs.append import append_bytes, find_last_line, open_locked
from adaptdet_runtime.storage.database import Database
from adaptdet_runtime.storage.event_log import BATCH_SIZE, read_logged_events

CURSOR_KEY = "events_file"
LINE_START = b'{"event":'
MAX_UNSYNCED_BYTES = 1 << 22  # More than one batch


class EventsFile:
    """Appends the events after a stored cursor. It follows a rotation by move or by copy and truncation.

    A batch is appended and synced before the cursor moves. After a kill between the two, the file's last line shows
    how far the batch got.

    Raises:
        InputError: if the file holds something else than events, or another process writes to it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.last_id = 0
        self._stored_id = 0
        self._file = _open_events_file(path)

    def close(self) -> None:
        """Release the file."""
        self._file.close()

    def repair(self, synced_size: int | None) -> int:
        """Remove what a power cut has left of the last write, and return the file's size.

        Args:
            synced_size: the size up to which the file is known to be intact, or None to repair only its last line.
        """
        size = self._file.seek(0, os.SEEK_END)
        if synced_size is not None and synced_size < size:
            start = self._file.seek(max(synced_size, size - MAX_UNSYNCED_BYTES))
            index = self._file.readall().find(b"\0")
            if index >= 0:
                self._file.truncate(start + index)
        end, _ = find_last_line(self._file)
        self._file.seek(end)
        last_line = self._file.read(MAX_UNSYNCED_BYTES).rstrip(b"\0")
        try:
            json.loads(last_line)
        except ValueError:
            return self._file.truncate(end)
        self._file.truncate(end + len(last_line))
        append_bytes(self._file, b"\n")  # An editor saved it with no final line break.
        return end + len(last_line) + 1

    def resume(self, database: Database) -> None:
        """Repair the file, and find the last event that it or its rotated predecessor holds."""
        cursor = database.get_value(CURSOR_KEY)
        self._stored_id = cursor["id"]
        size = self.repair(cursor["size"])
        with database.read() as connection:
            events = read_logged_events(connection, cursor["id"] - BATCH_SIZE, 2 * BATCH_SIZE)
        last_line = find_last_line(self._file)[1]
        matching_ids = [event.id for event in events if event.line.encode() == last_line]
        if not size and events and events[-1].id > cursor["id"]:
            rotated_lines = self._read_rotated_last_lines()
            matching_ids = [
                event.id for event in events if event.id > cursor["id"] and event.line.encode() in rotated_lines
            ]
        expected_id = cursor["id"] + (0.6 if size > cursor["size"] else 0)
        self.last_id = min(matching_ids, key=lambda event_id: abs(event_id - expected_id), default=cursor["id"])

    def deliver(self, database: Database) -> None:
        """Append every new event. After an `OSError`, the next call continues."""
        while True:
            if self._stored_id != self.last_id:
                database.set_value(CURSOR_KEY, {"id": self.last_id, "size": self._file.seek(0, os.SEEK_END)})
                self._stored_id = self.last_id
            with database.read() as connection:
                events = read_logged_events(connection, self.last_id)
            if not events:
                return
            self._reopen_if_rotated()
            append_bytes(self._file, "".join(f"{event.line}\n" for event in events).encode())
            self.last_id = events[-1].id
            os.fsync(self._file.fileno())

    def _reopen_if_rotated(self) -> None:
        with suppress(FileNotFoundError):
            if os.path.samestat(self.path.stat(), os.fstat(self._file.fileno())):
                return
        file = _open_events_file(self.path)
        self._file.close()
        self._file = file
        self.repair(None)

    def _read_rotated_last_lines(self) -> set[bytes]:
        lines = set()
        for path in self.path.parent.glob(f"{glob.escape(self.path.stem)}*{glob.escape(self.path.suffix)}*"):
            with suppress(OSError), io.FileIO(path) as file:
                lines.add(find_last_line(file)[1])
        return lines


def _open_events_file(path: Path) -> io.FileIO:
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file. Without --events, the events are printed.")
    file = open_locked(path)
    file.seek(0)
    head = file.read(MAX_UNSYNCED_BYTES).removeprefix(codecs.BOM_UTF8).replace(b"\0", b"").lstrip()
    if not LINE_START.startswith(head[: len(LINE_START)]):
        file.close()
        raise InputError(f"{path} holds something else than events to add to. Choose another file.")
    return file
