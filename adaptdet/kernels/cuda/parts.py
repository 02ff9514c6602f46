"""The twins of the DPM's dense scoring: filter responses on the tensor cores, and the placement of parts."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from adaptdet.kernels.cuda.maps import compile_triton

TILE_COLUMNS = 128  # Of the mosaic, for each program
WINDOW_BLOCK = 128


def compute_responses(features: Tensor, filters: Tensor, is_needed: Tensor) -> Tensor:
    """The twin of `scoring.compute_responses`, for contiguous float16 features.

    A DPM has too few filters to fill a matrix tile. So each program computes several output rows, with a copy of the
    filters shifted down for each, and reads every feature a few times less often.
    """
    image_count, height, width, _ = features.shape
    filter_count = len(filters)
    tile_outputs = 64 if filter_count <= 4 else 128
    tile_rows = max(tile_outputs // filter_count, 1)
    padded = F.pad(filters.half(), (0, 0, 0, filters.shape[2] % 2, tile_rows - 1, tile_rows - 1))
    shifted = padded.unfold(1, filters.shape[1] + tile_rows - 1, 1).flip(1).permute(1, 0, 4, 2, 3).contiguous()
    is_tile_needed = F.max_pool2d(is_needed[None].half(), (tile_rows, TILE_COLUMNS), ceil_mode=True)[0]
    responses = features.new_empty(image_count, filter_count, height, width)
    grid = is_tile_needed.numel(), image_count, triton.cdiv(filter_count, tile_outputs)
    tensors = features, shifted, is_needed, is_tile_needed, responses
    sizes = height, width, filter_count, tile_rows, shifted.shape[2], shifted.shape[3] // 2
    with torch.cuda.device_of(features):
        _correlate_tile[grid](*tensors, *sizes, tile_outputs, TILE_COLUMNS, num_warps=tile_outputs // 16, num_stages=3)
    return responses


@triton.jit(do_not_specialize=["height", "filter_count", "tile_rows", "row_count", "pair_count"])
def _correlate_tile(
    features: tl.tensor,
    filters: tl.tensor,
    is_needed: tl.tensor,
    is_tile_needed: tl.tensor,
    responses: tl.tensor,
    height: int,
    width: int,  # A multiple of 16, on which Triton specialises to store whole vectors.
    filter_count: int,
    tile_rows: int,
    row_count: int,
    pair_count: int,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A matrix product of (tile rows × filters) by mosaic columns, whose every step takes a pair of cells."""
    tiles_per_row = tl.cdiv(width, COLUMNS)
    top = tl.program_id(0) // tiles_per_row * tile_rows
    x = tl.program_id(0) % tiles_per_row * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    image = tl.program_id(1).to(tl.int64)
    output = tl.program_id(2) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    is_output = output < tile_rows * filter_count
    depth = tl.arange(0, 64)
    weights = filters + tl.where(is_output, output, 0) * (row_count * pair_count * 64) + depth[None, :]
    features += image * height * width * 32
    sums = tl.zeros((OUTPUTS, COLUMNS), tl.float32)
    for step in range(tl.where(tl.load(is_tile_needed + tl.program_id(0)) > 0, row_count * pair_count, 0)):
        # Cells past the right or lower edge only meet zero weights, or reach responses that are not needed.
        cell = tl.minimum((top + step // pair_count) * width + step % pair_count * 2 + x, height * width - 2)
        sums = tl.dot(tl.load(weights + step * 64), tl.load(features + cell.to(tl.int64) * 32 + depth[:, None]), sums)
    y = top + output // filter_count
    is_stored = is_output & (y < height) & (x < width)
    values = tl.where(tl.load(is_needed + y * width + x, is_stored, 0) != 0, sums, -float("inf"))
    plane = responses + (image * filter_count + output % filter_count) * height * width
    tl.store(plane + y * width + x, values.to(tl.float16), is_stored)


def sum_part_scores(responses: Tensor, positions: Tensor, costs: Tensor) -> Tensor:
    """The twin of `deformation.sum_part_scores`, which stores no distance transform."""
    image_count, _, part_count, height, width = responses.shape
    window_count = positions.shape[2]
    sums = costs.new_empty(image_count, 2, window_count)
    tensors = (tensor.contiguous() for tensor in (responses, positions, costs))
    with torch.cuda.device_of(responses):
        grid = triton.cdiv(window_count, WINDOW_BLOCK), 2 * image_count
        _place_parts[grid](*tensors, sums, window_count, height, width, part_count, costs.shape[3], WINDOW_BLOCK)
    return sums


@compile_triton
def _place_parts(
    responses: tl.tensor,
    positions: tl.tensor,
    costs: tl.tensor,
    sums: tl.tensor,
    window_count: int,
    height: int,
    width: int,
    part_count: int,
    SPAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sum each part's best response less its deformation cost, for a block of windows on one side of one image."""
    window = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    image_side = tl.program_id(1).to(tl.int64)
    total = tl.zeros((BLOCK,), tl.float32)
    for part in range(part_count):
        side_part = image_side % 2 * part_count + part
        position = tl.load(positions + side_part * window_count + tl.minimum(window, window_count - 1))
        line = responses + (image_side * part_count + part) * height * width + position - SPAN // 2 * (width + 1)
        part_costs = costs + side_part * 2 * SPAN
        best = tl.full((BLOCK,), -float("inf"), tl.float32)
        for step_y in tl.static_range(SPAN):
            row_best = tl.full((BLOCK,), -float("inf"), tl.float32)
            for step_x in tl.static_range(SPAN):
                row_best = tl.maximum(
                    row_best, tl.load(line + step_x).to(tl.float32) - tl.load(part_costs + SPAN + step_x)
                )
            best = tl.maximum(best, row_best - tl.load(part_costs + step_y))
            line += width
        total += best
    tl.store(sums + image_side * window_count + window, total, window < window_count)
