"""The paths and schedules of the drawn pedestrians."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from adaptdet.demo.camera import PinholeCamera
from adaptdet.demo.pedestrian import Pedestrian
from adaptdet.demo.sprites import Sprite

STRIDE_LENGTH = 1.35  # Metres in two steps
EDGE_MARGIN = 0.6  # Metres beyond the image's edge at which a walk starts and ends


@dataclass(frozen=True, eq=False)
class Walker:
    """A pedestrian who crosses the scene in a straight line."""

    pedestrian: Pedestrian
    start: tuple[float, float]
    end: tuple[float, float]
    speed: float  # Metres a second
    start_time: float  # Seconds
    stop_distance: float = math.inf  # Metres

    @property
    def end_time(self) -> float:
        length = math.dist(self.start, self.end)
        return self.start_time + length / self.speed if self.stop_distance >= length else math.inf

    def get_position(self, time: float) -> tuple[float, float]:
        """Return the lateral position and the depth, in metres, at `time` seconds."""
        fraction = min(self._compute_distance(time), self.stop_distance) / math.dist(self.start, self.end)
        lateral, depth = (first + fraction * (last - first) for first, last in zip(self.start, self.end, strict=True))
        return lateral, depth

    def draw(self, camera: PinholeCamera, time: float) -> Sprite:
        """Render the pedestrian at `time` seconds."""
        lateral, depth = self.get_position(time)
        distance = self._compute_distance(time)
        heading = math.atan2(self.end[1] - self.start[1], self.end[0] - self.start[0])
        swing = min(1.0, max(0.0, (self.stop_distance - distance) / 0.4))
        phase = 2 * math.pi * distance / STRIDE_LENGTH
        return self.pedestrian.draw(camera.project(lateral, depth), camera.get_scale(depth), heading, phase, swing)

    def _compute_distance(self, time: float) -> float:
        return self.speed * (time - self.start_time)


def make_walker_sequence(
    camera: PinholeCamera, seconds: float, rng: np.random.Generator, is_stopping: bool
) -> Iterator[Walker]:
    """Yield walkers so that one is always in view. With `is_stopping`, yield one who walks in and stays."""
    walker = _sample_walker(camera, rng)
    if is_stopping:
        yield replace(
            walker,
            stop_distance=min(0.3 * seconds * walker.speed + EDGE_MARGIN, math.dist(walker.start, walker.end) / 2),
        )
        return
    walker = replace(walker, start_time=-rng.uniform(0.1, 0.7) * walker.end_time)
    while walker.start_time < seconds:
        yield walker
        walker = replace(_sample_walker(camera, rng), start_time=walker.end_time)


def _sample_walker(camera: PinholeCamera, rng: np.random.Generator) -> Walker:
    first = 1 / rng.uniform(1 / camera.farthest, 1 / camera.nearest)
    last = float(np.clip(first + rng.normal(0, 5), camera.nearest, camera.farthest))
    side = float(rng.choice([-1, 1]))
    start, end = (
        (sign * (camera.get_half_width(depth) + EDGE_MARGIN), depth) for sign, depth in ((side, first), (-side, last))
    )
    return Walker(Pedestrian.sample(rng), start, end, speed=rng.uniform(0.9, 1.5), start_time=0.0)
