"""The default method: self-training of a small student network on one camera, from a teacher's pseudo-labels."""

from dataclasses import dataclass, replace

import torch

from adaptdet.detectors.base import Detector
from adaptdet.detectors.loader import load
from adaptdet.detectors.net.detector import Net
from adaptdet.io.video import Video
from adaptdet.methods.base import Method, Scan
from adaptdet.methods.distill.frames import learn_background
from adaptdet.methods.distill.labelling.static_objects import StaticObjects
from adaptdet.methods.distill.labelling.strategies import create_strategy
from adaptdet.methods.distill.profiling import profile_scene
from adaptdet.methods.distill.replay_buffer import ReplayBuffer
from adaptdet.methods.distill.result import DistillAdaptation, Distillation, diagnose_problems, measure_brightness_range
from adaptdet.methods.distill.sampling import select_frames_to_label, select_held_out_frames
from adaptdet.methods.distill.self_training import build_replay_buffer, label_frames
from adaptdet.methods.distill.settings import DistillSettings
from adaptdet.methods.distill.student import Student
from adaptdet.methods.distill.teacher import Teacher
from adaptdet.methods.distill.teacher_queries import query_key_frames
from adaptdet.progress import time_stage
from adaptdet.pseudolabels import StillFigures
from adaptdet.scene.camera import Camera
from adaptdet_runtime.detection.view import View
from adaptdet_runtime.geometry import compute_iou, compute_sizes

AUTOMATIC = "auto"  # The detector kind that stands for `default_teacher`
MIN_POSITIVE_COUNT = 6  # Of the teacher's positives, for a student to be trained
TOO_FEW_PEOPLE = "Too few people were found to learn from, so the detector is unchanged. Try a longer or busier clip."
MIN_DWELL_FRACTION = 0.3  # Of the key frames. A person who stays this long is masked in the stored view.


@dataclass(frozen=True)
class Distill(DistillSettings, Method):
    """The default method. Its fields are those of `DistillSettings`.

    Example:
        >>> result = adaptdet.adapt("lobby.mp4", method=Distill(size="large"))  # doctest: +SKIP
    """

    name = "distill"
    detector_kinds = (AUTOMATIC, "detr", "net", "dpm", "cascade", "outside", "blend", "net1")
    finds_still_figures = True

    @property
    def frame_budget(self) -> int:
        return self.max_frames

    def get_fast_detector(self, detector: Detector) -> Detector:
        """Return the bundled network, because the teacher is too slow for every frame."""
        return load(Net.kind, min_height=detector.settings.min_height).to(detector.device)

    @torch.no_grad()
    def adapt(self, detector: Detector, video: Video, seed: int = 0, scan: Scan = Detector.scan) -> DistillAdaptation:
        # 1. Choose the frames.
        video = select_frames_to_label(video, self.max_frames)
        held_out_frames = select_held_out_frames(video)

        # 2. Profile the scene, and run the teacher on the key frames.
        with time_stage("ask the teacher"):
            scene, teacher, observations = profile_scene(Teacher.from_detector(detector, scan, self), video, self)
            strategy = create_strategy(scene, self)
            observations, raw_detections = query_key_frames(teacher, strategy, observations, held_out_frames)
        result = Distillation(
            teacher.traits.name, teacher.get_scale_settings(), observations.key_frames, raw_detections
        )
        people = strategy.select_teacher_positives(observations)
        if len(people) < (MIN_POSITIVE_COUNT if self.keep == "auto" else 1):
            result = replace(result, problems=[TOO_FEW_PEOPLE])
            return DistillAdaptation(
                detector, people, adapted=False, notes=[TOO_FEW_PEOPLE], facts=result.to_metrics(), distillation=result
            )

        # 3. Self-training: label every frame with the student's tracks, and train the student on those labels.
        with time_stage("label"):
            student = Student.create(detector, video, compute_sizes(people.boxes), self, seed)
        initial_net = student.net
        static_objects = StaticObjects()
        round_nets: list[Detector] = []
        for round_number in range(1, self.rounds + 1):
            labels, observations, static_objects = label_frames(
                student, teacher, strategy, observations, static_objects, is_student_trained=round_number > 1
            )
            settings = replace(self, steps=2 * self.steps) if round_number == self.rounds else self
            student = student.train(labels, held_out_frames, scene.has_background, settings, (seed, round_number))
            round_nets.append(student.net)
        if scene.is_camera_moving and self.pretrained:  # Its later footage shows other scenes.
            student = student.average_weights(initial_net)

        # 4. Quantise, calibrate and validate the network that is saved.
        with time_stage("validate"):
            replay_buffer = build_replay_buffer(
                student, strategy, labels, observations, static_objects, held_out_frames
            )
            student = student.finalise_network(replay_buffer, self.false_alarms)
            validation = student.validate_network(replay_buffer)
            view = None if scene.is_camera_moving else _build_view(student, replay_buffer)
            brightness_range = measure_brightness_range(student.images)
            net = student.net.with_camera(Camera(view=view, light=brightness_range))
        problems = diagnose_problems(video, labels.positives, brightness_range, validation)
        result = replace(
            result, problems=problems, labels=labels, validation=validation, replay_buffer=replay_buffer.limit_size()
        )
        return DistillAdaptation(
            net,
            labels.positives,
            notes=_format_notes(result, len(video), static_objects.reported_figures),
            rounds=round_nets,
            facts={"kept": "network", "threshold": net.threshold, "zoom": student.zoom} | result.to_metrics(),
            sheets=student.render_sample_crops(seed),
            still_figures=static_objects.reported_figures,
            distillation=result,
        )


def _build_view(student: Student, replay_buffer: ReplayBuffer) -> View:
    """Return the descriptor by which a fixed camera is recognised, masked wherever a person stayed for long."""
    background = learn_background(student.images, replay_buffer.labels.positives, student.zoom)
    boxes = replay_buffer.labels.positives.select_frames(replay_buffer.key_frames).boxes
    has_stayed = (compute_iou(boxes[:, None], boxes) > 0.5).sum(1) > MIN_DWELL_FRACTION * len(replay_buffer.key_frames)
    return View.from_background(background, boxes[has_stayed].numpy() * student.zoom)


def _format_notes(result: Distillation, frame_count: int, figures: StillFigures) -> list[str]:
    teacher_name = result.teacher_name[0].upper() + result.teacher_name[1:]
    notes = [
        f"{teacher_name} labelled {len(result.key_frames)} key frames, and tracks carried its labels to {frame_count}."
    ]
    if dropped_count := int((~figures.is_person).sum()):
        notes.append(
            f"Figures that never move and were taken for statues or posters: {dropped_count}. The report shows them."
        )
    return notes
