"""Split a large frame into overlapping tiles, for a detector whose resizing would make small people undetectable."""

import math
from itertools import product

import numpy as np
from torch import Tensor

BORDER_PIXELS = 2  # A box this near to a tile's inner edge may be truncated.

Tile = tuple[int, int, int, int]  # x1, y1, x2, y2


def compute_tiles(width: int, height: int, side: int, overlap: int) -> list[Tile]:
    """Return the fewest tiles of at most `side` pixels that cover the frame and overlap by `overlap` pixels."""

    def compute_intervals(length: int) -> list[tuple[int, int]]:
        size = min(side, length)
        count = 1 + math.ceil((length - size) / (side - overlap))
        return [(int(start), int(start) + size) for start in np.linspace(0, length - size, count)]

    return [(x1, y1, x2, y2) for (y1, y2), (x1, x2) in product(compute_intervals(height), compute_intervals(width))]


def find_untruncated_boxes(boxes: Tensor, tile: Tile, width: int, height: int) -> Tensor:
    """Return (N,) bool: the (N, 4) boxes, in the frame's pixels, that touch no edge of `tile` inside the frame."""
    edges = boxes.new_tensor(tile)
    is_inside = (boxes - edges) * boxes.new_tensor([1, 1, -1, -1]) > BORDER_PIXELS
    return (is_inside | (edges == boxes.new_tensor([0, 0, width, height]))).all(1)
