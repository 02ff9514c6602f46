"""Write frames as an H.264 file that ordinary players and browsers open."""

from fractions import Fraction
from pathlib import Path
from typing import Self

import numpy as np

TIME_BASE = Fraction(1, 90_000)


class VideoWriter:
    """A context manager. Frames keep their own timestamps, and an odd side is stretched by a pixel for H.264."""

    def __init__(self, path: Path, fps: float) -> None:
        import av  # Not at the top, since a run on images can do without it.

        self._container = av.open(str(path.absolute()), "w", format="mp4")
        self._stream = self._container.add_stream(
            "libx264", Fraction(fps).limit_denominator(1001), {"preset": "veryfast"}
        )
        self._stream.codec_context.time_base = TIME_BASE
        self._last_pts = -1

    def add(self, image: np.ndarray, seconds: float) -> None:
        """Append an (H, W, 3) uint8 RGB image, to be shown at that time."""
        import av

        if self._last_pts < 0:
            codec = self._stream.codec_context
            codec.height, codec.width = (side + side % 2 for side in image.shape[:2])
        frame = av.VideoFrame.from_ndarray(image)
        self._last_pts = max(round(seconds / TIME_BASE), self._last_pts + 1)
        frame.pts = self._last_pts
        frame.time_base = TIME_BASE
        self._container.mux(self._stream.encode(frame))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._container:
            if self._last_pts >= 0:
                self._container.mux(self._stream.encode())
