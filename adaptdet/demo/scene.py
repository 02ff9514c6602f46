"""The synthetic scene as a video, with exact labels."""

import hashlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from adaptdet.boxes import Detections, clip_boxes, make_person_boxes, set_aspect_ratio
from adaptdet.demo.camera import PinholeCamera
from adaptdet.demo.scenery import StaticObject, draw_background, make_static_objects
from adaptdet.demo.walkers import Walker, make_walker_sequence
from adaptdet.io.video import Video
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.geometry import compute_centres, compute_ioa

PAN_RANGE = 0.4  # Frame widths
PAN_PERIOD = 12.0  # Seconds
DUSK_GAINS = (0.42, 0.38, 0.48)  # Of red, green and blue in the last frame
NOISE_SIGMA = 2.5  # Grey levels
NOISE_SHIFTS = 4096  # Each frame reads one noise buffer at another of these offsets.
BODY_ASPECT = 0.28  # Of the part of a person's box that hides what is behind it.


class DemoScene(NamedTuple):
    """A drawn video with its exact labels."""

    video: Video
    people: Detections  # Head to foot, with track numbers, for everyone who is at least partly in the frame
    visibility: Tensor  # (N,) the fraction of each body that is in the frame and not behind someone or something


@dataclass(frozen=True, eq=False)
class _SceneRenderer:
    camera: PinholeCamera
    background: Image.Image
    static_objects: list[StaticObject]
    walkers: list[Walker]
    noise: np.ndarray
    width: int
    fps: float
    fade: float  # The fraction of the fade to dusk that each frame adds

    def draw(self, number: int) -> Tensor:
        time = number / self.fps
        left = self._compute_pan_offset(number)
        image = self.background.crop((left, 0, left + self.width, self.camera.height))
        layers = [
            (walker.get_position(time)[1], walker.draw(self.camera, time))
            for _, walker in self._find_active_walkers(time)
        ]
        layers += [(static_object.depth, static_object.sprite) for static_object in self.static_objects]
        for _, sprite in sorted(layers, key=lambda layer: -layer[0]):
            image.paste(sprite.image, (sprite.left - left, sprite.top), sprite.image)
        if self.fade:
            image = image.point(
                [round(level * gain ** (self.fade * number)) for gain in DUSK_GAINS for level in range(256)]
            )
        pixels = np.asarray(image)
        noise = self.noise[number * 997 % NOISE_SHIFTS :][: pixels.size].reshape(pixels.shape)
        return torch.from_numpy(pixels + noise).clamp_(0, 255).byte()

    def make_labels(self, number: int) -> tuple[Detections, Tensor]:
        time = number / self.fps
        camera = self.camera
        active_walkers = self._find_active_walkers(time)
        positions = [walker.get_position(time) for _, walker in active_walkers]
        feet = torch.tensor([camera.project(*position) for position in positions]).view(-1, 2)
        pixel_heights = torch.tensor(
            [
                walker.pedestrian.height * camera.get_scale(depth)
                for (_, walker), (_, depth) in zip(active_walkers, positions, strict=True)
            ]
        )
        boxes = make_person_boxes(feet - pixel_heights[:, None] * torch.tensor([0, 0.5]), pixel_heights)
        shift = self._compute_pan_offset(number) * torch.tensor([1, 0, 1, 0])
        object_boxes = torch.tensor([static_object.box for static_object in self.static_objects]).view(-1, 4)
        visibility = self._compute_visibility(set_aspect_ratio(boxes, BODY_ASPECT) - shift, object_boxes - shift)
        tracks = torch.tensor([track for track, _ in active_walkers], dtype=torch.int64)
        people = Detections(boxes - shift, torch.ones(len(boxes)), torch.full_like(tracks, number), tracks)
        in_frame = compute_ioa(people.boxes, clip_boxes(people.boxes, self.width, camera.height)) > 0
        return people[in_frame], visibility[in_frame]

    def _compute_visibility(self, bodies: Tensor, object_boxes: Tensor) -> Tensor:
        """Sample a grid of points on each body. A box whose lower edge is lower in the image is in front."""
        grid = torch.cartesian_prod(torch.linspace(-0.45, 0.45, 10), torch.linspace(-0.45, 0.45, 10))
        points = compute_centres(bodies)[:, None] + grid * (bodies[:, None, 2:] - bodies[:, None, :2])
        others = torch.cat([bodies, object_boxes])
        is_inside = ((points[:, :, None] > others[:, :2]) & (points[:, :, None] < others[:, 2:])).all(3)
        is_occluded = (is_inside & (others[:, 3] > bodies[:, None, 3:])).any(2)
        in_frame = ((points >= 0) & (points < torch.tensor([self.width, self.camera.height]))).all(2)
        return (in_frame & ~is_occluded).float().mean(1)

    def _find_active_walkers(self, time: float) -> list[tuple[int, Walker]]:
        return [
            (track, walker) for track, walker in enumerate(self.walkers) if walker.start_time <= time < walker.end_time
        ]

    def _compute_pan_offset(self, number: int) -> int:
        return round(
            (self.camera.width - self.width) * (1 + math.sin(2 * math.pi * number / self.fps / PAN_PERIOD)) / 2
        )


