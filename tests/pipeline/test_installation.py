"""Broken, partial and read-only installations."""

import os
import shutil
import subprocess
import sys
import tomllib

import pytest
import torch
from packaging.requirements import Requirement

from adaptdet import InputError, cli, launcher, run
from adaptdet.installation import explain_torchvision_mismatch
from adaptdet.methods import selection
from adaptdet.pipeline import adaptation
from adaptdet.training.hinge import CvxpyLayer

READ_ONLY_PROGRAM = """
import torch, adaptdet
from adaptdet import progress
from adaptdet.boxes import suppress_non_maxima
from adaptdet_runtime.console import report_errors
progress.LOG_SECONDS = 0
with report_errors():
    for _ in progress.track_progress(range(2), "Scanning"):
        kept_rows = suppress_non_maxima(torch.tensor([[0.0, 0, 9, 9]] * 2), torch.ones(2), 0.5)
        print(adaptdet.__file__, kept_rows.tolist())
"""


@pytest.mark.parametrize(("main", "arguments"), [(cli.main, ["demo"]), (run.main, [])])
def test_torchvision_mismatch_error_gives_install_command(main, arguments, tmp_path, monkeypatch, capsys):
    def raise_mismatch(*_):
        raise ModuleNotFoundError("Could not import module") from RuntimeError(
            "operator torchvision::nms does not exist"
        )

    monkeypatch.chdir(tmp_path)
    for module in (adaptation, launcher):
        monkeypatch.setattr(module, "run_adaptation", raise_mismatch)
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    message = capsys.readouterr().err
    assert message.endswith("pip install --force-reinstall torch torchvision\n")
    assert "Traceback" not in message


def test_unrelated_runtime_error_propagates():
    with pytest.raises(RuntimeError, match="out of memory"), explain_torchvision_mismatch():
        raise RuntimeError("out of memory")


def test_auto_device_falls_back_to_cpu_with_warning(monkeypatch, caplog):
    def raise_cuda_error(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nmore")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", raise_cuda_error)
    monkeypatch.setattr(selection, "_is_cuda_usable", selection._is_cuda_usable.__wrapped__)
    assert selection.select_device("auto").type == "cpu"
    assert "no kernel image" in caplog.text


@pytest.mark.parametrize(("system", "machine"), [("win32", "AMD64"), ("linux", "aarch64")])
def test_cvxpylayers_is_not_required_without_wheels(system, machine, pytestconfig):
    dependencies = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]["dependencies"]
    markers = {requirement.name: requirement.marker for requirement in map(Requirement, dependencies)}
    assert not markers["cvxpylayers"].evaluate({"sys_platform": system, "platform_machine": machine})


def test_missing_solver_error_gives_install_command(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    with pytest.raises(InputError, match="pip install cvxpylayers"):
        CvxpyLayer().check_installed()


def test_read_only_installation_runs_and_logs_progress(pytestconfig, tmp_path):
    ignored_names = shutil.ignore_patterns("__pycache__", "weights")
    package = shutil.copytree(pytestconfig.rootpath / "adaptdet", tmp_path / "site/adaptdet", ignore=ignored_names)
    # Permissions do not stop root, but a file with the directory's name does.
    for path in (tmp_path / "home", *(path.parent / "__pycache__" for path in package.rglob("__init__.py"))):
        path.touch()
    cache_variables = ("ADAPTDET_CACHE", "NUMBA_CACHE_DIR", "XDG_CACHE_HOME")
    environment = {name: value for name, value in os.environ.items() if name not in cache_variables}
    python_path = os.pathsep.join([str(package.parent), str(pytestconfig.rootpath / "runtime")])
    environment |= {"HOME": str(tmp_path / "home"), "PYTHONPATH": python_path, "TMPDIR": str(tmp_path)}
    process = subprocess.run(
        [sys.executable, "-c", READ_ONLY_PROGRAM], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert f"{package / '__init__.py'} [0]" in process.stdout, process.stderr
    assert "Scanning" in process.stderr
