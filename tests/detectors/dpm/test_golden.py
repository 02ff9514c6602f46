"""The DPM against the outputs of voc-release5."""

import hashlib
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from adaptdet import load
from adaptdet.detectors.dpm.deformation import apply_distance_transform
from adaptdet.detectors.dpm.scoring import correlate_filters
from adaptdet.features.hog import hog
from adaptdet.features.resize import resize_images
from adaptdet.io.images import read_image
from adaptdet.kernels.dispatch import without_kernels
from adaptdet_runtime.geometry import compute_ioa, compute_iou

REFERENCE_SETTINGS = {
    "min_height": 60,
    "interval": 10,
    "extra_octave": True,
    "overhang": 1,
    "patience": 0,
    "overlap_of_smaller": False,
    "regress_boxes": True,
    "vote_overlap": 1,
}
both_paths = pytest.mark.parametrize("path", [nullcontext, without_kernels])


@pytest.fixture
def reference(data):
    return load(data / "models/inriaperson_final.mat", **REFERENCE_SETTINGS).requires_grad_(False)


def read_planes(path):
    return read_image(path).permute(2, 0, 1)[None].float()


def assert_close(actual, expected, tolerance):
    torch.testing.assert_close(actual.cpu(), torch.from_numpy(expected).float(), atol=tolerance, rtol=0)


@both_paths
@pytest.mark.parametrize("crop", ["crop_a", "crop_b"])
def test_hog_and_resize_match_reference(data, crop, path, device):
    golden = np.load(data / f"golden/{crop}.npz")
    image = read_planes(data / f"golden/{crop}.png").to(device)
    with path():
        for cell in (4, 8):
            assert_close(hog(image, cell)[0], golden[f"hog{cell}"], 1e-4)
        for expected in (golden["resize0"], golden["resize1"]):
            assert_close(resize_images(image, *expected.shape[:2])[0].permute(1, 2, 0), expected, 1e-3)


def test_pyramid_responses_and_distance_transform_match_reference(data, reference):
    golden = np.load(data / "golden/crop_b.npz")
    image = read_planes(data / "golden/crop_b.png")
    pyramid = reference.plan_search(*image.shape[2:]).pyramid
    all_cells = dict.fromkeys(range(99), np.array([[-99, -99, 999, 999]]))
    levels = {
        level.grid.index: level.features
        for offset in range(10)
        for level in pyramid.compute_levels(image, offset, all_cells)
    }
    assert [list(levels[index].shape[1:3]) for index in sorted(levels)] == golden["level_shapes"][:, :2].tolist()
    for index, name in ((22, "feat_root_level"), (12, "feat_part_level"), (37, "feat_last_level")):
        assert np.abs(levels[index][0].numpy() - golden[name]).mean() < 1e-4

    pair = reference.components[0].make_filter_pair(reference.transform)
    responses = correlate_filters(torch.from_numpy(golden["feat_part_level"]).float()[None], pair.parts[:, 0])
    columns = responses.shape[3]
    assert_close(responses[0, 0], golden["part_response"][:, :columns], 1e-5)
    assert_close(responses[0, 1], golden["part_response_flipped"][:, :columns], 1e-5)
    assert_close(apply_distance_transform(responses, pair.costs[:, 0])[0, 0], golden["part_dt"][:, :columns], 1e-5)


def compute_matched_fraction(golden, rows, detections, level_offset=0):
    cells = detections.cells.cpu() + torch.tensor([15, 5])
    keys = zip(
        (detections.levels + level_offset).tolist(), map(tuple, cells.tolist()), detections.sides.tolist(), strict=True
    )
    scores_by_key = dict(zip(keys, detections.scores.tolist(), strict=True))
    reference_keys = zip(
        golden["det_level"][rows], map(tuple, golden["det_yx"][rows]), golden["det_component"][rows], strict=True
    )
    return np.mean(
        [
            abs(scores_by_key.get(key, 9) - score) <= 0.06
            for key, score in zip(reference_keys, golden["det_score"][rows], strict=True)
        ]
    )


def assert_same_boxes(detections, final_boxes):
    expected = torch.from_numpy(final_boxes).float() - torch.tensor([1, 1, 0, 0, 0])
    overlap, nearest = compute_iou(expected[:, None, :4], detections.boxes.cpu()).max(1)
    assert len(detections) == len(expected)
    assert overlap.min() > 0.85
    assert (detections.scores.cpu()[nearest] - expected[:, 4]).abs().max() <= 0.06


@pytest.mark.parametrize(
    ("image_name", "outputs", "path"), [("crop_b", "crop_b", without_kernels), ("frame", "frame_1x", nullcontext)]
)
def test_detections_match_reference(data, reference, image_name, outputs, path, device):
    golden = np.load(data / f"golden/{outputs}.npz")
    image = read_image(data / f"golden/{image_name}.png").to(device)
    with path():
        assert compute_matched_fraction(golden, slice(None), reference.to(device).find_placements(image)[0]) >= 0.99
        assert_same_boxes(reference.detect(image, threshold=-1), golden["final"])


def test_upscaled_frame_detections_match_reference(data, reference):
    pixels = read_image(data / "golden/frame.png").numpy().astype(np.int32)
    for _ in range(2):
        size = len(pixels)
        indices, tenths = divmod((4 * np.arange(size * 5 // 2) - 3).clip(0, 10 * (size - 1)), 10)
        tenths = tenths[:, None, None]
        pixels = (pixels[indices] * (10 - tenths) + pixels[(indices + 1).clip(max=size - 1)] * tenths).swapaxes(0, 1)
    image = np.ascontiguousarray((pixels + 50) // 100, np.uint8)
    assert hashlib.sha256(image).hexdigest().startswith("8762bce16ccb60db")

    golden = np.load(data / "golden/frame_2.5x.npz")
    detections = reference.with_settings(min_height=120, extra_octave=False).find_placements(torch.from_numpy(image))[0]
    assert compute_matched_fraction(golden, golden["det_level"] >= 20, detections, level_offset=10) >= 0.99


def test_three_component_mixture_imports_and_detects_person(data):
    mixture = load(data / "models/voc2007_person_final.mat", min_height=80)
    assert [tuple(component.root.shape[:2]) for component in mixture.components] == [(8, 7), (11, 6), (11, 4)]
    detections = mixture.detect(read_image(data / "golden/crop_b.png"))
    assert detections.scores[0] > 0
    assert compute_ioa(detections.boxes[0], torch.tensor([42.0, 15, 92, 153])) > 0.9
