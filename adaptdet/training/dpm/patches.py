"""Training patches and negative images for a DPM, augmented to resemble surveillance video."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from adaptdet.features.crops import Window
from adaptdet.io.images import read_image
from adaptdet.io.labels import LabelledImage
from adaptdet.parallel import map_parallel
from adaptdet.progress import track_progress
from adaptdet.training.augment import add_occlusions, degrade_image, jitter_boxes
from adaptdet.training.still_images import make_generator
from adaptdet_runtime.geometry import compute_centres, compute_heights

# Root cells on each side of the root, for its displacement, its parts' displacements and HOG's border. With fewer,
# parts learn the patch's edge instead of the person.
PADDING_CELLS = 5
LOG_STRETCH_RANGE = (-0.04, 0.14)  # Of a person's width. A camera that looks down foreshortens people.


def make_patch_window(rows: int, columns: int, person_height: float) -> Window:
    """Make the window for a root of `rows` by `columns` cells, with a cell of context above and below the person."""
    cell_size = person_height / (rows - 2)
    height, width = (round((cell_count + 2 * PADDING_CELLS) * cell_size) for cell_count in (rows, columns))
    return Window(height, width, person_height)


def crop_person_patches(images: Sequence[LabelledImage], window: Window, occluded_fraction: float, seed: int) -> Tensor:
    """Crop a degraded `window` around each labelled person, and occlude a random `occluded_fraction` of them.

    Returns:
        (N, height, width, 3) uint8.
    """

    def crop_image(index: int) -> Tensor:
        rng = make_generator(seed, "people", window.person_height, index)
        image = read_image(images[index].path)
        patches = []
        for box in jitter_boxes(images[index].boxes, rng):
            patch = _crop_pixels(image, box, window, math.exp(rng.uniform(*LOG_STRETCH_RANGE)))
            patches.append(degrade_image(patch, (window.width / patch.shape[1], window.height / len(patch)), rng)[0])
        return torch.stack(patches)

    batches = track_progress(map_parallel(crop_image, range(len(images))), "Cropping positives", len(images))
    occlusion_rng = make_generator(seed, "hiding", window.person_height)
    return add_occlusions(torch.cat(list(batches)), window, occluded_fraction, occlusion_rng)


def _crop_pixels(image: Tensor, box: Tensor, window: Window, stretch: float) -> Tensor:
    """Crop whole pixels around `box`, repeating the image's edge. Interpolation would blur only the positives."""
    half_size = compute_heights(box) * torch.tensor([window.width / stretch, window.height]) / window.person_height / 2
    centre = compute_centres(box)
    x1, y1, x2, y2 = torch.cat([centre - half_size, centre + half_size]).round().long().tolist()
    return image[torch.arange(y1, y2).clamp(0, len(image) - 1)][:, torch.arange(x1, x2).clamp(0, image.shape[1] - 1)]


def prepare_negative_image(
    image: Tensor, people: Tensor, person_height: float, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Degrade and shrink an (H, W, 3) `image` for a scan from `person_height`. Also returns its (N, 4) `people`."""
    if len(people):  # The windows then range from a third of a person's height to over twice it.
        zoom = person_height * 2 ** rng.uniform(-0.8, 1.7) / float(compute_heights(people).median())
    else:
        zoom = person_height / rng.uniform(45, 130)
    zoom = min(zoom, rng.uniform(0.85, 1))
    image, box_factors = degrade_image(image, (zoom, zoom), rng)
    return image, people * box_factors
