"""The CPU kernels of `detectors.dpm.scoring`. Features and filters are int16, with 32 channels, last.

Against float32, that halves both the arithmetic and the memory, and moves a score by a few ten-thousandths.
"""

from typing import NamedTuple

import numpy as np

from adaptdet.kernels.dispatch import allocate_aligned
from adaptdet.kernels.hog import UNIT
from adaptdet.kernels.simd import (
    LANES,
    REGISTER,
    add_products,
    inline,
    kernel,
    load,
    make_loader,
    maximum,
    reduce_max,
    reduce_sum,
    select_if_greater,
    splat,
)

f32 = np.float32
load_sums = make_loader(REGISTER)
load_factors = make_loader(2 * REGISTER)

CELL = 32
TILE_ROWS = 2
TILE_COLUMNS = 4
LANE_NUMBERS = np.arange(LANES, dtype=f32)
ZEROS = np.zeros(LANES, np.int32)
RANK_STEP = 0.04  # Windows are visited in buckets of root score of this width.
RANKS = 256  # The number of buckets. The last holds all lower scores.
COARSE_MAX_SHIFT = 2  # The coarse pass lets parts move only this far.
COARSE_SCORE_SLACK = 0.25  # It drops windows that score this far below the floor.


class Filters(NamedTuple):
    """Filters in fixed point."""

    weights: np.ndarray  # (F, rows, columns, 32) int16
    step: f32  # The score for which 1 stands, in a sum of their products with features


