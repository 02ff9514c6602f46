"""Whatever happens between and during the runs, the totals equal those of one clean run."""

import errno
import random
import shutil
import sqlite3
import threading
from contextlib import closing, contextmanager, suppress
from datetime import datetime

import pytest
from stub_scene import DOOR, HALL, StubGate, draw_frames, read_counts, read_rows, run_watch, write_segments

from adaptdet_runtime.outputs import events_file, totals_file
from adaptdet_runtime.service import camera_run, recording_run
from adaptdet_runtime.storage.database import Database

pytestmark = pytest.mark.usefixtures("stub_detector", "set_timezone")
SHAPE_EDITS = [
    (*DOOR, *HALL),
    ("--line", "door=60,0,60,180", *HALL),
    (*DOOR, "--zone", "hall=0,0 100,0 100,180 0,180", "--min-stay", "1"),
    DOOR,
]


class PowerCut:
    """After a number of writes, one is torn, and nothing more reaches the disk."""

    def __init__(self, monkeypatch, generator):
        self.remaining_writes = float("inf")
        self._generator = generator
        self._lock = threading.Lock()
        write = Database.write
        append_bytes = events_file.append_bytes
        write_hours = totals_file._write_hours
        detect = StubGate.detect

        @contextmanager
        def write_database(database):
            with write(database) as connection:
                yield connection
                self._count_write()

        def append_events(file, data):
            self._count_write(lambda: append_bytes(file, self._tear(data)))
            append_bytes(file, data)

        def write_totals(file, *arguments):
            self._count_write(lambda: file.write(b"2027-01-\0\0"))
            return write_hours(file, *arguments)

        def detect_while_powered(gate, *arguments):
            if self.remaining_writes < 0:
                raise OSError(errno.EIO, "The power is off")
            return detect(gate, *arguments)

        monkeypatch.setattr(Database, "write", write_database)
        monkeypatch.setattr(events_file, "append_bytes", append_events)
        monkeypatch.setattr(totals_file, "_write_hours", write_totals)
        monkeypatch.setattr(StubGate, "detect", detect_while_powered)

    def _count_write(self, write_torn=lambda: None):
        with self._lock:
            self.remaining_writes -= 1
            if self.remaining_writes == -1:
                write_torn()
            if self.remaining_writes < 0:
                raise OSError(errno.EIO, "The power is off")

    def _tear(self, data):
        cut = self._generator.randrange(len(data))
        return self._generator.choice([data[:cut], data[:cut].ljust(len(data), b"\0"), bytes(cut) + data[cut:]])


def rotate_file(path, index, generator):
    """Return the rotated file. A torn line is repaired only in the current file, so such a file stays."""
    data = path.read_bytes() if path.exists() else b"\0"
    if b"\0" in data or not data.endswith(b"\n"):
        return []
    rotated = path.with_name(f"{path.name}.{index}")
    if generator.random() < 0.5:
        path.rename(rotated)
    else:
        shutil.copy(path, rotated)
        path.write_bytes(b"")
    return [rotated]


# With seed 11, a stay ends 0.3 s before a file does. Files that are counted out of order are smoothed separately and
# then joined, which can move such an exit by up to a frame.
@pytest.mark.parametrize(("seed", "dwell_tolerance"), [(0, 0), (1, 0), (7, 0), (8, 0), (11, 0.21), (34, 0)])
def test_totals_equal_a_clean_run_after_random_faults(seed, dwell_tolerance, tmp_path, monkeypatch):
    generator = random.Random(seed)
    images, _ = draw_frames(seed)
    boundaries = [0, *(5 * second for second in sorted(generator.sample(range(3, 22, 3), 4)))]
    segments = write_segments(tmp_path / "footage", images, datetime(2027, 1, 31, 8, 59, 48), boundaries)
    if seed % 2:
        segments.pop(2)  # An outage of the recorder
    clean = tmp_path / "clean.jsonl"
    run_watch(*segments, "--name", "shop", *DOOR, *HALL, "--events", clean)

    monkeypatch.setattr(camera_run, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(recording_run.RecordingRun, "event_commit_seconds", 0)
    power_cut = PowerCut(monkeypatch, generator)
    events = tmp_path / "events.jsonl"
    rotated_files = []
    for index in range(7):
        files = generator.choices(segments, k=generator.randint(1, 3))
        if generator.random() < 0.3:
            files[0] = shutil.copy(files[0], tmp_path / f"renamed{index}_{files[0].name}")
        power_cut.remaining_writes = generator.choice([generator.randrange(45), float("inf")])
        with suppress(SystemExit):
            run_watch(*files, "--name", "shop", *generator.choice(SHAPE_EDITS), "--events", events)
        if generator.random() < 0.4:
            rotated_files += rotate_file(events, index, generator)
    power_cut.remaining_writes = float("inf")
    run_watch(*generator.sample(segments, len(segments)), "--name", "shop", *DOOR, *HALL, "--events", events)

    assert read_counts(events) == read_counts(clean)
    assert sum(sum(counts) for counts in read_counts(clean).values()) >= 6
    for row, expected in zip(read_rows(events), read_rows(clean), strict=True):
        assert row["observed_seconds"] == expected["observed_seconds"]
        assert float(row["mean_dwell_seconds"] or 0) == pytest.approx(
            float(expected["mean_dwell_seconds"] or 0), abs=dwell_tolerance
        )
    with closing(sqlite3.connect(events.with_suffix(".db"))) as connection:
        stored_lines = [line for (line,) in connection.execute("SELECT line FROM events ORDER BY id")]
    assert "".join(path.read_text() for path in [*rotated_files, events]).splitlines() == stored_lines
