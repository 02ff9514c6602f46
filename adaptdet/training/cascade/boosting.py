"""Real AdaBoost over shallow trees of granule comparisons, on the device that holds the windows."""

import math
from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from adaptdet.detectors.cascade.layers import MAX_DEPTH, Layers
from adaptdet.detectors.cascade.layout import Layout
from adaptdet.kernels import boosting as kernel
from adaptdet.kernels.boosting import BINS, TINY
from adaptdet.kernels.channels import CHANNELS
from adaptdet.kernels.dispatch import can_use_cpu_kernel
from adaptdet.parallel import map_parallel
from adaptdet.progress import track_progress
from adaptdet.training.cascade.windows import Examples
from adaptdet.transfer import upload
from adaptdet_runtime.errors import InputError, check_numbers

COMPARISON_BATCH = 256  # Candidate comparisons for one core at a time.
EARLY_TREES = 48  # These score every window of a scan, so they get a wider search...
EARLY_SEARCH_FACTOR = 6  # ...by this factor.
LEAF_PRIOR = 2e-4  # A pseudo-count of each class in every leaf, which keeps pure leaves finite.


@dataclass(frozen=True)
class Boosting:
    """The settings of real AdaBoost."""

    depth: int = 5
    rate: float = 0.3  # Shrinks each tree's output.
    candidates: int = 768  # Comparisons drawn for each tree.
    sample: int = 3000  # Windows drawn by weight to choose a tree's comparisons. Its leaves use all of them.

    def __post_init__(self) -> None:
        check_numbers(self)
        if not 1 <= self.depth <= MAX_DEPTH:
            raise InputError(f"depth must be from 1 to {MAX_DEPTH}, but is {self.depth}.")
        if not 0 < self.rate <= 1:
            raise InputError(f"rate must be above 0 and at most 1, but is {self.rate}.")
        if min(self.candidates, self.sample) < 1:
            raise InputError(f"candidates and sample must be positive, but are {self.candidates} and {self.sample}.")


def boost_layers(
    examples: Examples,
    layout: Layout,
    tree_count: int,
    layer_count: int,
    settings: Boosting,
    generator: Generator,
    start: Tensor | None = None,
) -> Layers:
    """Boost new layers, with no floors yet, that continue from the (N,) sums `start`. No tree waits for a GPU."""
    signs = examples.signs
    margins = torch.zeros_like(signs) if start is None else start * signs
    margins = margins - examples.class_weights.log()
    trees = []
    for index in track_progress(range(tree_count), "Boosting"):
        weights = (-margins).softmax(0)
        count = settings.candidates * (EARLY_SEARCH_FACTOR if index < EARLY_TREES else 1)
        first, second = upload(torch.stack(sample_comparisons(layout, count, generator)), signs.device)
        tree = _grow_tree(examples, weights, first, second, settings, generator)
        leaf_indices = tree.find_leaf_indices(examples.windows)[0]
        class_weights = sum_class_weights(leaf_indices, examples.is_person, weights, 2**settings.depth) + LEAF_PRIOR
        leaves = settings.rate / 2 * (class_weights[:, 1] / class_weights[:, 0]).log()
        margins = margins + leaves[leaf_indices] * signs
        trees.append((tree.first[0], tree.second[0], tree.cuts[0], leaves))
    first, second, cuts, leaves = map(torch.stack, zip(*trees, strict=True))
    return Layers.from_trees(first, second, cuts, leaves, layer_count)


def sum_class_weights(leaf_indices: Tensor, is_person: Tensor, weights: Tensor, leaf_count: int) -> Tensor:
    """Return (leaf_count, 2) the weight of the background and of the people in each leaf."""
    return _sum_by_index(weights, 2 * leaf_indices + is_person, 2 * leaf_count).view(leaf_count, 2)


def _sum_by_index(weights: Tensor, indices: Tensor, count: int) -> Tensor:
    """Return (..., count) the sums of (N,) `weights` by (..., N) `indices`.

    A GPU adds in no fixed order, so it sums in float64, whose rounding errors vanish in the float32 result.
    """
    terms = weights if weights.is_cpu else weights.double()
    return (
        terms.new_zeros(*indices.shape[:-1], count)
        .scatter_add_(-1, indices, terms.expand_as(indices))
        .to(weights.dtype)
    )


