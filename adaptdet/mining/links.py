"""Candidate links between detections, and their costs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from adaptdet.boxes import Detections
from adaptdet.io.video import Video
from adaptdet.mining.flow import Links
from adaptdet_runtime.geometry import compute_centres, compute_heights, compute_iou

MIN_LINK_IOU = 0.5
# Standard deviations of x and y in person heights, and of the natural logarithm of the height.
MEASUREMENT_STD = (0.055, 0.055, 0.09)  # Between two boxes of one person
PRIOR_VELOCITY_STD = (0.7, 0.35, 0.15)  # Per second. People walk at about 0.8 of their height per second.
VELOCITY_STD = (0.2, 0.15, 0.08)  # Per second, where the velocity has been estimated
MAX_SQUARED_DISTANCE = 14.0  # The gate on the squared Mahalanobis distance
TIMESTAMP_TOLERANCE = 0.05  # Of a frame interval. Timestamps are rounded, often to the millisecond.
MAX_LINKS = 16  # From one detection


@dataclass(frozen=True, eq=False)
class Clock:
    """The mapping from frame numbers to time."""

    fps: float  # The nominal frame rate
    stride: int = 1  # Frames from one scanned frame to the next
    cuts: Sequence[int] = ()  # No track continues into these frames.
    times: Tensor | None = None  # Every frame's timestamp in seconds. None spaces them evenly.

    @classmethod
    def of(cls, video: Video) -> "Clock":
        """Make the clock of the video's selected frames."""
        steps = torch.tensor(list(video.numbers)).diff()
        return cls(video.fps, int(steps.median()) if len(steps) else 1, video.cuts, torch.from_numpy(video.times))

    @property
    def frame_interval(self) -> float:
        """The nominal seconds between scanned frames."""
        return self.stride / self.fps

    def to_seconds(self, frames: Tensor) -> Tensor:
        """Return the float64 timestamps of these frame numbers."""
        return frames.double() / self.fps if self.times is None else self.times[frames.cpu()].to(frames.device)

    def to_relative_seconds(self, frames: Tensor) -> Tensor:
        """Return the float32 seconds from `frames[0]` to each of `frames`."""
        return (self.to_seconds(frames) - self.to_seconds(frames[:1])).float()

    def get_frame_durations(self, frames: Tensor) -> Tensor:
        """Return each frame's duration in seconds. It differs from `frame_interval` where the frame rate varies."""
        if self.times is None or len(self.times) < 3:
            return torch.full_like(frames, self.frame_interval, dtype=torch.float32)
        interior_frames = frames.clamp(1, len(self.times) - 2)
        previous, current, following = (self.to_seconds(interior_frames + step) for step in (-1, 0, 1))
        return self.stride * (following - current).minimum(current - previous).float()


def boxes_to_states(boxes: Tensor) -> Tensor:
    """Convert (..., 4) boxes to (..., 3) states: the centre's x and y, and the logarithm of the height."""
    return torch.cat([compute_centres(boxes), compute_heights(boxes).clamp(min=1).log()[..., None]], -1)


def link_by_overlap(detections: Detections, clock: Clock) -> Links:
    """Link overlapping boxes of consecutive frames at no cost, since the paper's Eq. 8 has no transition cost."""

    def compute_costs(earlier: Tensor, later: Tensor) -> Tensor:
        overlaps = compute_iou(detections.boxes[earlier, None], detections.boxes[later])
        return torch.where(overlaps >= MIN_LINK_IOU, 0.0, torch.inf)

    return _find_links(detections, clock, 0.0, compute_costs)


def link_by_motion(
    detections: Detections, clock: Clock, velocities: Tensor | None, max_gap: float, misfit_cost: float, gap_cost: float
) -> Links:
    """Link detections at a cost that grows with the error of a constant-velocity prediction from each end.

    Args:
        detections: N boxes.
        clock: of their frames.
        velocities: (N, 3) the derivative of `boxes_to_states` per second, NaN where it is unknown; None if all are.
        max_gap: the longest time, in seconds, for which a person may go undetected.
        misfit_cost: the cost per second of a squared Mahalanobis distance of 1.
        gap_cost: the cost per second undetected.
    """
    states = boxes_to_states(detections.boxes)
    heights = compute_heights(detections.boxes).clamp(min=1)
    units = torch.stack([heights, heights, torch.ones_like(heights)], 1)
    velocities = torch.full_like(states, torch.nan) if velocities is None else velocities
    velocity_stds = units * units.new_tensor(PRIOR_VELOCITY_STD).where(
        velocities.isnan(), units.new_tensor(VELOCITY_STD)
    )
    measurement_stds = units * units.new_tensor(MEASUREMENT_STD)
    known_velocities = velocities.nan_to_num()
    times = clock.to_seconds(detections.frames)
    durations = clock.get_frame_durations(detections.frames)

    def compute_costs(earlier: Tensor, later: Tensor) -> Tensor:
        elapsed = (times[later] - times[earlier[0]])[:, None].float()
        displacements = states[later] - states[earlier, None]
        forward_errors, backward_errors = (
            (displacements - known_velocities[rows] * elapsed) ** 2
            / (measurement_stds[rows] ** 2 + (velocity_stds[rows] * elapsed) ** 2)
            for rows in (earlier[:, None], later)
        )
        squared_distances = (forward_errors + backward_errors).sum(2) / 2
        gaps = (elapsed[:, 0] - durations[earlier[0]]).relu()
        # The distance is weighted by the link's duration, or else skipping frames would avoid its cost.
        costs = misfit_cost * squared_distances * (durations[earlier[0]] + gaps / 2) + gap_cost * gaps
        return torch.where(squared_distances < MAX_SQUARED_DISTANCE, costs, torch.inf)

    return _find_links(detections, clock, max_gap, compute_costs)


def _find_links(
    detections: Detections, clock: Clock, max_gap: float, compute_costs: Callable[[Tensor, Tensor], Tensor]
) -> Links:
    """Keep the `MAX_LINKS` lowest finite costs of each detection.

    `compute_costs` takes the (M,) rows of one frame, and the (K,) rows of the next frame and of those up to `max_gap`
    seconds after that. It returns (M, K) costs.
    """
    frames, order = detections.frames.sort(stable=True)
    times = clock.to_seconds(frames)
    horizons = times + clock.get_frame_durations(frames) * (1 + TIMESTAMP_TOLERANCE / clock.stride) + max_gap
    stops = torch.searchsorted(times, horizons, right=True)
    frame_links = [(order[:0], order[:0], detections.scores[:0])]
    start = 0
    for frame, rows in detections.group_by_frame():
        start += len(rows)
        cut = min((number for number in clock.cuts if number > frame), default=None)
        stop = min(int(stops[start - 1]), len(frames) if cut is None else int(torch.searchsorted(frames, cut)))
        if start < stop:
            costs, columns = compute_costs(rows, order[start:stop]).topk(min(MAX_LINKS, stop - start), largest=False)
            indices, ranks = costs.isfinite().nonzero().unbind(1)
            frame_links.append((rows[indices], order[start + columns[indices, ranks]], costs[indices, ranks]))
    return Links(*map(torch.cat, zip(*frame_links, strict=True)))
