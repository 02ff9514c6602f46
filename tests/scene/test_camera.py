"""What a model keeps of its camera: the excluded region, the height range and the perspective."""

from dataclasses import dataclass, field

import pytest
import torch
from PIL import Image
from support import ConstantDetector, concatenate_images, read_images

from adaptdet import InputError, load
from adaptdet.demo import small_scene
from adaptdet.features.crops import resize_bytes
from adaptdet.methods.base import Adaptation, Method
from adaptdet.mining.redaction import inpaint_excluded_region
from adaptdet.mining.survey import learn_priors
from adaptdet.scene.perspective import Perspective
from adaptdet.scene.priors import ScenePriors
from adaptdet.scene.region import Region
from adaptdet_runtime.geometry import compute_heights

VIDEO, PEOPLE, _ = small_scene()
FRAMES = read_images(VIDEO)
LEFT = "0,0 119,0 119,180 0,180"


def bind_to_camera(model):
    return model.with_camera(model.camera.with_frame_size(240, 180))


@pytest.fixture(scope="module")
def adapted():
    return load("cascade", max_height=100).with_priors(learn_priors(VIDEO, PEOPLE).priors)


@pytest.mark.parametrize(
    "source", [LEFT, "[[0,0],[119,0],[119,180],[0,180]]", "0 0 119 0 0 180; 119 0 119 180 0 180", 255, 1]
)
def test_polygons_and_masks_cover_same_boxes_at_any_size(source, tmp_path):
    if isinstance(source, int):
        Image.fromarray((source * (torch.arange(120) < 60)).byte().repeat(90, 1).numpy()).save(tmp_path / "mask.png")
        source = tmp_path / "mask.png"
    boxes = torch.tensor([[10.0, 10, 40, 80], [100, 10, 130, 80], [110, 10, 140, 80], [-50, 10, 20, 80]])
    region = Region.read(source, 240, 180)
    assert region.covers_tensors(boxes[:0], 240, 180).shape == (0,)
    for scale in (1, 3):
        assert region.covers_tensors(scale * boxes, scale * 240, scale * 180).tolist() == [True, True, False, True]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("0,0 9,9", "three or more"),
        ("0,0 0.5,0 0.5,1", "in pixels"),
        ("300,0 400,0 400,90", "covers none"),
        ("0,0 240,0 240,180 0,180", "covers all"),
        ("absent.png", "does not exist"),
        (FRAMES[0], "not a mask"),
        (FRAMES[0][:90], "is 240x90"),
    ],
)
def test_invalid_region_error_names_cause(source, cause, tmp_path):
    if not isinstance(source, str):
        Image.fromarray(source.numpy()).save(tmp_path / "mask.png")
        source = tmp_path / "mask.png"
    with pytest.raises(InputError, match=cause):
        Region.read(source, 240, 180)


def test_saved_region_applies_only_to_its_camera(adapted, tmp_path):
    region = Region.read(LEFT, 240, 180)
    bind_to_camera(adapted.excluding(region)).save(tmp_path / "model.safetensors")
    model = load(tmp_path / "model.safetensors")
    mirrored = [image.flip(1) for image in FRAMES[::8]]

    def count_in_region(detector, images):
        return int(region.covers_tensors(detector.detect(images).boxes, 240, 180).sum())

    assert count_in_region(model, FRAMES[::8]) == 0 < count_in_region(adapted, FRAMES[::8])
    assert count_in_region(model, mirrored) > 0 == count_in_region(model.excluding(region), mirrored)


@dataclass(frozen=True)
class RecordingMethod(Method):
    inputs: dict = field(default_factory=dict)

    def adapt(self, detector, video, seed=0, scan=None):
        self.inputs.update(images=read_images(video), detections=scan(detector, video))
        return Adaptation(detector, self.inputs["detections"])


def test_method_receives_nobody_in_excluded_region():
    detector = load("cascade")
    method = RecordingMethod()
    region = Region.read("0,0 225,0 225,180 0,180", 240, 180)
    result = method.adapt_to_camera(detector.excluding(region), concatenate_images(FRAMES[::2], fps=5))
    before, after = (detector.detect(images, -0.3) for images in (FRAMES[::2], method.inputs["images"]))
    assert region.covers_tensors(before.boxes, 240, 180).sum() > 40
    assert not region.covers_tensors(torch.cat([after.boxes, method.inputs["detections"].boxes]), 240, 180).any()
    assert torch.equal(method.inputs["images"][3][:, 226:], FRAMES[6][:, 226:])
    assert result.detector.region.tied


def test_person_overlapping_region_is_not_inpainted():
    person = PEOPLE[PEOPLE.frames == 20][:1]
    region = Region.read("0,0 240,0 240,170 0,170", 240, 180)
    x1, y1, x2, y2 = person.boxes[0].clamp(min=0).long().tolist()
    body = (slice(y1, y2), slice(x1, x2))
    preserved, inpainted = (
        read_images(
            inpaint_excluded_region(concatenate_images(FRAMES), region, people, load("cascade", min_height=50)).select(
                [20]
            )
        )[0][body]
        for people in (person, person[:0])
    )
    assert torch.equal(preserved, FRAMES[20][body]) and (inpainted.float() - preserved).abs().mean() > 5


def test_height_range_scales_with_resolution_unless_overridden(adapted):
    model = bind_to_camera(adapted)
    doubled = [resize_bytes(image, 360, 480) for image in FRAMES[::10]]
    assert len(adapted.detect(doubled)) == 0 < len(adapted.detect(FRAMES[::10]))
    assert compute_heights(model.detect(doubled).boxes).min() > 100
    assert torch.equal(model.scan(concatenate_images(doubled)).boxes, model.detect(doubled, -1).boxes)
    assert model.for_image(doubled[0]).settings.max_height == 200
    assert model.for_image(doubled[0].flip(0)).settings.max_height == 100
    assert model.with_settings(min_height=60).for_image(doubled[0]).settings.min_height == 60


@pytest.mark.parametrize(("height", "is_same_camera"), [(70, True), (140, False)])
def test_contradicted_moving_camera_perspective_is_disabled(height, is_same_camera, caplog):
    priors = ScenePriors(240, 180, Perspective(0, 0, 70, 0.07))
    model = bind_to_camera(
        ConstantDetector(
            [[20 + 2 * index, 10, 60 + 2 * index, 10 + height] for index in range(8)], [1.0] * 8
        ).with_priors(priors)
    )
    assert len(model.detect(FRAMES[0])) == 1 and is_same_camera == ("priors are off" not in caplog.text)
    assert len(model.scan(VIDEO).above(0)) == len(VIDEO)
