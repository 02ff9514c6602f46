"""Synthetic positives: cut-outs matted onto the background at new positions (boosted adaptation, Eq. 8)."""

import torch
from torch import Generator, Tensor
from torch.nn import functional as F

from adaptdet.copy_paste.compositing import matte_layers, sample_layers
from adaptdet.copy_paste.cutouts import CutoutBatch
from adaptdet.copy_paste.layout import PlacementModel
from adaptdet.features.crops import crop_windows, to_bytes
from adaptdet.progress import track_progress
from adaptdet.scene.background import Background

BATCH_SIZE = 64


def synthesize_positives(
    cutouts: CutoutBatch,
    background: Background,
    placement: PlacementModel,
    count: int,
    generator: Generator,
    neighbour_fraction: float = 0,
) -> Tensor:
    """Matte random cut-outs onto crops of `background` at positions that `placement` samples.

    Args:
        cutouts: at least one.
        background: B of Eq. 8.
        placement: where people stand, and how tall they are there.
        count: the number of samples.
        generator: the source of randomness.
        neighbour_fraction: the fraction of samples with a second person behind the first.

    Returns:
        (count, height, width, 3) uint8 in the cut-outs' window and on their device.
    """
    window = cutouts.window
    background_image = background.image.to(cutouts.patches.device).float()
    all_boxes = placement.sample_boxes(count, generator)
    positives = cutouts.patches.new_empty(count, window.height, window.width, 3)
    for start in track_progress(range(0, count, BATCH_SIZE), "Synthesizing positives"):
        boxes = all_boxes[start : start + BATCH_SIZE]
        patches = crop_windows(background_image, boxes, window)
        neighbour_rows = (torch.rand(len(boxes), generator=generator) < neighbour_fraction).nonzero()[:, 0]
        if len(neighbour_rows):
            neighbours = sample_layers(cutouts, boxes[neighbour_rows], generator)
            neighbours = _shift_layers(neighbours, window.person_height, generator)
            patches[neighbour_rows] = matte_layers(neighbours, patches[neighbour_rows])
        layers = sample_layers(cutouts, boxes, generator)
        positives[start : start + BATCH_SIZE] = to_bytes(matte_layers(layers, patches))
    return positives


def _shift_layers(layers: Tensor, person_height: float, generator: Generator) -> Tensor:
    """Shift all `layers` by one random offset: sideways, and up as if farther from the camera."""
    side_draw, x_draw, y_draw = torch.rand(3, generator=generator).tolist()
    x_shift = min(round((0.2 + 0.25 * x_draw) * person_height), layers.shape[2] - 1) * (1 if side_draw < 0.5 else -1)
    y_shift = min(round(0.2 * y_draw * person_height), layers.shape[1] - 1)
    return F.pad(layers, (0, 0, x_shift, -x_shift, -y_shift, y_shift))
