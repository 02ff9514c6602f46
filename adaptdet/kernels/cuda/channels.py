"""The twin of `features.granule_mosaic`: the granules of every level of every image, in about 10 launches."""

# Triton unrolls the loops that grow tuples, and rejects annotations on them.
# mypy: disable-error-code="assignment, misc"

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from adaptdet.kernels import channels
from adaptdet.kernels.cuda.maps import (
    CELL_BLOCK,
    PIXEL_BLOCK,
    Map,
    compile_triton,
    get_image_offset,
    launch,
    locate_block,
    make_block_table,
)
from adaptdet.kernels.cuda.resize import Resampler, Taps
from adaptdet.transfer import upload

CHANNELS = tl.constexpr(channels.CHANNELS)
ORIENTATIONS = tl.constexpr(channels.ORIENTATIONS)
DARK = tl.constexpr(channels.DARK)
DARK_SLOPE = tl.constexpr(channels.DARK_SLOPE)
WHITE_U = tl.constexpr(channels.WHITE_U)
WHITE_V = tl.constexpr(channels.WHITE_V)
GREY_U = tl.constexpr(channels.GREY_U)
GREY_V = tl.constexpr(channels.GREY_V)
CONTRAST_FLOOR = tl.constexpr(channels.CONTRAST_FLOOR)
FLAT = tl.constexpr(channels.FLAT)
PI = tl.constexpr(math.pi)


class GranuleJob(NamedTuple):
    """One level. Each pair of taps is for the rows and for the columns."""

    resize: tuple[Taps, Taps]  # From the image to the padded level
    blur: tuple[Taps, Taps] | None
    contrast: tuple[Taps, Taps]  # The local mean of the gradient's magnitude
    corner: tuple[int, int]  # The mosaic's row and column for the first cell


class GranulePlan:
    """The tables for images of one (height, width) `size`, and cells of `cell` pixels."""

    def __init__(self, size: tuple[int, int], jobs: Sequence[GranuleJob], cell: int, device: torch.device) -> None:
        self._resize = Resampler([(Map(*size, 0), *job.resize) for job in jobs], device)
        levels = list(zip(self._resize.maps, jobs, strict=True))
        blurs = [(pixels, *job.blur) for pixels, job in levels if job.blur]
        self._blur = Resampler(blurs, device) if blurs else None
        self._contrast = Resampler([(pixels, *job.contrast) for pixels, job in levels], device)
        self._cell = cell
        self._pixel_table = make_block_table(self._resize.maps, PIXEL_BLOCK, device)
        entries = [
            (pixels.height // cell, pixels.width // cell, 0, *job.corner, pixels.start, pixels.width)
            for pixels, job in levels
        ]
        self._cell_table = make_block_table(entries, CELL_BLOCK, device)
        self._colour_matrix = upload(channels.RGB_TO_XYZ, device, torch.float32) / 255
        self._byte_scale = upload([channels.GAINS, channels.ZEROS], device, torch.float32)

    def run(self, images: Tensor, mosaic: Tensor) -> None:
        """Write the granules of (B, 3, H, W) float32 `images` into a contiguous (planes, B, rows, columns) mosaic."""
        colour = self._resize.run(images.contiguous().flatten(2))
        length = colour.shape[2]
        launch(_convert_to_luv, self._pixel_table, colour, self._colour_matrix, length, PIXEL_BLOCK)
        colour = self._blur.run(colour) if self._blur else colour
        magnitude = colour.new_empty(len(images), 1, length)
        orientation = torch.empty_like(magnitude)
        launch(_compute_gradients, self._pixel_table, colour, magnitude, orientation, length, PIXEL_BLOCK)
        inputs = colour, magnitude, self._contrast.run(magnitude), orientation, self._byte_scale
        planes = mosaic.new_empty(CHANNELS.value, *mosaic.shape[1:])
        launch(_pool_channels, self._cell_table, *inputs, planes, length, *mosaic.shape[2:], self._cell, CELL_BLOCK)
        for size, doubled in enumerate(mosaic[:-1].split(CHANNELS.value)):
            launch(_double_granules, self._cell_table, planes[0], doubled, 2**size, *mosaic.shape[2:], CELL_BLOCK)
            planes = doubled
        mosaic[-1] = channels.MIDDLE


@triton.jit
def _round_to_byte(values: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.floor(values + 0.5), 0.0), 255.0)


