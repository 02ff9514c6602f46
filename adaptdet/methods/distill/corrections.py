"""Apply a user's corrections to pseudo-labels. Each overrides the teacher along the whole track that it touches."""

from dataclasses import dataclass, field, replace
from typing import Self

import cv2
import numpy as np
import torch
from torch import Tensor

from adaptdet.boxes import Detections, compute_max_overlaps, compute_person_iou, match_detections
from adaptdet.methods.distill.frames import Images
from adaptdet.pseudolabels import LabelKind, LabelSource, PseudoLabels
from adaptdet_runtime.geometry import compute_ioa, compute_iou

MATCH_IOU = 0.55  # From which a correction refers to a label
LOOSE_MATCH_IOU = 0.35  # Likewise for a box drawn around a whole poster...
LOOSE_MATCH_IOA = 0.8  # ...which must contain this fraction of the label.
DUPLICATE_IOU = 0.4  # From which a propagated box repeats another
MIN_CONFIRMING_IOU = 0.2  # In a fully labelled frame, a positive with less overlap with the user's boxes is false.
MAX_VACANT_IOU = 0.1  # With any possible person, for a position to be vacant
CORRECTION_LOSS_WEIGHT = 3.0  # Of a box that the user gave, against 1 for the rest of its track
MIN_STILL_FRACTION = 0.5  # Of the frames with a box at one position, for a figure that never moves
MIN_DWELL_FRACTION = 0.2  # Likewise, for a person who has stayed there
MAX_PROPAGATED_FRAMES = 12  # In each direction, for a person who is in no track
MIN_CORRELATION = 0.75  # Of a template match
MIN_TEMPLATE_SIDE = 4


@dataclass(frozen=True, eq=False)
class Corrections:
    """Boxes in one video's own frame numbers and pixels."""

    positives: Detections = field(default_factory=Detections.empty)
    negatives: Detections = field(default_factory=Detections.empty)
    complete_frames: list[int] = field(default_factory=list)  # In these, `positives` are all the people...
    ignored: Detections = field(default_factory=Detections.empty)  # ...apart from any inside these boxes.

    def __len__(self) -> int:
        return len(self.positives) + len(self.negatives) + len(self.complete_frames)

    @property
    def frames(self) -> list[int]:
        """The corrected frame numbers, ascending."""
        return sorted({*self.positives.frames.tolist(), *self.negatives.frames.tolist(), *self.complete_frames})

    def with_offset(self, frame_offset: int, scale: float) -> "Corrections":
        """Return a copy with `frame_offset` added to the frame numbers, and the boxes multiplied by `scale`."""
        positives, negatives, ignored = (
            replace(detections, boxes=detections.boxes * scale, frames=detections.frames + frame_offset)
            for detections in (self.positives, self.negatives, self.ignored)
        )
        return Corrections(positives, negatives, [frame + frame_offset for frame in self.complete_frames], ignored)


@dataclass(frozen=True, eq=False)
class _Template:
    """The image patch of one box, for template matching in other frames."""

    pixels: np.ndarray
    left: int
    top: int

    @classmethod
    def from_box(cls, person: Detections, images: Images, zoom: float) -> Self | None:
        """Cut the one box of `person` from its frame. Return None if it is too small to match."""
        x1, y1, x2, y2 = (person.boxes[0] * zoom).clamp(min=0).long().tolist()
        pixels = images[int(person.frames)][y1:y2, x1:x2]
        return cls(pixels, x1, y1) if min(pixels.shape[:2]) >= MIN_TEMPLATE_SIDE else None

    def find_match(self, image: np.ndarray, radius: int = 0) -> Self | None:
        """Return the template at its best position within `radius` pixels in `image`, or None if none matches."""
        height, width = self.pixels.shape[:2]
        left = max(self.left - radius, 0)
        top = max(self.top - radius, 0)
        search_region = image[top : top + height + 2 * radius, left : left + width + 2 * radius]
        _, correlation, _, (x, y) = cv2.minMaxLoc(cv2.matchTemplate(search_region, self.pixels, cv2.TM_CCOEFF_NORMED))
        return replace(self, left=left + x, top=top + y) if correlation >= MIN_CORRELATION else None


