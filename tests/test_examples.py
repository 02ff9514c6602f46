"""A new detector and a new method, each one module and one config file, with no change to the package."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import yaml
from support import encode_video, read_images, run_command

from adaptdet import InputError, load, read_detections
from adaptdet.demo import small_scene
from adaptdet.io.models import ModelFile

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_examples_run_and_source_edit_invalidates_run(tmp_path, monkeypatch, capsys):
    plugin_directory = shutil.copytree(EXAMPLES, tmp_path / "plugins")
    monkeypatch.syspath_prepend(plugin_directory)
    for module in ("mirrored", "priors_only"):
        monkeypatch.delitem(sys.modules, module, raising=False)
    clip = encode_video(tmp_path / "a.mp4", read_images(small_scene(seconds=2).video))
    run = tmp_path / "run"
    settings = [f"hydra.searchpath=[{plugin_directory}/conf]", "detector=mirrored", "method=priors_only"]
    arguments = ["adapt", clip, "--out", run, *settings, "method.foreground=0.9", "detector.penalty=0.3"]
    run_command(*arguments)

    model = load(run / "model.safetensors")
    assert (model.kind, model.settings.penalty, model.priors.weights.foreground) == ("mirrored", 0.3, 0.9)
    assert json.loads((run / "metrics.json").read_text())["results"]["adapted"]["boxes_per_frame"] > 1
    assert yaml.safe_load((run / "config.yaml").read_text())["method"]["name"] == "priors_only.PriorsOnly"
    run_command("detect", clip, "--model", run / "model.safetensors", "--out", tmp_path / "a.txt")
    assert read_detections(tmp_path / "a.txt").boxes.equal(read_detections(run / "adapted.txt").boxes)

    with (plugin_directory / "priors_only.py").open("a") as file:
        file.write("# An edit\n")
    with pytest.raises(SystemExit):
        run_command(*arguments)
    assert "another version of your own code" in capsys.readouterr().err


def test_model_file_cannot_trigger_import(tmp_path, monkeypatch):
    (tmp_path / "named_by_a_file.py").write_text("class Detector: ...")
    monkeypatch.syspath_prepend(tmp_path)
    ModelFile("named_by_a_file.Detector", {}, {"settings": {}}).write(tmp_path / "a.safetensors")
    with pytest.raises(InputError, match="import its class first"):
        load(tmp_path / "a.safetensors")
    assert "named_by_a_file" not in sys.modules
