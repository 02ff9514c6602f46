import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.nn import functional as F

from adaptdet import Detections
from adaptdet.copy_paste.cutouts import Cutout, LabelledPixels
from adaptdet.demo import small_scene
from adaptdet.detectors.net.network import BASE_DISTANCE, StudentNetwork, compute_cell_centres
from adaptdet.io.labels import LabelledImage
from adaptdet.training.net import generic
from adaptdet.training.net.collage import Collage, sample_linear_transform
from adaptdet.training.net.fit import Schedule, fit_network
from adaptdet.training.net.loss import compute_detection_loss
from adaptdet.training.net.optimiser import orthogonalise_matrices
from adaptdet.training.net.photometric import PhotometricTransform
from adaptdet.training.net.render import PADDING_LABEL, render_batch

PIXELS = np.zeros((300, 400, 3), np.uint8)
PIXELS[100:160, 190:210] = 255
IMAGE = LabelledPixels(PIXELS, np.array([[190.0, 100, 210, 160]]), np.ones(1))
CUTOUT_PIXELS = np.full((60, 30, 4), (255, 255, 255, 0), np.uint8)
CUTOUT_PIXELS[5:55, 8:22, 3] = 255
CUTOUT = Cutout.from_rgba(CUTOUT_PIXELS)


def make_black_collage(rng):
    return Collage.from_view(LabelledPixels(0 * PIXELS), np.array([200.0, 150]), np.eye(2), 128, rng)


def assert_label_bounds_bright_pixels(collage, rng, tolerance):
    batch = render_batch([collage], [PhotometricTransform.sample(0, rng)])
    rows, columns = (batch.images[0, 0] > 0.6).nonzero().T
    bounds = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    np.testing.assert_allclose(bounds, batch.labels[0, 0, :4], atol=tolerance)


@given(st.floats(0.25, 1.6), st.integers(0, 999))
def test_cropped_label_matches_rendered_person(zoom, seed):
    rng = np.random.default_rng(seed)
    collage = Collage.from_view(IMAGE, np.array([200.0, 130]), sample_linear_transform(zoom, rng), 128, rng)
    assert_label_bounds_bright_pixels(collage, rng, 1.5)


@given(st.floats(-3.1, 3.1), st.sampled_from(["whole", "upper", "bent"]), st.integers(0, 999))
def test_pasted_label_matches_rendered_cutout(angle, pose, seed):
    rng = np.random.default_rng(seed)
    cutout = {"whole": CUTOUT, "upper": CUTOUT.crop_top(0.5), "bent": CUTOUT.bend(rng)}[pose]
    collage = make_black_collage(rng)
    collage.paste_cutout(cutout, (64, 96), sample_linear_transform(1.0, rng, angle))
    assert_label_bounds_bright_pixels(collage, rng, 2.5)


def test_paste_skips_cutout_behind_person_and_ignores_occluded_person():
    collage = make_black_collage(np.random.default_rng(0))
    for foot_y in (90, 85, 91, 92):
        collage.paste_cutout(CUTOUT, (64, foot_y), np.eye(2))
    assert [label[3:] for label in collage.compute_labels()] == [(90, 0), (91, 1), (92, 1)]


def test_loss_rewards_peak_on_person_penalises_background_and_skips_ignore_region():
    labels = torch.tensor([[[20.0, 32, 44, 92, 1], [86, 32, 110, 92, 0]]])
    cells = compute_cell_centres(16, 16, torch.device("cpu"))
    distances = torch.cat([cells - labels[0, 0, :2], labels[0, 0, 2:4] - cells], 1).clamp(min=1)
    maps = torch.cat([(distances / BASE_DISTANCE).log(), torch.full((256, 1), -8.0)], 1).T.reshape(1, 5, 16, 16)

    def compute_loss(peak_column):
        peaked = maps.clone()
        peaked[0, 4, 7, peak_column] = 4
        return compute_detection_loss(peaked, labels)

    assert compute_loss(3) < compute_loss(12) == compute_detection_loss(maps, labels) < compute_loss(8)


