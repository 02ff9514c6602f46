"""The two labelling strategies: from key frames for an ordinary view, and from crops for an overhead view."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from adaptdet.boxes import Detections, compute_max_overlaps, compute_person_iou, match_detections
from adaptdet.detectors.teaching import TeacherTraits
from adaptdet.methods.distill.labelling.observations import TeacherObservations, compute_symmetric_ioa
from adaptdet.methods.distill.labelling_settings import MIN_MARGIN, KeyFrameStrategySettings, LabellingSettings
from adaptdet.methods.distill.scene_profile import SceneProfile
from adaptdet.methods.distill.settings import DistillSettings
from adaptdet.pseudolabels import LabelKind, PseudoLabels
from adaptdet_runtime.geometry import compute_centres, compute_side_lengths, compute_sizes

QUERIED_BOX_IOU = 0.9  # From which a box is the one that a crop was cut around


@dataclass(frozen=True, eq=False)
class LabellingStrategy(ABC):
    """Interprets the teacher's observations of one scene. The strategies differ only in the abstract members."""

    scene: SceneProfile
    settings: DistillSettings

    @property
    def rules(self) -> LabellingSettings:
        return self.settings.labelling

    @property
    @abstractmethod
    def strategy_rules(self) -> KeyFrameStrategySettings:
        """The values of the rules that each strategy sets for itself."""

    @abstractmethod
    def filter_key_frame_detections(self, detections: Detections) -> Detections:
        """Return those of the teacher's detections in whole frames that are credible."""

    @abstractmethod
    def get_exhaustive_frames(self, observations: TeacherObservations) -> list[int]:
        """Return the frames in which the teacher rejects a box by not detecting it."""

    @abstractmethod
    def needs_rotation(self, box: Tensor, tilt: float) -> bool:
        """Return whether the verification crop of a (4,) box with this `tilt` in degrees is rotated upright."""

    @abstractmethod
    def select_track_anchors(self, observations: TeacherObservations) -> Detections:
        """Return the teacher's detections that correct and complete the student's before tracking."""

    @abstractmethod
    def resolve_blob_conflicts(self, labels: PseudoLabels, blobs: Detections) -> tuple[PseudoLabels, Detections]:
        """Return the tracks' `labels` and the positive `blobs`, less the worse of each pair that overlaps."""

    @abstractmethod
    def find_decided_blobs(self, teacher_margins: Tensor) -> Tensor:
        """Return (B,) bool: the blobs that their own (B,) `teacher_margins` decide, so that they are not ignored."""

    @abstractmethod
    def filter_labels(self, labels: PseudoLabels, teacher_traits: TeacherTraits) -> PseudoLabels:
        """Return the final labels, less the errors that such a teacher makes in this view."""

    def select_teacher_positives(self, observations: TeacherObservations) -> Detections:
        """Return the teacher's positives in key frames and in crops, each person once per frame."""
        crop_results = observations.deduplicate_crop_results(self.settings.sure, self.rules.verification)
        return Detections.cat([observations.key_frame_detections, crop_results]).above(self.settings.sure)

    def compute_teacher_margins(
        self, observations: TeacherObservations, detections: Detections, accept_parts: bool = False
    ) -> Tensor:
        """Return (N,) the teacher's margin for each box, and NaN where it has no observation.

        Args:
            accept_parts: give a box the margin of the person in its crop, even if it covers only a part of them.
        """
        margins = torch.full_like(detections.scores, torch.nan)
        exhaustive_frames = torch.tensor(self.get_exhaustive_frames(observations), dtype=torch.int64)
        margins[torch.isin(detections.frames, exhaustive_frames)] = MIN_MARGIN
        queried = replace(observations.crop_results, boxes=observations.query_boxes)
        rows, query_rows = match_detections(detections, queried, QUERIED_BOX_IOU)
        margins[rows] = queried.scores[query_rows] if accept_parts else MIN_MARGIN
        crop_results = observations.deduplicate_crop_results(self.settings.sure, self.rules.verification)
        for observed in (observations.key_frame_detections, crop_results):
            rows, observed_rows = match_detections(detections, observed, self.rules.match_iou, compute_person_iou)
            margins[rows] = margins[rows].fmax(observed.scores[observed_rows])
        return margins

    def find_foreground(self, detections: Detections) -> Tensor:
        """Return (N,) bool: the boxes that differ from the background. Without a background, all do."""
        if self.scene.motion is None:
            return torch.ones(len(detections), dtype=torch.bool)
        return self.scene.motion.compute_foreground_fractions(detections) >= self.rules.motion.min_foreground_fraction

    def compute_confidences(self, margins: Tensor) -> Tensor:
        """Map the (N,) margins of positives to (N,) soft targets, so that the student learns the teacher's ranking."""
        rules = self.rules.confidence
        return rules.minimum + (1 - rules.minimum) * ((margins - self.settings.sure) / rules.margin_range).clamp(0, 1)


