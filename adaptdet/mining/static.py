"""Separation of people from static false positives, such as statues, by their difference from the background."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from adaptdet.boxes import Detections, suppress_non_maxima
from adaptdet.io.video import Video
from adaptdet.progress import track_progress
from adaptdet.scene.background import Background, compute_foreground_fractions
from adaptdet_runtime.geometry import apply_nms, compute_centres, compute_heights, compute_intersections, compute_iou

MIN_FOREGROUND_FRACTION = 0.12  # Of a person's body. Below it, the box shows the background.
MIN_DISPLACEMENT = 0.4  # Of a moving track, in person heights
MIN_RESIDUAL_FOREGROUND = 0.05  # The foreground fraction that a person who is part of the background still has
MAX_OCCUPANCY = 0.8  # A position that is occupied in a larger fraction of the frames may never have been seen empty.
SAMPLED_FRAMES = 21
SAME_POSITION_IOU = 0.6  # The IoU above which two boxes are at the same position
MIN_PERSISTENCE = 0.6  # A fraction of the frames
MIN_STATIC_SECONDS = 2.0  # For a shorter time, a real person may be static too.


def iterate_frames_with_boxes(video: Video, boxes: Detections, description: str) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the image of each frame that has `boxes`, with their rows, under a progress bar named `description`."""
    rows_by_frame = dict(boxes.group_by_frame())
    for number, image in track_progress(video.select(rows_by_frame), description):
        yield image, rows_by_frame[number]


def find_static_detections(video: Video, tracks: Detections, background: Background) -> Tensor:
    """Find the boxes that show only the background, and every box of a static track that mostly does.

    Args:
        video: the frames of `tracks`.
        tracks: N tracked boxes.
        background: learned with the pixels of `tracks` left out.

    Returns:
        (N,) bool.
    """
    fractions = torch.zeros(len(tracks))
    is_isolated = torch.zeros(len(tracks), dtype=torch.bool)
    for image, rows in iterate_frames_with_boxes(video, tracks, "Finding static false positives"):
        boxes = tracks.boxes[rows]
        fractions[rows] = _measure_foreground(image, boxes, background)
        is_isolated[rows] = (compute_intersections(boxes[:, None], boxes) > 0).sum(1) == 1
    is_static = fractions < MIN_FOREGROUND_FRACTION
    for _, rows in tracks.group_by_track():
        # A person who passes a statue adds foreground to its box.
        measured_rows = rows[is_isolated[rows]] if is_isolated[rows].any() else rows
        is_stationary = _compute_displacement(tracks.boxes[rows]) < MIN_DISPLACEMENT
        if is_stationary and fractions[measured_rows].median() < MIN_FOREGROUND_FRACTION:
            is_static[rows] = True
    return is_static


def find_people_in_background(
    video: Video, tracks: Detections, is_static: Tensor, is_confirmed: Tensor, background: Background
) -> Tensor:
    """Find the positions of people who may have been static for long enough to be part of `background`.

    Unlike a statue, such a person seldom matches the background: people sway, and differ from it once they leave.

    Args:
        video: the frames of `tracks`.
        tracks: N tracked boxes.
        is_static: (N,) from `find_static_detections`.
        is_confirmed: (N,) bool: the boxes that a detection confirms.
        background: as for `find_static_detections`.

    Returns:
        (M, 4) boxes.
    """
    frames = video.spread(SAMPLED_FRAMES)
    occupied_counts = torch.zeros(len(tracks))
    for number in frames.numbers:
        occupied_counts += (compute_iou(tracks.boxes[:, None], tracks.boxes[tracks.frames == number]) > 0.4).any(1)
    boxes = tracks.boxes[is_confirmed & (is_static | (occupied_counts / len(frames) > MAX_OCCUPANCY))]
    boxes = boxes[suppress_non_maxima(boxes, torch.ones(len(boxes)), 0.8)]
    if not len(boxes):
        return boxes
    fractions = torch.stack([_measure_foreground(image, boxes, background) for _, image in frames])
    return boxes[fractions.median(0).values > MIN_RESIDUAL_FOREGROUND]


def find_persistent_boxes(
    detections: Detections, frame_count: int, min_fraction: float = MIN_PERSISTENCE
) -> Detections:
    """Find the positions that have a detection in at least `min_fraction` of `frame_count` frames.

    Returns:
        One box per position, with the median corners and score of its detections.
    """
    persistent = []
    for row in apply_nms(detections.boxes.numpy(), detections.scores.numpy(), SAME_POSITION_IOU - 0.2).tolist():
        cluster = detections[compute_iou(detections.boxes[row], detections.boxes) > SAME_POSITION_IOU]
        if len(cluster.frames.unique()) >= min_fraction * frame_count:
            median_box = cluster.boxes.median(0).values
            persistent.append(replace(detections[row], boxes=median_box[None], scores=cluster.scores.median()[None]))
    return Detections.cat(persistent)


def _measure_foreground(image: Tensor, boxes: Tensor, background: Background) -> Tensor:
    return compute_foreground_fractions(background.compute_coarse_foreground(image), boxes, len(image)).cpu()


def _compute_displacement(boxes: Tensor) -> float:
    """The distance between the 5% and 95% quantiles of one track's centres, in person heights."""
    low, high = compute_centres(boxes).quantile(torch.tensor([0.05, 0.95]), 0)
    return float((high - low).norm() / compute_heights(boxes).median())
