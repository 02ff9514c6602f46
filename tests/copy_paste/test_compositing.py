import torch
from hypothesis import given
from hypothesis import strategies as st

from adaptdet.copy_paste.compositing import composite_layers

CORNERS = st.lists(st.tuples(st.integers(-3, 9), st.integers(-5, 7)), max_size=5)


@given(CORNERS, st.integers(0, 1000))
def test_composite_layers_matches_full_canvas_reference(corners, seed):
    generator = torch.Generator().manual_seed(seed)
    image = torch.rand(8, 10, 3, generator=generator)
    layers = torch.rand(len(corners), 6, 4, 4, generator=generator)
    canvas_layers = torch.zeros(len(corners), 28, 30, 4)
    for canvas, layer, (left, top) in zip(canvas_layers, layers, corners, strict=True):
        canvas[10 + top : 16 + top, 10 + left : 14 + left] = layer
    colours, alphas = canvas_layers[:, 10:-10, 10:-10].split([3, 1], -1)
    weights = alphas.clone()
    for index in range(len(corners)):
        weights[index] *= (1 - alphas[index + 1 :]).prod(0)
    expected_image = image * (1 - alphas).prod(0) + (weights * colours).sum(0)

    visibility = composite_layers(image, layers, torch.tensor(corners).view(-1, 2))
    torch.testing.assert_close(image, expected_image)
    torch.testing.assert_close(visibility, weights.sum((1, 2, 3)) / layers[..., 3].sum((1, 2)))
