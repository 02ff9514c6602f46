"""The runtime's pre- and post-processing in torch, for a whole batch of frames on any device.

`adaptdet_runtime.detection.model` defines both in NumPy for one frame, and tests hold these twins equal to it.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from adaptdet.boxes import Detections
from adaptdet.nms import suppress_batch
from adaptdet_runtime.detection.model import (
    ALIGNMENT,
    MAX_CANDIDATES,
    MAX_VOTE_IOU,
    MIN_VOTER_FRACTION,
    PADDING,
    SOFT_NMS_SIGMA,
    Decoding,
)
from adaptdet_runtime.geometry import compute_heights, compute_iou, compute_sizes

MAX_BOX_PAIRS = 2**25  # Compared at once. Each takes about 24 bytes.


def preprocess_images(images: Tensor, width: int, height: int) -> Tensor:
    """Resize (B, H, W, 3) uint8 images to `width` by `height`, and pad them to the network's (B, 3, h, w) input."""
    planes = images.permute(0, 3, 1, 2).float()
    while planes.shape[3] >= 2 * width and planes.shape[2] >= 2 * height:
        planes = F.avg_pool2d(planes, 2)
    if planes.shape[2:] != (height, width):
        planes = F.interpolate(planes, (height, width), mode="bilinear")
    return F.pad(planes, (0, -width % ALIGNMENT, 0, -height % ALIGNMENT), value=PADDING).div_(255)


def select_candidates(boxes: Tensor, scores: Tensor, min_score: float) -> tuple[Tensor, Tensor]:
    """Keep each frame's K best cells, where K is the most that reach `min_score` in any frame, up to MAX_CANDIDATES.

    Args:
        boxes: (B, N, 4) the box of every cell.
        scores: (B, N) their probabilities.
        min_score: the lowest probability that matters. A frame with fewer than K such cells is padded with weaker ones.

    Returns:
        The (B, K, 4) boxes and (B, K) scores, best first, with K at least 1.
    """
    sorted_scores, order = scores.sort(dim=1, descending=True, stable=True)
    count = min(max(int((scores >= min_score).sum(1).max()), 1), MAX_CANDIDATES)
    return boxes.take_along_dim(order[:, :count, None], 1), sorted_scores[:, :count]


def postprocess_batch(boxes: Tensor, scores: Tensor, decoding: Decoding, width: int, height: int) -> Detections:
    """Apply `Decoding.postprocess` to every frame of a batch: clipping, size limits, NMS, box voting and soft-NMS.

    Args:
        boxes: (B, K, 4) in the pixels of frames of `width` by `height`, best first.
        scores: (B, K) their probabilities. Those below `decoding.floor` are padding.
        decoding: the thresholds.

    Returns:
        Detections on the CPU, sorted by index in the batch and then best first.
    """
    boxes = torch.stack([boxes[..., ::2].clamp(0, width), boxes[..., 1::2].clamp(0, height)], 3).flatten(2)
    scale = decoding.compute_scale(width, height)
    is_valid = (
        (scores >= decoding.floor)
        & (boxes[..., 2:] > boxes[..., :2]).all(2)
        & (scale * compute_sizes(boxes) >= decoding.min_size)
        & (scale * compute_heights(boxes) <= (decoding.max_height or math.inf))
    )
    scores = scores.where(is_valid, 0)
    indices, is_survivor = suppress_batch(boxes, scores.where(is_valid, -math.inf), decoding.max_iou, "union")
    if not indices.numel():
        return Detections.empty()
    chunk_size = max(MAX_BOX_PAIRS // (indices.shape[1] * scores.shape[1]), 1)
    chunks = zip(*(tensor.split(chunk_size) for tensor in (boxes, scores, indices, is_survivor)), strict=True)
    results = torch.cat([_vote_and_decay(*chunk, decoding=decoding) for chunk in chunks])
    results = results.take_along_dim(results[..., 4:].argsort(dim=1, descending=True, stable=True), 1).cpu()
    frames, rows = (results[..., 4] >= decoding.floor).nonzero().unbind(1)
    return Detections.of(results[frames, rows, :4], results[frames, rows, 4], frames)


def _vote_and_decay(
    boxes: Tensor, scores: Tensor, indices: Tensor, is_survivor: Tensor, *, decoding: Decoding
) -> Tensor:
    """Return the (B, S, 5) voted boxes and soft-NMS scores of the survivors of `suppress_batch`. Padding scores 0."""
    survivor_scores = scores.gather(1, indices) * is_survivor
    iou = compute_iou(boxes.take_along_dim(indices[..., None], 1)[:, :, None], boxes[:, None])
    is_confident = scores[:, None] >= MIN_VOTER_FRACTION * survivor_scores[..., None]
    votes = ((iou > min(decoding.vote_iou, MAX_VOTE_IOU)) & is_confident) * scores[:, None].square()
    max_iou_with_better = iou.take_along_dim(indices[:, None], 2).tril(-1).amax(2)
    decay = (-((max_iou_with_better - decoding.soft_iou).relu() / SOFT_NMS_SIGMA).square()).exp()
    return torch.cat([votes @ boxes / votes.sum(2, keepdim=True), (survivor_scores * decay)[..., None]], 2)
