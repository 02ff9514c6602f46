"""Pseudo-labels: the model-generated annotations of a run's frames, which are the student's only supervision."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from enum import IntEnum
from typing import Self

import torch
from torch import Tensor

from adaptdet.boxes import Detections


class LabelKind(IntEnum):
    """The class of a labelled box."""

    NEGATIVE = 0  # A false positive of some detector
    POSITIVE = 1
    IGNORED = 2  # Undecided, so it is excluded from the loss


class LabelSource(IntEnum):
    """Where a label comes from."""

    TEACHER = 0  # In this very frame
    TRACK = 1  # Propagated along a track from other frames, or detected by the student
    USER = 2


@dataclass(frozen=True, eq=False)
class PseudoLabels:
    """N model-labelled boxes of any aspect ratio. In the `complete` frames, whatever lies in no box is background.

    Example:
        >>> detections = Detections.of(torch.tensor([[0.0, 0, 60, 20]]), torch.ones(1), frames=3)
        >>> labels = PseudoLabels.from_detections(detections, LabelKind.POSITIVE, LabelSource.TEACHER, complete=[3, 4])
        >>> len(labels.positives), len(labels.select_frames([4])), labels.complete.tolist()
        (1, 0, [3, 4])
    """

    boxes: Tensor  # (N, 4) in the source frame's pixels
    frames: Tensor  # (N,) int64, 0-based
    tracks: Tensor  # (N,) int64, or UNTRACKED
    kinds: Tensor  # (N,) int64 `LabelKind`
    sources: Tensor  # (N,) int64 `LabelSource`
    confidences: Tensor  # (N,) float32 up to 1: the soft target that the student is trained toward
    loss_weights: Tensor  # (N,) float32 from 1: the box's weight in the loss. Above 1, the confidence must be 1.
    complete: Tensor  # (F,) int64, ascending: the frames that are labelled exhaustively

    @classmethod
    def from_detections(
        cls,
        detections: Detections,
        kind: LabelKind | Tensor,
        source: LabelSource | Tensor,
        confidence: float | Tensor = 1.0,
        complete: Iterable[int] = (),
        loss_weight: float = 1.0,
    ) -> Self:
        """Label the N `detections`, whose scores are dropped. Each column is given as one value, or as (N,) values."""
        zeros = torch.zeros_like(detections.frames)
        return cls(
            detections.boxes,
            detections.frames,
            detections.tracks,
            kinds=zeros + kind,
            sources=zeros + source,
            confidences=zeros.float() + confidence,
            loss_weights=zeros.float() + loss_weight,
            complete=torch.tensor(sorted(complete), dtype=torch.int64),
        )

    @classmethod
    def cat(cls, parts: Iterable["PseudoLabels"]) -> Self:
        """Concatenate at least one part. A frame is complete if it is in any part."""
        parts = list(parts)
        labels = cls(*(torch.cat([getattr(part, column.name) for part in parts]) for column in fields(cls)))
        return replace(labels, complete=labels.complete.unique())

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> Self:
        """Build labels from the tensors of a saved file: the inverse of `to_tensors`."""
        columns = dict(tensors)
        weights = columns.pop("weights")
        return cls(confidences=weights.clamp(max=1), loss_weights=weights.clamp(min=1), **columns)

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the columns as saved files hold them."""
        names = "boxes", "frames", "tracks", "kinds", "sources", "weights", "complete"
        return {name: getattr(self, name) for name in names}

    def __len__(self) -> int:
        return len(self.kinds)

    def __getitem__(self, rows: Tensor) -> Self:
        return replace(self, **{name: column[rows] for name, column in vars(self).items() if name != "complete"})

    @property
    def weights(self) -> Tensor:
        """(N,) `confidences` and `loss_weights` packed into one number, as files and training batches hold them."""
        return self.confidences * self.loss_weights

    @property
    def positives(self) -> Detections:
        return self.to_detections(LabelKind.POSITIVE)

    def select_frames(self, frame_numbers: Iterable[int]) -> Self:
        """Return the labels of those frames."""
        selected = torch.tensor(list(frame_numbers), dtype=torch.int64)
        complete = self.complete[torch.isin(self.complete, selected)]
        return replace(self[torch.isin(self.frames, selected)], complete=complete)

    def to_detections(self, *kinds: LabelKind) -> Detections:
        """Return the boxes of those `kinds`, or all, scored by their confidences."""
        detections = Detections(self.boxes, self.confidences, self.frames, self.tracks)
        return detections[torch.isin(self.kinds, torch.tensor(kinds))] if kinds else detections


@dataclass(frozen=True, eq=False)
class StillFigures:
    """K figures that never move in a video, each classified as a person or as a static false positive."""

    boxes: Tensor  # (K, 4) in the source frame's pixels
    frames: Tensor  # (K,) int64, 0-based: a frame that shows each figure
    is_person: Tensor  # (K,) bool

    @classmethod
    def empty(cls) -> Self:
        """Return no figures."""
        return cls(torch.zeros(0, 4), torch.zeros(0, dtype=torch.int64), torch.zeros(0, dtype=torch.bool))

    def __len__(self) -> int:
        return len(self.boxes)
