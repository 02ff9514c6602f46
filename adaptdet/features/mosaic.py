"""Maps of many sizes side by side on one canvas, so that each operation on a GPU covers a whole pyramid."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

Size = tuple[int, int]

WIDTH_ALIGNMENT = 16  # Lets a kernel store whole vectors.


@dataclass(frozen=True)
class Mosaic:
    """The positions of several maps in one large map."""

    height: int
    width: int
    sizes: tuple[Size, ...]
    corners: tuple[Size, ...]  # The row and column at which each map starts

    @staticmethod
    @lru_cache(maxsize=64)
    def from_sizes(sizes: tuple[Size, ...], margin: int = 0) -> "Mosaic":
        """Return the smallest of several shelf packings, in which each map has its own `margin` on every side."""
        outer_sizes = [(rows + 2 * margin, columns + 2 * margin) for rows, columns in sizes]
        max_columns = max(columns for _, columns in outer_sizes)
        widths = {max_columns, *(max_columns + columns for _, columns in outer_sizes)}
        aligned_widths = sorted({width + -width % WIDTH_ALIGNMENT for width in widths})
        packings = (_pack_shelves(outer_sizes, width) for width in aligned_widths)
        height, width, corners = min(packings, key=lambda packing: packing[0] * packing[1])
        return Mosaic(height, width, sizes, tuple((top + margin, left + margin) for top, left in corners))

    def iterate_slices(self, window: Sequence[int] = (1, 1)) -> Iterator[tuple[slice, slice]]:
        """Yield, for each map, the rows and columns of the corners at which a `window` lies wholly inside it."""
        for (top, left), (rows, columns) in zip(self.corners, self.sizes, strict=True):
            yield slice(top, top + max(rows - window[0] + 1, 0)), slice(left, left + max(columns - window[1] + 1, 0))

    def compute_map_indices(self, window: Size) -> np.ndarray:
        """Return (height, width) the index of the map that contains a `window` with its corner there, or -1."""
        indices = np.full((self.height, self.width), -1, np.int32)
        for index, area in enumerate(self.iterate_slices(window)):
            indices[area] = index
        return indices


def _pack_shelves(sizes: Sequence[Size], width: int) -> tuple[int, int, list[Size]]:
    """Put the maps, tallest first, on the first shelf with room. Return the height, the width and the corners."""
    used_widths: dict[int, int] = {}  # By each shelf's top row
    corners = [(0, 0)] * len(sizes)
    height = 0
    for index, (rows, columns) in sorted(enumerate(sizes), key=lambda item: -item[1][0]):
        top = next((top for top, used_width in used_widths.items() if used_width + columns <= width), height)
        corners[index] = top, used_widths.get(top, 0)
        used_widths[top] = corners[index][1] + columns
        height = max(height, top + rows)
    return height, width, corners
