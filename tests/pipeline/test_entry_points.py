import json
import subprocess
import sys
from typing import NamedTuple

import pytest
import torch
import yaml
from PIL import Image
from support import run_command

import adaptdet
from adaptdet import config, draw, load, open_video, read_detections
from adaptdet.cli import build_parser
from adaptdet.demo import small_scene
from adaptdet.detectors.base import Detector
from adaptdet.io.images import as_image
from adaptdet.io.labels import Labels, write_labels
from adaptdet.pipeline import adaptation

FAST_SETTINGS = ["fps=10", "method=structural", "method.outer_loops=1"]
RUN_FILES = {
    "model.safetensors",
    "generic.txt",
    "adapted.txt",
    "tracks.txt",
    "metrics.json",
    "config.yaml",
    "report.html",
}


class ScenePaths(NamedTuple):
    video: str
    labels: str


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    """A directory of 30 images, with a name that Hydra's parser would reject, and its labels."""
    directory = tmp_path_factory.mktemp("scene") / "Café [2], a=b ${x} #1"
    directory.mkdir()
    video, people, visibility = small_scene(seconds=3)
    for number, image in video:
        Image.fromarray(image.numpy()).save(directory / f"{number + 1}.png")
    write_labels(directory.parent / "gt.txt", Labels(people.boxes, people.frames, people.tracks, visibility < 0.65))
    return ScenePaths(str(directory), str(directory.parent / "gt.txt"))


@pytest.fixture(scope="module")
def run_directory(scene, tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs") / "first, (run)"
    run_command("adapt", scene.video, "--labels", scene.labels, "--out", directory, *FAST_SETTINGS)
    return directory


def get_error_line(capsys, *arguments):
    """Run a command that must exit with status 2 and exactly one error line, and return that line."""
    with pytest.raises(SystemExit, match="2"):
        run_command(*arguments)
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "frame rate" not in line]
    return line


def test_adapt_writes_run_directory(run_directory):
    assert {path.name for path in run_directory.iterdir()} >= RUN_FILES
    metrics = json.loads((run_directory / "metrics.json").read_text())
    assert metrics["results"]["adapted"]["miss_rate"] < metrics["results"]["generic"]["miss_rate"]
    assert sum(metrics["seconds"].values()) <= metrics["total_seconds"]
    assert read_detections(run_directory / "tracks.txt").tracks.min() >= 0
    assert yaml.safe_load((run_directory / "config.yaml").read_text())["method"]["outer_loops"] == 1


