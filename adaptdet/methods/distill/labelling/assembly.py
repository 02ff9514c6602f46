"""Combine the labels from tracks, blobs and the teacher's own detections into the pseudo-labels of every frame."""

from dataclasses import replace

import torch
from torch import Tensor

from adaptdet.boxes import Detections, compute_max_overlaps, compute_person_iou
from adaptdet.methods.distill.labelling.blobs import select_positive_blobs, select_undecided_blobs
from adaptdet.methods.distill.labelling.observations import TeacherObservations
from adaptdet.methods.distill.labelling.strategies import LabellingStrategy
from adaptdet.methods.distill.labelling.tracks import classify_tracks
from adaptdet.methods.distill.labelling_settings import DuplicateSettings
from adaptdet.pseudolabels import LabelKind, LabelSource, PseudoLabels
from adaptdet_runtime.geometry import compute_ioa, compute_iou, compute_sizes


def assemble_labels(
    strategy: LabellingStrategy, observations: TeacherObservations, tracks: Detections, is_student_trained: bool
) -> PseudoLabels:
    """Return the pseudo-labels of the scene's frames. The arguments are those of `classify_tracks`."""
    rules = strategy.rules
    first_blob_track = int(tracks.tracks.max()) + 1 if len(tracks) else 0
    labels = classify_tracks(strategy, observations, tracks, is_student_trained)

    labels, blobs = strategy.resolve_blob_conflicts(labels, select_positive_blobs(strategy, observations))
    blobs = replace(blobs, tracks=blobs.tracks + first_blob_track)
    labels = _add_positives(labels, blobs, LabelSource.TRACK, 1.0, rules.match_iou)
    if rules.add_teacher_positives:
        people = _select_uncovered(strategy.select_teacher_positives(observations), labels, rules.match_iou)
        confidences = strategy.compute_confidences(people.scores + strategy.strategy_rules.teacher_margin_bonus)
        labels = _add_positives(labels, people, LabelSource.TEACHER, confidences, rules.match_iou)

    if rules.ignore_doubtful_boxes:
        doubtful = observations.key_frame_detections.above(strategy.settings.doubtful)
        labels = _add_ignored(labels, _select_uncovered(doubtful, labels, rules.match_iou), LabelSource.TRACK)
    blobs = select_undecided_blobs(strategy, observations, labels.positives)
    labels = _add_ignored(labels, replace(blobs, tracks=blobs.tracks + first_blob_track), LabelSource.TRACK)
    if rules.ignore_stationary_people:
        stationary = _propagate_stationary_people(strategy, observations)
        labels = _add_ignored(labels, _select_uncovered(stationary, labels, rules.match_iou), LabelSource.TEACHER)

    labels = _remove_duplicates(labels, rules.duplicates)
    # Without a background, only the teacher or a trained student can establish that a frame holds nobody else.
    is_every_frame_complete = is_student_trained or strategy.scene.has_background
    complete_frames = strategy.scene.video.numbers if is_every_frame_complete else observations.key_frames
    return replace(labels, complete=torch.tensor(list(complete_frames))).select_frames(complete_frames)


def _select_uncovered(detections: Detections, labels: PseudoLabels, match_iou: float) -> Detections:
    return detections[compute_max_overlaps(detections, labels.positives, compute_person_iou) < match_iou]


def _add_positives(
    labels: PseudoLabels, people: Detections, source: LabelSource, confidence: Tensor | float, match_iou: float
) -> PseudoLabels:
    """Add `people`, who replace the negatives and ignored boxes that they match."""
    is_kept = (labels.kinds == LabelKind.POSITIVE) | (compute_max_overlaps(labels.to_detections(), people) < match_iou)
    positives = PseudoLabels.from_detections(people, LabelKind.POSITIVE, source, confidence)
    return PseudoLabels.cat([labels[is_kept], positives])


def _add_ignored(labels: PseudoLabels, detections: Detections, source: LabelSource) -> PseudoLabels:
    return PseudoLabels.cat([labels, PseudoLabels.from_detections(detections, LabelKind.IGNORED, source)])


def _propagate_stationary_people(strategy: LabellingStrategy, observations: TeacherObservations) -> Detections:
    """Copy each teacher positive that matches the background to the frames up to the neighbouring key frames."""
    people = observations.key_frame_detections.above(strategy.settings.sure)
    people = people[~strategy.find_foreground(people)]
    frame_numbers = strategy.scene.video.numbers
    boundaries = [-1, *observations.key_frames, frame_numbers[-1] + 1]
    copies = []
    for key_frame, rows in people.group_by_frame():
        index = boundaries.index(key_frame)
        copies += [
            people[rows].with_frame_number(frame_number)
            for frame_number in frame_numbers
            if boundaries[index - 1] < frame_number < boundaries[index + 1]
        ]
    return Detections.cat(copies)


def _remove_duplicates(labels: PseudoLabels, rules: DuplicateSettings) -> PseudoLabels:
    """Drop each label that repeats a higher-ranked positive, or covers a part of it, unless the teacher gave both."""
    is_positive = labels.kinds == LabelKind.POSITIVE
    is_from_teacher = is_positive & (labels.sources == LabelSource.TEACHER)
    ranks = is_positive * (1 + labels.confidences + rules.teacher_bonus * is_from_teacher)
    is_kept = torch.ones(len(labels), dtype=torch.bool)
    for _, rows in labels.to_detections().group_by_frame():
        rows = rows[ranks[rows].argsort(descending=True, stable=True)]
        boxes = labels.boxes[rows]
        is_smaller = compute_sizes(boxes[:, None]) < rules.part_size_ratio * compute_sizes(boxes)
        is_part = is_smaller & (compute_ioa(boxes[:, None], boxes) > rules.max_part_ioa)
        is_duplicate = is_part | (compute_iou(boxes[:, None], boxes) > rules.max_iou)
        is_duplicate &= ~(is_from_teacher[rows, None] & is_from_teacher[rows])
        is_kept[rows] = ~(is_duplicate & is_positive[rows]).tril(-1).any(1)
    return labels[is_kept]
