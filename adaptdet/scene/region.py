"""The excluded region, for boxes that are tensors."""

import torch
from torch import Tensor

from adaptdet.boxes import Detections
from adaptdet_runtime.detection import region
from adaptdet_runtime.detection.view import NO_SHIFT, Shift


class Region(region.Region):
    """A part of the frame in which nobody is reported, mined or learned from.

    Example:
        >>> door = Region.read("0,0 50,0 50,100 0,100", 200, 100)
        >>> door.covers_tensors(torch.tensor([[10.0, 10, 30, 60], [90, 10, 110, 60]]), 200, 100).tolist()
        [True, False]
    """

    def covers_tensors(self, boxes: Tensor, width: int, height: int, shift: Shift = NO_SHIFT) -> Tensor:
        """Like `covers`, for (N, 4) tensors on any device."""
        return torch.from_numpy(self.covers(boxes.detach().cpu().numpy(), width, height, shift)).to(boxes.device)

    def filter_detections(self, detections: Detections, width: int, height: int) -> Detections:
        """Return the detections outside the region, in frames of this size."""
        return detections[~self.covers_tensors(detections.boxes, width, height)]
