"""An adapted detector keeps the people that its starting detector finds. `benchmarks.retention` uses real footage."""

import pytest
import torch
from support import compute_recall, read_images

from adaptdet import Detections, adapt, load, open_video
from adaptdet.demo import small_scene
from adaptdet.features.crops import resize_bytes
from adaptdet.methods.boosted import Boosted
from adaptdet.methods.distill import Distill
from adaptdet.mining.survey import learn_priors
from adaptdet.samples.collect import SampleSettings
from adaptdet.scene.region import Region
from adaptdet_runtime.geometry import compute_centres, compute_iou

VIDEO, PEOPLE, VISIBILITY = small_scene(seconds=4, fixture_count=0, heights=(84, 110))
IMAGES = read_images(VIDEO)
BACKGROUND = read_images(small_scene(seconds=0.1, people=0, fixture_count=0, heights=(84, 110)).video)[0]
VISIBLE_PEOPLE = PEOPLE[VISIBILITY == 1]


@pytest.fixture(scope="module")
def priors():
    return learn_priors(VIDEO, PEOPLE).priors


def paste_person(image, person, scale=1.0):
    """Return a copy of `image` with `person` scaled about their lower left corner, and their new box."""
    x1, y1, x2, y2 = person.boxes[0].round().long().clamp(min=0).tolist()
    patch = IMAGES[int(person.frames)][y1:y2, x1:x2]
    mask = (patch.int() - BACKGROUND[y1:y2, x1:x2]).abs().amax(2, keepdim=True) > 20
    height, width = (round(scale * side) for side in patch.shape[:2])
    patch = resize_bytes(patch.contiguous(), height, width)
    mask = resize_bytes(255 * mask.expand(-1, -1, 3).byte(), height, width)
    image = image.clone()
    target = image[y2 - height : y2, x1 : x1 + width]
    target.copy_(torch.where(mask > 127, patch, target))
    return image, torch.tensor([x1, y2 - height, x1 + width, y2]).float()


def paste_still_person():
    """Return IMAGES with the same person at the same position in each, and that person's box."""
    person = VISIBLE_PEOPLE[VISIBLE_PEOPLE.boxes[:, 0].argmin()]
    images, boxes = zip(*(paste_person(image, person) for image in IMAGES), strict=True)
    return images, boxes[0]


@pytest.mark.parametrize("kind", ["dpm", "cascade"])
def test_priors_keep_child_sized_people(kind, priors):
    images, boxes = zip(*(paste_person(BACKGROUND, person, 0.6) for person in VISIBLE_PEOPLE[::6]), strict=True)
    children = Detections.of(torch.stack(boxes), torch.ones(len(boxes)), torch.arange(len(boxes)))
    video = open_video(images, fps=1)
    generic = load(kind, min_height=45)
    adapted = generic.with_priors(priors).with_settings(threshold=-priors.weights.short_cost)
    assert compute_recall(adapted, video, children) >= 0.9 * compute_recall(generic, video, children) > 0.3


def test_boosted_method_lists_still_figure_and_redacts_its_face():
    images, box = paste_still_person()
    method = Boosted(SampleSettings(synthetic=20, max_cutouts=4), update="none")
    result = adapt(open_video(images, fps=10), method=method)
    ious = compute_iou(result.still_figures.boxes, box)
    assert ious.max() > 0.5
    x1, y1, x2, y2 = result.still_figures.boxes[ious.argmax()].long().tolist()
    face = slice(y1 + 2, y1 + (y2 - y1) // 7), slice((x1 + x2) // 2 - 5, (x1 + x2) // 2 + 5)
    assert images[0][face].float().std() > 0
    assert result.detector.priors.background.image[face].float().std((0, 1)).max() == 0


def test_default_method_keeps_still_person_at_half_resolution():
    images, box = paste_still_person()
    video = open_video([resize_bytes(image, 90, 120) for image in images], fps=10)
    result = adapt(video, method=Distill(rounds=1, steps=30, teacher_seconds=2))
    standing = Detections.of((0.5 * box).expand(40, 4), torch.ones(40), torch.arange(40))
    assert compute_recall(result.detector, video, standing) > 0.9
    assert result.still_figures.is_person.tolist() == [True]


@pytest.mark.parametrize("shift", [3, 8, 20])
def test_priors_and_region_follow_camera_shift(shift, priors):
    adapted = load("cascade").with_priors(priors).excluding(Region.read("0,0 100,0 100,180 0,180", 240, 180))
    adapted = adapted.with_camera(adapted.camera.with_frame_size(240, 180))
    images = [torch.cat([image[:, :1].expand(-1, shift, -1), image[:, :-shift]], 1) for image in IMAGES]

    def find_leftmost_centre(detector):
        return compute_centres(detector.detect(images).boxes)[:, 0].min() - shift

    assert find_leftmost_centre(adapted) > 97 > find_leftmost_centre(adapted.excluding(None))
    assert adapted.priors.for_image(images[0]).perspective != priors.perspective
