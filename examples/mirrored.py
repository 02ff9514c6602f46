"""A new detector: the bundled cascade, run on each frame and on its mirror image."""

from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from adaptdet import Detections, load
from adaptdet.detectors.base import Detector, ScanSettings
from adaptdet.scene.priors import ScenePriors


@dataclass(frozen=True)
class MirroredSettings(ScanSettings):
    penalty: float = 0.1  # Subtracted from the scores in the mirror image.


class Mirrored(Detector[MirroredSettings]):
    kind = "mirrored"

    def __init__(self, settings: MirroredSettings | None = None) -> None:
        super().__init__(settings or MirroredSettings())
        self.cascade = load("cascade")

    def candidates(self, image: Tensor, priors: ScenePriors | None) -> Detections:
        cascade = self.cascade.with_settings(min_height=self.settings.min_height, max_height=self.settings.max_height)
        mirrored = cascade.candidates(image.flip(1), None)
        boxes = mirrored.boxes[:, [2, 1, 0, 3]]
        boxes[:, ::2] = image.shape[1] - boxes[:, ::2]
        unmirrored = Detections.of(boxes, mirrored.scores - self.settings.penalty)
        return Detections.cat([cascade.candidates(image, priors), unmirrored])

    def weights(self) -> dict[str, Tensor]:
        return {}  # It has no weights of its own. The base class saves the settings and the scene priors.

    @classmethod
    def from_weights(cls, weights: dict[str, Tensor], settings: dict[str, Any]) -> Self:
        return cls(MirroredSettings(**settings))
