"""Format 1's network as a detector. All of it is tensor code, so that it can be exported."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from adaptdet.boxes import Detections, clip_boxes, make_person_boxes
from adaptdet.detectors.base import Detector, ScanSettings
from adaptdet.detectors.net_v1.levels import OctaveLevel, compute_first_cell_size, plan_levels
from adaptdet.detectors.net_v1.network import OFFSET_UNIT, REFERENCE_HEIGHT, STRIDE, CentreNetwork
from adaptdet.scene.priors import ScenePriors
from adaptdet.scene.subtraction import LIGHTING_PIXELS, estimate_illumination
from adaptdet_runtime.errors import check_range
from adaptdet_runtime.geometry import compute_heights, compute_iou

ZERO_MARGIN_PROBABILITY = 0.4
PROBABILITY_PER_MARGIN = 0.3
EDGE_PENALTY_RANGE = 0.4  # The distance from the frame's side, in box heights, within which `edge` applies
SMALL_PENALTY_RANGE = 1.8  # The multiple of `min_height` below which `small` applies
SOFT_NMS_ONSET = 0.35  # The fraction of `overlap` up to which a score is unchanged
IOU_CHUNK_SIZE = 512  # Boxes compared with all others at once, so that memory is not quadratic in their number


@dataclass(frozen=True)
class NetV1Settings(ScanSettings):
    """Its NMS is soft: a score decays as the intersection over union with a better box approaches `overlap`."""

    edge: float = 0.5  # The fraction of its score above -1 that a box loses at the frame's side.
    small: float = 0.4  # The same, for a box no taller than `min_height`.
    use_background: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("edge", self.edge, 0, 1)
        check_range("small", self.small, 0, 1)


class NetV1(Detector[NetV1Settings]):
    """Scans a pyramid with one level for each octave of heights."""

    kind = "net1"

    def __init__(self, network: CentreNetwork, settings: NetV1Settings) -> None:
        super().__init__(settings)
        self.network = network.eval()

    def candidates(self, image: Tensor, priors: ScenePriors | None) -> Detections:
        return Detections.of(*self.find_peaks(image, priors, self.get_background(image, priors)))

    def get_background(self, image: Tensor, priors: ScenePriors | None) -> Tensor | None:
        """Return the background at the size of an (H, W, 3) image, or None if the network uses none."""
        self.settings.check_enlargement(image, STRIDE / compute_first_cell_size(self.settings.min_height))
        background = priors.background if priors and self.settings.use_background else None
        return background.resize(image.shape[1], len(image)).image.to(image.device) if background else None

    def find_peaks(self, image: Tensor, priors: ScenePriors | None, background: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the (N, 4) boxes and (N,) scores of the maps' local maxima."""
        height, width = image.shape[:2]
        gains = None
        if background is not None:
            step = max(1, round((height * width / LIGHTING_PIXELS) ** 0.5))
            gains = estimate_illumination(
                *(pixels[::step, ::step].permute(2, 0, 1).float() for pixels in (image, background))
            )
            gains = gains.permute(1, 2, 0)[:, torch.arange(width, device=image.device) * gains.shape[2] // width]
        levels = plan_levels(width, height, self.settings.min_height, self.settings.max_height, priors)
        level_peaks = [self._scan_level(level, image, background, gains) for level in levels]
        peaks = torch.cat([image.new_zeros(0, 5).float(), *level_peaks])
        return peaks[:, :4], peaks[:, 4]

    def _scan_level(self, level: OctaveLevel, image: Tensor, background: Tensor | None, gains: Tensor | None) -> Tensor:
        cell_size = level.cell_size
        scale = cell_size / STRIDE
        cropped_width = image.shape[1] // cell_size * cell_size
        resize_matrix = _make_resize_matrix(cell_size).to(image.device)

        def resize_rows(pixels: Tensor) -> Tensor:
            rows = pixels[level.top : level.bottom, :cropped_width].float().reshape(-1, cell_size, cropped_width * 3)
            return (resize_matrix @ rows).reshape(-1, cropped_width, 3)

        if background is not None and gains is not None:
            background = resize_rows(background).round()
            rows = level.top + torch.arange(len(background), device=image.device) * cell_size // STRIDE
            background = (background * gains[rows * len(gains) // len(image), :cropped_width]).clamp(max=255)
        maps = self.network(resize_rows(image), background, resize_matrix)
        scores = (maps[:, 0].sigmoid() - ZERO_MARGIN_PROBABILITY) / PROBABILITY_PER_MARGIN
        heights = REFERENCE_HEIGHT * scale * maps[:, 3].exp()
        is_peak = (maps[:, 0] >= F.max_pool2d(maps[None, :, 0], 3, 1, 1)[0]) & (scores >= self.settings.floor)
        is_in_range = (heights >= level.min_height) & (heights <= level.max_height)
        layers, rows, columns = (is_peak & is_in_range).nonzero().unbind(1)
        centres = torch.stack([(columns + 0.5) * cell_size, (rows + 0.5) * cell_size + level.top], 1)
        offsets = OFFSET_UNIT * scale * maps.permute(0, 2, 3, 1)[layers, rows, columns, 1:3]
        boxes = make_person_boxes(centres + offsets, heights[layers, rows, columns])
        return torch.cat([boxes, scores[layers, rows, columns, None]], 1)

    def postprocess(self, candidates: Detections, image: Tensor, priors: ScenePriors | None) -> Detections:
        return Detections.of(*self.postprocess_tensors(candidates.boxes, candidates.scores, image, priors))

    def postprocess_tensors(
        self, boxes: Tensor, scores: Tensor, image: Tensor, priors: ScenePriors | None
    ) -> tuple[Tensor, Tensor]:
        """Run `postprocess` on (N, 4) boxes and (N,) scores, and return those that remain, best first."""
        settings = self.settings
        height, width = image.shape[:2]
        scores = scores + priors.score(boxes, image) if priors else scores
        centre_x = (boxes[:, 0] + boxes[:, 2]) / 2
        heights = compute_heights(boxes)
        edge_proximity = (1 - centre_x.minimum(width - centre_x) / heights / EDGE_PENALTY_RANGE).clamp(0, 1)
        smallness = (SMALL_PENALTY_RANGE * settings.min_height / heights).log2().clamp(0, 1)
        penalty = 1 - (1 - settings.edge * edge_proximity) * (1 - settings.small * smallness)
        scores = scores - penalty * (scores + 1).relu()
        relative_iou = _compute_max_iou_with_better(boxes, scores) / settings.overlap
        suppression = (relative_iou - SOFT_NMS_ONSET) / (1 - SOFT_NMS_ONSET)
        scores = scores - suppression.clamp(0, 1) * (scores + ZERO_MARGIN_PROBABILITY / PROBABILITY_PER_MARGIN).relu()
        clipped = clip_boxes(boxes, width, height)
        is_valid = (scores >= settings.floor) & (clipped[:, 2] > clipped[:, 0]) & (clipped[:, 3] > clipped[:, 1])
        rows = (is_valid & (suppression < 1)).nonzero()[:, 0]
        rows = rows[scores[rows].argsort(descending=True)]
        return clipped[rows], scores[rows]

    def weights(self) -> dict[str, Tensor]:
        return dict(self.network.state_dict())

    @classmethod
    def from_weights(cls, weights: dict[str, Tensor], settings: dict[str, Any]) -> Self:
        with torch.random.fork_rng([]):
            network = CentreNetwork()
        network.load_state_dict(weights)
        return cls(network, NetV1Settings(**settings))


def _make_resize_matrix(cell_size: int) -> Tensor:
    """Return the (4, cell_size) triangle filter that resizes the pixels of a cell to 4."""
    distances = torch.arange(cell_size) + 0.5 - (torch.arange(STRIDE)[:, None] + 0.5) * cell_size / STRIDE
    weights = (1 - distances.abs() / max(cell_size / STRIDE, 1)).relu()
    return weights / weights.sum(1, keepdim=True)


def _compute_max_iou_with_better(boxes: Tensor, scores: Tensor) -> Tensor:
    rows = torch.arange(scores.shape[0], device=scores.device)

    def compute_chunk(chunk: slice) -> Tensor:
        chunk_scores = scores[chunk, None]
        is_better = (scores > chunk_scores) | ((scores == chunk_scores) & (rows < rows[chunk, None]))
        return F.pad(is_better * compute_iou(boxes[chunk, None], boxes), (0, 1)).amax(1)

    if torch.compiler.is_exporting() or len(scores) <= IOU_CHUNK_SIZE:
        return compute_chunk(slice(None))
    return torch.cat(
        [compute_chunk(slice(start, start + IOU_CHUNK_SIZE)) for start in range(0, len(scores), IOU_CHUNK_SIZE)]
    )
