import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from adaptdet.boxes import Detections
from adaptdet.demo import small_scene
from adaptdet.features.crops import resize_to_float, to_bytes
from adaptdet.io.video import open_video
from adaptdet.scene.background import Background, compute_foreground_fractions
from adaptdet_runtime.errors import InputError

EMPTY = small_scene(people=0).video
BUSY, PEOPLE, VISIBILITY = small_scene()


def read_frame(video, number):
    return next(iter(video.select([number]))).image


def compute_error(first, second):
    return (first.float() - second.float()).abs().mean(2)


@pytest.fixture(scope="module")
def background():
    return Background.learn(EMPTY)


def test_moving_people_are_absent_from_background(background):
    assert (compute_error(read_frame(BUSY, 20), background.image) > 20).float().mean() > 0.02
    assert (compute_error(Background.learn(BUSY).image, background.image) > 20).float().mean() < 0.002


def test_stationary_person_enters_background_unless_boxed(background):
    video, people, _ = small_scene(people=1, someone_stops=True)
    assert (compute_error(Background.learn(video).image, background.image) > 20).sum() > 200
    assert (compute_error(Background.learn(video, people).image, background.image) > 20).sum() < 10


def test_region_boxed_in_every_frame_is_learned(background):
    boxed = Detections.of(torch.tensor([[90.0, 30, 130, 120]]).expand(40, 4), torch.ones(40), torch.arange(40))
    assert compute_error(Background.learn(EMPTY, boxed).image, background.image).max() < 6


def test_static_object_survives_occlusion_by_passers_by(background):
    images = torch.stack([frame.image for frame in EMPTY])
    is_occluded = torch.arange(40) % 8 == 0
    images[is_occluded, 40:110, 100:120] = torch.tensor([0, 30, 60, 220, 250], dtype=torch.uint8).view(-1, 1, 1, 1)
    boxed = Detections.of(torch.tensor([[90.0, 30, 130, 120]]).expand(40, 4), torch.ones(40), torch.arange(40))
    assert (
        compute_error(Background.learn(open_video(images, fps=10), boxed[~is_occluded]).image, background.image).max()
        < 14
    )


def test_fading_light_leaves_no_bright_patch():
    video, people, _ = small_scene(people=1, someone_stops=True, fading=True)
    empty = Background.learn(small_scene(people=0, fading=True).video)
    assert (compute_error(Background.learn(video, people).image, empty.image) > 12).sum() < 10


@given(st.floats(0.35, 1.2), st.floats(0.6, 1.0), st.floats(0.8, 1.1), st.integers(10, 39))
def test_foreground_is_invariant_to_smooth_illumination(background, gain, far_side, tint, number):
    light = gain * torch.linspace(1, far_side, 240)[:, None] * torch.tensor([tint, 1, 1 / tint])
    assert background.compute_foreground(to_bytes(read_frame(EMPTY, number) * light)).mean() < 0.01
    visible_boxes = PEOPLE.boxes[(PEOPLE.frames == number) & (VISIBILITY > 0.95)]
    assert (
        compute_foreground_fractions(
            background.compute_foreground(to_bytes(read_frame(BUSY, number) * light)), visible_boxes, 180
        )
        > 0.25
    ).all()


def test_soft_shadow_is_background_and_dark_coat_is_foreground(background):
    image = read_frame(EMPTY, 0)
    image[130:170, 20:40] = to_bytes(image[130:170, 20:40] * 0.78)
    image[130:170, 200:220] //= 4
    foreground = background.compute_foreground(image)
    assert foreground[130:170, 20:40].mean() < 0.2 < 0.9 < foreground[130:170, 200:220].mean()


def test_illumination_compensation_ignores_people(background):
    relit = background.compensate_illumination(read_frame(BUSY, 20) // 2)
    assert compute_error(relit, background.image // 2).max() < 6


@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from([0, 128, 255]))
def test_uniform_image_matches_itself(height, width, level):
    image = torch.full((height, width, 3), level, dtype=torch.uint8)
    assert Background(image).matches(image)
    torch.testing.assert_close(Background(image).compute_foreground(image), torch.zeros(height, width))


def test_view_matches_at_any_size_and_illumination(background, device):
    dusk = read_frame(small_scene(fading=True).video, 39).to(device)
    larger = to_bytes(resize_to_float(dusk, 360, 480).permute(1, 2, 0))
    assert background.matches(dusk)
    assert background.matches(larger)
    assert background.resize(480, 360).matches(dusk)
    assert background.compute_foreground(larger).shape == (360, 480)
    assert not background.matches(dusk.flip(0))
    assert not background.matches(dusk.roll(30, 1))
    assert not background.matches(torch.full_like(dusk, 128))


def test_subtraction_stays_on_image_device(background):
    image = read_frame(BUSY, 0).to("meta")
    assert background.compute_foreground(image).is_meta
    assert background.compensate_illumination(image).is_meta


def test_empty_video_is_rejected():
    with pytest.raises(InputError, match="No frames"):
        Background.learn(EMPTY.select([]))


def test_real_views_match_across_weather_and_not_across_cameras(data):
    names = ("PETS09-S2L1", "PETS09-S2L2", "CAVIAR-corridor", "CAVIAR-front")
    images = [read_frame(open_video(data / "scenes" / name), 20) for name in names]
    matches = [[int(Background(first).matches(second)) for second in images] for first in images]
    assert matches == [[1, 1, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
