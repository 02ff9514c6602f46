"""Detections stored with their features, so that they can be scored again without another scan."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from adaptdet.boxes import Detections
from adaptdet.detectors.dpm.detector import DPM
from adaptdet.detectors.dpm.placements import Placements
from adaptdet.detectors.postprocess import postprocess_candidates
from adaptdet.features.hog import CHANNELS, MIRRORED_CHANNELS
from adaptdet.features.pyramid import HogLevel
from adaptdet.scene.priors import ScenePriors

CHUNK_ROWS = 256  # Converted to float32 at a time.


@dataclass(frozen=True, eq=False)
class DpmExamples:
    """N detections, with the component, the side and the features of each."""

    detections: Detections
    components: Tensor  # (N,)
    sides: Tensor  # (N,)
    offsets: Tensor  # (N,) what the scene priors added to the score
    features: Tensor  # (N, D) float16, from `Placements.gather_features`, zero-padded to the longest component's

    def __len__(self) -> int:
        return len(self.detections)

    def __getitem__(self, rows: Tensor | slice) -> "DpmExamples":
        return DpmExamples(self.detections[rows], *(column[rows] for column in self._get_columns()))

    def _get_columns(self) -> tuple[Tensor, ...]:
        return self.components, self.sides, self.offsets, self.features

    @classmethod
    def cat(cls, parts: Iterable["DpmExamples"]) -> "DpmExamples":
        """Concatenate the rows of `parts`."""
        parts = list(parts)
        columns = zip(*(part._get_columns() for part in parts), strict=True)
        return cls(Detections.cat(part.detections for part in parts), *map(torch.cat, columns))

    def with_frame_number(self, frame: int) -> "DpmExamples":
        """Return a copy in which every row has this frame number."""
        return replace(self, detections=self.detections.with_frame_number(frame))

    @classmethod
    def from_placements(
        cls,
        dpm: DPM,
        placements: Sequence[Placements],
        levels: Mapping[int, HogLevel],
        rows: Tensor,
        detections: Detections,
    ) -> "DpmExamples":
        """Gather the features of `detections`, whose indices in the concatenated `placements` are `rows`."""
        width = max(len(component.to_vector()) for component in dpm.components)
        features = detections.scores.new_empty(len(rows), width, dtype=torch.float16)
        components = torch.empty_like(rows)
        sides = torch.empty_like(rows)
        offsets = detections.scores.clone()
        start = 0
        for index, (component, windows) in enumerate(zip(dpm.components, placements, strict=True)):
            # A mask makes the host wait for a GPU, which a single component can avoid.
            members = (
                slice(None)
                if len(placements) == 1
                else ((rows >= start) & (rows < start + len(windows))).nonzero()[:, 0]
            )
            selected = windows[rows[members] - start]
            start += len(windows)
            values = selected.gather_features(component, levels, dpm.settings.interval)
            features[members] = F.pad(values, (0, width - values.shape[1])).half()
            components[members] = index
            sides[members] = selected.sides
            offsets[members] -= selected.scores
        return cls(detections, components, sides, offsets, features)

    @classmethod
    def detect(cls, dpm: DPM, image: Tensor, priors: ScenePriors | None, limit: int) -> "DpmExamples":
        """Return the best `limit` detections in an (H, W, 3) image, down to the detector's floor."""
        levels: dict[int, HogLevel] = {}
        placements = dpm.find_placements(image, priors, levels)
        candidates = dpm.as_detections(placements, *image.shape[:2])
        detections, rows = postprocess_candidates(candidates, image, priors, dpm.settings)
        return cls.from_placements(dpm, placements, levels, rows[:limit], detections[:limit])

    def compute_bilinear_terms(self, dpm: DPM) -> tuple[Tensor, Tensor]:
        """Return Eq. 11's (N, 32, 32) statistics WΦᵀ and (N,) constants, so that score = <P, statistic> + constant."""
        statistics = self.offsets.new_empty(len(self), CHANNELS, CHANNELS)
        constants = self.offsets.clone()
        for index, component in enumerate(dpm.components):
            filters = component.stack_filters()
            vector = component.to_vector()
            for rows in (self.components == index).nonzero()[:, 0].split(CHUNK_ROWS):
                features = self.features[rows].float()
                statistics[rows] = filters.T @ features[:, : filters.numel()].unflatten(1, filters.shape)
                constants[rows] += features[:, filters.numel() : len(vector)] @ vector[filters.numel() :]
        statistics[self.sides == 1] = _mirror_channels(statistics[self.sides == 1])
        return statistics, constants

    def compute_scores(self, dpm: DPM) -> Tensor:
        """Return (N,) these placements' scores under another detector of the same shape."""
        statistics, constants = self.compute_bilinear_terms(dpm)
        return statistics.flatten(1) @ dpm.transform.flatten() + constants

    def compute_transformed_cells(self, dpm: DPM, component: int) -> Tensor:
        """Return (N, cells * 32) PΦ, for examples that all belong to the component with this index."""
        shape = dpm.components[component].stack_filters().shape
        transforms = torch.stack([dpm.transform, _mirror_channels(dpm.transform)])
        cells = self.offsets.new_empty(len(self), *shape)
        for rows in torch.arange(len(self), device=cells.device).split(CHUNK_ROWS):
            features = self.features[rows, : shape.numel()].float().unflatten(1, shape)
            cells[rows] = features @ transforms[self.sides[rows]].mT
        return cells.flatten(1)


def _mirror_channels(matrices: Tensor) -> Tensor:
    """Return matrices over HOG channels as they act on mirrored features."""
    return matrices[..., MIRRORED_CHANNELS, :][..., MIRRORED_CHANNELS]
