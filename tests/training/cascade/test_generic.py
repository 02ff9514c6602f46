from dataclasses import replace

import pytest
from PIL import Image

from adaptdet import InputError, load
from adaptdet.boxes import compute_max_overlaps
from adaptdet.demo import small_scene
from adaptdet.detectors.cascade.layout import Layout
from adaptdet.training.cascade import generic
from adaptdet.training.cascade.boosting import Boosting, boost_layers
from adaptdet.training.cascade.generic import CascadeTraining, train_cascade

SMALL_TRAINING = CascadeTraining(
    trees=(8, 40), layers=5, copies=4, negatives=400, near_misses=40, boosting=Boosting(depth=2, candidates=64)
)


@pytest.fixture(scope="module")
def image_set(write_image_set):
    return write_image_set(range(4), 4, fixture_count=0)


@pytest.fixture(scope="module")
def model_path(image_set, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "cascade.safetensors"
    train_cascade(*image_set, path, SMALL_TRAINING)
    return path


def test_trained_cascade_detects_held_out_people(model_path):
    video, people, visibility = small_scene(9, fixture_count=0)
    detections = load(model_path).scan(video.select(range(0, 40, 10)))
    expected = people[(people.frames % 10 == 0) & (visibility > 0.95)]
    assert (compute_max_overlaps(expected, detections) > 0.5).float().mean() > 0.5
    assert len(detections) < 10 * len(expected)
    assert list(model_path.parent.iterdir()) == [model_path]


def test_interrupted_training_resumes_to_identical_file(image_set, model_path, tmp_path, monkeypatch):
    resumed_path = tmp_path / "resumed.safetensors"
    tree_counts = []

    def interrupt_second_call(examples, layout, tree_count, *arguments):
        tree_counts.append(tree_count)
        if len(tree_counts) == 2:
            raise KeyboardInterrupt
        return boost_layers(examples, layout, tree_count, *arguments)

    monkeypatch.setattr(generic, "boost_layers", interrupt_second_call)
    with pytest.raises(KeyboardInterrupt):
        train_cascade(*image_set, resumed_path, SMALL_TRAINING)
    with pytest.raises(InputError, match="other images or settings"):
        train_cascade(*image_set, resumed_path, replace(SMALL_TRAINING, seed=1))
    train_cascade(*image_set, resumed_path, SMALL_TRAINING)
    assert tree_counts == [8, 40, 40]
    assert resumed_path.read_bytes() == model_path.read_bytes()
    assert list(tmp_path.iterdir()) == [resumed_path]


def test_uniform_negative_image_gives_finite_model_and_warning(image_set, tmp_path, caplog):
    (tmp_path / "negatives").mkdir()
    Image.new("RGB", (30, 30), "grey").save(tmp_path / "negatives" / "grey.png")
    settings = replace(SMALL_TRAINING, trees=(4, 4), copies=1, negatives=50, near_misses=0)
    cascade = train_cascade(image_set[0], tmp_path / "negatives", tmp_path / "model.safetensors", settings)
    assert cascade.leaves.isfinite().all()
    assert "few false positives" in caplog.text


@pytest.mark.parametrize("setting", [{"trees": ()}, {"copies": 0}, {"layer_loss": 1}, {"layout": Layout(rows=0)}])
def test_invalid_settings_are_rejected(setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        CascadeTraining(**setting)
