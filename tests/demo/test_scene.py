import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from adaptdet.demo import make_demo_scene, small_scene
from adaptdet.scene.perspective import Perspective
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.geometry import compute_heights


def read_frame(scene, number):
    return next(iter(scene.video.select([number]))).image


def test_default_scene_has_expected_people():
    video, people, visibility = make_demo_scene()
    assert (len(video), video.width, video.height) == (150, 480, 360)
    assert "synthetic" in video.name
    assert 50 < compute_heights(people.boxes).min() < 65 < 125 < compute_heights(people.boxes).max() < 145
    assert 0.6 < (visibility > 0.65).float().mean() < 0.95
    assert Perspective.fit(people.boxes).compute_deviation(people.boxes).abs().max() < 2
    assert all((people.frames[rows].diff() == 1).all() for _, rows in people.group_by_track())


def test_frames_depend_on_arguments_alone():
    first = small_scene(3)
    repeated = small_scene(3)
    other = small_scene(4)
    assert torch.equal(list(first.video)[7].image, read_frame(repeated, 7))
    assert not torch.equal(read_frame(first, 7), read_frame(other, 7))
    fingerprints = [
        scene.video.compute_fingerprint() for scene in (first, repeated, other, small_scene(3, fading=True))
    ]
    assert fingerprints[0] == fingerprints[1]
    assert len(set(fingerprints)) == 3


@settings(max_examples=8)
@given(st.integers(0, 1000), st.booleans())
def test_labels_run_from_head_to_foot(seed, panning):
    scene, empty = (small_scene(seed, 2, people=count, fixture_count=0, panning=panning) for count in (1, 0))
    inside = scene.people[(scene.people.boxes[:, 0] > 10) & (scene.people.boxes[:, 2] < 230)]
    for box, number in zip(inside.boxes[::6], inside.frames[::6].tolist(), strict=True):
        rows, columns = ((read_frame(scene, number).int() - read_frame(empty, number)).abs().amax(2) > 6).nonzero().T
        assert abs(rows.min() - box[1]) < 2
        assert abs(rows.max() + 1 - box[3]) < 0.06 * compute_heights(box)  # The shadow reaches a little lower.
        assert abs(columns.float().mean() - box[::2].mean()) < 0.06 * compute_heights(box)


def test_scene_options_change_frames_and_labels():
    assert small_scene(people=0).people.boxes.shape == (0, 4)
    fading = small_scene(fading=True)
    assert read_frame(fading, 39).float().mean() < 0.5 * read_frame(fading, 0).float().mean()
    people = small_scene(someone_stops=True).people
    path = people.boxes[people.tracks == 0]
    assert torch.equal(path[-1], path[-15])
    assert (path[0] - path[-1]).abs().max() > 30


@pytest.mark.parametrize("options", [{"seconds": 0}, {"fps": -1}, {"size": (60, 60)}, {"people": -1}])
def test_impossible_scenes_are_rejected(options):
    with pytest.raises(InputError):
        make_demo_scene(**options)
