"""Every setting is range-checked, and none is silently ignored."""

import math
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace

import pytest
import torch
from support import ConstantDetector, encode_video, read_images, run_rejected_command

from adaptdet import InputError, load, open_video
from adaptdet.config import compose_run
from adaptdet.demo import small_scene
from adaptdet.detectors.ensemble import Ensemble
from adaptdet.detectors.loader import BUILT_IN_DETECTORS, get_settings_class
from adaptdet.methods.selection import METHODS
from adaptdet.mining.survey import learn_priors
from adaptdet.mining.tracks import TrackSettings
from adaptdet.pipeline.settings import Run
from adaptdet.scene.perspective import Perspective
from adaptdet.scene.priors import ScenePriors
from adaptdet.training.cascade.generic import CascadeTraining
from adaptdet.training.dpm.generic import DPMTraining
from adaptdet.training.hinge import CvxpyLayer
from adaptdet.training.net.generic import NetTraining

# These are scores, or offsets of scores, so they may be negative.
SIGNED_SETTINGS = {
    "xi1",
    "floor",
    "threshold",
    "xi2",
    "doubtful",
    "negative_margin",
    "support_threshold",
    "suspect_threshold",
    "weak_score",
    "clear_score",
}


def iterate_numeric_settings(settings):
    """Yield (dataclass instance, field name) for every scalar number, at any depth."""
    for field in fields(settings):
        value = getattr(settings, field.name)
        annotation = str(field.type)
        if field.name == "layout":  # It is validated as a whole.
            continue
        if is_dataclass(value):
            yield from iterate_numeric_settings(value)
        elif ("float" in annotation or "int" in annotation) and not ("tuple" in annotation or isinstance(value, dict)):
            yield settings, field.name


def test_numeric_settings_reject_invalid_values():
    roots = [Run(method()) for method in METHODS.values()] + [
        get_settings_class(kind)() for kind in BUILT_IN_DETECTORS.values()
    ]
    accepted = set()
    for root in (*roots, CascadeTraining(), DPMTraining(), NetTraining(), CvxpyLayer()):
        for settings, name in iterate_numeric_settings(root):
            for value in (math.nan, math.inf) if name in SIGNED_SETTINGS else (math.nan, math.inf, -1000):
                with suppress(InputError):
                    replace(settings, **{name: value})
                    accepted.add(f"{type(settings).__name__}.{name}={value}")
    assert not accepted


@pytest.mark.parametrize("name", ["smoothing", "memory"])
def test_track_settings_reject_zero_window(name):
    with pytest.raises(InputError, match=name):
        TrackSettings(**{name: 0})


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ("detect a.mp4 --model cascade --out a.txt write_video=true", "Use --video"),
        ("detect a.mp4 --model cascade --out a.txt method.steps=3", "no effect"),
        ("detect a.mp4 --model cascade --out a.txt tracks.memory=2", "Add --tracks"),
        ("adapt a.mp4 min_hieght=30", "Did you mean min_height"),
        ("adapt a.mp4 method.step=30", "Did you mean method.steps"),
        ("adapt a.mp4 score_rounds=true", "no effect"),
        ("adapt a.mp4 weights=dpm method=boosted detector=cascade", "weights="),
    ],
)
def test_setting_without_effect_is_rejected(arguments, expected_text, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    encode_video(tmp_path / "a.mp4", [torch.zeros(90, 120, 3, dtype=torch.uint8)] * 3)
    assert expected_text in run_rejected_command(capsys, *arguments.split())


def test_comparison_accepts_another_method():
    assert compose_run(["method=structural", "+compare.other.name=boosted"]).compare["other"].name == "boosted"


def test_moving_camera_stream_does_not_look_ahead():
    class GrowingBoxDetector(ConstantDetector):
        def candidates(self, image, priors):
            detections = super().candidates(image, priors)
            return replace(detections, boxes=detections.boxes * (1 + int(image[0, 0, 0])))

    priors = ScenePriors(240, 180, Perspective(0, 0, 70, 0.07))
    detector = GrowingBoxDetector([[20, 10, 50, 85]], [1.0]).with_priors(priors)
    images = [torch.full((180, 240, 3), level, dtype=torch.uint8) for level in [0] + [1] * 19]
    assert next(detector.stream(open_video(images, fps=10), -1)).scores.equal(detector.detect(images[0], -1).scores)


def test_ensemble_warns_once_on_another_view(caplog):
    video, people, _ = small_scene(seconds=2)
    priors = learn_priors(video, people).priors
    ensemble = Ensemble(load("cascade").with_priors(priors), load("cascade").with_priors(priors))
    ensemble.scan(open_video([image.flip(0) for image in read_images(video.spread(4))], fps=10))
    assert caplog.text.count("priors are off") == 1
