"""The buffer of each track's recent boxes."""

import numpy as np

from adaptdet_runtime.counting.ground_point import HEIGHT_DTYPE, estimate_hidden_heights, find_cut_sides
from adaptdet_runtime.tracking.tracker import Tracker

OBSERVATION_DTYPE = np.dtype(
    [
        ("serial", np.int64),  # The tracker's
        ("seconds", np.float64),
        ("frame", np.int64),
        ("box", np.float32, 4),  # With the camera's shift removed
        ("score", np.float32),
        ("is_cut", bool, 4),  # Whether each side of the box is on the frame's border
        ("hidden_height", np.float32),  # The pixels by which the feet are below the box
    ]
)


class ObservationBuffer:
    """Collects the boxes of all of a tracker's tracks, including those that are not confirmed yet."""

    def __init__(self) -> None:
        self.observations = np.zeros(0, OBSERVATION_DTYPE)  # In time order
        self.heights = np.zeros(0, HEIGHT_DTYPE)  # Sorted by serial

    def append(
        self,
        tracker: Tracker,
        detections: tuple[np.ndarray, np.ndarray],
        frame: int,
        frame_size: tuple[int, int],
        shift: tuple[float, float],
    ) -> None:
        """Add the (N, 4) boxes and (N,) scores that `tracker` has just processed, where they belong to a track."""
        is_visible = tracker.states["row"] >= 0
        if not is_visible.any():
            return
        serials = tracker.states["serial"]
        if not np.array_equal(serials, self.heights["serial"]):
            self.heights = select_by_serial(self.heights, serials)
        boxes, scores = (column[tracker.states["row"][is_visible]] for column in detections)
        observations = np.zeros(len(boxes), OBSERVATION_DTYPE)
        observations["serial"] = serials[is_visible]
        observations["seconds"] = tracker.seconds
        observations["frame"] = frame
        observations["box"] = boxes - (*shift, *shift)
        observations["score"] = scores
        observations["is_cut"] = find_cut_sides(boxes, frame_size)
        heights = self.heights[is_visible]
        observations["hidden_height"] = estimate_hidden_heights(
            heights, observations["box"], observations["is_cut"], tracker.seconds
        )
        self.heights[is_visible] = heights
        # Joining the bytes spares NumPy's slow field-by-field copy.
        self.observations = np.frombuffer(self.observations.tobytes() + observations.tobytes(), OBSERVATION_DTYPE)

    def discard_before(self, seconds: float) -> None:
        """Drop the observations that are older than `seconds`."""
        self.observations = self.observations[np.searchsorted(self.observations["seconds"], seconds) :]


def select_by_serial(records: np.ndarray, serials: np.ndarray) -> np.ndarray:
    """Return the row of `records` for each of the distinct `serials`, zeroed where there is none."""
    selection = np.zeros(len(serials), records.dtype)
    rows, record_rows = np.nonzero(serials[:, None] == records["serial"])
    selection[rows] = records[record_rows]
    selection["serial"] = serials
    return selection
