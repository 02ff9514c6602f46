"""The CPU kernel of `features.hog`: resampling, gradients, votes and normalisation in one pass.

An image is processed in strips, row by row, so that all intermediate data stays in the cache, and rows that are not
needed are skipped. Each lane holds one pixel or one cell. The workspace is rows of PITCH floats, addressed by offset.
Lanes beyond the end of a row hold stale values, which never reach a result.

An output cell has 32 float32, or 16 whose bits are the 32 features in fixed point.
"""

import numpy as np

from adaptdet.kernels.simd import (
    LANES,
    absolute,
    deinterleave,
    inline,
    kernel,
    load,
    make_loader,
    minimum,
    pack_int16,
    permute_lanes,
    prefetch,
    select_if_equal,
    select_if_greater,
    splat,
    square_root,
    store,
    store_integers,
)

f32 = np.float32
load_four = make_loader(4)

CELL_SIZES = (2, 4, 8)
CHANNELS = 32
BINS = 18
TAPS = 4
UNIT = 2**13  # A feature of 1, in fixed point
PADDING = np.array([0] * 31 + [1], f32)
FIXED_PADDING = (UNIT * PADDING).astype(np.int16).view(f32)
_FAR_WEIGHTS = (np.arange(8) + 0.5) / np.array(CELL_SIZES)[:, None]
# By cell size, and a pixel's row and column between the cells' centres: left above, left below, right above and so on.
VOTE_WEIGHTS = np.einsum("syv,sxh->syxhv", *[np.stack([1 - _FAR_WEIGHTS, _FAR_WEIGHTS], 2)] * 2, order="C").astype(f32)
STRIP = 240  # Pixels. With the cells on either side that normalise it, it fills whole vectors of cells.
MARGIN = 4  # Gradients start this many pixels left of a strip, and colours one more.
PITCH = 19 * LANES

# Shared by all cell sizes. Rings of rows are indexed by the row's number modulo their length.
TAP_WEIGHTS = 0  # Each tap's weights across
RESAMPLED = TAP_WEIGHTS + TAPS * PITCH  # A ring of the source's rows, resampled across: 3 colours each
COLOURS = RESAMPLED + 3 * TAPS * PITCH  # A ring of 3 finished rows
MAGNITUDES = COLOURS + 9 * PITCH
TILE = MAGNITUDES + PITCH  # A vector of cells for each channel, twice
# For each cell size.
VOTES = 0  # For each bin, the votes cast in this band
CARRIED = VOTES + BINS * PITCH  # For each bin, what the band before gave to the row of cells above this one
CELL_PITCH = 9 * LANES
HISTOGRAMS = CARRIED + BINS * CELL_PITCH  # A ring of 2 rows of cells, with a row for each bin
ENERGIES = HISTOGRAMS + 2 * BINS * CELL_PITCH  # A ring of 2
NORMS = ENERGIES + 2 * CELL_PITCH  # Likewise
SCRATCH = max(TILE + 2 * CHANNELS * LANES, NORMS + 2 * CELL_PITCH)


