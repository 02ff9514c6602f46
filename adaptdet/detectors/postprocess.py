"""From a model's raw boxes to detections: scene priors, clipping, non-maximum suppression (NMS) and box voting."""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from adaptdet.boxes import Detections, clip_boxes, suppress_non_maxima, vote_boxes
from adaptdet.nms import PaddedBoxes, vote_batch
from adaptdet.scene.priors import ScenePriors
from adaptdet_runtime.errors import InputError, check_range

MAX_SCAN_PIXELS = 200_000_000
MIN_HEIGHT = 8


@dataclass(frozen=True)
class ScanSettings:
    """Settings that every detector has. Each kind subclasses this, and a saved model carries its own."""

    min_height: float = 50.0  # The smallest person to find, in pixels.
    max_height: float | None = None
    floor: float = -1.0  # The minimum score kept in detection files, so that a whole curve can be drawn.
    threshold: float = 0.0  # The lowest score that Python calls and drawings report.
    overlap: float = 0.5  # The NMS threshold: a box is suppressed when a better one covers more of it...
    overlap_of_smaller: bool = False  # ...or of the smaller of the two.
    vote_overlap: float = 0.6  # A box is the mean of the windows whose IoU with it exceeds this; 1 for none.

    def __post_init__(self) -> None:
        check_range("min_height", self.min_height, MIN_HEIGHT)
        check_range("max_height", self.max_height, self.min_height)
        check_range("floor", self.floor, -math.inf)
        check_range("threshold", self.threshold, -math.inf)
        check_range("overlap", self.overlap, 0, 1, above=True)
        check_range("vote_overlap", self.vote_overlap, 0.5, 1)

    def check_enlargement(self, image: Tensor, factor: float) -> None:
        """Raise `InputError` if enlarging the (H, W, 3) `image` by `factor` would exceed `MAX_SCAN_PIXELS`."""
        pixel_count = image.shape[0] * image.shape[1] * factor**2
        if pixel_count > MAX_SCAN_PIXELS:
            feasible_height = self.min_height * (pixel_count / MAX_SCAN_PIXELS) ** 0.5
            raise InputError(
                f"Finding people from {self.min_height:g} px would enlarge this frame past the limit of "
                f"{MAX_SCAN_PIXELS // 10**6} megapixels. Set min_height={int(feasible_height) + 1} or more."
            )


def postprocess_candidates(
    candidates: Detections, image: Tensor, priors: ScenePriors | None, settings: ScanSettings
) -> tuple[Detections, Tensor]:
    """Return one (H, W, 3) image's detections by descending score, and their row indices in `candidates`."""
    boxes, scores, is_valid = _apply_priors(candidates.boxes, candidates.scores, image, priors, settings.floor)
    rows = is_valid.nonzero()[:, 0]
    voters = replace(candidates, boxes=boxes, scores=scores)[rows]
    kept = suppress_non_maxima(voters.boxes, voters.scores, settings.overlap, settings.overlap_of_smaller)
    votes = (voters.scores - settings.floor) ** 2
    return replace(voters[kept], boxes=vote_boxes(voters.boxes, votes, kept, settings.vote_overlap)), rows[kept]


def postprocess_batch(
    candidates: PaddedBoxes,
    images: Tensor,
    priors: ScenePriors | None,
    settings: ScanSettings,
    limit: int | None = None,
) -> PaddedBoxes:
    """The twin of `postprocess_candidates` for (B, H, W, 3) `images` on a GPU. It keeps `limit` boxes in each."""
    boxes, scores, is_valid = _apply_priors(candidates.boxes, candidates.scores, images, priors, settings.floor)
    voters = replace(candidates, boxes=boxes, scores=scores).where(is_valid)
    survivors = voters.suppress(settings.overlap, "smaller" if settings.overlap_of_smaller else "weaker")[:, :limit]
    votes = (voters.scores - settings.floor).relu() ** 2
    return replace(survivors, boxes=vote_batch(survivors.boxes, voters.boxes, votes, settings.vote_overlap))


def finalise_batch(
    candidates: Detections, images: Tensor, priors: ScenePriors | None, settings: ScanSettings, limit: int | None = None
) -> Detections:
    """Run `postprocess_batch` on the candidates of (B, H, W, 3) `images`, and return the result on the CPU."""
    padded = PaddedBoxes.from_detections(candidates, len(images))
    return postprocess_batch(padded, images, priors, settings, limit).to_cpu().to_detections()[0]


def _apply_priors(
    boxes: Tensor, scores: Tensor, image: Tensor, priors: ScenePriors | None, floor: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the clipped boxes, the scores with the priors, and which boxes reach `floor` and are not empty."""
    scores = scores + priors.score(boxes, image, scores) if priors else scores
    boxes = clip_boxes(boxes, image.shape[-2], image.shape[-3])
    return boxes, scores, (scores >= floor) & (boxes[..., 2:] > boxes[..., :2]).all(-1)
