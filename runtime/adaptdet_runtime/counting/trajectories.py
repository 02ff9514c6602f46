"""The columnar form in which trajectories are stored and counted."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

POINT_DTYPE = np.dtype(
    [
        ("track", np.int64),
        ("seconds", np.float64),
        ("frame", np.int64),
        ("x", np.float32),
        ("y", np.float32),
        ("size", np.float32),
        ("is_last", bool),
    ]
)
COLUMN_NAMES = tuple(POINT_DTYPE.fields or ())


@dataclass(frozen=True, eq=False)
class Trajectories:
    """N points of piecewise linear trajectories. Tracks may be interleaved, but each one's points are in time order."""

    track: np.ndarray  # (N,) int64
    seconds: np.ndarray  # (N,) float64
    frame: np.ndarray  # (N,) int64
    x: np.ndarray  # (N,) float32: the anchor in pixels, with the camera's shift removed. It may be outside the frame.
    y: np.ndarray  # (N,) float32
    size: np.ndarray  # (N,) float32: the person's size in pixels, which scales the hysteresis margins
    is_last: np.ndarray  # (N,) bool: whether the point ends its track

    def __len__(self) -> int:
        return len(self.track)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        return type(self)(*(getattr(self, name)[rows] for name in COLUMN_NAMES))

    @classmethod
    def from_records(cls, records: np.ndarray) -> Self:
        """Return views of the columns of an (N,) array of `POINT_DTYPE`."""
        return cls(*(records[name] for name in COLUMN_NAMES))

    def to_records(self) -> np.ndarray:
        """Return an (N,) array of `POINT_DTYPE`."""
        records = np.empty(len(self), POINT_DTYPE)
        for name in COLUMN_NAMES:
            records[name] = getattr(self, name)
        return records

    @classmethod
    def concatenate(cls, pieces: Sequence["Trajectories"]) -> Self:
        """Join any number of pieces, in order."""
        return cls(*(np.concatenate([getattr(piece, name) for piece in (NO_POINTS, *pieces)]) for name in COLUMN_NAMES))

    def sort_by_track(self) -> Self:
        """Return the points grouped by track, each track's in their original order."""
        if (self.track[1:] >= self.track[:-1]).all():
            return self
        return self[np.argsort(self.track, kind="stable")]


NO_POINTS = Trajectories.from_records(np.zeros(0, POINT_DTYPE))
