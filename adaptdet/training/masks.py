"""Training of the dictionary of pedestrian masks (boosted adaptation, Eq. 4)."""

import warnings
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from adaptdet.copy_paste.mask_dictionary import MaskDictionary
from adaptdet.features.crops import Window, crop_windows
from adaptdet.io.images import read_image
from adaptdet.progress import track_progress
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.video.images import IMAGE_SUFFIXES

ATOM_WINDOW = Window(height=60, width=32, person_height=48)
ATOM_COUNT = 30
COPIES_PER_MASK = 6
SPARSITY_PENALTY = 0.8  # lambda of Eq. 4
MAX_STRIDE = 0.45  # The sideways displacement of a foot, per unit of leg length


def train_masks(directory: Path, out: Path, seed: int = 0) -> MaskDictionary:
    """Learn a mask dictionary, and write it as a model file.

    Args:
        directory: of images, each of one person in white on black.
        out: the path of the model file.
        seed: of the augmentation and the learning.

    Raises:
        InputError: if there are fewer than `ATOM_COUNT` images, or one has no white pixel.
    """
    from sklearn.decomposition import MiniBatchDictionaryLearning
    from sklearn.exceptions import ConvergenceWarning

    paths = sorted(path for path in Path(directory).glob("*") if path.suffix.lower() in IMAGE_SUFFIXES)
    if len(paths) < ATOM_COUNT:
        raise InputError(
            f"Learning {ATOM_COUNT} masks needs at least as many images, but {directory} has {len(paths)}."
        )
    generator = torch.Generator().manual_seed(seed)
    masks = torch.cat([_augment_mask(_read_mask(path), generator) for path in track_progress(paths, "Reading masks")])
    masks = masks[torch.randperm(len(masks), generator=generator)].flatten(1).double()
    learner = MiniBatchDictionaryLearning(
        ATOM_COUNT,
        alpha=SPARSITY_PENALTY,
        max_iter=5,
        fit_algorithm="cd",
        dict_init=F.normalize(masks[:ATOM_COUNT]).numpy(),
        positive_code=True,
        positive_dict=True,
        random_state=seed,
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        atoms = F.normalize(torch.from_numpy(learner.fit(masks.numpy()).components_).float())
    dictionary = MaskDictionary(atoms.unflatten(1, (ATOM_WINDOW.height, ATOM_WINDOW.width)), ATOM_WINDOW.person_height)
    dictionary.save(out)
    return dictionary


def _read_mask(path: Path) -> Tensor:
    """Read a mask into `ATOM_WINDOW`, centred in x on its centroid, which a bag shifts less than its box's centre."""
    mask = F.pad((read_image(path)[..., 0] > 127).float(), (2, 2, 2, 2))
    rows, columns = mask.nonzero().float().T
    if not len(rows):
        raise InputError(f"{path} has no white pixels, so it shows no silhouette. Remove it.")
    centre_x = columns.mean() + 0.5
    box = torch.stack([centre_x, rows.min(), centre_x, rows.max() + 1])
    return crop_windows(mask[..., None], box[None], ATOM_WINDOW)[0, ..., 0]


def _augment_mask(mask: Tensor, generator: torch.Generator) -> Tensor:
    """Make mirrored, scaled, shifted and sheared copies. Half get a stride, which people in portraits seldom have."""

    def sample_uniform(low: float, high: float) -> Tensor:
        return low + (high - low) * torch.rand(COPIES_PER_MASK, 1, 1, generator=generator)

    window = ATOM_WINDOW
    copy_indices = torch.arange(COPIES_PER_MASK)[:, None, None]
    # In person heights from the centre, which is at about the hips
    x = (torch.arange(window.width) + 0.5 - window.width / 2) / window.person_height
    y = (torch.arange(window.height)[:, None] + 0.5 - window.height / 2) / window.person_height
    y = y * sample_uniform(0.95, 1.06) + sample_uniform(-0.025, 0.025)
    x = x + sample_uniform(-0.03, 0.03) + y * sample_uniform(-0.07, 0.07)
    x = x * sample_uniform(0.85, 1.2) * (1 - 2 * (copy_indices % 2))
    leg_offsets = (y - 0.05).relu() * sample_uniform(0.1, MAX_STRIDE) * (copy_indices >= COPIES_PER_MASK // 2)
    is_between_legs = x.abs() < leg_offsets
    x = x - x.sign() * leg_offsets
    grid = torch.stack(torch.broadcast_tensors(x / window.width, y / window.height), -1) * 2 * window.person_height
    return F.grid_sample(mask.expand(COPIES_PER_MASK, 1, -1, -1), grid, align_corners=False)[:, 0] * ~is_between_legs
