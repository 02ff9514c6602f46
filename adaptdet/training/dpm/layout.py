"""Initialisation of a component: the orientation of each positive, and the anchors of the parts."""

import torch
import torch.nn.functional as F
from torch import Tensor

from adaptdet.detectors.dpm.model import PART_SIZE, Component
from adaptdet.features.hog import mirror_features

INITIAL_PART_NORM = 0.1
INITIAL_DEFORMATION = (0.03, 0.0)  # The quadratic and the linear coefficient
COVERED_ENERGY_FACTOR = 0.1  # Scales the energy under a part, when the other parts are placed.


def align_orientations(features: Tensor) -> Tensor:
    """Mirror some of (N, rows, columns, 32) HOG `features`, so that all the people face the same way.

    This is 2-means in which each cluster must be the other's mirror image, started from the principal asymmetry.
    """
    asymmetry = (features - mirror_features(features)).flatten(1)
    signs = (asymmetry @ torch.linalg.eigh(asymmetry.T @ asymmetry).eigenvectors[:, -1]).sign()
    for _ in range(30):
        signs = (asymmetry @ (signs @ asymmetry) - signs * asymmetry.square().sum(1)).sign()
    return torch.where(signs[:, None, None, None] < 0, mirror_features(features), features)


def initialise_parts(component: Component, count: int) -> Component:
    """Add `count` parts, cut from the root at twice its resolution where they cover the most positive weight."""
    upsampled_root = F.interpolate(component.root.permute(2, 0, 1)[None], scale_factor=2, mode="bicubic")
    upsampled_root = upsampled_root[0].permute(1, 2, 0)
    energy = upsampled_root.relu().square().sum(2)

    def find_best_anchor(other_anchors: list[tuple[int, int]]) -> tuple[int, int]:
        remaining_energy = energy.clone()
        for y, x in other_anchors:
            remaining_energy[y : y + PART_SIZE, x : x + PART_SIZE] *= COVERED_ENERGY_FACTOR
        part_energy = F.avg_pool2d(remaining_energy[None], PART_SIZE, stride=1)[0]
        return divmod(int(part_energy.argmax()), part_energy.shape[1])

    anchors: list[tuple[int, int]] = []
    for _ in range(count):
        anchors.append(find_best_anchor(anchors))
    for index in list(range(count)) * 3:
        anchors[index] = find_best_anchor(anchors[:index] + anchors[index + 1 :])

    parts = torch.stack([upsampled_root[y : y + PART_SIZE, x : x + PART_SIZE].relu() for y, x in anchors])
    parts = INITIAL_PART_NORM * F.normalize(parts.flatten(1)).view_as(parts)
    deformation = torch.tensor(INITIAL_DEFORMATION).expand(count, 2, 2).clone()
    return Component(component.root, parts, torch.tensor(anchors), deformation, component.bias, component.margin)
