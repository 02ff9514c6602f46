"""The background of the drawn scene: paving in perspective, shop fronts and static objects."""

import math
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image, ImageFilter

from adaptdet.demo.camera import ADULT_HEIGHT, FOCAL_LENGTH, PinholeCamera
from adaptdet.demo.pedestrian import TOP_COLOURS, Pedestrian
from adaptdet.demo.sprites import Canvas, Sprite, scale_colour

WALL_COLOURS = ((176, 132, 106), (196, 186, 164), (142, 148, 152), (164, 110, 92), (186, 170, 132))
SLAB_SIZE = 0.9  # Metres
IRON_COLOUR = (52, 58, 62)


@dataclass(frozen=True, eq=False)
class StaticObject:
    """Something that stands still in the square, such as the statue."""

    sprite: Sprite
    depth: float
    box: tuple[float, float, float, float]  # What it hides, in pixels


def draw_background(camera: PinholeCamera, rng: np.random.Generator) -> Image.Image:
    """Render the scene without people or static objects."""
    image = _draw_paving(camera, rng)
    fronts = _draw_shop_fronts(camera, rng)
    image.paste(fronts.image, (fronts.left, fronts.top), fronts.image)
    noise = sum(_make_noise_map(camera, size, rng) * strength for size, strength in ((90, 0.07), (14, 0.03), (3, 0.03)))
    noisy_image = np.asarray(image.filter(ImageFilter.GaussianBlur(0.4))) * (1 + np.asarray(noise))[..., None]
    return Image.fromarray(noisy_image.clip(0, 255).astype(np.uint8))


def make_static_objects(camera: PinholeCamera, count: int, rng: np.random.Generator) -> list[StaticObject]:
    """Create `count` objects across the scene: a statue, a post box, a lamp and a shrub, repeated in that order."""
    renderers = (_draw_statue, _draw_post_box, _draw_lamp, _draw_shrub)
    objects = []
    for index, slot in enumerate(rng.permutation(count)):
        depth = camera.farthest - (camera.farthest - camera.nearest) * rng.uniform(0.1, 0.7)
        foot = camera.project(
            camera.get_half_width(depth) * (1.7 * (slot + rng.uniform(0.3, 0.7)) / count - 0.85), depth
        )
        sprite, half_width, height = renderers[index % len(renderers)](foot, camera.get_scale(depth), rng)
        half_width *= camera.get_scale(depth)
        height *= camera.get_scale(depth)
        objects.append(
            StaticObject(sprite, depth, (foot[0] - half_width, foot[1] - height, foot[0] + half_width, foot[1]))
        )
    return objects


SizedSprite = tuple[Sprite, float, float]  # With its half-width and height in metres


def _draw_statue(foot: tuple[float, float], scale: float, rng: np.random.Generator) -> SizedSprite:
    bronze = (138, 160, 148)
    statue = replace(Pedestrian.sample(rng), top=bronze, bottom=bronze, skin=bronze, hair=bronze, bag=None, hem=0.85)
    return statue.draw(foot, scale, -math.pi / 2, 0, 0), 0.25, ADULT_HEIGHT


def _draw_post_box(foot: tuple[float, float], scale: float, rng: np.random.Generator) -> SizedSprite:
    canvas = Canvas(foot, scale, 1.0, 1.8)
    paint = TOP_COLOURS[rng.integers(3)]
    canvas.draw_shadow(0.35)
    for side in (-0.12, 0.12):
        canvas.draw_limb([(side, 0.05), (side, 0.9)], [0.05, 0.06], IRON_COLOUR)
    canvas.draw_limb([(0, 0.95), (0, 1.27)], [0.22, 0.23], paint)
    canvas.draw_rectangle(-0.13, 1.2, 0.13, 1.25, IRON_COLOUR)
    return canvas.to_sprite(), 0.2, 1.5


def _draw_lamp(foot: tuple[float, float], scale: float, rng: np.random.Generator) -> SizedSprite:
    canvas = Canvas(foot, scale, 1.0, 2.8)
    height = rng.uniform(2.2, 2.5)
    canvas.draw_shadow(0.25)
    canvas.draw_limb([(0, 0.1), (0, 0.7), (0, 0.85), (0, height)], [0.11, 0.09, 0.05, 0.04], IRON_COLOUR)
    canvas.draw_limb([(0, height), (0, height + 0.05)], [0.15, 0.15], (236, 230, 204))
    return canvas.to_sprite(), 0.07, height


