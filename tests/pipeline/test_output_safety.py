"""A command replaces only files that adaptdet wrote."""

import json
import shutil

import pytest
import torch
from PIL import Image
from support import PRIORS_ONLY, encode_video, read_images, run_command, run_rejected_command

from adaptdet import Detections, open_video, read_detections
from adaptdet.demo import small_scene
from adaptdet.io.labels import read_labels


@pytest.fixture(scope="module")
def encoded_clip(tmp_path_factory):
    return encode_video(tmp_path_factory.mktemp("clip") / "clip.mp4", read_images(small_scene(seconds=2).video))


@pytest.fixture
def clip(encoded_clip, tmp_path, monkeypatch):
    """clip.mp4, with 20 frames, in an otherwise empty working directory."""
    monkeypatch.chdir(tmp_path)
    return shutil.copy(encoded_clip, tmp_path / "clip.mp4")


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("user_file", "arguments"),
    [
        ("gt/gt.txt", "detect clip.mp4 --model cascade --out gt/gt.txt"),
        ("notes.people.csv", "detect clip.mp4 --model cascade --tracks --out notes.txt"),
        ("a.json", "detect clip.mp4 --model cascade --out a.json"),
        ("a.mp4", "detect clip.mp4 --model cascade --out a.txt --video"),
        ("set/a.txt", "detect clip.mp4 --model cascade --out set --format yolo"),
        ("proj/.work/thesis.tex", "adapt clip.mp4 --out proj method=boosted"),
        ("proj/config.yaml", "adapt clip.mp4 --out proj method=boosted"),
        ("proj/tracks.txt", "adapt clip.mp4 --out proj method=boosted"),
        ("a.onnx", "export net --size 64x64 --out a.onnx"),
        ("a.safetensors", "train masks --masks . --out a.safetensors"),
    ],
)
def test_user_file_is_not_overwritten(clip, user_file, arguments, tmp_path, capsys):
    (tmp_path / user_file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / user_file).write_text("1,1,10,10,20,50,1,-1,-1,-1\n")
    expected = read_files(tmp_path)
    assert "Choose" in run_rejected_command(capsys, *arguments.split())
    assert read_files(tmp_path) == expected


def test_output_is_replaceable_until_user_edits_it(clip, tmp_path, capsys):
    arguments = ["detect", clip, "--model", "cascade", "--out", "a.txt", "--frames", "1:8"]
    run_command(*arguments, "--tracks")
    run_command(*arguments, "--tracks")
    run_command(*arguments)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.txt", "clip.mp4"]
    with (tmp_path / "a.txt").open("a") as file:
        file.write("3,1,10,10,20,50,1,-1,-1,-1\n")
    assert "overwritten" in run_rejected_command(capsys, *arguments)


def test_detect_writes_labelling_formats_and_video(clip, tmp_path):
    arguments = ["detect", clip, "--model", "cascade", "--out"]
    run_command(*arguments, "a.txt", "threshold=auto", "--video", "annotated.mp4")
    expected = read_detections("a.txt")
    assert len(expected) > 20
    assert len(open_video("annotated.mp4")) == 20
    for name, *flags in (["a.json"], ["a.xml"], ["set", "--format", "yolo"]):
        run_command(*arguments, name, *flags)
        labels = read_labels(tmp_path / name, open_video(clip))
        torch.testing.assert_close(labels.boxes.sort(0).values, expected.boxes.sort(0).values, atol=0.02, rtol=0)


def test_finished_run_restores_deleted_files(clip, tmp_path, captured_reports):
    run_command("adapt", clip, "--out", "run", *PRIORS_ONLY)
    paths = [tmp_path / "run/model.safetensors", tmp_path / "run/tracks.txt"]
    expected = [path.read_bytes() for path in paths]
    for path in paths:
        path.unlink()
    run_command("adapt", clip, "--out", "run", *PRIORS_ONLY)
    assert [path.read_bytes() for path in paths] == expected
    assert len(captured_reports) == 2


def test_run_rejects_input_directory_as_output(clip, tmp_path, capsys):
    (tmp_path / "cam").mkdir()
    shutil.move(clip, "cam")
    assert "is an input" in run_rejected_command(capsys, "adapt", "cam", "--out", "cam", "--video")
    assert len(open_video("cam")) == 20


def test_rejected_run_leaves_directory_reusable(tmp_path, capsys, captured_reports):
    (tmp_path / "frames").mkdir()
    Image.new("RGB", (4000, 3000)).save(tmp_path / "frames/1.png")
    arguments = ["adapt", tmp_path / "frames", "--out", tmp_path / "run", "method=structural", "fps=1"]
    assert "min_height" in run_rejected_command(capsys, *arguments, "min_height=8")
    run_command(*arguments, "min_height=1500")
    assert json.loads((tmp_path / "run/metrics.json").read_text())["frames"] == 1


def test_report_masks_excluded_region(clip, captured_reports):
    run_command("adapt", clip, "--out", "run", "--exclude", "0,0 120,0 120,180 0,180", *PRIORS_ONLY)
    (report,) = captured_reports
    for video in (report.video, report.training_video):
        region_pixels = torch.stack(read_images(video))[:, :, :118].float()
        assert region_pixels.std((0, 1, 2)).max() == 0
    assert (Detections.cat(report.results.values()).boxes[:, 2] > 120).all()
