"""Pre-train the student on labelled still images, with a teacher to correct and complete their labels."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from adaptdet.boxes import Detections
from adaptdet.copy_paste.cutouts import Cutout, LabelledPixels
from adaptdet.detectors.base import Detector
from adaptdet.detectors.detr import Detr
from adaptdet.detectors.loader import load
from adaptdet.detectors.net.detector import Net
from adaptdet.detectors.net.network import SIZES, StudentNetwork
from adaptdet.io.images import read_image
from adaptdet.io.labels import LabelledImage
from adaptdet.io.models import ModelFile
from adaptdet.progress import time_stage, track_progress
from adaptdet.training.net.collage import IGNORE_WEIGHT
from adaptdet.training.net.fit import Schedule, fit_network
from adaptdet.training.net.still_crops import StillCrops
from adaptdet.training.still_images import Checkpoint, list_images, load_usable_images
from adaptdet_runtime.errors import InputError, check_numbers
from adaptdet_runtime.geometry import compute_ioa, compute_iou

MIN_PERSON_HEIGHT = 8  # In pixels
# The teacher's probabilities from which its box replaces a label, adds a label, or becomes an ignore region.
MIN_REPLACE_SCORE = 0.8
MIN_ADD_SCORE = 0.95
MIN_IGNORE_SCORE = 0.4
TEACHER_PIXEL_COUNT = 640 * 480
SHAPES = ((14, 160), (14, 160), (14, 160), (6, 256))

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class NetTraining:
    """The settings of `adaptdet train net`."""

    rounds: int = 26  # A checkpoint is written after each.
    steps: int = 4000  # In each round
    rate: float = 0.003  # The peak learning rate
    size: str = "small"
    start: str | None = None  # A network of this size or smaller that gives the initial weights, as `load` takes it
    teacher: str | None = None  # A detector, as `load` takes it
    cutouts: str | None = None  # A directory of RGBA images of people, for synthetic crowds
    seed: int = 0

    def __post_init__(self) -> None:
        check_numbers(self)
        if not (self.rounds >= 1 and self.steps >= 1 and 0 < self.rate < 1):
            raise InputError(f"rounds and steps must be at least 1, and rate between 0 and 1; got {self}.")
        if self.size not in SIZES:
            raise InputError(f"size must be {' or '.join(SIZES)}, but is {self.size!r}.")

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.rounds * self.steps, self.rate, 0.5, weight_decay=0.03, shapes=SHAPES, shard_count=1)


def correct_labels(still: LabelledImage, detections: Detections) -> tuple[Tensor, Tensor]:
    """Replace loose boxes and add missing people, both of which are common in data sets.

    Args:
        still: an image's labels, with at least one person.
        detections: a teacher's boxes in that image, scored in probabilities.

    Returns:
        The (N, 4) people and the (M, 4) boxes to ignore.
    """
    detections = detections.above(MIN_IGNORE_SCORE)
    if not len(detections):
        return still.boxes, still.ignored
    iou = compute_iou(detections.boxes[:, None], still.boxes)
    best_iou, rows = (iou * (detections.scores >= MIN_REPLACE_SCORE)[:, None]).max(0)
    is_replaced = (best_iou > 0.55) & (iou.argmax(1)[rows] == torch.arange(len(still.boxes)))
    people = torch.where(is_replaced[:, None], detections.boxes[rows], still.boxes)
    unmatched = detections[iou.amax(1) < 0.45]
    is_added = (unmatched.scores >= MIN_ADD_SCORE) & (compute_ioa(unmatched.boxes[:, None], people).amax(1) < 0.7)
    return torch.cat([people, unmatched.boxes[is_added]]), torch.cat([still.ignored, unmatched.boxes[~is_added]])


def read_stills(
    stills: list[LabelledImage], negative_paths: list[Path], cutout_paths: list[Path], teacher: Detector | None
) -> StillCrops:
    """Load every image into memory, with its labels corrected by `teacher` if there is one."""
    labelled_images = []
    for still in track_progress(stills, "Reading the stills"):
        image = read_image(still.path)
        people, ignored = (
            correct_labels(still, _run_teacher(teacher, image)) if teacher else (still.boxes, still.ignored)
        )
        weights = np.repeat([1.0, IGNORE_WEIGHT], [len(people), len(ignored)])
        labelled_images.append(LabelledPixels(image.numpy(), torch.cat([people, ignored]).numpy(), weights))
    negative_images = [
        LabelledPixels(read_image(path).numpy()) for path in track_progress(negative_paths, "Reading the negatives")
    ]
    cutouts = (Cutout.from_rgba(np.array(Image.open(path).convert("RGBA"))) for path in cutout_paths)
    return StillCrops(labelled_images, negative_images, [cutout for cutout in cutouts if cutout])


def initialise_network(settings: NetTraining) -> StudentNetwork:
    """Return a network with the weights of `settings.start`, or else random ones.

    Raises:
        InputError: if `settings.start` is not a network, or is larger than `settings.size`.
    """
    if not settings.start:
        return StudentNetwork.from_seed(settings.seed, SIZES[settings.size])
    start = load(settings.start)
    if not isinstance(start, Net) or start.network.channels > SIZES[settings.size]:
        raise InputError(f"start must be a network no larger than size={settings.size}, but is {settings.start}.")
    return start.with_calibration().network.with_channels(SIZES[settings.size], settings.seed)


def train_net(
    labels: Path, negatives: Path, out: Path, settings: NetTraining | None = None, device: torch.device | str = "cpu"
) -> Net:
    """Train and save a network. An interrupted run resumes after its last finished round.

    Args:
        labels: the label file of the still images.
        negatives: a directory of images without people.
        out: the model file to write.
        settings: by default, those of the bundled network.
        device: where to train.

    Raises:
        InputError: if there are too few images, or a checkpoint beside `out` is from other images or settings.
    """
    settings = settings or NetTraining()
    stills = load_usable_images(labels, MIN_PERSON_HEIGHT)
    negative_paths = list_images(negatives)
    checkpoint = Checkpoint.for_output(out, stills, negative_paths, settings)
    finished_rounds, state = checkpoint.read(device)
    network = initialise_network(settings).to(device)
    with time_stage("read the stills"):
        cutout_paths = list_images(Path(settings.cutouts)) if settings.cutouts else []
        teacher = load(settings.teacher).to(device) if settings.teacher else None
        crops = read_stills(stills, negative_paths, cutout_paths, teacher)
    if state:
        network.load_state_dict(state)
    for round_index in range(finished_rounds, settings.rounds):
        with time_stage("train the network"):
            steps = range(round_index * settings.steps, (round_index + 1) * settings.steps)
            loss = fit_network(network, crops.sample_crop, settings.schedule, [settings.seed], steps)
        checkpoint.write(round_index + 1, dict(network.state_dict()))
        logger.info("Round %d of %d: loss %.4f.", round_index + 1, settings.rounds, loss)
    save_in_half_precision(Net(network), out)
    checkpoint.path.unlink()
    return Net.from_file(ModelFile.read(out))


def save_in_half_precision(net: Net, path: Path) -> None:
    """Write a model file whose filters are float16, which halves its size."""
    file = net.to_file()
    tensors = {name: tensor.half() if tensor.ndim == 4 else tensor for name, tensor in file.tensors.items()}
    replace(file, tensors=tensors).write(path)


def _run_teacher(teacher: Detector, image: Tensor) -> Detections:
    if isinstance(teacher, Detr):
        teacher = teacher.with_settings(zoom=min((TEACHER_PIXEL_COUNT / image[..., 0].numel()) ** 0.5, 8))
    return teacher.detect(image, teacher.settings.floor).to("cpu").as_probabilities()
