import pytest
import torch

from adaptdet.demo import small_scene
from adaptdet.features.crops import to_bytes
from adaptdet.io.video import open_video
from adaptdet.scene.motion import is_camera_moving


def transform_frames(change):
    return open_video(torch.stack([change(*frame) for frame in small_scene().video.spread(10)]), fps=2)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("options", "is_moving"), [({"people": 14}, False), ({"fading": True}, False), ({"panning": True}, True)]
)
def test_only_panning_counts_as_motion(seed, options, is_moving):
    assert is_camera_moving(small_scene(seed, **options).video) is is_moving


def test_noise_shake_and_blocked_frame_are_not_motion():
    generator = torch.Generator().manual_seed(0)
    assert not is_camera_moving(
        transform_frames(lambda _, image: to_bytes(image + 12 * torch.randn(image.shape, generator=generator)))
    )
    assert not is_camera_moving(transform_frames(lambda number, image: image.roll((number % 2, number % 3), (0, 1))))
    assert not is_camera_moving(transform_frames(lambda number, image: image if number else image.flip(0)))


def test_slow_drift_is_motion():
    assert is_camera_moving(transform_frames(lambda number, image: image.roll(number // 3, 1)))


def test_one_frame_or_blank_wall_counts_as_fixed():
    assert not is_camera_moving(small_scene(panning=True).video.select([0]))
    assert not is_camera_moving(transform_frames(lambda _, image: torch.full_like(image, 90)))


@pytest.mark.parametrize(
    "name", ["PETS09-S2L1", "PETS09-S2L2", "TUD-Stadtmitte", "CAVIAR-corridor", "CAVIAR-front", "ETH-Sunnyday"]
)
def test_real_scenes_are_classified_by_motion(data, name):
    assert is_camera_moving(open_video(data / "scenes" / name)) is (name == "ETH-Sunnyday")
