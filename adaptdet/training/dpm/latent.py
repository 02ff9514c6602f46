"""The two searches of a latent SVM, by the detector's scan: each positive's best placement, and hard negatives."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from adaptdet.boxes import clip_boxes, make_person_boxes, set_aspect_ratio, suppress_non_maxima
from adaptdet.detectors.dpm.detector import DPM, DPMSettings
from adaptdet.detectors.dpm.model import Component
from adaptdet.detectors.dpm.plan import WindowRange
from adaptdet.detectors.dpm.search import Search
from adaptdet.features.pyramid import HogLevel
from adaptdet.features.resize import as_planes
from adaptdet.parallel import map_parallel
from adaptdet.progress import track_progress
from adaptdet.training.dpm.patches import PADDING_CELLS
from adaptdet_runtime.geometry import compute_heights, compute_ioa, compute_iou

BATCH_SIZE = 64
MIN_POSITIVE_IOU = 0.75  # Of a placement with its person
MAX_NEGATIVE_IOU = 0.4
MIN_WINDOW_SCALE = 2**-0.2  # Relative to the person's height: one pyramid level down
MIN_NEGATIVE_SCORE = -1.002  # Just outside the SVM's margin
TRUNCATION_PERIOD = 11  # Two batches in this many are truncated.
MINING_LEVELS_PER_OCTAVE = 3
MIN_SECOND_OCTAVE_HEIGHT = 80  # Pixels. Smaller people are always in a scan's first octave.


@dataclass(frozen=True, eq=False)
class LatentPositives:
    """N positives at their best placements."""

    features: Tensor  # (N, D) float16
    sides: Tensor  # (N,) which of the mirrored pair of components each one uses
    regression_inputs: Tensor  # (N, 2P + 3) of the box predictor
    regression_targets: Tensor  # (N, 4)


def find_latent_positives(component: Component, patches: Sequence[Tensor], by_overlap: bool = False) -> LatentPositives:
    """Find the highest-scoring placement that overlaps each person enough. A person who has none is left out.

    Args:
        component: the model to place.
        patches: (N, H, W, 3) uint8 tensors from `crop_person_patches`, one for each size.
        by_overlap: take instead the unmirrored placement of highest IoU, for a component that is not trained yet.
    """
    batches = [batch for size_group in patches for batch in size_group.split(BATCH_SIZE)]
    results = map_parallel(
        lambda index: _place_batch(component, batches[index], index, by_overlap), range(len(batches))
    )
    return LatentPositives(*map(torch.cat, zip(*track_progress(results, "Placing parts", len(batches)), strict=True)))


def _place_batch(component: Component, patches: Tensor, batch_index: int, by_overlap: bool) -> tuple[Tensor, ...]:
    """Return the fields of `LatentPositives` for patches of one size."""
    _, height, width, _ = patches.shape
    device = component.root.device
    person_height = height * (len(component.root) - 2) / (len(component.root) + 2 * PADDING_CELLS)
    person_box = make_person_boxes(torch.tensor([width / 2, height / 2]), torch.tensor(person_height)).to(device)
    settings = DPMSettings(
        min_height=person_height * MIN_WINDOW_SCALE, max_height=person_height / MIN_WINDOW_SCALE, floor=-1e9, patience=0
    )
    patches = _truncate_patches(patches, person_height, batch_index)
    _, truncated_height, truncated_width, _ = patches.shape
    search = _plan_octave_search(component, settings, batch_index, truncated_height, truncated_width)
    central_windows = []
    for windows in search.plan:
        grid = search.pyramid.plan_octave_grids(windows.level % settings.interval)[windows.level // settings.interval]
        row, column = (
            round(side / step / 2 - cell_count / 2)
            for side, step, cell_count in zip((height, width), grid.step, component.root.shape, strict=False)
        )
        central_windows.append(WindowRange(0, windows.level, range(row - 2, row + 3), range(column - 1, column + 2)))

    levels: dict[int, HogLevel] = {}
    (placements,) = replace(search, plan=central_windows).run(as_planes(patches.to(device)), levels)
    overlaps = compute_iou(set_aspect_ratio(placements.compute_root_boxes(component)), person_box)
    if by_overlap:
        scores = overlaps - placements.sides
    else:
        scores = placements.scores.masked_fill(overlaps < MIN_POSITIVE_IOU, -torch.inf)
    best = placements[_find_group_maxima(placements.images, scores)]
    root_boxes, units, regression_inputs = best.compute_regression_inputs(component, truncated_width, truncated_height)
    x1, y1, x2, y2 = best.compute_root_boxes(component)[0].tolist()
    target_box = clip_boxes(set_aspect_ratio(person_box, (x2 - x1) / (y2 - y1)), truncated_width, truncated_height)
    features = best.gather_features(component, levels, settings.interval).half()
    return features, best.sides, regression_inputs, (target_box - root_boxes) / units


def _truncate_patches(patches: Tensor, person_height: float, batch_index: int) -> Tensor:
    """Crop some batches at the people's side or feet, so that the model does not take padding for background."""
    _, height, width, _ = patches.shape
    offset = person_height * (0.16 * (batch_index * 0.618 % 1) - 0.1)
    if batch_index % TRUNCATION_PERIOD == 2:
        return patches[:, :, : round(width / 2 + 0.2 * person_height + offset)]
    if batch_index % TRUNCATION_PERIOD == 5:
        return patches[:, : round(height / 2 + 0.5 * person_height + offset)]
    return patches


