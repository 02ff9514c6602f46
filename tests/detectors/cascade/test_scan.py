from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode

from adaptdet import InputError, load
from adaptdet.demo import small_scene
from adaptdet.detectors.cascade.detector import Cascade
from adaptdet.detectors.cascade.layers import Layers
from adaptdet.detectors.cascade.pyramid import CascadeLevel
from adaptdet.features.channels import ChannelSettings, compute_granules
from adaptdet.features.crops import crop_windows
from adaptdet.kernels.dispatch import without_kernels
from adaptdet.training.cascade.boosting import bin_differences, find_best_splits
from adaptdet.training.cascade.windows import picture_windows
from adaptdet_runtime.geometry import compute_iou

GRANULES = 50
IMAGE = next(iter(small_scene().video)).image


def make_random_layers(seed, depth, trees=12, count=4):
    generator = torch.Generator().manual_seed(seed)
    shape = (trees, 2**depth - 1)
    first, second = torch.randint(GRANULES, (2, *shape), generator=generator)
    # Eighths add up exactly, so a sum that lands on a floor does so on every path.
    leaves = torch.randint(-8, 9, (trees, 2**depth), generator=generator) / 8
    layers = Layers.from_trees(first, second, torch.randint(-60, 60, shape, generator=generator), leaves, count)
    return replace(layers, floors=torch.full((len(layers),), -0.5))


def sample_bytes(seed, *shape):
    return torch.randint(256, shape, generator=torch.Generator().manual_seed(seed), dtype=torch.uint8)


@given(st.integers(0, 1000), st.sampled_from([2, 5]), st.integers(1, 100))
def test_scans_match_naive_tree_walk(seed, depth, count):
    layers = make_random_layers(seed, depth)
    granules = sample_bytes(seed, count + GRANULES - 1)
    is_valid = sample_bytes(seed + 1, count) > 50
    values = granules.tolist()
    expected = {}
    first, second, cuts, leaves, ends, floors = (column.tolist() for column in vars(layers).values())
    for position in is_valid.nonzero()[:, 0].tolist():
        total = 0
        for tree in range(len(cuts)):
            node = 0
            for _ in range(depth):
                difference = values[position + first[tree][node]] - values[position + second[tree][node]]
                node = 2 * node + (2 if difference > cuts[tree][node] else 1)
            total += leaves[tree][node - len(cuts[tree])]
            if tree + 1 in ends and total < floors[ends.index(tree + 1)]:
                break
        else:
            expected[position] = total

    def scan_granules():
        positions, sums = layers.scan_windows(granules, torch.arange(GRANULES), is_valid)
        return list(zip(positions.tolist(), sums.tolist(), strict=True))

    assert scan_granules() == list(expected.items())
    with without_kernels():
        assert scan_granules() == list(expected.items())


@given(st.integers(0, 1000), st.integers(1, 4), st.integers(3, 40))
def test_kernel_and_definition_prune_same_windows(seed, rivals, width):
    layers = replace(make_random_layers(seed, 3, trees=70, count=9), floors=torch.full((9,), -2.0))
    windows = sample_bytes(seed, 300 + GRANULES - 1), torch.arange(GRANULES), sample_bytes(seed + 1, 300) > 20
    positions, sums = layers.scan_windows(*windows, rivals, width)
    with without_kernels():
        torch.testing.assert_close((positions, sums), layers.scan_windows(*windows, rivals, width))
    assert set(positions.tolist()) <= set(layers.scan_windows(*windows)[0].tolist())


def test_neighbour_pruning_keeps_detections():
    pruned = load("cascade")
    exact = load("cascade", rivals=0)
    assert len(pruned.candidates(IMAGE, None)) < 0.6 * len(exact.candidates(IMAGE, None))
    overlaps = compute_iou(exact.detect(IMAGE).boxes[:, None], pruned.detect(IMAGE, -0.2).boxes).amax(1)
    assert len(overlaps) and overlaps.min() > 0.8


