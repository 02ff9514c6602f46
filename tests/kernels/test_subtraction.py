import torch
from hypothesis import given
from hypothesis import strategies as st

from adaptdet.kernels.dispatch import without_kernels
from adaptdet.scene.background import Background
from adaptdet.scene.priors import ScenePriors
from adaptdet.scene.subtraction import compute_change_probability, estimate_illumination


def make_image_pair(height, width, seed):
    """A background, and the same in another light, with noise and a stranger."""
    random = torch.Generator().manual_seed(seed)
    background = torch.rand(3, 1, 1, generator=random) * 150 + 40 * torch.rand(3, height, width, generator=random)
    image = background * torch.linspace(0.8, 1.2, width) + torch.rand(3, height, width, generator=random)
    image[:, : height // 3, : width // 3] = 255 * torch.rand(3, 1, 1, generator=random)
    return image, background


@given(st.integers(1, 70), st.integers(1, 90), st.integers(0, 99))
def test_kernels_match_definitions(height, width, seed):
    pair = make_image_pair(height, width, seed)
    with without_kernels():
        expected = estimate_illumination(*pair), compute_change_probability(*pair)
    torch.testing.assert_close(
        (estimate_illumination(*pair), compute_change_probability(*pair)), expected, atol=1e-4, rtol=1e-4
    )


def test_priors_recompute_foreground_for_another_image():
    image, empty = (picture.permute(1, 2, 0).byte() for picture in make_image_pair(90, 120, 0))
    priors = ScenePriors(120, 90, background=Background(empty)).for_image(empty)
    box = torch.tensor([[5.0, 2, 25, 28]])
    assert priors.compute_background_penalty(box, empty) == 1 and priors.compute_background_penalty(box, image) == 0
