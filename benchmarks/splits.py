"""The cameras' splits into footage to adapt on and later footage to score, and default runs on them."""

import csv
import json
import os
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock

import adaptdet
from adaptdet import Detections
from adaptdet.detectors.base import Detector
from adaptdet.io.datasets import locate
from adaptdet.io.video import Video
from adaptdet.pipeline.inputs import parse_frame_range
from adaptdet.pipeline.scoring import score_files
from benchmarks.measure import ADAPTDET, Options, time_command


@dataclass(frozen=True)
class Split:
    """A row of cameras/splits.csv."""

    name: str
    adapt_on: str
    adapt_frames: str
    test_on: str
    test_frames: str

    @cached_property
    def training_video(self) -> Video:
        return _open_frames(self.adapt_on, self.adapt_frames)

    @cached_property
    def test_video(self) -> Video:
        return _open_frames(self.test_on, self.test_frames)

    def adapt(self, options: Options, seed: int = 0, *settings: str, offline: bool = False, cores: int = 2) -> Path:
        """The directory of `adaptdet adapt` on the earlier footage. It is kept, with what it cost in cost.json.

        Only seed 0 starts with nothing cached, so only its cost counts.
        """
        name = next(item.name for item in read_splits().values() if item.adapt_on == self.adapt_on)
        directory = options.work / "-".join([name, *["offline"] * offline, *settings, str(seed)])
        settings += ("method.steps=2", "method.teacher_seconds=2") * options.quick
        frames = ("--frames", self.adapt_frames) * bool(self.adapt_frames)
        with FileLock(directory.with_name(f"{directory.name}.lock")):
            if not (directory / "cost.json").exists():
                environment = {
                    "ADAPTDET_OFFLINE": str(int(offline)),
                    "ADAPTDET_CACHE": str(options.work / "cache" / name),
                }
                command = "adapt", locate(self.adapt_on), *frames, "--out", directory, f"seed={seed}", *settings
                cost = time_command(*ADAPTDET, *command, cores=cores, environment=os.environ | environment)
                (directory / "cost.json").write_text(json.dumps(cost._asdict()))
        return directory

    def score(self, detections: Detections, threshold: float, work: Path) -> dict[str, Any]:
        """As `adaptdet evaluate --rules any-pose` gives it, on the later footage."""
        adaptdet.write_detections(file := work / f"found-{os.getpid()}.txt", detections)
        metrics = score_files(file, locate(self.test_on), self.test_frames, "any-pose", None, None, threshold, None)
        file.unlink()
        return metrics

    def score_model(self, model: Detector | Path, work: Path) -> dict[str, Any]:
        detector = model if isinstance(model, Detector) else adaptdet.load(model)
        return self.score(detector.scan(self.test_video), detector.threshold, work)


@cache
def read_splits() -> dict[str, Split]:
    with locate("cameras/splits.csv").open() as file:
        return {row["name"]: Split(**row) for row in csv.DictReader(file)}


def select_splits(options: Options, default_names: tuple[str, ...] = ()) -> list[Split]:
    """Those given with --splits, or else the part's usual ones, or all."""
    names = options.splits or default_names or tuple(read_splits())
    return [read_splits()[name] for name in (names[:1] if options.quick else names)]


def _open_frames(source: str, frames: str) -> Video:
    video = adaptdet.open_video(locate(source))
    return video.select(parse_frame_range(frames, video.numbers)) if frames else video
