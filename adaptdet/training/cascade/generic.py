"""Training of the generic cascade by bootstrapping: boost, mine its false positives, and boost a larger one afresh."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from adaptdet.boxes import make_person_boxes, set_aspect_ratio
from adaptdet.detectors.cascade.detector import Cascade
from adaptdet.detectors.cascade.layout import Layout
from adaptdet.features.crops import crop_windows
from adaptdet.io.images import read_image
from adaptdet.io.labels import LabelledImage
from adaptdet.parallel import map_parallel
from adaptdet.progress import time_stage, track_progress
from adaptdet.training.augment import add_occlusions, degrade_image, jitter_boxes
from adaptdet.training.cascade.boosting import Boosting, boost_layers
from adaptdet.training.cascade.calibration import MissRates, calibrate_layers
from adaptdet.training.cascade.windows import Examples, mine_hard_windows, picture_windows
from adaptdet.training.still_images import Checkpoint, list_images, load_usable_images, make_generator
from adaptdet_runtime.errors import InputError, check_numbers, check_range
from adaptdet_runtime.geometry import compute_heights, compute_ioa, compute_iou

HELD_OUT_STRIDE = 12  # One labelled image in this many sets the floors and the score scale, and is not boosted on.
MIN_NEGATIVE_FRACTION = 0.1  # Of `negatives`. A round that mines fewer logs a warning.
FINAL_MISS_RATE = 0.03  # The fraction of held-out positives that score below -1
MINING_MISS_RATES = MissRates(final=0.005, layer=0.004)  # Low, so that enough false positives pass to train on.
MIN_RELATIVE_HEIGHT = 0.8  # Of a labelled person, relative to the window's person height
MINING_LEVELS_PER_OCTAVE = 4  # Each round rescales the images at random, so more would only repeat windows.

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CascadeTraining:
    """The settings of `adaptdet train cascade`."""

    trees: tuple[int, ...] = (32, 128, 256, 512, 1024)  # The size of each round's cascade. The last is the result.
    layers: int = 20
    copies: int = 12  # Augmented copies of each labelled person, half of them mirrored
    hidden_share: float = 0.15  # The fraction of the copies that get a synthetic occlusion
    negatives: int = 10000  # Windows mined in each round from images without people
    near_misses: int = 2500  # Windows mined in each round from parts of labelled people
    kept_negatives: int = 40000
    layer_loss: float = 0.01  # The fraction of held-out positives below each layer's floor
    boosting: Boosting = field(default_factory=Boosting)
    layout: Layout = field(default_factory=Layout)
    seed: int = 0

    def __post_init__(self) -> None:
        check_numbers(self)
        if not self.trees or min(self.trees) < 1:
            raise InputError(f"trees must list a positive number for each round, but is {list(self.trees)}.")
        for name in ("layers", "copies", "negatives", "kept_negatives"):
            check_range(name, getattr(self, name), 1)
        check_numbers(self.layout, prefix="layout.")
        if not self.layout.is_valid:
            raise InputError(f"layout needs positive sizes and 1 to 4 granule sizes, but is {self.layout}.")
        for name in ("hidden_share", "layer_loss"):
            if getattr(self, name) >= 1:
                raise InputError(f"{name} must be below 1, but is {getattr(self, name)}.")


def train_cascade(
    labels: Path, negatives: Path, out: Path, settings: CascadeTraining, device: torch.device | str = "cpu"
) -> Cascade:
    """Train a cascade and save it. Each round writes a checkpoint beside `out`, from which the same call resumes.

    Args:
        labels: a COCO file of people.
        negatives: a directory of images without people.
        out: the path of the model file.
        settings: of the training.
        device: of the mining and the boosting.

    Raises:
        InputError: if there are too few usable images, or the checkpoint is from other images or settings.
    """
    images = load_usable_images(labels, MIN_RELATIVE_HEIGHT * settings.layout.person_height)
    negative_paths = list_images(negatives)
    checkpoint = Checkpoint.for_output(out, images, negative_paths, settings)
    completed_rounds, state = checkpoint.read(device)
    cascade = Cascade.from_weights(state, {}) if completed_rounds else None
    negative_windows = state.get("background")
    training_images = [image for index, image in enumerate(images) if index % HELD_OUT_STRIDE]
    with time_stage("cutting people"):
        positives = _crop_positives(training_images, settings, device)
        held_out_positives = _crop_positives(images[::HELD_OUT_STRIDE], settings, device).T.contiguous()
    for round_index in range(completed_rounds, len(settings.trees)):
        round_seed = int(make_generator(settings.seed, "round", round_index).integers(2**62))
        generator = torch.Generator().manual_seed(round_seed)
        with time_stage("mining negatives"):
            mined = _mine_negatives(cascade, training_images, negative_paths, settings, round_index, device)
        logger.info("Round %d: %d positives and %d new negatives.", round_index + 1, len(positives), len(mined))
        if len(mined) < MIN_NEGATIVE_FRACTION * settings.negatives:
            message = "Round %d found few false positives (%d). More varied negative images would help."
            logger.warning(message, round_index + 1, len(mined))
        if negative_windows is not None:
            kept_count = max(settings.kept_negatives - len(mined), 0)
            kept_rows = torch.randperm(len(negative_windows), generator=generator)[:kept_count]
            mined = torch.cat([mined, negative_windows[kept_rows.to(device)]])
        negative_windows = mined
        with time_stage("boosting"):
            examples = Examples.of(positives, negative_windows)
            tree_count = settings.trees[round_index]
            layers = boost_layers(examples, settings.layout, tree_count, settings.layers, settings.boosting, generator)
        is_last_round = round_index + 1 == len(settings.trees)
        miss_rates = MissRates(FINAL_MISS_RATE, settings.layer_loss) if is_last_round else MINING_MISS_RATES
        cascade = Cascade(settings.layout, *calibrate_layers(layers, held_out_positives, miss_rates))
        if not is_last_round:
            checkpoint.write(round_index + 1, cascade.weights() | {"background": negative_windows})
    assert cascade is not None
    cascade.save(out)
    checkpoint.path.unlink(missing_ok=True)
    return cascade


def _augment_image(
    image: Tensor, boxes: Tensor, zoom: float, mirror: bool, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Return a resized, degraded and perhaps mirrored copy of `image`, and its boxes."""
    # A camera that looks down foreshortens people, so they are widened at random.
    image, box_factors = degrade_image(image, (zoom * math.exp(rng.uniform(-0.08, 0.16)), zoom), rng)
    boxes = boxes * box_factors
    if mirror:
        image = image.flip(1)
        boxes = torch.stack([image.shape[1] - boxes[:, 2], boxes[:, 1], image.shape[1] - boxes[:, 0], boxes[:, 3]], 1)
    return image, boxes


