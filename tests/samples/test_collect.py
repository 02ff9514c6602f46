from dataclasses import replace

import numpy as np
import pytest
import torch

from adaptdet.boxes import Detections, compute_max_overlaps
from adaptdet.demo import scenery, small_scene
from adaptdet.demo.camera import PinholeCamera
from adaptdet.evaluation import best_overlaps
from adaptdet.features.crops import Window
from adaptdet.io.labels import read_detections, read_labels
from adaptdet.io.video import open_video
from adaptdet.samples.collect import SampleSettings, collect_samples
from adaptdet.samples.synthesis import synthesize_positives
from adaptdet.scene.background import Background
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.geometry import compute_heights

WINDOW = Window(64, 32, 50)


def simulate_detections(scene, missed_track=None):
    """Return the scene's boxes with jitter, without a random quarter of them and without `missed_track`."""
    generator = torch.Generator().manual_seed(0)
    people = scene.people[(scene.visibility > 0.7) & (torch.rand(len(scene.people), generator=generator) > 0.25)]
    people = people if missed_track is None else people[people.tracks != missed_track]
    jitter = 0.025 * compute_heights(people.boxes)[:, None] * torch.randn(len(people), 4, generator=generator)
    return Detections.of(people.boxes + jitter, people.scores, people.frames)


def make_statue_detections(frame_count):
    camera = PinholeCamera.from_height_range(240, 180, 58, 90)
    (statue,) = scenery.make_static_objects(camera, 1, np.random.default_rng(0).spawn(2)[1])
    boxes = torch.tensor(statue.box).expand(frame_count, 4)
    return Detections.of(boxes, torch.full((frame_count,), 2.0), torch.arange(frame_count))


@pytest.fixture(scope="module")
def scene():
    return small_scene(seconds=6)


@pytest.fixture(scope="module")
def samples(scene):
    detections = Detections.cat([simulate_detections(scene), make_statue_detections(60)])
    return collect_samples(scene.video, detections, WINDOW)


def test_aligned_samples_have_higher_iou_than_baselines(scene):
    sample_boxes = collect_samples(scene.video, simulate_detections(scene), WINDOW).compute_sample_boxes()
    mean_ious = {name: compute_max_overlaps(boxes, scene.people).mean() for name, boxes in sample_boxes.items()}
    assert mean_ious["aligned"] > mean_ious["tracker"] + 0.03
    assert mean_ious["aligned"] > mean_ious["tracker and background subtraction"] > 0.5


def test_static_false_positive_is_tracked_but_is_negative(scene, samples):
    assert (compute_max_overlaps(samples.responses, make_statue_detections(60)) > 0.6).sum() >= 55
    assert len(samples.aligned) > 30
    assert compute_max_overlaps(samples.aligned, scene.people).min() > 0.5
    assert next(samples.negative_scenes(1)).allows(make_statue_detections(1).boxes).all()


def test_person_who_stops_remains_positive():
    scene = small_scene(people=1, someone_stops=True, fixture_count=0, seconds=6)
    samples = collect_samples(scene.video, simulate_detections(scene), WINDOW)
    assert (samples.aligned.frames > 40).sum() >= 5
    assert not list(samples.negative_scenes(2))[-1].allows(scene.people.boxes[-1:]).any()


def test_negatives_near_positives_satisfy_equation_9(samples):
    batches = samples.negative_sampler.sample_near_positives(600, torch.Generator().manual_seed(0))
    negatives = Detections.cat(Detections.of(boxes, torch.zeros(len(boxes)), number) for number, _, boxes in batches)
    overlaps = compute_max_overlaps(negatives, samples.aligned)
    assert len(negatives) > 500
    assert 0.1 < overlaps.min() < overlaps.max() < 0.3


def test_undetected_person_is_not_negative(scene):
    track = int(scene.people.tracks[scene.visibility > 0.9].mode().values)
    missed = scene.people[(scene.people.tracks == track) & (scene.visibility > 0.9)]
    samples = collect_samples(scene.video, simulate_detections(scene, missed_track=track), WINDOW)
    assert compute_max_overlaps(samples.tracks, missed).gt(0.7).sum() < 5
    for number, image in scene.video.select(missed.frames):
        negative_scene = samples.negative_sampler.make_frame_scene(number, image)
        assert not negative_scene.allows(missed.boxes[missed.frames == number]).any()


