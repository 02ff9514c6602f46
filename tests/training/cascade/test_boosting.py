from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from adaptdet.detectors.cascade.layers import Layers
from adaptdet.detectors.cascade.layout import Layout
from adaptdet.kernels.dispatch import without_kernels
from adaptdet.methods.boosted.baselines import append_fern_layer, refit_leaves
from adaptdet.training.cascade.boosting import (
    Boosting,
    bin_differences,
    boost_layers,
    find_best_splits,
    sample_comparisons,
)
from adaptdet.training.cascade.calibration import MissRates, calibrate_layers
from adaptdet.training.cascade.replacement import choose_layers, compute_held_out_loss, measure_layers
from adaptdet.training.cascade.windows import Examples

LAYOUT = Layout(rows=2, columns=2)
SMALL_BOOSTING = Boosting(depth=2, candidates=128, sample=300)


def make_generator(seed):
    return torch.Generator().manual_seed(seed)


def make_examples(seed, count=400):
    """Positives are slightly brighter than negatives in the left column of one plane, under a random illumination."""
    generator = make_generator(seed)
    windows = torch.randint(20, (2, count, LAYOUT.recipe.planes, 2, 2), generator=generator)
    windows += torch.randint(200, (2, count, 1, 1, 1), generator=generator)
    windows[0, :, 0, :, 0] += 24
    windows[:, :, -1] = 128
    return Examples.of(*windows.flatten(2).byte())


def compute_sums(layers, examples):
    return layers.compute_outputs(examples.windows).sum(0)


def compute_error_rate(layers, examples):
    return float(((compute_sums(layers, examples) > 0) != examples.is_person).float().mean())


@pytest.fixture(scope="module")
def offline_layers():
    return boost_layers(make_examples(0), LAYOUT, 30, 10, SMALL_BOOSTING, make_generator(0))


@given(st.integers(0, 1000), st.integers(1, 40), st.sampled_from([1, 2, 4]))
def test_binning_and_split_kernels_match_torch(seed, feature_count, node_count):
    generator = make_generator(seed)
    windows = torch.randint(256, (30, 200), generator=generator, dtype=torch.uint8)
    pairs = torch.randint(30, (2, feature_count), generator=generator)
    columns = torch.randperm(200, generator=generator)[:150]
    slots = torch.randint(2 * node_count, (150,), generator=generator)
    weights = torch.rand(150, generator=generator) / 75
    bins = bin_differences(windows, *pairs, columns)

    def compute_purity():
        features, thresholds = find_best_splits(bins, slots, weights, node_count)
        nodes = slots // 2
        children = 2 * nodes + (bins[features[nodes], torch.arange(150)] > thresholds[nodes])
        signed_weights = torch.bincount(children, weights * (slots % 2 * 2 - 1))
        return float((signed_weights**2 / (torch.bincount(children, weights) + 1e-9)).sum())

    kernel_purity = compute_purity()
    with without_kernels():
        assert torch.equal(bin_differences(windows, *pairs, columns), bins)
        assert kernel_purity == pytest.approx(compute_purity(), abs=1e-4)


def test_comparison_indices_are_inside_window():
    indices = torch.stack(sample_comparisons(LAYOUT, 5000, make_generator(0)))
    assert indices.min() == 0
    assert indices.max() == LAYOUT.grey


def test_boosting_learns_pairwise_rule_with_and_without_kernels(offline_layers, device):
    examples = make_examples(0)
    examples = Examples(examples.windows.to(device), examples.is_person.to(device))
    with without_kernels():
        torch_layers = boost_layers(examples, LAYOUT, 30, 10, SMALL_BOOSTING, make_generator(0))
    assert compute_error_rate(offline_layers, make_examples(1)) < 0.05
    assert compute_error_rate(torch_layers.to("cpu"), make_examples(1)) < 0.05


def test_calibrated_floors_respect_miss_rates(offline_layers):
    positives = make_examples(1).windows[:, :400].contiguous()
    layers, scale = calibrate_layers(offline_layers, positives, MissRates(final=0.05, layer=0.01))
    sums = layers.compute_outputs(positives).cumsum(0)
    assert 0.85 <= (sums >= layers.floors[:, None]).all(0).float().mean() <= 0.95
    assert scale.to_margins(sums[-1].median()) == pytest.approx(1, abs=1e-4)
    assert measure_layers(layers, make_examples(2))["background_passed"][-1] < 0.05


def test_inverted_layer_has_low_auc_and_is_dropped(offline_layers):
    corrupted_layers = offline_layers.with_weights(torch.ones(10).index_fill(0, torch.tensor(1), -3))
    examples = make_examples(1)
    areas = measure_layers(corrupted_layers, examples)["area_under_roc"]
    assert areas[1] < 0.5 < areas[0]
    kept_indices = choose_layers(corrupted_layers, examples, 100, lambda layers: layers).kept
    assert 1 not in kept_indices
    assert 0 in kept_indices


def test_equal_losses_keep_all_layers(offline_layers):
    assert choose_layers(offline_layers, make_examples(1), 100, lambda _: offline_layers).cut == 10


@pytest.mark.parametrize(("person_count", "expected_cut"), [(100, 5), (1, 10)])
def test_early_cut_requires_enough_held_out_people(offline_layers, person_count, expected_cut):
    zero_layers = offline_layers.with_weights(torch.zeros(10))
    extensions = iter([offline_layers])  # Only the first cut that is tried, the earliest, has a low loss.
    selection = choose_layers(offline_layers, make_examples(1), person_count, lambda _: next(extensions, zero_layers))
    assert selection.cut == expected_cut


@pytest.mark.parametrize("update", ["boost", "incremental", "ferns"])
def test_update_rule_lowers_held_out_loss_of_noisy_cascade(offline_layers, update):
    examples = make_examples(1, count=3000)
    noise = torch.randn(offline_layers.leaves.shape, generator=make_generator(3))
    noisy_layers = replace(offline_layers, leaves=0.2 * offline_layers.leaves + 0.15 * noise)
    if update == "boost":
        initial_sums = compute_sums(noisy_layers, examples)
        new_layers = boost_layers(examples, LAYOUT, 20, 2, SMALL_BOOSTING, make_generator(0), initial_sums)
        updated_layers = Layers.cat([noisy_layers, new_layers])
    elif update == "incremental":
        updated_layers = refit_leaves(noisy_layers, examples)
        assert torch.equal(updated_layers.first, noisy_layers.first)
    else:
        updated_layers = append_fern_layer(noisy_layers, examples, LAYOUT, make_generator(0))
    held_out = make_examples(2)
    initial_loss = compute_held_out_loss(compute_sums(noisy_layers, held_out), held_out)
    assert compute_held_out_loss(compute_sums(updated_layers, held_out), held_out) < 0.9 * initial_loss
