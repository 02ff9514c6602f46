"""The detection loss, with task-aligned label assignment (Feng et al., TOOD, 2021)."""

import torch
from torch import Tensor
from torch.nn import functional as F

from adaptdet.detectors.net.network import compute_cell_centres, decode_maps
from adaptdet_runtime.detection.model import STRIDE
from adaptdet_runtime.geometry import (
    compute_areas,
    compute_centres,
    compute_intersections,
    compute_iou,
    compute_side_lengths,
)

CELLS_PER_PERSON = 7
BOX_LOSS_WEIGHT = 4.0


@torch.no_grad()
def assign_targets(boxes: Tensor, logits: Tensor, cells: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Assign to each person the cells inside their box that already predict them best.

    Args:
        boxes: (B, C, 4) each cell's predicted box.
        logits: (B, C) each cell's predicted score.
        cells: (C, 2) the cells' centres.
        labels: (B, N, 5) boxes and weights. A weight of 0 marks a box to ignore. A weight below 1 lowers the target
            probability, and one above 1 scales the loss. A negative weight marks background, and its magnitude
            scales the loss.

    Returns:
        Each cell's (B, C) target probability, (B, C, 4) target box, and (B, C) loss weight.
    """
    label_boxes = labels[:, :, None, :4]
    weights = labels[..., 4:]
    half_sides = (compute_side_lengths(label_boxes) / 2).clamp(min=STRIDE / 2 + 0.01)  # Every box contains a cell.
    is_inside = ((cells - compute_centres(label_boxes)).abs() < half_sides).all(3)
    is_inside_person = is_inside & (weights > 0)
    is_on_anyone = is_inside_person.any(1, keepdim=True)
    iou = compute_iou(label_boxes, boxes[:, None])
    person_iou = iou * is_inside_person
    alignment = logits.sigmoid().sqrt()[:, None] * person_iou.square().square()
    is_top_cell = alignment >= alignment.topk(CELLS_PER_PERSON).values[..., -1:]
    best_iou, label_indices = (person_iou * is_top_cell).max(1)
    is_best_label = label_indices[:, None] == torch.arange(labels.shape[1], device=labels.device)[:, None]
    alignment = alignment * (is_top_cell & is_best_label)
    scale = (person_iou * (alignment > 0)).amax(2, keepdim=True) / alignment.amax(2, keepdim=True).clamp(min=1e-12)
    assigned = labels.gather(1, label_indices[..., None].expand(-1, -1, 5))
    targets = (alignment * scale).amax(1) * assigned[..., 4].clamp(max=1)
    # A cell inside a labelled person is ignored only if its prediction matches the ignored box.
    is_ignored = (is_inside & (weights == 0) & ((iou > 0.4) | ~is_on_anyone)).any(1)
    background_weights = ((is_inside * -weights).amax(1) * ~is_on_anyone[:, 0]).maximum(~is_ignored)
    return targets, assigned[..., :4], torch.where(best_iou > 0, assigned[..., 4].clamp(min=1), background_weights)


def compute_detection_loss(maps: Tensor, labels: Tensor) -> Tensor:
    """Return the cross-entropy of the scores plus the distance-IoU loss of the boxes.

    Args:
        maps: (B, 5, h, w) the output of `StudentNetwork`.
        labels: (B, N, 5) as `assign_targets` takes them.
    """
    boxes, logits = decode_maps(maps)
    cells = compute_cell_centres(maps.shape[2], maps.shape[3], maps.device)
    targets, target_boxes, weights = assign_targets(boxes, logits, cells, labels)
    score_loss = F.binary_cross_entropy_with_logits(logits, targets, weights, reduction="sum")

    intersections = compute_intersections(boxes, target_boxes)
    enclosing_sides = boxes[..., 2:].maximum(target_boxes[..., 2:]) - boxes[..., :2].minimum(target_boxes[..., :2])
    centre_offsets = (boxes[..., :2] + boxes[..., 2:] - target_boxes[..., :2] - target_boxes[..., 2:]) / 2
    iou = intersections / (compute_areas(boxes) + compute_areas(target_boxes) - intersections)
    box_losses = 1 - iou + centre_offsets.square().sum(2) / enclosing_sides.square().sum(2)
    box_loss = (box_losses * targets * weights).sum()
    return (score_loss + BOX_LOSS_WEIGHT * box_loss) / ((targets * weights).sum() + len(maps))
