"""Measure a `SceneProfile`: the motion, whether the view is overhead, and the size and extent of the people."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from adaptdet.boxes import Detections
from adaptdet.io.video import Video
from adaptdet.methods.distill.labelling.observations import TeacherObservations
from adaptdet.methods.distill.labelling.strategies import CropStrategy, create_strategy
from adaptdet.methods.distill.motion import Motion
from adaptdet.methods.distill.sampling import sample_systematically
from adaptdet.methods.distill.scene_profile import SceneProfile, Window
from adaptdet.methods.distill.settings import DistillSettings
from adaptdet.methods.distill.teacher import Teacher
from adaptdet.methods.distill.teacher_queries import make_crop_queries, verify_tracks
from adaptdet.progress import time_stage
from adaptdet.scene.motion import is_camera_moving
from adaptdet_runtime.geometry import compute_sizes

PROBE_FRAME_COUNT = 5
PERSON_SIZE_QUANTILE = 0.4
MIN_WALKING_DISPLACEMENT = 1.0  # Of a blob's track, in units of its size
MIN_MOVING_FOREGROUND = 0.2  # The foreground fraction of a detection that counts as a moving person
CROP_BATCH_FRACTIONS = (0.3, 0.7)  # Of the budget. The first batch decides whether the second is worth its cost.
MAX_WINDOW_FRACTION = 0.85  # Of the frame. A larger active window saves too little.


def profile_scene(
    teacher: Teacher,
    video: Video,
    settings: DistillSettings,
    known_person_size: float | None = None,
    known_is_overhead: bool = False,
) -> tuple[SceneProfile, Teacher, TeacherObservations]:
    """Probe a few frames with the teacher.

    Args:
        known_person_size: from an earlier run on this camera. With it, no frame is probed...
        known_is_overhead: ...and this replaces the trial of the crop strategy.

    Returns:
        The profile, the teacher set up for it, and the teacher's observations so far.
    """
    with time_stage("look for motion"):
        is_moving = is_camera_moving(video)
        has_background = settings.use_background and not is_moving
        motion = Motion.from_video(video, settings.labelling.motion) if has_background else None
    scene = SceneProfile(video, motion, is_moving)

    probe_count = min(PROBE_FRAME_COUNT, settings.key_frames or PROBE_FRAME_COUNT)
    probe_frames = [] if known_person_size else _select_probe_frames(scene, probe_count)
    _, detections = replace(teacher, second_opinion=None).with_scene(scene).detect_frames(video.select(probe_frames))
    observations = TeacherObservations(probe_frames, detections)
    teacher = teacher.with_crop_support_tested(video, detections.above(settings.sure))

    if motion and teacher.can_verify_crops:
        if settings.labelling.strategy != "auto":
            is_overhead = settings.labelling.strategy == "crops"
        elif known_person_size:
            is_overhead = known_is_overhead
        else:
            is_overhead = _are_crops_needed(teacher, CropStrategy(scene, settings), observations)
        crop_observations = _verify_blobs(teacher, CropStrategy(scene, settings), observations) if is_overhead else None
        if crop_observations:
            scene = replace(scene, is_overhead=True)
            observations = crop_observations

    people = create_strategy(scene, settings).select_teacher_positives(observations)
    scene = replace(
        scene,
        person_size=estimate_person_size(people) or known_person_size,
        active_window=_find_active_window(scene, people),
    )
    return scene, teacher.with_scene(scene), observations


def estimate_person_size(people: Detections) -> float | None:
    """Return the longer side of the smaller `people` in pixels, or None if there are none."""
    return float(compute_sizes(people.boxes).quantile(PERSON_SIZE_QUANTILE)) if len(people) else None


def _select_probe_frames(scene: SceneProfile, count: int) -> list[int]:
    """Return frames that are likely to show people: those with walking blobs, or else with much motion."""
    video = scene.video
    motion = scene.motion
    blobs = motion.blobs[motion.displacements >= MIN_WALKING_DISPLACEMENT] if motion else Detections.empty()
    blob_weights = np.bincount(np.searchsorted(video.numbers, blobs.frames.numpy()), minlength=len(video)) ** 0.5
    motion_weights = scene.compute_frame_weights() ** 2
    weights = blob_weights / max(blob_weights.mean(), 1e-9) + 0.3 * motion_weights / motion_weights.mean()
    return [video.numbers[index] for index in sample_systematically(weights, count)]


def _compute_blob_priorities(motion: Motion) -> Tensor:
    """Return (B,) how likely each blob is to be a recognisable person: it moves, is solid, and is large enough."""
    mask_sizes = compute_sizes(motion.blobs.boxes) * motion.zoom
    motion_factors = 0.1 + motion.displacements.clamp(max=2)
    return motion_factors * motion.fill_ratios.clamp(max=0.5) * (mask_sizes / 30).clamp(max=1) ** 2


def _are_crops_needed(teacher: Teacher, strategy: CropStrategy, observations: TeacherObservations) -> bool:
    """Return whether crops of the probe frames' blobs show many people whom the whole frames did not."""
    motion = strategy.scene.motion
    assert motion
    rules = strategy.rules
    people = strategy.select_teacher_positives(observations)
    moving_count = int((motion.compute_foreground_fractions(people) > MIN_MOVING_FOREGROUND).sum())
    is_missed = torch.isin(motion.blobs.frames, torch.tensor(observations.key_frames))
    is_missed &= motion.compute_unexplained_fractions(people) > rules.verification.min_unexplained_fraction
    order = _compute_blob_priorities(motion)[is_missed].argsort(descending=True, stable=True)
    blobs = motion.blobs[is_missed][order[: rules.crops.trial_count]]
    if len(blobs) <= rules.crops.min_missed_ratio * moving_count:
        return False
    queries = make_crop_queries(strategy, blobs)
    observations = observations.with_crop_results(queries, teacher.verify_crops(strategy.scene.video, queries))
    margin = (strategy.settings.sure + strategy.settings.doubtful) / 2
    confirmed_count = len(observations.deduplicate_crop_results(margin, rules.verification).above(margin))
    return confirmed_count > rules.crops.min_missed_ratio * moving_count or not moving_count


