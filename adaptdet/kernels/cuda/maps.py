"""Maps of many sizes end to end in one buffer, so that one launch covers every level of every image's pyramid.

A buffer has shape (images, planes, length). A launch has one program for each image and each row of a block table.
"""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from adaptdet.transfer import upload

PIXEL_BLOCK = 512  # Elements for each program
CELL_BLOCK = 128


class Map(NamedTuple):
    """A row-major map within each plane of a buffer."""

    height: int
    width: int
    start: int

    @property
    def stop(self) -> int:
        return self.start + self.height * self.width


def compile_triton(function: Callable[..., Any]) -> Any:
    """Like `triton.jit`, but the value of a parameter annotated as `int` never causes another compilation."""
    parameters = inspect.signature(function).parameters.values()
    return triton.jit(function, do_not_specialize=[item.name for item in parameters if item.annotation is int])


def lay_out_maps(sizes: Iterable[tuple[int, int]]) -> list[Map]:
    """Return consecutive maps of these heights and widths."""
    maps: list[Map] = []
    for height, width in sizes:
        maps.append(Map(height, width, maps[-1].stop if maps else 0))
    return maps


def make_block_table(entries: Sequence[Sequence[int]], block: int, device: torch.device) -> Tensor:
    """Split maps into blocks of `block` elements.

    Args:
        entries: for each map, its height, width and start, then any parameters of the kernel.

    Returns:
        (blocks, columns) int32: the index within its map of the block's first element, then the map's entry.
    """
    table = np.array(entries)
    counts = -(-table[:, 0] * table[:, 1] // block)
    first_indices = block * np.concatenate([np.arange(count) for count in counts])
    return upload(np.column_stack([first_indices, table.repeat(counts, 0)]).astype(np.int32), device)


def launch(kernel: Any, table: Tensor, buffer: Tensor, *arguments: Any) -> None:
    """Run `kernel(table, table's column count, buffer, *arguments)` on each block of each image in `buffer`."""
    with torch.cuda.device_of(buffer):
        kernel[len(table), len(buffer)](table, table.shape[1], buffer, *arguments)


@triton.jit
def locate_block(table: tl.tensor, column_count: tl.tensor, BLOCK: tl.constexpr) -> tuple:
    """Return this program's parameters, its map's height and width, and its elements' y, x, offset and mask.

    Past the end of the map, y and x repeat the last element, so loads that are addressed by them need no mask.
    """
    entry = table + tl.program_id(0) * column_count
    height = tl.load(entry + 1)
    width = tl.load(entry + 2)
    index = tl.load(entry) + tl.arange(0, BLOCK)
    clamped = tl.minimum(index, height * width - 1)
    return (
        entry + 4,
        height,
        width,
        clamped // width,
        clamped % width,
        tl.load(entry + 3) + index,
        index < height * width,
    )


@triton.jit
def get_image_offset(plane_count: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Return the int64 offset of this program's image in a buffer."""
    return tl.program_id(1).to(tl.int64) * plane_count * length


def run_smoke_test() -> None:
    """Compile and launch a trivial kernel. It raises an exception if Triton cannot run."""
    _store_zero[(1,)](torch.empty(1, device="cuda"))


@triton.jit
def _store_zero(output: tl.tensor) -> None:
    tl.store(output, 0.0)
