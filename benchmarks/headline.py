"""The figures at the top of docs/speed.md."""

import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from adaptdet.io.datasets import locate
from benchmarks import contenders
from benchmarks.contenders import CROWD, PEERS
from benchmarks.graphs import measure_flow
from benchmarks.measure import ADAPTDET, CORES, HYDRA, Cost, Options, print_table, run_isolated, time_command

FRAMES = 12
NAMES = {"dpm": "DPM", "cascade": "cascade", "net": "network"}
FIRST_BOX = """
import os, sys, adaptdet
boxes = next(adaptdet.load(sys.argv[1]).stream(adaptdet.open_video(sys.argv[2])))
os._exit(0 if len(boxes) else 1)
"""


def run(options: Options) -> None:
    first_box = {kind: _time_first_detection(kind) for kind in PEERS}  # Its first run also compiles the kernels.
    whole, stages = time_experiment(options, "device=cpu")
    columns = "detector", "peer", "peer, ms", "1 core, ms", "times the peer", "2 cores, frames/s", "2 cores over 1"
    print_table("Detectors", (*columns, "peer, MB", "ours, MB"), _time_detectors(options))
    print_table("Whole tasks", ("work", "seconds", "peak MB"), _time_tasks(whole, first_box, options))
    print_table("The experiment's stages", ("stage", "seconds"), stages.items())


def time_experiment(
    options: Options, *settings: str, cores: int = 2, shortest: float = 0.5
) -> tuple[Cost, dict[str, float]]:
    """It also leaves an adapted DPM for the other rows."""
    settings = (*settings, 'scene.frames="1:12"', "method.outer_loops=1") if options.quick else settings
    with tempfile.TemporaryDirectory() as out:
        cost = time_command(*HYDRA, "+experiment=pets_s2l2", "cache=false", f"out='{out}'", *settings, cores=cores)
        stages = json.loads(Path(out, "metrics.json").read_text())["seconds"]
        if not options.quick:
            shutil.move(Path(out, "model.safetensors"), options.work / "dpm.safetensors")
    long = {name: seconds for name, seconds in stages.items() if seconds >= shortest}
    return cost, long | {"imports and the rest": cost.seconds - sum(long.values())}


def _time_first_detection(kind: str) -> Cost:
    return min(time_command(sys.executable, "-c", FIRST_BOX, kind, locate(f"scenes/{CROWD}")) for _ in range(2))


def _time_detectors(options: Options) -> Iterator[tuple]:
    frames = contenders.save_frames(contenders.open_scene(), 2 if options.quick else FRAMES, options)
    for kind in PEERS:
        models = {"generic": contenders.load_generic(kind), "adapted": contenders.get_adapted_model(kind, options)}
        peer = contenders.time_peer(kind, frames)
        for state, model in models.items():
            one_core_cost = contenders.time_detector(model, frames, options)
            two_core_cost = contenders.time_detector(model, frames, options, cores=2) if len(CORES) > 1 else None
            known = isinstance(peer, Cost)
            yield (
                f"{state} {NAMES[kind]}",
                PEERS[kind],
                1000 * peer.seconds if known else peer,
                1000 * one_core_cost.seconds,
                peer.seconds / one_core_cost.seconds if known else None,
                two_core_cost and 1 / two_core_cost.seconds,
                two_core_cost and one_core_cost.seconds / two_core_cost.seconds,
                peer.megabytes if known else None,
                one_core_cost.megabytes,
            )


def _time_tasks(whole: Cost, first_box: dict[str, Cost], options: Options) -> Iterator[tuple]:
    count = 30_000 if options.quick else 10**6
    for paper, costs in ((False, "default"), (True, "paper's")):
        yield f"flow, {count:,} detections in 1,000 frames, {costs} costs", *run_isolated(measure_flow, count, paper)[0]
    yield f"`+experiment=pets_s2l2`, nothing cached, cores: {min(len(CORES), 2)}", *whole
    yield "`adaptdet --help`", min(time_command(*ADAPTDET, "--help").seconds for _ in range(3)), None
    for kind, cost in first_box.items():
        yield f"from starting Python to the first box, `{kind}`", *cost
