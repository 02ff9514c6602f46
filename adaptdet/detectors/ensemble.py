"""An ensemble of two detectors, whose scores are averaged."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from adaptdet.boxes import Detections, compute_person_iou, match_detections
from adaptdet.detectors.base import Detector, ScanSettings
from adaptdet.io.models import ModelFile, add_key_prefix, extract_key_prefix
from adaptdet.scene.priors import ScenePriors
from adaptdet_runtime.detection.view import View
from adaptdet_runtime.errors import InputError

MIN_MATCH_IOU = 0.45
MEMBERS = ("first", "second")


@dataclass(frozen=True)
class EnsembleSettings(ScanSettings):
    """The ensemble's settings, beside those of every detector."""

    overlap: float = 1.0  # Each member has run its own NMS.
    vote_overlap: float = 1.0
    share: float = 0.5  # The first member's weight in each score.

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.share < 1:
            raise InputError(f"share must be between 0 and 1, but is {self.share}.")


def fuse_detections(
    first: Detections, second: Detections, first_weight: float, floor: float, keep_boxes: bool = False
) -> Detections:
    """Match the boxes of each frame, and average their scores. A detector that missed a box scores it `floor`.

    Args:
        first_weight: the first detector's weight in each score, from 0 to 1.
        keep_boxes: give a matched pair the first detector's box, and not the weighted mean of the two.
    """
    first, second = (
        replace(detections, scores=weight * (detections.scores - floor).clamp(min=1e-6))
        for detections, weight in ((first, first_weight), (second, 1 - first_weight))
    )
    first_rows, second_rows = match_detections(first, second, MIN_MATCH_IOU, compute_person_iou)
    boxes = first.boxes.clone()
    votes = first.scores.index_add(0, first_rows, second.scores[second_rows])
    if not keep_boxes:
        second_weights = second.scores[second_rows] / votes[first_rows]
        boxes[first_rows] = boxes[first_rows].lerp(second.boxes[second_rows], second_weights[:, None])
    is_unmatched = torch.ones_like(second.scores, dtype=torch.bool).index_fill(0, second_rows, False)
    fused = Detections.cat([replace(first, boxes=boxes, scores=votes), second[is_unmatched]])
    return replace(fused, scores=fused.scores + floor)[fused.frames.argsort(stable=True)]


class Ensemble(Detector[EnsembleSettings]):
    """Each member keeps its priors and settings, except for the height range and the floor."""

    kind = "blend"

    def __init__(self, first: Detector, second: Detector, settings: EnsembleSettings | None = None) -> None:
        super().__init__(settings or EnsembleSettings(first.settings.min_height, first.settings.max_height))
        self.first = first
        self.second = second

    @property
    def device(self) -> torch.device:
        return self.first.device

    def with_settings(self, **changes: Any) -> Self:
        """Return a copy with some settings changed. The height range and the floor also apply to both members."""
        ensemble = super().with_settings(**changes)
        if shared := {name: changes[name] for name in changes.keys() & {"min_height", "max_height", "floor"}}:
            ensemble.first = self.first.with_settings(**shared)
            ensemble.second = self.second.with_settings(**shared)
        return ensemble

    def candidates(self, image: Tensor, priors: ScenePriors | None) -> Detections:
        first, second = (
            member.detect(image, member.settings.floor).as_margins().to(image.device)
            for member in (self.first, self.second)
        )
        return fuse_detections(first, second, self.settings.share, self.settings.floor)

    def weights(self) -> dict[str, Tensor]:
        first, second = (add_key_prefix(name, getattr(self, name).to_file().tensors) for name in MEMBERS)
        return first | second

    def to_file(self) -> ModelFile:
        file = super().to_file()
        members = {name: getattr(self, name).to_file() for name in MEMBERS}
        descriptions = {
            name: {"kind": member.kind, "description": member.description} for name, member in members.items()
        }
        return replace(file, description=file.description | {"settings": file.description["settings"] | descriptions})

    @staticmethod
    def split_member_files(file: ModelFile) -> dict[str, ModelFile]:
        """Return the files of the two detectors in an ensemble's file."""
        return {
            name: ModelFile(tensors=extract_key_prefix(name, file.tensors), **file.description["settings"][name])
            for name in MEMBERS
        }

    @classmethod
    def from_weights(cls, weights: dict[str, Tensor], settings: dict[str, Any]) -> Self:
        """`settings` also holds the members, which the loader has built from `split_member_files`."""
        scan_settings = EnsembleSettings(**{name: settings[name] for name in settings.keys() - MEMBERS})
        return cls(settings["first"], settings["second"], scan_settings)

    @classmethod
    def from_file(cls, file: ModelFile) -> Self:
        """Build the ensemble that a model file of format 1 holds."""
        ensemble = super().from_file(file)
        priors = ensemble.first.priors
        if priors and priors.background and not ensemble.camera.view:
            ensemble.camera = replace(ensemble.camera, view=View.from_background(priors.background.image.numpy()))
        return ensemble
