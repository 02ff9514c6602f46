"""The CPU kernels of the two inner steps of growing a tree in `training.cascade.boosting`."""

import numpy as np
from numpy import uint64 as index

from adaptdet.kernels.channels import compiled

BINS = 128  # Differences from -128 to 127, two to a bin.
TINY = 1e-7


@compiled
def bin_differences(
    windows: np.ndarray, first: np.ndarray, second: np.ndarray, sample_indices: np.ndarray
) -> np.ndarray:
    """Return the (features, samples) uint8 bin of each candidate comparison's value."""
    bins = np.empty((len(first), len(sample_indices)), np.uint8)
    row_bins = np.empty(windows.shape[1], np.uint8)
    for feature in range(len(first)):
        a = windows[first[feature]]
        b = windows[second[feature]]
        out = bins[feature]
        # Subtracting whole rows with vectors, and then gathering, is faster than gathering twice.
        for i in range(len(row_bins)):
            difference = np.int16(np.int16(a[i]) - np.int16(b[i]))
            row_bins[i] = np.int16(min(max(difference, np.int16(-BINS)), np.int16(BINS - 1)) + BINS) >> 1
        for i in range(len(sample_indices)):
            out[i] = row_bins[index(sample_indices[i])]
    return bins


@compiled
def find_best_splits(
    bins: np.ndarray, slots: np.ndarray, weights: np.ndarray, nodes: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each node's best candidate and cut, from weighted histograms of the bins."""
    # Features side by side, so that the running sums and purities below are vector operations.
    group_size = 16
    counts = np.empty((group_size, 2 * nodes * BINS), np.float32)
    cumulative = np.empty((2 * nodes * BINS, group_size), np.float32)
    offsets = (slots * BINS).astype(np.uint16)
    totals = np.zeros(2 * nodes, np.float32)
    for i in range(len(slots)):
        totals[slots[i]] += weights[i]
    best = np.full(nodes, -1, np.float32)
    features = np.zeros(nodes, np.int64)
    cuts = np.zeros(nodes, np.int64)
    purity = np.empty(BINS * group_size, np.float32)
    for start in range(0, len(bins), group_size):
        size = min(group_size, len(bins) - start)
        counts[:] = 0
        for group_index in range(0, size, 2):
            a = bins[start + group_index]
            b = bins[start + min(group_index + 1, size - 1)]
            counts_a = counts[group_index]
            counts_b = counts[group_index + 1]
            for i in range(len(weights)):
                offset = offsets[i]
                weight = weights[i]
                counts_a[index(offset + a[i])] += weight
                counts_b[index(offset + b[i])] += weight
        for slot in range(2 * nodes):
            for group_index in range(group_size):
                cumulative[slot * BINS, group_index] = counts[group_index, slot * BINS]
            for row in range(index(slot * BINS + 1), index((slot + 1) * BINS)):
                for group_index in range(group_size):
                    cumulative[row, group_index] = cumulative[row - index(1), group_index] + counts[group_index, row]
        for node in range(nodes):
            negative = cumulative[2 * node * BINS :].reshape(-1)
            positive = cumulative[(2 * node + 1) * BINS :].reshape(-1)
            negative_total = totals[2 * node]
            positive_total = totals[2 * node + 1]
            improved_count = 0
            for i in range(len(purity)):
                n = negative[i]
                p = positive[i]
                rest_n = max(negative_total - n, np.float32(0))
                rest_p = max(positive_total - p, np.float32(0))
                purity[i] = (p - n) ** 2 / (p + n + np.float32(TINY))
                purity[i] += (rest_p - rest_n) ** 2 / (rest_p + rest_n + np.float32(TINY))
                improved_count += purity[i] > best[node]
            for i in range(len(purity) if improved_count else 0):
                if purity[i] > best[node] and i % group_size < size:
                    best[node] = purity[i]
                    features[node] = start + i % group_size
                    cuts[node] = i // group_size
    return features, cuts
