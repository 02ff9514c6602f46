"""Synthetic images of groups of people on a camera's background, in which every person is labelled.

Real frames cannot teach a detector to separate people who walk together: a window between two mined people may
hold a third, unmined one, so it is never made a negative.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Generator, Tensor

from adaptdet.boxes import clip_boxes, make_person_boxes
from adaptdet.copy_paste.compositing import composite_layers, flip_randomly, sample_layers
from adaptdet.copy_paste.cutouts import CutoutBatch
from adaptdet.copy_paste.layout import PlacementModel, sample_group_offsets, sample_seed
from adaptdet.copy_paste.selection import sample_balanced_rows
from adaptdet.features.crops import Window, crop_windows, resize_bytes, to_bytes
from adaptdet.scene.background import Background
from adaptdet_runtime.geometry import compute_centres, compute_heights

TILES_PER_SIDE = 4  # Of a mosaic. Each tile holds one group.
TILE_SIZE = (2.4, 3.0)  # Height and width, in person heights
MAX_GROUP_SIZE = 5
PRESENCE_PROBABILITY = 0.8  # Of each member of a group
MAX_SPACING = 0.34  # Between neighbours in a group, in person heights
RECOLOUR_PROBABILITY = 0.5  # A short video has few people, and a detector would overfit to their clothes.


@dataclass(frozen=True, eq=False)
class Crowd:
    """A synthetic image and its N people, from back to front."""

    image: Tensor  # (H, W, 3) uint8, on the cut-outs' device
    boxes: Tensor  # (N, 4) on the CPU
    visibility: Tensor  # (N,) the unoccluded fraction of each person, on the image's device


def compose_frame(
    cutouts: CutoutBatch, background: Background, placement: PlacementModel, generator: Generator
) -> Crowd:
    """Compose a whole frame: single people and pairs on `background`, each scaled to the height at their position."""
    window = cutouts.window
    boxes = placement.sample_frame_boxes(generator)
    scales = compute_heights(boxes)[:, None] / window.person_height
    sizes = (scales * torch.tensor([window.width, window.height])).round().long().clamp(min=1)
    layers = sample_layers(cutouts, boxes, generator)
    byte_scale = layers.new_tensor([1, 1, 1, 255])
    resized_layers = (
        resize_bytes(to_bytes(layer * byte_scale), height, width) / byte_scale
        for layer, (width, height) in zip(layers, sizes.tolist(), strict=True)
    )
    image = background.image.to(layers.device).float()
    visibility = composite_layers(image, resized_layers, (compute_centres(boxes) - sizes / 2).round().long())
    return Crowd(to_bytes(image), clip_boxes(boxes, placement.width, placement.height), visibility)


def compose_mosaic(
    cutouts: CutoutBatch, background: Background, placement: PlacementModel, generator: Generator
) -> Crowd:
    """Compose a mosaic of crops of `background`, each with a dense group of people at the cut-outs' own scale."""
    window = cutouts.window
    height = window.person_height
    tile = Window(
        max(round(TILE_SIZE[0] * height), window.height), max(round(TILE_SIZE[1] * height), window.width), height
    )
    tile_boxes = placement.sample_boxes(TILES_PER_SIDE**2, generator)
    tiles = crop_windows(background.image.to(cutouts.patches.device), tile_boxes, tile).float()
    image = tiles.unflatten(0, (TILES_PER_SIDE, TILES_PER_SIDE)).transpose(1, 2).flatten(2, 3).flatten(0, 1)

    corners = _sample_mosaic_corners(tile, window, generator)
    layers = cutouts.gather_rgba(sample_balanced_rows(cutouts.detections.tracks, len(corners), generator)).float()
    layers[..., :3] = _recolour_clothes(layers[..., :3], generator)
    layers[..., 3] /= 255
    visibility = composite_layers(image, flip_randomly(layers, generator), corners)
    centres = corners + torch.tensor([window.width, window.height]) / 2
    return Crowd(to_bytes(image), make_person_boxes(centres, torch.full((len(centres),), height)), visibility)


def _sample_mosaic_corners(tile: Window, window: Window, generator: Generator) -> Tensor:
    """(N, 2) the top left corner of each person's `window` in the mosaic, from back to front."""
    rng = np.random.default_rng(sample_seed(generator))
    groups = [sample_group_offsets(MAX_GROUP_SIZE, rng, MAX_SPACING) for _ in range(TILES_PER_SIDE**2)]
    offsets = torch.from_numpy(np.stack(groups)) * window.person_height
    max_corner = torch.tensor([tile.width - window.width, tile.height - window.height])
    corners_in_tile = (offsets + max_corner / 2).round().long().clamp(min=0).minimum(max_corner)
    tile_indices = torch.arange(TILES_PER_SIDE)
    tile_origins = torch.cartesian_prod(tile_indices * tile.width, tile_indices * tile.height)
    is_present = torch.rand(TILES_PER_SIDE**2, MAX_GROUP_SIZE, generator=generator) < PRESENCE_PROBABILITY
    corners = (tile_origins[:, None] + corners_in_tile)[is_present]
    return corners[corners[:, 1].argsort(stable=True)]


def _recolour_clothes(colours: Tensor, generator: Generator) -> Tensor:
    """Apply separate random gains to the upper and lower halves of (N, height, width, 3) float `colours`."""
    count, height = colours.shape[:2]
    noise = torch.randn(2, count, 1, 1, 4, generator=generator)
    strength = (torch.rand(count, 1, 1, 1, generator=generator) < RECOLOUR_PROBABILITY) + 0.2
    upper_gains, lower_gains = (0.45 * noise[..., :1] + 0.15 * noise[..., 1:]).mul(strength).exp().to(colours.device)
    lower_weight = torch.sigmoid(torch.arange(height, device=colours.device) - height / 2)[:, None, None]
    return (colours * upper_gains.lerp(lower_gains, lower_weight)).clamp(max=255)
