"""The twin of `features.hog_mosaic`: the HOG of every level of every image, in about 20 launches."""

# Triton unrolls the loops that grow tuples, and rejects annotations on them.
# mypy: disable-error-code="assignment, misc, var-annotated"

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from adaptdet.kernels.cuda.maps import (
    CELL_BLOCK,
    PIXEL_BLOCK,
    Map,
    compile_triton,
    get_image_offset,
    launch,
    lay_out_maps,
    locate_block,
    make_block_table,
)
from adaptdet.kernels.cuda.resize import Resampler, Taps

BINS = tl.constexpr(18)
HISTOGRAM_PLANES = tl.constexpr(19)  # The bins, then the cell's energy
BIN_BITS = tl.constexpr(31)  # A vote is a float32 magnitude whose lowest five bits hold its bin.


class HogJob(NamedTuple):
    """One level: the pixels that it is computed from, and where its features go."""

    stage: int
    output: int  # Which of that stage's resampled images
    rows: range  # Of that image
    cell: int
    corner: tuple[int, int]  # The mosaic's row and column for the first cell


class HogPlan:
    """The tables for images of one size.

    Args:
        stages: for each stage, its outputs' sources among the previous stage's outputs, and their taps. The first
            stage's only source is the image.
        jobs: the levels, each at least three cells high and wide.
    """

    def __init__(
        self,
        size: tuple[int, int],
        stages: Sequence[Sequence[tuple[int, Taps, Taps]]],
        jobs: Sequence[HogJob],
        device: torch.device,
    ) -> None:
        maps = [Map(*size, 0)]
        self._stages: list[tuple[Resampler, Tensor]] = []
        vote_maps: list[list[Map]] = []
        self._vote_count = 0
        for stage in stages:
            resampler = Resampler([(maps[source], rows, columns) for source, rows, columns in stage], device)
            maps = resampler.maps
            table = make_block_table([(*image, self._vote_count) for image in maps], PIXEL_BLOCK, device)
            self._stages.append((resampler, table))
            vote_maps.append([image._replace(start=image.start + self._vote_count) for image in maps])
            self._vote_count += maps[-1].stop

        bands = []
        for job in jobs:
            image = vote_maps[job.stage][job.output]
            bands.append(Map(len(job.rows), image.width, image.start + job.rows.start * image.width))
        grids = lay_out_maps(
            ((band.height + job.cell // 2) // job.cell, (band.width + job.cell // 2) // job.cell)
            for band, job in zip(bands, jobs, strict=True)
        )
        levels = list(zip(grids, bands, jobs, strict=True))
        self._cell_count = grids[-1].stop
        self._histogram_tables = {
            cell: make_block_table(
                [(*grid, *band) for grid, band, job in levels if job.cell == cell], CELL_BLOCK, device
            )
            for cell in {job.cell for job in jobs}
        }
        self._feature_table = make_block_table([(*grid, *job.corner) for grid, _, job in levels], CELL_BLOCK, device)

    def run(self, images: Tensor, mosaic: Tensor) -> None:
        """Write the features of (B, 3, H, W) float32 `images` into the contiguous (B, rows, columns, 32) `mosaic`."""
        pixels = images.contiguous().flatten(2)
        votes = images.new_empty(len(images), self._vote_count, dtype=torch.int32)
        for resampler, table in self._stages:
            pixels = resampler.run(pixels)
            launch(_compute_votes, table, pixels, votes, pixels.shape[2], self._vote_count, PIXEL_BLOCK)
        histograms = images.new_empty(len(images), HISTOGRAM_PLANES.value, self._cell_count)
        for cell, table in self._histogram_tables.items():
            launch(_sum_votes, table, votes, histograms, self._vote_count, self._cell_count, cell, CELL_BLOCK)
        sizes = self._cell_count, *mosaic.shape[1:3]
        launch(_normalise_histograms, self._feature_table, histograms, mosaic, *sizes, CELL_BLOCK)


@compile_triton
def _compute_votes(
    table: tl.tensor,
    column_count: int,
    pixels: tl.tensor,
    votes: tl.tensor,
    pixel_count: int,
    vote_count: int,
    BLOCK: tl.constexpr,
) -> None:
    """Store the magnitude and the orientation bin of each inner pixel's strongest gradient."""
    parameters, height, width, y, x, offset, is_inside = locate_block(table, column_count, BLOCK)
    is_inner = is_inside & (y >= 1) & (y < height - 1) & (x >= 1) & (x < width - 1)
    pixel = pixels + get_image_offset(3, pixel_count) + offset
    dx = tl.zeros((BLOCK,), tl.float32)
    dy = tl.zeros((BLOCK,), tl.float32)
    energy = tl.zeros((BLOCK,), tl.float32)
    for _ in tl.static_range(3):
        plane_dx = tl.load(pixel + 1, is_inner, 0.0) - tl.load(pixel - 1, is_inner, 0.0)
        plane_dy = tl.load(pixel + width, is_inner, 0.0) - tl.load(pixel - width, is_inner, 0.0)
        plane_energy = plane_dx * plane_dx + plane_dy * plane_dy
        dx = tl.where(plane_energy > energy, plane_dx, dx)
        dy = tl.where(plane_energy > energy, plane_dy, dy)
        energy = tl.maximum(plane_energy, energy)
        pixel += pixel_count
    run = tl.abs(dx)
    rise = tl.abs(dy)
    # The slopes half-way between the reference's directions, which it rounds to four decimals.
    sector = (rise * 3420 > run * 603).to(tl.int32) + (rise * 3008 > run * 1737).to(tl.int32)
    sector += (rise * 2232 > run * 2660).to(tl.int32) + (rise * 1188 > run * 3264).to(tl.int32)
    bins = tl.where(dy < 0, tl.where(dx > 0, 18 - sector, 9 + sector), tl.where(dx < 0, 9 - sector, sector))
    vote = (tl.sqrt(energy).to(tl.int32, bitcast=True) & ~BIN_BITS) | tl.where(bins == BINS, 0, bins)
    tl.store(votes + get_image_offset(1, vote_count) + tl.load(parameters) + offset, vote, is_inside)


@compile_triton
def _sum_votes(
    table: tl.tensor,
    column_count: int,
    votes: tl.tensor,
    histograms: tl.tensor,
    vote_count: int,
    cell_count: int,
    CELL: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each thread gathers one cell's votes into registers, so no atomics are needed and the sums are repeatable."""
    parameters, rows, columns, row, column, offset, is_inside = locate_block(table, column_count, BLOCK)
    height = tl.load(parameters)
    width = tl.load(parameters + 1)
    votes += get_image_offset(1, vote_count) + tl.load(parameters + 2)
    sums = ()
    for _ in tl.static_range(BINS):
        sums += (tl.zeros((BLOCK,), tl.float32),)
    for step_y in range(2 * CELL):
        y = row * CELL - CELL // 2 + step_y
        row_weight = tl.where(
            (y >= 1) & (y <= rows * CELL - 2), (CELL - tl.abs(step_y + 0.5 - CELL)) / (CELL * CELL), 0.0
        )
        line = votes + tl.minimum(tl.maximum(y, 1), height - 2) * width
        for step_x in range(2 * CELL):
            x = column * CELL - CELL // 2 + step_x
            vote = tl.load(line + tl.minimum(x, width - 2), (x >= 1) & (x <= columns * CELL - 2), 0)
            weighted = vote.to(tl.float32, bitcast=True) * row_weight * (CELL - tl.abs(step_x + 0.5 - CELL))
            updated = ()
            for index in tl.static_range(BINS):
                updated += (tl.where((vote & BIN_BITS) == index, sums[index] + weighted, sums[index]),)
            sums = updated
    output = histograms + get_image_offset(HISTOGRAM_PLANES, cell_count) + offset
    energy = tl.zeros((BLOCK,), tl.float32)
    for index in tl.static_range(BINS):
        tl.store(output + index * cell_count, sums[index], is_inside)
    for index in tl.static_range(BINS // 2):
        unsigned = sums[index] + sums[index + BINS // 2]
        energy += unsigned * unsigned
    tl.store(output + BINS * cell_count, energy, is_inside)


@compile_triton
def _normalise_histograms(
    table: tl.tensor,
    column_count: int,
    histograms: tl.tensor,
    mosaic: tl.tensor,
    cell_count: int,
    mosaic_height: int,
    mosaic_width: int,
    BLOCK: tl.constexpr,
) -> None:
    """Turn each inner cell's histogram into the 32 HOG features."""
    parameters, rows, columns, row, column, offset, is_inside = locate_block(table, column_count, BLOCK)
    is_inner = (is_inside & (row >= 1) & (row < rows - 1) & (column >= 1) & (column < columns - 1))[:, None]
    cell = histograms + get_image_offset(HISTOGRAM_PLANES, cell_count) + offset[:, None]
    channel = tl.arange(0, 32)[None, :]
    values = tl.load(cell + channel % BINS * cell_count, is_inner & (channel < 27), 0.0)
    values += tl.load(cell + (channel - 9) * cell_count, is_inner & (channel >= BINS) & (channel < 27), 0.0)
    features = tl.zeros((BLOCK, 32), tl.float32)
    for block in tl.static_range(4):
        energy = cell + BINS * cell_count - (block % 2 * columns + block // 2)
        upper = tl.load(energy, is_inner, 0.0) + tl.load(energy + 1, is_inner, 0.0)
        lower = tl.load(energy + columns, is_inner, 0.0) + tl.load(energy + columns + 1, is_inner, 0.0)
        clipped = tl.minimum(values * tl.rsqrt(upper + lower + 1e-4), 0.2)
        texture = 0.2357 * tl.sum(tl.where(channel < BINS, clipped, 0.0), 1)[:, None]
        features += tl.where(channel == 27 + block, texture, 0.5 * clipped)
    position = (tl.load(parameters) + row - 1) * mosaic_width + tl.load(parameters + 1) + column - 1
    output = mosaic + (get_image_offset(mosaic_height, mosaic_width) + position[:, None]) * 32 + channel
    tl.store(output, features.to(mosaic.dtype.element_ty), is_inner)
