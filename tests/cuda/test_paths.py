"""Every CUDA code path against the CPU's results: on a GPU if there is one, and otherwise on a simulated one."""

from dataclasses import replace

import pytest
import torch

from adaptdet import Detections, load, open_video
from adaptdet.demo import small_scene
from adaptdet.detectors.batches import MAX_BYTES, get_free_memory, iterate_batches
from adaptdet.detectors.loader import BUNDLED_KINDS
from adaptdet.features.crops import resize_bytes
from adaptdet.io.video import Frame
from adaptdet.methods.structural_evidence import gather_evidence
from adaptdet.mining.survey import learn_priors
from adaptdet.scene.region import Region
from adaptdet.training.cascade.boosting import Boosting, boost_layers
from adaptdet.training.cascade.windows import Examples, mine_hard_windows_in_images
from adaptdet_runtime.geometry import compute_iou

VIDEO, PEOPLE, _ = small_scene()
FRAMES = [frame.image for frame in VIDEO.spread(2)]
PRIORS = learn_priors(VIDEO, PEOPLE).priors
EXACT = {"dpm": {"patience": 0, "skip_unchanged": False, "interval": 2}, "cascade": {"skip_unchanged": False}}
# The second frame shows another view, and the last a shifted camera.
MIXED_VIDEO = open_video(torch.stack([FRAMES[0], FRAMES[0].flip(0), FRAMES[1], FRAMES[1].roll((4, -6), (0, 1))]), fps=5)


def load_exact(kind):
    return load(kind, min_height=56, max_height=90, **EXACT.get(kind, {})).with_priors(PRIORS)


def assert_contains(actual, expected):
    """Rounding differs between the devices, which can move a window across a floor."""
    actual = actual.to("cpu")
    overlaps = compute_iou(expected.boxes[:, None], actual.boxes) * (expected.frames[:, None] == actual.frames)
    max_overlaps, rows = overlaps.max(1)
    assert len(expected) and max_overlaps.min() > 0.85
    torch.testing.assert_close(actual.scores[rows], expected.scores, atol=0.1, rtol=0)


def test_simulation_rejects_mixed_devices(simulation):
    device_ones = torch.ones(3, device="cuda")
    host_ones = torch.ones(3)
    assert (device_ones[1:] * host_ones.sum()).is_cuda and device_ones[host_ones.long()].is_cuda
    assert device_ones.cpu().is_cpu and host_ones.to(device_ones).is_cuda
    for invalid_call in (
        lambda: device_ones + host_ones,
        lambda: host_ones[device_ones.long()],
        lambda: torch.cat([host_ones, device_ones]),
        device_ones.numpy,
    ):
        with pytest.raises((RuntimeError, TypeError), match="CUDA"):
            invalid_call()


@pytest.mark.parametrize("kind", BUNDLED_KINDS)
def test_stream_matches_cpu(kind, gpu):
    detector = load_exact(kind)
    expected = detector.scan(MIXED_VIDEO)
    frames = list(detector.to(gpu).stream(MIXED_VIDEO, -1))
    assert len(frames) == 4 and all(detections.boxes.is_cuda for detections in frames)
    assert_contains(Detections.cat(frames), expected.above(-0.3))
    assert_contains(expected, Detections.cat(frames).to("cpu").above(detector.threshold + 0.2))
    assert_contains(detector.detect(FRAMES[0], -1), expected.above(-0.3).select_frames([0]))
    assert not len(detector.detect([torch.zeros(9, 9, 3, dtype=torch.uint8)] * 2))


def test_batch_shifts_and_region_match_cpu(gpu):
    detector = load_exact("cascade").excluding(Region.read("0,0 119,0 119,180 0,180", 240, 180))
    detector = detector.with_camera(detector.camera.with_frame_size(240, 180))
    images = torch.stack([frame.image for frame in MIXED_VIDEO])
    for camera in (detector.camera, replace(detector.camera, priors=None, view=PRIORS.background._view)):
        expected = [camera.estimate_shift(image) for image in images]
        assert not any(expected[0]) and any(expected[3])
        for actual, shift in zip(camera.estimate_shifts(images.to(gpu)), expected, strict=True):
            assert actual == pytest.approx(shift, abs=1e-4)
    expected = detector.scan(MIXED_VIDEO)
    assert_contains(expected, detector.to(gpu).scan(MIXED_VIDEO).above(0.2))


