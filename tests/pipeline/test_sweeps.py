"""Sweeps and many cameras, in this process and through Hydra's launchers. `.ci/check_ray` covers Ray."""

import csv
import json
import logging
from contextlib import ExitStack
from importlib.util import find_spec

import pytest
import torch
import yaml
from PIL import Image
from support import encode_video, read_images, run_command

from adaptdet import InputError, config, launcher, run
from adaptdet.demo import small_scene
from adaptdet.pipeline.cameras import find_cameras
from adaptdet.pipeline.gpu_allocation import allocate_device
from adaptdet.pipeline.summary import print_sweep
from adaptdet.pipeline.sweep import Sweep

CAMERA_NAMES = ["=1+1", "Café [2], it's a=b ${x} \\${y} #1", "gate2", "gate10"]
RUN_NAMES = [name.replace("${", "_{") for name in CAMERA_NAMES]
PRIORS_ONLY = ["method=structural", "method.outer_loops=0"]
FRAME_COUNT = 12


@pytest.fixture(autouse=True)
def restore_root_logger(monkeypatch):
    """Hydra's --cfg leaves a handler on the root logger."""
    monkeypatch.setattr(logging.root, "handlers", list(logging.root.handlers))
    monkeypatch.setattr(logging.root, "level", logging.root.level)


def write_clip(path, seed):
    return encode_video(path, read_images(small_scene(seed, seconds=2).video.select(range(FRAME_COUNT))))


def run_hydra(*arguments):
    run.main([str(argument) for argument in arguments])


