"""Print Markdown tables of time and memory: python -m benchmarks [PART ...]"""

import argparse
import sys
from pathlib import Path
from pkgutil import resolve_name

from adaptdet_runtime.errors import InputError
from benchmarks.measure import Options, describe_machine

PARTS = {
    "distillation": "the default method on later footage, and its speed beside YOLO11n",
    "offline": "the same with no download",
    "keeping": "whether each method keeps people that the clip never showed, and survives a nudge",
    "counting": "crossings, occupancy and dwell against labelled tracks",
    "watching": "speed and memory of adaptdet-watch, and of its database",
    "endurance": "its memory over a million frames",
    "web": "the count check's intervals, and the web page's latency and overhead",
    "reviewing": "the review's intervals, and corrections, with simulated answers",
    "updating": "updates from new footage",
    "headline": "every detector against its peer, the flow, the experiment and start-up",
    "sizes": "every detector from 320x240 to 4K, on an empty scene and a crowd",
    "scenes": "detectors and peers on scenes that the speed was not tuned on",
    "kernels": "each kernel against the machine's limits",
    "steps": "decoding, the flow, the QP, boosting, evaluation and training",
    "interfaces": "each method's stages, through Python, adaptdet and Hydra",
    "accuracy": "the short cuts against the exact path",
    "gpu": "the CUDA path beside the host's CPU; run only when named",
}
# The parts whose function is not `run` in the module of the same name.
ENTRY_POINTS = {
    "keeping": "retention:run",
    "watching": "watch:run",
    "endurance": "watch:run_endurance",
    "reviewing": "review:run",
    "updating": "updates:run",
}


def main() -> None:
    listing = "\n".join(f"  {name:<14}{summary}" for name, summary in PARTS.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks", epilog=f"parts:\n{listing}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all but gpu")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, only to check that a part runs")
    parser.add_argument("--work", type=Path, default=Path("outputs/bench"), help="where adapted models are kept")
    parser.add_argument("--seeds", type=int, default=3, help="of the default method, counted from 0 (default: 3)")
    parser.add_argument("--splits", nargs="+", default=(), metavar="NAME", help="only these of cameras/splits.csv")
    for kind in ("dpm", "cascade", "net"):
        parser.add_argument(f"--{kind}", type=Path, metavar="FILE", help=f"a {kind} already adapted to PETS09-S2L2")
    arguments = parser.parse_args()
    if unknown := [part for part in arguments.parts if part not in PARTS]:
        parser.error(f"no part is called {unknown[0]}; choose from {', '.join(PARTS)}")
    models = {kind: path for kind in ("dpm", "cascade", "net") if (path := getattr(arguments, kind))}
    options = Options(
        arguments.quick,
        arguments.work.absolute() / ("quick" * arguments.quick),
        models,
        1 if arguments.quick else arguments.seeds,
        tuple(arguments.splits),
    )
    options.work.mkdir(parents=True, exist_ok=True)
    print(describe_machine())
    for part in arguments.parts or [part for part in PARTS if part != "gpu"]:
        try:
            resolve_name("benchmarks." + ENTRY_POINTS.get(part, f"{part}:run"))(options)
        except InputError as error:
            sys.exit(f"{part}: {error}")


if __name__ == "__main__":
    main()