def _crop_positives(images: Sequence[LabelledImage], settings: CascadeTraining, device: torch.device | str) -> Tensor:
    """(N, granules) windows of `settings.copies` augmented copies of each labelled person."""
    layout = settings.layout

    def crop_copies(index: int) -> Tensor:
        rng = make_generator(settings.seed, "people", index, len(images))
        original = read_image(images[index].path)
        min_height = float(compute_heights(images[index].boxes).min())
        patches = []
        for copy_index in range(settings.copies):
            # The smallest person is shrunk to between one and two times the window's person height.
            zoom = min(layout.person_height * 2 ** rng.uniform(-0.1, 1.1) / min_height, 1.0)
            image, boxes = _augment_image(original, images[index].boxes, zoom, copy_index % 2 == 1, rng)
            patches.append(crop_windows(image, jitter_boxes(boxes, rng), layout.window))
        return torch.cat(patches)

    batches = track_progress(map_parallel(crop_copies, range(len(images))), "Cropping positives", len(images))
    occlusion_rng = make_generator(settings.seed, "hiding")
    patches = add_occlusions(torch.cat(list(batches)), layout.window, settings.hidden_share, occlusion_rng)
    return picture_windows(patches.to(device), layout)


def _mine_negatives(
    cascade: Cascade | None,
    images: Sequence[LabelledImage],
    negative_paths: Sequence[Path],
    settings: CascadeTraining,
    round_index: int,
    device: torch.device | str,
) -> Tensor:
    """(N, granules) the highest-scoring false positives of `cascade`, or random windows if it is None."""
    layout = settings.layout
    mirror = round_index % 2 == 1
    if cascade:
        cascade = cascade.with_settings(min_height=layout.person_height, levels_per_octave=MINING_LEVELS_PER_OCTAVE)

    def mine_negative_image(index: int) -> Tensor:
        rng = make_generator(settings.seed, "empty", round_index, index)
        count = math.ceil(settings.negatives / len(negative_paths))
        zoom = 2 ** rng.uniform(-0.3, 0.4)
        image = _augment_image(read_image(negative_paths[index]), torch.empty(0, 4), zoom, mirror, rng)[0].to(device)
        if cascade:
            return mine_hard_windows(cascade, image, count)
        centres = torch.from_numpy(rng.random((count, 2)) * (image.shape[1], image.shape[0]))
        heights = torch.from_numpy(layout.person_height * 2 ** rng.uniform(0, 1.5, count))
        return picture_windows(crop_windows(image, make_person_boxes(centres, heights), layout.window), layout)

    def mine_near_misses(index: int) -> Tensor:
        assert cascade
        rng = make_generator(settings.seed, "near", round_index, index)
        labels = images[index]
        zoom = 2 ** rng.uniform(-0.3, 0.2)
        boxes = torch.cat([labels.boxes, labels.ignored])
        image, boxes = _augment_image(read_image(labels.path), boxes, zoom, mirror, rng)
        people, ignored = boxes.to(device).split([len(labels.boxes), len(labels.ignored)])
        is_allowed = partial(_is_near_miss, set_aspect_ratio(people), ignored)
        return mine_hard_windows(cascade, image.to(device), math.ceil(settings.near_misses / len(images)), is_allowed)

    jobs: list[Callable[[], Tensor]] = [partial(mine_negative_image, index) for index in range(len(negative_paths))]
    if cascade and settings.near_misses:
        jobs += [partial(mine_near_misses, index) for index in range(len(images))]
    return torch.cat(list(track_progress(map_parallel(lambda job: job(), jobs), "Mining negatives", len(jobs))))


def _is_near_miss(people: Tensor, ignored: Tensor, boxes: Tensor) -> Tensor:
    """(N,) bool: the `boxes` on part of a person, or far larger than one. Other regions may show unlabelled people."""
    boxes = boxes[:, None]
    is_on_person = ((compute_ioa(boxes, people) > 0.7) | (compute_ioa(people, boxes) > 0.8)).any(1)
    return is_on_person & (compute_iou(boxes, people) < 0.35).all(1) & (compute_iou(boxes, ignored) == 0).all(1)
