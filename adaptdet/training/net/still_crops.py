"""Training crops from still images: people in every pose and at every size, crowds of cut-outs, and distractors."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from adaptdet.copy_paste.cutouts import Cutout, LabelledPixels, sample_clutter
from adaptdet.copy_paste.layout import sample_crop_positions
from adaptdet.training.net.collage import Collage, get_image_size, sample_colour_transform, sample_linear_transform
from adaptdet_runtime.geometry import compute_centres, compute_side_lengths

PERSON_CROP_FRACTION = 0.55  # Crops that are centred on a real person. The rest start from a negative image.
ROTATED_FRACTION = 0.12  # People at any angle, as when they are seen from above or lie down
MAX_ZOOM = 1.5


@dataclass(frozen=True, eq=False)
class StillCrops:
    """Samples crops for pre-training."""

    labelled_images: list[LabelledPixels]
    negative_images: list[LabelledPixels]
    cutouts: list[Cutout]

    @cached_property
    def _people(self) -> list[tuple[LabelledPixels, np.ndarray]]:
        """Each person's image and box. Upright people are listed twice, since cameras mostly see those."""
        people = [(image, box) for image in self.labelled_images for box in image.boxes[image.weights > 0]]
        return people + [(image, box) for image, box in people if box[3] - box[1] > 1.9 * (box[2] - box[0])]

    def sample_crop(self, side: int, rng: np.random.Generator) -> Collage:
        """Plan one crop. People measure from an eighth of `side` to all of it, and usually about a third."""
        person_size = min(max(side * math.exp(rng.normal(-1.02, 0.45)), 18), 1.1 * side)
        is_on_person = rng.random() < PERSON_CROP_FRACTION
        collage = self._crop_person(person_size, side, rng) if is_on_person else self._crop_negative(side, rng)
        if rng.random() < (0.3 if is_on_person else 0.65):
            for _ in range(rng.integers(4)):
                if distractor := sample_clutter(self._sample_negative(rng), rng):
                    foot = rng.uniform(0, side, 2)
                    collage.paste_cutout(distractor, foot, sample_linear_transform(1, rng), weight=None)
            if self.cutouts:
                self._paste_crowd(collage, person_size, rng)
        return collage

    def _sample_negative(self, rng: np.random.Generator) -> LabelledPixels:
        return self.negative_images[rng.integers(len(self.negative_images))]

    def _crop_person(self, person_size: float, side: int, rng: np.random.Generator) -> Collage:
        image, box = self._people[rng.integers(len(self._people))]
        sides = compute_side_lengths(box)
        # The area limits the zoom too, or the face in a portrait would have to be detected at a whole person's size.
        zoom = min(person_size / max(sides.max(), 1.25 * sides.prod() ** 0.5), MAX_ZOOM)
        zoom = max(zoom, 0.75 * side / max(image.pixels.shape))
        linear = sample_linear_transform(zoom, rng, _sample_angle(rng))
        collage = Collage.from_view(image, compute_centres(box), linear, side, rng)
        if zoom * min(image.pixels.shape[:2]) < side and rng.random() < 0.85:
            collage.layers.insert(0, self._crop_negative(side, rng).layers[0])
            collage.extent = (0, 0, side, side)
        return collage

    def _crop_negative(self, side: int, rng: np.random.Generator) -> Collage:
        image = self._sample_negative(rng)
        zoom = max(2 ** rng.uniform(-1.5, 0.3), side / get_image_size(image).min())
        point = rng.random(2) * get_image_size(image)
        return Collage.from_view(image, point, sample_linear_transform(zoom, rng, _sample_angle(rng)), side, rng)

    def _paste_crowd(self, collage: Collage, person_size: float, rng: np.random.Generator) -> None:
        is_overhead = rng.random() < 1.5 * ROTATED_FRACTION
        brightness = math.exp(rng.normal(-0.15, 0.3))
        positions = sample_crop_positions(collage.side, person_size, rng.uniform(0, 0.4), rng)
        if is_overhead:
            positions = positions[:4] * (0, 0, 0.8)
            positions += rng.uniform(0, (collage.side, collage.side, 0), positions.shape)
        for x, y, size in positions.tolist():
            cutout = self.cutouts[rng.integers(len(self.cutouts))]
            angle = rng.uniform(-math.pi, math.pi) if is_overhead else rng.normal(0, 0.04)
            linear = sample_linear_transform(size / cutout.size, rng, angle)
            linear[:, 0] *= rng.uniform(1, 2.2 if is_overhead else 1.25)
            if rng.random() < 0.06:
                cutout = cutout.crop_top(rng.uniform(0.4, 0.7))
            collage.paste_cutout(cutout, (x, y), linear, brightness * sample_colour_transform(rng, 0.8))


def _sample_angle(rng: np.random.Generator) -> float:
    quantile = rng.random()
    if quantile < ROTATED_FRACTION:
        return rng.uniform(-math.pi, math.pi)
    return rng.normal(0, 0.1) if quantile < 0.3 else 0.0
