"""A CSV summary of tracks: when each one starts and ends."""

from pathlib import Path

import numpy as np

from adaptdet.boxes import Detections
from adaptdet_runtime.files import write_text

HEADER = "track,first_frame,last_frame,first_second,last_second,mean_score"


def write_track_summary(path: Path, tracks: Detections, times: np.ndarray, threshold: float) -> None:
    """Write a row for each track, over its boxes that score at least `threshold`.

    Frame and track numbers count from 1, as in MOT files. `times` has the timestamp of every frame, in seconds.
    """
    confident = tracks.above(threshold)
    lines = [HEADER]
    for track, rows in confident.group_by_track():
        first, last = confident.frames[rows[[0, -1]]].tolist()
        score = float(confident.scores[rows].mean())
        lines.append(f"{track + 1},{first + 1},{last + 1},{times[first]:.2f},{times[last]:.2f},{score:.2f}")
    write_text(path, "\n".join(lines) + "\n")
