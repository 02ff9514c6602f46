import numpy as np
import pytest

from adaptdet.copy_paste.cutouts import Cutout, LabelledPixels, sample_clutter


def make_rectangle(width, height):
    pixels = np.zeros((80, 40, 4), np.uint8)
    pixels[10 : 10 + height, 5 : 5 + width] = 255
    return pixels


def test_cutout_outline_bounds_opaque_pixels():
    cutout = Cutout.from_rgba(make_rectangle(12, 60))
    assert [*cutout.outline.min(0), *cutout.outline.max(0)] == [5, 10, 17, 70]
    assert cutout.size == 60
    assert cutout.crop_top(0.5).size == 30


@pytest.mark.parametrize("width", [0, 2])
def test_cutout_from_degenerate_mask_is_none(width):
    assert Cutout.from_rgba(make_rectangle(width, 60)) is None


@pytest.mark.parametrize("seed", range(5))
def test_bend_shortens_cutout(seed):
    bent = Cutout.from_rgba(make_rectangle(8, 60)).bend(np.random.default_rng(seed))
    assert 25 < np.ptp(bent.outline[:, 1]) < 60


def test_clutter_excludes_labelled_boxes():
    pixels = np.zeros((200, 200, 3), np.uint8)
    pixels[60:140, 80:120] = 255
    image = LabelledPixels(pixels, np.array([[80, 60, 120, 140]]), np.ones(1))
    rng = np.random.default_rng(0)
    cutouts = [cutout for _ in range(50) if (cutout := sample_clutter(image, rng))]
    assert 5 < len(cutouts) < 50
    assert not any(cutout.image.pixels[..., :3].any() for cutout in cutouts)