def _draw_shrub(foot: tuple[float, float], scale: float, rng: np.random.Generator) -> SizedSprite:
    canvas = Canvas(foot, scale, 1.2, 1.9)
    canvas.draw_shadow(0.4)
    canvas.draw_polygon([(-0.17, 0), (0.17, 0), (0.24, 0.45), (-0.24, 0.45)], (140, 86, 62))
    for up, across, brightness in rng.random((160, 3)):
        spread = 0.5 * math.sqrt(1 - up**2)
        canvas.draw_ellipse(
            (spread * (across - 0.5), 0.52 + 1.15 * up),
            0.06,
            0.07,
            scale_colour((58, 94, 52), 0.9 + 0.5 * (brightness - across)),
        )
    return canvas.to_sprite(), 0.25, 1.6


def _draw_paving(camera: PinholeCamera, rng: np.random.Generator) -> Image.Image:
    """Drawn at twice the size, so that far joints blur instead of flickering."""
    rows, columns = np.ogrid[: 2 * camera.height, : 2 * camera.width]
    scale = np.maximum(rows / 2 - camera.horizon, 1) / camera.elevation
    course, along = np.divmod(FOCAL_LENGTH / scale / SLAB_SIZE, 1)
    slab, across = np.divmod((columns - camera.width) / 2 / scale / SLAB_SIZE + course / 2, 1)
    tones = rng.normal(1, 0.045, (64, 64, 1)) * rng.normal((150, 146, 138), 1.5, (64, 64, 3))
    tones[rng.random(64) < 0.15] *= (0.8, 0.73, 0.7)
    colours = (
        tones[course.astype(int) % 64, slab.astype(int) % 64]
        * np.where((along < 0.06) | (across < 0.03), 0.76, 1)[..., None]
    )
    return Image.fromarray(colours.clip(0, 255).astype(np.uint8)).reduce(2)


def _draw_shop_fronts(camera: PinholeCamera, rng: np.random.Generator) -> Sprite:
    depth = 1.08 * camera.farthest
    foot = camera.project(0, depth)
    scale = camera.get_scale(depth)
    half_width = camera.get_half_width(depth) + 0.5
    height = foot[1] / scale + 0.1
    canvas = Canvas(foot, scale, 2 * half_width, height)
    left = -half_width
    while left < half_width:
        right = left + rng.uniform(3, 4.5)
        wall = WALL_COLOURS[rng.integers(len(WALL_COLOURS))]
        canvas.draw_rectangle(left, 0, right, height, wall)
        canvas.draw_rectangle(left, 0, right, 0.3, scale_colour(wall, 0.7))
        canvas.draw_rectangle(left + 0.2, 2.45, right - 0.2, 2.85, TOP_COLOURS[rng.integers(len(TOP_COLOURS))])
        canvas.draw_limb([(left, 0), (left, height)], [0.06, 0.06], scale_colour(wall, 0.6))
        _draw_window(canvas, left + 0.35, 0.02, left + 1.15, 2.15, rng)
        _draw_window(canvas, left + 1.5, 0.6, right - 0.35, 2.15, rng)
        for sill in np.arange(3.3, height, 2.2):
            for edge in np.arange(left + 0.4, right - 1, 1.3):
                _draw_window(canvas, float(edge), float(sill), float(edge) + 0.8, float(sill) + 1.3, rng)
        left = right
    return canvas.to_sprite()


def _draw_window(
    canvas: Canvas, left: float, bottom: float, right: float, top: float, rng: np.random.Generator
) -> None:
    canvas.draw_rectangle(left - 0.07, bottom - 0.02, right + 0.07, top + 0.07, (214, 210, 200))
    canvas.draw_rectangle(left, bottom, right, top, scale_colour((78, 92, 104), rng.uniform(0.7, 1.4)))
    for x in rng.uniform(left + 0.15, right - 0.15, int(2 * (right - left))):
        colour = scale_colour(TOP_COLOURS[rng.integers(len(TOP_COLOURS))], 0.8)
        canvas.draw_limb([(x, bottom + 0.15), (x, rng.uniform(bottom + 0.2, top - 0.4))], [0.12, 0.09], colour)


def _make_noise_map(camera: PinholeCamera, size: int, rng: np.random.Generator) -> np.ndarray:
    coarse = rng.standard_normal((camera.height // size + 2, camera.width // size + 2), np.float32)
    return np.asarray(Image.fromarray(coarse).resize((camera.width, camera.height), Image.Resampling.BICUBIC))
