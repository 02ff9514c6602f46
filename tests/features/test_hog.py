import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from adaptdet.features.hog import as_floats, compute_resized_hog, hog, mirror_features
from adaptdet.features.pyramid import Pyramid
from adaptdet.features.resize import compute_taps, resize_images
from adaptdet.kernels.dispatch import without_kernels
from adaptdet.kernels.hog import UNIT


def sample_noise(*shape, seed=0, dtype=torch.float32):
    return torch.randint(256, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


@given(st.integers(3, 70), st.integers(3, 520), st.sampled_from([2, 4, 8]), st.integers(0, 9))
def test_hog_kernel_matches_definition(height, width, cell, seed):
    images = sample_noise(2, 3, height, width, seed=seed)
    with without_kernels():
        expected = hog(images, cell)
    torch.testing.assert_close(hog(images, cell), expected, atol=1e-5, rtol=0)


@given(st.tuples(*[st.integers(1, 90)] * 4))
def test_resize_kernel_matches_definition(sizes):
    images = sample_noise(2, 3, *sizes[:2])
    torch.testing.assert_close(
        resize_images(images, *sizes[2:]), resize_images(images.double(), *sizes[2:]).float(), atol=1e-3, rtol=0
    )


def test_upscaling_is_bicubic():
    images = sample_noise(1, 3, 20, 30)
    expected = torch.nn.functional.interpolate(images, (47, 71), mode="bicubic", antialias=True)
    torch.testing.assert_close(
        resize_images(images, 47, 71)[..., 5:-5, 5:-5], expected[..., 5:-5, 5:-5], atol=1e-2, rtol=0
    )


def test_mirrored_features_equal_features_of_mirror_image():
    images = torch.rand(1, 3, 48, 64, generator=torch.Generator().manual_seed(0), dtype=torch.float64) * 255
    torch.testing.assert_close(mirror_features(hog(images)), hog(images.flip(3)))


@pytest.mark.parametrize("soft", [False, True])
def test_gradients_pass_gradcheck(soft):
    images = torch.rand(1, 3, 12, 12, generator=torch.Generator().manual_seed(1), dtype=torch.float64) * 255
    assert torch.autograd.gradcheck(lambda pixels: hog(pixels, 4, soft), images.requires_grad_(), fast_mode=True)


@pytest.mark.parametrize("soft", [False, True])
def test_gradients_are_finite_on_flat_image(soft, device):
    images = torch.full((1, 3, 32, 32), 128.0, device=device, requires_grad=True)
    features = hog(images, soft=soft)
    features.sum().backward()
    assert features.abs().max() == 0
    assert images.grad.isfinite().all()


def test_only_soft_bins_respond_to_small_rotation():
    def compute_ramp_hog(angle, soft):
        y, x = torch.meshgrid(*[torch.arange(32, dtype=torch.float64)] * 2, indexing="ij")
        return hog((0.001 * (x * np.cos(angle) + y * np.sin(angle))).expand(1, 3, -1, -1), soft=soft)

    assert (compute_ramp_hog(0.02, False) - compute_ramp_hog(0.06, False)).abs().max() < 1e-9
    assert (compute_ramp_hog(0.02, True) - compute_ramp_hog(0.06, True)).abs().max() > 0.01


@given(st.integers(0, 4), st.lists(st.tuples(*[st.floats(0, 0.999)] * 4), min_size=1, max_size=3))
def test_required_pyramid_cells_equal_full_pyramid(offset, fractions):
    images = sample_noise(1, 3, 90, 230)
    pyramid = Pyramid(90, 230, enlargement=2.4, interval=5, padding=(3, 2))
    rectangles = {}
    for grid in pyramid.plan_octave_grids(offset)[:3]:
        corners = (np.sort(np.reshape(fractions, (-1, 2, 2)), 1) * np.add(grid.shape, (6, 4))).astype(int) - (3, 2)
        rectangles[grid.index] = corners.reshape(-1, 4) + np.array([0, 0, 1, 1])
    full_levels = list(
        pyramid.compute_levels(images, offset, dict.fromkeys(rectangles, np.array([[-9, -9, 999, 999]])))
    )
    for full_level, partial_level in zip(full_levels, pyramid.compute_levels(images, offset, rectangles), strict=True):
        for rectangle in rectangles[partial_level.grid.index]:
            limits = ((level, rectangle - level.origin * 2) for level in (partial_level, full_level))
            torch.testing.assert_close(*(level.features[0, y0:y1, x0:x1] for level, (y0, x0, y1, x1) in limits))


def test_fused_upscaling_equals_separate_upscaling():
    images = sample_noise(1, 3, 21, 130)
    (fused,) = compute_resized_hog(images, compute_taps(21, 47), compute_taps(130, 301), [4], (0, 0))
    # Rounding in the resize can flip a pixel's orientation.
    assert ((fused - hog(resize_images(images, 47, 301), 4)).abs() > 1e-4).float().mean() < 0.002


@given(st.integers(12, 50), st.integers(12, 300), st.sampled_from([2, 4, 8]), st.booleans())
def test_fixed_point_features_round_to_nearest(height, width, cell, soft):
    arguments = (
        sample_noise(1, 3, height, width),
        compute_taps(height, height),
        compute_taps(width, width),
        [cell],
        (2, 3),
        soft,
    )
    (exact,) = compute_resized_hog(*arguments)
    (rounded,) = compute_resized_hog(*arguments, fixed_point=True)
    assert rounded.dtype == torch.int16
    torch.testing.assert_close(as_floats(rounded), exact, atol=0.501 / UNIT, rtol=0)
