from dataclasses import fields, is_dataclass, replace

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import make_drawn_video

from adaptdet import Detections
from adaptdet.config import parse_settings
from adaptdet.detectors.dpm.detector import DPM
from adaptdet.detectors.net.detector import Net
from adaptdet.methods.distill.labelling.assembly import assemble_labels
from adaptdet.methods.distill.labelling.observations import TeacherObservations
from adaptdet.methods.distill.labelling.static_objects import StaticObjects, classify_still_figures
from adaptdet.methods.distill.labelling.strategies import create_strategy
from adaptdet.methods.distill.labelling.tracks import build_tracks, classify_tracks
from adaptdet.methods.distill.labelling_settings import LabellingSettings, MotionSettings
from adaptdet.methods.distill.motion import Motion
from adaptdet.methods.distill.scene_profile import SceneProfile
from adaptdet.methods.distill.settings import DistillSettings
from adaptdet.pseudolabels import LabelKind, LabelSource, PseudoLabels
from adaptdet_runtime.geometry import compute_iou

FRAME_COUNT = 30
KEY_FRAMES = [3, 12, 21]
TEXTURE = np.random.default_rng(0).integers(0, 255, (40, 16, 3), np.uint8)
STILL_BOX = torch.tensor([150.0, 10, 166, 50])
UPPER_ROW = 10
LOWER_ROW = 70


def make_moving_boxes(top, scores, frames=range(FRAME_COUNT)):
    boxes = torch.tensor([[4.0 * frame, top, 4 * frame + 16, top + 40] for frame in frames])
    return Detections.of(boxes, torch.zeros(len(boxes)) + torch.tensor(scores), torch.tensor(list(frames)))


def make_still_boxes(score, frames=range(FRAME_COUNT)):
    return Detections.of(STILL_BOX.expand(len(frames), 4), torch.full((len(frames),), score), torch.tensor(frames))


