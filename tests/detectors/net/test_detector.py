from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from adaptdet import Detections, load, open_video, to_supervision
from adaptdet.demo import small_scene
from adaptdet.detectors.net import batch_processing
from adaptdet.detectors.net.network import StudentNetwork, decode_maps
from adaptdet.kernels.dispatch import without_kernels
from adaptdet_runtime.detection.model import Decoding, FrameDetections, resize_image
from adaptdet_runtime.geometry import compute_iou


def postprocess_in_torch(boxes, scores, decoding, width, height):
    candidates = batch_processing.select_candidates(torch.tensor(boxes), torch.tensor(scores), decoding.floor)
    return batch_processing.postprocess_batch(*candidates, decoding, width, height)


@pytest.mark.parametrize("zoom", [0.4, 1.0, 1.3])
def test_onnx_runtime_matches_torch_definition(frame, zoom):
    net = load("net", zoom=zoom)
    actual = net.detect(frame[4:, :-10], 0.2)
    with without_kernels():
        expected = net.detect(frame[4:, :-10], 0.1)
    iou, rows = compute_iou(actual.boxes[:, None], expected.boxes).max(1)
    assert iou.min() > 0.9
    torch.testing.assert_close(expected.scores[rows], actual.scores, atol=0.03, rtol=0)


def test_weight_change_invalidates_session(net, frame):
    net = net.clone()
    assert len(net.detect(frame))
    net.network.load_state_dict(StudentNetwork.from_seed(0).state_dict())
    assert not len(net.detect(frame))


def test_calibration_and_training_copies_leave_original_unchanged(net):
    expected = net.to_file().compute_fingerprint()
    net.with_calibration(2, 1)
    net.to_float().network.stem.conv.weight.data.zero_()
    assert net.to_file().compute_fingerprint() == expected


