from dataclasses import replace

import numpy as np
from support import read_images

from adaptdet.demo import small_scene
from adaptdet_runtime import Model
from adaptdet_runtime.detection.motion_gate import GatedModel
from adaptdet_runtime.geometry import compute_iou
from adaptdet_runtime.video.base import FramePixels


def test_still_frames_are_not_scanned_and_keep_their_boxes(square):
    images = [image.numpy() for image in read_images(square.video)]
    model = Model.load(square.run)
    gate = GatedModel(model)
    for number, image in enumerate(images[:30] + images[29:30] * 50):
        detections = gate.detect(FramePixels(image), number / 10)
        expected = model.detect(image, 0.6)
        assert (compute_iou(expected.boxes[:, None], detections.boxes[detections.scores > 0.4]).max(1) > 0.8).all()
    assert len(expected.boxes)
    assert gate.scanned <= 30


def test_only_the_changed_region_is_scanned(square):
    model = Model.load(square.run)
    model = replace(model, decoding=replace(model.decoding, frame_size=None))
    background = np.tile(read_images(small_scene(seconds=1, people=0, fixture_count=0).video)[0].numpy(), (4, 4, 1))
    image = background.copy()
    image[360:540, 480:720] = read_images(square.video)[30].numpy()
    gate = GatedModel(model)
    gate.detect(FramePixels(background), 0)
    detections = gate.detect(FramePixels(image), 0.1)
    expected = model.detect(image)
    assert gate.scanned < 1.5
    assert len(expected.boxes)
    np.testing.assert_allclose(detections.boxes[detections.scores >= model.threshold], expected.boxes, atol=1)
