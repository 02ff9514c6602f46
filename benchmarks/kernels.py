"""How far each kernel is from the minimum time that one core's arithmetic and memory allow.

Operations are those of the definition, counted by hand; a multiply-add is two, or one in int16.
Bytes are the inputs and outputs.
"""

from collections.abc import Callable, Iterator

import numba
import numpy as np
import torch

import adaptdet
from adaptdet.features.channels import ChannelSettings, compute_granules
from adaptdet.features.hog import compute_resized_hog
from adaptdet.features.resize import as_planes, compute_taps, resize_images
from adaptdet.kernels import parts
from adaptdet.kernels.dispatch import allocate_aligned
from adaptdet.kernels.simd import LANES, reduce_sum, splat
from benchmarks import contenders
from benchmarks.measure import Options, measure_min_time, print_table, run_isolated

CHAIN_COUNT = 10
STEP_COUNT = 1_000_000
HOG_PIXEL_OPERATIONS = 34 + 19 + 16 + 2 * 12  # Resampling, gradients, the bin, and votes for two cell sizes
HOG_CELL_OPERATIONS = 440  # Normalisation
CHANNEL_PIXEL_OPERATIONS = 45 + 35 + 44 + 22 + 10 + 30  # Colour, gradients, contrast, orientations, pooling, granules
Job = tuple[str, Callable[[], object], float, float]  # The name, the work, its operations and its bytes


def run(options: Options) -> None:
    (flops, bandwidth), rows = run_isolated(_measure_kernels, 1 if options.quick else 10)
    title = f"Kernels, on a core that reaches {flops / 1e9:.0f} GFLOP/s and copies {bandwidth / 1e9:.0f} GB/s"
    print_table(title, ("kernel", "ms", "lower bound, ms", "limit", "fraction of the limit, %"), rows)


@numba.njit(fastmath={"contract"})
def _run_multiply_adds(factor: np.float32) -> np.float32:
    a = splat(1)
    b = splat(2)
    c = splat(3)
    d = splat(4)
    e = splat(5)
    f = splat(6)
    g = splat(7)
    h = splat(8)
    i = splat(9)
    j = splat(10)
    for _ in range(STEP_COUNT):
        a = a * factor + 1
        b = b * factor + 1
        c = c * factor + 1
        d = d * factor + 1
        e = e * factor + 1
        f = f * factor + 1
        g = g * factor + 1
        h = h * factor + 1
        i = i * factor + 1
        j = j * factor + 1
    return reduce_sum(a + b + c + d + e + f + g + h + i + j)


@torch.no_grad()
def _measure_kernels(repeats: int) -> tuple[tuple[float, float], list[tuple]]:
    source = np.ones(2**27, np.uint8)
    target = np.empty_like(source)
    flops = (
        2 * LANES * CHAIN_COUNT * STEP_COUNT / measure_min_time(lambda: _run_multiply_adds(np.float32(0.5)), repeats)
    )
    bandwidth = 2 * len(source) / measure_min_time(lambda: np.copyto(target, source), repeats)
    rows = []
    for name, work, operation_count, byte_count in _iterate_jobs():
        seconds = measure_min_time(work, repeats)
        bound, limit = max((operation_count / flops, "arithmetic"), (byte_count / bandwidth, "memory"))
        rows.append((name, 1000 * seconds, 1000 * bound, limit, 100 * bound / seconds))
    return (flops, bandwidth), rows


def _iterate_jobs() -> Iterator[Job]:
    image = next(iter(contenders.open_scene().select([200]))).image
    planes = as_planes(image[None])
    pixel_count = 576 * 768
    yield (
        "resize to 0.6",
        lambda: resize_images(planes, 346, 461),
        18 * 346 * (768 + 461),
        12 * (pixel_count + 346 * 461),
    )

    def compute_hog() -> list[torch.Tensor]:
        taps = compute_taps(576, 1382), compute_taps(768, 1843)
        return compute_resized_hog(planes, *taps, [4, 8], (16, 6), fixed_point=True)

    fine, coarse = (features[0].numpy() for features in compute_hog())
    operation_count = HOG_PIXEL_OPERATIONS * 1382 * 1843 + HOG_CELL_OPERATIONS * (fine.size + coarse.size) / 32
    yield "HOG at 2.4×, both cell sizes", compute_hog, operation_count, 12 * pixel_count + fine.nbytes + coarse.nbytes

    dpm = adaptdet.load("dpm")
    (filters, root_step), (weights, part_step), anchors, costs, _ = (
        dpm.components[0].make_filter_pair(dpm.transform).arrays
    )
    mask = np.ones((40, 200), np.bool_)
    roots = allocate_aligned(2, 40, 200)
    responses = allocate_aligned(len(weights), len(fine), fine.shape[1] + LANES)

    def correlate_roots() -> None:
        parts.correlate_pair(coarse, filters, root_step, 0, 0, np.float32(0), mask, roots)

    def place_parts() -> None:
        parts.place_parts(roots, fine, weights, part_step, anchors, costs, 99.0, 0, responses)

    yield "root filters", correlate_roots, filters.size * mask.size, 64 * mask.size
    yield "parts of every window", place_parts, (4 * weights.size + 36 * len(weights)) * mask.size, 256 * mask.size
    operation_count = CHANNEL_PIXEL_OPERATIONS * pixel_count
    yield "channels", lambda: compute_granules(image, ChannelSettings()), operation_count, (3 + 21 / 4) * pixel_count

    cascade = adaptdet.load("cascade")
    granules = compute_granules(image, ChannelSettings()).flatten()
    layer = cascade.layers[:1]
    offsets = cascade.layout.compute_offsets(288, 384, granules.device)
    is_valid = torch.ones(256 * 384, dtype=torch.bool)
    node_count = len(is_valid) * len(layer.cuts) * layer.depth
    yield (
        "a cascade's first layer",
        lambda: layer.scan_windows(granules, offsets, is_valid),
        3 * node_count,
        len(granules),
    )
