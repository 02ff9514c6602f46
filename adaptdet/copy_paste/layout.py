"""Positions of pasted people: offsets within a group, and groups in a training crop or on the ground of a frame."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Generator, Tensor
from torch.nn import functional as F

from adaptdet.boxes import clip_boxes, make_person_boxes
from adaptdet.copy_paste.selection import sample_balanced_rows
from adaptdet.scene.perspective import Perspective, compute_foot_points
from adaptdet_runtime.geometry import compute_centres, compute_heights, compute_ioa

POSITION_STD = (0.8, 0.3)  # Of a sampled foot point from an observed one, in x and y, in person heights
MAX_CROP_GROUP_SIZE = 11
FRAME_GROUP_COUNT_RANGE = (3, 13)  # The upper bound is exclusive.
PAIR_FRACTION = 0.4  # Of the groups in a frame. The others are one person.
MAX_OCCLUDED_FRACTION = 0.6  # Of a box in a frame, by one nearer person


def sample_seed(generator: Generator) -> int:
    """Draw a seed for another random number generator."""
    return int(torch.randint(2**31, (), generator=generator))


def sample_group_offsets(count: int, rng: np.random.Generator, max_spacing: float = 0.5) -> np.ndarray:
    """Sample a group of people who stand side by side, often overlapping, in anything from a row to a cluster.

    Args:
        count: the number of people.
        rng: the source of randomness.
        max_spacing: the largest horizontal distance between neighbours, in person heights.

    Returns:
        (count, 2) the x and y of each foot point relative to the group's centre, in person heights.
    """
    x = rng.uniform(max_spacing / 5, max_spacing, count).cumsum()
    return np.array([x - x.sum() / count, rng.normal(0, rng.uniform(0.03, 0.35), count)]).T


def sample_crop_positions(side: int, size: float, slope: float, rng: np.random.Generator) -> np.ndarray:
    """Sample one or two groups of people in a square training crop.

    Args:
        side: the crop's side in pixels.
        size: the size in pixels of a person at the crop's centre.
        slope: the increase of a person's size per pixel that the foot point is lower.
        rng: the source of randomness.

    Returns:
        (N, 3) the x and y of each foot point and the person's size, sorted from back to front.
    """
    groups = []
    for _ in range(rng.integers(1, 3)):
        x, y = size * sample_group_offsets(int(rng.integers(1, MAX_CROP_GROUP_SIZE + 1)), rng).T
        y += rng.uniform(-0.3, 0.3) * side
        sizes = np.maximum(size + slope * y, 0.5 * size) * np.exp(rng.normal(0, 0.06, len(y)))
        groups.append(np.array([x + rng.uniform(0, side), (side + size) / 2 + y, sizes]).T)
    positions = np.concatenate(groups)
    return positions[positions[:, 1].argsort()]


@dataclass(frozen=True, eq=False)
class PlacementModel:
    """The distribution of people's positions and heights in one camera's frames."""

    observed_boxes: Tensor  # (N, 4) with N >= 1
    perspective: Perspective | None  # Without it, a sampled box has the height of the observed box that it is near.
    width: int  # Of a frame
    height: int

    def sample_boxes(self, count: int, generator: Generator) -> Tensor:
        """Sample (count, 4) boxes near `observed_boxes`, uniformly over the occupied cells of a grid."""
        observed_heights = compute_heights(self.observed_boxes)
        cells = (compute_foot_points(self.observed_boxes) / observed_heights.median() * 2).floor()
        cell_indices = cells.unique(dim=0, return_inverse=True)[1]
        anchors = self.observed_boxes[sample_balanced_rows(cell_indices, count, generator)]
        noise = torch.randn(count, 3, generator=generator)
        heights = compute_heights(anchors)
        foot_points = compute_foot_points(anchors) + noise[:, :2] * torch.tensor(POSITION_STD) * heights[:, None]
        if self.perspective:
            heights = self.perspective.predict_height(foot_points) * (self.perspective.spread * noise[:, 2]).exp()
        boxes = make_person_boxes(foot_points - F.pad(heights[:, None] / 2, (1, 0)), heights)
        is_valid = (self._compute_in_frame_fractions(boxes) > 0.95) & (heights > 0.8 * observed_heights.min())
        return torch.where(is_valid[:, None], boxes, anchors)

    def sample_frame_boxes(self, generator: Generator) -> Tensor:
        """Sample the (N, 4) boxes of single people and pairs for one frame, sorted from back to front."""
        rng = np.random.default_rng(sample_seed(generator))
        anchors = self.sample_boxes(int(rng.integers(*FRAME_GROUP_COUNT_RANGE)), generator)
        groups = [sample_group_offsets(2 if rng.random() < PAIR_FRACTION else 1, rng) for _ in anchors]
        anchors = anchors.repeat_interleave(torch.tensor([len(group) for group in groups]), 0)
        heights = compute_heights(anchors)
        offsets = torch.from_numpy(np.concatenate(groups)).float()
        boxes = make_person_boxes(compute_centres(anchors) + offsets * heights[:, None], heights)
        boxes = boxes[self._compute_in_frame_fractions(boxes) > 0.7]
        boxes = boxes[boxes[:, 3].argsort(stable=True)]
        return boxes[(compute_ioa(boxes[:, None], boxes).triu(1) < MAX_OCCLUDED_FRACTION).all(1)]

    def _compute_in_frame_fractions(self, boxes: Tensor) -> Tensor:
        return compute_ioa(boxes, clip_boxes(boxes, self.width, self.height))