@compile_triton
def _convert_to_luv(
    table: tl.tensor, column_count: int, pixels: tl.tensor, matrix: tl.tensor, length: int, BLOCK: tl.constexpr
) -> None:
    """Round resampled RGB to bytes, and replace it with LUV."""
    _, _, _, _, _, offset, is_inside = locate_block(table, column_count, BLOCK)
    pixel = pixels + get_image_offset(3, length) + offset
    red = _round_to_byte(tl.load(pixel, is_inside, 0.0))
    green = _round_to_byte(tl.load(pixel + length, is_inside, 0.0))
    blue = _round_to_byte(tl.load(pixel + length + length, is_inside, 0.0))
    x = tl.load(matrix) * red + tl.load(matrix + 1) * green + tl.load(matrix + 2) * blue
    y = tl.load(matrix + 3) * red + tl.load(matrix + 4) * green + tl.load(matrix + 5) * blue
    z = tl.load(matrix + 6) * red + tl.load(matrix + 7) * green + tl.load(matrix + 8) * blue
    lightness = tl.where(y > DARK, 116 * tl.exp2(tl.log2(tl.maximum(y, DARK)) / 3) - 16, y * DARK_SLOPE) / 270
    reciprocal = 1 / (x + 15 * y + 3 * z + 1e-9)
    tl.store(pixel, lightness, is_inside)
    tl.store(pixel + length, 13 * lightness * (4 * x * reciprocal - WHITE_U) + GREY_U, is_inside)
    tl.store(pixel + length + length, 13 * lightness * (9 * y * reciprocal - WHITE_V) + GREY_V, is_inside)


@compile_triton
def _compute_gradients(
    table: tl.tensor,
    column_count: int,
    colour: tl.tensor,
    magnitudes: tl.tensor,
    orientations: tl.tensor,
    length: int,
    BLOCK: tl.constexpr,
) -> None:
    """Store the magnitude, and the orientation in bins, of each pixel's strongest gradient."""
    _, height, width, y, x, offset, is_inside = locate_block(table, column_count, BLOCK)
    pixel = colour + get_image_offset(3, length) + offset
    dx = tl.zeros((BLOCK,), tl.float32)
    dy = tl.zeros((BLOCK,), tl.float32)
    energy = tl.zeros((BLOCK,), tl.float32)
    for _plane in tl.static_range(3):
        right = tl.load(pixel + tl.where(x < width - 1, 1, 0), is_inside, 0.0)
        below = tl.load(pixel + tl.where(y < height - 1, width, 0), is_inside, 0.0)
        plane_dx = 0.5 * (right - tl.load(pixel - tl.where(x > 0, 1, 0), is_inside, 0.0))
        plane_dy = 0.5 * (below - tl.load(pixel - tl.where(y > 0, width, 0), is_inside, 0.0))
        plane_energy = plane_dx * plane_dx + plane_dy * plane_dy
        dx = tl.where(plane_energy > energy, plane_dx, dx)
        dy = tl.where(plane_energy > energy, plane_dy, dy)
        energy = tl.maximum(plane_energy, energy)
        pixel += length
    dx = tl.where(energy > FLAT, dx, 1.0)
    slope = tl.minimum(tl.abs(dx), tl.abs(dy)) / tl.maximum(tl.abs(dx), tl.abs(dy))
    square = slope * slope
    # Hastings' polynomial for the arctangent from 0 to 1, within 1e-5.
    angle = slope * (0.999866 + square * (-0.3302995 + square * (0.180141 + square * (0.0208351 * square - 0.085133))))
    angle = tl.where(tl.abs(dy) > tl.abs(dx), PI / 2 - angle, angle)
    angle = tl.where((dx < 0) != (dy < 0), PI - angle, angle)
    output = get_image_offset(1, length) + offset
    tl.store(magnitudes + output, tl.sqrt(energy + FLAT), is_inside)
    tl.store(orientations + output, angle * (ORIENTATIONS / PI), is_inside)


