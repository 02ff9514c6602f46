"""Segmentation of people in any pose: the filled contours of background subtraction, or else of GrabCut."""

import cv2
import numpy as np
import torch

from adaptdet.boxes import Detections
from adaptdet.copy_paste.cutouts import Cutout
from adaptdet.copy_paste.selection import compute_neighbour_overlaps, find_inside_frame, rank_within_tracks
from adaptdet.parallel import map_parallel
from adaptdet.scene.foreground import subtract_background
from adaptdet_runtime.geometry import compute_sizes

MAX_CUTOUTS = 300
MAX_GRABCUTS = 80
MIN_CONFIDENCE = 0.7
MAX_OVERLAP = 0.12  # The fraction of a person's box that the other boxes cover, summed
FOREGROUND_THRESHOLD = 110  # Of 255
MASK_FILL_RANGE = (0.25, 0.92)  # The fraction of its box that a valid mask fills
MIN_MASK_EXTENT = 0.8  # The fraction of the box's longer side that a valid mask spans
CROP_MARGIN = 4  # Pixels around the box
ILLUMINATION_MARGIN = 40  # Pixels around the crop, from which the illumination is estimated


def extract_cutouts(images: dict[int, np.ndarray], people: Detections, background: np.ndarray | None) -> list[Cutout]:
    """Cut out the confident, isolated people inside the frame, balanced over tracks and preferring large ones.

    Args:
        images: (H, W, 3) uint8 frames by frame number.
        people: all the people in `images`, in those images' pixels, with confidences from 0 to 1 as scores.
        background: (H, W, 3) uint8, or None for a moving camera.

    Returns:
        At most `MAX_CUTOUTS` cut-outs. A person whose mask is incomplete is left out.
    """
    height, width = next(iter(images.values())).shape[:2]
    is_isolated = compute_neighbour_overlaps(people, people, torch.sum) < MAX_OVERLAP
    people = people[is_isolated & (people.scores >= MIN_CONFIDENCE) & find_inside_frame(people.boxes, width, height)]
    ranks = rank_within_tracks(people, lambda count: torch.randperm(count, generator=torch.Generator().manual_seed(0)))
    people = people[(ranks.sqrt() / compute_sizes(people.boxes)).argsort(stable=True)[:MAX_CUTOUTS]]

    def segment_row(row: int) -> Cutout | None:
        return _segment_person(
            images[int(people.frames[row])], people.boxes[row].numpy(), background, row < MAX_GRABCUTS
        )

    return [cutout for cutout in map_parallel(segment_row, range(len(people))) if cutout]


def _segment_person(
    image: np.ndarray, box: np.ndarray, background: np.ndarray | None, allow_grabcut: bool
) -> Cutout | None:
    left, top, right, bottom = (box + np.array([-1, -1, 1, 1]) * CROP_MARGIN).round().clip(0).astype(int).tolist()
    pixels = image[top:bottom, left:right]
    box_in_crop = box - (left, top, left, top)
    if background is not None:
        margin = ILLUMINATION_MARGIN
        context = np.s_[max(top - margin, 0) : bottom + margin, max(left - margin, 0) : right + margin]
        foreground = subtract_background(image[context], background[context])[min(top, margin) :, min(left, margin) :]
        cutout = _make_cutout(pixels, foreground[: len(pixels), : pixels.shape[1]], box_in_crop)
        if cutout:
            return cutout
    return _make_cutout(pixels, _run_grabcut(pixels, box_in_crop), box_in_crop) if allow_grabcut else None


def _make_cutout(pixels: np.ndarray, foreground: np.ndarray, box: np.ndarray) -> Cutout | None:
    """Fill the contours of the (H, W) uint8 `foreground` within `box`. Returns None if the mask is not valid."""
    x1, y1, x2, y2 = box.round().astype(int).tolist()
    mask = np.zeros_like(foreground)
    mask[y1:y2, x1:x2] = foreground[y1:y2, x1:x2] > FOREGROUND_THRESHOLD
    closed_mask = cv2.morphologyEx(mask, cv2.MORPH_CLOSE, np.ones((3, 3), np.uint8))
    contours = cv2.findContours(closed_mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    cv2.drawContours(mask, [contour for contour in contours if len(contour) > 3], -1, (1,), cv2.FILLED)
    fill_fraction = mask.sum() / max((x2 - x1) * (y2 - y1), 1)
    extent = max(cv2.boundingRect(mask)[2:])
    if not (MASK_FILL_RANGE[0] < fill_fraction < MASK_FILL_RANGE[1] and extent > MIN_MASK_EXTENT * compute_sizes(box)):
        return None
    return Cutout.from_rgba(np.dstack([pixels, cv2.GaussianBlur(255 * mask, (3, 3), 0.5)]), box)


def _run_grabcut(pixels: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Segment from an elliptical prior in `box`. Returns (H, W) uint8, 255 on the foreground."""
    x1, y1, x2, y2 = box.round().astype(int).tolist()
    if min(x2 - x1, y2 - y1) < 6:
        return np.zeros(pixels.shape[:2], np.uint8)
    centre = ((x1 + x2) // 2, (y1 + y2) // 2)
    trimap = np.full(pixels.shape[:2], cv2.GC_BGD, np.uint8)
    trimap[y1:y2, x1:x2] = cv2.GC_PR_BGD
    for label, x_fraction, y_fraction in ((cv2.GC_PR_FGD, 0.38, 0.48), (cv2.GC_FGD, 0.1, 0.36)):
        axes = (int(x_fraction * (x2 - x1)), int(y_fraction * (y2 - y1)))
        cv2.ellipse(trimap, centre, axes, 0, 0, 360, (label,), cv2.FILLED)
    cv2.setRNGSeed(0)
    background_gmm, foreground_gmm = np.zeros((2, 1, 65))
    cv2.grabCut(
        np.ascontiguousarray(pixels), trimap, (0, 0, 1, 1), background_gmm, foreground_gmm, 2, cv2.GC_INIT_WITH_MASK
    )
    return 255 * (trimap & 1)
