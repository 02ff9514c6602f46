"""A bounded store of frames with uncertain detections or unfamiliar brightness, for `adaptdet update`."""

import logging
import math
import re
import time
from pathlib import Path

import numpy as np
from PIL import Image

from adaptdet_runtime.detection.model import FrameDetections, Model
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.files import PARTIAL_FILE_PATTERN, write_atomically, write_text
from adaptdet_runtime.video.base import TimedFrame

MAX_FRAMES = 200
MAX_BYTES = 100 * 10**6
MIN_SECONDS = 1.0  # Between stored frames while the store is empty
MAX_SECONDS = 300.0  # The same when it is full
UNCERTAINTY_MARGIN = 0.25  # A score within this distance of the threshold is uncertain.
BRIGHTNESS_FACTOR = 1.25  # A brightness beyond the learned range by this factor is unfamiliar.
RETENTION_DAYS = 7
FILE_NAME_PATTERN = re.compile(r"moment_(\d{13})\.jpg")  # Milliseconds since 1970
SEQUENCE_INFO = "[Sequence]\nname=collected by adaptdet watch\nframeRate=0.1\n"  # Too slow for anything to be tracked
MASK_GREY = 128

logger = logging.getLogger(__name__)


class FrameCollector:
    """Writes JPEG files into a directory, and deletes only those.

    Raises:
        InputError: if the directory holds other files.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._info_path = directory / "seqinfo.ini"
        self._last_seconds = -math.inf
        self._start_time = time.time()
        self._is_failing = False
        self._file_sizes: dict[int, int] = {}  # By timestamp
        is_foreign = directory.is_file()
        for path in directory.glob("*"):
            match = FILE_NAME_PATTERN.fullmatch(path.name)
            if match:
                self._file_sizes[int(match[1])] = path.stat().st_size
            elif path == self._info_path:
                is_foreign |= path.read_text(errors="replace") != SEQUENCE_INFO
            else:
                is_foreign |= not PARTIAL_FILE_PATTERN.fullmatch(path.name)
        if is_foreign:
            raise InputError(f"{directory} holds other files, and --collect needs its own directory. Choose a new one.")

    def consider_frame(
        self, frame: TimedFrame, detections: FrameDetections, model: Model, brightness: float, is_view_changed: bool
    ) -> None:
        """Store the frame if it is informative. `brightness` is its mean, from 0 to 255."""
        elapsed = frame.seconds - self._last_seconds
        if elapsed < MIN_SECONDS * (MAX_SECONDS / MIN_SECONDS) ** (len(self._file_sizes) / MAX_FRAMES) ** 2:
            return
        low, high = model.light or (0, 255)
        is_unfamiliar = is_view_changed or not low / BRIGHTNESS_FACTOR <= brightness <= high * BRIGHTNESS_FACTOR
        # An unfamiliar frame is informative whenever it may show someone, and occasionally when it is empty.
        is_informative = is_unfamiliar and (bool((detections.scores > 0.1).any()) or elapsed >= MAX_SECONDS)
        if is_informative or (abs(detections.scores - model.threshold) < UNCERTAINTY_MARGIN).any():
            self._last_seconds = frame.seconds
            try:
                self._store_frame(frame, model)
                self._is_failing = False
            except OSError as error:
                if not self._is_failing:
                    logger.warning("Frames cannot be collected in %s for now: %s.", self._directory, error.strerror)
                self._is_failing = True

    def _store_frame(self, frame: TimedFrame, model: Model) -> None:
        image = frame.pixels.to_rgb().copy()
        if model.region:
            image[model.region.to_pixel_mask(image.shape[1], len(image))] = MASK_GREY
        seconds = frame.wall_time.timestamp() if frame.wall_time else self._start_time + frame.seconds
        timestamp = max(round(1000 * seconds), 0)
        if not self._info_path.exists():
            write_text(self._info_path, SEQUENCE_INFO)
        with write_atomically(self._get_path(timestamp)) as temporary:
            Image.fromarray(image).save(temporary, quality=90)
        self._file_sizes[timestamp] = self._get_path(timestamp).stat().st_size
        self._evict_frames(timestamp - RETENTION_DAYS * 86_400_000)

    def _evict_frames(self, min_timestamp: int) -> None:
        while len(self._file_sizes) > 2:
            timestamps = sorted(self._file_sizes)
            if timestamps[0] < min_timestamp:
                evicted = timestamps[0]
            elif len(timestamps) > MAX_FRAMES or sum(self._file_sizes.values()) > MAX_BYTES:
                # The frame with the nearest neighbours, so that all hours stay represented
                evicted = timestamps[1 + int(np.argmin(np.subtract(timestamps[2:], timestamps[:-2])))]
            else:
                return
            self._get_path(evicted).unlink(missing_ok=True)
            del self._file_sizes[evicted]

    def _get_path(self, timestamp: int) -> Path:
        return self._directory / f"moment_{timestamp:013d}.jpg"
