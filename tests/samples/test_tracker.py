from dataclasses import replace

import pytest
import torch

from adaptdet.boxes import Detections, make_person_boxes
from adaptdet.io.video import Video
from adaptdet.samples.tracker import TemplateTrackerSettings, track_people
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.geometry import compute_iou

TEXTURE = torch.randint(120, (10, 4, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
TEXTURE = TEXTURE.repeat_interleave(5, 0).repeat_interleave(5, 1)


def make_scene(lefts, fps=10.0):
    """Return a video of a 20x50 person whose left edge is at `lefts[frame]`, and exact detections of them."""

    def draw_frame(number):
        image = torch.full((90, 260, 3), 200, dtype=torch.uint8)
        image[20:70, lefts[number] : lefts[number] + 20] = TEXTURE
        return image

    centres = torch.tensor([[left + 10.0, 45] for left in lefts])
    ones = torch.ones(len(lefts))
    detections = Detections.of(make_person_boxes(centres, 50 * ones), ones, torch.arange(len(lefts)))
    return Video.from_function(draw_frame, len(lefts), fps, "walk", repr(lefts)), detections


def drop_frames(detections, start, stop):
    return detections[(detections.frames < start) | (detections.frames >= stop)]


def test_confidence_decays_by_mu_in_gap_and_resets():
    video, detections = make_scene(range(10, 90, 4))
    responses = track_people(video, drop_frames(detections, 8, 12), TemplateTrackerSettings(decay=0.7))
    assert responses.frames.tolist() == list(range(20))
    assert responses.scores[7:13].tolist() == pytest.approx([1, 0.7, 0.7**2, 0.7**3, 0.7**4, 1])


def test_weak_detections_extend_but_do_not_confirm_or_start_track():
    video, detections = make_scene(range(10, 130, 4))
    detections = replace(detections, scores=torch.where(detections.frames < 8, 1.0, 0.0))
    responses = track_people(video, detections)
    assert len(responses) == 30
    assert responses.scores[-1] == pytest.approx(0.8**22, rel=1e-4)
    assert not len(track_people(video, detections[8:]))


def test_template_tracks_direction_change_without_detections():
    video, detections = make_scene([*range(60, 90, 3), *range(90, 60, -2)])
    responses = track_people(video, drop_frames(detections, 10, 19))
    assert len(responses) == len(detections)
    assert compute_iou(responses.boxes, detections.boxes).min() > 0.8


@pytest.mark.parametrize("stride", [1, 3, 6])
@pytest.mark.parametrize(("gap_seconds", "track_count"), [(0.6, 1), (1.6, 2)])
def test_max_gap_is_independent_of_stride(stride, gap_seconds, track_count):
    video, detections = make_scene(range(10, 160), fps=30.0)
    responses = track_people(video.select(range(0, 150, stride)), drop_frames(detections, 48, 48 + 30 * gap_seconds))
    assert len(responses.tracks.unique()) == track_count
    assert (responses.frames % stride == 0).all()


def test_tracks_end_at_scene_cut():
    video, detections = make_scene(range(10, 90, 4))
    assert track_people(replace(video, scene_cuts=(10,)), detections).tracks.tolist() == [0] * 10 + [1] * 10


def test_too_few_detections_give_no_track():
    video, detections = make_scene(range(10, 90, 4))
    assert not len(track_people(video, detections[5:7]))
    assert track_people(video, Detections.empty()).boxes.shape == (0, 4)


@pytest.mark.parametrize("setting", [{"decay": 1.0}, {"overlap": 0}, {"max_gap": -1}])
def test_invalid_settings_are_rejected(setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        TemplateTrackerSettings(**setting)
