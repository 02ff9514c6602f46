"""The CPU kernel of `features.channels.compute_granules`. Rows pass through ring buffers that fit the cache."""

import numpy as np
from numpy import float32 as f32

from adaptdet.jit import compile_kernel
from adaptdet.kernels.simd import (
    LANES,
    absolute,
    deinterleave,
    inline,
    load,
    load_pixels,
    maximum,
    minimum,
    select_if_greater,
    splat,
    square_root,
    store,
    store_integers,
    subroutine,
)

ORIENTATIONS = 6
CHANNELS = 4 + ORIENTATIONS
RGB_TO_XYZ = ((0.430574, 0.341550, 0.178325), (0.222015, 0.706655, 0.071330), (0.020183, 0.129553, 0.939180))
DARK = (6 / 29) ** 3
DARK_SLOPE = (29 / 3) ** 3
WHITE_U = 0.197833
WHITE_V = 0.468331
GREY_U = 88 / 270
GREY_V = 134 / 270
CONTRAST_FLOOR = 0.005
FLAT = 1e-14

# Channels become bytes as value * gain + zero. The gains clip only the most vivid colours and the sharpest edges.
MIDDLE = 128
GAINS = (688.0, 600.0, 600.0, 100.0, *(180.0,) * ORIENTATIONS)
ZEROS = (0.0, MIDDLE - 600 * GREY_U, MIDDLE - 600 * GREY_V, *(0.0,) * (1 + ORIENTATIONS))

CELL_SIZES = (1, 2, 4, 8)
_GAINS = np.array(GAINS, f32)
_ZEROS = np.array(ZEROS, f32)

compiled = compile_kernel(fastmath=True, error_model="numpy")


@compiled
def compute_granules(
    image: np.ndarray, cell: int, blur: bool, radius: int, sizes: int, padding: tuple[int, int, int]
) -> np.ndarray:
    """Compute the cascade's uint8 granule planes of one (H, W, 3) image, in one pass."""
    cells = _compute_cells(image, cell, blur, radius, padding)
    rows = (len(image) + padding[0] + padding[1]) // cell
    columns = (image.shape[1] + 2 * padding[2]) // cell
    planes = np.empty((CHANNELS * sizes + 1, rows, columns), np.uint8)
    for channel in range(CHANNELS):
        previous_plane = cells[channel, : rows * columns].reshape(rows, columns)
        for size in range(sizes):
            _double_granules(previous_plane, planes[size * CHANNELS + channel], 1 << size)
            previous_plane = planes[size * CHANNELS + channel]
    planes[-1] = MIDDLE
    return planes


