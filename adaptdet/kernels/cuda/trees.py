"""The twin of `Layers.scan_windows`: one launch for each layer, whose survivors stay on the device as a list."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from adaptdet.kernels.cuda.maps import compile_triton

MAX_PROGRAMS = 8192
WIDE_TILE = 1, 256  # Trees and windows in a step of an early layer, which has many windows...
DEEP_TILE = 8, 32  # ...and of a later one, which has many trees.
MIN_DEEP_TREES = 16


def scan_windows(
    granules: Tensor,
    trees: tuple[Tensor, Tensor, Tensor, Tensor],
    ends: list[int],
    floors: Tensor,
    is_valid: Tensor,
    rivals: list[int],
    width: int,
) -> tuple[Tensor, Tensor]:
    """Return the ascending positions of the windows that pass every layer, and their sums.

    Args:
        trees: the offsets into `granules` of each node's two granules, the nodes' cuts, and the leaves.
        rivals: for each layer, how many stronger neighbours prune a window before it; 0 for no pruning.
    """
    count = len(is_valid)
    stages = is_valid.short()  # For each window, 1 more than the layers that it has passed
    sums = floors.new_zeros(count), floors.new_empty(count)  # A layer reads one of each pair, and writes the other.
    positions = torch.arange(count, dtype=torch.int32, device=stages.device), stages.new_empty(count, dtype=torch.int32)
    counts = stages.new_zeros(len(ends) + 1, dtype=torch.int32)
    counts[:1] = count
    model = [tensor.contiguous() for tensor in (granules, *trees, floors)]
    depth = trees[2].shape[1].bit_length()
    with torch.cuda.device_of(granules):
        for layer, (start, stop) in enumerate(zip([0, *ends], ends, strict=False)):
            tile = DEEP_TILE if stop - start >= MIN_DEEP_TREES else WIDE_TILE
            grid = (min(triton.cdiv(count, tile[1]), MAX_PROGRAMS),)
            sizes = layer, start, stop, count, rivals[layer], width
            _scan_layer[grid](*model, *positions, *sums, counts, stages, *sizes, depth, *tile)
            positions = positions[::-1]
            sums = sums[::-1]
    survivors = (stages > len(ends)).nonzero()[:, 0]
    return survivors, sums[0][survivors]


@compile_triton
def _scan_layer(
    granules: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    cuts: tl.tensor,
    leaves: tl.tensor,
    floors: tl.tensor,
    positions: tl.tensor,
    next_positions: tl.tensor,
    sums: tl.tensor,
    next_sums: tl.tensor,
    counts: tl.tensor,
    stages: tl.tensor,
    layer: int,
    start: int,
    stop: int,
    position_count: int,
    rivals: int,
    width: int,
    DEPTH: tl.constexpr,
    TREES: tl.constexpr,
    WINDOWS: tl.constexpr,
) -> None:
    """Add one layer's trees to the listed windows, and list those that reach its floor.

    The order of the list varies from run to run, but no window's sum depends on it.
    """
    node_count: tl.constexpr = 2**DEPTH - 1
    count = tl.load(counts + layer)
    for block in range(tl.program_id(0) * WINDOWS, count, tl.num_programs(0) * WINDOWS):
        index = block + tl.arange(0, WINDOWS)
        position = tl.load(positions + index, index < count, 0)
        is_alive = (index < count) & (tl.load(stages + position) > layer)
        if tl.max(is_alive.to(tl.int32)) > 0:
            total = tl.load(sums + position)
            if rivals > 0:
                stronger_count = tl.zeros((WINDOWS,), tl.int32)
                for step in tl.static_range(9):
                    neighbour = position + (step // 3 - 1) * width + step % 3 - 1
                    is_present = (neighbour >= 0) & (neighbour < position_count)
                    is_present &= tl.load(stages + neighbour, is_present, 0) > layer
                    stronger_count += (tl.load(sums + neighbour, is_present, -float("inf")) > total).to(tl.int32)
                is_alive &= stronger_count < rivals
            corner = granules + position[None, :]
            outputs = tl.zeros((TREES, WINDOWS), tl.float32)
            for first_tree in range(start, stop, TREES):
                tree = first_tree + tl.arange(0, TREES)[:, None]
                is_walked = is_alive[None, :] & (tree < stop)
                tree = tl.minimum(tree, stop - 1)
                node = tl.zeros((TREES, WINDOWS), tl.int32)
                for _ in tl.static_range(DEPTH):
                    entry = tree * node_count + node
                    difference = tl.load(corner + tl.load(first + entry), is_walked, 0).to(tl.int32)
                    difference -= tl.load(corner + tl.load(second + entry), is_walked, 0).to(tl.int32)
                    node = 2 * node + 1 + (difference > tl.load(cuts + entry)).to(tl.int32)
                outputs += tl.load(leaves + tree * (node_count + 1) + node - node_count, is_walked, 0.0)
            total += tl.sum(outputs, 0)
            is_alive &= total >= tl.load(floors + layer)
            passed = is_alive.to(tl.int32)
            if tl.sum(passed) > 0:
                slot = tl.atomic_add(counts + layer + 1, tl.sum(passed), sem="relaxed") + tl.cumsum(passed, 0) - 1
                tl.store(next_positions + slot, position, is_alive)
                tl.store(next_sums + position, total, is_alive)
                tl.store(stages + position, tl.cast(layer + 2, tl.int16), is_alive)
