"""The default method's work on the device: the CPU's results, in few operations and with few waits."""

import numpy as np
import pytest
import torch

from adaptdet import InputError, load, open_video
from adaptdet.copy_paste.contour_segmentation import extract_cutouts
from adaptdet.copy_paste.cutouts import LabelledPixels
from adaptdet.demo import small_scene
from adaptdet.detectors import detr
from adaptdet.methods.distill.crops import SceneCrops
from adaptdet.pseudolabels import LabelKind, LabelSource, PseudoLabels
from adaptdet.scene.background import Background
from adaptdet.training.net import cuda_graph
from adaptdet.training.net.fit import Schedule, fit_network, plan_batch
from adaptdet.training.net.render import render_batch
from adaptdet.training.net.render_device import DeviceRenderer
from adaptdet.training.net.still_crops import StillCrops
from adaptdet_runtime.geometry import compute_iou

VIDEO, PEOPLE, _ = small_scene(seconds=3.2)
FRAMES = [frame.image for frame in VIDEO]


@pytest.fixture(scope="module")
def scene_crops():
    images = dict(enumerate(image.numpy() for image in FRAMES))
    labels = PseudoLabels.from_detections(PEOPLE, LabelKind.POSITIVE, LabelSource.USER, 1, range(32))
    cutouts = extract_cutouts(images, labels.positives, Background.learn(VIDEO).image.numpy())
    return SceneCrops(images, labels, cutouts, 0.7)


@pytest.fixture(scope="module")
def still_crops(scene_crops):
    boxes = PEOPLE.select_frames([20]).boxes.numpy()
    labelled = LabelledPixels(FRAMES[20].numpy(), boxes, np.ones(len(boxes)))
    return StillCrops([labelled], [LabelledPixels(FRAMES[0].flip(0).numpy())], scene_crops.cutouts)


def render_on_device(renderer, packed_batch, device):
    atlas_update, *tensors = packed_batch
    renderer.atlas.upload_texels(atlas_update)
    return renderer.render_batch(*(tensor.to(device) for tensor in tensors))


def train_network(crops, device, step_count, shapes):
    network = load("net").network.to(device)
    loss = fit_network(network, crops.sample_crop, Schedule(step_count, 0.002, shapes=shapes), [0])
    return loss, torch.cat([weight.detach().flatten() for weight in network.parameters()])


@pytest.mark.parametrize("crops_fixture", ["scene_crops", "still_crops"])
def test_device_rendering_matches_opencv(crops_fixture, gpu, request):
    plan = plan_batch(request.getfixturevalue(crops_fixture).sample_crop, Schedule(1, 0.1), [0], 0, range(2))
    renderer = DeviceRenderer(2**21, gpu)
    actual = render_on_device(renderer, renderer.pack_batch(*plan), gpu)
    expected = render_batch(*plan)
    errors = (actual.images.cpu() - expected.images).abs().flatten(1) * 255
    assert actual.images.is_cuda
    assert actual.labels.cpu()[:, : expected.labels.shape[1]].equal(expected.labels)
    assert errors.mean(1).max() < 1.5 and np.quantile(errors, 0.999) < 12


def test_full_atlas_is_reused_without_changing_prefetched_batches(scene_crops, gpu):
    schedule = Schedule(1, 0.1, shapes=((2, 64),))
    plans = [plan_batch(scene_crops.sample_crop, schedule, [0], step, [0]) for step in range(6)]
    images = []
    for capacity, expected_reset in ((2**21, False), (2**18, True)):
        renderer = DeviceRenderer(capacity, gpu)
        batches = [renderer.pack_batch(*plan) for plan in plans]
        assert any(batch.atlas_update.offset == 0 for batch in batches[1:]) == expected_reset
        images.append(torch.cat([render_on_device(renderer, batch, gpu).images for batch in batches]))
    assert images[0].equal(images[1])


def test_atlas_uploads_each_image_once(scene_crops, gpu):
    plan = plan_batch(scene_crops.sample_crop, Schedule(1, 0.1), [0], 0, [0])
    renderer = DeviceRenderer(2**21, gpu)
    first, second = (renderer.pack_batch(*plan).atlas_update for _ in range(2))
    assert len(first.texels) > len(second.texels) == 0


