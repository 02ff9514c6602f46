"""The inputs of generic training: labelled and negative images, random streams, and checkpoints."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from adaptdet.io.labels import LabelledImage, read_image_set
from adaptdet.io.models import ModelFile
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.geometry import compute_heights
from adaptdet_runtime.video.images import IMAGE_SUFFIXES

logger = logging.getLogger(__name__)


def load_usable_images(labels: Path, min_height: float) -> list[LabelledImage]:
    """Return the images with a person of at least `min_height` pixels. Shorter people become ignore regions.

    Raises:
        InputError: if the label file `labels` has fewer than 2 such images.
    """
    images = read_image_set(labels)
    if skipped_count := sum(int((compute_heights(image.boxes) < min_height).sum()) for image in images):
        logger.warning("Skipping %d people of %s, who are under %g px tall.", skipped_count, labels, min_height)
    usable = []
    for image in images:
        is_tall = compute_heights(image.boxes) >= min_height
        if is_tall.any():
            usable.append(
                LabelledImage(image.path, image.boxes[is_tall], torch.cat([image.ignored, image.boxes[~is_tall]]))
            )
    if len(usable) < 2:
        raise InputError(
            f"{labels} needs at least 2 images with people of {min_height:g} px or more, but has {len(usable)}."
        )
    return usable


def list_images(directory: Path) -> list[Path]:
    """Return the sorted paths of the images in `directory` and its subdirectories.

    Raises:
        InputError: if there are none.
    """
    paths = sorted(path for path in directory.rglob("[!.]*") if path.suffix.lower() in IMAGE_SUFFIXES)
    if not paths:
        raise InputError(f"There are no images in {directory}. Give a directory of images that show nobody.")
    return paths


def make_generator(seed: int, *key: object) -> np.random.Generator:
    """Return an independent stream for each `key`, so that neither threads nor resuming change its values."""
    return np.random.default_rng(list(hashlib.sha256(repr((seed, key)).encode()).digest()))


@dataclass(frozen=True)
class Checkpoint:
    """The state after the last finished round, kept beside the output until training ends."""

    path: Path
    fingerprint: str

    @classmethod
    def for_output(
        cls, output_path: Path, stills: Sequence[LabelledImage], negative_paths: Sequence[Path], settings: object
    ) -> "Checkpoint":
        """Return the checkpoint beside `output_path`, with a fingerprint of the images, labels and `settings`."""
        labels = [(still.boxes.tolist(), still.ignored.tolist()) for still in stills]
        digest = hashlib.sha256(repr((settings, labels)).encode())
        for path in (*(still.path for still in stills), *negative_paths):
            digest.update(path.read_bytes() if path.is_file() else b"")
        return cls(output_path.with_name(f"{output_path.name}.checkpoint"), digest.hexdigest())

    def write(self, round_count: int, state: dict[str, Tensor]) -> None:
        """Save the `state` after `round_count` rounds."""
        ModelFile("checkpoint", state, {"rounds": round_count, "fingerprint": self.fingerprint}).write(self.path)

    def read(self, device: torch.device | str) -> tuple[int, dict[str, Tensor]]:
        """Return the number of finished rounds and their state on `device`, or 0 and {} if there is no checkpoint.

        Raises:
            InputError: if the checkpoint has another fingerprint.
        """
        if not self.path.exists():
            return 0, {}
        file = ModelFile.read(self.path)
        if file.description.get("fingerprint") != self.fingerprint:
            raise InputError(f"{self.path} is from other images or settings. Delete it, or choose another output.")
        logger.info("Resuming after round %d.", file.description["rounds"])
        return file.description["rounds"], {name: tensor.to(device) for name, tensor in file.tensors.items()}
