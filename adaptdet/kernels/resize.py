"""Separable resampling. Output i of an axis is the sum over k of `weights[k, i] * input[first[i] + k]`."""

import numpy as np

from adaptdet.kernels.simd import LANES, kernel, load, permute_lanes, splat, store


@kernel
def resize_planes(
    source: np.ndarray,
    first_rows: np.ndarray,
    row_weights: np.ndarray,
    first_columns: np.ndarray,
    column_weights: np.ndarray,
    out: np.ndarray,
) -> None:
    """Resample (C, H, W) to (C, len(first_rows), len(first_columns)). `out` must be padded by one vector."""
    taps, count = column_weights.shape
    planes, height, width = source.shape
    # Each run of outputs draws on one vector of inputs for each tap.
    starts = np.empty(count, np.int64)
    inputs = np.empty(count, np.int64)
    lanes = np.zeros((count, LANES), np.int32)
    run_weights = np.empty((count, taps, LANES), np.float32)
    run_count = 0
    column = 0
    while column < count:
        starts[run_count] = column
        inputs[run_count] = first_columns[column]
        lane = 0
        run_weights[run_count] = 0
        while lane < LANES and column < count and first_columns[column] - inputs[run_count] < LANES:
            lanes[run_count, lane] = first_columns[column] - inputs[run_count]
            for tap in range(taps):
                run_weights[run_count, tap, lane] = column_weights[tap, column]
            lane = lane + 1
            column = column + 1
        run_count += 1

    row_buffer = np.zeros(width + taps + LANES, np.float32)
    for plane in range(planes):
        for row, first in enumerate(first_rows):
            for x in range(0, width if width >= LANES else 0, LANES):
                value = splat(0)
                offset = min(x, width - LANES)
                for tap in range(len(row_weights)):
                    value += load(source, (plane * height + first + tap) * width + offset) * row_weights[tap, row]
                store(row_buffer, offset, value)
            for x in range(width if width < LANES else 0):
                row_buffer[x] = 0
                for tap in range(len(row_weights)):
                    row_buffer[x] += source[plane, first + tap, x] * row_weights[tap, row]
            for run in range(run_count):
                value = splat(0)
                offset = inputs[run]
                for tap in range(taps):
                    value += permute_lanes(lanes, run * LANES, load(row_buffer, offset + tap)) * load(
                        run_weights, (run * taps + tap) * LANES
                    )
                store(out, (plane * len(first_rows) + row) * count + starts[run], value)


@kernel
def deinterleave_pixels(pixels: np.ndarray, out: np.ndarray) -> None:
    """Convert flat RGB bytes to (3, pixels) floats."""
    red = out[0]
    green = out[1]
    blue = out[2]
    for i in range(len(red)):
        red[i] = pixels[3 * i]
        green[i] = pixels[3 * i + 1]
        blue[i] = pixels[3 * i + 2]
