"""Run a model on a live source, and append each frame's detections to a file."""

import logging
import sys
from contextlib import closing, suppress
from pathlib import Path

from adaptdet.detectors.base import Detector
from adaptdet.io.labels.appender import open_detection_appender
from adaptdet.pipeline.inputs import parse_frame_range
from adaptdet.pipeline.settings import Run
from adaptdet_runtime.video.live import LiveSource

logger = logging.getLogger(__name__)


def run_live_detection(run: Run, address: str, output_path: Path) -> int:
    """Detect until the source ends, `run.scene.frames` ends, or Ctrl-C. Returns the number of boxes written."""
    requested_frames = parse_frame_range(run.scene.frames or ":", range(sys.maxsize))
    model = run.load_detector()
    detector: Detector | None = None  # The model with its region, which needs the size of the first frame
    box_count = 0
    with (
        closing(LiveSource(address, run.fps)) as source,
        open_detection_appender(output_path) as appender,
        suppress(KeyboardInterrupt),
    ):
        frame_offset = appender.next_frame
        logger.info("Following %s into %s, from frame %d. Ctrl-C stops.", source.name, output_path, frame_offset + 1)
        for frame in source:
            if frame.number in requested_frames:
                image = frame.pixels.to_rgb()
                detector = detector or run.apply_region(model, image.shape[1], image.shape[0])
                detections = detector.detect(image, max(run.get_min_output_score(detector), detector.settings.floor))
                appender.add(detections.with_frame_number(frame_offset + frame.number))
                box_count += len(detections)
            if frame.number + 1 >= requested_frames.stop:
                break
        else:
            logger.info("%s has ended.", source.name)
    if source.skipped:
        logger.warning("%d frames were dropped to keep up. An adapted network is faster.", source.skipped)
    return box_count
