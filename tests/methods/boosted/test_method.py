from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F

from adaptdet import InputError, load
from adaptdet.boxes import UNTRACKED, make_person_boxes
from adaptdet.demo import small_scene
from adaptdet.evaluation import evaluate
from adaptdet.io.labels import Labels
from adaptdet.methods.boosted import Boosted, training_set
from adaptdet.methods.boosted.training_set import SamplerSettings, split_samples
from adaptdet.samples.collect import SampleSettings, collect_samples
from adaptdet.training.cascade.boosting import Boosting
from adaptdet_runtime.geometry import compute_iou

VIDEO, PEOPLE, VISIBILITY = small_scene(seconds=6)
TRAINING_VIDEO = VIDEO.select(range(30))
TEST_VIDEO = VIDEO.select(range(30, 60, 2))
SMALL_METHOD = Boosted(
    SampleSettings(synthetic=300, max_cutouts=40), trees=48, layers=3, rounds=1, boosting=Boosting(candidates=64)
)
GENERIC = load("cascade", max_height=110)


@pytest.fixture(scope="module", autouse=True)
def reduce_negative_counts():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"MINING_FRAME_COUNT": 4, "MINING_CROWD_COUNT": 2, "RANDOM_NEGATIVE_COUNT": 300}.items():
            patch.setattr(training_set, name, value)
        yield


@pytest.fixture(scope="module")
def result():
    return SMALL_METHOD.adapt(GENERIC, TRAINING_VIDEO)


def compute_average_precision(detector, video=TEST_VIDEO, people=PEOPLE, visibility=VISIBILITY):
    labels = Labels(people.boxes, people.frames, people.tracks, visibility < 0.65)
    return evaluate(detector.scan(video), labels, video.numbers).average_precision


def compute_fingerprint(detector):
    return detector.to_file().compute_fingerprint()


def test_new_layers_reject_static_false_positive_without_priors(result):
    background = next(iter(small_scene(people=0).video)).image
    statue = GENERIC.detect(background, -1)[:1]
    detections = result.detector.with_priors(None).detect(background, -1)
    assert statue.scores > 0
    assert (detections.scores[compute_iou(detections.boxes, statue.boxes) > 0.5] < 0).all()
    assert compute_average_precision(result.detector) >= compute_average_precision(GENERIC)


@pytest.mark.parametrize("negatives_from_frames", [False, True])
def test_hard_negatives_satisfy_equation_9_unless_negatives_from_frames(negatives_from_frames, monkeypatch):
    detections = GENERIC.scan(TRAINING_VIDEO)
    samples = collect_samples(TRAINING_VIDEO, detections, GENERIC.layout.window, SampleSettings(synthetic=0))
    settings = SamplerSettings(0, 0, negatives_from_frames)
    sampler, _ = split_samples(samples, GENERIC.layout, settings, torch.Generator().manual_seed(0))
    centres = torch.cartesian_prod(torch.arange(0.0, 240, 6), torch.arange(0.0, 180, 6))
    boxes = make_person_boxes(centres, torch.full((len(centres),), 60.0))
    overlaps = []

    def record_overlaps(cascade, sources, count, priors):
        for image, is_allowed in sources:
            (number,) = (frame.number for frame in TRAINING_VIDEO if frame.image.equal(image))
            people = samples.aligned.select_frames([number]).boxes
            overlaps.append(F.pad(compute_iou(boxes[is_allowed(boxes), None], people), (0, 1)).amax(1))
        return torch.empty(0, cascade.layout.granules, dtype=torch.uint8)

    monkeypatch.setattr(training_set, "mine_hard_windows_in_images", record_overlaps)
    sampler.mine_hard_negatives(GENERIC, None)
    assert len(overlaps) == 4
    assert 0.1 < torch.cat(overlaps).max() < 0.3
    assert (torch.cat(overlaps).min() <= 0.1) == negatives_from_frames


def test_result_reports_samples_and_layer_selection(result):
    layer_facts = result.facts["layers"]
    assert len(layer_facts["area_under_roc"]) == len(layer_facts["gates"]) == 20
    assert layer_facts["cut"] in layer_facts["losses"]
    assert len(result.detector.layers) == len(layer_facts["kept"]) + 3
    assert (result.mined.tracks != UNTRACKED).all()
    assert "Synthetic samples" in result.sheets
    assert len(result.sample_boxes["aligned"]) == result.facts["aligned_samples"]
    assert result.detector.priors.background is not None


def test_adapt_is_deterministic_and_does_not_mutate_detector(result):
    repeated = SMALL_METHOD.adapt(GENERIC, TRAINING_VIDEO)
    assert compute_fingerprint(repeated.detector) == compute_fingerprint(result.detector)
    assert compute_fingerprint(GENERIC) == compute_fingerprint(load("cascade", max_height=110))


@pytest.mark.parametrize(
    ("overrides", "layer_count"),
    [
        ({"cut": 12, "rounds": 2}, 15),
        ({"cut": 0, "priors": False}, 3),
        ({"cut": 20, "samples": SampleSettings(synthetic=0, max_cutouts=1)}, 23),
        ({"update": "incremental"}, 20),
        ({"update": "ferns"}, 21),
    ],
)
def test_ablations_and_baselines_keep_average_precision(overrides, layer_count):
    detector = replace(SMALL_METHOD, **overrides).adapt(GENERIC, TRAINING_VIDEO).detector
    assert len(detector.layers) == layer_count
    assert (detector.priors is None) == ("priors" in overrides)
    assert compute_average_precision(detector) > 60


def test_moving_camera_adapts_without_background():
    video, people, visibility = small_scene(seconds=3, panning=True, fixture_count=0)
    result = SMALL_METHOD.adapt(GENERIC, video)
    assert result.adapted and result.facts["camera_moves"]
    assert result.detector.priors.background is None
    assert "Synthetic samples" not in result.sheets
    assert any("moves" in note for note in result.notes)
    assert compute_average_precision(result.detector, video.spread(8), people, visibility) > 60


@pytest.mark.parametrize(
    "video", [small_scene(seconds=1, people=0).video, VIDEO.select([0])], ids=["empty", "one frame"]
)
def test_too_few_samples_return_generic_detector(video):
    result = SMALL_METHOD.adapt(GENERIC, video)
    assert not result.adapted
    assert "generic detector is kept" in result.notes[0]
    assert torch.equal(result.detector.leaves, GENERIC.leaves)
    assert result.detector.priors is None


@pytest.mark.parametrize("setting", [{"update": "svm"}, {"trees": 0}, {"crowd_share": 2}, {"trust": 0}, {"cut": 21}])
def test_invalid_settings_are_rejected(setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        Boosted(**setting).adapt(GENERIC, TRAINING_VIDEO)
