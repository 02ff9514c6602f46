import pytest
import torch
from support import concatenate_images, read_images

from adaptdet import Detections, make_tracks, open_video
from adaptdet.demo import small_scene
from adaptdet.mining.frame_selection import select_training_frames
from adaptdet.scene.cuts import detect_cuts

BASE_VIEW = read_images(small_scene().video)
OTHER_VIEW = read_images(small_scene(1, seconds=2).video)
OTHER_VIEW = [image.flip(0) for image in OTHER_VIEW]
SHIFTED_VIEW = [image.roll((7, 12), (0, 1)) for image in BASE_VIEW]
PANNING = read_images(small_scene(panning=True).video)


@pytest.mark.parametrize(
    ("parts", "cuts"),
    [
        ([BASE_VIEW], ()),
        ([PANNING], ()),
        ([[image for image in PANNING[::4] for _ in range(3)]], ()),
        ([BASE_VIEW[:20], [image // 2 for image in BASE_VIEW[20:]]], ()),
        ([BASE_VIEW[:25], OTHER_VIEW], (25,)),
        ([BASE_VIEW[:25], SHIFTED_VIEW[25:]], (25,)),
        ([BASE_VIEW[:20], OTHER_VIEW[:2], BASE_VIEW[22:]], (20, 22)),
        ([BASE_VIEW[:20], [0 * BASE_VIEW[0]] * 10, OTHER_VIEW], (20, 30)),
        ([PANNING[:20], OTHER_VIEW], (20,)),
    ],
)
def test_cuts_and_shifts_are_detected_but_not_pans_or_lighting(parts, cuts):
    assert detect_cuts(concatenate_images(*parts)).cuts == cuts


def test_no_track_crosses_cut():
    standing = Detections.of(torch.tensor([[50.0, 50, 80, 120]] * 40), torch.ones(40), torch.arange(40))
    for later, shared in ((BASE_VIEW, True), (SHIFTED_VIEW, False)):
        detections = make_tracks(standing, concatenate_images(BASE_VIEW[:25], later[25:]), -1)
        before, after = (detections.tracks[detections.frames == number].item() for number in (24, 25))
        assert (before == after) == shared


def test_training_frames_come_from_dominant_view():
    selection = select_training_frames(
        concatenate_images(SHIFTED_VIEW[:12], BASE_VIEW[12:25], OTHER_VIEW[:1], BASE_VIEW[26:]), 1000
    )
    assert selection.frames.numbers == (*range(12, 25), *range(26, 40))
    assert "frame 1 shows a different view from frame 13" in selection.notes[0]


def test_slow_camera_turn_gives_two_views():
    turning = [image.roll(step, 1) for step, image in enumerate(BASE_VIEW[:12])]
    selection = select_training_frames(
        concatenate_images(BASE_VIEW, BASE_VIEW, turning, [image.roll(12, 1) for image in BASE_VIEW]), 1000
    )
    assert set(range(80)) <= set(selection.frames.numbers) <= set(range(86))


@pytest.mark.parametrize("parts", [[PANNING], [PANNING, PANNING[::-1]], [[0 * BASE_VIEW[0]] * 9], [BASE_VIEW[:1]]])
def test_moving_camera_or_blank_keeps_every_frame(parts):
    selection = select_training_frames(concatenate_images(*parts), 1000)
    assert len(selection.frames) == sum(map(len, parts)) and not selection.notes


def test_cuts_in_real_footage_are_detected(data):
    first, second, moving = (
        read_images(open_video(data / "scenes" / name).select(range(30)))
        for name in ("PETS09-S2L1", "PETS09-S2L2", "ETH-Sunnyday")
    )
    assert detect_cuts(concatenate_images(second, [image.roll(25, 1) for image in first])).cuts == (30,)
    assert detect_cuts(concatenate_images(moving[:15], [image.flip(1) for image in moving[15:]])).cuts == (15,)