def read_csv(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def test_sweep_scans_once_and_writes_table_and_plot(tmp_path, monkeypatch, capsys, captured_reports):
    monkeypatch.chdir(tmp_path)
    settings = [f"scene.video={write_clip(tmp_path / 'a.mp4', 11)}", "method=structural", "method.outer_loops=1"]
    run_hydra("-m", *settings, "method.eta=0.01,1")
    (sweep,) = (tmp_path / "outputs").iterdir()
    scan_counts = {row["method.eta"]: int(row["generic_frames_scanned"]) for row in read_csv(sweep / "sweep.csv")}
    assert scan_counts == {"0.01": FRAME_COUNT, "1": 0}
    assert (sweep / "0/adapted.txt").read_text() != (sweep / "1/adapted.txt").read_text()
    assert Image.open(sweep / "sweep.png").convert("L").getextrema() == (0, 255)
    assert capsys.readouterr().out.count("people a frame") == 1

    run_hydra("-m", *settings, "method.eta=0.01", f"out={sweep}")
    assert [row["run"] for row in read_csv(sweep / "sweep.csv")] == ["0"]

    run_hydra("--config-path", sweep / "1", "out=again")
    assert (tmp_path / "again/tracks.txt").read_text() == (sweep / "1/tracks.txt").read_text()


def test_parallel_cameras_match_serial_despite_failed_camera(tmp_path, capsys, captured_reports):
    cameras = tmp_path / "cameras"
    cameras.mkdir()
    for seed, name in enumerate(CAMERA_NAMES):
        write_clip(cameras / f"{name}.mp4", seed)
    (cameras / "broken.mp4").write_text("not a video")
    for worker_count in (1, 2):
        settings = ["launcher=joblib", f"hydra.launcher.n_jobs={worker_count}", "cache=false", *PRIORS_ONLY]
        with pytest.raises(SystemExit, match="2"):
            run_command("cameras", cameras, "--out", tmp_path / str(worker_count), *settings)
        assert "1 of 5 runs failed: broken" in capsys.readouterr().err

    rows = read_csv(tmp_path / "2/sweep.csv")
    assert [row["run"] for row in rows] == ["'=1+1", "broken", *RUN_NAMES[1:]]
    assert [bool(row["error"]) for row in rows] == [False, True, False, False, False]
    for file_name in ("model.safetensors", "tracks.txt"):
        expected = [(tmp_path / "1" / name / file_name).read_bytes() for name in RUN_NAMES]
        assert len(set(expected)) == 4
        assert [(tmp_path / "2" / name / file_name).read_bytes() for name in RUN_NAMES] == expected


def test_concurrent_workers_share_one_scan(tmp_path):
    video = write_clip(tmp_path / "a.mp4", 12)
    run_hydra("-m", f"scene.video={video}", *PRIORS_ONLY, "seed=0,1", "launcher=joblib", f"out={tmp_path}")
    assert sorted(int(row["generic_frames_scanned"]) for row in read_csv(tmp_path / "sweep.csv")) == [0, FRAME_COUNT]


def test_submitit_runs_job(tmp_path):
    settings = [f"scene.video={write_clip(tmp_path / 'a.mp4', 0)}", "scene.frames='1:3'", *PRIORS_ONLY]
    run_hydra("-m", *settings, "launcher=submitit_local", f"out={tmp_path}")
    (row,) = read_csv(tmp_path / "sweep.csv")
    assert float(row["adapted_boxes_per_frame"]) > 0
    assert list(tmp_path.glob(".submitit/*/*_log.out"))


def test_slurm_config_accepts_gpu_count(capsys):
    run_hydra("launcher=slurm", "hydra.launcher.gpus_per_node=1", "--cfg", "hydra")
    launcher_config = yaml.safe_load(capsys.readouterr().out)["hydra"]["launcher"]
    assert launcher_config["_target_"].endswith("SlurmLauncher")
    assert launcher_config["gpus_per_node"] == 1


@pytest.mark.skipif(find_spec("ray"), reason="needs Ray to be absent")
def test_missing_launcher_error_names_extra(capsys):
    with pytest.raises(SystemExit):
        run_hydra("-m", "launcher=ray")
    assert "adaptdet[ray]" in capsys.readouterr().err


def test_sweep_continues_after_unexpected_exception(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(launcher, "run_adaptation", lambda *_: 1 / 0)
    with pytest.raises(SystemExit, match="2"):
        run_hydra("-m", "seed=0,1", f"out={tmp_path}")
    assert capsys.readouterr().out.count("ZeroDivisionError") == 2


def test_sweep_does_not_overwrite_user_table(tmp_path, capsys):
    (tmp_path / "sweep.csv").write_text("user data")
    with pytest.raises(SystemExit, match="2"):
        run_hydra("-m", "seed=0,1", f"out={tmp_path}")
    assert "overwritten" in capsys.readouterr().err
    assert (tmp_path / "sweep.csv").read_text() == "user data"


def test_sweep_explains_key_of_another_method(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_hydra("-m", "method.eta=1,2", f"out={tmp_path}")
    assert "Add method=structural" in capsys.readouterr().err


def test_find_cameras_lists_videos_and_subdirectories_with_unique_names(tmp_path):
    for name in ("b.mp4", "notes.txt", "a/1.png", "runs/b/metrics.json"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert find_cameras(tmp_path, tmp_path / "runs") == [tmp_path / "a", tmp_path / "b.mp4"]
    (tmp_path / "b.avi").touch()
    with pytest.raises(InputError, match="named b"):
        find_cameras(tmp_path, tmp_path / "runs")


@pytest.mark.parametrize("text", ["a\\", "a\\'b", "${a}\\${b}\\\\${c}", "é, [1]=(2)"])
def test_quoted_override_round_trips(text):
    assert config.compose_run([f"out={config.quote_override(text)}"]).out == text


def test_allocate_device_reuses_freed_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with ExitStack() as jobs:
        assert jobs.enter_context(allocate_device("auto", tmp_path)) == "cuda:0"
        for _ in range(2):
            with allocate_device("auto", tmp_path) as device:
                assert device == "cuda:1"
        devices = [jobs.enter_context(allocate_device(name, tmp_path)) for name in ("cuda", "cpu", "auto")]
    assert devices == ["cuda:1", "cpu", "cuda:0"]


def test_sweep_reports_mean_and_deviation_over_seeds(tmp_path, capsys):
    sweep = Sweep(tmp_path)
    sweep.prepare_directory()
    for number, (eta, seed, miss_rate) in enumerate([(0.1, 0, 30), (0.1, 1, 34), (1, 0, 20), (1, 1, 20)]):
        run_directory = tmp_path / str(number)
        run_directory.mkdir()
        results = {name: {"miss_rate": miss_rate} for name in ("generic", "adapted", "tracks")}
        (run_directory / "metrics.json").write_text(json.dumps({"results": results}))
        sweep.record_point(number, run_directory, [f"method.eta={eta}", f"seed={seed}"], None)
    print_sweep(tmp_path, sweep.write_summary())
    columns = ("method.eta", "seeds", "adapted_miss_rate", "adapted_miss_rate_sd")
    values = [[float(row[name]) for name in columns] for row in read_csv(tmp_path / "sweep_means.csv")]
    assert values == [[0.1, 2, 32, 2.83], [1, 2, 20, 0]]
    assert "32.0 ± 2.8" in capsys.readouterr().out
