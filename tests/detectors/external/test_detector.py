import numpy as np
import pytest
import torch

from adaptdet import Detections, InputError, load, open_video, read_detections, write_detections
from adaptdet.detectors.ensemble import fuse_detections
from adaptdet.detectors.external.tiles import compute_tiles
from adaptdet_runtime.geometry import compute_iou

PERSON_BOX = torch.tensor([32.0, 16, 64, 80])
FRAME = torch.zeros(96, 128, 3, dtype=torch.uint8)


def detect_large_white_region(image):
    """Return the bounds of the white pixels, if they span at least a quarter of the image's height."""
    y, x = np.nonzero(image[..., 0])
    if not len(y) or np.ptp(y) < len(image) / 4:
        return [], []
    return [[x.min(), y.min(), x.max() + 1, y.max() + 1]], [0.9]


def test_tiling_raises_yolox_recall_of_small_people(data):
    ((_, image),) = open_video(data / "scenes/PETS09-S2L2").select([60])
    untiled, tiled = (load(data / "models/yolox_nano.onnx", seen_height=height).detect(image) for height in (0, 48))
    assert len(tiled) > len(untiled) > 3


@pytest.mark.parametrize("left", [0, 195, 370, 780])
def test_tiling_detects_small_person_once_and_untruncated(left):
    image = torch.zeros(600, 800, 3, dtype=torch.uint8)
    image[180:240, left : left + 20] = 255
    assert not len(load(detect_large_white_region).detect(image))
    assert load(detect_large_white_region, input_side=200).detect(image).boxes.tolist() == [[left, 180, left + 20, 240]]


def test_tiles_cover_frame():
    coverage = torch.zeros(431, 767)
    for x1, y1, x2, y2 in compute_tiles(767, 431, 300, 100):
        coverage[y1:y2, x1:x2] += 1
    assert coverage.min() == 1


def test_function_output_is_validated_and_function_is_never_loaded_from_file(tmp_path):
    with pytest.raises(InputError, match="must return"):
        load(lambda image: None).detect(FRAME)
    detector = load(lambda image: (PERSON_BOX[None], [30.0]))
    with pytest.raises(InputError, match="weak_score"):
        detector.detect(FRAME)
    assert detector.with_settings(weak_score=0, clear_score=40).detect(FRAME).scores.tolist() == [0.5]
    detector.save(tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="runs no code"):
        load(tmp_path / "model.safetensors")


def test_precomputed_detections_are_replayed_as_margins_only_for_their_video(tmp_path):
    video = open_video([FRAME] * 20, fps=10)
    path = tmp_path / "det.txt"
    write_detections(path, Detections.of(PERSON_BOX.repeat(20, 1), 5 + 4 * torch.arange(20.0), torch.arange(20)))
    detections = load(path).scan(video)
    torch.testing.assert_close(detections.boxes, read_detections(path).boxes)
    assert detections.scores[0] == -1
    assert 1 < detections.scores[-1] < 1.5
    assert (detections.scores.diff() > 0).all()
    assert load(path).scan(video.select([7])).scores == detections.scores[7]
    with pytest.raises(InputError, match="has 5 frames"):
        load(path).scan(open_video([FRAME] * 5, fps=10))
    with pytest.raises(InputError, match="another video"):
        load(path).tied_to(video).scan(open_video([FRAME + 1] * 20, fps=10))
    with pytest.raises(InputError, match="other images"):
        load(path).detect(FRAME)


def test_fusion_ranks_agreed_box_highest():
    other_box = PERSON_BOX + torch.tensor([200.0, 0, 200, 0])
    first = Detections.of(torch.stack([PERSON_BOX, other_box]), torch.tensor([1.0, 1.0]))
    second = Detections.of(torch.stack([PERSON_BOX + 3, other_box]), torch.tensor([0.0, 0.0]), torch.tensor([0, 1]))
    fused = fuse_detections(first, second, 0.5, -1)
    assert fused.scores.tolist() == [0.5, 0, -0.5]
    assert fused.frames.tolist() == [0, 0, 1]
    assert compute_iou(fused.boxes[0], PERSON_BOX + 1) > 0.999
