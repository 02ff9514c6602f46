"""A DPM's weights. Each component represents a mirrored pair: side 0 as stored, and side 1 its mirror image."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from adaptdet.detectors.dpm.deformation import compute_shift_costs
from adaptdet.features.hog import CHANNELS, mirror_features
from adaptdet.kernels.parts import Filters, to_fixed_point
from adaptdet.transfer import upload

PART_SIZE = 6
BIAS_OCTAVES = 3


@dataclass(frozen=True)
class ComponentGeometry:
    """A component's sizes as plain numbers, from which a scan is planned. Pairs are (rows, columns)."""

    root_size: tuple[int, ...]
    part_size: tuple[int, ...]
    margin: tuple[float, ...]
    heights: tuple[float, ...]
    anchors: tuple[tuple[int, int], ...]  # Of side 0

    @property
    def person_rows(self) -> float:
        return self.root_size[0] - 2 * self.margin[0]

    @property
    def paired_anchors(self) -> np.ndarray:
        """(2, P, 2) the anchors of both sides."""
        mirrored = [(row, 2 * self.root_size[1] - self.part_size[1] - column) for row, column in self.anchors]
        return np.array([self.anchors, mirrored], np.int64).reshape(2, -1, 2)


@dataclass(frozen=True, eq=False)
class FilterPair:
    """Both sides of a component, ready for a scan."""

    geometry: ComponentGeometry
    roots: Tensor  # (2, rows, columns, 32)
    parts: Tensor  # (2, P, part rows, part columns, 32)
    anchors: Tensor  # (2, P, 2)
    costs: Tensor  # (2, P, 2, shifts)
    bias: Tensor  # (3,)

    @cached_property
    def arrays(self) -> tuple[Filters, Filters, np.ndarray, np.ndarray, np.ndarray]:
        """The CPU kernels' form: filters in fixed point, and both sides' parts along one axis."""
        flattened = (tensor.flatten(0, 1) for tensor in (self.parts, self.anchors, self.costs))
        roots, parts, anchors, costs, bias = (
            tensor.detach().contiguous().numpy() for tensor in (self.roots, *flattened, self.bias)
        )
        return to_fixed_point(roots), to_fixed_point(parts), anchors, costs, bias


class Component(nn.Module):
    """A root filter with P parts at twice its resolution. P may be 0, and omitted tensors are zero.

    Args:
        root: (rows, columns, 32)
        parts: (P, part rows, part columns, 32)
        anchors: (P, 2) each part's resting row and column from the root's corner, in part cells.
        deformation: (P, 2, 2) for y and x, the weights (a, b) of a shift's cost a * shift² - b * shift.
        bias: (3,) for roots on 4-pixel cells, in the first octave of 8-pixel cells, and in later ones.
        margin: (2,) rows and columns of the root, on each side, that lie outside the person.
        heights: (2,) the minimum and maximum height of person to scan for, in pixels; 0 sets no limit.
        regression: (2, 4, 2P + 3) for each side and corner coordinate, the box predictor's weights.
    """

    anchors: Tensor
    margin: Tensor
    heights: Tensor
    regression: Tensor

    def __init__(
        self,
        root: Tensor,
        parts: Tensor | None = None,
        anchors: Tensor | None = None,
        deformation: Tensor | None = None,
        bias: Tensor | None = None,
        margin: Tensor | None = None,
        heights: Tensor | None = None,
        regression: Tensor | None = None,
    ) -> None:
        super().__init__()

        def reshape_or_zero(tensor: Tensor | None, *shape: int) -> Tensor:
            return root.new_zeros(shape) if tensor is None else tensor.to(root).reshape(shape)

        parts = root.new_zeros(0, PART_SIZE, PART_SIZE, CHANNELS) if parts is None else parts
        self.root = nn.Parameter(reshape_or_zero(root, *root.shape[:2], CHANNELS))
        self.parts = nn.Parameter(reshape_or_zero(parts, *parts.shape[:3], CHANNELS))
        self.deformation = nn.Parameter(reshape_or_zero(deformation, len(parts), 2, 2))
        self.bias = nn.Parameter(reshape_or_zero(bias, BIAS_OCTAVES))
        self.register_buffer("anchors", reshape_or_zero(anchors, len(parts), 2).long())
        self.register_buffer("margin", reshape_or_zero(margin, 2))
        self.register_buffer("heights", reshape_or_zero(heights, 2))
        self.register_buffer("regression", reshape_or_zero(regression, 2, 4, 2 * len(parts) + 3))

    def read_geometry(self) -> ComponentGeometry:
        """Return the sizes on the host. It waits for the device once."""
        margin, heights, *anchors = torch.vstack([self.margin, self.heights, self.anchors]).tolist()
        cells = tuple((int(row), int(column)) for row, column in anchors)
        return ComponentGeometry(self.root.shape[:2], self.parts.shape[1:3], tuple(margin), tuple(heights), cells)

    def make_filter_pair(self, transform: Tensor) -> FilterPair:
        """Apply the feature transform P of Eq. 6 to the filters. Tr(WᵀPΦ) = <PᵀW, Φ>, so a scan pays nothing for P."""
        geometry = self.read_geometry()
        roots, parts = (
            torch.stack([filters, mirror_features(filters)]) @ transform for filters in (self.root, self.parts)
        )
        costs = compute_shift_costs(self.deformation)
        mirrored_costs = torch.stack([costs[:, 0], costs[:, 1].flip(1)], 1)
        anchors = upload(geometry.paired_anchors, transform.device)
        return FilterPair(geometry, roots, parts, anchors, torch.stack([costs, mirrored_costs]), self.bias)

    def stack_filters(self) -> Tensor:
        """Return (cells, 32) the root's cells and then each part's: the transpose of the paper's W_a."""
        return torch.cat([self.root.flatten(0, 1), self.parts.flatten(0, 2)])

    def to_vector(self) -> Tensor:
        """Return every weight in which a score is linear: filters, deformation, bias."""
        return torch.cat([self.stack_filters().flatten(), self.deformation.flatten(), self.bias])

    def set_vector(self, vector: Tensor) -> None:
        """The inverse of `to_vector`."""
        nn.utils.vector_to_parameters(vector.detach().clone(), [self.root, self.parts, self.deformation, self.bias])
