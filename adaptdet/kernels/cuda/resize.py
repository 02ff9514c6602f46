"""The twin of `features.resize.resample_images` for many maps: one launch for the rows, and one for the columns."""

from collections.abc import Sequence

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from adaptdet.kernels.cuda.maps import (
    PIXEL_BLOCK,
    Map,
    compile_triton,
    get_image_offset,
    launch,
    lay_out_maps,
    locate_block,
    make_block_table,
)
from adaptdet.transfer import upload

Taps = tuple[np.ndarray, np.ndarray]  # Each output's first input, and (taps, outputs) weights


class Resampler:
    """A plan that resamples maps of one buffer into a new buffer, where they lie at `maps`.

    Args:
        jobs: each output's source map, and its taps for the rows and for the columns.
    """

    def __init__(self, jobs: Sequence[tuple[Map, Taps, Taps]], device: torch.device) -> None:
        sources, row_taps, column_taps = zip(*jobs, strict=True)
        intermediates = lay_out_maps((len(rows[0]), source.width) for source, rows, _ in jobs)
        self.maps = lay_out_maps((len(rows[0]), len(columns[0])) for _, rows, columns in jobs)
        self._passes = [
            _plan_pass(sources, intermediates, row_taps, device),
            _plan_pass(intermediates, self.maps, column_taps, device),
        ]

    def run(self, source: Tensor) -> Tensor:
        """Return the (B, planes, length) float32 buffer of outputs, from a contiguous buffer of 1 or 3 planes."""
        for axis, (table, taps, length) in enumerate(self._passes):
            target = source.new_empty(*source.shape[:2], length)
            sizes = source.shape[2], length, source.shape[1]
            launch(_resample_axis, table, source, target, taps, *sizes, axis, PIXEL_BLOCK)
            source = target
        return source


def _plan_pass(
    sources: Sequence[Map], targets: Sequence[Map], taps: Sequence[Taps], device: torch.device
) -> tuple[Tensor, Tensor, int]:
    """Return the block table, every map's first inputs followed by its weights, and the output's length."""
    arrays = [np.vstack(pair, dtype=np.float32, casting="unsafe") for pair in taps]
    offsets = np.cumsum([0, *(array.size for array in arrays[:-1])])
    entries = [
        (*target, source.start, source.width, offset, len(array) - 1)
        for target, source, offset, array in zip(targets, sources, offsets, arrays, strict=True)
    ]
    return (
        make_block_table(entries, PIXEL_BLOCK, device),
        upload(np.concatenate(arrays, None), device),
        targets[-1].stop,
    )


@compile_triton
def _resample_axis(
    table: tl.tensor,
    column_count: int,
    source: tl.tensor,
    target: tl.tensor,
    taps: tl.tensor,
    source_length: int,
    target_length: int,
    PLANES: tl.constexpr,
    AXIS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    parameters, height, width, y, x, offset, is_inside = locate_block(table, column_count, BLOCK)
    source += get_image_offset(PLANES, source_length) + tl.load(parameters)
    source_width = tl.load(parameters + 1)
    taps += tl.load(parameters + 2)
    if AXIS == 0:
        tap_index = y
        pixel_index = tl.load(taps + y).to(tl.int32) * source_width + x
    else:
        tap_index = x
        pixel_index = y * source_width + tl.load(taps + x).to(tl.int32)
    red = tl.zeros((BLOCK,), tl.float32)
    green = tl.zeros((BLOCK,), tl.float32)
    blue = tl.zeros((BLOCK,), tl.float32)
    for _ in range(tl.load(parameters + 3)):
        taps += height if AXIS == 0 else width
        weight = tl.load(taps + tap_index)
        red += weight * tl.load(source + pixel_index)
        if PLANES == 3:
            green += weight * tl.load(source + source_length + pixel_index)
            blue += weight * tl.load(source + source_length + source_length + pixel_index)
        source += source_width if AXIS == 0 else 1
    target += get_image_offset(PLANES, target_length) + offset
    tl.store(target, red, is_inside)
    if PLANES == 3:
        tl.store(target + target_length, green, is_inside)
        tl.store(target + target_length + target_length, blue, is_inside)