class KeyFrameStrategy(LabellingStrategy):
    """The teacher finds most people in whole frames, so its key frames are exhaustive and its boxes are trusted."""

    @property
    def strategy_rules(self) -> KeyFrameStrategySettings:
        return self.rules.key_frames

    def filter_key_frame_detections(self, detections: Detections) -> Detections:
        return detections

    def get_exhaustive_frames(self, observations: TeacherObservations) -> list[int]:
        return observations.key_frames

    def needs_rotation(self, box: Tensor, tilt: float) -> bool:
        """Only a person who lies is rotated."""
        width, height = compute_side_lengths(box)
        rules = self.rules.verification
        return bool(width > rules.min_lying_aspect * height) and abs(tilt) > rules.min_lying_degrees

    def select_track_anchors(self, observations: TeacherObservations) -> Detections:
        return observations.key_frame_detections.above(self.settings.doubtful)

    def resolve_blob_conflicts(self, labels: PseudoLabels, blobs: Detections) -> tuple[PseudoLabels, Detections]:
        overlaps = compute_max_overlaps(blobs, labels.positives, compute_symmetric_ioa)
        return labels, blobs[overlaps < self.rules.blobs.conflict_overlap]

    def find_decided_blobs(self, teacher_margins: Tensor) -> Tensor:
        return ~teacher_margins.isnan()

    def filter_labels(self, labels: PseudoLabels, teacher_traits: TeacherTraits) -> PseudoLabels:
        return labels


class CropStrategy(LabellingStrategy):
    """The teacher recognises people only in rotated crops, and often not there, so blobs locate them."""

    @property
    def strategy_rules(self) -> KeyFrameStrategySettings:
        return self.rules.crops

    def filter_key_frame_detections(self, detections: Detections) -> Detections:
        assert self.scene.motion
        return detections[compute_max_overlaps(detections, self.scene.motion.blobs) > self.rules.crops.min_blob_iou]

    def get_exhaustive_frames(self, observations: TeacherObservations) -> list[int]:
        return []

    def needs_rotation(self, box: Tensor, tilt: float) -> bool:
        return True

    def select_track_anchors(self, observations: TeacherObservations) -> Detections:
        return self.select_teacher_positives(observations)

    def resolve_blob_conflicts(self, labels: PseudoLabels, blobs: Detections) -> tuple[PseudoLabels, Detections]:
        """From above, a blob outlines a person better than any detector's box."""
        return labels[compute_max_overlaps(labels.to_detections(), blobs) < self.rules.blobs.conflict_overlap], blobs

    def find_decided_blobs(self, teacher_margins: Tensor) -> Tensor:
        return torch.zeros(len(teacher_margins), dtype=torch.bool)

    def filter_labels(self, labels: PseudoLabels, teacher_traits: TeacherTraits) -> PseudoLabels:
        """With a teacher that detects furniture, a positive is ignored unless its track is walking at that time."""
        rules = self.rules.crops
        if not (teacher_traits.confuses_overhead_clutter and rules.min_stride):
            return labels
        times = torch.from_numpy(self.scene.video.times[labels.frames.numpy()])
        centres = compute_centres(labels.boxes)
        is_walking = torch.zeros(len(labels), dtype=torch.bool)
        for _, rows in labels.to_detections().group_by_track():
            min_distances = rules.min_stride * compute_sizes(labels.boxes[rows])[:, None]
            is_distant = torch.cdist(centres[rows], centres[rows]) > min_distances
            is_walking[rows] = (is_distant & ((times[rows, None] - times[rows]).abs() <= rules.stride_seconds)).any(1)
        is_stationary = (labels.kinds == LabelKind.POSITIVE) & ~is_walking
        return replace(labels, kinds=labels.kinds.masked_fill(is_stationary, LabelKind.IGNORED))


def create_strategy(scene: SceneProfile, settings: DistillSettings) -> LabellingStrategy:
    """Return the strategy that suits the scene."""
    return CropStrategy(scene, settings) if scene.is_overhead else KeyFrameStrategy(scene, settings)
