"""Link the student's detections into tracks, and classify each track by the teacher's observations of it."""

from dataclasses import replace

import torch

from adaptdet.boxes import Detections, compute_person_iou, match_detections
from adaptdet.methods.distill.labelling.observations import TeacherObservations
from adaptdet.methods.distill.labelling.strategies import LabellingStrategy
from adaptdet.methods.distill.labelling_settings import MIN_MARGIN
from adaptdet.mining.network import FlowCosts
from adaptdet.mining.tracks import TrackSettings, track_chunk
from adaptdet.pseudolabels import LabelKind, LabelSource, PseudoLabels


def build_tracks(strategy: LabellingStrategy, observations: TeacherObservations, detections: Detections) -> Detections:
    """Return tracks of the student's `detections`, corrected and completed by the teacher's. Scores are margins."""
    rules = strategy.rules.tracks
    anchors = strategy.select_track_anchors(observations)
    rows, anchor_rows = match_detections(detections, anchors, strategy.rules.match_iou, compute_person_iou)
    matched = anchors[anchor_rows]
    weights = torch.where(
        matched.scores >= strategy.settings.sure, rules.positive_box_weight, rules.doubtful_box_weight
    )
    corrected = replace(detections, boxes=detections.boxes.clone(), scores=detections.scores.clone())
    corrected.boxes[rows] = detections.boxes[rows].lerp(matched.boxes, weights[:, None])
    corrected.scores[rows] = detections.scores[rows].maximum(matched.scores)
    is_unmatched = torch.ones(len(anchors), dtype=torch.bool).index_fill(0, anchor_rows, False)
    merged = Detections.cat([corrected, anchors[is_unmatched]])
    track_settings = TrackSettings(
        FlowCosts(xi2=-0.9, entry=0.05, misfit=0.06, gap=0.1, max_gap=rules.max_gap_seconds),
        untangle=False,
        smoothing=rules.smoothing_seconds,
        own_share=0.6,
        caution=0,
        brief=0,
    )
    return track_chunk(merged[merged.frames.argsort(stable=True)], strategy.scene.video, MIN_MARGIN, track_settings)


def classify_tracks(
    strategy: LabellingStrategy, observations: TeacherObservations, tracks: Detections, is_student_trained: bool
) -> PseudoLabels:
    """Return one label per row of `tracks`. A box is ignored unless a rule makes it a positive or a negative.

    Args:
        tracks: from `build_tracks`.
        is_student_trained: whether the student has been trained on this scene. Only then can it accept a track alone.
    """
    settings = strategy.settings
    rules = strategy.rules.tracks
    teacher_weight = strategy.rules.confidence.teacher_weight
    teacher_margins = strategy.compute_teacher_margins(observations, tracks)
    is_foreground = strategy.find_foreground(tracks)
    kinds = torch.full_like(tracks.frames, LabelKind.IGNORED)
    sources = torch.where(teacher_margins >= settings.sure, LabelSource.TEACHER, LabelSource.TRACK)
    confidences = torch.ones(len(tracks))
    for _, rows in tracks.group_by_track():
        scores = tracks.scores[rows]
        observed = teacher_margins[rows][~teacher_margins[rows].isnan()]
        is_moving = is_foreground[rows].float().mean() > rules.min_moving_fraction
        is_accepted = len(observed) and (observed >= settings.sure).float().mean() >= rules.min_positive_fraction
        is_rejected = len(observed) and observed.max() < settings.doubtful
        is_self_trained = (
            rules.self_training
            and is_student_trained
            and is_moving
            and scores.quantile(rules.student_quantile) >= rules.min_student_margin
            and not (is_rejected and len(observed) >= rules.min_rejection_count)
        )
        is_false_positive = is_rejected and (strategy.strategy_rules.reject_moving_tracks or not is_moving)
        is_clutter = scores.max() < settings.doubtful and not is_moving
        if is_accepted or is_self_trained:
            is_positive = (scores >= settings.sure) | (teacher_margins[rows] >= settings.sure)
            if rules.fill_gaps:
                is_positive = (is_positive.cumsum(0) > 0) & (is_positive.flip(0).cumsum(0).flip(0) > 0)
            kinds[rows[is_positive]] = LabelKind.POSITIVE
            margin = observed.quantile(strategy.strategy_rules.confidence_quantile) if is_accepted else settings.sure
            confidences[rows] = strategy.compute_confidences((teacher_weight * margin + scores) / (teacher_weight + 1))
        elif rules.label_negatives and (is_false_positive or is_clutter):
            kinds[rows] = LabelKind.NEGATIVE
        elif len(observed) and observed.median() >= settings.doubtful:
            sources[rows] = LabelSource.TEACHER
    return PseudoLabels.from_detections(tracks, kinds, sources, confidences)
