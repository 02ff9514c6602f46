"""The two baselines of the boosted adaptation paper (section 4.1): incremental learning and random ferns."""

from dataclasses import replace

import torch
from torch import Generator

from adaptdet.detectors.cascade.layers import Layers
from adaptdet.detectors.cascade.layout import Layout
from adaptdet.progress import track_progress
from adaptdet.training.cascade.boosting import sample_comparisons, sum_class_weights
from adaptdet.training.cascade.windows import Examples

OFFLINE_WEIGHT = 0.25  # Of each class in every leaf, where the weights of the scene's samples sum to 1
FERN_COUNT = 128
FERN_DEPTH = 6


def refit_leaves(layers: Layers, examples: Examples) -> Layers:
    """Incremental learning: keep each tree's comparisons, and move its leaves to lower the exponential loss.

    The offline samples are not available, so they enter as a prior weight under which each leaf is already optimal.
    """
    margins = layers.compute_outputs(examples.windows).sum(0) * examples.signs - examples.class_weights.log()
    leaf_steps = []
    for index in track_progress(range(len(layers)), "Refitting leaves"):
        for leaf_indices in layers[index : index + 1].find_leaf_indices(examples.windows):
            class_weights = sum_class_weights(leaf_indices, examples.is_person, (-margins).softmax(0), 2**layers.depth)
            class_weights = class_weights + OFFLINE_WEIGHT
            leaf_steps.append((class_weights[:, 1] / class_weights[:, 0]).log() / 2)
            margins = margins + leaf_steps[-1][leaf_indices] * examples.signs
    return replace(layers, leaves=layers.leaves + torch.stack(leaf_steps))


def append_fern_layer(layers: Layers, examples: Examples, layout: Layout, generator: Generator) -> Layers:
    """Append a layer of random ferns, whose naive Bayes sum is scaled to the standard deviation of the cascade's."""
    windows = examples.windows
    comparisons = sample_comparisons(layout, FERN_COUNT * FERN_DEPTH, generator)
    first, second = (granules.to(windows.device) for granules in comparisons)
    thresholds = (windows[first].short() - windows[second]).median(1).values
    # A fern is a tree in which all the nodes of a level have the same comparison.
    node_levels = torch.tensor([node.bit_length() - 1 for node in range(1, 2**FERN_DEPTH)], device=windows.device)
    first, second, thresholds = (
        column.view(FERN_COUNT, FERN_DEPTH)[:, node_levels] for column in (first, second, thresholds)
    )
    ferns = Layers.from_trees(first, second, thresholds, layers.leaves.new_zeros(FERN_COUNT, 2**FERN_DEPTH))
    sample_weights = examples.class_weights
    class_weights = [
        sum_class_weights(leaf_indices, examples.is_person, sample_weights, 2**FERN_DEPTH)
        for leaf_indices in ferns.find_leaf_indices(windows)
    ]
    ferns = replace(ferns, leaves=(torch.stack(class_weights) + sample_weights.max()).log().diff(dim=2)[..., 0])
    scale = layers.compute_outputs(windows).sum(0).std() / ferns.compute_outputs(windows).std().clamp(min=1e-6)
    return Layers.cat([layers, ferns.with_weights(scale[None])])
