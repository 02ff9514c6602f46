"""An articulated pedestrian: clothes, and the pose at each phase of the stride."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from adaptdet.demo.camera import ADULT_HEIGHT
from adaptdet.demo.sprites import Canvas, Colour, Point, Sprite, scale_colour

TOP_COLOURS = (
    (40, 44, 58),
    (168, 48, 44),
    (52, 88, 150),
    (214, 208, 196),
    (66, 104, 72),
    (208, 160, 62),
    (128, 124, 120),
    (96, 62, 100),
    (150, 140, 124),
)
BOTTOM_COLOURS = ((36, 40, 54), (58, 78, 118), (30, 30, 32), (150, 136, 110), (96, 96, 100), (128, 130, 134))
SKIN_COLOURS = ((232, 190, 162), (198, 148, 112), (142, 98, 70), (94, 64, 48))
HAIR_COLOURS = ((30, 24, 22), (78, 52, 34), (176, 144, 88), (150, 148, 146))


@dataclass(frozen=True, eq=False)
class Pedestrian:
    """One drawn person's build and clothes."""

    height: float  # Metres
    build: float  # 1 is average
    top: Colour
    bottom: Colour
    skin: Colour
    hair: Colour
    hem: float  # Metres from the ground to the end of the shirt or coat, on an adult of average height
    bag: Colour | None
    texture: Image.Image

    @classmethod
    def sample(cls, rng: np.random.Generator) -> "Pedestrian":
        """Sample an adult with random build and colours."""

        def sample_colour(colours: tuple[Colour, ...]) -> Colour:
            return scale_colour(colours[rng.integers(len(colours))], rng.uniform(0.95, 1.25))

        return cls(
            height=ADULT_HEIGHT * rng.uniform(0.94, 1.06),
            build=rng.uniform(0.9, 1.25),
            top=sample_colour(TOP_COLOURS),
            bottom=sample_colour(BOTTOM_COLOURS),
            skin=sample_colour(SKIN_COLOURS),
            hair=sample_colour(HAIR_COLOURS),
            hem=float(rng.choice([0.9, 0.82, 0.55], p=[0.45, 0.3, 0.25])),
            bag=sample_colour(TOP_COLOURS) if rng.random() < 0.35 else None,
            texture=Image.fromarray(rng.integers(195, 256, (36, 18), dtype=np.uint8)).convert("RGBA"),
        )

    def draw(self, foot: tuple[float, float], scale: float, heading: float, phase: float, swing: float) -> Sprite:
        """`heading` is 0 to the right and pi/2 away; `phase` turns once in two steps; `swing` is 0 when standing."""
        canvas = Canvas(foot, scale * self.height / ADULT_HEIGHT, width=1.2, height=ADULT_HEIGHT + 0.04)
        # Even in profile the shoulders turn a little.
        facing = math.cos(heading)
        breadth = self.build * max(abs(math.sin(heading)), 0.45)

        def project_joint(forward: float, side: float, height: float) -> Point:
            return forward * facing + side * breadth, height

        def draw_leg(side: int, brightness: float) -> None:
            leg_phase = phase + math.pi * (side > 0)
            thigh = swing * (0.38 * math.sin(leg_phase) + 0.06)
            shin = thigh - swing * (0.1 + 0.75 * max(0.0, math.cos(leg_phase + 0.6)) ** 2)
            knee = 0.43 * math.sin(thigh)
            knee_y = 0.92 - 0.43 * math.cos(thigh)
            ankle = knee + 0.42 * math.sin(shin)
            ankle_y = knee_y - 0.42 * math.cos(shin)
            joints = [
                project_joint(0, 0.085 * side, 0.92),
                project_joint(knee, 0.1 * side, knee_y),
                project_joint(ankle, 0.11 * side, ankle_y),
            ]
            canvas.draw_limb(joints, [0.095 * self.build, 0.07, 0.05], scale_colour(self.bottom, brightness))
            shoe = [
                project_joint(ankle, 0.11 * side, ankle_y - 0.025),
                project_joint(ankle + 0.13, 0.11 * side, ankle_y - 0.035),
            ]
            canvas.draw_limb(shoe, [0.045, 0.035], scale_colour(self.hair, 0.8))

        def draw_arm(side: int, brightness: float) -> Point:
            upper_angle = -0.35 * swing * math.sin(phase + math.pi * (side > 0))
            lower_angle = 1.4 * upper_angle + 0.25
            elbow = 0.29 * math.sin(upper_angle)
            elbow_y = 1.38 - 0.29 * math.cos(upper_angle)
            hand = project_joint(
                elbow + 0.27 * math.sin(lower_angle), 0.24 * side, elbow_y - 0.27 * math.cos(lower_angle)
            )
            canvas.draw_limb(
                [project_joint(0, 0.185 * side, 1.38), project_joint(elbow, 0.235 * side, elbow_y), hand],
                [0.06, 0.052, 0.04],
                scale_colour(self.top, brightness),
            )
            canvas.draw_ellipse((hand[0], hand[1] - 0.04), 0.035, 0.05, self.skin)
            return hand

        near_side = -1 if facing > 0 else 1
        canvas.draw_shadow(0.36)
        draw_arm(-near_side, 0.75)
        draw_leg(-near_side, 0.8)
        draw_leg(near_side, 1.0)
        self._draw_torso(canvas, half_width=0.085 * self.build + 0.115 * breadth)
        self._draw_head(canvas, facing, away=math.sin(heading))
        x, y = draw_arm(near_side, 0.92)
        if self.bag:
            canvas.draw_rectangle(x - 0.14, y - 0.38, x + 0.14, y - 0.08, self.bag)
        return canvas.to_sprite(self.texture)

    def _draw_torso(self, canvas: Canvas, half_width: float) -> None:
        outline = [(0.3, 1.49), (0.95, 1.42), (1.0, 1.28), (0.88, 1.05), (1.0 + 0.6 * (0.9 - self.hem), self.hem)]
        for factor, right in ((0.8, 1.0), (1.05, 0.45)):
            sides = [(right * half_width * x, y) for x, y in outline] + [
                (-half_width * x, y) for x, y in reversed(outline)
            ]
            canvas.draw_polygon(sides, scale_colour(self.top, factor))

    def _draw_head(self, canvas: Canvas, facing: float, away: float) -> None:
        canvas.draw_rectangle(-0.04, 1.46, 0.045, 1.55, scale_colour(self.skin, 0.75))
        canvas.draw_ellipse((0.015 * facing, 1.615), 0.092, 0.105, self.hair)
        if away < 0.7:
            canvas.draw_ellipse((0.045 * facing, 1.585), 0.064, 0.08, self.skin)
