"""One suite for every kind of detector."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from adaptdet import Detections, InputError, load
from adaptdet.boxes import set_aspect_ratio
from adaptdet.demo import small_scene
from adaptdet.detectors.loader import BUNDLED_KINDS
from adaptdet.features.crops import resize_to_float, to_bytes
from adaptdet.io.models import BUNDLED_WEIGHTS_DIRECTORY, ModelFile
from adaptdet.mining.survey import learn_priors
from adaptdet_runtime.geometry import compute_centres, compute_heights, compute_iou

VIDEO, PEOPLE, VISIBILITY = small_scene()
FRAMES = [frame.image for frame in VIDEO.spread(3)]


@pytest.fixture(params=BUNDLED_KINDS)
def detector(request):
    return load(request.param)


@pytest.fixture
def priors():
    return learn_priors(VIDEO, PEOPLE).priors


def assert_same(actual, expected):
    torch.testing.assert_close(
        (actual.boxes, actual.scores, actual.frames), (expected.boxes, expected.scores, expected.frames)
    )


def resize_image(image, height, width):
    return to_bytes(resize_to_float(image, height, width).permute(1, 2, 0))


def test_detector_finds_visible_people(detector, device):
    detections = detector.to(device).scan(VIDEO.select(range(0, 40, 8))).above(detector.threshold)
    visible_people = PEOPLE[(PEOPLE.frames % 8 == 0) & (VISIBILITY > 0.95)]
    overlaps = compute_iou(set_aspect_ratio(visible_people.boxes)[:, None], set_aspect_ratio(detections.boxes)) * (
        visible_people.frames[:, None] == detections.frames
    )
    assert (overlaps.max(1).values > 0.5).float().mean() > (0.65 if detector.kind == "net" else 0.7)


def test_batches_lists_arrays_and_streams_agree(detector):
    expected = Detections.cat(detector.detect(image).with_frame_number(number) for number, image in enumerate(FRAMES))
    assert len(expected) > 0 and expected.scores.min() >= detector.threshold
    assert_same(detector.detect(FRAMES), expected)
    assert_same(detector.detect(torch.stack(FRAMES).numpy()), expected)
    assert_same(
        Detections.cat(
            detections.with_frame_number(number) for number, detections in enumerate(detector.stream(VIDEO.spread(3)))
        ),
        expected,
    )


@pytest.mark.parametrize("size", [(1, 1), (8, 300), (300, 8), (120, 160)])
def test_blank_or_tiny_image_gives_empty_columns(detector, size):
    detections = detector.detect(torch.zeros(*size, 3, dtype=torch.uint8))
    assert detections.boxes.shape == (0, 4) and detections.frames.dtype == torch.int64


@pytest.mark.parametrize("scale", [1.0, 1.37, 2.11])
def test_boxes_are_centred_on_people_at_every_scale(detector, scale):
    people = PEOPLE[(PEOPLE.frames % 8 == 0) & (VISIBILITY > 0.95)]
    size = (round(180 * scale), round(240 * scale))
    errors = []
    for number, image in VIDEO.select(people.frames):
        frame = torch.full((431, 767, 3), 128, dtype=torch.uint8)
        frame[-size[0] :, -size[1] :] = resize_image(image, *size)
        expected = people.boxes[people.frames == number] * scale + torch.tensor([767 - size[1], 431 - size[0]] * 2)
        distances = torch.cdist(compute_centres(expected), compute_centres(detector.detect(frame).boxes))
        errors.append(distances.min(1).values / compute_heights(expected))
    assert torch.cat(errors).median() < (0.06 if detector.kind == "net" else 0.05)


def test_save_and_load_round_trip(detector, priors, tmp_path):
    detector = detector.with_settings(min_height=60, threshold=0.1).with_priors(priors)
    detector.save(tmp_path / "model.safetensors")
    reloaded = load(tmp_path / "model.safetensors")
    assert reloaded.settings == detector.settings and reloaded.priors.perspective == priors.perspective
    assert reloaded.to_file().compute_fingerprint() == detector.to_file().compute_fingerprint()
    assert_same(reloaded.detect(FRAMES), detector.detect(FRAMES))


@pytest.mark.parametrize("kind", ["dpm", "cascade"])
def test_priors_rescale_and_turn_off_on_other_views(kind, priors, caplog):
    detector = load(kind)
    priors = replace(priors, warnings=[])
    adapted = detector.with_priors(priors)
    small = adapted.detect(FRAMES[0])
    large = adapted.detect(resize_image(FRAMES[0], 360, 480))
    assert compute_iou(2 * small.boxes[small.scores.argmax()], large.boxes).max() > 0.6
    assert not caplog.text
    other_view = FRAMES[0].flip(0).flip(1)
    assert_same(adapted.detect(other_view, -1), detector.detect(other_view, -1))
    adapted.detect([other_view] * 3)
    assert caplog.text.count("priors are off") == 1


def test_excessive_enlargement_error_suggests_min_height(detector):
    with pytest.raises(InputError, match="min_height="):
        detector.with_settings(min_height=8).detect(torch.zeros(4320, 7680, 3, dtype=torch.uint8))


@pytest.mark.parametrize("change", [{"min_height": 0}, {"overlap": 2}, {"max_height": 20}, {"colour": 1}])
def test_invalid_setting_is_named_in_error(detector, change):
    with pytest.raises(InputError, match=next(iter(change))):
        detector.with_settings(**change)


def test_non_detector_files_are_rejected(detector, tmp_path):
    file = detector.to_file()
    path = tmp_path / "model.safetensors"
    path.write_bytes(file.to_bytes()[:-9])
    with pytest.raises(InputError, match="damaged"):
        load(path)
    ModelFile(file.kind, dict(list(file.tensors.items())[1:]), file.description).write(path)
    with pytest.raises(InputError, match="damaged"):
        load(path)
    save_file({}, path, {"adaptdet": json.dumps({"kind": file.kind, "format_version": 99})})
    with pytest.raises(InputError, match="Upgrade"):
        load(path)
    with pytest.raises(InputError, match="not a detector"):
        load(BUNDLED_WEIGHTS_DIRECTORY / "masks.safetensors")
    (tmp_path / "model.mat").write_text("not MATLAB")
    with pytest.raises(InputError, match="MATLAB"):
        load(tmp_path / "model.mat")


def test_bundled_weights_are_under_five_megabytes():
    assert sum(path.stat().st_size for path in BUNDLED_WEIGHTS_DIRECTORY.iterdir()) < 5_000_000
