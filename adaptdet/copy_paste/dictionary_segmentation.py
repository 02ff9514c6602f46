"""Segmentation of upright people by background subtraction, a mask dictionary and a guided filter.

Equation numbers are those of the boosted adaptation paper, section 2.2.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from adaptdet.boxes import Detections
from adaptdet.copy_paste.cutouts import CutoutBatch
from adaptdet.copy_paste.mask_dictionary import MaskDictionary, stretch_contrast
from adaptdet.copy_paste.selection import compute_track_quantiles
from adaptdet.features.crops import Window, crop_windows, to_bytes
from adaptdet.io.video import Video
from adaptdet.mining.static import iterate_frames_with_boxes
from adaptdet.scene.background import Background
from adaptdet.scene.subtraction import compute_change_probability

BATCH_SIZE = 64
DEFAULT_SPARSITY = 4
GUIDED_FILTER_SIZE = 5  # The paper's is 4, but an even kernel shifts the mask by a pixel.
GUIDED_FILTER_EPSILON = 1e-3
# Between these two, a cut-out is kept only if it is in the better half of its track.
MIN_QUALITY = 0.6
SUFFICIENT_QUALITY = 0.85


class SegmentationMasks(NamedTuple):
    """The result of each step of the segmentation, as (N, height, width) from 0 to 1."""

    subtracted: Tensor  # F
    reconstructed: Tensor  # R (Eq. 5)
    filtered: Tensor  # Q (Eq. 6)
    merged: Tensor  # A (Eq. 7)


def segment_people(
    patches: Tensor, subtracted: Tensor, window: Window, dictionary: MaskDictionary, sparsity: int
) -> SegmentationMasks:
    """Refine the masks of background subtraction (Eq. 5 to 7).

    Args:
        patches: (N, height, width, 3) uint8, each with a person at its centre.
        subtracted: (N, height, width) foreground probabilities.
        window: the geometry of both.
        dictionary: D of Eq. 5.
        sparsity: s of Eq. 5.
    """
    from kornia.filters import guided_blur

    # Clothes that match the background leave holes, but an aligned sample has a torso at its centre.
    filled = subtracted.maximum(dictionary.compute_core_mask(window).to(subtracted.device))
    reconstructed = dictionary.reconstruct_masks(filled, window, sparsity)
    # Thirty atoms give only a blurred outline. Where the reconstruction is near 0.4, the subtraction decides.
    reconstructed = stretch_contrast(reconstructed + 0.45 * (filled - 0.5), 0.3, 0.5)
    guidance = patches.permute(0, 3, 1, 2).float().mean(1, keepdim=True) / 255
    filtered = guided_blur(guidance, reconstructed[:, None], GUIDED_FILTER_SIZE, GUIDED_FILTER_EPSILON, "replicate")
    filtered = stretch_contrast(filtered[:, 0], 0.3, 0.85)
    return SegmentationMasks(subtracted, reconstructed, filtered, filtered.minimum(reconstructed))


def extract_cutout_batch(
    video: Video,
    people: Detections,
    background: Background,
    window: Window,
    dictionary: MaskDictionary,
    sparsity: int = DEFAULT_SPARSITY,
    device: torch.device | str = "cpu",
) -> CutoutBatch:
    """Crop and segment people, and drop those whose masks are of low quality.

    Args:
        video: the frames that `people` are in.
        people: tracked boxes that no other person overlaps much.
        background: of the camera, whose illumination the patches are given.
        window: the geometry of the patches.
        dictionary: D of Eq. 5.
        sparsity: s of Eq. 5.
        device: of the computation and of the result.
    """
    patches = torch.empty(len(people), window.height, window.width, 3, dtype=torch.uint8, device=device)
    masks = patches.new_empty(*patches.shape[:3], len(SegmentationMasks._fields))
    background_image = background.image.to(device)
    for image, rows in iterate_frames_with_boxes(video, people, "Segmenting people"):
        image = image.to(device)
        boxes = people.boxes[rows]
        frame_patches = crop_windows(image, boxes, window).float()
        background_patches = crop_windows(background_image, boxes, window).float()
        relit_patches = crop_windows(background.compensate_illumination(image), boxes, window).float()
        foreground = compute_change_probability(frame_patches.permute(0, 3, 1, 2), relit_patches.permute(0, 3, 1, 2))
        masks[rows, ..., 0] = to_bytes(255 * foreground)
        patches[rows] = to_bytes(
            frame_patches * (background_patches.mean((1, 2), True) + 1) / (relit_patches.mean((1, 2), True) + 1)
        )
    quality = torch.zeros(len(people), device=device)
    for start in range(0, len(people), BATCH_SIZE):
        batch = slice(start, start + BATCH_SIZE)
        batch_masks = segment_people(patches[batch], masks[batch, ..., 0] / 255, window, dictionary, sparsity)
        masks[batch] = to_bytes(255 * torch.stack(batch_masks, -1))
        quality[batch] = _compute_mask_quality(batch_masks, window)
    quality = quality.cpu()
    min_quality = max(MIN_QUALITY, float(quality.quantile(0.4))) if len(people) else MIN_QUALITY
    thresholds = compute_track_quantiles(people, quality, 0.5).clamp(min_quality, SUFFICIENT_QUALITY)
    return CutoutBatch(window, people, patches, masks)[quality >= thresholds]


def _compute_mask_quality(masks: SegmentationMasks, window: Window) -> Tensor:
    """(N,) from 0 to 1: high if the merged mask agrees with the subtraction and no row of the body is empty."""
    intersection = masks.merged.minimum(masks.subtracted).sum((1, 2))
    precision = intersection / masks.merged.sum((1, 2)).clamp(min=1)
    recall = intersection / masks.subtracted.sum((1, 2)).clamp(min=1)
    margin = round(max(0.0, window.height - 0.8 * window.person_height) / 2)
    row_widths = masks.merged[:, margin : window.height - margin].sum(2) / window.person_height
    return (precision * recall).sqrt() * (row_widths / 0.06).clamp(max=1).mean(1) ** 3
