"""The steps that are not a scan, each alone on one core."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

import adaptdet
from adaptdet.detectors.cascade.layout import Layout
from adaptdet.io.datasets import locate
from adaptdet.training.cascade.boosting import Boosting, boost_layers
from adaptdet.training.cascade.windows import Examples
from adaptdet.training.hinge import HingeProblem, ProjectedGradient
from benchmarks import contenders
from benchmarks.graphs import measure_flow
from benchmarks.measure import (
    ADAPTDET,
    Cost,
    Options,
    get_peak_megabytes,
    measure_min_time,
    print_table,
    run_isolated,
    time_command,
)

SHORT_TRAINING = {
    "dpm": ["copies=1", "root_rounds=1", "part_rounds=1"],
    "cascade": ["copies=2", "trees=[16,64]", "negatives=1000", "near_misses=100"],
    "net": ["rounds=1", "steps=20"],
}


def run(options: Options) -> None:
    print_table("Steps, on one core", ("work", "seconds", "peak MB"), _time_steps(options))
    columns = "detections", "costs", "seconds", "OR-Tools, seconds", "times OR-Tools", "optima differ by"
    print_table("The flow", columns, _time_flow_solvers(options))


def _time_steps(options: Options) -> Iterator[tuple]:
    divisor = 10 if options.quick else 1
    for name, form in (("PETS09-S2L2", "JPEG files"), ("PETS09-S2L1", "an AVI"), ("TUD-Stadtmitte", "an MP4")):
        yield f"decoding {150 // divisor} frames of {form}", *run_isolated(_prepare_decoding, name, 150 // divisor)
    yield f"the QP, {10_000 // divisor:,} hinges in 1,024 dimensions", *run_isolated(_prepare_qp, 10_000 // divisor)
    yield f"boosting {100 // divisor} trees on 10,000 windows", *run_isolated(_prepare_boosting, 100 // divisor)
    yield (
        f"evaluating {20 // divisor} boxes for each label of {contenders.CROWD}",
        *run_isolated(_prepare_evaluation, 20 // divisor),
    )
    with tempfile.TemporaryDirectory() as directory:
        count = 24 if options.quick else 200
        stills = _write_still_subset(Path(directory), count)
        for kind, settings in SHORT_TRAINING.items():
            command = (
                "train",
                kind,
                *stills,
                "--out",
                Path(directory, f"{kind}.safetensors"),
                "--device",
                "cpu",
                *settings,
            )
            yield f"`train {kind} {' '.join(settings)}` on {count} images", *time_command(*ADAPTDET, *command, cores=1)


def _time_flow_solvers(options: Options) -> Iterator[tuple]:
    for count in (30_000,) if options.quick else (10**5, 10**6):
        for paper in (False, True):
            (actual, optimum), (reference, other) = (
                run_isolated(measure_flow, count, paper, plain) for plain in (False, True)
            )
            times = actual.seconds, reference.seconds, reference.seconds / actual.seconds
            yield f"{count:,}", "the paper's" if paper else "default", *times, f"{abs(optimum / other - 1):.0e}"


def _prepare_decoding(name: str, count: int) -> Cost:
    video = contenders.open_scene(name).select(range(count))
    return Cost(measure_min_time(lambda: sum(1 for _ in video)), get_peak_megabytes())


def _prepare_qp(count: int) -> Cost:
    random = torch.Generator().manual_seed(0)
    rows = torch.randn(count, 1024, generator=random) / 32 + torch.randn(1024, generator=random) / 100
    problem = HingeProblem(rows, torch.ones(count), torch.full((count,), 0.05))
    return Cost(measure_min_time(lambda: ProjectedGradient().solve(problem), 1), get_peak_megabytes())


def _prepare_boosting(trees: int) -> Cost:
    random = torch.Generator().manual_seed(0)
    layout = Layout()
    people, background = torch.randint(200, (2, 5000, layout.granules), generator=random, dtype=torch.uint8)
    people[:, ::7] += 20
    examples = Examples.of(people, background)
    return Cost(
        measure_min_time(lambda: boost_layers(examples, layout, trees, 2, Boosting(), random), 1), get_peak_megabytes()
    )


def _prepare_evaluation(copies: int) -> Cost:
    labels = adaptdet.read_labels(locate(f"scenes/{contenders.CROWD}/gt/gt.txt"))
    random = torch.Generator()
    boxes = labels.boxes.repeat(copies, 1) + 5 * torch.randn(copies * len(labels.boxes), 1, generator=random)
    detections = adaptdet.Detections.of(boxes, torch.rand(len(boxes), generator=random), labels.frames.repeat(copies))
    return Cost(measure_min_time(lambda: adaptdet.evaluate(detections, labels), 1), get_peak_megabytes())


def _write_still_subset(directory: Path, count: int) -> list[str | Path]:
    """The arguments that name the first `count` images of each training set."""
    source = locate("train/inria/train.json")
    coco = json.loads(source.read_text())
    coco["images"] = coco["images"][:count]
    numbers = {image["id"] for image in coco["images"]}
    coco["annotations"] = [label for label in coco["annotations"] if label["image_id"] in numbers]
    (directory / "people.json").write_text(json.dumps(coco))
    (directory / "train").symlink_to(source.with_name("train"))
    (directory / "empty").mkdir()
    for number, path in enumerate(sorted(locate("train/negatives").rglob("*.jpg"))[:count]):
        (directory / "empty" / f"{number}.jpg").symlink_to(path)
    return ["--labels", directory / "people.json", "--negatives", directory / "empty"]
