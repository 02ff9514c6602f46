"""A fast equivalent of OR-Tools' min-cost flow for track graphs: sparse assignment by shortest augmenting paths.

Rows are matched one at a time, and the matching stays optimal for the rows so far. A row may always stay unmatched at
its own cost, which bounds each search independently of the video's length.
"""

import numpy as np

from adaptdet.kernels.simd import inline, kernel

NONE = -1
INFINITY = np.iinfo(np.int64).max


@kernel
def solve_sparse_assignment(
    rows: np.ndarray, columns: np.ndarray, arc_costs: np.ndarray, unmatched_costs: np.ndarray
) -> np.ndarray:
    """Return the arc of each of N rows in the minimum-cost matching, or NONE where it pays `unmatched_costs`.

    Arcs lead from `rows` to `columns`, both under N, at int64 `arc_costs`. No column is used twice.
    """
    count = len(unmatched_costs)
    starts, arcs = _group_by_row(rows, count)
    heads = columns[arcs].astype(np.int32)
    costs = arc_costs[arcs]
    # The columns' negated dual variables, and their distances.
    potentials = np.zeros(count, np.int64)
    distance = np.full(count, INFINITY)
    matched_rows = np.full(count, NONE, np.int32)
    parent_slots = np.empty(count, np.int64)
    parent_rows = np.empty(count, np.int32)
    matched_slots = np.full(count, NONE)
    touched = np.empty(count, np.int32)
    keys = np.empty(len(arcs) + 1, np.int64)
    items = np.empty(len(arcs) + 1, np.int32)
    tied_columns = np.empty(count, np.int32)  # Columns as near as the last one taken. Ties are many, and need no heap.
    for source in range(count - 1, -1, -1):  # From the last frame back, searches are half as long.
        row = source
        base = 0
        size = 0
        touched_count = 0
        tied_count = 0
        current_distance = -INFINITY
        # The best way found to end: at a free column, or with none.
        shortest = INFINITY
        last_row = NONE
        last_slot = NONE
        while True:
            if base + unmatched_costs[row] < shortest:
                shortest = base + unmatched_costs[row]
                last_row = row
                last_slot = NONE
            for slot in range(starts[row], starts[row + 1]):
                column = heads[slot]
                length = base + costs[slot] + potentials[column]
                if length >= shortest or length >= distance[column]:
                    continue
                if matched_rows[column] == NONE:
                    shortest = length
                    last_row = row
                    last_slot = slot
                    continue
                if distance[column] == INFINITY:
                    touched[touched_count] = column
                    touched_count = touched_count + 1
                distance[column] = length
                parent_slots[column] = slot
                parent_rows[column] = row
                if length == current_distance:
                    tied_columns[tied_count] = column
                    tied_count = tied_count + 1
                else:
                    size = _push_heap(keys, items, size, length, column)
            if tied_count:
                column = tied_columns[tied_count - 1]
                tied_count = tied_count - 1
            else:
                while size and keys[0] > distance[items[0]]:
                    size = _pop_heap(keys, items, size)
                if not size:
                    break
                column = items[0]
                current_distance = keys[0]
                size = _pop_heap(keys, items, size)
            if current_distance >= shortest:
                break
            row = matched_rows[column]
            base = distance[column] - costs[matched_slots[row]] - potentials[column]

        for n in range(touched_count):
            column = touched[n]
            potentials[column] += max(shortest - distance[column], 0)
            distance[column] = INFINITY
        while True:
            released_slot = matched_slots[last_row]
            matched_slots[last_row] = last_slot
            if last_slot != NONE:
                matched_rows[heads[last_slot]] = last_row
            if last_row == source:
                break
            last_row = parent_rows[heads[released_slot]]
            last_slot = parent_slots[heads[released_slot]]
    for row in range(count):
        matched_slots[row] = NONE if matched_slots[row] == NONE else arcs[matched_slots[row]]
    return matched_slots


@kernel
def _group_by_row(rows: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Sort the arcs by row with a counting sort. Return each row's start offset, and the sorted arcs."""
    starts = np.zeros(count + 2, np.int64)
    arcs = np.empty(len(rows), np.int64)
    for row in rows:
        starts[row + 2] += 1
    starts = np.cumsum(starts)
    for arc, row in enumerate(rows):
        arcs[starts[row + 1]] = arc
        starts[row + 1] += 1
    return starts, arcs


@inline
def _push_heap(keys: np.ndarray, items: np.ndarray, size: int, key: int, item: int) -> int:
    index = size
    while index and keys[(index - 1) >> 1] > key:
        keys[index] = keys[(index - 1) >> 1]
        items[index] = items[(index - 1) >> 1]
        index = (index - 1) >> 1
    keys[index] = key
    items[index] = item
    return size + 1


@inline
def _pop_heap(keys: np.ndarray, items: np.ndarray, size: int) -> int:
    size = size - 1
    index = 0
    while 2 * index + 1 < size:
        child = 2 * index + 1
        child += child + 1 < size and keys[child + 1] < keys[child]
        if keys[child] >= keys[size]:
            break
        keys[index] = keys[child]
        items[index] = items[child]
        index = child
    keys[index] = keys[size]
    items[index] = items[size]
    return size
