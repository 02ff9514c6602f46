"""Small inputs on which detection and training tools have often failed their users."""

import json

import pytest
import torch
from PIL import Image
from support import ConstantDetector, make_drawn_video

from adaptdet import load, read_detections, write_detections
from adaptdet.boxes import set_aspect_ratio
from adaptdet.demo import small_scene
from adaptdet.features.crops import resize_bytes
from adaptdet.training.cascade.generic import _is_near_miss
from adaptdet.training.still_images import load_usable_images
from adaptdet_runtime.geometry import compute_centres, compute_heights, compute_iou

BLACK_IMAGE = torch.zeros(100, 200, 3, dtype=torch.uint8)


@pytest.mark.parametrize("min_height", [57, 73, 101])
def test_box_is_accurate_in_odd_sized_frame(min_height):
    video, people, visibility = small_scene(fixture_count=0)
    person = people[visibility == 1][:1]
    (frame,) = video.select(person.frames)
    image = resize_bytes(frame.image, 360, 480)
    # The padding moves the person far from the origin, where an error in the scale factor is largest.
    image = image[torch.arange(-71, 360).clamp(min=0)][:, torch.arange(-287, 480).clamp(min=0)]
    assert image.shape[:2] == (431, 767)
    expected = 2 * person.boxes[0] + torch.tensor([287, 71] * 2)
    boxes = load("cascade", min_height=min_height).detect(image, -1).boxes
    best_box = boxes[compute_iou(set_aspect_ratio(expected), set_aspect_ratio(boxes)).argmax()]
    assert (compute_centres(best_box) - compute_centres(expected)).abs().max() < 0.06 * compute_heights(expected)


def test_isolated_window_at_threshold_keeps_box_and_score():
    boxes = [[10, 10, 40, 90], [120, 10, 150, 90]]
    detections = ConstantDetector(boxes, [0.001, 3.0]).detect(BLACK_IMAGE)
    assert detections.boxes.tolist() == boxes[::-1]
    assert detections.scores.tolist() == pytest.approx([3.0, 0.001])


def test_write_detections_consumes_stream(tmp_path):
    stream = ConstantDetector([[10, 10, 40, 90]], [1.0]).stream(make_drawn_video(lambda _: BLACK_IMAGE, 3))
    write_detections(tmp_path / "a.txt", stream)
    assert read_detections(tmp_path / "a.txt").frames.tolist() == [0, 1, 2]


def test_crowd_region_yields_no_training_sample(tmp_path):
    labels = [{"bbox": [10, 10, 30, 80]}, {"bbox": [35, 0, 100, 100], "iscrowd": 1}]
    document = {
        "categories": [{"id": 1, "name": "person"}],
        "images": [{"id": number, "file_name": "a.png"} for number in (1, 2)],
        "annotations": [label | {"image_id": number, "category_id": 1} for number in (1, 2) for label in labels],
    }
    Image.fromarray(BLACK_IMAGE.numpy()).save(tmp_path / "a.png")
    (tmp_path / "people.json").write_text(json.dumps(document))
    image = load_usable_images(tmp_path / "people.json", 50)[0]
    assert image.boxes.tolist() == [[10, 10, 40, 90]]
    nearby_boxes = torch.tensor([[12.0, 10, 24, 40], [26, 10, 38, 40]])
    assert _is_near_miss(image.boxes, image.ignored, nearby_boxes).tolist() == [True, False]