def test_mined_examples_match_cpu(gpu):
    dpm = load_exact("dpm").requires_grad_(False)
    expected = gather_evidence(dpm, MIXED_VIDEO, PRIORS, True, "Mining")
    actual = gather_evidence(dpm.to(gpu), MIXED_VIDEO, PRIORS, True, "Mining")
    assert actual.examples.features.is_cuda and (actual.found.frames.diff() >= 0).all()
    assert_contains(actual.found, expected.found.above(-0.3))
    assert_contains(
        actual.examples.detections[actual.clutter], expected.examples.detections[expected.clutter].above(-0.5)
    )
    torch.testing.assert_close(
        actual.examples.compute_scores(dpm), actual.examples.detections.scores, atol=0.01, rtol=0
    )


def test_mined_windows_match_cpu(gpu):
    cascade = load("cascade", max_height=50, floor=-9)  # One level, with no resize to round differently
    first, second = (resize_bytes(image, 126, 168) for image in FRAMES)
    sources = [(first, None), (second, lambda boxes: boxes[:, 0] > 70)]
    expected = cascade(mine_hard_windows_in_images(cascade, sources, 2).T)
    actual = cascade.to(gpu)(mine_hard_windows_in_images(cascade, sources, 2).T).cpu()
    assert len(expected) >= 2
    torch.testing.assert_close(actual.sort().values, expected.sort().values, atol=0.1, rtol=0)


@pytest.mark.parametrize("work", ["generic dpm", "adapted dpm", "generic cascade", "adapted cascade", "mining dpm"])
def test_scan_stays_within_operation_and_wait_budget(work, simulation):
    state, kind = work.split()
    detector = load(kind).with_priors(None if state == "generic" else PRIORS).to("cuda")

    def measure_scan(frame_count):
        video = VIDEO.spread(frame_count)
        if state == "mining":
            return simulation.measure_cost(lambda: gather_evidence(detector, video, PRIORS, True, "Mining"))
        return simulation.measure_cost(lambda: detector.scan(video))

    first_operations, first_waits = measure_scan(1)  # It also builds the plans.
    operations, waits = measure_scan(1)
    more_operations, more_waits = measure_scan(2)
    assert max(first_operations, more_operations) <= 1500 and first_waits <= 10
    assert more_operations - operations <= 5 and more_waits == waits


def test_boosting_waits_are_independent_of_tree_count(simulation):
    layout = load("cascade").layout
    examples = Examples.of(*torch.randint(256, (2, 60, layout.granules), dtype=torch.uint8).to("cuda"))

    def count_waits(tree_count):
        settings = Boosting(depth=2, candidates=4, sample=20)
        return simulation.measure_cost(
            lambda: boost_layers(examples, layout, tree_count, 1, settings, torch.Generator())
        )[1]

    assert count_waits(1) == count_waits(4)


def test_batches_fit_free_memory_and_hold_one_size(gpu):
    frames = [
        Frame(number, torch.full((4 if number < 40 else 8, 4, 3), number, dtype=torch.uint8)) for number in range(45)
    ]

    def get_batch_sizes(max_pixels):
        batches = list(iterate_batches(frames, gpu, min(get_free_memory(gpu) / 2, MAX_BYTES) / max_pixels))
        assert [number for numbers, _ in batches for number in numbers] == list(range(45))
        assert all(images.is_cuda and images[:, 0, 0, 0].tolist() == numbers for numbers, images in batches)
        return [len(images) for _, images in batches]

    assert get_batch_sizes(10**6) == [32, 8, 5]
    assert get_batch_sizes(135) == [8] * 5 + [4, 1]
    assert get_batch_sizes(1) == [1] * 45


def test_gradients_flow_on_device(gpu):
    dpm = load("dpm", soft_bins=True, min_height=60, max_height=70).to(gpu)
    images = FRAMES[0].to(gpu).permute(2, 0, 1)[None].float().requires_grad_()
    dpm(images).scores.sum().backward()
    assert images.grad.is_cuda and images.grad.abs().sum() > 0 and dpm.transform.grad.abs().sum() > 0


def test_moving_a_copy_leaves_the_original(gpu):
    original = load("dpm")
    copy = original.with_settings(floor=-2)
    assert copy.transform.data_ptr() == original.transform.data_ptr() != original.clone().transform.data_ptr()
    assert copy.to(gpu).components[0].anchors.is_cuda
    assert all(tensor.is_cpu for tensor in original.state_dict().values())
