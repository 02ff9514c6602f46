import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from adaptdet.boxes import make_person_boxes
from adaptdet.features.crops import Window, compute_box_means, crop_windows, reframe_windows
from adaptdet_runtime.errors import InputError

NOISE = torch.randint(256, (61, 83, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)


def test_unscaled_window_equals_slice(device):
    crop = crop_windows(NOISE.to(device), torch.tensor([[20.0, 12, 26, 28]]), Window(20, 10, 16))
    assert torch.equal(crop[0].cpu(), NOISE[10:30, 18:28])


@given(st.floats(150, 250), st.floats(150, 170), st.floats(4, 200), st.sampled_from([1, 300]))
def test_crop_samples_expected_coordinates_at_any_scale(x, y, height, count):
    coordinates = torch.stack(torch.meshgrid(torch.arange(401.0), torch.arange(333.0), indexing="xy"), -1) + 0.5
    boxes = make_person_boxes(torch.tensor([x, y]), torch.tensor(height)).expand(count, 4)
    steps = torch.stack(torch.meshgrid(torch.arange(6) - 2.5, torch.arange(12) - 5.5, indexing="xy"), -1)
    expected = torch.tensor([x, y]) + steps * height / 10
    torch.testing.assert_close(crop_windows(coordinates, boxes, Window(12, 6, 10))[-1], expected, atol=0.01, rtol=0)


def test_downscaling_averages_pixels():
    assert (
        crop_windows(NOISE, torch.tensor([[30.0, 6, 50, 54]]), Window(6, 4, 6)).float().std() < NOISE.float().std() / 5
    )


def test_crop_repeats_edges_and_accepts_no_boxes():
    assert (crop_windows(NOISE, torch.tensor([[-50.0, -50, -40, -30]]), Window(8, 4, 8)) == NOISE[0, 0]).all()
    assert crop_windows(NOISE, torch.empty(0, 4), Window()).shape == (0, 128, 64, 3)


def test_reframing_equals_direct_crop():
    boxes = torch.tensor([[20.0, 12, 26, 28], [50, 30, 58, 46]])
    wide = Window(24, 16, 16)
    tight = Window(16, 8, 16)
    assert torch.equal(
        reframe_windows(crop_windows(NOISE, boxes, wide), wide, tight), crop_windows(NOISE, boxes, tight)
    )


@given(st.integers(-20, 90), st.integers(-20, 70), st.integers(0, 40), st.integers(0, 40))
def test_box_means_equal_slice_means(x, y, width, height):
    values = NOISE[..., 0].float()
    inside = values[max(y, 0) : max(y + height, 0), max(x, 0) : max(x + width, 0)]
    mean = compute_box_means(values, torch.tensor([[x, y, x + width, y + height]]).float())
    assert float(mean) == pytest.approx(float(inside.mean()) if inside.numel() else 0, abs=1e-3)


def test_empty_window_is_rejected():
    with pytest.raises(InputError, match="at least 1 pixel"):
        Window(0, 4, 4)