def make_demo_scene(
    seed: int = 0,
    seconds: float = 15.0,
    *,
    fps: float = 10.0,
    size: tuple[int, int] = (480, 360),
    heights: tuple[float, float] = (56, 135),
    people: int = 7,
    fixture_count: int = 4,
    panning: bool = False,
    fading: bool = False,
    someone_stops: bool = False,
) -> DemoScene:
    """A synthetic square with about `people` walkers in view. The same arguments always give the same frames.

    `heights` are those of the farthest and nearest adults, in pixels. The first static object is a statue of a person.
    With `someone_stops`, track 0 walks in and then stands still to the end.
    """
    arguments = repr(sorted(locals().items()))
    width, height = size
    min_height, max_height = heights
    if not (0 < seconds < math.inf and 0 < fps < math.inf and round(seconds * fps) >= 1):
        raise InputError(f"The synthetic scene needs at least one frame, but was given {seconds} s at {fps} a second.")
    if not (8 <= min_height < max_height <= 0.9 * height and min_height <= 0.6 * height and width >= min_height):
        raise InputError(
            f"People from {min_height} to {max_height} px do not fit a synthetic scene of {width}x{height}."
        )
    if min(seed, people, fixture_count) < 0:
        raise InputError(f"seed, people and fixture_count must be 0 or more, not {seed}, {people} and {fixture_count}.")
    length = round(seconds * fps)
    camera = PinholeCamera.from_height_range(round(width * (1 + PAN_RANGE * panning)), height, min_height, max_height)
    scenery_rng, object_rng, noise_rng, *lanes = np.random.default_rng(seed).spawn(3 + people)
    renderer = _SceneRenderer(
        camera,
        draw_background(camera, scenery_rng),
        make_static_objects(camera, fixture_count, object_rng),
        [
            walker
            for lane, rng in enumerate(lanes)
            for walker in make_walker_sequence(camera, seconds, rng, someone_stops and lane == 0)
        ],
        noise=noise_rng.normal(0, NOISE_SIGMA, width * height * 3 + NOISE_SHIFTS).round().astype(np.int16),
        width=width,
        fps=fps,
        fade=fading / max(length - 1, 1),
    )
    labels, visibility = zip(*map(renderer.make_labels, range(length)), strict=True)
    video = Video.from_function(renderer.draw, length, fps, "synthetic demo", _compute_identity(arguments))
    return DemoScene(video, Detections.cat(labels), torch.cat(visibility))


def small_scene(seed: int = 0, seconds: float = 4.0, **options: Any) -> DemoScene:
    """A quarter of the pixels, with three walkers and the statue: for tests. It takes `make_demo_scene`'s options."""
    defaults: dict[str, Any] = {"size": (240, 180), "heights": (58, 90), "people": 3, "fixture_count": 1}
    return make_demo_scene(seed, seconds, **defaults | options)


def _compute_identity(arguments: str) -> str:
    """Hash the arguments and the drawing code, so that cached detections of other frames are not reused."""
    code = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(code + arguments.encode()).hexdigest()
