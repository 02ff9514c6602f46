"""Removal of people from images: from an excluded region, from given boxes, and faces from a saved background."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from adaptdet.boxes import Detections, clip_boxes, make_person_boxes
from adaptdet.detectors.base import Detector
from adaptdet.io.video import Frame, Video
from adaptdet.scene.background import Background
from adaptdet.scene.region import Region
from adaptdet_runtime.geometry import compute_centres, compute_heights

MIN_PERSON_MARGIN = -0.5
MASK_GREY_LEVEL = 128


def inpaint_excluded_region(video: Video, region: Region, people: Detections, detector: Detector) -> Video:
    """Replace a region of every frame by the background, so that training sees no person in it.

    A uniform fill would instead corrupt the background that a model learns.

    Args:
        video: the frames to edit, lazily.
        region: the excluded region.
        people: detections outside the region, scored in SVM margins. Their pixels are kept where they extend into it.
        detector: finds posters and seated people in the background, which are inpainted too. It scores in margins.
    """
    background = Background.learn(video)
    region_mask = torch.from_numpy(region.to_pixel_mask(video.width, video.height))
    static_boxes = detector.detect(background.image, MIN_PERSON_MARGIN).boxes
    static_boxes = static_boxes[region.covers_tensors(static_boxes, video.width, video.height)]
    clean_background = inpaint_boxes(background.image, static_boxes)
    rows, columns = region_mask.nonzero().unbind(1)
    bounds = np.s_[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
    people = people.above(MIN_PERSON_MARGIN)

    def inpaint_frame(frame: Frame) -> Tensor:
        image = frame.image.cpu().clone()
        fill_mask = region_mask & ~make_box_mask(people.boxes[people.frames == frame.number], image)
        gains = background.estimate_gains(image)
        weights = F.adaptive_avg_pool2d(region_mask[None, ::8, ::8].float(), (gains.shape[1], gains.shape[2])) + 1e-6
        fill = (clean_background[bounds] * ((gains * weights).sum((1, 2)) / weights.sum())).clamp_(max=255).byte()
        image[bounds] = fill.where(fill_mask[bounds][..., None], image[bounds])
        return image

    return video.with_transform(inpaint_frame)


def mask_region(video: Video, region: Region | None) -> Video:
    """Fill `region` with grey in every frame, for images that the user may publish. None changes nothing."""
    if region is None:
        return video
    region_mask = torch.from_numpy(region.to_pixel_mask(video.width, video.height))[..., None]
    return video.with_transform(lambda frame: frame.image.masked_fill(region_mask, MASK_GREY_LEVEL))


def redact_faces(image: Tensor, people: Tensor) -> Tensor:
    """Return a copy of an (H, W, 3) uint8 `image`, with the head of each of (N, 4) `people` set to its mean colour."""
    image = image.clone()
    heights = compute_heights(people)
    heads = make_person_boxes(compute_centres(people) - F.pad(0.41 * heights[:, None], (1, 0)), 0.2 * heights, 1.0)
    for x1, y1, x2, y2 in to_pixel_bounds(heads, image):
        image[y1:y2, x1:x2] = image[y1:y2, x1:x2].float().mean((0, 1)).nan_to_num().byte()
    return image


def make_box_mask(boxes: Tensor, image: Tensor) -> Tensor:
    """Make the (H, W) bool mask of (N, 4) person `boxes` in `image`, enlarged to cover a stride."""
    mask = torch.zeros(image.shape[:2], dtype=torch.bool)
    enlarged_boxes = make_person_boxes(compute_centres(boxes), 1.1 * compute_heights(boxes), 0.5)
    for x1, y1, x2, y2 in to_pixel_bounds(enlarged_boxes, image):
        mask[y1:y2, x1:x2] = True
    return mask


def inpaint_boxes(image: Tensor, boxes: Tensor) -> Tensor:
    """Return a copy of an (H, W, 3) uint8 `image`, with each of (N, 4) `boxes` interpolated between its sides."""
    image = image.clone()
    for x1, y1, x2, y2 in to_pixel_bounds(boxes, image):
        if x2 > x1:
            left, right = (image[y1:y2, column, None].float() for column in (x1, x2 - 1))
            fractions = left.new_tensor(range(x2 - x1))[:, None] / (x2 - x1)
            image[y1:y2, x1:x2] = left.lerp(right, fractions).byte()
    return image


def to_pixel_bounds(boxes: Tensor, image: Tensor) -> list[list[int]]:
    """Clip (N, 4) `boxes` to an (H, W, ...) `image`, and round them to integers."""
    return clip_boxes(boxes, image.shape[1], image.shape[0]).round().long().tolist()