@subroutine
def _compute_cells(image: np.ndarray, cell: int, blur: bool, radius: int, padding: tuple[int, int, int]) -> np.ndarray:
    """Compute the pooled channels. The workspace is rows of `pitch` floats with margins, addressed by offset."""
    above, below, side_padding = padding
    image_width = image.shape[1]
    height = len(image) + above + below
    width = image_width + 2 * side_padding
    rows = height // cell
    columns = width // cell
    last = height - 1
    ring = 4
    while ring < 2 * radius + 3:
        ring *= 2
    margin = (radius // LANES + 1) * LANES
    pitch = (width // (2 * LANES) * 2 + 5) * LANES + 2 * margin
    ring_mask = ring - 1
    work = np.zeros((5 * ring + 4 * 3 + 1 + CHANNELS + 1) * pitch, f32)
    colour = margin + -np.int64(work.ctypes.data) % 64 // 4
    magnitude = colour + 3 * ring * pitch
    orientation = magnitude + ring * pitch
    unblurred = magnitude + 2 * ring * pitch
    contrast = unblurred + 12 * pitch
    sums = unblurred + 13 * pitch
    cells = np.empty((CHANNELS, rows * columns + LANES), np.uint8)
    plane = rows * columns + LANES
    last_row = np.zeros(3 * (image_width + LANES), np.uint8)  # The last row, with room for a vector to run past it.
    for step in range(height + radius + 2):
        if step < height:
            row = min(max(step - above, 0), len(image) - 1)
            target = unblurred + (step & 3) * 3 * pitch if blur else colour + (step & ring_mask) * 3 * pitch
            if 3 * ((row + 1) * image_width + LANES) <= image.size:
                _convert_to_luv(image, 3 * row * image_width, image_width, work, target + side_padding, pitch)
            else:
                for x in range(3 * image_width):
                    last_row[x] = image[row, x // 3, x % 3]
                _convert_to_luv(last_row, 0, image_width, work, target + side_padding, pitch)
            _repeat_edges(work, target + side_padding, image_width, side_padding + 1, 3, pitch)
        y = step - 1
        if blur and 0 <= y < height:
            row_offsets = _get_ring_offsets(unblurred, y, last, 3, 3 * pitch)
            target = colour + (y & ring_mask) * 3 * pitch
            _blur_row(work, row_offsets, target, width, pitch)
            _repeat_edges(work, target, width, 1, 3, pitch)
        y = step - 2
        if 0 <= y < height:
            row_offsets = _get_ring_offsets(colour, y, last, ring_mask, 3 * pitch)
            slot = (y & ring_mask) * pitch
            _compute_gradients(work, row_offsets, magnitude + slot, orientation + slot, width, pitch)
        y = step - 2 - radius
        if 0 <= y < rows * cell:
            _smooth_vertically(work, magnitude, y, last, radius, ring_mask, contrast, width, pitch)
            _repeat_edges(work, contrast, width, radius, 1, pitch)
            slot = (y & ring_mask) * pitch
            sources = colour + 3 * slot, magnitude + slot, orientation + slot, contrast
            _accumulate_channels(work, sources, radius, sums, f32(y % cell > 0), width, pitch)
            if y % cell == cell - 1:
                _pool_cells(work, sums, cell, columns, pitch, cells, y // cell * columns, plane)
    return cells


@inline
def _get_ring_offsets(ring: int, y: int, last: int, ring_mask: int, size: int) -> tuple[int, int, int]:
    return (
        ring + (max(y - 1, 0) & ring_mask) * size,
        ring + (y & ring_mask) * size,
        ring + (min(y + 1, last) & ring_mask) * size,
    )


@subroutine
def _convert_to_luv(pixels: np.ndarray, start: int, width: int, work: np.ndarray, target: int, pitch: int) -> None:
    to_x, to_y, to_z = RGB_TO_XYZ
    for i in range(0, width, LANES):
        r, g, b = load_pixels(pixels, start + 3 * i)
        x = r * (to_x[0] / 255) + g * (to_x[1] / 255) + b * (to_x[2] / 255)
        y = r * (to_y[0] / 255) + g * (to_y[1] / 255) + b * (to_y[2] / 255)
        z = r * (to_z[0] / 255) + g * (to_z[1] / 255) + b * (to_z[2] / 255)
        # The cube root as a polynomial in the fourth root, which has a vector instruction.
        t = square_root(square_root(y))
        root = t * (t * (t * (t * 0.074861 - 0.304183) + 0.699099) + 0.549702) - 0.019445
        lightness = select_if_greater(y, DARK, root * (116 / 270) - 16 / 270, y * (DARK_SLOPE / 270))
        inverse_denominator = splat(1) / (x + y * 15 + z * 3 + 1e-9)
        store(work, target + i, lightness)
        store(work, target + pitch + i, lightness * (x * 52 * inverse_denominator - 13 * WHITE_U) + GREY_U)
        store(work, target + 2 * pitch + i, lightness * (y * 117 * inverse_denominator - 13 * WHITE_V) + GREY_V)


@subroutine
def _repeat_edges(work: np.ndarray, start: int, width: int, copies: int, rows: int, pitch: int) -> None:
    for offset in range(start, start + rows * pitch, pitch):
        first = splat(work[np.uint64(offset)])
        last = splat(work[np.uint64(offset + width - 1)])
        for x in range(0, copies, LANES):
            store(work, offset - x - LANES, first)
            store(work, offset + width + x, last)


@inline
def _smooth_horizontally(work: np.ndarray, offset: int) -> np.ndarray:
    return load(work, offset) * 2 + load(work, offset - 1) + load(work, offset + 1)


@subroutine
def _blur_row(work: np.ndarray, rows: tuple[int, int, int], target: int, width: int, pitch: int) -> None:
    for plane in range(3):
        for x in range(plane * pitch, plane * pitch + width, LANES):
            outer = _smooth_horizontally(work, rows[0] + x) + _smooth_horizontally(work, rows[2] + x)
            store(work, target + x, (_smooth_horizontally(work, rows[1] + x) * 2 + outer) * (1 / 16))


@subroutine
def _compute_gradients(
    work: np.ndarray, rows: tuple[int, int, int], magnitude: int, orientation: int, width: int, pitch: int
) -> None:
    for x in range(0, width, LANES):
        energy = splat(-1)
        best_dx = splat(0)
        best_dy = splat(0)
        for plane in range(3):
            offset = plane * pitch + x
            dx = load(work, rows[1] + offset + 1) - load(work, rows[1] + offset - 1)
            dy = load(work, rows[2] + offset) - load(work, rows[0] + offset)
            plane_energy = dx * dx + dy * dy
            best_dx = select_if_greater(plane_energy, energy, dx, best_dx)
            best_dy = select_if_greater(plane_energy, energy, dy, best_dy)
            energy = maximum(plane_energy, energy)
        length = square_root(energy + 4 * FLAT)
        cosine = minimum(absolute(best_dx) / length, 1)
        # Abramowitz and Stegun's arc cosine, 4.4.45.
        series = cosine * (cosine * (cosine * -0.0187293 + 0.0742610) - 0.2121144) + 1.5707288
        angle = square_root(splat(1) - cosine) * series * (ORIENTATIONS / np.pi)
        store(work, magnitude + x, length * 0.5)
        store(work, orientation + x, select_if_greater(0, best_dx * best_dy, splat(ORIENTATIONS) - angle, angle))


@subroutine
def _smooth_vertically(
    work: np.ndarray, ring: int, y: int, last: int, radius: int, ring_mask: int, target: int, width: int, pitch: int
) -> None:
    """Compute the triangle-weighted sum of the rows around y, as a sum of box sums of increasing radius."""
    for x in range(0, width, 2 * LANES):
        centre_offset = ring + (y & ring_mask) * pitch + x
        band = total = load(work, centre_offset)
        next_band = next_total = load(work, centre_offset + LANES)
        for distance_index in range(1, radius + 1):
            above = ring + (max(y - distance_index, 0) & ring_mask) * pitch + x
            below = ring + (min(y + distance_index, last) & ring_mask) * pitch + x
            band += load(work, above) + load(work, below)
            next_band += load(work, above + LANES) + load(work, below + LANES)
            total = total + band
            next_total = next_total + next_band
        store(work, target + x, total)
        store(work, target + x + LANES, next_total)


@subroutine
def _accumulate_channels(
    work: np.ndarray,
    sources: tuple[int, int, int, int],
    radius: int,
    sums: int,
    carry_weight: f32,
    width: int,
    pitch: int,
) -> None:
    """Add one row of each channel to `carry_weight` times its running sums."""
    colour, magnitude, orientation, contrast = sources
    unit = f32(1 / (radius + 1) ** 4)
    for x in range(0, width, LANES):
        band = total = load(work, contrast + x)
        for distance_index in range(1, radius + 1):
            band += load(work, contrast + x - distance_index) + load(work, contrast + x + distance_index)
            total += band
        normalised_magnitude = load(work, magnitude + x) / (total * unit + CONTRAST_FLOOR)
        angle = load(work, orientation + x)
        for plane in range(3):
            offset = sums + plane * pitch + x
            store(work, offset, load(work, offset) * carry_weight + load(work, colour + plane * pitch + x))
        store(work, sums + 3 * pitch + x, load(work, sums + 3 * pitch + x) * carry_weight + normalised_magnitude)
        for direction in range(ORIENTATIONS):
            offset = sums + (4 + direction) * pitch + x
            distance = absolute(angle - direction)
            if direction == 0:
                distance = minimum(distance, splat(ORIENTATIONS) - distance)
            store(
                work,
                offset,
                load(work, offset) * carry_weight + maximum(normalised_magnitude - normalised_magnitude * distance, 0),
            )


@subroutine
def _pool_cells(
    work: np.ndarray, sums: int, cell: int, columns: int, pitch: int, cells: np.ndarray, target: int, plane: int
) -> None:
    for channel in range(CHANNELS):
        row = sums + channel * pitch
        width = columns * cell
        while width > 2 * columns:
            width //= 2
            for x in range(0, width, LANES):
                even, odd = deinterleave(load(work, row + 2 * x), load(work, row + 2 * x + LANES))
                store(work, row + x, even + odd)
        gain = _GAINS[channel] / f32(cell * cell)
        zero = _ZEROS[channel] + f32(0.5)
        for x in range(0, columns, LANES):
            if cell > 1:
                even, odd = deinterleave(load(work, row + 2 * x), load(work, row + 2 * x + LANES))
                value = even + odd
            else:
                value = load(work, row + x)
            store_integers(cells, channel * plane + target + x, minimum(maximum(value * gain + zero, 0), 255))


@compiled
def _double_granules(source: np.ndarray, out: np.ndarray, step: int) -> None:
    rows, columns = source.shape
    flat = source.reshape(-1)
    row_stride = step * columns
    # One long loop over the flattened plane. It wraps around at the sides, which are overwritten afterwards.
    above = flat
    centre_offset = flat[row_stride:]
    below = flat[2 * row_stride :]
    vertical_sums = np.empty(max(len(flat) - 2 * row_stride, 0), np.uint16)
    for i in range(len(vertical_sums)):
        vertical_sums[i] = above[i] + 2 * centre_offset[i] + below[i]
    middle = vertical_sums[step:]
    right = vertical_sums[2 * step :]
    target = out.reshape(-1)[row_stride + step :]
    for i in range(len(vertical_sums) - 2 * step):
        target[i] = np.uint16(vertical_sums[i] + 2 * middle[i] + right[i] + 8) >> 4
    for x in range(min(step, columns)):
        for y in range(rows):
            out[y, x] = source[y, x]
            out[y, columns - 1 - x] = source[y, columns - 1 - x]
    for y in range(min(step, rows)):
        for x in range(columns):
            out[y, x] = source[y, x]
        for x in range(columns):
            out[rows - 1 - y, x] = source[rows - 1 - y, x]
