"""Install the package as the README says, outside the checkout, and run its entry points from there.

The new environment borrows the current one's dependencies, which take gigabytes. With --clean it installs its own.
"""

import argparse
import json
import os
import site
import subprocess
import sys
import tempfile
import venv
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).parents[1]
RELEASED = ROOT / "tests/released"
CLIP = RELEASED / "square_20270104_085955.mp4"
QUICK_SETTINGS = "method=structural", "method.outer_loops=1"
FETCH_DETR = """
import sys
from adaptdet import InputError, load
try:
    load("detr")
except InputError as error:
    print(f"Skipping adaptation with DETR: {error}")
    sys.exit(3)
"""
DETR_UNAVAILABLE = 3

RunCommand = Callable[..., None]


def install_package(directory: Path, run_command: RunCommand, is_clean: bool) -> None:
    """Run `pip install .` in a new environment, `directory`/env."""
    venv.create(directory / "env", with_pip=True, symlinks=True)
    options = [] if is_clean else ["--no-deps"]
    run_command(directory / "env/bin/python", "-m", "pip", "install", "--quiet", *options, ROOT)
    if not is_clean:
        # Python ignores the .pth files of a path that a .pth file adds, so the checkout is not importable.
        (site_packages,) = directory.glob("env/lib/python*/site-packages")
        (site_packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    run_command(directory / "env/bin/python", "-c", "import adaptdet; assert 'site-packages' in adaptdet.__file__")


def check_entry_points(directory: Path, run_command: RunCommand) -> None:
    """Check that the demo improves on the generic detector, and that a Hydra sweep finishes."""
    run_command(directory / "env/bin/adaptdet", "demo", "--out", "demo", *QUICK_SETTINGS, "scene.frames=1:60")
    results = json.loads((directory / "demo/metrics.json").read_text())["results"]
    if results["adapted"]["miss_rate"] >= results["generic"]["miss_rate"]:
        sys.exit("The installed demo did not improve on the generic detector.")
    sweep = "-m", *QUICK_SETTINGS, "scene.frames=1:20", "method.eta=0.1,1", "out=sweep"
    run_command(directory / "env/bin/python", "-m", "adaptdet.run", *sweep)
    if not (directory / "sweep/sweep.png").is_file():
        sys.exit("The installed Hydra entry point did not finish its sweep.")


def check_default_teacher(directory: Path, run_command: RunCommand) -> None:
    """Check that `adapt` with default settings uses DETR, unless DETR cannot be downloaded."""
    try:
        run_command(directory / "env/bin/python", "-c", FETCH_DETR)
    except subprocess.CalledProcessError as error:
        if error.returncode == DETR_UNAVAILABLE:
            return
        raise
    settings = "method.steps=4", "method.key_frames=4", "method.teacher_seconds=2"
    run_command(directory / "env/bin/adaptdet", "adapt", CLIP, "--frames", "1:30", "--out", "detr", *settings)
    teacher = json.loads((directory / "detr/metrics.json").read_text())["method"]["teacher"]
    if "DETR" not in teacher or not (directory / "detr/model.onnx").is_file():
        sys.exit(f"The default run saved no network that DETR taught. Its teacher was {teacher}.")


def check_runtime(directory: Path, run_command: RunCommand) -> None:
    """Check that the runtime installs without PyTorch, and counts with a released model and with the bundled one."""
    venv.create(directory / "runtime", with_pip=True, symlinks=True)
    run_command(directory / "runtime/bin/python", "-m", "pip", "install", "--quiet", f"{ROOT / 'runtime'}[web]")
    if list(directory.glob("runtime/lib/*/site-packages/torch")):
        sys.exit("The runtime installed PyTorch.")
    for name, model in {"released": RELEASED / "run-0.3.0", "bundled": "net"}.items():
        events_path = directory / f"{name}.jsonl"
        options = "--model", model, "--line", "door=120,0,120,180", "--events", events_path
        run_command(directory / "runtime/bin/adaptdet-watch", CLIP, *options)
        if '"cross"' not in events_path.read_text():
            sys.exit(f"The runtime counted nobody with the {name} model.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clean", action="store_true")
    is_clean = parser.parse_args().clean
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        environment = os.environ | {"ADAPTDET_CACHE": str(directory / "cache")}

        def run_command(*command: object) -> None:
            subprocess.run([str(word) for word in command], cwd=directory, env=environment, check=True)

        install_package(directory, run_command, is_clean)
        check_entry_points(directory, run_command)
        check_default_teacher(directory, run_command)
        check_runtime(directory, run_command)


if __name__ == "__main__":
    main()