@triton.jit
def _locate_in_mosaic(
    parameters: tl.tensor, row: tl.tensor, column: tl.tensor, height: tl.tensor, width: tl.tensor
) -> tuple:
    """Return the cells' offsets in the mosaic's first plane, and the distance between its planes."""
    offset = get_image_offset(height, width) + (tl.load(parameters) + row) * width + tl.load(parameters + 1) + column
    return offset, tl.num_programs(1).to(tl.int64) * height * width


@compile_triton
def _pool_channels(
    table: tl.tensor,
    column_count: int,
    colour: tl.tensor,
    magnitudes: tl.tensor,
    mean_magnitudes: tl.tensor,
    orientations: tl.tensor,
    byte_scale: tl.tensor,
    planes: tl.tensor,
    length: int,
    mosaic_height: int,
    mosaic_width: int,
    CELL: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Store the ten channels' means over each cell, as bytes."""
    parameters, _, _, row, column, _, is_inside = locate_block(table, column_count, BLOCK)
    width = tl.load(parameters + 3)
    corner = tl.load(parameters + 2) + CELL * (row * width + column)
    colour += get_image_offset(3, length)
    sums = ()
    for _channel in tl.static_range(CHANNELS):
        sums += (tl.zeros((BLOCK,), tl.float32),)
    for step in range(CELL * CELL):
        pixel = corner + step // CELL * width + step % CELL
        gradient = get_image_offset(1, length) + pixel
        magnitude = tl.load(magnitudes + gradient) / (tl.load(mean_magnitudes + gradient) + CONTRAST_FLOOR)
        orientation = tl.load(orientations + gradient)
        updated = ()
        for channel in tl.static_range(3):
            updated += (sums[channel] + tl.load(colour + pixel + channel * tl.cast(length, tl.int64)),)
        updated += (sums[3] + magnitude,)
        for index in tl.static_range(ORIENTATIONS):
            distance = tl.abs(orientation - index)
            updated += (
                sums[4 + index] + magnitude * tl.maximum(1 - tl.minimum(distance, -distance + ORIENTATIONS), 0.0),
            )
        sums = updated
    offset, plane_stride = _locate_in_mosaic(parameters, row, column, mosaic_height, mosaic_width)
    for channel in tl.static_range(CHANNELS):
        value = sums[channel] * (tl.load(byte_scale + channel) / (CELL * CELL)) + tl.load(
            byte_scale + CHANNELS + channel
        )
        tl.store(planes + offset + channel * plane_stride, _round_to_byte(value).to(tl.uint8), is_inside)


@compile_triton
def _double_granules(
    table: tl.tensor,
    column_count: int,
    planes: tl.tensor,
    doubled: tl.tensor,
    step: int,
    mosaic_height: int,
    mosaic_width: int,
    BLOCK: tl.constexpr,
) -> None:
    """Store a rounded [1 2 1] mean with taps `step` cells apart. Nearer to the border, all taps are the cell itself."""
    parameters, rows, columns, row, column, _, is_inside = locate_block(table, column_count, BLOCK)
    offset, plane_stride = _locate_in_mosaic(parameters, row, column, mosaic_height, mosaic_width)
    step_x = tl.where((row >= step) & (row < rows - step) & (column >= step) & (column < columns - step), step, 0)
    for _channel in range(CHANNELS):
        total = tl.full((BLOCK,), 8, tl.int32)
        for tap in tl.static_range(9):
            value = tl.load(planes + offset + step_x * ((tap // 3 - 1) * mosaic_width + tap % 3 - 1)).to(tl.int32)
            total += value * ((1 + tap // 3 % 2) * (1 + tap % 3 % 2))
        tl.store(doubled + offset, (total >> 4).to(tl.uint8), is_inside)
        offset += plane_stride
