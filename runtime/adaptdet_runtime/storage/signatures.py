"""Coarse signatures of counted frames, which show whether a file with overlapping times has the same content."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum, auto
from sqlite3 import Connection

import cv2
import numpy as np

from adaptdet_runtime.storage.database import Database
from adaptdet_runtime.storage.hours import DAY_SECONDS
from adaptdet_runtime.video.base import Clip, DecodeOptions, FramePixels
from adaptdet_runtime.video.timing import CLOCK_TOLERANCE_SECONDS, iterate_clip

GRID_SIZE = (12, 9)  # Columns and rows of mean luma
INTERVAL_SECONDS = 2.0
MAX_LUMA_ERROR = 8  # In a cell, from another encoding or resolution
MIN_OVERLAP_SECONDS = 1.0  # A shorter overlap comes from the rounding of the times in file names.
BATCH_SIZE = 30


class Overlap(Enum):
    """How a clip compares with a camera's counted footage of the same time."""

    UNKNOWN = auto()  # There are no signatures of that time, or they show the same scene with no motion.
    SAME = auto()
    DIFFERENT = auto()


class SignatureWriter:
    """Stores the signatures of one file's first and last counted frames, and of one every `INTERVAL_SECONDS`."""

    def __init__(self, database: Database, camera_id: int) -> None:
        self._database = database
        self._camera_id = camera_id
        self._rows: list[tuple[int, float, bytes]] = []
        self._next_time = -np.inf
        self._latest: tuple[float, FramePixels] | None = None  # The latest frame, unless it is in `_rows`

    def add_frame(self, time: float, pixels: FramePixels) -> None:
        """Take the next counted frame."""
        self._latest = (time, pixels)
        if time >= self._next_time:
            self._next_time = time + INTERVAL_SECONDS
            self._sample_latest_frame()
            if len(self._rows) % BATCH_SIZE == 0:
                self.flush()

    def flush(self) -> None:
        """Store the signatures up to the latest frame. While the disk is full, they stay in memory."""
        self._sample_latest_frame()
        if self._rows:
            with suppress(OSError):
                with self._database.write() as connection:
                    connection.executemany("REPLACE INTO signatures VALUES (?, ?, ?)", self._rows)
                self._rows.clear()

    def _sample_latest_frame(self) -> None:
        if self._latest:
            time, pixels = self._latest
            self._rows.append((self._camera_id, time, _compute_signature(pixels).astype(np.uint8).tobytes()))
            self._latest = None


def compare_overlap(
    connection: Connection, camera_id: int, clip: Clip, start_time: float, fps: float | None
) -> Overlap:
    """Decode a clip that starts at `start_time`, and search it for the camera's signatures of the same times."""
    rows = connection.execute(
        "SELECT time - ?1, luma FROM signatures WHERE camera_id = ?2 "
        "AND time BETWEEN ?1 + ?3 AND ?1 + ?4 ORDER BY time",
        (start_time, camera_id, MIN_OVERLAP_SECONDS, DAY_SECONDS),
    ).fetchall()
    if not rows:
        return Overlap.UNKNOWN
    offsets = [offset for offset, _ in rows]
    signatures = np.stack([np.frombuffer(luma, np.uint8) for _, luma in rows]).astype(np.int16)
    errors, duration = _compute_errors(clip, fps, offsets, signatures)
    margins = np.minimum(offsets, duration - np.array(offsets))
    is_interior = margins >= CLOCK_TOLERANCE_SECONDS
    # The frame of a signature near an end of the clip may lie outside it, so only the background must match there.
    relevant_errors = np.where(is_interior, errors[:, 0], errors[:, 1])[margins >= MIN_OVERLAP_SECONDS]
    if (relevant_errors > MAX_LUMA_ERROR).any():
        return Overlap.DIFFERENT
    has_motion = is_interior.any() and np.ptp(signatures[is_interior], axis=0).max() > 2 * MAX_LUMA_ERROR
    return Overlap.SAME if has_motion else Overlap.UNKNOWN


def compute_view_distance(connection: Connection, camera_id: int, clip: Clip, start_time: float) -> float:
    """Return the median luma difference of the clip's first frame from the camera's last signature before it."""
    row = connection.execute(
        "SELECT luma FROM signatures WHERE camera_id = ? AND time <= ? ORDER BY time DESC", (camera_id, start_time)
    ).fetchone()
    if row is None:
        return np.inf
    signature = _compute_signature(next(clip.iterate_frames())[1])
    return float(np.median(abs(signature - np.frombuffer(row[0], np.uint8))))


def _compute_errors(
    clip: Clip, fps: float | None, offsets: Sequence[float], signatures: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return each signature's maximum and median cell error in the best nearby frame, and the seconds decoded."""
    errors = np.full((len(offsets), 2), np.inf)
    previous = None
    offset = 0.0
    for offset, pixels in iterate_clip(clip, fps, DecodeOptions()):
        first = bisect_left(offsets, offset - CLOCK_TOLERANCE_SECONDS)
        nearby = slice(first, bisect_right(offsets, offset + CLOCK_TOLERANCE_SECONDS))
        if first == len(offsets):
            break
        if nearby.start == nearby.stop:
            previous = None
            continue
        current = _compute_signature(pixels)
        # At another frame rate, the stored frame lies between two of these frames.
        bounds = np.sort([current, current if previous is None else previous], axis=0)
        cell_errors = abs(signatures[nearby] - signatures[nearby].clip(*bounds))
        errors[nearby] = np.minimum(errors[nearby], np.column_stack([cell_errors.max(1), np.median(cell_errors, 1)]))
        previous = current
    return errors, offset


def _compute_signature(pixels: FramePixels) -> np.ndarray:
    image = pixels.with_min_size(16 * GRID_SIZE[0], 16 * GRID_SIZE[1]).to_rgb()
    cells = cv2.resize(image, GRID_SIZE, interpolation=cv2.INTER_AREA)
    return cv2.cvtColor(cells, cv2.COLOR_RGB2GRAY).ravel().astype(np.int16)
