"""Ground truth as columns of tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from adaptdet.boxes import UNTRACKED
from adaptdet_runtime.errors import InputError

DECIMALS = 3  # Files hold boxes to a thousandth of a pixel, and scoring looks no closer.
MAX_FRAMES = 50_000_000  # Nineteen days at 30 frames a second.
MAX_COORDINATE = 1e6


@dataclass(frozen=True, eq=False)
class Labels:
    """N labelled boxes from one video. N may be 0."""

    boxes: Tensor  # (N, 4) float32: x1, y1, x2, y2 in 0-based pixels
    frames: Tensor  # (N,) int64, 0-based
    tracks: Tensor  # (N,) int64, 0-based, or UNTRACKED
    ignored: Tensor  # (N,) bool: crowds and uncertain people, which are neither targets nor false positives
    visibility: Tensor | None = None  # (N,) float64, the visible fraction; None where the file does not say
    annotated: Sequence[int] | None = None  # The frames that were labelled, with people or not, where the file says
    source: str = "the labels"  # For messages
    regions: bool = False  # Whether ignored boxes are areas, such as crowds, whose shape scoring must keep.

    def __post_init__(self) -> None:
        columns = [self.frames, self.tracks, self.ignored, *([] if self.visibility is None else [self.visibility])]
        if self.boxes.shape != (len(self), 4) or any(column.shape != (len(self),) for column in columns):
            shapes = [tuple(column.shape) for column in (self.boxes, *columns)]
            raise ValueError(f"Labels need boxes of shape (N, 4) and other columns of shape (N,), but got {shapes}.")

    @classmethod
    def cat(cls, parts: Sequence["Labels"]) -> "Labels":
        """Concatenate the rows of `parts`."""
        if not parts:
            return build_labels([], cls.source, None)
        columns = zip(*((part.boxes, part.frames, part.tracks, part.ignored) for part in parts), strict=True)
        boxes, frames, tracks, ignored = map(torch.cat, columns)
        visibilities = [
            torch.full((len(part),), torch.inf) if part.visibility is None else part.visibility for part in parts
        ]
        return cls(boxes, frames, tracks, ignored, torch.cat(visibilities).double())

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, rows: Tensor | slice) -> "Labels":
        return replace(
            self,
            boxes=self.boxes[rows],
            frames=self.frames[rows],
            tracks=self.tracks[rows],
            ignored=self.ignored[rows],
            visibility=None if self.visibility is None else self.visibility[rows],
        )

    @property
    def numbers(self) -> Sequence[int]:
        """The frames to score by default: those annotated, or else all from the first box to the last."""
        if self.annotated is not None:
            return self.annotated
        return range(int(self.frames.min()), int(self.frames.max()) + 1) if len(self) else range(0)

    def select_scored_frames(
        self, frames: Sequence[int] | None = None
    ) -> tuple[int, Callable[[np.ndarray], np.ndarray]]:
        """Return the count of `frames` (by default `numbers`), and a vectorised membership test for them."""
        selected = self.numbers if frames is None else frames
        if isinstance(selected, range):  # It may hold many millions.
            return len(selected), partial(_is_in_range, selected)
        unique_frames = np.unique(np.asarray(selected, np.int64))
        return len(unique_frames), lambda numbers: np.isin(numbers, unique_frames)


def _is_in_range(frames: range, numbers: np.ndarray) -> np.ndarray:
    return (numbers >= frames.start) & (numbers < frames.stop) & ((numbers - frames.start) % frames.step == 0)


def check_labels_fit(labels: Labels, frame_count: int) -> None:
    """Raise an `InputError` if a label lies past the end of a video of `frame_count` frames."""
    if len(labels) and int(labels.frames.max()) >= frame_count:
        raise InputError(
            f"{labels.source} has boxes in frames {int(labels.frames.min()) + 1} to {int(labels.frames.max()) + 1}, "
            f"but the video has frames 1 to {frame_count}. Check that they belong together, and were trimmed alike."
        )


def to_xywh(boxes: Tensor, origin: int = 0) -> Tensor:
    """Convert (N, 4) corners to float64 left, top, width and height, with pixels counted from `origin`."""
    corners = boxes.detach().cpu().double().round(decimals=DECIMALS)
    return torch.cat([corners[:, :2] + origin, corners[:, 2:] - corners[:, :2]], 1).round(decimals=DECIMALS)


def validate_boxes(corners: Any, source: object, origin: int = 0) -> Tensor:
    """Return (N, 4) float32 0-based boxes, or raise an `InputError` for a negative size or a huge coordinate."""
    boxes = np.asarray(corners, np.float64).reshape(len(corners), 4)
    is_valid = (np.abs(boxes) <= MAX_COORDINATE).all(1) & (boxes[:, 2:] >= boxes[:, :2]).all(1)
    if not is_valid.all():
        corner_text = ", ".join(f"{value:g}" for value in boxes[is_valid.argmin()])
        raise InputError(
            f"{source} has a box with corners {corner_text}. Sizes cannot be negative, nor pixels past a million."
        )
    return torch.from_numpy(boxes - origin).float()


def check_frame_numbers(frames: np.ndarray, source: object, first: int = 0) -> None:
    """Raise an `InputError` for a frame number under `first` or over `MAX_FRAMES`."""
    if len(frames) and (frames.min() < first or frames.max() > MAX_FRAMES):
        hint = f"add {first - frames.min():g} to each" if frames.min() < first else "they may be timestamps"
        raise InputError(
            f"{source} has frames {frames.min():.0f} to {frames.max():.0f}, "
            f"but its format counts from {first} to at most {MAX_FRAMES:,}: {hint}."
        )


class Label(NamedTuple):
    """One parsed box."""

    frame: int
    corners: Sequence[float]
    track: int = UNTRACKED
    ignored: bool = False


def build_labels(rows: Sequence[Label], source: object, annotated: Sequence[int] | None, origin: int = 0) -> Labels:
    """Build validated `Labels` from rows whose pixels count from `origin`."""
    check_frame_numbers(np.array([*(row.frame for row in rows), *(annotated[-1:] if annotated else ())], float), source)
    return Labels(
        validate_boxes([row.corners for row in rows], source, origin),
        torch.tensor([row.frame for row in rows], dtype=torch.int64),
        torch.tensor([row.track for row in rows], dtype=torch.int64),
        torch.tensor([row.ignored for row in rows], dtype=torch.bool),
        annotated=annotated,
        source=str(source),
        regions=True,
    )


def xywh_to_corners(left: float, top: float, width: float, height: float) -> tuple[float, float, float, float]:
    """x1, y1, x2, y2 from a corner and a size."""
    return left, top, left + width, top + height


def cxcywh_to_corners(x: float, y: float, width: float, height: float) -> tuple[float, float, float, float]:
    """x1, y1, x2, y2 from a centre and a size."""
    return xywh_to_corners(x - width / 2, y - height / 2, width, height)
