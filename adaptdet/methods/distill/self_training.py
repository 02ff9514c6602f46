"""The labelling half of a self-training round, for `adapt` and `update` alike. `Student.train` is the other half."""

from dataclasses import replace

from adaptdet.methods.distill.labelling.assembly import assemble_labels
from adaptdet.methods.distill.labelling.observations import TeacherObservations
from adaptdet.methods.distill.labelling.static_objects import StaticObjects, classify_still_figures
from adaptdet.methods.distill.labelling.strategies import LabellingStrategy
from adaptdet.methods.distill.labelling.tracks import build_tracks
from adaptdet.methods.distill.replay_buffer import ReplayBuffer, encode_jpegs
from adaptdet.methods.distill.student import Student
from adaptdet.methods.distill.teacher import Teacher
from adaptdet.methods.distill.teacher_queries import verify_undecided_tracks
from adaptdet.progress import time_stage
from adaptdet.pseudolabels import LabelKind, PseudoLabels


def label_frames(
    student: Student,
    teacher: Teacher,
    strategy: LabellingStrategy,
    observations: TeacherObservations,
    static_objects: StaticObjects,
    is_student_trained: bool,
) -> tuple[PseudoLabels, TeacherObservations, StaticObjects]:
    """Track the student's detections, verify the undecided tracks with the teacher, and label every frame.

    Args:
        observations: from the key frames and from earlier rounds.
        static_objects: from earlier rounds and earlier runs.
        is_student_trained: whether the student has been trained on this camera.

    Returns:
        The pseudo-labels, and the observations and static objects for the next round.
    """
    with time_stage("label"):
        tracks = build_tracks(strategy, observations, student.detect_for_labelling())
    with time_stage("ask the teacher"):
        observations = verify_undecided_tracks(teacher, strategy, observations, tracks)
    with time_stage("label"):
        static_objects = classify_still_figures(
            strategy, observations, tracks, static_objects, teacher.traits, student.images, student.zoom
        )
        detections = observations.key_frame_detections
        detections = detections[~static_objects.find_false_positives(strategy, detections)]
        observations = replace(observations, key_frame_detections=detections)
        labels = assemble_labels(strategy, observations, tracks, is_student_trained)
        is_static = static_objects.find_false_positives(strategy, labels.to_detections())
        labels = replace(labels, kinds=labels.kinds.masked_fill(is_static, LabelKind.NEGATIVE))
        return strategy.filter_labels(labels, teacher.traits), observations, static_objects


def build_replay_buffer(
    student: Student,
    strategy: LabellingStrategy,
    labels: PseudoLabels,
    observations: TeacherObservations,
    static_objects: StaticObjects,
    held_out_frames: list[int],
) -> ReplayBuffer:
    """Return a replay buffer of all the scene's labelled frames, in the video's own frame numbers and pixels."""
    return ReplayBuffer(
        video_fingerprints=[strategy.scene.video.compute_source_fingerprint()],
        jpegs=encode_jpegs(student.images),
        labels=labels,
        held_out_frames=held_out_frames,
        key_frames=observations.key_frames,
        teacher_positives=observations.key_frame_detections.above(strategy.settings.sure),
        has_background=strategy.scene.has_background,
        is_overhead=strategy.scene.is_overhead,
        false_positive_boxes=static_objects.false_positive_boxes,
    )