def apply_corrections(
    labels: PseudoLabels, corrections: Corrections, images: Images, zoom: float
) -> tuple[PseudoLabels, Tensor]:
    """Return the corrected labels, and the (K, 4) boxes of the static false positives that the user rejected.

    Args:
        images: the labels' frames, resized by `zoom` from the pixels in which boxes are given.
    """
    positives = corrections.positives
    complete_frames = torch.tensor(corrections.complete_frames, dtype=torch.int64)
    candidates = labels.positives.select_frames(corrections.complete_frames)
    overlaps = compute_max_overlaps(candidates, Detections.cat([positives, corrections.ignored]))
    negatives = Detections.cat([corrections.negatives, candidates[overlaps < MIN_CONFIRMING_IOU]])

    labels = _propagate_along_tracks(labels, positives, negatives)
    labels, false_positive_boxes = _reject_still_figures(labels, negatives)
    propagated = _propagate_missed_people(labels, positives, images, zoom)
    propagated = propagated[~torch.isin(propagated.frames, complete_frames)]

    is_replaced = compute_max_overlaps(labels.to_detections(), positives, compute_person_iou) >= MATCH_IOU
    is_replaced |= torch.isin(labels.frames, complete_frames)
    user_labels = [
        PseudoLabels.from_detections(
            detections, kind, LabelSource.USER, complete=corrections.complete_frames, loss_weight=CORRECTION_LOSS_WEIGHT
        )
        for detections, kind in ((positives, LabelKind.POSITIVE), (negatives, LabelKind.NEGATIVE))
    ]
    user_labels.append(PseudoLabels.from_detections(corrections.ignored, LabelKind.IGNORED, LabelSource.USER))
    user_labels.append(PseudoLabels.from_detections(propagated, LabelKind.POSITIVE, LabelSource.USER))
    labels = PseudoLabels.cat([labels[~is_replaced], *user_labels])
    vacated = _find_vacated_boxes(labels, positives, images, zoom)
    vacated_labels = PseudoLabels.from_detections(vacated, LabelKind.NEGATIVE, LabelSource.USER)
    return PseudoLabels.cat([labels, vacated_labels]), false_positive_boxes


def _propagate_along_tracks(labels: PseudoLabels, positives: Detections, negatives: Detections) -> PseudoLabels:
    """Give each corrected track the user's class. In a track with both classes, a box takes the nearer in time."""
    _, positive_rows = match_detections(positives, labels.to_detections(), MATCH_IOU, compute_person_iou)
    _, negative_rows = match_detections(negatives, labels.to_detections(), MATCH_IOU, compute_person_iou)
    rows = torch.cat([positive_rows, negative_rows])
    kinds = torch.where(torch.arange(len(rows)) < len(positive_rows), LabelKind.POSITIVE, LabelKind.NEGATIVE)
    labels = _override_kinds(labels, rows, kinds)
    for track in labels.tracks[rows].unique().tolist():
        if track >= 0:
            track_rows = (labels.tracks == track).nonzero()[:, 0]
            is_in_track = labels.tracks[rows] == track
            nearest = (labels.frames[track_rows, None] - labels.frames[rows[is_in_track]]).abs().argmin(1)
            labels = _override_kinds(labels, track_rows, kinds[is_in_track][nearest])
    return labels


def _reject_still_figures(labels: PseudoLabels, negatives: Detections) -> tuple[PseudoLabels, Tensor]:
    """Make a rejected figure that never moves a negative in every frame, and return the (K, 4) boxes of those."""
    ious = compute_iou(negatives.boxes[:, None], labels.boxes)
    is_enclosed = (ious > LOOSE_MATCH_IOU) & (compute_ioa(labels.boxes, negatives.boxes[:, None]) > LOOSE_MATCH_IOA)
    is_match = (ious > MATCH_IOU) | is_enclosed
    frame_counts = torch.tensor([len(labels.frames[mask].unique()) for mask in is_match])
    is_match = is_match[frame_counts >= MIN_STILL_FRACTION * max(len(labels.complete), 1)]
    is_confirmed = (labels.sources == LabelSource.USER) & (labels.kinds == LabelKind.POSITIVE)
    boxes = [labels.boxes[mask].median(0, keepdim=True).values for mask in is_match]
    labels = _override_kinds(labels, is_match.any(0) & ~is_confirmed, LabelKind.NEGATIVE)
    return labels, torch.cat([negatives.boxes[:0], *boxes])


