"""Record a live source for a fixed duration, as the input of a run."""

import logging
import math
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from threading import Timer

from adaptdet.pipeline.run_directory import make_timestamped_path
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.files import check_replaceable, is_own_output, replace_output
from adaptdet_runtime.video.live import LiveSource
from adaptdet_runtime.video.sources import is_live
from adaptdet_runtime.video.writer import VideoWriter

RECORDING_FILE = "recording.mp4"
MAX_FPS = 10.0  # A higher frame rate adds no information for training.
TIMEOUT_SECONDS = 15.0  # Added to the duration, in case the camera disconnects permanently.

logger = logging.getLogger(__name__)


def record_source(sources: Sequence[str], seconds: float, output_directory: str | None) -> Path:
    """Record a live source, unless an earlier attempt has finished its recording. Ctrl-C ends the recording early.

    Args:
        sources: the VIDEO arguments, which must be exactly one live source.
        seconds: the duration.
        output_directory: the run directory, or None for a new one under outputs/.

    Returns:
        The path of the recording.

    Raises:
        InputError: if `sources` is not one live source, the source yields no frames, or the path holds a user's file.
    """
    if len(sources) > 1 or not is_live(sources[0]):
        raise InputError("--record takes one live source, such as camera:0 or an RTSP address.")
    path = Path(output_directory or make_timestamped_path()).expanduser() / RECORDING_FILE
    if is_own_output(path) and path.stat().st_size:
        logger.info("Reusing %s. Delete the directory to record again.", path)
        return path
    check_replaceable(path)
    with closing(LiveSource(sources[0])) as source, replace_output(path) as temporary_path:
        end_time = time.strftime("%H:%M:%S", time.localtime(time.time() + seconds))
        logger.info("Recording %s until %s. Ctrl-C adapts on the frames recorded so far.", source.name, end_time)
        _write_frames(source, seconds, temporary_path)
    return path


def _write_frames(source: LiveSource, seconds: float, path: Path) -> None:
    last_timestamp = -math.inf
    watchdog = Timer(seconds + TIMEOUT_SECONDS, source.close)
    with VideoWriter(path, MAX_FPS) as writer, suppress(KeyboardInterrupt):
        watchdog.start()
        try:
            for frame in source:
                if frame.seconds >= seconds:
                    break
                if frame.seconds - last_timestamp >= 0.95 / MAX_FPS:
                    last_timestamp = frame.seconds
                    writer.add(frame.pixels.to_rgb(), frame.seconds)
        finally:
            watchdog.cancel()
    if last_timestamp < 0:
        raise InputError(f"{source.name} gave no frames.")
