"""What the teacher has reported so far."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from adaptdet.boxes import Detections, compute_max_overlaps
from adaptdet.methods.distill.labelling_settings import VerificationSettings
from adaptdet.methods.distill.verification_crops import CropQuery
from adaptdet_runtime.geometry import apply_nms, compute_ioa


@dataclass(frozen=True, eq=False)
class TeacherObservations:
    """The teacher's detections in key frames and in Q verification crops. Scores are margins."""

    key_frames: list[int]
    key_frame_detections: Detections
    query_boxes: Tensor = field(default_factory=lambda: torch.zeros(0, 4))  # (Q, 4) the boxes that it verified
    crop_results: Detections = field(default_factory=Detections.empty)  # Row for row, from `Teacher.verify_crops`

    def with_crop_results(self, queries: Sequence[CropQuery], results: Detections) -> Self:
        """Return a copy with one more batch of crops. A box that was queried at several tilts keeps its best result."""
        ascending_rows = results.scores.argsort(stable=True).tolist()
        best_rows = {(queries[row].frame_number, *queries[row].box.tolist()): row for row in ascending_rows}
        rows = sorted(best_rows.values())
        return replace(
            self,
            query_boxes=torch.cat([self.query_boxes, *(queries[row].box[None] for row in rows)]),
            crop_results=Detections.cat([self.crop_results, results[torch.tensor(rows, dtype=torch.int64)]]),
        )

    def deduplicate_crop_results(self, positive_margin: float, settings: VerificationSettings) -> Detections:
        """Return the crop results without those that repeat a better one, or a positive of the whole frame."""
        positives = self.key_frame_detections.above(positive_margin)
        overlaps = compute_max_overlaps(self.crop_results, positives, compute_symmetric_ioa)
        results = self.crop_results[overlaps < settings.max_key_frame_ioa]
        return Detections.cat(
            results[rows[apply_nms(results.boxes[rows].numpy(), results.scores[rows].numpy(), settings.nms_iou)]]
            for _, rows in results.group_by_frame()
        )


def compute_symmetric_ioa(first: Tensor, second: Tensor) -> Tensor:
    """Return the intersection of two broadcast (..., 4) boxes over the area of the smaller one."""
    return compute_ioa(first, second).maximum(compute_ioa(second, first))
