"""Whether time grows faster than the pixels. The scene is tiled, so that its people keep their size and density."""

from collections.abc import Iterator

import numpy as np
import torch

import adaptdet
from adaptdet.features.crops import resize_bytes
from benchmarks import contenders
from benchmarks.contenders import PEERS
from benchmarks.measure import Options, print_table

SIZES = (320, 240), (768, 576), (1920, 1080), (3840, 2160)


def run(options: Options) -> None:
    columns = "detector", "size", "empty, ms", "crowd, ms", "crowd, ms a megapixel", "peak MB"
    print_table("By size, on one core", columns, _measure_rows(options))


def _measure_rows(options: Options) -> Iterator[tuple]:
    crowd = torch.stack([frame.image for frame in contenders.open_scene().spread(5)][1:-1])
    empty = adaptdet.load(contenders.get_adapted_model("dpm", options)).priors.background.image[None]
    for kind in PEERS:
        for state, model in (
            ("generic", contenders.load_generic(kind)),
            ("adapted", contenders.get_adapted_model(kind, options)),
        ):
            # An adapted model belongs to its view, so there the frame is resized, and the heights sought with it.
            sizes = SIZES if state == "generic" else ((384, 288), (768, 576), (1440, 1080), (2880, 2160))
            for width, height in sizes[:1] if options.quick else sizes:
                costs = []
                for images in (empty, crowd):
                    tiled = images.roll((-100, -220), (1, 2)).repeat(1, -(-height // 576), -(-width // 768), 1)
                    frames = tiled[:, :height, :width] if state == "generic" else resize_bytes(images, height, width)
                    np.save(options.work / "frames.npy", frames.contiguous().numpy())
                    costs.append(contenders.time_detector(model, options.work / "frames.npy", options))
                times = [1000 * cost.seconds for cost in costs]
                yield (
                    f"{state} {kind}",
                    f"{width}×{height}",
                    *times,
                    times[1] / width / height * 1e6,
                    costs[1].megabytes,
                )
