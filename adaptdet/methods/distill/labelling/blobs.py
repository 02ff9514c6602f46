"""Labels from foreground blobs: people whom the student misses, and moving objects that nothing has classified."""

from dataclasses import replace

import torch

from adaptdet.boxes import Detections, compute_max_overlaps
from adaptdet.methods.distill.labelling.observations import TeacherObservations
from adaptdet.methods.distill.labelling.strategies import LabellingStrategy
from adaptdet.methods.distill.labelling_settings import MIN_MARGIN
from adaptdet_runtime.geometry import compute_areas, compute_side_lengths, compute_sizes


def select_positive_blobs(strategy: LabellingStrategy, observations: TeacherObservations) -> Detections:
    """Return the blobs that outline one whole person: those like a blob of their track that fits a teacher positive."""
    motion = strategy.scene.motion
    rules = strategy.rules.blobs
    if motion is None or not rules.label_positives:
        return Detections.empty()
    blobs = motion.blobs
    teacher_margins = strategy.compute_teacher_margins(observations, blobs, accept_parts=True)
    ious = compute_max_overlaps(blobs, strategy.select_teacher_positives(observations))
    areas = compute_areas(blobs.boxes) * motion.fill_ratios
    sizes = compute_sizes(blobs.boxes)
    is_positive = torch.zeros(len(blobs), dtype=torch.bool)
    for track in blobs.tracks[ious > rules.min_fit_iou].unique():
        rows = (blobs.tracks == track).nonzero()[:, 0]
        positive_count = (teacher_margins[rows] >= strategy.settings.sure).sum()
        observation_count = (~teacher_margins[rows].isnan()).sum()
        if positive_count >= strategy.strategy_rules.min_blob_positive_fraction * observation_count:
            reference_rows = rows[ious[rows] > min(rules.min_reference_iou, rules.min_fit_iou)]
            nearest_rows = reference_rows[(blobs.frames[rows, None] - blobs.frames[reference_rows]).abs().argmin(1)]
            is_positive[rows] = (
                ((areas[rows] / areas[nearest_rows]).log().abs() < rules.max_log_area_ratio)
                & ((sizes[rows] / sizes[nearest_rows]).log().abs() < rules.max_log_size_ratio)
                & (ious[nearest_rows] > rules.min_fit_iou)
            )
    return blobs[is_positive]


def select_undecided_blobs(
    strategy: LabellingStrategy, observations: TeacherObservations, positives: Detections
) -> Detections:
    """Return the padded blobs that may hold a person whom `positives` do not cover."""
    motion = strategy.scene.motion
    rules = strategy.strategy_rules
    if motion is None:
        return Detections.empty()
    teacher_margins = strategy.compute_teacher_margins(observations, motion.blobs, accept_parts=True)
    is_decided = strategy.find_decided_blobs(teacher_margins)
    for _, rows in motion.blobs.group_by_track():
        observed = teacher_margins[rows][~teacher_margins[rows].isnan()]
        if len(observed) >= rules.min_blob_rejection_count and observed.max() <= MIN_MARGIN:
            is_decided[rows] = True  # A car, a shadow or an insect
    is_unexplained = motion.compute_unexplained_fractions(positives) > strategy.rules.blobs.min_unexplained_fraction
    blobs = motion.blobs[is_unexplained & ~is_decided]
    padding = rules.blob_padding * compute_side_lengths(blobs.boxes)
    return replace(blobs, boxes=blobs.boxes + torch.cat([-padding, padding], 1))
