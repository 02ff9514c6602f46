from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import make_drawn_video

from adaptdet import Detections, make_tracks, open_video
from adaptdet.boxes import make_person_boxes
from adaptdet.mining.links import Clock
from adaptdet.mining.network import FlowCosts, Network
from adaptdet.mining.reassociation import reassociate_tracklets
from adaptdet.mining.tracks import TrackSettings
from adaptdet_runtime.geometry import compute_centres


def make_blank_video(length, fps):
    return make_drawn_video(lambda _: torch.zeros(300, 2000, 3, dtype=torch.uint8), length, fps)


def make_trajectory(frames, fps, start_x=100.0, speed=80.0, score=0.5):
    """Return the detections of one person, 100 px tall, who moves along x at `speed` pixels per second."""
    frames = torch.tensor(list(frames))
    ones = torch.ones(len(frames))
    centres = torch.stack([start_x + speed * frames / fps, 150 * ones], 1)
    return Detections.of(make_person_boxes(centres, 100 * ones), score * ones, frames)


def compute_x_displacements(tracks):
    return [float(compute_centres(tracks.boxes[rows])[[0, -1], 0].diff()) for _, rows in tracks.group_by_track()]


@pytest.mark.parametrize("stride", [1, 5, 15])
def test_gap_is_interpolated_at_any_stride(stride):
    video = make_blank_video(180, 30).select(range(0, 180, stride))
    detected_frames = [number for number in video.numbers if not 75 <= number < 105]
    tracks = make_tracks(make_trajectory(detected_frames, 30), video, floor=-1)
    assert tracks.frames.tolist() == list(video.numbers)
    assert tracks.tracks.unique().tolist() == [0]
    torch.testing.assert_close(tracks.boxes, make_trajectory(video.numbers, 30).boxes, atol=3, rtol=0)
    assert tracks.scores[tracks.frames == 90] < tracks.scores[tracks.frames == 15]


def test_gap_above_default_max_gap_splits_track():
    tracks = make_tracks(make_trajectory([*range(20), *range(55, 75)], 10), make_blank_video(75, 10), floor=-1)
    assert len(tracks) == 40
    assert len(tracks.tracks.unique()) == 2


@pytest.mark.parametrize(("max_gap", "track_count"), [(3.0, 1), (2.0, 2)])
def test_long_gap_is_bridged_within_max_gap(max_gap, track_count):
    settings = TrackSettings(replace(TrackSettings().costs, max_gap=max_gap))
    tracks = make_tracks(make_trajectory([*range(20), *range(44, 64)], 10), make_blank_video(64, 10), -1, settings)
    assert len(tracks.tracks.unique()) == track_count


def test_reassociation_repairs_identity_switch_at_crossing():
    people = Detections.cat([make_trajectory(range(50), 25, 100, 80), make_trajectory(range(50), 25, 260, -80)])
    identities = (torch.arange(100) >= 50).long()
    order = people.frames.argsort(stable=True)
    switched = replace(people, tracks=identities ^ (people.frames >= 25))[order]
    is_separate = switched.frames != 25
    tracks = reassociate_tracklets(switched, Clock(25), 3, None)
    assert tracks[is_separate].tolist() == identities[order][is_separate].tolist()


@pytest.mark.parametrize("is_swapped", [False, True])
def test_appearance_reidentifies_people_after_occlusion(is_swapped):
    centres_x = (100, 136)

    def draw_frame(number):
        image = torch.full((300, 400, 3), 90, dtype=torch.uint8)
        for channel, x in enumerate(centres_x[::-1] if is_swapped and number > 20 else centres_x):
            image[100:200, x - 18 : x + 18, channel] = 250
        return image

    people = Detections.cat(make_trajectory([*range(15), *range(35, 50)], 10, x, 0) for x in centres_x)
    tracks = make_tracks(people, make_drawn_video(draw_frame, 50, 10), floor=-1)
    assert sorted(compute_x_displacements(tracks)) == pytest.approx([-36, 36] if is_swapped else [0, 0], abs=3)


@given(st.integers(0, 1000))
def test_reassociation_keeps_one_box_per_track_and_frame(seed):
    parameters = torch.rand(6, 4, generator=torch.Generator().manual_seed(seed)) * torch.tensor([40, 20, 60, 40])
    trajectories = []
    for track, (start, length, x_offset, speed) in enumerate(parameters.tolist()):
        trajectory = make_trajectory(range(int(start), int(start + 2 + length)), 10, 100 + x_offset, speed)
        trajectories.append(replace(trajectory, tracks=torch.full_like(trajectory.frames, track)))
    people = Detections.cat(trajectories)
    people = people[people.frames.argsort(stable=True)]
    tracks = reassociate_tracklets(people, Clock(10), 3, None)
    assert len(torch.stack([tracks, people.frames], 1).unique(dim=0)) == len(people)


def test_tracks_end_at_clip_boundary():
    video = open_video([[torch.full((300, 600, 3), level).byte()] * 15 for level in (0, 40)], fps=10)
    tracks = make_tracks(make_trajectory(range(30), 10), video, floor=-1)
    frames_by_track = [tracks.frames[rows].tolist() for _, rows in tracks.group_by_track()]
    assert frames_by_track == [list(range(15)), list(range(15, 30))]


@pytest.mark.parametrize("occluder_speed", [0.0, -80.0])
def test_track_continues_behind_static_or_moving_occluder(occluder_speed):
    person = make_trajectory([*range(19), *range(24, 42)], 7)
    occluder = make_trajectory(range(42), 7, start_x=340 - 3 * occluder_speed, speed=occluder_speed, score=1.5)
    tracks = make_tracks(Detections.cat([person, occluder]), make_blank_video(42, 7), floor=-1)
    assert sorted(compute_x_displacements(tracks)) == pytest.approx([occluder_speed * 41 / 7, 80 * 41 / 7], abs=5)


def test_flow_excludes_isolated_false_positive():
    detections = Detections.cat([make_trajectory(range(14), 7), make_trajectory([6], 7, start_x=900, score=1.0)])
    flow = Network.build(detections, Clock(7), FlowCosts()).solve(detections.scores)
    assert flow.chosen.tolist() == [True] * 14 + [False]


def test_unrefined_tracks_rank_untracked_detections_last():
    false_positive = make_trajectory([6], 7, start_x=900, score=1.0)
    detections = Detections.cat([make_trajectory(range(14), 7, score=0.0), false_positive])
    tracks = make_tracks(detections, make_blank_video(14, 7), -1, TrackSettings(refine=False))
    assert len(tracks) == 15
    assert len(tracks.tracks.unique()) == 2
    assert compute_centres(tracks.boxes)[tracks.scores.argmin(), 0] > 900


@pytest.mark.parametrize("refine", [True, False])
def test_empty_detections_give_empty_tracks(refine):
    tracks = make_tracks(Detections.empty(), make_blank_video(3, 7), -1, TrackSettings(refine=refine))
    assert tracks.boxes.shape == (0, 4)