@given(st.integers(0, 1000), st.integers(0, 100))
def test_selection_concatenation_and_deepening_preserve_outputs(seed, count):
    shallow = make_random_layers(seed, 2)
    deep = make_random_layers(seed + 1, 5)
    windows = sample_bytes(seed, GRANULES, count)
    with without_kernels():
        expected = torch.cat([shallow.compute_outputs(windows)[[0, 2]], deep.compute_outputs(windows)[1:]])
    assert torch.equal(Layers.cat([shallow[torch.tensor([0, 2])], deep[1:]]).compute_outputs(windows), expected)


@given(st.integers(1, 300), st.integers(1, 30))
def test_every_layer_has_a_tree(trees, count):
    layers = make_random_layers(0, 2, trees, count)
    assert len(layers) == min(trees, count) and layers.sizes.min() >= 1 and layers.sizes.sum() == trees


def test_bundled_cascade_has_twenty_layers_and_both_comparison_types():
    cascade = load("cascade")
    assert len(cascade.layers) == 20
    assert 0.1 < (cascade.layers.second == cascade.layout.grey).float().mean() < 0.9


def test_torch_path_matches_kernels(device):
    cascade = load("cascade", min_height=60, max_height=90)
    expected = cascade.detect(IMAGE, 0.3)
    with without_kernels():
        actual = cascade.to(device).detect(IMAGE, 0).to("cpu")
    overlaps, rows = compute_iou(expected.boxes[:, None], actual.boxes).max(1)
    assert len(expected) and overlaps.min() > 0.95
    torch.testing.assert_close(actual.scores[rows], expected.scores, atol=0.1, rtol=0)


def test_scanned_gathered_and_cropped_windows_agree():
    cascade = load("cascade", floor=-9)
    level = CascadeLevel.from_image(IMAGE, cascade.layout, cascade.layout.person_height)
    positions, scores = cascade.scan_level(level)
    assert len(positions)
    torch.testing.assert_close(cascade(level.gather_windows(positions).T), scores)
    crops = crop_windows(IMAGE, level.compute_boxes(positions), cascade.layout.window)
    assert (picture_windows(crops, cascade.layout).float() - level.gather_windows(positions)).abs().mean() < 0.1


def test_granules_and_splits_stay_on_cuda():
    with FakeTensorMode():
        planes = compute_granules(torch.empty(40, 32, 3, dtype=torch.uint8, device="cuda"), ChannelSettings())
        indices = torch.zeros(8, dtype=torch.int64, device="cuda")
        bins = bin_differences(planes.flatten(1), indices, indices, indices)
        feature, last_bin = find_best_splits(bins, indices, torch.ones(8, device="cuda"), 2)
    assert planes.is_cuda and feature.is_cuda and last_bin.shape == (2,)


def test_scores_are_differentiable_in_leaves():
    layers = make_random_layers(0, 2)
    windows = sample_bytes(0, GRANULES, 9)
    layers.leaves.requires_grad_()
    layers.compute_outputs(windows).sum().backward()
    assert (layers.leaves.grad.sum(1) == 9).all()


@given(st.floats(40, 150), st.floats(0, 1))
def test_band_covers_its_foot_rows_tightly(height, fraction):
    image = IMAGE.repeat(4, 1, 1)
    layout = load("cascade").layout
    first = height + fraction * (len(image) - height - 30)
    level = CascadeLevel.from_image(image, layout, height, (first, first + 30))
    foot_rows = level.compute_boxes(level.compute_valid_mask().nonzero()[:, 0])[:, 3]
    assert first - 0.4 * height < foot_rows.min() <= first and first + 30 <= foot_rows.max() < first + 30 + 0.4 * height
    assert CascadeLevel.from_image(image, layout, height, (torch.inf, -torch.inf)) is None


@pytest.mark.parametrize(
    ("name", "corrupt"),
    [
        ("first", lambda x: x + 10**6),
        ("second", lambda x: -1 - x),
        ("ends", lambda x: x + 1),
        ("leaves", lambda x: x[:, :-1]),
        ("cuts", lambda x: x.float()),
        ("layout.cell", lambda x: 0 * x),
    ],
)
def test_invalid_weights_are_rejected(name, corrupt):
    weights = load("cascade").weights()
    with pytest.raises(InputError, match="damaged"):
        Cascade.from_weights(weights | {name: corrupt(weights[name])}, {})