def test_streamed_frames_are_independent(net, frame):
    images = [frame, frame // 2, frame.flip(0)]
    for streamed, image in zip(net.stream(open_video(images, fps=10), 0), images, strict=True):
        assert streamed.scores.equal(net.detect(image, 0).scores)


def test_threshold_only_filters(net, frame):
    unfiltered, filtered = (net.with_settings(floor=0.0005).detect(frame, threshold) for threshold in (0, 0.4))
    assert len(unfiltered) > len(filtered) > 1
    torch.testing.assert_close(filtered.boxes, unfiltered.above(0.4).boxes, atol=1e-4, rtol=0)
    torch.testing.assert_close(filtered.scores, unfiltered.above(0.4).scores, atol=4e-6, rtol=0)


@pytest.mark.parametrize("left", [-5, 0, 220, 225])
def test_box_at_frame_side_scores_as_in_middle(net, frame, left):
    boxes = torch.tensor([[left, 60.0, left + 20, 130], [110, 60, 130, 130]])
    assert net.postprocess(Detections.of(boxes, torch.tensor([0.75, 0.75])), frame, None).scores.tolist() == [0.75] * 2


@pytest.mark.parametrize("is_mirrored", [False, True])
def test_every_person_at_frame_side_is_best_box_with_unpenalised_score(is_mirrored):
    video, people, visibility = small_scene(people=1, fixture_count=0)
    people = people[(visibility > 0.99) & (people.boxes[:, 0] > 0) & (people.boxes[:, 2] < 240)][::6]
    net = load("net", zoom=1.0, min_height=20)
    assert len(people) > 2
    for person, (_, image) in zip(people, video.select(people.frames), strict=True):
        left = int(person.boxes[0, 0])
        image = image[:, left:]
        width = image.shape[1]
        box = person.boxes[0] - torch.tensor([left, 0, left, 0])
        if is_mirrored:
            image = image.flip(1)
            box[::2] = width - box[[2, 0]]
        best = net.detect(image.contiguous(), 0)[0]
        _, logits = decode_maps(net.network(batch_processing.preprocess_images(image[None], width, 180)))
        assert compute_iou(best.boxes, box) > 0.5
        torch.testing.assert_close(best.scores[0], logits.max().sigmoid(), atol=1e-4, rtol=0)


def test_soft_nms_decays_occluded_box_and_merges_duplicate():
    boxes = np.array([[0, 0, 20, 50], [1, 0, 21, 50], [7, 0, 27, 50], [60, 0, 80, 50]], np.float32)
    result = Decoding().postprocess(FrameDetections(boxes, np.array([0.9, 0.9, 0.8, 0.6], np.float32)), 100, 100)
    np.testing.assert_allclose(result.boxes[:, 0], [0.5, 60, 7], atol=1e-5)
    np.testing.assert_allclose(result.scores, [0.9, 0.6, 0.8 * np.exp(-(((13 / 27 - 0.25) / 0.28) ** 2))], rtol=1e-5)


@given(st.integers(0, 10**6), st.integers(0, 60))
def test_detections_are_sorted_clipped_and_above_floor(seed, count):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(-20, 100, (count, 2)).astype(np.float32)
    candidates = FrameDetections(np.hstack([corners, corners + 30]), rng.uniform(0.1, 1, count).astype(np.float32))
    boxes, scores = Decoding(floor=0.1).postprocess(candidates, 90, 80)
    assert (np.diff(scores) <= 0).all() and (scores >= 0.1).all()
    assert ((boxes >= 0) & (boxes <= np.array([90.001, 80.001] * 2))).all()


@given(
    st.integers(0, 10**6),
    st.builds(
        Decoding,
        frame_size=st.sampled_from([None, (180, 160)]),
        floor=st.sampled_from([0.0005, 0.3, 0.999]),
        max_iou=st.sampled_from([0.3, 0.8, 1]),
        vote_iou=st.sampled_from([0.5, 0.8, 1]),
        soft_iou=st.sampled_from([0, 0.25, 1]),
        min_size=st.sampled_from([0, 25]),
        max_height=st.sampled_from([None, 60]),
    ),
)
def test_batch_postprocessing_matches_runtime(seed, decoding):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(-30, 90, (3, 8, 1, 2)) + rng.normal(0, 2, (3, 8, 10, 2))
    boxes = np.concatenate([corners, corners + rng.uniform(25, 33, corners.shape)], 3).reshape(3, -1, 4)
    boxes = boxes.astype(np.float32)
    scores = (rng.random((3, 80)) * [[1], [0.5], [0.1]]).astype(np.float32)
    result = postprocess_in_torch(boxes, scores, decoding, 90, 80)
    assert result.frames.equal(result.frames.sort().values)
    for index in range(3):
        candidates = FrameDetections(boxes[index], scores[index]).select(scores[index] >= decoding.floor)
        expected = decoding.postprocess(candidates, 90, 80)
        np.testing.assert_allclose(result.select_frames([index]).boxes, expected.boxes, atol=1e-3)
        np.testing.assert_allclose(result.select_frames([index]).scores, expected.scores, atol=1e-5)


def test_batch_nms_is_greedy_on_long_chain_in_several_chunks(monkeypatch):
    monkeypatch.setattr(batch_processing, "MAX_BOX_PAIRS", 1)
    boxes = np.array([[[2 * index, 0, 2 * index + 20, 50] for index in range(40)]] * 2, np.float32)
    scores = np.linspace([0.9, 0.5], [0.5, 0.9], 40, dtype=np.float32).T
    result = postprocess_in_torch(boxes, scores, replace(Decoding(), vote_iou=1, soft_iou=1), 100, 100)
    np.testing.assert_allclose(result.boxes[:, 0], [*range(0, 80, 4), *range(78, 0, -4)], atol=1e-4)


@pytest.mark.parametrize("size", [(240, 180), (200, 150), (300, 225), (53, 40)])
def test_batch_preprocessing_matches_runtime(frame, size):
    actual = 255 * batch_processing.preprocess_images(frame[None], *size)[0].permute(1, 2, 0)
    np.testing.assert_allclose(actual[: size[1], : size[0]], resize_image(frame.numpy(), *size), atol=1.5)


def test_detections_support_indexing_iteration_and_supervision(net, frame):
    detections = net.detect(frame)
    assert Detections.cat(list(detections)).boxes.equal(detections.boxes)
    assert detections[0].scores.equal(detections.scores[:1])
    margins = Detections.of(detections.boxes[:1].repeat(2, 1), torch.tensor([1.52, -0.62]))
    high, low = to_supervision(margins).confidence
    assert 0 <= low < 0.5 < high <= 1
