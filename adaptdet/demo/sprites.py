"""Anti-aliased sprites, drawn in metres relative to a ground point."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from PIL import Image, ImageChops, ImageDraw

Colour = tuple[int, int, int]
Point = tuple[float, float]  # Metres to the right, and up
SUPERSAMPLING = 3


class Sprite(NamedTuple):
    """An RGBA image, and the position of its top left corner in the frame."""

    image: Image.Image  # RGBA
    left: int
    top: int


def scale_colour(colour: Sequence[float], factor: float) -> Colour:
    """Multiply the brightness of a colour by `factor`."""
    red, green, blue = (min(255, round(channel * factor)) for channel in colour)
    return red, green, blue


class Canvas:
    """A canvas `width` by `height` metres whose lower middle is at the pixel `foot`."""

    def __init__(self, foot: tuple[float, float], scale: float, width: float, height: float) -> None:
        self._left = math.floor(foot[0] - width / 2 * scale)
        self._top = math.floor(foot[1] - height * scale)
        size = math.ceil(width * scale) + 1, math.ceil((height + 0.2) * scale) + 1
        self._origin = (foot[0] - self._left) * SUPERSAMPLING, (foot[1] - self._top) * SUPERSAMPLING
        self._scale = scale * SUPERSAMPLING
        self._image = Image.new("RGBA", (size[0] * SUPERSAMPLING, size[1] * SUPERSAMPLING))
        self._draw = ImageDraw.Draw(self._image)

    def _to_pixel(self, point: Point) -> tuple[float, float]:
        return self._origin[0] + point[0] * self._scale, self._origin[1] - point[1] * self._scale

    def draw_polygon(self, points: Sequence[Point], colour: Colour) -> None:
        """Fill the shape with these corners."""
        self._draw.polygon([self._to_pixel(point) for point in points], colour)

    def draw_rectangle(self, left: float, bottom: float, right: float, top: float, colour: Colour) -> None:
        """Fill an upright rectangle."""
        self.draw_polygon([(left, bottom), (right, bottom), (right, top), (left, top)], colour)

    def draw_ellipse(self, centre: Point, radius_x: float, radius_y: float, colour: tuple[int, ...]) -> None:
        """Fill an ellipse with these half-axes."""
        x, y = centre
        self._draw.ellipse(
            [self._to_pixel((x - radius_x, y + radius_y)), self._to_pixel((x + radius_x, y - radius_y))], colour
        )

    def draw_shadow(self, radius: float) -> None:
        """Add a soft patch on the ground."""
        self.draw_ellipse((0.05, 0), radius, 0.07, (10, 12, 20, 55))

    def draw_limb(self, joints: Sequence[Point], radii: Sequence[float], colour: Colour) -> None:
        """Draw a tapering tube through the joints, lit from the left."""
        for factor, thickness in ((0.78, 1.0), (1.05, 0.6)):
            shaded_colour = scale_colour(colour, factor)
            discs = [(x - 0.6 * r * (1 - thickness), y, r * thickness) for (x, y), r in zip(joints, radii, strict=True)]
            for x, y, r in discs:
                self.draw_ellipse((x, y), r, r, shaded_colour)
            for (x, y, r), (u, v, s) in pairwise(discs):
                length = max(math.hypot(u - x, v - y), 1e-6)
                a = (y - v) / length
                b = (u - x) / length
                self.draw_polygon(
                    [(x + a * r, y + b * r), (u + a * s, v + b * s), (u - a * s, v - b * s), (x - a * r, y - b * r)],
                    shaded_colour,
                )

    def to_sprite(self, texture: Image.Image | None = None) -> Sprite:
        """Return the sprite, multiplied by the RGBA `texture` if there is one."""
        image = self._image.reduce(SUPERSAMPLING)
        if texture is not None:
            image = ImageChops.multiply(image, texture.resize(image.size, Image.Resampling.BILINEAR))
        return Sprite(image, self._left, self._top)
