"""One adaptation by each method through each front door, stage by stage, with nothing cached."""

import json
import tempfile
import time
from pathlib import Path

import adaptdet
from adaptdet.io.datasets import locate
from adaptdet.methods.base import Method
from adaptdet.methods.boosted import Boosted
from adaptdet.methods.distill import Distill
from adaptdet.methods.structural import Structural
from adaptdet.progress import collect_timings
from benchmarks import contenders
from benchmarks.measure import ADAPTDET, HYDRA, Options, get_peak_megabytes, print_table, run_isolated, time_command

SCENE = "CAVIAR-corridor"
QUICK = {Structural: {"outer_loops": 1}, Boosted: {"trees": 16, "rounds": 1}, Distill: {"steps": 4}}


def run(options: Options) -> None:
    frames = 40 if options.quick else 250
    video = locate(f"scenes/{SCENE}")
    for method, quick in QUICK.items():
        changes = quick if options.quick else {}
        settings = [
            f"method={method.name}",
            "cache=false",
            *(f"method.{key}={value}" for key, value in changes.items()),
        ]
        columns = [
            run_isolated(_time_python_api, method(**changes), frames, cores=2),
            _time_command_line([*ADAPTDET, "adapt", str(video), "--frames", f"1:{frames}", *settings], "--out={}"),
            _time_command_line([*HYDRA, f"scene.video='{video}'", f'scene.frames="1:{frames}"', *settings], "out='{}'"),
        ]
        rows = ((name, *(column.get(name) for column in columns)) for name in columns[1])
        title = f"`method={method.name}` on {frames} frames of {SCENE}, in seconds"
        print_table(title, ("stage", "Python", "`adaptdet`", "Hydra"), rows)


def _time_python_api(method: Method, frames: int) -> dict[str, float]:
    start = time.perf_counter()
    with collect_timings() as stages:
        adaptdet.adapt(contenders.open_scene(SCENE).select(range(frames)), method=method)
    return stages | {"in all": time.perf_counter() - start, "peak MB": get_peak_megabytes()}


def _time_command_line(command: list[str], out: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as directory:
        cost = time_command(*command, out.format(directory))
        stages = json.loads(Path(directory, "metrics.json").read_text())["seconds"]
    return stages | {"in all": cost.seconds, "peak MB": cost.megabytes}
