"""Boosted trees of granule comparisons, grouped into the layers of a cascade."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from adaptdet.kernels import cascade as kernel
from adaptdet.kernels.dispatch import can_use_cpu_kernel, can_use_triton
from adaptdet.transfer import upload

MAX_DEPTH = 7  # Node indices fit a byte.
NO_FLOOR = -1e9
MIN_PRUNING_TREES = 30  # Neighbours prune a window only after this many trees.
STAGE_ENDS = (12, 120)  # The definition drops rejected windows only after at most this many trees.
MAX_WALKS = 2**25  # Trees times windows that the definition walks at once, unless its first stage has more.


@dataclass(frozen=True, eq=False)
class Layers:
    """T complete binary trees in L layers. A window's sum accumulates from layer to layer.

    Node n tests whether granule `first` exceeds granule `second` by more than `cuts`, and leads to node 2n + 2 if
    so and 2n + 1 if not. A window is rejected as soon as its sum at the end of a layer is under that layer's floor.
    """

    first: Tensor  # (T, nodes) int32 granule indices within the window
    second: Tensor  # (T, nodes) int32
    cuts: Tensor  # (T, nodes) int16
    leaves: Tensor  # (T, nodes + 1) float32
    ends: Tensor  # (L,) int64, the number of trees up to the end of each layer
    floors: Tensor  # (L,) float32

    @classmethod
    def from_trees(cls, first: Tensor, second: Tensor, cuts: Tensor, leaves: Tensor, count: int = 1) -> "Layers":
        """Group trees into `count` layers that reject nothing. Sizes grow geometrically, as fewer windows remain."""
        tree_count = len(cuts)
        count = min(count, tree_count)
        extra_count = tree_count - count
        growth = (min(4, extra_count) / max(extra_count, 1)) ** torch.linspace(1, 0, count, dtype=torch.float64)
        ends = (extra_count * growth).round().long() + torch.arange(1, count + 1)
        ends[-1] = tree_count
        floors = leaves.new_full((count,), NO_FLOOR)
        return cls(first.int(), second.int(), cuts.short(), leaves.float(), upload(ends, cuts.device), floors.float())

    @classmethod
    def cat(cls, parts: Sequence["Layers"]) -> "Layers":
        """Concatenate `parts` into one cascade, with every tree as deep as the deepest."""
        depth = max(part.depth for part in parts)
        parts = [part.with_depth(depth) for part in parts]
        columns = {name: torch.cat([vars(part)[name] for part in parts]) for name in vars(parts[0])}
        return cls(**columns | {"ends": torch.cat([part.sizes for part in parts]).cumsum(0)})

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, selection: Tensor | slice) -> "Layers":
        """Return the layers that a mask, indices or a slice select."""
        layer_mask = torch.zeros_like(self.ends, dtype=torch.bool)
        layer_mask[selection] = True
        tree_mask = layer_mask.repeat_interleave(self.sizes)
        first, second, cuts, leaves = (
            column[tree_mask] for column in (self.first, self.second, self.cuts, self.leaves)
        )
        return Layers(first, second, cuts, leaves, self.sizes[layer_mask].cumsum(0), self.floors[layer_mask])

    @property
    def depth(self) -> int:
        return self.cuts.shape[1].bit_length()

    @property
    def sizes(self) -> Tensor:
        return self.ends.diff(prepend=self.ends.new_zeros(1))

    def to(self, device: torch.device | str) -> "Layers":
        """Return a copy on `device`."""
        return Layers(**{name: tensor.to(device) for name, tensor in vars(self).items()})

    def with_weights(self, weights: Tensor) -> "Layers":
        """Return a copy in which each layer's output is multiplied by its entry in (L,) `weights`."""
        return replace(self, leaves=self.leaves * weights.repeat_interleave(self.sizes)[:, None])

    def with_depth(self, depth: int) -> "Layers":
        """Return the same function as trees of a greater `depth`."""
        padding = (0, 2**depth - 2**self.depth)
        first, second, cuts = (
            torch.nn.functional.pad(nodes, padding) for nodes in (self.first, self.second, self.cuts)
        )
        leaves = self.leaves.repeat_interleave(2 ** (depth - self.depth), 1)
        return Layers(first, second, cuts, leaves, self.ends, self.floors)

    def find_leaf_indices(self, windows: Tensor) -> Tensor:
        """Return (T, N) the leaf of each tree that each of (granules, N) `windows` reaches."""
        tree_count, leaf_count = self.leaves.shape
        indices = torch.arange(leaf_count, device=windows.device).float().repeat(tree_count, 1)
        return replace(self, leaves=indices, ends=torch.arange(1, tree_count + 1)).compute_outputs(windows).long()

    def compute_outputs(self, windows: Tensor) -> Tensor:
        """Return (L, N) what each layer adds to the sums of (granules, N) `windows`. Differentiable in the leaves."""
        count = windows.shape[1]
        if not count or not len(self):
            return self.leaves.new_zeros(len(self), count)
        granules = windows.flatten()
        addressed = replace(self, first=self.first.long() * count, second=self.second.long() * count)
        if can_use_cpu_kernel(self.leaves):
            outputs = kernel.compute_layer_outputs(granules.numpy(), count, addressed._to_arrays(), self.ends.numpy())
            return torch.from_numpy(outputs)
        positions = torch.arange(count, device=windows.device)
        return torch.stack(addressed._sum_layers(granules, positions, [0, *self.ends.tolist()], MAX_WALKS))

    def scan_windows(
        self, granules: Tensor, offsets: Tensor, is_valid: Tensor, rivals: int = 0, width: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Return the ascending positions in the flat `granules` of the windows that pass every layer, and their sums.

        Args:
            offsets: from a window's position to each of its granules.
            is_valid: a mask of the positions to scan.
            rivals: a person triggers a cluster of windows, of which NMS will keep one. So between layers, from
                `MIN_PRUNING_TREES` on, a window is pruned if this many of its eight neighbours have greater sums.
            width: the length of a row of positions, which defines the neighbours.
        """
        if can_use_cpu_kernel(self.leaves):
            windows = granules.numpy(), offsets.numpy(), is_valid.numpy()
            layers = self._to_arrays(), self.ends.numpy(), self.floors.numpy()
            positions, sums = kernel.scan_windows(*windows, *layers, rivals, MIN_PRUNING_TREES, width)
            return torch.from_numpy(positions), torch.from_numpy(sums)
        ends = self.ends.tolist()
        layer_rivals = [rivals if start >= MIN_PRUNING_TREES else 0 for start in [0, *ends]]
        addressed = replace(self, first=offsets[self.first], second=offsets[self.second])
        if can_use_triton(self.leaves):
            from adaptdet.kernels.cuda import trees as cuda

            trees = addressed.first, addressed.second, self.cuts, self.leaves
            return cuda.scan_windows(granules, trees, ends, self.floors, is_valid, layer_rivals, width)
        return addressed._scan_in_stages(granules, is_valid, ends, layer_rivals, width)

    def _scan_in_stages(
        self, granules: Tensor, is_valid: Tensor, ends: list[int], layer_rivals: list[int], width: int
    ) -> tuple[Tensor, Tensor]:
        """The definition of `scan_windows`, with offsets in `first` and `second`. Each stage waits for a GPU once."""
        positions = torch.arange(len(is_valid), device=is_valid.device)
        sums = self.leaves.new_zeros(len(is_valid)).where(is_valid, -torch.inf)
        max_walks = max(MAX_WALKS, STAGE_ENDS[0] * len(is_valid))
        for start, stop in pairwise(sorted({0, *(max(bisect_right(ends, end), 1) for end in STAGE_ENDS), len(ends)})):
            outputs = self._sum_layers(granules, positions, [0, *ends][start : stop + 1], max_walks)
            neighbours = _find_neighbours(positions, width) if any(layer_rivals[start:stop]) else None
            for layer, output in enumerate(outputs, start):
                if layer_rivals[layer]:
                    sums = sums.where((sums[neighbours] > sums[:, None]).sum(1) < layer_rivals[layer], -torch.inf)
                sums = sums + output
                sums = sums.where(sums >= self.floors[layer], -torch.inf)
            survivors = (sums > -torch.inf).nonzero()[:, 0]
            positions = positions[survivors]
            sums = sums[survivors]
        return positions, sums

    def _sum_layers(self, granules: Tensor, positions: Tensor, bounds: list[int], max_walks: int) -> list[Tensor]:
        """Return each layer's (N,) output between the tree indices `bounds`, with offsets in `first` and `second`."""
        first, second, cuts, leaves = (
            column[bounds[0] : bounds[-1]] for column in (self.first, self.second, self.cuts, self.leaves)
        )
        pieces = []
        for chunk in positions.split(max(max_walks // len(cuts), 1)):
            nodes = chunk.new_zeros(len(cuts), len(chunk))
            for _ in range(self.depth):
                difference = (
                    granules[chunk + first.gather(1, nodes)].short() - granules[chunk + second.gather(1, nodes)]
                )
                nodes = 2 * nodes + 1 + (difference > cuts.gather(1, nodes))
            pieces.append(leaves.gather(1, nodes - cuts.shape[1]))
        sizes = [stop - start for start, stop in pairwise(bounds)]
        return [outputs.sum(0) for outputs in torch.cat(pieces, 1).split(sizes)]

    def _to_arrays(self) -> kernel.Trees:
        arrays = (
            np.ascontiguousarray(column.detach().numpy())
            for column in (self.first, self.second, self.cuts, self.leaves)
        )
        return kernel.Trees._make((*arrays, tuple(range(self.depth))))


def _find_neighbours(positions: Tensor, width: int) -> Tensor:
    """Return (N, 9) the indices of the windows around each ascending position, or the window's own where none is."""
    steps = [row * width + column for row in (-1, 0, 1) for column in (-1, 0, 1)]
    nearby = positions[:, None] + upload(steps, positions.device)
    indices = torch.searchsorted(positions, nearby).clamp(max=len(positions) - 1)
    return indices.where(positions[indices] == nearby, indices[:, 4:5])
