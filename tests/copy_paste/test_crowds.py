from dataclasses import replace

import pytest
import torch

from adaptdet.boxes import Detections, make_person_boxes
from adaptdet.copy_paste.crowds import compose_frame, compose_mosaic
from adaptdet.copy_paste.cutouts import CutoutBatch
from adaptdet.copy_paste.layout import PlacementModel
from adaptdet.features.crops import Window, compute_box_means
from adaptdet.scene.background import Background


@pytest.mark.parametrize("compose_crowd", [compose_frame, compose_mosaic])
def test_crowd_boxes_cover_exactly_the_pasted_pixels(compose_crowd):
    boxes = make_person_boxes(torch.tensor([[60.0, 50], [200, 130]]), torch.tensor([40.0, 80]))
    detections = replace(Detections.of(boxes, torch.ones(2)), tracks=torch.arange(2))
    masks = torch.zeros(2, 64, 32, 4, dtype=torch.uint8)
    masks[:, 7:57, 6:26] = 255
    cutouts = CutoutBatch(Window(64, 32, 50), detections, torch.zeros(2, 64, 32, 3, dtype=torch.uint8), masks)
    background = Background(torch.full((180, 260, 3), 255, dtype=torch.uint8))

    crowd = compose_crowd(cutouts, background, PlacementModel(boxes, None, 260, 180), torch.Generator().manual_seed(0))
    is_pasted = crowd.image[..., 0] < 128
    assert compute_box_means(is_pasted, crowd.boxes).min() > 0.85
    for x1, y1, x2, y2 in crowd.boxes.round().long().tolist():
        is_pasted[max(y1 - 1, 0) : y2 + 1, max(x1 - 1, 0) : x2 + 1] = False
    assert not is_pasted.any()
    assert crowd.visibility.min() < 0.9 < crowd.visibility.max()
    assert (background.image == 255).all()
