"""The training loop. On a CPU, a seed gives the same network on any number of cores."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import starmap

import numpy as np
import torch
from torch import Tensor

from adaptdet.detectors.batches import get_free_memory
from adaptdet.detectors.net.network import StudentNetwork
from adaptdet.kernels.dispatch import autocast_if_supported
from adaptdet.parallel import ParallelMap, open_deterministic_pool, prefetch_items
from adaptdet.progress import track_progress
from adaptdet.training.net.collage import Collage
from adaptdet.training.net.cuda_graph import GraphedFunction
from adaptdet.training.net.loss import compute_detection_loss
from adaptdet.training.net.optimiser import MuonWithAdam
from adaptdet.training.net.photometric import PhotometricTransform
from adaptdet.training.net.render import Batch, render_batch
from adaptdet.training.net.render_device import DeviceRenderer

WARM_UP_STEPS = 20
PREFETCHED_BATCHES = 64  # Planning continues while a graph is captured.
MAX_ATLAS_BYTES = 2**32  # 900 frames of 1280×720 fit.
ATLAS_MEMORY_FRACTION = 0.25  # Of the GPU's free memory

CropSampler = Callable[[int, np.random.Generator], Collage]  # Its first argument is the crop's side.
BatchPlan = tuple[list[Collage], list[PhotometricTransform]]


@dataclass(frozen=True)
class Schedule:
    """The hyperparameters of one training run."""

    step_count: int
    learning_rate: float  # The peak, which is held until the cooldown
    cooldown_fraction: float = 0.7  # The last part of the steps, over which the learning rate decays linearly
    weight_decay: float = 0.0
    shapes: tuple[tuple[int, int], ...] = ((8, 128),)  # The crop count and crop side of a shard, cycled by step
    shard_count: int = 2  # Parts of a batch, each for one CPU thread. With several, batch normalisation is frozen.
    photometric_strength: float = 1.0

    def compute_learning_rate(self, step: int, first_step: int = 0) -> float:
        """Return the learning rate at `step`, with a linear warm-up from `first_step`."""
        cooldown = min((1 - step / self.step_count) / self.cooldown_fraction + 0.01, 1)
        return self.learning_rate * cooldown * min((step - first_step + 1) / WARM_UP_STEPS, 1)


def plan_batch(
    sample_crop: CropSampler, schedule: Schedule, seed: Sequence[int], step: int, shards: Iterable[int]
) -> BatchPlan:
    """Plan the crops of `shards` at `step`. Each shard has its own random stream, so threads do not change it."""
    crop_count, side = schedule.shapes[step % len(schedule.shapes)]
    collages = []
    transforms = []
    for shard in shards:
        rng = np.random.default_rng([*seed, step, shard])
        collages += [sample_crop(side, rng) for _ in range(crop_count)]
        transforms += [PhotometricTransform.sample(schedule.photometric_strength, rng) for _ in range(crop_count)]
    return collages, transforms


def fit_network(
    network: StudentNetwork,
    sample_crop: CropSampler,
    schedule: Schedule,
    seed: Sequence[int],
    steps: range | None = None,
) -> float:
    """Train a network in place, on its own device.

    Args:
        network: it is left in evaluation mode.
        sample_crop: plans one crop.
        schedule: the hyperparameters.
        seed: integers that, with a step's index, determine its crops.
        steps: the part of the schedule to run, by default all of it. The optimiser state always starts from zero.

    Returns:
        The mean loss.
    """
    steps = steps or range(schedule.step_count)
    network.requires_grad_().train(schedule.shard_count == 1)
    with open_deterministic_pool(network.device) as parallel_map, torch.no_grad():
        trainer = _Trainer(network, schedule, partial(plan_batch, sample_crop, schedule, seed), parallel_map)
        if network.device.type == "cpu":
            trainer.train_on_cpu(steps)
        else:
            trainer.train_on_gpu(steps)
    network.eval()
    return float(trainer.total_loss) / len(steps)


class _Trainer:
    """One training step, and the loop that supplies it with crops on each kind of device."""

    def __init__(
        self,
        network: StudentNetwork,
        schedule: Schedule,
        plan_shards: Callable[[int, Iterable[int]], BatchPlan],
        parallel_map: ParallelMap,
    ) -> None:
        self._network = network
        self._schedule = schedule
        self._plan_shards = plan_shards
        self._parallel_map = parallel_map
        self._optimiser = MuonWithAdam(network, schedule.weight_decay)
        self.total_loss = torch.zeros((), device=network.device)

    def train_on_cpu(self, steps: range) -> None:
        """Plan, render and differentiate each shard on its own thread."""

        def render_shard(step: int, shard: int) -> Batch:
            return render_batch(*self._plan_shards(step, [shard]))

        for step in track_progress(steps, "Training the student"):
            renderers = [partial(render_shard, step, shard) for shard in range(self._schedule.shard_count)]
            learning_rate = self._schedule.compute_learning_rate(step, steps.start)
            self._run_step(renderers, torch.tensor(learning_rate, dtype=torch.float64))

    def train_on_gpu(self, steps: range) -> None:
        """Plan each batch ahead on another thread, and replay the step, with its rendering, as a CUDA graph."""
        device = self._network.device
        atlas_bytes = min(MAX_ATLAS_BYTES, int(ATLAS_MEMORY_FRACTION * get_free_memory(device)))
        renderer = DeviceRenderer(atlas_bytes // 4, device)

        def run_step(learning_rate: Tensor, *tensors: Tensor) -> None:
            self._run_step([partial(renderer.render_batch, *tensors)], learning_rate)

        graphed_step = GraphedFunction(run_step, device)
        shards = range(self._schedule.shard_count)
        plans = (self._plan_shards(step, shards) for step in steps)
        batches = prefetch_items(starmap(renderer.pack_batch, plans), PREFETCHED_BATCHES)
        for step, (atlas_update, *tensors) in zip(track_progress(steps, "Training the student"), batches, strict=True):
            renderer.atlas.upload_texels(atlas_update)
            graphed_step(torch.tensor(self._schedule.compute_learning_rate(step, steps.start)), *tensors)

    def _run_step(self, renderers: Sequence[Callable[[], Batch]], learning_rate: Tensor) -> None:
        """Descend the mean loss of the batches that `renderers` return."""

        @torch.enable_grad()
        def compute_gradients(render: Callable[[], Batch]) -> tuple[Tensor, ...]:
            batch = render()
            with autocast_if_supported(self._network.device):
                maps = self._network(batch.images)
            loss = compute_detection_loss(maps, batch.labels) / len(renderers)
            return loss.detach(), *torch.autograd.grad(loss, self._optimiser.parameters)

        results = self._parallel_map(compute_gradients, renderers)
        loss, *gradients = (sum(terms[1:], terms[0]) for terms in zip(*results, strict=True))
        self._optimiser.apply_gradients(gradients, learning_rate, self._parallel_map)
        self.total_loss += loss
