"""Training of a generic DPM as a latent SVM: place the parts on the positives, mine hard negatives, solve, repeat."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from adaptdet.detectors.dpm.detector import DPM, DPMSettings
from adaptdet.detectors.dpm.model import PART_SIZE, Component
from adaptdet.features.hog import CHANNELS
from adaptdet.io.images import read_image
from adaptdet.io.labels import LabelledImage
from adaptdet.parallel import map_parallel
from adaptdet.progress import time_stage, track_progress
from adaptdet.training.dpm.latent import find_latent_positives, mine_hard_negatives
from adaptdet.training.dpm.layout import align_orientations, initialise_parts
from adaptdet.training.dpm.patches import crop_person_patches, make_patch_window, prepare_negative_image
from adaptdet.training.dpm.svm import fit_box_predictor, fit_weights
from adaptdet.training.still_images import Checkpoint, list_images, load_usable_images, make_generator
from adaptdet_runtime.errors import InputError, check_numbers, check_range

MIN_PERSON_HEIGHT = 40  # Pixels
MIN_RELATIVE_NEGATIVE_HEIGHT = 0.5  # Relative to the smallest height of a positive
VOTE_OVERLAP = 0.5
WINDOW_ASPECT = 0.33  # Narrower than the benchmarks' boxes, so that neighbours in a crowd survive NMS.
NEGATIVES_PER_IMAGE = 6
NEAR_MISSES_PER_IMAGE = 3
# The probabilities of a vertical flip. A flipped image has a street's clutter, but no upright person.
NEGATIVE_IMAGE_FLIP_PROBABILITY = 0.15
LABELLED_IMAGE_FLIP_PROBABILITY = 0.4

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Shape:
    """The geometry of one mirrored pair of components."""

    rows: int = 16  # Of the root filter, including a cell of context above and below the person
    columns: int = 6
    parts: int = 10
    seen_at: tuple[float, float] = (72, 128)  # The range of the positives' heights in training, in pixels
    heights: tuple[float, float] = (0, 0)  # The range of heights for which a scan uses the component; 0 sets no limit.

    def __post_init__(self) -> None:
        has_room_for_part = min(self.rows - 3, self.columns) >= PART_SIZE // 2
        if not (has_room_for_part and self.parts >= 1 and 16 <= self.seen_at[0] <= self.seen_at[1]):
            raise InputError(
                f"A shape needs rows >= 6, columns >= 3, parts >= 1 and an ascending seen_at from 16, but is {self}."
            )


@dataclass(frozen=True)
class DPMTraining:
    """The settings of `adaptdet train dpm`."""

    shapes: tuple[Shape, ...] = (Shape(),)
    copies: int = 4  # Augmented copies of each person, at different heights
    hidden_share: float = 0.04  # The fraction of the copies that get a synthetic occlusion
    cost: float = 0.005  # The SVM's C
    root_rounds: int = 3
    part_rounds: int = 7
    root_prior: float = 0.15  # With parts, the root is regularised toward this multiple of its former weights.
    kept_negatives: int = 6000  # From one round to the next
    first_octave_penalty: float = 0.15  # That octave has three quarters of a scan's windows and false positives.
    seed: int = 0

    def __post_init__(self) -> None:
        check_numbers(self)
        for name in ("copies", "cost", "root_rounds", "part_rounds", "kept_negatives"):
            check_range(name, getattr(self, name), 0, above=True)
        if not self.shapes:
            raise InputError("shapes must list at least one component.")
        if self.hidden_share >= 1:
            raise InputError(f"hidden_share must be below 1, but is {self.hidden_share}.")


@torch.no_grad()
def train_dpm(
    labels: Path, negatives: Path, out: Path, settings: DPMTraining, device: torch.device | str = "cpu"
) -> DPM:
    """Train a DPM and save it. Each round writes a checkpoint beside `out`, from which the same call resumes.

    Args:
        labels: a COCO file of people.
        negatives: a directory of images without people.
        out: the path of the model file.
        settings: of the training.
        device: of the searches and the solver.

    Raises:
        InputError: if there are too few usable images, or the checkpoint is from other images or settings.
    """
    images = load_usable_images(labels, MIN_PERSON_HEIGHT)
    negative_paths = list_images(negatives)
    checkpoint = Checkpoint.for_output(out, images, negative_paths, settings)
    completed_rounds, state = checkpoint.read(device)
    cache = {name: tensor for name, tensor in state.items() if "cache." in name}
    weights = {name: tensor for name, tensor in state.items() if name not in cache}
    components = DPM.from_weights(weights, {}).components if weights else []
    round_count = settings.root_rounds + settings.part_rounds  # Of each component
    for index in range(completed_rounds // round_count, len(settings.shapes)):
        trainer = _ComponentTrainer(settings.shapes[index], settings, images, negative_paths, torch.device(device))
        for round_index in range(max(completed_rounds - index * round_count, 0), round_count):
            component, cache = trainer.run_round(round_index, components[index] if round_index else None, cache)
            components[index:] = [component]
            checkpoint.write(index * round_count + round_index + 1, DPM(components).weights() | cache)

    for component, shape in zip(components, settings.shapes, strict=True):
        component.heights.copy_(torch.tensor(shape.heights))
        component.bias[:-1] -= settings.first_octave_penalty
    dpm = DPM(components, settings=DPMSettings(vote_overlap=VOTE_OVERLAP))
    dpm.save(out)
    checkpoint.path.unlink()
    return dpm


class _ComponentTrainer:
    """Trains one component. Components cover different heights of people, so each is an independent problem."""

    def __init__(
        self,
        shape: Shape,
        settings: DPMTraining,
        images: Sequence[LabelledImage],
        negative_paths: Sequence[Path],
        device: torch.device,
    ) -> None:
        self.shape = shape
        self.settings = settings
        self.device = device
        negative_images = [LabelledImage(path, torch.empty(0, 4), torch.empty(0, 4)) for path in negative_paths]
        self.mining_images = [*negative_images, *images]
        self.heights = np.geomspace(*shape.seen_at, settings.copies).round().tolist()
        with time_stage("cut people"):
            windows = (make_patch_window(shape.rows, shape.columns, height) for height in self.heights)
            self.patches = [
                crop_person_patches(images, window, settings.hidden_share, settings.seed) for window in windows
            ]

    def run_round(
        self, round_index: int, component: Component | None, cache: dict[str, Tensor]
    ) -> tuple[Component, dict[str, Tensor]]:
        """Return the component and the cache after one round.

        The cache holds the hardest negatives, the dual variables for a warm start, and the root's prior.
        """
        settings = self.settings
        if component is None:
            component = self._initialise_root()
            cache = {}
        elif round_index == settings.root_rounds:
            cache = {"cache.root": settings.root_prior * component.root}
            component = initialise_parts(component, self.shape.parts)
        with time_stage("place people"):
            positives = self._compute_positive_features(component, is_first_round=round_index == 0)
        with time_stage("mine negatives"):
            mined = self._mine_negatives(component, round_index)

        negatives = torch.cat([cache.get("cache.negatives", mined[:0]), mined])
        duals = torch.zeros(len(positives) + len(negatives), device=self.device)
        cached_duals = cache.get("cache.duals", duals[:0])
        if len(cached_duals) == len(duals) - len(mined):
            duals[: len(cached_duals)] = cached_duals
        root_prior = cache.get("cache.root", torch.zeros_like(component.root))
        with time_stage("solve"):
            class_costs = (settings.cost * 2 / settings.copies, settings.cost)
            duals = fit_weights(component, positives, negatives, class_costs, root_prior, duals)
        message = "Round %d: %d positives, %d new negatives, %d support vectors."
        logger.info(message, round_index + 1, len(positives), len(mined), int((duals > 0).sum()))
        if round_index + 1 == settings.root_rounds + settings.part_rounds:
            fit_box_predictor(component, find_latent_positives(component, self.patches))

        scores = torch.cat([batch.float() @ component.to_vector() for batch in negatives.split(1024)])
        kept_rows = scores.topk(min(settings.kept_negatives, len(scores))).indices
        duals = torch.cat([duals[: len(positives)], duals[len(positives) :][kept_rows]])
        return component, {"cache.negatives": negatives[kept_rows], "cache.duals": duals, "cache.root": root_prior}

    def _initialise_root(self) -> Component:
        """Make a root filter of low noise, whose hardest negatives are random windows."""
        shape = self.shape
        noise = make_generator(self.settings.seed, "root").normal(0, 1e-3, (shape.rows, shape.columns, CHANNELS))
        margin = torch.tensor([1, (shape.columns - WINDOW_ASPECT * (shape.rows - 2)) / 2])
        return Component(torch.from_numpy(noise).float(), margin=margin).to(self.device)

    def _compute_positive_features(self, component: Component, is_first_round: bool) -> Tensor:
        features = find_latent_positives(component, self.patches, by_overlap=is_first_round).features
        if is_first_round:
            root_features = features[:, : component.root.numel()]
            root_features.copy_(align_orientations(root_features.float().unflatten(1, component.root.shape)).flatten(1))
        return features

    def _mine_negatives(self, component: Component, round_index: int) -> Tensor:
        min_height = MIN_RELATIVE_NEGATIVE_HEIGHT * self.heights[0]

        def mine_image(index: int) -> Tensor:
            rng = make_generator(self.settings.seed, "negatives", self.shape, round_index, index)
            labels = self.mining_images[index]
            # Most windows of a scan are small and upsampled, so the height is biased toward `min_height`.
            height = min_height * (self.heights[-1] / min_height) ** rng.random() ** 1.5
            image = read_image(labels.path)
            people = torch.cat([labels.boxes, labels.ignored])
            if rng.random() < (LABELLED_IMAGE_FLIP_PROBABILITY if len(people) else NEGATIVE_IMAGE_FLIP_PROBABILITY):
                image = image.flip(0)
                people = people[:0]
            image, people = prepare_negative_image(image, people, height, rng)
            max_count = NEAR_MISSES_PER_IMAGE if len(people) else NEGATIVES_PER_IMAGE
            return mine_hard_negatives(component, image, people, height, index + round_index, max_count)

        indices = range(len(self.mining_images))
        return torch.cat(list(track_progress(map_parallel(mine_image, indices), "Mining hard negatives", len(indices))))
