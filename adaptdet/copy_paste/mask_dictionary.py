"""The dictionary of pedestrian masks and sparse reconstruction from it (boosted adaptation, Eq. 4 and 5)."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from adaptdet.features.crops import Window, crop_windows, reframe_windows
from adaptdet.io.models import BUNDLED_WEIGHTS_DIRECTORY, ModelFile
from adaptdet_runtime.errors import InputError

MODEL_KIND = "masks"
# Downward shifts of the atoms' head and feet, in person heights
ATOM_SHIFTS = [(head, feet) for head in (-0.05, 0.0, 0.06) for feet in (-0.06, 0.0, 0.06)]


@dataclass(frozen=True, eq=False)
class MaskDictionary:
    """The dictionary D of Eq. 4."""

    atoms: Tensor  # (K, height, width), each of unit norm
    person_height: float  # In an atom's pixels

    @property
    def window(self) -> Window:
        return Window(self.atoms.shape[1], self.atoms.shape[2], self.person_height)

    @classmethod
    def load(cls, path: Path | str | None = None) -> Self:
        """Load a dictionary that `adaptdet train masks` wrote, or the bundled one if `path` is None.

        Raises:
            InputError: if the file is not a mask dictionary.
        """
        file = ModelFile.read(path or BUNDLED_WEIGHTS_DIRECTORY / "masks.safetensors")
        if file.kind != MODEL_KIND:
            raise InputError(f"{path} is a {file.kind} model, not a mask dictionary.")
        return cls(file.tensors["atoms"], file.description["person_height"])

    def save(self, path: Path | str) -> None:
        """Write the dictionary as a model file."""
        ModelFile(MODEL_KIND, {"atoms": self.atoms}, {"person_height": self.person_height}).write(path)

    def reconstruct_masks(self, masks: Tensor, window: Window, sparsity: int) -> Tensor:
        """Compute R = D beta (Eq. 5).

        A detector's box is seldom tight, so D is fitted at each of `ATOM_SHIFTS`, and the least squared error is kept.

        Args:
            masks: (N, height, width) from 0 to 1.
            window: the geometry of `masks`.
            sparsity: s, the maximum number of atoms in a reconstruction.

        Returns:
            (N, height, width) reconstructions.
        """
        signals = reframe_windows(masks[..., None], window, self.window).flatten(1)
        shifted_atoms = self._shifted_atoms.to(masks.device)
        fits = torch.stack([compute_sparse_codes(signals, atoms, sparsity) @ atoms for atoms in shifted_atoms])
        best_fits = fits[(fits - signals).square().sum(2).argmin(0), torch.arange(len(masks), device=masks.device)]
        # The border is zeroed, because `reframe_windows` repeats edge pixels.
        reconstructions = F.pad(best_fits.unflatten(1, self.atoms.shape[1:])[:, 1:-1, 1:-1], (1, 1, 1, 1))
        return reframe_windows(reconstructions[..., None], self.window, window)[..., 0]

    def compute_core_mask(self, window: Window) -> Tensor:
        """Compute the (height, width) mask of the torso, which nearly every atom covers, in `window`."""
        mean_atom = self.atoms.mean(0)
        core_mask = stretch_contrast(mean_atom / mean_atom.max(), 0.7, 0.85)
        return reframe_windows(core_mask[None, ..., None], self.window, window)[0, ..., 0]

    @cached_property
    def _shifted_atoms(self) -> Tensor:
        """(len(ATOM_SHIFTS), K, height * width) of unit norm."""
        box_shifts = torch.tensor([[0, head, 0, feet] for head, feet in ATOM_SHIFTS]) * self.person_height
        atoms = crop_windows(self.atoms.permute(1, 2, 0), self.window.get_person_box() - box_shifts, self.window)
        return F.normalize(atoms.flatten(1, 2).mT, dim=2)


def compute_sparse_codes(signals: Tensor, atoms: Tensor, sparsity: int) -> Tensor:
    """Run batched orthogonal matching pursuit. scikit-learn's takes one signal at a time, and only on the CPU.

    Args:
        signals: (N, D).
        atoms: (K, D), each of unit norm.
        sparsity: the maximum number of non-zeros in a code.

    Returns:
        (N, K) codes.
    """
    gram = atoms @ atoms.T
    correlations = signals @ atoms.T
    identity = torch.eye(len(atoms), device=atoms.device, dtype=atoms.dtype)
    codes = torch.zeros_like(correlations)
    support = torch.zeros_like(correlations, dtype=torch.bool)
    for _ in range(min(sparsity, len(atoms))):
        next_atom = (correlations - codes @ gram).abs().masked_fill(support, -1).argmax(1, keepdim=True)
        support = support.scatter(1, next_atom, True)
        system = torch.where(support[:, None] & support[..., None], gram + 1e-6 * identity, identity)
        codes = torch.linalg.solve(system, correlations * support)
    return codes


def stretch_contrast(mask: Tensor, low: float, high: float) -> Tensor:
    """Map `low` to 0 and `high` to 1 linearly, and clamp to that range."""
    return ((mask - low) / (high - low)).clamp(0, 1)
