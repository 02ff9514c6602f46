"""Non-maximum suppression (NMS) and box voting for a whole batch of images, on the device that holds the boxes."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from adaptdet.boxes import Detections
from adaptdet.kernels.dispatch import can_use_triton

MAX_PAIRS = 2**26  # Of boxes that are compared at once, which bounds the memory.
ITERATIONS_PER_ROUND = 8

# The area of which an intersection is a fraction: the weaker box's, the smaller box's, or that of their union.
Denominator = Literal["weaker", "smaller", "union"]


@dataclass(frozen=True, eq=False)
class PaddedBoxes:
    """The boxes of B images, each padded to N entries. A padding entry has a finite box and a score of -inf."""

    boxes: Tensor  # (B, N, 4)
    scores: Tensor  # (B, N)
    rows: Tensor  # (B, N) each entry's row index in the detections that it came from

    @classmethod
    def from_detections(cls, detections: Detections, image_count: int) -> "PaddedBoxes":
        """Pad detections whose `frames` are indices below `image_count`. It waits for the device once."""
        frames, order = detections.frames.sort(stable=True)
        bounds = torch.searchsorted(frames, torch.arange(image_count + 1, device=frames.device))
        indices = bounds[:-1, None] + torch.arange(int(bounds.diff().max()), device=frames.device)
        rows = order[indices.clamp(max=len(order) - 1)]
        return cls(detections.boxes[rows], detections.scores[rows], rows).where(indices < bounds[1:, None])

    def __getitem__(self, index: Tensor | slice | tuple[slice, slice]) -> "PaddedBoxes":
        return PaddedBoxes(self.boxes[index], self.scores[index], self.rows[index])

    def where(self, is_kept: Tensor) -> "PaddedBoxes":
        """Return a copy in which the entries outside the (B, N) mask are padding."""
        return replace(self, scores=self.scores.where(is_kept, -torch.inf))

    def gather(self, indices: Tensor) -> "PaddedBoxes":
        """Return each image's entries at its (B, K) `indices`."""
        return PaddedBoxes(
            _gather_boxes(self.boxes, indices), self.scores.gather(1, indices), self.rows.gather(1, indices)
        )

    def suppress(self, overlap: float, denominator: Denominator = "weaker") -> "PaddedBoxes":
        """Return the survivors of `suppress_batch`, by descending score."""
        indices, is_survivor = suppress_batch(self.boxes, self.scores, overlap, denominator)
        return self.gather(indices).where(is_survivor)

    def to_detections(self) -> tuple[Detections, Tensor]:
        """Return the entries that are not padding, with `frames` as image indices, and their `rows`."""
        entries = (self.scores > -torch.inf).nonzero().unbind(1)
        return Detections.of(self.boxes[entries], self.scores[entries], entries[0]), self.rows[entries]

    def to_cpu(self) -> "PaddedBoxes":
        """Return a copy on the CPU, after a single transfer."""
        table = torch.cat([self.boxes.double(), self.scores[..., None], self.rows[..., None]], 2).cpu()
        return PaddedBoxes(table[..., :4].float(), table[..., 4].float(), table[..., 5].long())


def suppress_batch(boxes: Tensor, scores: Tensor, overlap: float, denominator: Denominator) -> tuple[Tensor, Tensor]:
    """Run exact greedy NMS in every image. It usually waits for the device once.

    Args:
        boxes: (B, N, 4)
        scores: (B, N), with -inf for padding.
        overlap: a box is suppressed when its intersection with a better survivor exceeds this fraction of the
            `denominator`.

    Returns:
        (B, K) indices of each image's survivors by descending score, and a (B, K) mask that is False for padding.
    """
    scores, order = scores.sort(descending=True, stable=True)
    boxes = _gather_boxes(boxes.detach(), order)
    is_candidate = scores > -torch.inf
    if not is_candidate.numel():
        return order, is_candidate
    if can_use_triton(boxes):
        from adaptdet.kernels.cuda import nms as cuda

        is_survivor = cuda.find_survivors(boxes, is_candidate, overlap, denominator)
        max_count = int(is_survivor.sum(1).max())
    else:
        is_survivor, max_count = _find_survivors(boxes, is_candidate, overlap, denominator)
    ranks = _find_first(is_survivor, max_count)
    return order.gather(1, ranks), is_survivor.gather(1, ranks)


