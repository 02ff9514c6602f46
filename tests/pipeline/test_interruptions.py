"""Ctrl-C, SIGKILL and a full disk. ADAPTDET_KILLS=10 kills the default method on real frames ten times."""

import errno
import io
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from support import PRIORS_ONLY, encode_video, read_images, run_command

from adaptdet import Detections, InputError, load
from adaptdet.demo import small_scene
from adaptdet.detectors.cascade.detector import Cascade
from adaptdet.detectors.loader import BUNDLED_KINDS
from adaptdet.io.labels.appender import DetectionAppender, open_detection_appender
from adaptdet.io.track_summary import write_track_summary
from adaptdet.methods.boosted import Boosted
from adaptdet.mining.survey import learn_priors
from adaptdet.pipeline import adaptation, cache, detection
from adaptdet.pipeline.stages import evaluation, reporting

KILL_COUNT = int(os.environ.get("ADAPTDET_KILLS", "1"))
BOOSTED_SETTINGS = ["cache=false", *PRIORS_ONLY]
DISTILL_SETTINGS = ["cache=false", "--frames", "1:40", "method.steps=10", "method.teacher_seconds=2"]
# A kill follows one of these paths by a random delay, so that kills reach every stage on a machine of any speed.
TRIGGER_PATHS = (
    ".work/adaptation",
    ".work",
    "generic.txt",
    "model.safetensors",
    "adapted.txt",
    "config.yaml",
    "tracks.txt",
)
RESULT_FILES = ("model.safetensors", "generic.txt", "adapted.txt", "tracks.txt", "mined.txt", "tracks.people.csv")
DISTILL_FILES = ("model.onnx", "pseudolabels.safetensors", "memory.safetensors")


class ReferenceRun(NamedTuple):
    """An uninterrupted run."""

    video: Path
    directory: Path
    settings: list[str]


def create_reference_run(video, directory, settings):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(adaptation, "write_report", lambda *_: None)
        run_command("adapt", video, "--out", directory, *settings)
    return ReferenceRun(video, directory, settings)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reference")
    video = encode_video(directory / "a.mp4", read_images(small_scene(seconds=2).video))
    return create_reference_run(video, directory / "run", BOOSTED_SETTINGS)


@pytest.fixture(scope="module")
def kill_reference(request, tmp_path_factory):
    if KILL_COUNT == 1:
        return request.getfixturevalue("reference")
    video = request.getfixturevalue("data") / "scenes/TUD-Stadtmitte/video.mp4"
    return create_reference_run(video, tmp_path_factory.mktemp("distill"), DISTILL_SETTINGS)


def read_results(directory):
    paths = [directory / name for name in (*RESULT_FILES, *DISTILL_FILES)]
    return {path.name: path.read_bytes() for path in paths if path.exists()}


@pytest.mark.parametrize("trial", range(KILL_COUNT))
def test_killed_run_resumes_to_same_result(kill_reference, trial, tmp_path, captured_reports):
    directory = tmp_path / "run"
    arguments = ["adapt", str(kill_reference.video), "--out", str(directory), *kill_reference.settings]
    with subprocess.Popen([sys.executable, "-c", "from adaptdet.cli import main; main()", *arguments]) as process:
        while not (directory / TRIGGER_PATHS[trial % len(TRIGGER_PATHS)]).exists() and process.poll() is None:
            time.sleep(0.002)
        max_delay = 4 if KILL_COUNT > 1 and not (directory / ".work/adaptation").exists() else 0.2
        time.sleep(max_delay * random.Random(trial).random() ** 2)
        process.kill()
    print("Killed with", sorted(path.name for path in directory.iterdir()))
    expected = read_results(kill_reference.directory)
    assert expected.keys() >= set(RESULT_FILES)
    assert not (directory / "metrics.json").exists()
    assert read_results(directory).items() <= expected.items()
    run_command(*arguments)
    assert read_results(directory) == expected
    assert [path.name for path in directory.rglob(".*")] == [".run.json"]


def test_run_resumes_after_full_disk_without_repeating_work(reference, tmp_path, monkeypatch, capsys, captured_reports):
    monkeypatch.chdir(tmp_path)

    def write_partial_text(path, *_, **__):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    def write_summary_to_full_disk(*arguments):
        patch.setattr(Path, "write_text", write_partial_text)
        write_track_summary(*arguments)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="2"):
        patch.setattr(evaluation, "write_track_summary", write_summary_to_full_disk)
        run_command("adapt", reference.video, *reference.settings)
    (directory,) = (tmp_path / "outputs").iterdir()
    assert "disk is full" in capsys.readouterr().err
    assert not (directory / "tracks.people.csv").exists()
    monkeypatch.setattr(reporting, "measure_frame_latency", lambda *_: None)
    monkeypatch.setattr(Boosted, "adapt", lambda *_: pytest.fail("The adaptation was repeated."))
    monkeypatch.setattr(Cascade, "candidates", lambda *_: pytest.fail("A scan was repeated."))
    run_command("adapt", reference.video, *reference.settings)
    assert read_results(directory) == read_results(reference.directory)


def test_detect_cleans_up_after_error_and_resumes_after_sigterm(reference, tmp_path, monkeypatch):
    arguments = ["detect", reference.video, "--model", reference.directory, "--out", tmp_path / "a.txt", "--tracks"]
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="2"):
        patch.setattr(cache, "MAX_DETECTIONS", 0)
        run_command(*arguments)
    assert not list(tmp_path.iterdir())
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(detection, "compute_final_tracks", lambda *_: signal.raise_signal(signal.SIGTERM))
        run_command(*arguments)
    assert not (tmp_path / "a.txt").exists()
    monkeypatch.setattr(Cascade, "candidates", lambda *_: pytest.fail("A scan was repeated."))
    run_command(*arguments)
    assert (tmp_path / "a.txt").read_bytes() == (reference.directory / "tracks.txt").read_bytes()


@pytest.mark.parametrize("kind", BUNDLED_KINDS)
def test_detector_output_is_independent_of_earlier_frames(kind):
    video, people, _ = small_scene(seconds=6.4, fading=True)
    detector = load(kind, min_height=70).with_priors(learn_priors(video.spread(9), people).priors)
    resumed_frames = range(60, len(video))
    expected = detector.scan(video.select([*range(0, 60, 6), 59, *resumed_frames])).select_frames(resumed_frames)
    assert len(expected)
    torch.testing.assert_close(vars(detector.scan(video.select(resumed_frames))), vars(expected), atol=0, rtol=0)


def test_appender_keeps_whole_frames_on_full_disk(tmp_path):
    class LimitedFile(io.FileIO):
        def write(self, data):
            if self.tell() >= 50:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(data[:10])

    detections = Detections.of(torch.tensor([[1.0, 2, 3, 4]]), torch.ones(1))
    with LimitedFile(tmp_path / "a.txt", "a+") as file, pytest.raises(OSError, match="No space"):
        for number in range(3):
            DetectionAppender(file).add(detections.with_frame_number(number))
    assert (tmp_path / "a.txt").read_text() == "1,-1,2.0,3.0,2.0,2.0,1.0,-1,-1,-1\n"


def test_appender_rejects_unrelated_file(tmp_path):
    (tmp_path / "a.txt").write_text("my notes\n")
    with pytest.raises(InputError, match="something else"), open_detection_appender(tmp_path / "a.txt"):
        pass
