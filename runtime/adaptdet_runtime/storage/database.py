"""Connections to the SQLite database: one writing process, and any number of readers."""

import errno
import json
import os
import queue
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from adaptdet_runtime.errors import InputError
from adaptdet_runtime.storage.schema import APPLICATION_ID, MIGRATIONS

BUSY_TIMEOUT_SECONDS = 10.0
MAX_WAL_BYTES = 16 << 20  # The size to which the write-ahead log is truncated after a large transaction
_CORRUPTION_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class Database:
    """A database in WAL mode. Any thread may call `read` and `write`.

    Args:
        path: the file. It is created or migrated unless `read_only` is set.
        read_only: open an existing database without locking it, also while another process writes to it.

    Raises:
        InputError: if the file is not an adaptdet database, has a newer version, or has another writer.
    """

    def __init__(self, path: Path, read_only: bool = False) -> None:
        self.path = path
        self.commit_signal = threading.Event()  # Set after every write transaction
        self._write_lock = threading.RLock()
        self._idle_readers: queue.SimpleQueue[sqlite3.Connection] = queue.SimpleQueue()
        if read_only and not path.is_file():
            raise InputError(f"The database {path} does not exist.")
        target = path.resolve()
        # With no write-ahead log there is no writer, and SQLite could not create the log that it otherwise needs.
        self._is_immutable = read_only and not os.access(target.parent, os.W_OK) and not Path(f"{target}-wal").exists()
        path.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack, self._translate_errors():
            self._writer = self._connect()
            stack.callback(self._writer.close)
            version = self._read_version()
            if read_only and version < len(MIGRATIONS):
                raise InputError(f"{path} has database version {version}. Run `adaptdet watch` on it to migrate it.")
            if not read_only:
                self._acquire_process_lock(stack)
                self._migrate()
            self._resources = stack.pop_all()

    def close(self) -> None:
        """Close every idle connection, and release the database for another writer."""
        while not self._idle_readers.empty():
            self._idle_readers.get().close()
        with self._write_lock:
            self._resources.close()

    @contextmanager
    def write(self) -> Iterator[sqlite3.Connection]:
        """Run a transaction that is durable when the block ends, or is rolled back.

        Raises:
            OSError: if the disk is full or fails, or another program holds the database locked.
        """
        with self._write_lock, self._translate_errors(), self._writer:
            self._writer.execute("BEGIN IMMEDIATE")
            yield self._writer
        self.commit_signal.set()

    @contextmanager
    def read(self) -> Iterator[sqlite3.Connection]:
        """Provide a connection that sees one snapshot, and that neither blocks nor waits for the writer."""
        with self._translate_errors():
            try:
                connection = self._idle_readers.get_nowait()
            except queue.Empty:
                connection = self._connect()
            try:
                connection.execute("BEGIN")
                yield connection
            finally:
                connection.rollback()
                self._idle_readers.put(connection)

    def get_value(self, key: str, default: Any = None) -> Any:
        """Return the JSON value that is stored under `key`, or `default`."""
        with self.read() as connection:
            return read_value(connection, key, default)

    def set_value(self, key: str, value: Any) -> None:
        """Store a JSON value under `key`."""
        with self.write() as connection:
            write_value(connection, key, value)

    def _connect(self) -> sqlite3.Connection:
        address = f"{self.path.absolute().as_uri()}?immutable=1" if self._is_immutable else self.path.absolute()
        return sqlite3.connect(
            address, BUSY_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False, uri=self._is_immutable
        )

    def _read_version(self) -> int:
        application_id, version, table_count = self._writer.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if application_id != APPLICATION_ID and (application_id or version or table_count):
            raise InputError(f"{self.path} is another program's database. Choose another file with --database.")
        if version > len(MIGRATIONS):
            raise InputError(f"{self.path} has database version {version}, which is newer. Upgrade adaptdet.")
        return version

    def _acquire_process_lock(self, stack: ExitStack) -> None:
        target = self.path.resolve()
        try:
            stack.enter_context(FileLock(target.with_name(f".{target.name}.lock"), timeout=0, thread_local=False))
        except Timeout:
            raise InputError(f"Another run is writing to {self.path}. Stop it, or choose another file.") from None

    def _migrate(self) -> None:
        self._writer.execute("PRAGMA journal_mode = WAL")
        # An event must be durable before it is delivered, or a power cut would make it count again.
        self._writer.execute("PRAGMA synchronous = FULL")
        self._writer.execute(f"PRAGMA journal_size_limit = {MAX_WAL_BYTES}")
        for version in range(self._read_version(), len(MIGRATIONS)):
            with self.write() as connection:
                for statement in MIGRATIONS[version]:
                    connection.execute(statement)
                connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                connection.execute(f"PRAGMA user_version = {version + 1}")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF
            if code in _CORRUPTION_CODES:
                raise InputError(f"{self.path} is damaged, or is not an adaptdet database.") from None
            if code == sqlite3.SQLITE_ERROR or not isinstance(error, sqlite3.OperationalError):
                raise
            raise OSError(errno.ENOSPC if code == sqlite3.SQLITE_FULL else errno.EIO, f"{self.path}: {error}") from None


def read_value(connection: sqlite3.Connection, key: str, default: Any = None) -> Any:
    """Return the JSON value that is stored under `key`, or `default`."""
    row = connection.execute("SELECT value FROM state WHERE key = ?", (key,)).fetchone()
    return json.loads(row[0]) if row else default


def write_value(connection: sqlite3.Connection, key: str, value: Any) -> None:
    """Store a JSON value under `key`."""
    connection.execute("REPLACE INTO state VALUES (?, ?)", (key, json.dumps(value)))