def vote_batch(survivors: Tensor, voters: Tensor, votes: Tensor, min_iou: float) -> Tensor:
    """Move (B, K, 4) `survivors` to the mean, by (B, N) `votes`, of the (B, N, 4) `voters` above `min_iou`."""
    means = []
    for boxes in survivors.split(max(MAX_PAIRS // max(votes.numel(), 1), 1), 1):
        weights = find_overlapping(boxes, voters, min_iou, "union") * votes[:, None]
        totals = weights.sum(2, keepdim=True)
        means.append(torch.where(totals > 0, weights @ voters / totals, boxes))
    return torch.cat(means, 1)


def _find_survivors(
    boxes: Tensor, is_candidate: Tensor, overlap: float, denominator: Denominator
) -> tuple[Tensor, int]:
    """Return the (B, N) survivors among boxes sorted by descending score, and the most that any image has.

    Each round takes a block of the best undecided boxes, and iterates "a box survives unless a better survivor
    overlaps it". Odd iterates hold only true survivors and even ones hold all of them, so the last odd one is safe to
    keep. What it suppresses is decided too, and the rest is left for another round.
    """
    is_survivor = torch.zeros_like(is_candidate)
    ranks = torch.arange(boxes.shape[1], device=boxes.device)
    while True:
        block = _find_first(is_candidate, max(MAX_PAIRS // is_candidate.numel(), 1))
        is_overlapping = find_overlapping(_gather_boxes(boxes, block), boxes, overlap, denominator)
        suppresses = (is_overlapping & (block[..., None] < ranks)).float()
        within_block = suppresses.gather(2, block[:, None].expand(-1, block.shape[1], -1))
        kept = undecided = is_candidate.gather(1, block)[:, None].float()
        for _ in range(2 * ITERATIONS_PER_ROUND - 1):
            kept = torch.baddbmm(undecided, kept, within_block, alpha=-1).relu()
        is_survivor = is_survivor | torch.zeros_like(is_survivor).scatter(1, block, kept[:, 0] > 0)
        is_candidate = is_candidate & ~is_survivor & ((kept @ suppresses)[:, 0] == 0)
        undecided_count, max_count = torch.stack([is_candidate, is_survivor]).sum(2).amax(1).tolist()
        if not undecided_count:
            return is_survivor, max_count


def find_overlapping(better: Tensor, weaker: Tensor, overlap: float, denominator: Denominator) -> Tensor:
    """Return (B, K, N) whether each pair of (B, K, 4) and (B, N, 4) boxes overlaps by more than `overlap`."""
    better = better[:, :, None]
    weaker = weaker[:, None]
    sides = better[..., 2:].minimum(weaker[..., 2:]) - better[..., :2].maximum(weaker[..., :2])
    intersections = sides.relu().prod(3)
    better_areas, areas = ((boxes[..., 2:] - boxes[..., :2]).prod(3) for boxes in (better, weaker))
    if denominator == "smaller":
        areas = areas.minimum(better_areas)
    elif denominator == "union":
        areas = areas + better_areas - intersections
    return intersections > overlap * areas


def _find_first(mask: Tensor, count: int) -> Tensor:
    """Return (B, count) the indices of each row's first True entries, followed by those of False ones."""
    return mask.byte().argsort(dim=1, descending=True, stable=True)[:, :count]


def _gather_boxes(boxes: Tensor, indices: Tensor) -> Tensor:
    return boxes.gather(1, indices[..., None].expand(-1, -1, 4))