def test_moving_camera_disables_synthesis_and_excludes_weak_detections_from_negatives():
    scene = small_scene(panning=True, people=4)
    weak_detection = Detections.of(torch.tensor([[5.0, 100, 35, 175]]), torch.tensor([-0.5]))
    samples = collect_samples(scene.video, Detections.cat([simulate_detections(scene), weak_detection]), WINDOW)
    assert samples.background is None
    assert "camera moves" in samples.notes[-1]
    assert len(samples.positives) > 10
    assert len(samples.synthesize(10)) == 0
    assert len(samples.negatives(100)) == 100
    assert not next(samples.negative_scenes(2)).allows(weak_detection.boxes).any()


def test_synthesize_is_seeded_and_filters_by_track(samples):
    patches = samples.synthesize(70, seed=1)
    assert patches.shape == (70, 64, 32, 3)
    assert patches.dtype == torch.uint8
    assert torch.equal(patches, samples.synthesize(70, seed=1))
    assert not torch.equal(patches, samples.synthesize(70, seed=2))
    assert torch.equal(samples.negatives(20, seed=1), samples.negatives(20, seed=1))
    assert not len(samples.synthesize(5, tracks=torch.tensor([999])))


@pytest.mark.parametrize("neighbour_fraction", [0, 1])
def test_synthetic_positive_is_centred_on_background(samples, neighbour_fraction):
    black_cutouts = replace(samples.cutouts, patches=torch.zeros_like(samples.cutouts.patches))
    white_background = Background(torch.full((180, 240, 3), 255, dtype=torch.uint8))
    generator = torch.Generator().manual_seed(0)
    patches = synthesize_positives(
        black_cutouts, white_background, samples.placement, 200, generator, neighbour_fraction
    )
    assert patches[:, 20:30, 15:17].float().mean() < 5
    assert (patches[:, 16:32, [0, 1, -2, -1]].float().mean() > 250) == (neighbour_fraction == 0)


def test_placement_follows_perspective(samples):
    boxes = samples.placement.sample_boxes(500, torch.Generator().manual_seed(0))
    assert samples.perspective.compute_deviation(boxes).std() < 1.3
    assert boxes[:, 3].std() > samples.aligned.boxes[:, 3].std()


def test_stored_patches_are_capped(scene, device):
    settings = SampleSettings(max_positives=12, max_cutouts=4)
    samples = collect_samples(scene.video, simulate_detections(scene), WINDOW, settings, device=device)
    assert 0 < len(samples.cutouts) <= 4 < len(samples.positives) <= 12
    assert samples.synthesize(3).device.type == samples.negatives(4).device.type == device.type


def test_sheets_cover_every_step(samples):
    sheets = samples.sheets()
    assert len(sheets) == 9
    assert {(patches.shape[1:], patches.dtype) for patches in sheets.values()} == {((64, 32, 3), torch.uint8)}


@pytest.mark.parametrize("frame_count", [1, 20])
def test_empty_scene_gives_no_samples_and_a_note(frame_count):
    video = small_scene(people=0).video.select(range(frame_count))
    samples = collect_samples(video, make_statue_detections(frame_count), WINDOW)
    assert "No person" in samples.notes[0]
    assert len(samples.positives) == len(samples.synthesize()) == len(samples.negatives(9)) == 0
    assert samples.sheets() == {}
    assert len(samples.compute_sample_boxes()["aligned"]) == 0


@pytest.mark.parametrize("setting", [{"sparsity": 0}, {"company": 2}, {"negative_min_overlap": 0.5}])
def test_invalid_settings_are_rejected(setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        SampleSettings(**setting)


def test_alignment_raises_iou_on_real_video(data):
    directory = data / "scenes" / "TUD-Stadtmitte"
    labels = read_labels(directory / "gt" / "gt.txt")
    detections = read_detections(directory / "det" / "det.txt")
    detections = replace(detections, scores=(detections.scores - 30) / 35)
    video = open_video(directory).select(range(0, 150, 3))
    samples = collect_samples(video, detections, WINDOW, SampleSettings(max_cutouts=20))
    assert best_overlaps(samples.aligned, labels).mean() > best_overlaps(samples.responses, labels).mean() + 0.02
