import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from adaptdet import load
from adaptdet.demo import small_scene
from adaptdet.detectors.dpm.detector import DPM, DPMSettings
from adaptdet.detectors.dpm.model import Component
from adaptdet.detectors.dpm.scoring import correlate_filters
from adaptdet.features.hog import hog, mirror_features
from adaptdet.kernels.dispatch import without_kernels
from adaptdet.kernels.hog import UNIT
from adaptdet.kernels.parts import correlate_pair, to_fixed_point
from adaptdet.training.dpm.examples import DpmExamples
from adaptdet_runtime.geometry import compute_iou


def make_random_dpm(seed=0, **changes):
    generator = torch.Generator().manual_seed(seed)

    def sample_weights(*shape):
        return torch.randn(*shape, generator=generator) * 0.1

    def make_component(rows, columns, parts):
        anchors = torch.randint(2 * min(rows, columns) - 5, (parts, 2), generator=generator)
        deformation = sample_weights(parts, 2, 2) * 0.2 + torch.tensor([0.1, 0])
        return Component(
            sample_weights(rows, columns, 32), sample_weights(parts, 6, 6, 32), anchors, deformation, sample_weights(3)
        )

    # P must not be symmetric, or a dropped transpose would pass.
    options = {"min_height": 48, "interval": 2, "floor": -100, "patience": 0} | changes
    return DPM(
        [make_component(6, 4, 2), make_component(5, 3, 1)],
        torch.eye(32) + sample_weights(32, 32),
        DPMSettings(**options),
    )


def sample_pixels(*shape, seed=0):
    return torch.randint(256, shape, generator=torch.Generator().manual_seed(seed), dtype=torch.uint8)


@settings(max_examples=10)
@given(st.integers(0, 99), st.integers(40, 110), st.integers(30, 90), st.sampled_from([0, 0.3, 1]))
def test_kernels_match_definition(seed, height, width, overhang):
    dpm = make_random_dpm(seed, overhang=overhang)
    images = sample_pixels(2, 3, height, width, seed=seed).float()

    def sort_placements(windows):
        keys = torch.stack([windows.levels, windows.images, windows.sides, *windows.cells.T], 1).tolist()
        return windows[torch.tensor(sorted(range(len(keys)), key=keys.__getitem__), dtype=torch.int64)]

    with torch.no_grad():
        kernel_results = dpm.plan_search(height, width).run(images)
        with without_kernels():
            definition_results = dpm.plan_search(height, width).run(images)
    for actual, expected in zip(
        map(sort_placements, kernel_results), map(sort_placements, definition_results), strict=True
    ):
        assert torch.equal(actual.cells, expected.cells)
        # Rounding in the resize can flip a pixel's orientation, which moves a few scores.
        assert ((actual.scores - expected.scores).abs() > 1e-3).sum() <= 0.1 * len(actual)
        assert (actual.shifts != expected.shifts).sum() <= 0.02 * actual.shifts.numel()


@torch.no_grad()
def test_slabs_give_same_windows_as_whole_level(monkeypatch):
    def scan_image():
        windows = make_random_dpm(overhang=1)(sample_pixels(1, 3, 110, 60).float())
        return windows.scores.sort().values, windows.boxes.sort(0).values

    expected = scan_image()
    monkeypatch.setattr("adaptdet.detectors.dpm.scoring.SLAB_WINDOWS", 30)
    torch.testing.assert_close(scan_image(), expected)


def test_batch_scores_equal_single_image_scores(device):
    dpm = make_random_dpm().to(device)
    images = sample_pixels(3, 3, 60, 50).float().to(device)
    batch_result = dpm(images)
    for index, image in enumerate(images):
        torch.testing.assert_close(
            batch_result.scores[batch_result.frames == index], dpm(image[None]).scores, atol=1e-2, rtol=0
        )


@torch.no_grad()
def test_stored_statistics_reproduce_scores(device):
    dpm = make_random_dpm(overlap=1).to(device)
    examples = DpmExamples.detect(dpm, sample_pixels(90, 70, 3).to(device), None, 200)
    assert set(examples.sides.tolist()) == set(examples.components.tolist()) == {0, 1}
    torch.testing.assert_close(examples.compute_scores(dpm), examples.detections.scores, atol=5e-3, rtol=0)

    members = examples[examples.components == 0]
    component = dpm.components[0]
    constants = members.compute_bilinear_terms(dpm)[1]
    torch.testing.assert_close(
        members.compute_transformed_cells(dpm, 0) @ component.stack_filters().flatten() + constants,
        members.compute_scores(dpm),
    )


def test_transform_folds_into_filters():
    dpm = make_random_dpm()
    cells = hog(sample_pixels(1, 3, 80, 80).float())
    root = dpm.components[0].root
    expected = correlate_filters(cells @ dpm.transform.T, torch.stack([root, mirror_features(root)]))
    torch.testing.assert_close(
        correlate_filters(cells, dpm.components[0].make_filter_pair(dpm.transform).roots), expected
    )


def test_gradients_reach_pixels_transform_and_filters():
    dpm = make_random_dpm(soft_bins=True, min_height=40, interval=1).double()
    names, weights = zip(*dpm.named_parameters(), strict=True)
    image = torch.rand(1, 3, 40, 32, generator=torch.Generator().manual_seed(0), dtype=torch.float64) * 255

    def compute_scores(image, *weights):
        return torch.func.functional_call(dpm, dict(zip(names, weights, strict=True)), image).scores

    inputs = image.requires_grad_(), *weights
    assert all(gradient.abs().sum() > 0 for gradient in torch.autograd.grad(compute_scores(*inputs).sum(), inputs))
    assert torch.autograd.gradcheck(compute_scores, inputs, fast_mode=True)


def test_gradients_are_finite_on_flat_image():
    dpm = make_random_dpm()
    image = torch.zeros(1, 3, 60, 50, requires_grad=True)
    dpm(image).scores.sum().backward()
    assert all(tensor.grad.isfinite().all() for tensor in (image, *dpm.parameters()))


@pytest.mark.parametrize("index", [0, 20])
def test_early_stopping_keeps_confident_detections(index):
    (frame,) = small_scene()[0].select([index])
    pruned, exact = (load("dpm", **options).detect(frame.image) for options in ({}, {"patience": 0}))
    assert len(exact) > 0
    assert compute_iou(exact.boxes[:, None], pruned.boxes).max(1).values.min() > 0.9


@pytest.mark.parametrize("weight", [0, 1e-6, -0.3, 1e4])
@pytest.mark.parametrize("size", [(1, 1), (6, 6), (40, 20)])
def test_maximum_response_does_not_overflow_fixed_point(weight, size):
    features = np.full((size[0], size[1] + 3, 32), UNIT, np.int16)
    out = np.empty((2, 1, 1), np.float32)
    filters = to_fixed_point(np.full((2, *size, 32), weight, np.float32))
    correlate_pair(features, *filters, 0, 0, np.float32(0), np.ones((1, 1), np.bool_), out)
    np.testing.assert_allclose(out, weight * size[0] * size[1] * 32, rtol=0.01)