@kernel
def prepare_output(rectangles: np.ndarray, cell: int, top: int, left: int, needed: np.ndarray, out: np.ndarray) -> None:
    """Mark the inner rows that the rectangles touch in `needed[strip]`, and fill the padding of their rows in `out`."""
    height, width, words = out.shape
    padding = PADDING if words == CHANNELS else FIXED_PADDING
    rows = height - 2 * top
    columns = width - 2 * left
    is_row_used = np.zeros(height, np.bool_)
    for n in range(len(rectangles)):
        y0 = rectangles[n, 0]
        x0 = rectangles[n, 1]
        y1 = rectangles[n, 2]
        x1 = rectangles[n, 3]
        is_row_used[max(y0, 0) : max(y1, 0)] = True
        x0 = max(x0 - left, 0)
        x1 = min(x1 - left, columns)
        if x0 < x1:
            for strip in range(x0 * cell // STRIP, (x1 - 1) * cell // STRIP + 1):
                needed[strip, max(y0 - top, 0) : max(min(y1 - top, rows), 0)] = True
    for y in range(height):
        inner = columns if top <= y < top + rows else 0
        for x in range(width - inner if is_row_used[y] else 0):
            index = (y * width + x + inner * (x >= left)) * words
            for word in range(0, words, LANES):
                store(out, index + word, load(padding, word))


@kernel
def compute_hog(
    image: np.ndarray,
    first_rows: np.ndarray,
    row_weights: np.ndarray,
    first_columns: np.ndarray,
    column_weights: np.ndarray,
    cells: np.ndarray,
    top: int,
    left: int,
    needed: np.ndarray,
    scratch: np.ndarray,
    outputs: tuple[np.ndarray, ...],
) -> None:
    """For each of the `cells`, the `needed` part of the HOG of a (3, H, W) image that is enlarged on the way."""
    height = len(first_rows)
    width = len(first_columns)
    work = scratch[-1]
    lanes = np.zeros(PITCH, np.int32)
    starts = np.zeros(PITCH // LANES, np.int64)
    bins = np.zeros(PITCH, np.int32)  # Of one row's pixels, as offsets into VOTES
    bands = np.zeros((len(cells), needed.shape[2]), np.bool_)
    image_tail = np.zeros(2 * PITCH, f32)  # The image's last values, with room for a vector to run past them.
    for distance in range(1, min(PITCH, image.size) + 1):
        image_tail[PITCH - distance] = image.reshape(-1)[image.size - distance]
    scratch[:] = 0
    for strip in range(needed.shape[1]):
        if not _mark_bands(needed[:, strip], bands):
            continue
        origin = strip * STRIP - MARGIN
        span = min(STRIP, width - strip * STRIP) + 26
        offset = _plan_columns(first_columns, column_weights, origin - 1, lanes, starts, work)
        prefetch_span = starts[(span - 1) // LANES] + 2 * LANES
        next_source_row = 0
        next_colour_row = 0
        for y in range(height + 8):
            is_needed = False
            for size, cell in enumerate(cells):
                band = (y + cell // 2) >> _compute_log2(cell)
                is_needed |= band < bands.shape[1] and bands[size, band]
            if not is_needed:
                continue
            row = min(max(y, 1), height - 2)  # A grid that rounds up reaches past the image, where gradients repeat.
            for new_row in range(max(next_colour_row, row - 1), row + 2):
                for source in range(max(next_source_row, first_rows[new_row]), first_rows[new_row] + TAPS):
                    for colour in range(3):
                        start = (colour * image.shape[1] + min(source, image.shape[1] - 1)) * image.shape[2] + offset
                        target = RESAMPLED + (source % TAPS * 3 + colour) * PITCH
                        for x in range(0, prefetch_span, LANES):  # Rows are too short for the hardware prefetcher.
                            prefetch(image, start + 2 * image.shape[2] + x)
                        if start + PITCH <= image.size:
                            _resample_horizontally(image, start, lanes, starts, span, work, target)
                        else:
                            _resample_horizontally(
                                image_tail, start + PITCH - image.size, lanes, starts, span, work, target
                            )
                next_source_row = first_rows[new_row] + TAPS
                next_colour_row = new_row + 1
                _resample_vertically(first_rows[new_row], row_weights, new_row, span, work)
            _compute_votes(row, span, width - 2 - origin, work, bins)
            for size, cell in enumerate(cells):
                band = (y + cell // 2) >> _compute_log2(cell)
                if band >= bands.shape[1] or not bands[size, band]:
                    continue
                out = outputs[size]
                column = strip * STRIP // cell
                count = min(STRIP // cell, out.shape[1] - 2 * left - column)
                if 1 <= y <= _get_last_voting_pixel(height, cell):
                    last = min(
                        _get_last_voting_pixel(width, cell) - origin, MARGIN + (count + 3) * cell - cell // 2 - 1
                    )
                    _cast_votes(y, cell, 1 - origin, last, bins, scratch, size)
                if (y + cell // 2 + 1) & (cell - 1):
                    continue
                _finish_band(count + 2, band % 2, scratch, size)
                if band >= 3 and needed[size, strip, band - 3]:
                    index = ((top + band - 3) * out.shape[1] + left + column) * out.shape[2]
                    _normalise_cells(band % 2, count, scratch, size, out, index)


@inline
def _compute_log2(cell: int) -> int:
    return 1 + (cell > 2) + (cell > 4)


@inline
def _get_last_voting_pixel(side: int, cell: int) -> int:
    return ((side + cell // 2) & -cell) - 2


@kernel
def _mark_bands(needed: np.ndarray, bands: np.ndarray) -> bool:
    """A band is the pixel rows between two rows of cell centres. A cell depends on four."""
    bands[:] = False
    any_needed = False
    for size in range(len(needed)):
        for row in range(needed.shape[1]):
            if needed[size, row]:
                bands[size, row : row + 4] = True
                any_needed = True
    return any_needed


@kernel
def _plan_columns(
    first: np.ndarray, weights: np.ndarray, origin: int, lanes: np.ndarray, starts: np.ndarray, work: np.ndarray
) -> int:
    """Compute the input offsets and tap weights of each vector in a strip, and return the first source column."""
    last = len(first) - 1
    offset = first[min(max(origin, 0), last)]
    for x in range(PITCH - 2 * LANES):
        column = min(max(origin + x, 0), last)
        if x % LANES == 0:
            starts[x // LANES] = first[column] - offset
        lanes[x] = first[column] - offset - starts[x // LANES]
        for tap in range(TAPS):
            work[TAP_WEIGHTS + tap * PITCH + x] = weights[tap, column] if tap < len(weights) else 0
    return offset


@kernel
def _resample_horizontally(
    source: np.ndarray, start: int, lanes: np.ndarray, starts: np.ndarray, span: int, work: np.ndarray, target: int
) -> None:
    for x in range(0, span, LANES):
        value = splat(0)
        index = start + starts[np.uint64(x // LANES)]
        for tap in range(TAPS):
            value += permute_lanes(lanes, x, load(source, index + tap)) * load(work, TAP_WEIGHTS + tap * PITCH + x)
        store(work, target + x, value)


@kernel
def _resample_vertically(first: int, weights: np.ndarray, row: int, span: int, work: np.ndarray) -> None:
    taps = len(weights)
    w0 = weights[0, row]
    w1 = weights[1, row] if taps > 1 else f32(0)
    w2 = weights[2, row] if taps > 2 else f32(0)
    w3 = weights[3, row] if taps > 3 else f32(0)
    r0 = first % TAPS * 3 * PITCH
    r1 = (first + 1) % TAPS * 3 * PITCH
    r2 = (first + 2) % TAPS * 3 * PITCH
    r3 = (first + 3) % TAPS * 3 * PITCH
    for x in range(0, span, LANES):
        for colour in range(3):
            index = RESAMPLED + colour * PITCH + x
            value = load(work, index + r0) * w0 + load(work, index + r1) * w1 + load(work, index + r2) * w2
            store(work, COLOURS + (row % 3 * 3 + colour) * PITCH + x, value + load(work, index + r3) * w3)


@inline
def _compute_gradient(work: np.ndarray, above: int, here: int, below: int, index: int) -> tuple[np.ndarray, ...]:
    dx = load(work, here + index + 2) - load(work, here + index)
    dy = load(work, below + index + 1) - load(work, above + index + 1)
    return dx, dy, dx * dx + dy * dy


@kernel
def _compute_votes(row: int, span: int, last: int, work: np.ndarray, bins: np.ndarray) -> None:
    """Compute each pixel's magnitude and bin from its strongest colour channel. Columns past `last` repeat it."""
    above = (row + 2) % 3 * 3 * PITCH
    here = row % 3 * 3 * PITCH
    below = (row + 1) % 3 * 3 * PITCH
    for x in range(0, span, LANES):
        dx, dy, energy = _compute_gradient(work, above, here, below, COLOURS + x)
        for colour in range(1, 3):
            other_dx, other_dy, other = _compute_gradient(work, above, here, below, COLOURS + colour * PITCH + x)
            dx = select_if_greater(other, energy, other_dx, dx)
            dy = select_if_greater(other, energy, other_dy, dy)
            energy = select_if_greater(other, energy, other, energy)
        # The borders between neighbouring directions in the first quadrant, from their four-decimal sines and cosines.
        run = absolute(dx)
        rise = absolute(dy)
        step = select_if_greater(rise * 3008, run * 1737, 2, select_if_greater(rise * 3420, run * 603, 1, 0))
        step = select_if_greater(rise * 1188, run * 3264, 4, select_if_greater(rise * 2232, run * 2660, 3, step))
        upper = select_if_greater(0, dx, splat(9) - step, step)
        lower = select_if_greater(dx, 0, splat(18) - step, step + 9)
        direction = select_if_greater(0, dy, lower, upper)
        store(work, MAGNITUDES + x, square_root(energy))
        store_integers(bins, x, select_if_equal(direction, 18, 0, direction) * PITCH)
    for x in range(last + 1, min(last + 8, PITCH)):
        work[MAGNITUDES + x] = work[MAGNITUDES + last]
        bins[x] = bins[last]


@kernel
def _cast_votes(y: int, cell: int, first: int, last: int, bins: np.ndarray, scratch: np.ndarray, size: int) -> None:
    """Distribute the votes of one row's pixels, from column `first` to `last`, over the four nearest cells.

    A bin stores pairs, for a cell and the cell below it, so a pixel's four cells are contiguous.
    """
    shared = np.uint64(len(scratch) - 1)
    log = _compute_log2(cell)
    for phase in range(2 * cell):  # Pixels two cells apart have no store-to-load dependency.
        weights = load_four(
            VOTE_WEIGHTS, (((log - 1) * 8 + ((y + cell // 2) & (cell - 1))) * 8 + (phase & (cell - 1))) * 4
        )
        x = MARGIN - cell // 2 + phase
        index = size * SCRATCH + VOTES + 2 * (phase >> log)
        while x < first:
            x = x + 2 * cell
            index = index + 4
        while x <= last:
            base = index + bins[np.uint64(x)]
            store(scratch, base, load_four(scratch, base) + weights * scratch[shared, np.uint64(MAGNITUDES + x)])
            x = x + 2 * cell
            index = index + 4


@kernel
def _finish_band(count: int, ring_index: int, scratch: np.ndarray, size: int) -> None:
    """Store the `count` histograms that a band completes, with their energies and block norms."""
    base = size * SCRATCH
    histograms = base + HISTOGRAMS + ring_index * BINS * CELL_PITCH
    for bin_index in range(BINS):
        for x in range(0, count + 1, LANES):
            index = base + VOTES + bin_index * PITCH + 2 * x
            cell_index = bin_index * CELL_PITCH + x
            above, below = deinterleave(load(scratch, index), load(scratch, index + LANES))
            store(scratch, histograms + cell_index, above + load(scratch, base + CARRIED + cell_index))
            store(scratch, base + CARRIED + cell_index, below)
            store(scratch, index, splat(0))
            store(scratch, index + LANES, splat(0))
    histograms += 1  # The first is of the cell before the strip.
    energies = base + ENERGIES
    for x in range(0, count, LANES):
        energy = splat(0)
        for bin_index in range(BINS // 2):
            index = histograms + bin_index * CELL_PITCH + x
            unsigned = load(scratch, index) + load(scratch, index + BINS // 2 * CELL_PITCH)
            energy += unsigned * unsigned
        store(scratch, energies + ring_index * CELL_PITCH + x, energy)
    for x in range(0, count, LANES):
        above = energies + x
        below = energies + CELL_PITCH + x
        block = load(scratch, above) + load(scratch, above + 1) + load(scratch, below) + load(scratch, below + 1)
        store(scratch, base + NORMS + ring_index * CELL_PITCH + x, splat(1) / square_root(block + 1e-4))


@inline
def _clip_normalised(value: np.ndarray, norms: tuple) -> tuple[np.ndarray, ...]:
    a = minimum(value * norms[0], 0.2)
    b = minimum(value * norms[1], 0.2)
    c = minimum(value * norms[2], 0.2)
    d = minimum(value * norms[3], 0.2)
    return a, b, c, d, (a + b + (c + d)) * 0.5


@kernel
def _normalise_cells(ring_index: int, count: int, scratch: np.ndarray, size: int, out: np.ndarray, target: int) -> None:
    """Write the `count` cells of the row before the latest, whose blocks are now all known."""
    base = size * SCRATCH
    tile = (len(scratch) - 1) * SCRATCH + TILE
    above = base + NORMS + (1 - ring_index) * CELL_PITCH
    below = base + NORMS + ring_index * CELL_PITCH
    for x in range(0, count, LANES):
        norms = (
            load(scratch, below + x + 1),
            load(scratch, above + x + 1),
            load(scratch, below + x),
            load(scratch, above + x),
        )
        for word in range(0, out.shape[2] * LANES, LANES):
            prefetch(out, target + (out.shape[1] + x) * out.shape[2] + word)
        t0 = t1 = t2 = t3 = splat(0)
        for bin_index in range(BINS // 2):
            index = base + HISTOGRAMS + ((1 - ring_index) * BINS + bin_index) * CELL_PITCH + x + 2
            forward = load(scratch, index)
            backward = load(scratch, index + BINS // 2 * CELL_PITCH)
            forward_values = _clip_normalised(forward, norms)
            other = _clip_normalised(backward, norms)
            t0 = t0 + (forward_values[0] + other[0])
            t1 = t1 + (forward_values[1] + other[1])
            t2 = t2 + (forward_values[2] + other[2])
            t3 = t3 + (forward_values[3] + other[3])
            store(scratch, tile + bin_index * LANES, forward_values[4])
            store(scratch, tile + (BINS // 2 + bin_index) * LANES, other[4])
            store(scratch, tile + (BINS + bin_index) * LANES, _clip_normalised(forward + backward, norms)[4])
        store(scratch, tile + 27 * LANES, t0 * 0.2357)
        store(scratch, tile + 28 * LANES, t1 * 0.2357)
        store(scratch, tile + 29 * LANES, t2 * 0.2357)
        store(scratch, tile + 30 * LANES, t3 * 0.2357)
        words = out.shape[2]
        transposed = tile + CHANNELS * LANES
        for word in range(words if words < CHANNELS else 0):
            first = load(scratch, tile + 2 * word * LANES)
            second = load(scratch, tile + (2 * word + 1) * LANES)
            store(scratch, tile + word * LANES, pack_int16(first * UNIT + 0.5, second * UNIT + 0.5))
        # Two 4-way transposes make each cell's channels contiguous.
        _transpose_quarters(scratch, tile, words * LANES, scratch, transposed, words * LANES)
        _transpose_quarters(scratch, transposed, words * LANES, out, target + x * words, (count - x) * words)


@inline
def _transpose_quarters(source: np.ndarray, start: int, size: int, out: np.ndarray, target: int, capacity: int) -> None:
    quarter = size // 4
    for index in range(0, quarter, LANES):
        even, odd = deinterleave(load(source, start + 4 * index), load(source, start + 4 * index + LANES))
        next_even, next_odd = deinterleave(
            load(source, start + 4 * index + 2 * LANES), load(source, start + 4 * index + 3 * LANES)
        )
        first, third = deinterleave(even, next_even)
        second, fourth = deinterleave(odd, next_odd)
        if index < capacity:
            store(out, target + index, first)
        if index + quarter < capacity:
            store(out, target + index + quarter, second)
        if index + 2 * quarter < capacity:
            store(out, target + index + 2 * quarter, third)
        if index + 3 * quarter < capacity:
            store(out, target + index + 3 * quarter, fourth)
