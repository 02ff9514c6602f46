"""Run what the manual shows, as it is written: on tiny clips, with tiny methods, and a clip for every benchmark."""

import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from support import encode_video, read_images, shrink_methods

import adaptdet
from adaptdet import cli, config, demo, run
from adaptdet.io.labels import Labels, write_labels
from adaptdet.io.models import BUNDLED_WEIGHTS_DIRECTORY
from adaptdet.pipeline import adaptation

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = sorted((ROOT / "docs").rglob("*.md"))
SCENE = demo.small_scene(seconds=2)
CANNOT_RUN = {
    r"^(pip|make) ": ".ci/run installs and tests; the rest take minutes to hours, or a GPU",
    r"^python (-m )?benchmarks": "minutes to hours on real data; test_reproduce.py runs one part",
    r"^adaptdet serve |--web": "runs until it is stopped; the browser tests start it",
    r"^adaptdet train ": "needs the training images; each trainer has its own test",
    r"rtsp://|camera:0": "needs a camera; test_live.py serves a stream",
    r"yolox_nano|\.mat\b": "needs a published model",
    r"\$ADAPTDET_DATA|data-USA|munich/|OneShop": "needs that data set",
    r"detector=detr": "needs the download; test_distill.py checks the model",
    r"launcher=": "needs Slurm, or starts workers, which test_sweeps.py does once",
}


def extract_examples(page):
    """Each Python block whole, and each command of a plain block."""
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S):
        if language == "python":
            yield language, block
        elif language in ("", "sh", "bash"):
            yield from (("shell", line) for line in block.replace("\\\n", " ").splitlines() if line.strip())


def run_page_examples(page, directory, patch):
    patch.chdir(directory)
    patch.setenv("PWD", str(directory))
    patch.setattr(demo, "make_demo_scene", lambda: SCENE)
    patch.setattr(config, "locate", lambda name, *_: locate_stub(name, directory))
    shrink_methods(patch)
    video = adaptdet.open_video("lobby.mp4")
    namespace = {"adaptdet": adaptdet, "video": video, "frames": torch.stack(read_images(video)[:1])}
    for language, text in extract_examples(page):
        print(text)
        if any(re.search(pattern, text) for pattern in CANNOT_RUN):
            if text.startswith("adaptdet "):
                cli.build_parser().parse_known_args(shlex.split(text, comments=True)[1:])
        elif language == "python":
            exec(text, namespace)
        else:
            run_shell_example(shlex.split(os.path.expandvars(text), comments=True), patch)


def run_shell_example(words, patch):
    match words:
        case ["adaptdet", *arguments]:
            cli.main(arguments)
        case ["python", "-m", "adaptdet.run", *arguments]:
            frame_overrides = [
                "scene.frames='1:10'",
                "scene.test_frames='11:20'",
            ]  # The stand-in is shorter than the scene.
            run.main(arguments + frame_overrides * ("+experiment=boosted_s2l2_paper" in arguments))
        case ["export", variable] if variable.startswith("PYTHONPATH="):
            patch.syspath_prepend(Path(variable.partition("=")[2]).absolute())
        case _:
            pytest.fail(f"Neither run nor listed in CANNOT_RUN: {shlex.join(words)}")


def locate_stub(name, directory):
    if name.endswith(".mat"):
        return BUNDLED_WEIGHTS_DIRECTORY / "dpm.safetensors"
    return directory / ("gt.txt" if name.endswith("gt.txt") else "lobby.mp4")


@pytest.fixture(scope="module")
def readme_directory(tmp_path_factory):
    """A user's directory once they have followed the README, with the other files that the pages take for granted."""
    directory = tmp_path_factory.mktemp("manual")
    (directory / "cameras").mkdir()
    for name in ("lobby.mp4", "later.mp4", "cameras/gate.mp4"):
        encode_video(directory / name, read_images(SCENE.video))
    people = SCENE.people
    write_labels(directory / "gt.txt", Labels(people.boxes, people.frames, people.tracks, SCENE.visibility < 0.65))
    mask = Image.new("L", (SCENE.video.width, SCENE.video.height))
    mask.paste(255, (0, 0, 30, 30))
    mask.save(directory / "mask.png")
    (directory / "door").mkdir()
    shutil.copy(directory / "lobby.mp4", directory / "door/recording.mp4")
    answer = {"frame": 1, "box": [0, 0, 20, 40], "person": False}
    (directory / "corrections.json").write_text(json.dumps({"corrections": [answer]}))
    shutil.copytree(ROOT / "examples", directory / "examples")
    with pytest.MonkeyPatch.context() as patch:
        run_page_examples(README, directory, patch)
    for copy in ("runs/lobby", "outputs/RUN"):
        shutil.copytree(directory / "lobby", directory / copy)
    shutil.copy(directory / "lobby/model.safetensors", directory / "lobby.safetensors")
    shutil.copy(directory / "lobby/model.onnx", directory / "door")
    for name in ("adapted.txt", "tracks.txt"):
        shutil.copy(directory / "lobby" / name, directory)
    return directory


def test_readme_commands_write_their_outputs(readme_directory):
    written = "lobby/report.html", "door.jsonl", "door.mp4", "later.txt", "lobby.onnx", "sweep/sweep.png"
    for name in (*written, "models/gate/model.safetensors"):
        assert (readme_directory / name).stat().st_size
    assert len((readme_directory / "sweep/sweep.csv").read_text().splitlines()) == 1 + 4


@pytest.mark.parametrize("page", [page for page in PAGES if any(extract_examples(page))], ids=lambda page: page.stem)
def test_page_examples_run(page, readme_directory, tmp_path, monkeypatch):
    directory = shutil.copytree(readme_directory, tmp_path / "copy", ignore=shutil.ignore_patterns("models", "sweep"))
    monkeypatch.setattr(adaptation, "write_report", lambda *_: None)  # Half of a tiny run's time. The README's has one.
    monkeypatch.setattr(sys, "path", list(sys.path))
    run_page_examples(page, directory, monkeypatch)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_resolve_and_readme_links_to_every_page():
    broken_links = []
    for page in (README, *PAGES):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken_links.append(f"{page.name}: {file}#{anchor}")
    assert not broken_links
    assert [page.name for page in PAGES if f"({page.relative_to(ROOT)})" not in README.read_text("utf-8")] == []
