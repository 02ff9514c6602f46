"""Training windows: cropped around known people, or mined from a cascade's false positives."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from adaptdet.boxes import suppress_non_maxima
from adaptdet.detectors.batches import iterate_batches
from adaptdet.detectors.cascade.detector import Cascade
from adaptdet.detectors.cascade.layout import Layout
from adaptdet.detectors.cascade.pyramid import CascadeLevel, gather_windows
from adaptdet.features.channels import compute_granules
from adaptdet.io.video import Frame
from adaptdet.nms import PaddedBoxes
from adaptdet.parallel import map_parallel
from adaptdet.scene.priors import ScenePriors

STRIP_CROPS = 16  # Crops are laid side by side, because the channels of wide rows are much faster to compute.
GPU_STRIP_CROPS = 1024
TRANSPOSE_BATCH = 128
SHORTLIST_FACTOR = 40  # NMS takes this many times the number of windows that are requested.
DUPLICATE_OVERLAP = 0.65

BoxFilter = Callable[[Tensor], Tensor]  # From (N, 4) boxes to an (N,) mask of those that may be mined


@dataclass(frozen=True, eq=False)
class Examples:
    """Windows of both classes, as boosting takes them."""

    windows: Tensor  # (granules, N) uint8. Boosting reads one granule of every window at a time.
    is_person: Tensor  # (N,) bool

    @classmethod
    def of(cls, people: Tensor, background: Tensor) -> "Examples":
        """Build it from the (N, granules) windows of each class."""
        count = len(people) + len(background)
        windows = people.new_empty(people.shape[1], count)
        column = 0
        for batch in (*people.split(TRANSPOSE_BATCH), *background.split(TRANSPOSE_BATCH)):
            windows[:, column : column + len(batch)] = batch.T
            column += len(batch)
        return cls(windows, torch.arange(count, device=people.device) < len(people))

    @property
    def signs(self) -> Tensor:
        return 2 * self.is_person.float() - 1

    @property
    def class_weights(self) -> Tensor:
        """(N,) weights that sum to 0.5 in each class."""
        return 0.5 / torch.where(self.is_person, self.is_person.sum(), (~self.is_person).sum())


def picture_windows(pictures: Tensor, layout: Layout) -> Tensor:
    """Convert (N, height, width, 3) uint8 crops of the size `layout.window` to (N, granules) windows."""
    margin = layout.recipe.reach

    def convert_strip(crops: Tensor) -> Tensor:
        planes = compute_granules(crops.transpose(0, 1).flatten(1, 2), layout.recipe).unflatten(2, (len(crops), -1))
        return planes[:, margin:-margin, :, margin:-margin].permute(2, 0, 1, 3).flatten(1)

    strips = pictures.split(STRIP_CROPS if pictures.is_cpu else GPU_STRIP_CROPS) if len(pictures) else ()
    return torch.cat([pictures.new_empty(0, layout.granules), *map_parallel(convert_strip, strips)])


def mine_hard_windows(
    cascade: Cascade, image: Tensor, count: int, box_filter: BoxFilter | None = None, priors: ScenePriors | None = None
) -> Tensor:
    """Return (at most `count`, granules) the best-scoring distinct windows that `box_filter` accepts in an image."""
    if not image.is_cpu:
        return _mine_batch(cascade, image[None], count, [box_filter], priors)
    results = []
    for grid in cascade.plan_grids(image, priors):
        level = CascadeLevel(grid, grid.compute_planes(image))
        positions, scores = cascade.scan_level(level)
        order = scores.argsort(descending=True, stable=True)
        if box_filter:
            order = order[box_filter(level.compute_boxes(positions[order]))]
        order = order[: SHORTLIST_FACTOR * count]
        results.append((level, positions[order], scores[order]))
    if not results:
        return image.new_empty(0, cascade.layout.granules)
    boxes = torch.cat([level.compute_boxes(positions) for level, positions, _ in results])
    scores = torch.cat([scores for _, _, scores in results])
    shortlist = scores.argsort(descending=True, stable=True)[: SHORTLIST_FACTOR * count]
    is_kept = torch.zeros_like(scores, dtype=torch.bool)
    is_kept[shortlist[suppress_non_maxima(boxes[shortlist], scores[shortlist], DUPLICATE_OVERLAP)[:count]]] = True
    masks = is_kept.split([len(positions) for _, positions, _ in results])
    return torch.cat(
        [level.gather_windows(positions[mask]) for (level, positions, _), mask in zip(results, masks, strict=True)]
    )


def mine_hard_windows_in_images(
    cascade: Cascade, sources: Iterable[tuple[Tensor, BoxFilter | None]], count: int, priors: ScenePriors | None = None
) -> Tensor:
    """Concatenate `mine_hard_windows` over pairs of an image and its filter: in parallel, or on a GPU in batches."""
    device = cascade.device
    pieces = [torch.empty(0, cascade.layout.granules, dtype=torch.uint8, device=device)]
    if device.type == "cpu":
        pieces += map_parallel(lambda source: mine_hard_windows(cascade, source[0], count, source[1], priors), sources)
        return torch.cat(pieces)
    sources = list(sources)
    frames = (Frame(index, image) for index, (image, _) in enumerate(sources))
    for indices, images in iterate_batches(frames, device, cascade.estimate_bytes_per_pixel()):
        pieces.append(_mine_batch(cascade, images, count, [sources[index][1] for index in indices], priors))
    return torch.cat(pieces)


def _mine_batch(
    cascade: Cascade, images: Tensor, count: int, filters: Sequence[BoxFilter | None], priors: ScenePriors | None
) -> Tensor:
    detections, planes, positions = cascade.scan_mosaic(images, priors, rivals=0)
    candidates = PaddedBoxes.from_detections(detections, len(images))
    for boxes, scores, box_filter in zip(candidates.boxes, candidates.scores, filters, strict=True):
        if box_filter:
            scores.masked_fill_(~box_filter(boxes), -torch.inf)
    shortlist = candidates.scores.argsort(dim=1, descending=True, stable=True)[:, : SHORTLIST_FACTOR * count]
    _, rows = candidates.gather(shortlist).suppress(DUPLICATE_OVERLAP)[:, :count].to_detections()
    return gather_windows(planes, cascade.layout, positions[rows])
