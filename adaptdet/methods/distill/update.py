"""Continue training an adapted network on new footage and on a user's corrections, with a replay buffer."""

from dataclasses import dataclass, replace

import torch

from adaptdet.detectors.base import Detector
from adaptdet.detectors.net.detector import Net
from adaptdet.detectors.postprocess import MIN_HEIGHT
from adaptdet.io.video import Video
from adaptdet.methods.base import Scan, get_applicable_region, mask_excluded_region
from adaptdet.methods.distill.corrections import Corrections, apply_corrections
from adaptdet.methods.distill.frames import read_resized_frames
from adaptdet.methods.distill.labelling.static_objects import StaticObjects
from adaptdet.methods.distill.labelling.strategies import create_strategy
from adaptdet.methods.distill.profiling import estimate_person_size, profile_scene
from adaptdet.methods.distill.replay_buffer import ReplayBuffer, encode_jpegs
from adaptdet.methods.distill.result import DistillAdaptation, Distillation, diagnose_problems, measure_brightness_range
from adaptdet.methods.distill.sampling import select_frames_to_label, select_held_out_frames
from adaptdet.methods.distill.self_training import build_replay_buffer, label_frames
from adaptdet.methods.distill.settings import DistillSettings
from adaptdet.methods.distill.student import Student
from adaptdet.methods.distill.teacher import Teacher
from adaptdet.methods.distill.teacher_queries import query_key_frames
from adaptdet.progress import time_stage
from adaptdet.pseudolabels import StillFigures

F1_TOLERANCE = 0.005  # Two trainings on the same labels differ by more.
TEACHER_SECONDS_RATIO = 0.25  # An update's settings, relative to those of the first run
STEPS_RATIO = 0.75
LEARNING_RATE_RATIO = 0.6


@dataclass(frozen=True, eq=False)
class VideoCorrections:
    """A user's corrections, and the video that they refer to."""

    corrections: Corrections
    video: Video | None  # None if it is no longer available. The replay buffer must then hold the corrected frames.
    is_new_video: bool = False  # Whether it is the update's new footage, rather than the earlier run's video


@torch.no_grad()
def update_network(
    net: Net,
    replay_buffer: ReplayBuffer,
    video: Video,
    teacher: Detector | None,
    corrections: VideoCorrections | None,
    settings: DistillSettings,
    seed: int = 0,
    scan: Scan = Detector.scan,
) -> DistillAdaptation:
    """Run one more round of self-training, and keep the new weights unless they validate worse than `net`.

    Args:
        net: the earlier run's network, which is left unchanged.
        replay_buffer: the earlier run's.
        video: the new footage or, if there is none, the earlier run's video.
        teacher: the detector that labels the new footage, or None if there is none.
        settings: the first run's, which an update scales down.
    """
    settings = replace(
        settings,
        rounds=1,
        teacher_seconds=TEACHER_SECONDS_RATIO * settings.teacher_seconds,
        steps=max(round(STEPS_RATIO * settings.steps), 1),
        rate=LEARNING_RATE_RATIO * settings.rate,
    )
    result = Distillation("the teacher")
    still_figures = StillFigures.empty()
    # Corrections of the earlier video come first, so that a rejected poster is a negative in the new footage too.
    if corrections and not corrections.is_new_video:
        replay_buffer = _correct_replay_buffer(net, replay_buffer, corrections)
    if teacher:
        replay_buffer, result, still_figures = _label_new_footage(net, replay_buffer, video, teacher, settings, scan)
    if corrections and corrections.is_new_video:
        replay_buffer = _correct_replay_buffer(net, replay_buffer, corrections)

    previous_student = Student(net, replay_buffer.decode_images())
    student = replace(previous_student, net=net.with_calibration()).train(
        replay_buffer.labels,
        replay_buffer.held_out_frames,
        replay_buffer.has_background,
        settings,
        (seed, len(replay_buffer.video_fingerprints)),
    )
    with time_stage("validate"):
        student = student.finalise_network(replay_buffer, settings.false_alarms)
        validation = student.validate_network(replay_buffer)
        previous = previous_student.validate_network(replay_buffer)

    brightness_range = measure_brightness_range(student.images)
    comparison = f"an F1 of {validation.student_f1:.1%} against the earlier model's {previous.student_f1:.1%}"
    is_replaced = validation.student_f1 >= previous.student_f1 - F1_TOLERANCE
    if is_replaced:
        note = f"The model was replaced. On the pseudo-labels of the held-out frames, it has {comparison}."
        net = student.net.with_camera(replace(net.camera, light=brightness_range))
    else:
        note = f"The earlier model was kept. On the pseudo-labels of the held-out frames, the new one had {comparison}."
        validation = previous
    labels = replay_buffer.get_latest_labels()
    result = replace(
        result,
        labels=labels,
        problems=diagnose_problems(video, replay_buffer.labels.positives, brightness_range, validation),
        validation=validation,
        previous_validation=previous,
        replay_buffer=replay_buffer.limit_size(),
    )
    facts = {"kept": "network", "replaced": is_replaced, "threshold": net.threshold, "zoom": student.zoom}
    return DistillAdaptation(
        net,
        labels.positives,
        notes=[note],
        facts=facts | result.to_metrics(),
        sheets=student.render_sample_crops(seed),
        still_figures=still_figures,
        distillation=result,
    )


