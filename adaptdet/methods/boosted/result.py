"""The result of the boosted method."""

from dataclasses import dataclass

from adaptdet.boxes import Detections
from adaptdet.methods.base import Adaptation


@dataclass(frozen=True, eq=False, kw_only=True)
class BoostedAdaptation(Adaptation):
    """An `Adaptation` with the boxes of each sample collection scheme, which the report compares with the labels."""

    sample_boxes: dict[str, Detections]  # By scheme name, as in the paper's Fig. 2
