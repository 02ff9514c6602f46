"""No password is printed or saved, and no path reaches the report. test_live.py covers live sources."""

import socket

import pytest
import yaml
from omegaconf import OmegaConf

from adaptdet import launcher, run
from adaptdet.config import as_config, compose_run
from adaptdet.pipeline.saved_config import format_shareable_config

PASSWORD = "hunter2"


@pytest.fixture
def secret_url(tmp_path, monkeypatch):
    """The URL of a listener that must get no connection. The test runs in an empty directory."""
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"rtsp://admin:{PASSWORD}@127.0.0.1:{listener.getsockname()[1]}/live"
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def run_failing_hydra(capsys, directory, *arguments):
    """Run Hydra, check that it fails and that no output or file has the password, and return the output."""
    with pytest.raises(SystemExit, match="2"):
        run.main([*arguments, "out=sweep"])
    output = "".join(capsys.readouterr())
    assert PASSWORD not in output
    assert not [path for path in directory.rglob("*") if path.is_file() and PASSWORD.encode() in path.read_bytes()]
    return output


@pytest.mark.parametrize("mode", [[], ["--multirun"]])
def test_url_in_config_file_is_rejected(secret_url, mode, tmp_path, tmp_path_factory, capsys):
    config_directory = tmp_path_factory.mktemp("conf")
    (config_directory / "scene").mkdir()
    (config_directory / "scene/door.yaml").write_text(yaml.safe_dump({"video": [secret_url]}))
    output = run_failing_hydra(capsys, tmp_path, *mode, f"hydra.searchpath=[{config_directory}]", "scene=door")
    assert "scene.video: " in output


def test_url_from_environment_is_rejected(secret_url, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CAMERA_URL", secret_url)
    assert "weights: " in run_failing_hydra(capsys, tmp_path, "--multirun", "weights=${oc.env:CAMERA_URL}")


def test_password_in_hydra_setting_is_rejected(secret_url, tmp_path, capsys):
    output = run_failing_hydra(capsys, tmp_path, "--multirun", f"+hydra.job.env_set.CAMERA='{secret_url}'")
    assert "hydra.job.env_set.CAMERA" in output


def test_sweep_traceback_is_redacted(secret_url, tmp_path, monkeypatch, capsys):
    def raise_error(*_):
        raise RuntimeError(f"cannot open {secret_url}")

    monkeypatch.setattr(launcher, "run_adaptation", raise_error)
    assert "Traceback" in run_failing_hydra(capsys, tmp_path, "--multirun", "seed=0")


@pytest.mark.parametrize("existing_text", [None, "cluster_name: mine\n"])
def test_ray_sweep_has_bootstrap_config(existing_text, tmp_path, monkeypatch):
    """Only the callback runs. Ray itself is not started."""
    path = tmp_path / "ray_bootstrap_config.yaml"
    monkeypatch.setattr(launcher, "RAY_BOOTSTRAP_CONFIG", str(path))
    if existing_text:
        path.write_text(existing_text)
    hydra_config = {
        "sweep": {"dir": str(tmp_path / "sweep")},
        "job": {"env_set": {}},
        "launcher": {"_target_": "hydra_plugins.hydra_ray_launcher.ray_launcher.RayLauncher"},
    }
    launcher.SweepTable().on_multirun_start(OmegaConf.create({"hydra": hydra_config}))
    assert path.read_text() == (existing_text or "{}\n")


def test_shareable_config_has_no_absolute_path(tmp_path):
    scene = {"video": [str(tmp_path / "a.mp4"), "clips/b.mp4"], "labels": str(tmp_path / "gt.txt"), "frames": "1:9"}
    settings = compose_run([], scene=scene, weights=f"hf:{tmp_path}/model", exclude=str(tmp_path / "mask.png"))
    text = format_shareable_config(as_config(settings))
    values = yaml.safe_load(text)
    assert tmp_path.name not in text
    assert values["scene"]["video"] == ["a.mp4", "clips/b.mp4"]
    assert (values["scene"]["frames"], values["weights"], values["exclude"]) == ("1:9", "hf:model", "mask.png")