def _verify_blobs(
    teacher: Teacher, strategy: CropStrategy, observations: TeacherObservations
) -> TeacherObservations | None:
    """Return `observations` with crops of the blobs, or None if those show too few people, as with cars or foliage."""
    motion = strategy.scene.motion
    assert motion
    settings = strategy.settings
    rules = strategy.rules.crops
    detections = strategy.filter_key_frame_detections(observations.key_frame_detections)
    observations = replace(observations, key_frame_detections=detections)
    for batch_fraction in CROP_BATCH_FRACTIONS:
        margins = strategy.compute_teacher_margins(observations, motion.blobs, accept_parts=True)
        # A track that is known to be a person is worth more crops, because each result is a label.
        is_person = torch.isin(motion.blobs.tracks, motion.blobs.tracks[margins >= settings.sure])
        priorities = _compute_blob_priorities(motion) * torch.where(is_person, 3, 1)
        seconds = batch_fraction * (rules.crop_budget_fraction * settings.teacher_seconds)
        observations = verify_tracks(teacher, strategy, observations, motion.blobs, priorities, seconds)
        results = observations.crop_results
        if len(results.above(settings.sure)) < rules.min_confirmed_fraction * len(results) + 1:
            return None
    return observations


def _find_active_window(scene: SceneProfile, people: Detections) -> Window | None:
    """Return the padded bounds of `people` and of all blobs of about their size, unless that is most of the frame."""
    if scene.motion is None or not len(people):
        return None
    sizes = compute_sizes(people.boxes)
    blob_boxes = scene.motion.blobs.boxes
    boxes = torch.cat([people.boxes, blob_boxes[compute_sizes(blob_boxes) > 0.5 * sizes.min()]])
    padding = 0.2 * float(sizes.median())
    frame_size = torch.tensor([scene.video.width, scene.video.height])
    x1, y1 = (boxes[:, :2].amin(0) - padding).clamp(min=0).long().tolist()
    x2, y2 = (boxes[:, 2:].amax(0) + padding).minimum(frame_size).long().tolist()
    return (x1, y1, x2, y2) if (x2 - x1) * (y2 - y1) < MAX_WINDOW_FRACTION * int(frame_size.prod()) else None