def test_only_config_file_contains_absolute_paths(run_directory, tmp_path_factory):
    base_directory = bytes(tmp_path_factory.getbasetemp())
    files = [path for path in run_directory.rglob("*") if path.is_file() and path.name != ".run.json"]
    assert [path.name for path in files if base_directory in path.read_bytes()] == ["config.yaml"]
    assert "labels: gt.txt" in (run_directory / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(("name", "flags"), [("adapted.txt", []), ("tracks.txt", ["--tracks"])])
def test_detect_reproduces_run_files(run_directory, scene, tmp_path, name, flags):
    model = run_directory / "model.safetensors"
    run_command("detect", scene.video, "--model", model, "--out", tmp_path / name, *flags, "fps=10")
    assert (tmp_path / name).read_text() == (run_directory / name).read_text()


def test_detect_keeps_frame_numbers_and_applies_threshold(run_directory, scene, tmp_path):
    path = tmp_path / "range.txt"
    run_command("detect", scene.video, "--model", "dpm", "--out", path, "--frames", "11:14", "threshold=auto")
    expected = read_detections(run_directory / "generic.txt").select_frames(range(10, 14)).above(load("dpm").threshold)
    assert len(expected) > 0
    assert torch.equal(read_detections(path).boxes, expected.boxes)


def test_evaluate_matches_run_metrics(run_directory, scene, capsys):
    run_command("evaluate", run_directory / "adapted.txt", "--labels", scene.labels, "--json")
    printed = json.loads(capsys.readouterr().out)
    expected = json.loads((run_directory / "metrics.json").read_text())["results"]["adapted"]
    assert all(printed[name] == expected[name] for name in ("miss_rate", "average_precision"))
    run_command("evaluate", run_directory / "adapted.txt", "--labels", scene.labels, "--frames", "3:12")
    assert "in 10 frames" in capsys.readouterr().out


def test_resumed_run_without_labels_saves_same_model(run_directory, scene, tmp_path, monkeypatch, captured_reports):
    arguments = ["adapt", scene.video, "--out", tmp_path, "cache=false", *FAST_SETTINGS]

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(adaptation, "write_report", raise_interrupt)
        run_command(*arguments)
    assert not (tmp_path / "metrics.json").exists()
    monkeypatch.setattr(Detector, "stream", lambda *_, **__: pytest.fail("A finished scan was repeated."))
    run_command(*arguments)
    assert (tmp_path / "model.safetensors").read_bytes() == (run_directory / "model.safetensors").read_bytes()


def test_adapt_rejects_directory_of_another_run(run_directory, scene, capsys):
    arguments = ["adapt", scene.video, "--labels", scene.labels, "--out", run_directory, "seed=1", *FAST_SETTINGS]
    assert "another seed" in get_error_line(capsys, *arguments)


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["method=structural", "method.eta=-1"], "method.eta"),
        (["method=structural", "method.eta=lots"], "method.eta"),
        (["method.eta=1"], "Add method=structural"),
        (["+compare.other.eta=1"], "Add method=structural"),
        (["method.samples.synthetic=1"], "Add method=boosted"),
        (["method.name=absent.Method"], "cannot be imported"),
        (["detector.kind=json.JSONDecoder"], "not a subclass"),
        (["method.etta=1"], "method.etta"),
        (["+method.etta=1"], "method.etta"),
        (["method=magic"], "structural"),
        (["detector=cascade", "method=structural"], "cannot adapt a cascade"),
        (["method=structural", "detector.interval=0"], "interval"),
        (["min_height=2"], "min_height"),
        (["max_height=20"], "max_height"),
        (["max_frames=1"], "max_frames"),
        (["--exclude", "0,0 5,5"], "polygon"),
        (["threshold=high"], "threshold"),
        (["device=cuda:99"], "GPUs"),
        (["weights=absent.mat"], "absent.mat"),
        (["--frames", "20:900"], "frames 1 to 30"),
        (["--frames", "0:5"], "count from 1"),
        (["--labels", "absent.txt"], "absent.txt"),
        (["--record", "5s"], "one live source"),
        (["+experiment=pets_s2l2"], "adaptdet demo"),
    ],
)
def test_invalid_input_fails_with_one_line_and_no_output(
    scene, arguments, expected_text, capsys, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ADAPTDET_DATA", raising=False)
    assert expected_text in get_error_line(capsys, "adapt", scene.video, *arguments)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "arguments", ["evaluate a.txt --labels b.txt --record", "evaluate a.txt --labels b.txt seed=1"]
)
def test_subcommand_rejects_foreign_argument(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_command(*arguments.split())
    assert "unrecognised arguments" in capsys.readouterr().err


def test_detect_does_not_overwrite_its_inputs(run_directory, scene, capsys):
    assert "--out" in get_error_line(capsys, "detect", scene.video, "--model", "dpm", "--out", f"{scene.video}/1.png")
    path = run_directory / "generic.txt"
    assert "overwrite" in get_error_line(capsys, "detect", scene.video, "--model", path, "--out", path)


def test_export_rejects_unsupported_input(run_directory, tmp_path, capsys):
    model = run_directory / "model.safetensors"
    path = tmp_path / "a.onnx"
    assert "Only a network" in get_error_line(capsys, "export", model, "--out", path)
    assert "size" in get_error_line(capsys, "export", "net", "--out", path)
    assert ".onnx" in get_error_line(capsys, "export", model, "--out", model)
    assert not path.exists()


def test_video_flag_on_finished_run_only_adds_video(run_directory, scene):
    metrics_text = (run_directory / "metrics.json").read_text()
    run_command("adapt", scene.video, "--labels", scene.labels, "--out", run_directory, "--video", *FAST_SETTINGS)
    assert (run_directory / "metrics.json").read_text() == metrics_text
    video = open_video(run_directory / "before_after.mp4")
    assert (len(video), video.fps) == (30, 10)
    (rendered_frame,) = video.select([20])
    (source_frame,) = open_video(scene.video, fps=10).select([20])
    detections = read_detections(run_directory / "adapted.txt").select_frames([20]).above(load(run_directory).threshold)

    def compute_right_panel_error(boxes):
        expected = as_image(draw(source_frame.image, before=boxes, after=boxes))
        return (rendered_frame.image - expected.float())[:, video.width // 2 :].abs().mean()

    assert compute_right_panel_error(detections) < 0.8 * compute_right_panel_error(detections[:0])


def test_comparisons_and_rounds_are_scored_on_test_frames(scene, tmp_path, capsys, captured_reports):
    settings = ["+compare.scores.mining=scores", "score_rounds=true", "scene.test_frames=21:30", *FAST_SETTINGS]
    run_command("adapt", scene.video, "--labels", scene.labels, "--out", tmp_path, "--frames", "1:12", *settings)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    results = metrics["results"]
    assert results["scores"]["frames"] == 10
    assert read_detections(tmp_path / "compare/scores.txt").frames.min() == 20
    assert read_detections(tmp_path / "mined.txt").frames.max() < 12
    expected_points = [[0, results["generic"]["miss_rate"]], [1, results["adapted"]["miss_rate"]]]
    assert metrics["miss_rate_by"]["outer loop"]["frame by frame"] == expected_points
    assert "scores, tracks" in capsys.readouterr().out
    assert list(captured_reports[0].results) == ["generic", "adapted", "tracks", "scores"]


@pytest.mark.parametrize("experiment", sorted(path.stem for path in config.CONFIG_DIRECTORY.glob("experiment/*.yaml")))
def test_experiment_config_round_trips(experiment, monkeypatch):
    monkeypatch.setattr(config, "locate", lambda name, *_: f"data/{name}")
    run = config.compose_run([f"+experiment={experiment}"])
    assert run.detector["kind"] in run.method.detector_kinds
    assert config.to_run(config.OmegaConf.create(yaml.safe_dump(config.as_config(run)))) == run


def test_version_flag_prints_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        build_parser().parse_args(["--version"])
    assert capsys.readouterr().out == f"adaptdet {adaptdet.__version__}\n"


def test_parser_does_not_import_torch():
    program = "import sys, adaptdet.cli; adaptdet.cli.build_parser(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