def make_tracks(*tracks):
    return replace(Detections.cat(tracks), tracks=torch.arange(len(tracks) * FRAME_COUNT) // FRAME_COUNT)


def draw_frame(frame_number):
    """One object moves along UPPER_ROW, one along LOWER_ROW, and one stays at STILL_BOX."""
    image = np.full((120, 180, 3), 150, np.uint8)
    image[10:50, 150:166] = TEXTURE
    for top in (UPPER_ROW, LOWER_ROW):
        image[top : top + 40, 4 * frame_number : 4 * frame_number + 16] = 20
    return torch.from_numpy(image)


def make_scene(draw=draw_frame, fps=10):
    video = make_drawn_video(draw, FRAME_COUNT, fps)
    return SceneProfile(video, Motion.from_video(video, MotionSettings()))


@pytest.fixture(scope="module")
def scene():
    return make_scene()


def make_strategy(scene, *overrides):
    return create_strategy(scene, DistillSettings(labelling=parse_settings(LabellingSettings, overrides)))


def label_scene(strategy, observations, detections):
    return assemble_labels(strategy, observations, build_tracks(strategy, observations, detections), False)


def classify_figures(strategy, observations, tracks, teacher_class):
    images = {frame_number: image.numpy() for frame_number, image in strategy.scene.video}
    traits = teacher_class.teacher_traits
    return classify_still_figures(strategy, observations, tracks, StaticObjects(), traits, images, 1.0)


def count_lower_row_kinds(labels):
    return labels.kinds[labels.boxes[:, 1] > 50].bincount(minlength=len(LabelKind)).tolist()


def test_track_propagates_teacher_positive_and_rejected_track_is_negative(scene):
    observations = TeacherObservations(KEY_FRAMES, make_moving_boxes(UPPER_ROW, 1.0, [12]))
    weak_track = make_moving_boxes(UPPER_ROW, [-0.3] + [-0.6] * 28 + [-0.3])
    detections = Detections.cat([weak_track, make_moving_boxes(LOWER_ROW, 0.0)])
    labels = label_scene(make_strategy(scene), observations, detections)
    positives = labels[labels.kinds == LabelKind.POSITIVE]
    assert sorted(positives.frames.tolist()) == list(range(FRAME_COUNT))
    assert positives.frames[positives.sources == LabelSource.TEACHER].tolist() == [12]
    assert (positives.boxes[:, 1] < 20).all()
    assert count_lower_row_kinds(labels) == [FRAME_COUNT, 0, 0]


def test_unobserved_blob_is_ignored(scene):
    observations = TeacherObservations([3], make_moving_boxes(UPPER_ROW, 1.0, [3]))
    labels = label_scene(make_strategy(scene), observations, make_moving_boxes(UPPER_ROW, 0.5))
    assert count_lower_row_kinds(labels.select_frames([20])) == [0, 0, 1]


@pytest.mark.parametrize("row", [UPPER_ROW, LOWER_ROW])
def test_ignored_blob_and_positive_have_distinct_track_ids(scene, row):
    observations = TeacherObservations([3], make_moving_boxes(row, 1.0, [3]))
    labels = label_scene(make_strategy(scene), observations, make_moving_boxes(row, 0.5))
    positive_tracks = set(labels.positives.tracks.tolist())
    ignored_tracks = set(labels.to_detections(LabelKind.IGNORED).tracks.tolist())
    assert positive_tracks and ignored_tracks
    assert not positive_tracks & ignored_tracks


@pytest.mark.parametrize(
    ("overrides", "is_student_trained", "key_frames", "expected_kind"),
    [
        ([], False, [3], LabelKind.NEGATIVE),
        ([], True, [3], LabelKind.POSITIVE),
        ([], True, [3, 12], LabelKind.NEGATIVE),
        (["tracks.self_training=false"], True, [3], LabelKind.NEGATIVE),
        (["tracks.min_student_margin=1"], True, [3], LabelKind.NEGATIVE),
        (["tracks.min_rejection_count=3"], True, [3, 12], LabelKind.POSITIVE),
        (["tracks.label_negatives=false"], False, [3], LabelKind.IGNORED),
        (["key_frames.reject_moving_tracks=false"], False, [3], LabelKind.IGNORED),
    ],
)
def test_settings_decide_kind_of_track_that_teacher_missed(
    scene, overrides, is_student_trained, key_frames, expected_kind
):
    observations = TeacherObservations(key_frames, Detections.empty())
    strategy = make_strategy(scene, *overrides)
    tracks = make_tracks(make_moving_boxes(LOWER_ROW, 0.5))
    labels = classify_tracks(strategy, observations, tracks, is_student_trained)
    assert labels.kinds.tolist() == [expected_kind] * FRAME_COUNT


@pytest.mark.parametrize(
    ("overrides", "expected_count"),
    [
        ([], FRAME_COUNT),
        (["blobs.label_positives=false"], 3),
        (["blobs.label_positives=false", "add_teacher_positives=false"], 0),
    ],
)
def test_blobs_and_teacher_label_person_without_track(scene, overrides, expected_count):
    observations = TeacherObservations(KEY_FRAMES, make_moving_boxes(LOWER_ROW, 1.0, KEY_FRAMES))
    labels = assemble_labels(make_strategy(scene, *overrides), observations, Detections.empty(), False)
    assert len(labels.positives) == expected_count


def test_crop_strategy_does_not_reject_track_missed_in_key_frames(scene):
    strategy = make_strategy(replace(scene, is_overhead=True))
    labels = label_scene(
        strategy, TeacherObservations(KEY_FRAMES, Detections.empty()), make_moving_boxes(LOWER_ROW, 0.5)
    )
    assert set(labels.kinds.tolist()) == {LabelKind.IGNORED}


@pytest.mark.parametrize(
    ("teacher_class", "overrides", "expected_kind"),
    [(Net, [], LabelKind.IGNORED), (Net, ["crops.min_stride=0"], LabelKind.POSITIVE), (DPM, [], LabelKind.POSITIVE)],
)
def test_crop_strategy_ignores_stationary_positive_of_weak_teacher(scene, teacher_class, overrides, expected_kind):
    tracks = make_tracks(make_moving_boxes(LOWER_ROW, 1.0), make_still_boxes(1.0))
    labels = PseudoLabels.from_detections(tracks, LabelKind.POSITIVE, LabelSource.TRACK)
    strategy = make_strategy(replace(scene, is_overhead=True), *overrides)
    kinds = strategy.filter_labels(labels, teacher_class.teacher_traits).kinds
    assert kinds.tolist() == [LabelKind.POSITIVE] * FRAME_COUNT + [expected_kind] * FRAME_COUNT


@pytest.mark.parametrize(
    ("margin", "teacher_class", "fps", "overrides", "expected_report", "is_false_positive"),
    [
        (1.0, Net, 10, [], [True], False),
        (1.0, Net, 0.04, [], [False], True),  # Twelve minutes
        (1.0, DPM, 10, [], [False], True),
        (1.0, DPM, 10, ["still_figures.enabled=false"], [], False),
        (-0.6, Net, 10, [], [], True),
    ],
)
def test_still_figure_class_depends_on_teacher_margin_and_duration(
    margin, teacher_class, fps, overrides, expected_report, is_false_positive
):
    strategy = make_strategy(make_scene(fps=fps), *overrides)
    observations = TeacherObservations(KEY_FRAMES, make_still_boxes(margin, KEY_FRAMES))
    tracks = make_tracks(make_still_boxes(0.5))
    static_objects = classify_figures(strategy, observations, tracks, teacher_class)
    figures = static_objects.reported_figures
    assert figures.is_person.tolist() == expected_report
    assert (compute_iou(figures.boxes, STILL_BOX) == 1).all()
    assert set(figures.frames.tolist()) <= set(KEY_FRAMES)
    assert static_objects.find_false_positives(strategy, tracks).tolist() == [is_false_positive] * FRAME_COUNT


@pytest.mark.parametrize("is_swaying", [False, True])
def test_occlusion_by_passers_by_is_not_mistaken_for_sway(is_swaying):
    passer_lefts = [20 if frame % 5 < 2 else 140 + 18 * (frame % 2) for frame in range(FRAME_COUNT)]
    coarse_texture = cv2.resize(TEXTURE[:10, :4], (16, 40))

    def draw_occluded_frame(frame_number):
        image = np.full((120, 180, 3), 150, np.uint8)
        offset = frame_number % 3 - 1 if is_swaying else 0
        image[10:50, 150 + offset : 166 + offset] = coarse_texture
        image[20:60, passer_lefts[frame_number] : passer_lefts[frame_number] + 16] = 20
        return torch.from_numpy(image)

    passer_boxes = torch.tensor([[left, 20.0, left + 16, 60] for left in passer_lefts])
    passer = Detections.of(passer_boxes, torch.ones(FRAME_COUNT), torch.arange(FRAME_COUNT))
    observations = TeacherObservations([0, 10, 20], make_still_boxes(1.0, [0, 10, 20]))
    strategy = make_strategy(make_scene(draw_occluded_frame))
    static_objects = classify_figures(strategy, observations, make_tracks(make_still_boxes(0.5), passer), DPM)
    assert len(static_objects.false_positive_boxes) == (0 if is_swaying else 1)


def draw_extreme_settings(draw, defaults):
    """Draw each setting from its default and the limits of its range."""
    changes = {}
    for setting in fields(defaults):
        default = getattr(defaults, setting.name)
        if is_dataclass(default):
            changes[setting.name] = draw_extreme_settings(draw, default)
        elif setting.type is not str:
            low, high = setting.metadata.get("range", (0, 1))
            changes[setting.name] = setting.type(draw(st.sampled_from([default, low, min(high, 1000)])))
    return replace(defaults, **changes)


@settings(max_examples=25)
@given(st.data(), st.booleans())
def test_any_settings_in_range_give_valid_labels(scene, data, is_overhead):
    rules = draw_extreme_settings(data.draw, LabellingSettings())
    strategy = create_strategy(replace(scene, is_overhead=is_overhead), DistillSettings(labelling=rules))
    people = Detections.cat([make_moving_boxes(UPPER_ROW, 1.0, KEY_FRAMES), make_still_boxes(1.0, KEY_FRAMES)])
    observations = TeacherObservations(KEY_FRAMES, people)
    detections = Detections.cat([make_moving_boxes(LOWER_ROW, 0.5), make_still_boxes(0.5)])
    tracks = build_tracks(strategy, observations, detections)
    classify_figures(strategy, observations, tracks, Net)
    labels = strategy.filter_labels(assemble_labels(strategy, observations, tracks, True), Net.teacher_traits)
    assert labels.complete.tolist() == list(range(FRAME_COUNT))
    assert labels.boxes.isfinite().all()
    assert ((labels.confidences >= 0) & (labels.confidences <= 1)).all()
