"""The CPU kernels of tree evaluation in `detectors.cascade.layers`.

A window is a position in a flat array of granules, and a tree's nodes hold offsets from that position. Testing every
node of a tree on a run of neighbouring windows with vectors costs as much as about six scalar traversals.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from adaptdet.kernels.channels import compiled

RUN_LENGTH = 32
WALK_BATCH_SIZE = 128  # Isolated windows that traverse a tree together
REJECTED = np.float32(-1e30)


class Trees(NamedTuple):
    """Contiguous arrays, a row for each tree."""

    first: np.ndarray  # Offsets
    second: np.ndarray
    cuts: np.ndarray  # int16
    leaves: np.ndarray  # float32
    levels: tuple[int, ...]  # An item for each level of a tree. A tuple's length is known when compiling.


@compiled
def compute_layer_outputs(granules: np.ndarray, count: int, trees: Trees, ends: np.ndarray) -> np.ndarray:
    """Return each layer's (L, count) output for the windows at positions 0 to `count`."""
    granules = _pad_to_run_length(granules, count)
    aligned_count = count - count % RUN_LENGTH
    outputs = np.zeros((len(ends), count), np.float32)
    last = np.empty(RUN_LENGTH, np.float32)
    last_start = max(count - RUN_LENGTH, 0)
    for layer in range(len(ends)):
        sums = outputs[layer]
        last[:] = 0
        for tree in range(ends[layer - 1] if layer else 0, ends[layer]):
            for start in range(0, aligned_count, RUN_LENGTH):
                _add_trees(granules, start, trees, tree, tree + 1, sums, start)
            _add_trees(granules, last_start, trees, tree, tree + 1, last, 0)
        sums[last_start:] = last[: count - last_start]
    return outputs


