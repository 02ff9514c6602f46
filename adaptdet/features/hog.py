"""The 32-channel HOG of voc-release5: 18 signed orientations, 9 unsigned, 4 energies, and 1 that marks padding."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from adaptdet.features.mosaic import Mosaic
from adaptdet.features.resize import Taps, compute_taps, resample_images, round_half_up
from adaptdet.kernels import hog as kernels
from adaptdet.kernels.dispatch import allocate_aligned, can_use_cpu_kernel
from adaptdet.transfer import upload

CHANNELS = 32
BINS = 18
CLIP = 0.2
TEXTURE_GAIN = 0.2357
ALL_CELLS = np.array([[0, 0, 2**30, 2**30]])
MIRRORED_CHANNELS = [*range(9, -1, -1), *range(17, 9, -1), 18, *range(26, 18, -1), 29, 30, 27, 28, 31]
DIRECTIONS = [(round(math.cos(math.pi * index / 9), 4), round(math.sin(math.pi * index / 9), 4)) for index in range(5)]
# The slopes half-way between the first quadrant's directions, which the reference rounds to four decimals
SECTOR_SLOPES = [(cos - next_cos) / (next_sin - sin) for (cos, sin), (next_cos, next_sin) in pairwise(DIRECTIONS)]
PADDING_CELL = [0.0] * (CHANNELS - 1) + [1.0]


def mirror_features(cells: Tensor) -> Tensor:
    """Return the (..., rows, columns, 32) features of the mirror image, or the filter that matches it."""
    return cells.flip(-2).index_select(-1, upload(MIRRORED_CHANNELS, cells.device))


def as_floats(features: Tensor) -> Tensor:
    """Convert features that are in fixed point to floats."""
    return features if features.is_floating_point() else features / kernels.UNIT


def count_cells(pixel_count: int, cell: int) -> int:
    """Return the number of HOG cells along a side of `pixel_count` pixels, less the two border cells."""
    return max(round_half_up(pixel_count / cell) - 2, 0)


def hog(images: Tensor, cell: int = 8, soft: bool = False) -> Tensor:
    """Compute the HOG of (B, 3, H, W) float images with values from 0 to 255.

    Args:
        cell: a cell's side in pixels; even.
        soft: split each vote between the two nearest orientations. The reference picks one, which leaves the
            direction of an edge without a gradient.

    Returns:
        (B, round(H / cell) - 2, round(W / cell) - 2, 32): the outermost cells only normalise their neighbours.

    Raises:
        ValueError: if `images` has another shape or type, or `cell` is odd.
    """
    if images.ndim != 4 or images.shape[1] != 3 or not images.is_floating_point() or cell < 2 or cell % 2:
        raise ValueError(f"hog needs (B, 3, H, W) floats and an even cell size; got {images.shape} and {cell}.")
    rows, columns = (compute_taps(side, side) for side in images.shape[2:])
    return compute_resized_hog(images, rows, columns, [cell], (0, 0), soft)[0]


def compute_resized_hog(
    images: Tensor,
    rows: Taps,
    columns: Taps,
    cells: Sequence[int],
    padding: tuple[int, int],
    soft: bool = False,
    rectangles: Sequence[np.ndarray] | None = None,
    fixed_point: bool = False,
) -> list[Tensor]:
    """Compute the HOG of (B, 3, H, W) `images`, kept at their size or enlarged, for each cell size in `cells`.

    Args:
        padding: the rows and columns of padding cells on each side.
        rectangles: for each cell size, (N, 4) top, left, bottom and right of the cells that are required, ends
            excluded. Other cells may hold any value.
        fixed_point: return int16 features, in which `kernels.UNIT` represents 1.
    """
    if can_use_cpu_kernel(images) and not soft and all(cell in kernels.CELL_SIZES for cell in cells):
        return _run_kernel(images, rows, columns, cells, padding, rectangles or [ALL_CELLS] * len(cells), fixed_point)
    images = resample_images(images, rows, columns)
    maps = []
    for cell in cells:
        (features,) = compute_hog_maps([images], cell, soft)
        row_count, column_count = features.shape[1:3]
        padded = make_padding_cells(images, row_count + 2 * padding[0], column_count + 2 * padding[1], images.dtype)
        padded[:, padding[0] : padding[0] + row_count, padding[1] : padding[1] + column_count] = features
        maps.append((padded * kernels.UNIT).round().short() if fixed_point else padded)
    return maps


def make_padding_cells(images: Tensor, row_count: int, column_count: int, dtype: torch.dtype) -> Tensor:
    """Return (B, row_count, column_count, 32) padding cells for B `images`, on their device."""
    return upload(PADDING_CELL, images.device, dtype).repeat(len(images), row_count, column_count, 1)


def compute_hog_maps(batches: Sequence[Tensor], cell: int, soft: bool) -> list[Tensor]:
    """The definition of `hog`, for several (B, 3, H, W) batches of different sizes.

    Their gradients are laid on one canvas, so that most operations run once whatever the number of sizes.
    """
    shapes = [(count_cells(batch.shape[2], cell), count_cells(batch.shape[3], cell)) for batch in batches]
    mosaic = Mosaic.from_sizes(tuple((rows + 2, columns + 2) for rows, columns in shapes), margin=1)
    canvas = batches[0].new_zeros(2, len(batches[0]), 3, mosaic.height * cell, mosaic.width * cell)
    for images, (rows, columns), (top, left) in zip(batches, mosaic.sizes, mosaic.corners, strict=True):
        if min(rows, columns) > 2:
            area = canvas[..., top * cell + 1 : (top + rows) * cell - 1, left * cell + 1 : (left + columns) * cell - 1]
            area.copy_(_compute_gradients(images, *area.shape[-2:]))
    features = _normalise_histograms(_compute_histograms(canvas, cell, soft))
    areas = zip(mosaic.corners, shapes, strict=True)
    return [features[:, top : top + rows, left : left + columns] for (top, left), (rows, columns) in areas]


def _compute_gradients(images: Tensor, height: int, width: int) -> Tensor:
    """Return (2, B, 3, height, width) dx and dy of the inner pixels. Past the image, the last gradient repeats."""
    images = images[..., : height + 2, : width + 2]
    gradients = torch.cat(
        [images[..., 1:-1, 2:] - images[..., 1:-1, :-2], images[..., 2:, 1:-1] - images[..., :-2, 1:-1]]
    )
    if gradients.shape[2:] != (height, width):
        gradients = F.pad(gradients, (0, width - gradients.shape[3], 0, height - gradients.shape[2]), mode="replicate")
    return gradients.unflatten(0, (2, -1))


def _compute_histograms(gradients: Tensor, cell: int, soft: bool) -> Tensor:
    """Return (B, rows, columns, 18): each pixel's vote, split between the four nearest cells."""
    strongest = gradients.detach().square().sum(0).max(1, keepdim=True).indices
    dx, dy = gradients.gather(2, strongest.expand(2, -1, -1, -1, -1))[:, :, 0]
    rows, columns = (side // cell + 2 for side in dx.shape[1:])
    row_neighbours, column_neighbours = (_find_nearest_cells(side, cell, dx) for side in dx.shape[1:])
    histograms = dx.new_zeros(len(dx), rows * columns * BINS)
    for bins, votes in _compute_votes(dx, dy, soft):
        for row, row_weight in row_neighbours:
            row_slots = bins.add(row[:, None], alpha=columns * BINS)
            row_votes = votes * row_weight[:, None]
            for column, column_weight in column_neighbours:
                slots = row_slots.add(column, alpha=BINS)
                histograms = histograms.scatter_add(1, slots.flatten(1), (row_votes * column_weight).flatten(1))
    return histograms.view(-1, rows, columns, BINS)[:, 1:-1, 1:-1]


def _compute_votes(dx: Tensor, dy: Tensor, soft: bool) -> list[tuple[Tensor, Tensor]]:
    """Return each pixel's orientation bin and vote: one pair of maps, or two if `soft`."""
    is_flat = dx.square() + dy.square() < 1e-12
    dx = torch.where(is_flat, 1.0, dx)  # Keeps the derivatives of the norm and the angle finite; the vote is zeroed.
    magnitude = torch.where(is_flat, 0.0, dx.hypot(dy))
    if soft:
        position = torch.atan2(dy, dx) * (BINS / 2 / math.pi)
        lower = position.floor()
        return [((lower.long() + step) % BINS, magnitude * (1 - (position - lower - step).abs())) for step in (0, 1)]
    sector = torch.bucketize((dy / dx).detach().abs().contiguous(), upload(SECTOR_SLOPES, dx.device, dx.dtype))
    bins = torch.where(dy < 0, torch.where(dx > 0, -sector % BINS, 9 + sector), torch.where(dx < 0, 9 - sector, sector))
    return [(bins, magnitude)]


def _find_nearest_cells(pixel_count: int, cell: int, like: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return each pixel's two nearest cells along one axis, counted from one outside the grid, with their weights."""
    fraction, lower = np.modf((np.arange(pixel_count) + 0.5) / cell + 0.5)
    cells = upload(np.stack([lower, lower + 1]), like.device, torch.int64)
    return list(zip(cells, upload(np.stack([1 - fraction, fraction]), like.device, like.dtype), strict=True))


def _normalise_histograms(signed: Tensor) -> Tensor:
    """Turn (B, rows, columns, 18) histograms into (B, rows - 2, columns - 2, 32) features."""
    unsigned = signed[..., :9] + signed[..., 9:]
    energy = unsigned.square().sum(-1)
    norm = (energy[:, :-1, :-1] + energy[:, :-1, 1:] + energy[:, 1:, :-1] + energy[:, 1:, 1:] + 1e-4).rsqrt()
    norms = torch.stack([norm[:, 1:, 1:], norm[:, :-1, 1:], norm[:, 1:, :-1], norm[:, :-1, :-1]], -1)
    clipped = (torch.cat([signed, unsigned], -1)[:, 1:-1, 1:-1, None] * norms[..., None]).clamp(max=CLIP)
    return F.pad(torch.cat([clipped.sum(-2) / 2, TEXTURE_GAIN * clipped[..., :BINS].sum(-1)], -1), (0, 1))


def _run_kernel(
    images: Tensor,
    rows: Taps,
    columns: Taps,
    cells: Sequence[int],
    padding: tuple[int, int],
    rectangles: Sequence[np.ndarray],
    fixed_point: bool,
) -> list[Tensor]:
    size = len(rows), len(columns)
    cell_sizes = np.array(cells)
    shapes = [[count_cells(side, cell) + 2 * pad for side, pad in zip(size, padding, strict=True)] for cell in cells]
    outputs = [allocate_aligned(len(images), *shape, CHANNELS // 2 if fixed_point else CHANNELS) for shape in shapes]
    is_required = np.zeros((len(cells), size[1] // kernels.STRIP + 1, size[0] // min(cells) + 4), np.bool_)
    for index, image in enumerate(images.detach().contiguous().numpy()):
        for cell, output, areas, mask in zip(cells, outputs, rectangles, is_required, strict=True):
            kernels.prepare_output(areas, cell, *padding, mask, output[index])
        # A tuple of constant length, so that the kernel is compiled once.
        maps = tuple(outputs[min(slot, len(cells) - 1)][index] for slot in range(len(kernels.CELL_SIZES)))
        scratch = allocate_aligned(len(cells) + 1, kernels.SCRATCH)
        kernels.compute_hog(
            image, *rows.for_kernel, *columns.for_kernel, cell_sizes, *padding, is_required, scratch, maps
        )
    return [torch.from_numpy(output.view(np.int16) if fixed_point else output) for output in outputs]