def test_padding_labels_do_not_change_loss():
    maps = torch.randn(1, 5, 8, 8, generator=torch.Generator().manual_seed(0))
    labels = torch.tensor([[[0.0, 0, 24, 50, 1], *[PADDING_LABEL] * 9]])
    assert compute_detection_loss(maps, labels) == compute_detection_loss(maps, labels[:, :1])


def test_orthogonalisation_is_float32_and_independent_of_zero_padding():
    matrices = torch.randn(2, 16, 64, generator=torch.Generator().manual_seed(0))
    result = orthogonalise_matrices(matrices)
    assert result.dtype == torch.float32 and (torch.linalg.svdvals(result) - 1).abs().max() < 0.4
    torch.testing.assert_close(orthogonalise_matrices(F.pad(matrices, (0, 9, 0, 5))), F.pad(result, (0, 9, 0, 5)))


def test_trained_weights_depend_on_seed_but_not_thread_count():
    def sample_crop(side, rng):
        return Collage.from_view(IMAGE, np.array([200.0, 130]), sample_linear_transform(1, rng), side, rng)

    def train_stem(thread_count, seed):
        network = StudentNetwork.from_seed(0)
        previous_count = torch.get_num_threads()
        torch.set_num_threads(thread_count)
        try:
            fit_network(network, sample_crop, Schedule(3, 0.01, shapes=((2, 64),)), [seed])
        finally:
            torch.set_num_threads(previous_count)
        return network.stem.conv.weight

    expected = train_stem(1, 0)
    assert train_stem(2, 0).equal(expected) and not train_stem(1, 1).equal(expected)


def test_widened_network_has_same_outputs():
    small = StudentNetwork.from_seed(0).eval()
    large = small.with_channels((48, 80, 112, 128), seed=1).eval()
    images = torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    assert large.channels == (48, 80, 112, 128)
    torch.testing.assert_close(large(images), small(images))


def test_teacher_replaces_adds_and_ignores_boxes_by_score(tmp_path):
    still = LabelledImage(tmp_path, torch.tensor([[0.0, 0, 20, 50]]), torch.zeros(0, 4))
    boxes = torch.tensor([[left, 0.0, left + 20, 50] for left in (2, 40, 80, 120)])
    people, ignored = generic.correct_labels(still, Detections.of(boxes, torch.tensor([0.85, 0.96, 0.9, 0.3])))
    assert people.equal(boxes[:2]) and ignored.equal(boxes[2:3])


def test_interrupted_training_resumes_to_same_network(tmp_path, monkeypatch):
    video, people, _ = small_scene()
    (tmp_path / "empty").mkdir()
    negative = next(iter(small_scene(people=0, fixture_count=0)[0])).image
    Image.fromarray(negative.numpy()).save(tmp_path / "empty" / "a.png")
    coco = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "person"}]}
    for number, image in video.spread(3):
        Image.fromarray(image.numpy()).save(tmp_path / f"{number}.png")
        coco["images"].append({"id": number, "file_name": f"{number}.png", "width": 240, "height": 180})
        for x1, y1, x2, y2 in people.boxes[people.frames == number].tolist():
            coco["annotations"].append({"image_id": number, "category_id": 1, "bbox": [x1, y1, x2 - x1, y2 - y1]})
    (tmp_path / "people.json").write_text(json.dumps(coco))

    def train_and_hash(name):
        settings = generic.NetTraining(2, 2, teacher="net")
        net = generic.train_net(tmp_path / "people.json", tmp_path / "empty", tmp_path / name, settings)
        return net.to_file().compute_fingerprint()

    expected = train_and_hash("uninterrupted.safetensors")
    first_steps = []

    def interrupt_second_round(*arguments):
        first_steps.append(arguments[4].start)
        if len(first_steps) == 2:
            raise KeyboardInterrupt
        return fit_network(*arguments)

    monkeypatch.setattr(generic, "fit_network", interrupt_second_round)
    with pytest.raises(KeyboardInterrupt):
        train_and_hash("resumed.safetensors")
    assert train_and_hash("resumed.safetensors") == expected
    assert first_steps == [0, 2, 2] and not list(tmp_path.glob("*.checkpoint"))