def _label_new_footage(
    net: Net, replay_buffer: ReplayBuffer, video: Video, detector: Detector, settings: DistillSettings, scan: Scan
) -> tuple[ReplayBuffer, Distillation, StillFigures]:
    """Label `video` as a later round would. Return the extended buffer, the teacher's work, and the still figures."""
    scale = _compute_camera_scale(net, video)
    net = net.excluding(get_applicable_region(net, video))
    if net.region:
        video, scan = mask_excluded_region(net.region, net.excluding(None), video, scan)
    video = select_frames_to_label(video, settings.max_frames)
    held_out_frames = select_held_out_frames(video)
    zoom = net.make_decoding().zoom * scale
    min_height = max(net.settings.min_height / scale, MIN_HEIGHT)
    net = net.with_calibration().to_float().with_settings(zoom=zoom, min_height=min_height)
    student = Student(net, read_resized_frames(video, zoom))

    with time_stage("ask the teacher"):
        person_size = estimate_person_size(replay_buffer.labels.positives)
        scene, teacher, observations = profile_scene(
            Teacher.from_detector(detector, scan, settings),
            video,
            settings,
            known_person_size=person_size and person_size / scale,
            known_is_overhead=replay_buffer.is_overhead,
        )
        strategy = create_strategy(scene, settings)
        observations, raw_detections = query_key_frames(teacher, strategy, observations, held_out_frames)
    result = Distillation(teacher.traits.name, teacher.get_scale_settings(), observations.key_frames, raw_detections)

    known_boxes = replay_buffer.false_positive_boxes / scale
    labels, observations, static_objects = label_frames(
        student, teacher, strategy, observations, StaticObjects(known_boxes), is_student_trained=True
    )
    new_objects = replace(static_objects, false_positive_boxes=static_objects.false_positive_boxes[len(known_boxes) :])
    new_buffer = build_replay_buffer(student, strategy, labels, observations, new_objects, held_out_frames)
    return replay_buffer.append_video(new_buffer, scale), result, static_objects.reported_figures


def _correct_replay_buffer(net: Net, replay_buffer: ReplayBuffer, video_corrections: VideoCorrections) -> ReplayBuffer:
    """Apply corrections of the buffer's latest video, after adding the corrected frames that the buffer lacks."""
    video = video_corrections.video
    zoom = net.make_decoding().zoom
    offset = replay_buffer.latest_offset
    scale = _compute_camera_scale(net, video) if video else replay_buffer.latest_scale
    missing_frames = replay_buffer.find_missing_frames(video_corrections.corrections.frames)
    if video and missing_frames:
        added = encode_jpegs(read_resized_frames(video.select(missing_frames), zoom * scale))
        jpegs = replay_buffer.jpegs | {offset + frame_number: jpeg for frame_number, jpeg in added.items()}
        replay_buffer = replace(replay_buffer, jpegs=dict(sorted(jpegs.items())))
    corrections = video_corrections.corrections.with_offset(offset, scale)
    images = {frame_id: image for frame_id, image in replay_buffer.decode_images().items() if frame_id >= offset}
    labels, false_positive_boxes = apply_corrections(replay_buffer.labels, corrections, images, zoom)
    return replace(
        replay_buffer,
        labels=labels,
        held_out_frames=sorted(set(replay_buffer.held_out_frames) - set(corrections.frames)),  # Corrections must train.
        false_positive_boxes=torch.cat([replay_buffer.false_positive_boxes, false_positive_boxes]),
    )


def _compute_camera_scale(net: Net, video: Video) -> float:
    """Return the pixels of the model's own camera per pixel of `video`."""
    return net.make_decoding().compute_scale(video.width, video.height)