@compiled
def scan_windows(
    granules: np.ndarray,
    offsets: np.ndarray,
    valid_mask: np.ndarray,
    model: Trees,
    ends: np.ndarray,
    floors: np.ndarray,
    max_better_neighbours: int,
    first_pruning_tree: int,
    width: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions in `valid_mask` that pass every layer, and their sums. The nodes index `offsets`."""
    count = len(valid_mask)
    nodes = model.cuts.shape[1]
    granules = _pad_to_run_length(granules, count)
    padded_mask = _pad_to_run_length(valid_mask, count)
    first = np.empty(model.cuts.shape, np.int64)
    second = np.empty(model.cuts.shape, np.int64)
    trees = Trees(first, second, model.cuts, model.leaves, model.levels)
    positions = np.empty(count, np.int64)
    sums = np.empty(count, np.float32)
    survivor_count = 0
    for layer, stop in enumerate(ends):
        start = ends[layer - 1] if layer else 0
        for tree in range(start, stop):  # Most levels never need the offsets of the last layers.
            for node in range(nodes):
                first[tree, node] = offsets[np.uint32(model.first[tree, node])]
                second[tree, node] = offsets[np.uint32(model.second[tree, node])]
        if layer == 0:
            survivor_count = _scan_first_layer(granules, padded_mask, count, trees, stop, floors[0], positions, sums)
        else:
            if max_better_neighbours and start >= first_pruning_tree:
                survivor_count = _prune_by_neighbours(positions, sums, survivor_count, max_better_neighbours, width)
            _add_layer(granules, count, trees, start, stop, positions, sums, survivor_count)
            survivor_count = _keep_above(positions, sums, survivor_count, floors[layer])
        if not survivor_count:
            break
    return positions[:survivor_count].copy(), sums[:survivor_count].copy()


@compiled
def _scan_first_layer(
    granules: np.ndarray,
    padded_mask: np.ndarray,
    count: int,
    trees: Trees,
    stop: int,
    floor: float,
    positions: np.ndarray,
    sums: np.ndarray,
) -> int:
    run = np.empty(RUN_LENGTH, np.float32)
    survivor_count = 0
    for run_start in range(0, count, RUN_LENGTH):
        start = max(min(run_start, count - RUN_LENGTH), 0)  # The last run steps back, so as not to read past the end.
        valid_count = passed_count = 0
        for i in range(RUN_LENGTH):
            run[i] = 0
            valid_count += padded_mask[np.uint64(start + i)]
        if not valid_count:
            continue
        _add_trees(granules, start, trees, 0, stop, run, 0)
        for i in range(RUN_LENGTH):
            passed_count += run[i] >= floor
        for i in range(run_start - start, min(RUN_LENGTH, count - start) if passed_count else 0):
            positions[np.uint64(survivor_count)] = start + i
            sums[np.uint64(survivor_count)] = run[np.uint64(i)]
            survivor_count += (run[np.uint64(i)] >= floor) & padded_mask[np.uint64(start + i)]
    return survivor_count


@compiled
def _add_layer(
    granules: np.ndarray,
    count: int,
    trees: Trees,
    start: int,
    stop: int,
    positions: np.ndarray,
    sums: np.ndarray,
    survivor_count: int,
) -> None:
    """Add a layer's output: with vectors where enough windows share a run, and otherwise by traversal."""
    run = np.empty(RUN_LENGTH, np.float32)
    row = 0
    batch_size = 0
    min_run_windows = trees.cuts.shape[1] // len(trees.levels)
    rows = np.empty(WALK_BATCH_SIZE, np.int64)
    corners = np.empty(WALK_BATCH_SIZE, np.int64)
    outputs = np.empty(WALK_BATCH_SIZE, np.float32)
    while row < survivor_count:
        first = max(min(positions[row], count - RUN_LENGTH), 0)
        if row + min_run_windows <= survivor_count and positions[row + min_run_windows - 1] < first + RUN_LENGTH:
            run[:] = 0
            _add_trees(granules, first, trees, start, stop, run, 0)
            while row < survivor_count and positions[row] < first + RUN_LENGTH:
                sums[row] += run[positions[row] - first]
                row += 1
        else:
            rows[batch_size] = row
            corners[batch_size] = positions[row]
            row = row + 1
            batch_size = batch_size + 1
        if batch_size == WALK_BATCH_SIZE or row == survivor_count:
            _walk_trees(granules, corners[:batch_size], trees, start, stop, outputs)
            for i in range(batch_size):
                sums[rows[i]] += outputs[i]
            batch_size = 0


@compiled
def _walk_trees(
    granules: np.ndarray, positions: np.ndarray, trees: Trees, start: int, stop: int, sums: np.ndarray
) -> None:
    """Traverse each tree with a batch of windows, since one window's steps depend on each other."""
    firsts = trees.first
    seconds = trees.second
    cuts = trees.cuts
    leaves = trees.leaves
    nodes = np.empty(WALK_BATCH_SIZE, np.uint8)
    inner_node_count = np.uint64(cuts.shape[1])
    sums[:] = 0
    for tree in range(np.uint64(start), np.uint64(stop)):
        for level in range(len(trees.levels)):
            for i in range(np.uint64(len(positions))):
                node = np.uint64(nodes[i] if level else 0)
                first_index = np.uint64(positions[i] + firsts[tree, node])
                other = np.uint64(positions[i] + seconds[tree, node])
                nodes[i] = (
                    2 * np.int64(node) + 1 + (np.int64(granules[first_index]) - granules[other] > cuts[tree, node])
                )
        for i in range(np.uint64(len(positions))):
            sums[i] += leaves[tree, np.uint64(nodes[i]) - inner_node_count]


@compiled
def _keep_above(positions: np.ndarray, values: np.ndarray, survivor_count: int, floor: np.float32) -> int:
    kept_count = 0
    for row in range(survivor_count):
        passes = values[row] >= floor
        positions[np.uint64(kept_count)] = positions[row]
        values[np.uint64(kept_count)] = values[row]
        kept_count += passes
    return kept_count


@compiled
def _prune_by_neighbours(
    positions: np.ndarray, sums: np.ndarray, survivor_count: int, max_better_neighbours: int, width: int
) -> int:
    better_counts = np.zeros(survivor_count, np.uint8)
    for step in (-width, 0, width):
        neighbour = 0
        for row in range(survivor_count):
            while neighbour < survivor_count and positions[np.uint64(neighbour)] < positions[row] + step - 1:
                neighbour += 1
            for other in range(neighbour, min(neighbour + 3, survivor_count)):
                better_counts[row] += (positions[other] <= positions[row] + step + 1) & (sums[other] > sums[row])
    for row in range(survivor_count):
        sums[row] = REJECTED if better_counts[row] >= max_better_neighbours else sums[row]
    return _keep_above(positions, sums, survivor_count, REJECTED / np.float32(2))


@compiled
def _pad_to_run_length(values: np.ndarray, count: int) -> np.ndarray:
    return values if count >= RUN_LENGTH else np.concatenate((values, np.zeros(RUN_LENGTH, values.dtype)))


def _lower_add_trees(
    _: Any, granules: Any, position: Any, trees: Any, start: Any, stop: Any, sums: Any, sum_offset: Any
) -> Any:
    """Add the outputs of trees `start` to `stop` for the run of windows at `position` to `sums[sum_offset:]`."""
    nodes = 2 ** len(trees[4]) - 1
    byte_vector, short_vector, float_vector = (
        ir.VectorType(value_type, RUN_LENGTH) for value_type in (ir.IntType(8), ir.IntType(16), ir.FloatType())
    )

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def get_data_pointer(value_type: Any, array: Any) -> Any:
            return context.make_array(value_type)(context, builder, array).data

        def get_run_pointer(pointer: Any, offset: Any, vector: Any) -> Any:
            return builder.bitcast(builder.gep(pointer, [offset]), vector.as_pointer())

        def load_item(table: Any, row: Any, width: int, column: int) -> Any:
            return builder.load(builder.gep(table, [builder.add(builder.mul(row, row.type(width)), row.type(column))]))

        def broadcast(value: Any, vector: Any) -> Any:
            single = builder.insert_element(vector(ir.Undefined), value, ir.IntType(32)(0))
            return builder.shuffle_vector(single, single, ir.VectorType(ir.IntType(32), RUN_LENGTH)(None))

        def compute_output(tree: Any, node: int) -> Any:
            if node >= nodes:
                return broadcast(load_item(leaves, tree, nodes + 1, node - nodes), float_vector)
            runs = (
                get_run_pointer(window, load_item(table, tree, nodes, node), byte_vector) for table in (first, second)
            )
            a, b = (builder.zext(builder.load(run, align=1), short_vector) for run in runs)
            right = builder.icmp_signed(
                ">", builder.sub(a, b), broadcast(load_item(cuts, tree, nodes, node), short_vector)
            )
            return builder.select(right, compute_output(tree, 2 * node + 2), compute_output(tree, 2 * node + 1))

        first, second, cuts, leaves = (
            get_data_pointer(trees[n], builder.extract_value(arguments[2], n)) for n in range(4)
        )
        window = builder.gep(get_data_pointer(granules, arguments[0]), [arguments[1]])
        target = get_run_pointer(get_data_pointer(sums, arguments[5]), arguments[6], float_vector)
        total = cgutils.alloca_once_value(builder, builder.load(target, align=4))
        with cgutils.for_range(builder, arguments[4], arguments[3]) as loop:
            builder.store(builder.fadd(builder.load(total), compute_output(loop.index, 0)), total)
        builder.store(builder.load(total), target, align=4)

    return types.void(granules, types.intp, trees, types.intp, types.intp, sums, types.intp), generate_code


_add_trees: Any = intrinsic(_lower_add_trees)
