"""Spend the teacher's budget on key frames, and on verification crops of whatever remains undecided."""

from dataclasses import replace

import torch
from torch import Tensor

from adaptdet.boxes import Detections
from adaptdet.methods.distill.labelling.observations import TeacherObservations
from adaptdet.methods.distill.labelling.strategies import LabellingStrategy
from adaptdet.methods.distill.labelling.tracks import classify_tracks
from adaptdet.methods.distill.sampling import select_key_frames
from adaptdet.methods.distill.teacher import Teacher
from adaptdet.methods.distill.verification_crops import CropQuery
from adaptdet.pseudolabels import LabelKind
from adaptdet_runtime.geometry import compute_sizes

MIN_KEY_FRAME_COUNT = 5
MAX_KEY_FRAME_COUNT = 200
GOLDEN_RATIO = 0.618  # Steps of this fraction spread any number of crops evenly along a track.
SMALL_PERSON_QUANTILE = 0.05


def query_key_frames(
    teacher: Teacher, strategy: LabellingStrategy, observations: TeacherObservations, held_out_frames: list[int]
) -> tuple[TeacherObservations, Detections]:
    """Run the teacher on as many whole frames as its budget allows.

    Returns:
        `observations` with these key frames in place of any earlier ones, and the teacher's raw detections in them.
    """
    video = strategy.scene.video
    seconds = strategy.settings.teacher_seconds * strategy.strategy_rules.key_frame_budget_fraction
    count = min(max(teacher.count_affordable_key_frames(video, seconds), MIN_KEY_FRAME_COUNT), MAX_KEY_FRAME_COUNT)
    count = len(video) if teacher.traits.is_precomputed else strategy.settings.key_frames or count
    key_frames = select_key_frames(video, strategy.scene.compute_frame_weights(), held_out_frames, count)
    raw_detections, detections = teacher.detect_frames(video.select(key_frames))
    detections = strategy.filter_key_frame_detections(detections)
    return replace(observations, key_frames=key_frames, key_frame_detections=detections), raw_detections


def verify_undecided_tracks(
    teacher: Teacher, strategy: LabellingStrategy, observations: TeacherObservations, tracks: Detections
) -> TeacherObservations:
    """Return `observations` with one round's crops of the undecided `tracks`, and of blobs that no track explains."""
    settings = strategy.settings
    rules = strategy.rules.verification
    labels = classify_tracks(strategy, observations, tracks, is_student_trained=False)
    is_in_positive_track = torch.isin(tracks.tracks, labels.positives.tracks)
    candidates = tracks[~is_in_positive_track & (labels.kinds == LabelKind.IGNORED)].above(settings.doubtful)
    if motion := strategy.scene.motion:
        unexplained_fractions = motion.compute_unexplained_fractions(tracks.above(settings.doubtful))
        blobs = motion.blobs[unexplained_fractions > rules.min_unexplained_fraction]
        if len(labels.positives):
            small_size = compute_sizes(labels.positives.boxes).quantile(SMALL_PERSON_QUANTILE)
            blobs = blobs[compute_sizes(blobs.boxes) > rules.min_blob_size_ratio * small_size]
        candidates = Detections.cat([candidates, replace(blobs, tracks=blobs.tracks + len(tracks))])
    seconds = rules.budget_fraction * settings.teacher_seconds / settings.rounds
    return verify_tracks(teacher, strategy, observations, candidates, torch.ones(len(candidates)), seconds)


def verify_tracks(
    teacher: Teacher,
    strategy: LabellingStrategy,
    observations: TeacherObservations,
    tracks: Detections,
    priorities: Tensor,
    seconds: float,
) -> TeacherObservations:
    """Return `observations` with crops of `tracks`, in frames in which the teacher has not yet seen them.

    Args:
        priorities: (N,). A track's number of crops grows with its mean priority and the square root of its length.
        seconds: the teacher's nominal time for these crops.
    """
    max_count = teacher.count_affordable_crops(seconds)
    is_observed = ~strategy.compute_teacher_margins(observations, tracks).isnan()
    ranked_rows = []
    for _, rows in tracks.group_by_track():
        observed_count = int(is_observed[rows].sum())
        unobserved_rows = rows[~is_observed[rows]]
        track_priority = len(rows) ** 0.5 * float(priorities[rows].mean())
        for crop_index in range(min(len(unobserved_rows), strategy.strategy_rules.max_crops_per_track)):
            index = int((0.5 + GOLDEN_RATIO * (observed_count + crop_index)) % 1 * len(unobserved_rows))
            ranked_rows.append(
                ((1 + min(observed_count, 2) + crop_index) / track_priority, int(unobserved_rows[index]))
            )
    selected_rows = list(dict.fromkeys(row for _, row in sorted(ranked_rows)))[:max_count]
    queries = make_crop_queries(strategy, tracks[torch.tensor(selected_rows, dtype=torch.int64)])[:max_count]
    return observations.with_crop_results(queries, teacher.verify_crops(strategy.scene.video, queries))


def make_crop_queries(strategy: LabellingStrategy, detections: Detections) -> list[CropQuery]:
    """Return one query per box, or two if it is rotated upright, because either end may be the head."""
    motion = strategy.scene.motion
    queries = []
    for frame_number, box in zip(detections.frames.tolist(), detections.boxes, strict=True):
        tilt = motion.estimate_tilt(frame_number, box) if motion else 0.0
        tilts = (tilt, tilt + 180) if strategy.needs_rotation(box, tilt) else (0.0,)
        queries += [CropQuery(frame_number, box, angle) for angle in tilts]
    return queries
