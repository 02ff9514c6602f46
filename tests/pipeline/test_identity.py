"""A run directory resumes under the same settings, even if an earlier release with fewer settings wrote it."""

import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ConstantDetector, run_command

from adaptdet import InputError
from adaptdet.config import as_config, compose_run
from adaptdet.io.models import ModelFile
from adaptdet.methods.distill import Distill
from adaptdet.pipeline.identity import RunIdentity
from adaptdet.pipeline.inputs import RunInputs
from adaptdet.pipeline.run_directory import claim_run_directory, read_identity
from adaptdet.pipeline.settings import Run, Scene, flatten_config

RELEASED_DIRECTORY = Path(__file__).parents[1] / "released"
RELEASED_VIDEO = "square_20270104_085955.mp4"


@dataclass(frozen=True)
class NestedSettings:
    min_iou: float = 0.5
    bounds: tuple[int, int] = (1, 2)


@dataclass(frozen=True)
class ExtendedMethod(Distill):
    """The default method after a release has added settings."""

    added_count: int = 3
    added_group: NestedSettings = field(default_factory=lambda: NestedSettings(min_iou=0.7))


@pytest.fixture(scope="module")
def build_identity():
    inputs = RunInputs.open(Scene(str(RELEASED_DIRECTORY / RELEASED_VIDEO)), None, "pyav")
    detector = ConstantDetector([[0, 0, 4, 8]], [0.0])
    return lambda run: RunIdentity.from_run(run, as_config(run), inputs, detector, None)


def remove_key(values, dotted_key):
    """Return a copy of nested dictionaries without one key."""
    values = json.loads(json.dumps(values))
    *parent_keys, leaf_key = dotted_key.split(".")
    parent = values
    for key in parent_keys:
        parent = parent[key]
    del parent[leaf_key]
    return values


def test_released_run_is_resumed_without_changes(tmp_path, monkeypatch, capsys):
    directory = shutil.copytree(RELEASED_DIRECTORY / "run-0.3.0", tmp_path / "run")
    shutil.copy(RELEASED_DIRECTORY / RELEASED_VIDEO, tmp_path)
    monkeypatch.chdir(tmp_path)
    stored = read_identity(directory)
    # Retraining the bundled teacher rightly makes it another run, so its fingerprint is pinned here.
    monkeypatch.setattr(ModelFile, "compute_fingerprint", lambda _: stored["starting model"])
    settings = [f"method.{key}={json.dumps(value)}" for key, value in stored["method"].items() if key != "name"]
    settings += [f"{key}={json.dumps(value)}" for key, value in flatten_config(stored["tracks"], "tracks.")]
    contents = {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
    run_command("adapt", RELEASED_VIDEO, "--frames", "1:40", "--out", "run", *settings)
    assert "The results are in run" in capsys.readouterr().out
    assert {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()} == contents


@pytest.mark.parametrize("prefix", ["method", "compare.other"])
@pytest.mark.parametrize(
    ("missing_key", "changes"),
    [
        ("added_count", {"added_count": 4}),
        ("added_group", {"added_group": NestedSettings(min_iou=0.7, bounds=(1, 3))}),
        ("added_group.min_iou", {"added_group": NestedSettings()}),
    ],
)
def test_missing_setting_matches_only_its_default(build_identity, prefix, missing_key, changes):
    def build_run(method):
        return Run(method) if prefix == "method" else Run(ExtendedMethod(), compare={"other": method})

    identity = build_identity(build_run(ExtendedMethod()))
    stored = remove_key(identity.values, f"{prefix}.{missing_key}")
    assert identity.find_differences(stored) == []
    assert build_identity(build_run(ExtendedMethod(**changes))).find_differences(stored) == [prefix.partition(".")[0]]


@pytest.mark.parametrize("method", ["distill", "structural", "boosted"])
def test_any_default_setting_may_be_missing(build_identity, method):
    identity = build_identity(compose_run([f"method={method}"]))
    sections = {key: identity.values[key] for key in ("method", "solver", "detector", "tracks", "scene")}
    keys = [key for key, _ in flatten_config(sections) if not key.endswith((".name", ".kind"))]

    @given(st.sets(st.sampled_from(keys), min_size=1, max_size=5))
    def check_removal(missing_keys):
        stored = identity.values
        for key in missing_keys:
            stored = remove_key(stored, key)
        assert identity.find_differences(stored) == []

    check_removal()


def test_added_or_removed_comparison_is_another_run(build_identity, tmp_path):
    plain = build_identity(Run(Distill()))
    compared = build_identity(Run(Distill(), compare={"other": Distill()}))
    assert plain.find_differences(compared.values) == ["compare"]
    with claim_run_directory(tmp_path, plain):
        pass
    with pytest.raises(InputError, match="another compare"), claim_run_directory(tmp_path, compared):
        pass
