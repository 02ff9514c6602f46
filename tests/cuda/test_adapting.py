"""Adaptation on the device, in the smallest runs that reach every step."""

from adaptdet import load
from adaptdet.demo import small_scene
from adaptdet.methods import structural_evidence
from adaptdet.methods.boosted import Boosted, training_set
from adaptdet.methods.distill import Distill
from adaptdet.methods.structural import Structural
from adaptdet.samples.collect import SampleSettings
from adaptdet.training.cascade.boosting import Boosting

VIDEO, PEOPLE, _ = small_scene(seconds=2.5)
IMAGE = next(iter(VIDEO.select([20]))).image


def scan_on_cpu(detector, video):
    """The first scan, which other tests cover, and which is slow in simulation."""
    return detector.with_settings().to("cpu").scan(video)


def assert_adapted(result, generic):
    assert result.adapted and result.detector.device.type == "cuda"
    assert (
        result.detector.to_file().compute_fingerprint()
        != generic.with_priors(result.detector.priors).to_file().compute_fingerprint()
    )
    assert len(result.detector.detect(IMAGE))


def test_structural_adapts_on_device(gpu, monkeypatch):
    monkeypatch.setattr(structural_evidence, "CLUTTER_FRAMES", 2)
    generic = load("dpm", min_height=60, max_height=80, interval=2).to(gpu)
    result = Structural(outer_loops=1, inner_loops=1, max_frames=8).adapt(generic, VIDEO, scan=scan_on_cpu)
    assert result.facts["loops"]
    assert_adapted(result, generic)


def test_boosted_adapts_on_device(gpu, monkeypatch):
    for name, value in {"MINING_FRAME_COUNT": 2, "MINING_CROWD_COUNT": 1, "RANDOM_NEGATIVE_COUNT": 100}.items():
        monkeypatch.setattr(training_set, name, value)
    generic = load("cascade", max_height=90).to(gpu)
    samples = SampleSettings(synthetic=60, max_cutouts=10)
    method = Boosted(samples, trees=8, layers=2, rounds=1, boosting=Boosting(candidates=16))
    assert_adapted(method.adapt(generic, VIDEO, scan=scan_on_cpu), generic)


def test_distill_adapts_on_device(gpu):
    generic = load("cascade", max_height=90).to(gpu)
    result = Distill(steps=1, max_frames=12, keep="network").adapt(generic, VIDEO, scan=scan_on_cpu)
    assert_adapted(result, load("net"))
