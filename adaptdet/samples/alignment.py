"""Selection of the tracking responses that are aligned with their person (boosted adaptation, Eq. 2 and 3)."""

from dataclasses import replace

import torch
from torch import Tensor

from adaptdet.boxes import Detections, make_person_boxes
from adaptdet.features.crops import Window
from adaptdet.io.video import Video
from adaptdet.mining.links import Clock
from adaptdet.mining.smoothing import fit_local_line
from adaptdet.samples.patches import crop_patches
from adaptdet_runtime.geometry import compute_centres, compute_heights

BODY_WINDOW = Window(height=32, width=12, person_height=32)
MIN_PIXEL_STD = 6.0  # Grey levels. Without it, a constant pixel would outweigh all the others.
POSITION_BANDWIDTH = 0.2  # Seconds
HEIGHT_BANDWIDTH = 0.8  # Seconds


def compute_alignment_scores(patches: Tensor) -> Tensor:
    """Compute the (N,) Phi of Eq. 2 for one track's (N, H, W, 3) `patches`, by a Gaussian per pixel and channel."""
    pixels = patches.float().flatten(1)
    variance, mean = torch.var_mean(pixels, 0, correction=0)
    variance = variance + MIN_PIXEL_STD**2
    return ((-((pixels - mean) ** 2) / variance / 2).exp() / (2 * torch.pi * variance).sqrt()).sum(1)


def select_aligned(video: Video, responses: Detections, eta: float = 1.0) -> Tensor:
    """Find the `responses` whose alignment score is above `eta` times their track's mean (Eq. 3), as (N,) bool."""
    patches = crop_patches(video, responses, BODY_WINDOW)
    is_aligned = torch.zeros(len(responses), dtype=torch.bool)
    for _, rows in responses.group_by_track():
        scores = compute_alignment_scores(patches[rows])
        is_aligned[rows] = scores > eta * scores.mean()
    return is_aligned


def smooth_tracks(tracks: Detections, clock: Clock) -> Detections:
    """Remove the detector's jitter by local linear regression, weighted by the tracks' scores."""
    smoothed_boxes = tracks.boxes.clone()
    for _, rows in tracks.group_by_track():
        times = clock.to_seconds(tracks.frames[rows])
        boxes = tracks.boxes[rows]
        weights = tracks.scores[rows].clamp(min=1e-3)
        centres, _ = fit_local_line(times, compute_centres(boxes), POSITION_BANDWIDTH, weights)
        log_heights, _ = fit_local_line(times, compute_heights(boxes).log()[:, None], HEIGHT_BANDWIDTH, weights)
        smoothed_boxes[rows] = make_person_boxes(centres, log_heights[:, 0].exp()).float()
    return replace(tracks, boxes=smoothed_boxes)
