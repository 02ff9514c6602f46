"""What the scans' short cuts cost in accuracy."""

from collections.abc import Iterator

import adaptdet
from adaptdet.io.datasets import locate
from benchmarks import contenders
from benchmarks.contenders import CROWD
from benchmarks.measure import Options, print_table

EXACT = {"dpm": {"patience": 0, "skip_unchanged": False}, "cascade": {"rivals": 0, "skip_unchanged": False}}


def run(options: Options) -> None:
    print_table("Miss rate / average precision", ("detector", "scene", "default", "exact"), _measure_rows(options))


def _measure_rows(options: Options) -> Iterator[tuple]:
    for kind, exact in EXACT.items():
        generic = contenders.load_generic(kind)
        cases = ("generic", generic, CROWD), ("generic", generic, "CAVIAR-corridor")
        for state, model, name in (*cases, ("adapted", contenders.get_adapted_model(kind, options), CROWD)):
            video = contenders.open_scene(name)
            labels = adaptdet.read_labels(locate(f"scenes/{name}/gt/gt.txt"))
            video = video.spread(3) if options.quick else video
            scans = (adaptdet.load(model, **settings).scan(video) for settings in ({}, exact))
            scores = (adaptdet.evaluate(detections, labels, video.numbers) for detections in scans)
            yield f"{state} {kind}", name, *(f"{scan.miss_rate:.1f} / {scan.average_precision:.1f}" for scan in scores)
