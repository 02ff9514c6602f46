"""What is measured about a camera before any frame is labelled."""

from dataclasses import dataclass

import numpy as np

from adaptdet.io.video import Video
from adaptdet.methods.distill.motion import Motion

Window = tuple[int, int, int, int]  # x1, y1, x2, y2 in the video's pixels


@dataclass(frozen=True, eq=False)
class SceneProfile:
    """The frames to label, and the properties of their camera that the later stages depend on."""

    video: Video
    motion: Motion | None  # None for a moving camera, and with `use_background=False`
    is_camera_moving: bool = False
    is_overhead: bool = False  # The teacher misses most people in whole frames, but finds them in rotated crops.
    person_size: float | None = None  # The longer side of the smaller people, in pixels. None if none was found.
    active_window: Window | None = None  # The part of the frame in which people appear. None is the whole frame.

    @property
    def has_background(self) -> bool:
        return self.motion is not None

    def compute_frame_weights(self) -> np.ndarray:
        """Return (frames,) positive sampling weights, which are higher where more moves."""
        activity = self.motion.compute_activity() if self.motion else np.ones(len(self.video))
        return activity + 0.25 * activity.mean() + 1e-6