def to_fixed_point(filters: np.ndarray) -> Filters:
    """Quantise (F, rows, columns, 32) filters at the finest step at which no sum of four channels overflows."""
    magnitudes = np.abs(filters)
    max_sum = 4 * UNIT * magnitudes.sum((1, 2)).max(initial=0)
    step = max(magnitudes.max(initial=1e-9) / 32_000, max_sum / 2e9)
    weights = allocate_aligned(*filters.shape[:3], CELL // 2).view(np.int16)
    weights[:] = np.rint(filters / step)
    return Filters(weights, f32(step / UNIT))


@inline
def _correlate_tile(
    features: np.ndarray, a: int, b: int, filters: np.ndarray, filter_a: int, filter_b: int, rows: int, columns: int
) -> tuple[tuple[f32, ...], tuple[f32, ...]]:
    """Return two filters' responses at four neighbouring cells each. Eight sums saturate the multipliers."""
    a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = load_sums(ZEROS, 0)
    for row in range(rows):
        for k in range(0, columns * CELL, 2 * REGISTER):
            offset = row * features.shape[1] * CELL + k
            weight = row * columns * CELL + k
            weight_a = load_factors(filters, filter_a + weight)
            weight_b = load_factors(filters, filter_b + weight)
            a0 = add_products(a0, weight_a, load_factors(features, a + offset))
            a1 = add_products(a1, weight_a, load_factors(features, a + offset + CELL))
            a2 = add_products(a2, weight_a, load_factors(features, a + offset + 2 * CELL))
            a3 = add_products(a3, weight_a, load_factors(features, a + offset + 3 * CELL))
            b0 = add_products(b0, weight_b, load_factors(features, b + offset))
            b1 = add_products(b1, weight_b, load_factors(features, b + offset + CELL))
            b2 = add_products(b2, weight_b, load_factors(features, b + offset + 2 * CELL))
            b3 = add_products(b3, weight_b, load_factors(features, b + offset + 3 * CELL))
    return (reduce_sum(a0), reduce_sum(a1), reduce_sum(a2), reduce_sum(a3)), (
        reduce_sum(b0),
        reduce_sum(b1),
        reduce_sum(b2),
        reduce_sum(b3),
    )


@kernel
def correlate_pair(
    features: np.ndarray, pair: np.ndarray, step: f32, top: int, left: int, bias: f32, mask: np.ndarray, out: np.ndarray
) -> None:
    """`out[f, y, x]` is the bias plus filter f's response with its corner at (top + y, left + x); -inf off the mask."""
    _, rows, columns, _ = pair.shape
    height, width = mask.shape
    out[:] = -np.inf
    for y in range(height):
        x = 0
        while x < width:
            if not mask[y, x]:
                x += 1
                continue
            start = min(x, features.shape[1] - columns - TILE_COLUMNS + 1 - left)
            offset = ((top + y) * features.shape[1] + left + start) * CELL
            first, second = _correlate_tile(features, offset, offset, pair, 0, rows * columns * CELL, rows, columns)
            for i in range(TILE_COLUMNS):
                if x <= start + i < width and mask[y, start + i]:
                    out[0, y, start + i] = step * first[i] + bias
                    out[1, y, start + i] = step * second[i] + bias
            x += TILE_COLUMNS


@kernel
def _compute_response_tile(
    features: np.ndarray, filters: np.ndarray, step: f32, filter_index: int, y: int, x: int, out: np.ndarray
) -> None:
    """Compute the tile of one part's responses that starts at (y, x)."""
    _, rows, columns, _ = filters.shape
    y = min(y, features.shape[0] - rows + 1 - TILE_ROWS)
    x = min(x, features.shape[1] - columns + 1 - TILE_COLUMNS)
    offset = (y * features.shape[1] + x) * CELL
    weights = filter_index * rows * columns * CELL
    upper, lower = _correlate_tile(
        features, offset, offset + features.shape[1] * CELL, filters, weights, weights, rows, columns
    )
    for i in range(TILE_COLUMNS):
        out[filter_index, y, x + i] = step * upper[i]
        out[filter_index, y + 1, x + i] = step * lower[i]


@kernel
def _sort_by_root_score(roots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A counting sort of the windows that are not -inf: their flat indices, and where each rank ends."""
    scores = roots.ravel()
    best = f32(-np.inf)
    for score in scores:
        best = max(best, score)
    ranks = np.empty(len(scores), np.uint16)
    slots = np.zeros(RANKS + 2, np.int64)
    for i, score in enumerate(scores):
        ranks[i] = min((best - score) * f32(1 / RANK_STEP), f32(RANKS - 1)) if score > -np.inf else f32(RANKS)
    for rank in ranks:
        slots[rank + 1] += 1
    slots = np.cumsum(slots)
    order = np.empty(len(scores), np.int32)
    for i, rank in enumerate(ranks):
        order[slots[rank]] = i
        slots[rank] += 1
    return order, slots[:RANKS]


@kernel
def _score_parts(
    features: np.ndarray,
    filters: np.ndarray,
    step: f32,
    anchors: np.ndarray,
    costs: np.ndarray,
    responses: np.ndarray,
    is_computed: np.ndarray,
    window: tuple[int, int, int],
    max_shift: int,
) -> f32:
    """Return the parts' score for a window, with shifts up to `max_shift`. Rows of `costs` are padded by a vector."""
    height = features.shape[0] - filters.shape[1] + 1
    width = features.shape[1] - filters.shape[2] + 1
    parts = len(filters) // 2
    pitch = responses.shape[2]
    zero_shift = (costs.shape[2] - LANES) // 2
    score = f32(0)
    for filter_index in range(np.uint64(window[0] * parts), np.uint64((window[0] + 1) * parts)):
        y = 2 * window[1] + anchors[filter_index, 0]
        x = 2 * window[2] + anchors[filter_index, 1]
        filter_number = np.int64(filter_index)
        if not (0 <= y < height and 0 <= x < width):
            return f32(-np.inf)
        y0 = max(y - max_shift, 0)
        y1 = min(y + max_shift, height - 1)
        x0 = max(x - max_shift, 0)
        x1 = min(x + max_shift, width - 1)
        for tile_y in range(y0 // TILE_ROWS, y1 // TILE_ROWS + 1):
            for tile_x in range(x0 // TILE_COLUMNS, x1 // TILE_COLUMNS + 1):
                if not is_computed[filter_index, np.uint64(tile_y), np.uint64(tile_x)]:
                    is_computed[filter_index, np.uint64(tile_y), np.uint64(tile_x)] = True
                    _compute_response_tile(
                        features, filters, step, filter_number, tile_y * TILE_ROWS, tile_x * TILE_COLUMNS, responses
                    )
        best = splat(-np.inf)
        for target_y in range(y0, y1 + 1):
            line = load(responses, (filter_number * responses.shape[1] + target_y) * pitch + x0)
            best = maximum(line - costs[filter_index, 0, np.uint64(zero_shift + target_y - y)], best)
        best -= load(costs, (2 * filter_number + 1) * costs.shape[2] + zero_shift + x0 - x)
        score += reduce_max(select_if_greater(load(LANE_NUMBERS, 0), x1 - x0, -np.inf, best))
    return score


@kernel
def _find_best_shift(
    responses: np.ndarray, costs: np.ndarray, filter_index: int, y: int, x: int, height: int, width: int
) -> tuple[int, int]:
    """Return a part's best shift, after `_score_parts` has computed its responses."""
    max_shift = costs.shape[2] // 2
    best = f32(-np.inf)
    shift = (0, 0)
    for target_y in range(max(y - max_shift, 0), min(y + max_shift + 1, height)):
        for target_x in range(max(x - max_shift, 0), min(x + max_shift + 1, width)):
            value = (
                responses[filter_index, np.uint64(target_y), np.uint64(target_x)]
                - costs[filter_index, 0, np.uint64(max_shift + target_y - y)]
            )
            value -= costs[filter_index, 1, np.uint64(max_shift + target_x - x)]
            if value > best:
                best = value
                shift = target_y - y, target_x - x
    return shift


@kernel
def place_parts(
    roots: np.ndarray,
    features: np.ndarray,
    filters: np.ndarray,
    step: f32,
    anchors: np.ndarray,
    costs: np.ndarray,
    floor: float,
    max_misses: int,
    responses: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the locations (two zeros, then an index into `roots`), scores and part shifts of windows above `floor`.

    Both sides' parts share the first axis of `filters`, `anchors` and `costs`. A part's responses are computed only
    around the visited windows, and cached in `responses`, whose rows are padded by a vector. The search stops after
    `max_misses` windows without a hit, or never if that is 0.
    """
    parts = len(filters) // 2
    height, width, _ = features.shape
    is_computed = np.zeros((2 * parts, height // TILE_ROWS + 1, width // TILE_COLUMNS + 1), np.bool_)
    padded_costs = np.zeros((2 * parts, 2, costs.shape[2] + LANES), f32)
    for filter_index, axis, shift in np.ndindex(costs.shape):
        padded_costs[filter_index, axis, shift] = costs[filter_index, axis, shift]
    order, rank_ends = _sort_by_root_score(roots)
    _, rows, columns = roots.shape
    windows = np.empty((roots.size, 3), np.int32)
    scores = np.empty(roots.size, f32)
    hit_count = miss_count = start = 0
    for end in rank_ends:
        previous_hit_count = hit_count
        for n in range(start, end):
            window = order[n] // (rows * columns), order[n] // columns % rows, order[n] % columns
            for max_shift in (COARSE_MAX_SHIFT, costs.shape[2] // 2):
                part_score = _score_parts(
                    features, filters, step, anchors, padded_costs, responses, is_computed, window, max_shift
                )
                score = roots[window] + part_score
                if max_misses and score < floor - COARSE_SCORE_SLACK:
                    break
            if score > floor:
                windows[hit_count, 0], windows[hit_count, 1], windows[hit_count, 2] = window
                scores[hit_count] = score
                hit_count += 1
        miss_count = 0 if hit_count > previous_hit_count else miss_count + end - start
        start = end
        if 0 < max_misses <= miss_count:
            break

    locations = np.zeros((hit_count, 5), np.int64)
    shifts = np.empty((hit_count, parts, 2), np.int64)
    limits = height - filters.shape[1] + 1, width - filters.shape[2] + 1
    for n in range(hit_count):
        locations[n, 2] = windows[n, 0]
        locations[n, 3] = windows[n, 1]
        locations[n, 4] = windows[n, 2]
        for part in range(parts):
            filter_index = locations[n, 2] * parts + part
            y = 2 * locations[n, 3] + anchors[filter_index, 0]
            x = 2 * locations[n, 4] + anchors[filter_index, 1]
            shifts[n, part, 0], shifts[n, part, 1] = _find_best_shift(responses, costs, filter_index, y, x, *limits)
    return locations, scores[:hit_count].copy(), shifts
