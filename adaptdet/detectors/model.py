"""The learned part of a detector: from images to raw boxes."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from adaptdet.boxes import Detections
from adaptdet.detectors.batches import MAX_FRAMES
from adaptdet.scene.priors import ScenePriors


class Model(nn.Module, ABC):
    """What a new kind of detector defines: `kind`, `candidates`, `weights` and `from_weights`.

    Scores are SVM margins unless `probabilities` is set: about -1 for clutter that only just resembles a person, 0 for
    a likely person, and 1 or more for a clear one.
    """

    kind: ClassVar[str]  # Its name in model files
    probabilities: ClassVar[bool] = False
    max_batch_frames: ClassVar[int] = MAX_FRAMES  # On a GPU

    @abstractmethod
    def candidates(self, image: Tensor, priors: ScenePriors | None) -> Detections:
        """Return every box above `settings.floor` in an (H, W, 3) uint8 image, before priors, clipping and NMS.

        `priors.compute_row_range` gives the rows of the image that are worth scanning at each height.
        """

    def compute_batch_candidates(self, images: Tensor, priors: ScenePriors | None) -> Detections:
        """Return the `candidates` of (B, H, W, 3) images, with `frames` as indices into the batch."""
        return Detections.cat(
            self.candidates(image, priors).with_frame_number(index) for index, image in enumerate(images)
        )

    def estimate_bytes_per_pixel(self) -> float | None:
        """Return the GPU memory that `compute_batch_candidates` needs, or None to process one frame at a time."""
        return None

    def prepare_scan(self) -> Self:
        """Return the model for one scan. A copy may cache what it derives from weights, which must not then change."""
        return self

    @abstractmethod
    def weights(self) -> dict[str, Tensor]:
        """Return the tensors from which `from_weights` rebuilds this detector."""

    @classmethod
    @abstractmethod
    def from_weights(cls, weights: dict[str, Tensor], settings: dict[str, Any]) -> Self:
        """Build a detector from a model file's tensors and settings."""

    @property
    def device(self) -> torch.device:
        return next(iter(self.state_dict().values())).device
