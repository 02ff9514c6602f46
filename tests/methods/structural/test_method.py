from dataclasses import replace
from functools import cache
from itertools import pairwise

import pytest
import torch

import adaptdet
from adaptdet.boxes import set_aspect_ratio
from adaptdet.demo import small_scene
from adaptdet.io.labels import Labels
from adaptdet.methods.base import lower_threshold
from adaptdet.methods.structural import Structural
from adaptdet.mining.network import FlowCosts
from adaptdet.mining.survey import learn_priors
from adaptdet.training.hinge import CvxpyLayer, ProjectedGradient
from adaptdet_runtime.geometry import compute_iou

SCENE = small_scene(seconds=5)
# But for the cost of a track, since nobody stays long in so short a clip.
AS_PUBLISHED = Structural(
    eta=0.01,
    costs=FlowCosts(xi2=0.2, entry=3, per_second=False, predict_motion=False),
    negative_weight=0,
    fixed_scale=False,
    use_priors=False,
    filter_eta=0,
    outer_loops=1,
)


@cache
def scan_generic(video):
    return adaptdet.load("dpm").scan(video)


@cache
def adapt_cached(method):
    video = SCENE[0]
    return method.adapt(adaptdet.load("dpm"), video, scan=lambda _, frames: scan_generic(frames))


def compute_miss_rate(detections, scene=SCENE):
    _, people, visibility = scene
    labels = Labels(people.boxes, people.frames, people.tracks, visibility < 0.65)
    return adaptdet.evaluate(detections, labels).miss_rate


def count_false_positives(detections, people):
    overlaps = compute_iou(set_aspect_ratio(detections.boxes)[:, None], set_aspect_ratio(people.boxes)) * (
        detections.frames[:, None] == people.frames
    )
    return int((overlaps.max(1).values < 0.3).sum())


def test_adaptation_removes_statue_and_lowers_miss_rate():
    video, people, _ = SCENE
    result = adapt_cached(Structural())
    before = scan_generic(video)
    after = result.detector.scan(video)
    assert count_false_positives(before.above(0), people) > len(video) / 2
    assert count_false_positives(result.mined, people) <= 2
    assert count_false_positives(after.above(result.detector.threshold), people) < len(video) / 5
    assert compute_miss_rate(after) < compute_miss_rate(before) - 10


def test_only_default_threshold_is_lowered_and_stays_above_statues():
    video, people, _ = small_scene(seconds=2, fixture_count=0)
    generic = adaptdet.load("dpm")
    detector = generic.with_priors(learn_priors(video, people).priors)
    assert lower_threshold(detector).threshold == -0.9
    assert lower_threshold(detector.with_settings(threshold=0.2)).threshold == 0.2
    assert lower_threshold(generic).threshold == -0.5
    # One loop leaves the statue with a higher score than three do.
    one_loop, three_loops = (adapt_cached(method).detector for method in (Structural(outer_loops=1), Structural()))
    assert one_loop.threshold > -0.6 and three_loops.threshold > -0.9
    assert not len(three_loops.detect(three_loops.priors.background.image))


def test_transform_alone_lowers_miss_rate():
    result = adapt_cached(Structural(use_priors=False, filter_eta=0, outer_loops=1))
    assert result.detector.priors is None
    assert compute_miss_rate(result.detector.scan(SCENE[0])) < compute_miss_rate(scan_generic(SCENE[0])) - 10


@pytest.mark.parametrize("method", [Structural(), AS_PUBLISHED, Structural(eta=3, tolerance=0, outer_loops=1)])
def test_inner_objective_never_rises(method):
    for loop in adapt_cached(method).facts["loops"]:
        assert loop["objective"][-1] < loop["objective"][0]
        assert all(later <= earlier + 1e-4 for earlier, later in pairwise(loop["objective"]))


def test_scores_inflate_as_published_and_not_by_default():
    video = SCENE[0].spread(10)

    def compute_top_score(detector):
        return detector.scan(video).scores.topk(15).values.mean()

    start = compute_top_score(adaptdet.load("dpm"))
    assert compute_top_score(adapt_cached(replace(AS_PUBLISHED, eta=1)).detector) > start + 0.5
    assert abs(compute_top_score(adapt_cached(Structural(eta=3, tolerance=0, outer_loops=1)).detector) - start) < 0.4


def test_many_outer_loops_are_stable_and_reproducible():
    method = Structural(outer_loops=9, settled=0, max_frames=14)
    first = adapt_cached(method)
    second = adapt_cached.__wrapped__(method)
    counts = [loop["mined"] for loop in first.facts["loops"]]
    assert len(counts) == 9 and max(counts) <= 1.25 * min(counts)
    assert first.detector.to_file().compute_fingerprint() == second.detector.to_file().compute_fingerprint()


def test_solvers_give_same_transform():
    method = Structural(outer_loops=1, inner_loops=1, max_frames=12, filter_eta=0)
    changes = [
        adapt_cached(replace(method, solver=solver)).matrices["P − I"]
        for solver in (ProjectedGradient(gap=1e-5), CvxpyLayer())
    ]
    assert (changes[0] - changes[1]).norm() < 0.02 * changes[1].norm()


@pytest.mark.parametrize("mining", ["scores", "tracks"])
def test_baseline_mining_modes_run_one_inner_iteration(mining):
    result = adapt_cached(Structural(mining=mining, outer_loops=1, max_frames=14))
    assert len(result.facts["loops"][0]["objective"]) == 2
    assert (len(result.mined.tracks.unique()) == len(result.mined)) == (mining == "scores")


def test_stationary_person_is_still_detected():
    video, people, _ = small_scene(1, seconds=6, someone_stops=True)
    detector = adaptdet.adapt(video, method=Structural(outer_loops=1)).detector
    (last,) = video.select([len(video) - 1])
    standing = people.boxes[people.tracks == 0][-1:]
    assert compute_iou(set_aspect_ratio(standing), set_aspect_ratio(detector.detect(last.image).boxes)).max() > 0.5


def test_moving_camera_gets_no_background(device):
    video = small_scene(seconds=3, panning=True)[0]
    result = adaptdet.adapt(video, method=Structural(outer_loops=1), device=device)
    assert result.adapted and result.detector.priors.background is None


@pytest.mark.parametrize("fixtures", [0, 1])
def test_detector_is_unchanged_without_people(fixtures):
    result = adaptdet.adapt(small_scene(seconds=2, people=0, fixture_count=fixtures)[0], method=Structural())
    assert not result.adapted and "unchanged" in result.notes[0]
    assert result.detector.to_file().compute_fingerprint() == adaptdet.load("dpm").to_file().compute_fingerprint()


def test_input_detector_is_not_modified():
    detector = adaptdet.load("dpm")
    before = detector.to_file().compute_fingerprint()
    result = Structural(outer_loops=1, max_frames=14).adapt(
        detector, SCENE[0], scan=lambda _, video: scan_generic(video)
    )
    assert detector.to_file().compute_fingerprint() == before
    assert not torch.equal(result.detector.transform, detector.transform)
