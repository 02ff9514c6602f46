import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kornia.color import linear_rgb_to_rgb, rgb_to_luv

from adaptdet.features.channels import ChannelSettings, compute_aggregated_channels, compute_granules
from adaptdet.kernels.dispatch import without_kernels

channel_settings = st.builds(
    ChannelSettings, st.sampled_from([1, 2, 4]), st.booleans(), st.integers(0, 6), st.integers(1, 3)
)
paddings = st.tuples(*[st.sampled_from([0, 3, 17])] * 3)


@given(channel_settings, st.integers(4, 70), st.integers(4, 70), st.integers(0, 1000), paddings)
def test_granule_kernel_matches_definition(settings, height, width, seed, padding):
    image = torch.randint(256, (height, width, 3), generator=torch.Generator().manual_seed(seed), dtype=torch.uint8)
    with without_kernels():
        expected = compute_granules(image, settings, padding)
    actual = compute_granules(image, settings, padding)
    height = height + padding[0] + padding[1]
    width = width + 2 * padding[2]
    assert actual.shape == expected.shape == (settings.planes, height // settings.cell, width // settings.cell)
    # Rounding differs now and then, and so may the colour plane chosen when two change equally.
    difference = (actual.float() - expected).abs()
    assert (difference > 1).float().mean() < 0.002 and difference.mean() < 0.05


def test_colour_channels_are_cie_luv():
    images = torch.rand(1, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    actual = (
        270 * compute_aggregated_channels(images, ChannelSettings(cell=1))[:, :3]
        - torch.tensor([0, 88, 134])[:, None, None]
    )
    # ACF takes PAL's primaries, which differ a little from sRGB's.
    torch.testing.assert_close(actual, rgb_to_luv(linear_rgb_to_rgb(images)), atol=6, rtol=0)


@pytest.mark.parametrize("direction", range(6))
def test_ramp_votes_for_its_orientation(direction):
    angle = direction * math.pi / 6
    steps = torch.arange(32.0)
    slope = 0.5 + 0.005 * (steps * math.cos(angle) + steps[:, None] * math.sin(angle))
    magnitude, *bins = compute_aggregated_channels(slope.expand(1, 3, -1, -1), ChannelSettings())[0, 3:, 8, 8]
    assert bins[direction] > 0.99 * magnitude > 0


def test_gradients_pass_gradcheck_and_are_finite_on_flat_images():
    images = torch.rand(1, 3, 6, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    assert torch.autograd.gradcheck(
        lambda x: compute_aggregated_channels(x, ChannelSettings(blur=True)), images.requires_grad_(), fast_mode=True
    )
    flat = torch.tensor([0.0, 0.5]).view(2, 1, 1, 1).repeat(1, 3, 8, 8).requires_grad_()
    compute_aggregated_channels(flat, ChannelSettings()).sum().backward()
    assert flat.grad.isfinite().all() and flat.grad.abs().sum() > 0