def sample_comparisons(layout: Layout, count: int, generator: Generator) -> tuple[Tensor, Tensor]:
    """Sample pairs of granule indices: thresholds, neighbours, mirror images, and two gradient channels of one cell."""

    def sample_integers(limit: int) -> Tensor:
        return torch.randint(limit, (count,), generator=generator)

    plane, row, column, kind = map(sample_integers, (layout.recipe.planes - 1, layout.rows, layout.columns, 10))
    size = plane // CHANNELS
    offsets = (torch.randn(2, count, generator=generator) * 2 * (size + 1)).round().long()
    neighbour = layout.get_granule_index(
        plane, (row + offsets[0]).clamp(0, layout.rows - 1), (column + offsets[1]).clamp(0, layout.columns - 1)
    )
    mirrored = layout.get_granule_index(plane, row, layout.columns - 1 - column)
    other_channel = layout.get_granule_index(size * CHANNELS + 3 + sample_integers(CHANNELS - 3), row, column)
    second = torch.where(kind < 3, layout.grey, neighbour)
    second = torch.where(kind == 8, mirrored, second)
    second = torch.where((kind == 9) & (plane % CHANNELS >= 3), other_channel, second)
    return layout.get_granule_index(plane, row, column), second


def _grow_tree(
    examples: Examples, weights: Tensor, first: Tensor, second: Tensor, settings: Boosting, generator: Generator
) -> Layers:
    """Grow one tree, level by level, from the candidate comparisons `first` and `second`. Its leaves are zero."""
    sampled, weights = _sample_windows(weights, settings.sample, generator)
    is_person = examples.is_person[sampled]
    bins = bin_differences(examples.windows, first, second, sampled)
    nodes = torch.zeros_like(sampled)
    comparisons = []
    cuts = []
    for level in range(settings.depth):
        comparison, last_bin = find_best_splits(bins, 2 * nodes + is_person, weights, 2**level)
        nodes = 2 * nodes + (bins.gather(0, comparison[nodes][None])[0] > last_bin[nodes])
        comparisons.append(comparison)
        cuts.append(2 * last_bin + 1 - BINS)
    selected = torch.cat(comparisons)[None]
    leaves = weights.new_zeros(1, 2**settings.depth)
    return Layers.from_trees(first[selected], second[selected], torch.cat(cuts)[None], leaves)


def _sample_windows(weights: Tensor, count: int, generator: Generator) -> tuple[Tensor, Tensor]:
    """Sample about `count` windows by weight. Return their indices, and weights that correct for the sampling."""
    probabilities = (weights * count).clamp(max=1)
    draws = upload(torch.rand(len(weights), generator=generator), weights.device)
    is_sampled = draws < probabilities
    if weights.is_cpu:
        indices = is_sampled.nonzero()[:, 0]
    else:  # A fixed size, six standard deviations above the mean, spares the wait. The surplus has no weight.
        indices = is_sampled.byte().argsort(descending=True, stable=True)[: count + 6 * math.isqrt(count) + 6]
    return indices, (weights / probabilities).where(is_sampled, 0)[indices]


def bin_differences(windows: Tensor, first: Tensor, second: Tensor, columns: Tensor) -> Tensor:
    """Return (F, M) uint8 the bin of each of F comparisons, for M `columns` of (granules, N) `windows`."""
    if windows.is_cpu and can_use_cpu_kernel():

        def bin_batch(pair: tuple[Tensor, Tensor]) -> Tensor:
            return torch.from_numpy(kernel.bin_differences(*(tensor.numpy() for tensor in (windows, *pair, columns))))

        batches = zip(first.split(COMPARISON_BATCH), second.split(COMPARISON_BATCH), strict=True)
        return torch.cat(list(map_parallel(bin_batch, batches)))
    difference = windows[first[:, None], columns].short() - windows[second[:, None], columns]
    return ((difference.clamp(-BINS, BINS - 1) + BINS) // 2).byte()


def find_best_splits(bins: Tensor, slots: Tensor, weights: Tensor, node_count: int) -> tuple[Tensor, Tensor]:
    """Return, for each node, the comparison and the last bin of its left side that minimise the Gini impurity.

    Args:
        bins: (F, M) from `bin_differences`.
        slots: (M,) twice each window's node, plus 1 for a person.
    """
    if can_use_cpu_kernel(weights):
        comparisons, last_bins = kernel.find_best_splits(bins.numpy(), slots.numpy(), weights.numpy(), node_count)
        return torch.from_numpy(comparisons), torch.from_numpy(last_bins)
    histograms = _sum_by_index(weights, slots * BINS + bins, 2 * node_count * BINS)
    left = histograms.view(len(bins), node_count, 2, BINS).cumsum(3)
    sides = torch.stack([left, left[..., -1:] - left])
    purity = (sides.diff(dim=3)[:, :, :, 0] ** 2 / (sides.sum(3) + TINY)).sum(0)
    best = purity.transpose(0, 1).flatten(1).argmax(1)
    return best // BINS, best % BINS