def _propagate_missed_people(labels: PseudoLabels, positives: Detections, images: Images, zoom: float) -> Detections:
    """Return boxes in the neighbouring frames for those of the user's `positives` that no label covers."""
    propagated = Detections.empty()
    for person in positives[compute_max_overlaps(positives, labels.positives, compute_person_iou) < MATCH_IOU]:
        matches = _track_template(person, images, zoom)
        is_new = compute_max_overlaps(matches, propagated, compute_person_iou) < DUPLICATE_IOU
        propagated = Detections.cat([propagated, matches[is_new]])
    overlaps = compute_max_overlaps(propagated, Detections.cat([labels.positives, positives]), compute_person_iou)
    return propagated[overlaps < DUPLICATE_IOU]


def _track_template(person: Detections, images: Images, zoom: float) -> Detections:
    """Follow the one box of `person` forward and backward in time by template matching."""
    template = _Template.from_box(person, images, zoom)
    if template is None:
        return Detections.empty()
    frame_numbers = list(images)
    start_index = frame_numbers.index(int(person.frames))
    matches = []
    for neighbours in (frame_numbers[start_index + 1 :], frame_numbers[:start_index][::-1]):
        previous = template
        for frame_number in neighbours[:MAX_PROPAGATED_FRAMES]:
            match = previous.find_match(images[frame_number], radius=max(template.pixels.shape[:2]) // 2)
            if match is None:
                break
            offset = torch.tensor([match.left - template.left, match.top - template.top] * 2) / zoom
            matches.append(Detections.of(person.boxes + offset, person.scores, frame_number))
            previous = match
    return Detections.cat(matches)


def _find_vacated_boxes(labels: PseudoLabels, positives: Detections, images: Images, zoom: float) -> Detections:
    """Return the boxes at which the user's `positives` stayed, in the frames in which those are vacant.

    They are background already, but unless they weigh as much as the corrections, a chair is learned as a person.
    """
    people = labels.positives.select_frames(images)
    possible_people = labels.to_detections(LabelKind.POSITIVE, LabelKind.IGNORED)
    frame_numbers = torch.tensor(sorted(images.keys() & set(labels.complete.tolist())), dtype=torch.int64)
    vacated = Detections.empty()
    for person in positives:
        template = _Template.from_box(person, images, zoom)
        dwell_frames = people.frames[compute_iou(people.boxes, person.boxes) > DUPLICATE_IOU].unique()
        if template is None or len(dwell_frames) <= MIN_DWELL_FRACTION * len(frame_numbers):
            continue
        boxes = Detections.of(person.boxes.expand(len(frame_numbers), 4), torch.ones(len(frame_numbers)), frame_numbers)
        boxes = boxes[compute_max_overlaps(boxes, possible_people) < MAX_VACANT_IOU]
        boxes = boxes[compute_max_overlaps(boxes, vacated) < DUPLICATE_IOU]
        is_vacant = [template.find_match(images[frame_number]) is None for frame_number in boxes.frames.tolist()]
        vacated = Detections.cat([vacated, boxes[torch.tensor(is_vacant, dtype=torch.bool)]])
    return vacated


def _override_kinds(labels: PseudoLabels, rows: Tensor, kinds: LabelKind | Tensor) -> PseudoLabels:
    labels = replace(labels, kinds=labels.kinds.clone(), sources=labels.sources.clone())
    labels.kinds[rows] = kinds
    labels.sources[rows] = LabelSource.USER
    return labels