def _plan_octave_search(component: Component, settings: DPMSettings, parity: int, height: int, width: int) -> Search:
    """Plan a search of one octave.

    Parts see finer gradients after a scan's first octave, so large people alternate between the first two by `parity`.
    """
    octave = parity % 2 if settings.min_height >= MIN_SECOND_OCTAVE_HEIGHT else 0
    dpm = DPM([component], settings=replace(settings, min_height=settings.min_height / 2**octave))
    search = dpm.plan_search(height, width)
    return replace(
        search, plan=[windows for windows in search.plan if windows.level // settings.interval == octave + 1]
    )


def _find_group_maxima(groups: Tensor, scores: Tensor) -> Tensor:
    """Return the row of the highest score in each group, unless that score is not finite."""
    order = scores.argsort(descending=True, stable=True)
    order = order[groups[order].argsort(stable=True)]
    counts = groups[order].unique_consecutive(return_counts=True)[1]
    best_rows = order[counts.cumsum(0) - counts]
    return best_rows[scores[best_rows].isfinite()]


def mine_hard_negatives(
    component: Component, image: Tensor, people: Tensor, person_height: float, parity: int, max_count: int
) -> Tensor:
    """Find the highest-scoring false positives of an image.

    Args:
        component: the model to scan with.
        image: (H, W, 3) uint8.
        people: (N, 4) labels. A labelled image omits many people, so if there are any, only windows of the wrong size
            on a labelled person are negatives.
        person_height: about the smallest height to scan for, in pixels. One octave is scanned.
        parity: chooses the pyramid octave for large people.
        max_count: the most windows to return.

    Returns:
        (M, D) float16 features.
    """
    settings = DPMSettings(
        min_height=person_height * MIN_WINDOW_SCALE,
        interval=MINING_LEVELS_PER_OCTAVE,
        floor=MIN_NEGATIVE_SCORE,
        patience=30,
    )
    levels: dict[int, HogLevel] = {}
    planes = as_planes(image[None].to(component.root.device))
    (placements,) = _plan_octave_search(component, settings, parity, image.shape[0], image.shape[1]).run(planes, levels)
    if len(people):
        root_boxes = set_aspect_ratio(placements.compute_root_boxes(component))
        placements = placements[_has_wrong_size(root_boxes, set_aspect_ratio(people.to(root_boxes.device)))]
    placements = placements[placements.scores.topk(min(40 * max_count, len(placements))).indices]
    kept_rows = suppress_non_maxima(placements.compute_root_boxes(component), placements.scores, 0.8)[:max_count]
    return placements[kept_rows].gather_features(component, levels, settings.interval).half()


def _has_wrong_size(windows: Tensor, people: Tensor) -> Tensor:
    """(N,) bool: the `windows` that are on one of `people`, but match none of them."""
    height_ratios = compute_heights(windows)[:, None] / compute_heights(people)
    windows = windows[:, None]
    overlaps = compute_iou(windows, people)
    is_inside = (compute_ioa(windows, people) > 0.8) & (windows[..., 1] > people[:, 1] - 0.02 * compute_heights(people))
    is_enclosing = (compute_ioa(people, windows) > 0.9) & (height_ratios < 2.5)
    is_misscaled = (overlaps > 0.2) & (height_ratios.log().abs() > 0.2)
    return (is_inside | is_enclosing | is_misscaled).any(1) & (overlaps < MAX_NEGATIVE_IOU).all(1)
