"""The twin of greedy NMS in `adaptdet.nms`: one program for each image, and no matrix of overlaps."""

import torch
import triton.language as tl
from torch import Tensor

from adaptdet.kernels.cuda.maps import compile_triton

BOX_BLOCK = 1024


def find_survivors(boxes: Tensor, is_candidate: Tensor, overlap: float, denominator: str) -> Tensor:
    """Return the (B, N) survivors among (B, N, 4) `boxes` sorted by descending score, whose candidates come first."""
    is_alive = is_candidate.to(torch.int8)
    options = float(overlap), int(denominator == "smaller"), int(denominator == "union")
    with torch.cuda.device_of(boxes):
        _suppress_boxes[(len(boxes),)](
            boxes.float().contiguous(), is_alive, boxes.shape[1], *options, BOX_BLOCK, num_warps=8
        )
    return is_alive.bool()


@compile_triton
def _suppress_boxes(
    boxes: tl.tensor,
    is_alive: tl.tensor,
    count: int,
    overlap: float,
    is_of_smaller: int,
    is_of_union: int,
    BLOCK: tl.constexpr,
) -> None:
    boxes += tl.program_id(0).to(tl.int64) * count * 4
    is_alive += tl.program_id(0).to(tl.int64) * count
    survivor = count * 0
    while survivor < count:
        left = tl.load(boxes + 4 * survivor)
        top = tl.load(boxes + 4 * survivor + 1)
        right = tl.load(boxes + 4 * survivor + 2)
        bottom = tl.load(boxes + 4 * survivor + 3)
        survivor_area = (right - left) * (bottom - top)
        next_survivor = count
        for start in range(survivor + 1, count, BLOCK):
            index = start + tl.arange(0, BLOCK)
            is_tested = tl.load(is_alive + index, index < count, 0) != 0
            x1 = tl.load(boxes + 4 * index, index < count, 0.0)
            y1 = tl.load(boxes + 4 * index + 1, index < count, 0.0)
            x2 = tl.load(boxes + 4 * index + 2, index < count, 0.0)
            y2 = tl.load(boxes + 4 * index + 3, index < count, 0.0)
            intersection = tl.maximum(tl.minimum(x2, right) - tl.maximum(x1, left), 0.0)
            intersection *= tl.maximum(tl.minimum(y2, bottom) - tl.maximum(y1, top), 0.0)
            area = (x2 - x1) * (y2 - y1)
            area = tl.where(is_of_smaller != 0, tl.minimum(area, survivor_area), area)
            area = tl.where(is_of_union != 0, area + survivor_area - intersection, area)
            is_suppressed = intersection > overlap * area
            tl.store(is_alive + index, 0, is_tested & is_suppressed)
            next_survivor = tl.minimum(next_survivor, tl.min(tl.where(is_tested & ~is_suppressed, index, count)))
        tl.debug_barrier()  # The next survivor's pass reads flags that other threads have written.
        survivor = next_survivor