def test_batch_larger_than_atlas_is_rejected(scene_crops, gpu):
    with pytest.raises(InputError, match="device=cpu"):
        DeviceRenderer(1000, gpu).pack_batch(*plan_batch(scene_crops.sample_crop, Schedule(1, 0.1), [0], 0, [0]))


def test_graphed_training_follows_cpu_training(scene_crops, gpu, monkeypatch):
    """Six steps cover an eager call, a capture and a replay for each of two shapes."""
    monkeypatch.setenv("ADAPTDET_CUDA_GRAPHS", "1")
    shapes = ((4, 64), (2, 96))
    initial = torch.cat([weight.detach().flatten() for weight in load("net").network.parameters()])
    expected_loss, expected = train_network(scene_crops, "cpu", 6, shapes)
    actual_loss, actual = train_network(scene_crops, gpu, 6, shapes)
    assert actual_loss == pytest.approx(expected_loss, rel=0.1)
    assert (actual.cpu() - expected).norm() < 0.5 * (expected - initial).norm()


def test_training_never_waits_and_operation_count_is_independent_of_batch_size(scene_crops, simulation, monkeypatch):
    # Adam groups tensors by device in C++, which sees through the simulation, and would download the learning rate.
    def group_on_gpu(tensor_lists):
        return {(torch.device("cuda", 0), torch.float32): (tensor_lists, [])}

    monkeypatch.setattr(torch.optim.Optimizer, "_group_tensors_by_device_and_dtype", group_on_gpu)

    def count_training(step_count, crop_count):
        network = load("net").network.to("cuda")
        schedule = Schedule(step_count, 0.001, shapes=((crop_count, 32),))
        return simulation.measure_cost(lambda: fit_network(network, scene_crops.sample_crop, schedule, [0]))

    one_step, final_wait = count_training(1, 4)
    two_steps, wait_count = count_training(2, 4)
    assert wait_count == final_wait == 1
    assert count_training(2, 16)[0] == two_steps
    assert two_steps - one_step < 700


def test_replayed_step_takes_six_copies_and_one_graph_for_each_shape(scene_crops, simulation, monkeypatch):
    class EmptyGraph:
        def replay(self):
            operation_counts.append(simulation.operations)

    graphs = []
    operation_counts = []
    monkeypatch.setenv("ADAPTDET_CUDA_GRAPHS", "1")
    monkeypatch.setattr(cuda_graph, "capture_graph", lambda *_: graphs.append(EmptyGraph()) or graphs[-1])
    train_network(scene_crops, "cuda", 40, ((7, 32), (7, 64)))
    assert len(graphs) == 2 and len(operation_counts) == 38
    assert np.diff(operation_counts)[1:].max() <= 6


def test_device_scan_matches_onnx_runtime(gpu):
    net = load("net", zoom=0.9)
    video = open_video(FRAMES[::8], fps=10)
    expected = net.scan(video).above(0.3)
    actual = net.to(gpu).scan(video)
    iou, rows = (compute_iou(expected.boxes[:, None], actual.boxes) * (expected.frames[:, None] == actual.frames)).max(
        1
    )
    assert len(expected) > 4 and iou.min() > 0.9
    torch.testing.assert_close(actual.scores[rows], expected.scores, atol=0.03, rtol=0)


def test_scan_operation_and_wait_counts_are_independent_of_frame_count(simulation):
    net = load("net").to("cuda")
    few, many = (
        simulation.measure_cost(lambda frames=frames: net.scan(open_video(frames, fps=10)))
        for frames in (FRAMES[:2], FRAMES[:16])
    )
    assert few == many
    assert many[0] < 300 and many[1] == 3


def test_teacher_processes_frames_in_one_batch(simulation, monkeypatch):
    class FakeDetr(torch.nn.Module):
        batches = ()

        def model(self, planes):
            self.batches += ((len(planes), planes.is_cuda),)
            return type("Output", (), {"last_hidden_state": planes.flatten(1)[:, :400].view(-1, 100, 4)})

        class_labels_classifier = bbox_predictor = staticmethod(lambda hidden: hidden)

    model = FakeDetr()
    monkeypatch.setattr(detr, "load_pretrained", lambda _: model)
    teacher = load("detr", zoom=1.0).to("cuda")
    assert simulation.measure_cost(lambda: teacher.scan(VIDEO.spread(8)))[1] == 1
    assert model.batches == ((8, True),)
