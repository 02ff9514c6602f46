from dataclasses import replace

import numpy as np
import pytest
import supervision
import torch

from adaptdet import Detections, InputError, to_supervision

DETECTIONS = Detections.of(torch.tensor([[10.0, 20, 40, 90], [50, 5, 70, 60]]), torch.tensor([1.5, -0.25]))


def test_converted_detections_work_in_supervision():
    converted = to_supervision(replace(DETECTIONS, tracks=torch.tensor([3, 0])))
    assert (converted.xyxy.tolist(), converted.confidence.tolist()) == (
        DETECTIONS.boxes.tolist(),
        pytest.approx([1, 0.73], abs=0.01),
    )
    assert converted.tracker_id.tolist() == [3, 0] and to_supervision(DETECTIONS).tracker_id is None
    annotated_image = supervision.BoxAnnotator().annotate(np.zeros((100, 100, 3), np.uint8), converted)
    assert annotated_image[50, 10].any() and not annotated_image[50, 25].any()


def test_empty_detections_convert_and_several_frames_are_rejected():
    assert len(to_supervision(Detections.empty())) == 0
    with pytest.raises(InputError, match="one frame"):
        to_supervision(replace(DETECTIONS, frames=torch.arange(2)))
