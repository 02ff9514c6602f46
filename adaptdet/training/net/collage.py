"""The plan of a training crop: a view of an image, the cut-outs pasted on it (copy-paste augmentation), and its labels.

A plan holds only geometry, which `render` and `render_device` turn into pixels. A run plans over ten thousand crops
while holding the GIL, which limits training on a GPU. The arithmetic for each cut-out therefore uses Python floats,
which are several times faster than NumPy arrays of this size.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from adaptdet.copy_paste.cutouts import Cutout, LabelledPixels

IGNORE_WEIGHT = 0.0  # The weight of a box that is neither a person nor background.
MIN_FRACTION_IN_CROP = 0.3  # A box with less of its area inside the crop is ignored.
MIN_VISIBILITY = 0.12  # A box with less of its area left uncovered by cut-outs is ignored.
MIN_SIZE = 10.0  # A box whose longer side has fewer pixels is ignored.
CUTOUT_COVERAGE = 0.85  # The fraction of its box that a cut-out is assumed to occlude.
MIN_MIP_ZOOM = 0.62  # Bilinear interpolation at a lower zoom would skip pixels.

Box = Sequence[float]  # x1, y1, x2, y2


class Layer(NamedTuple):
    """An image with its position in a crop."""

    image: LabelledPixels
    affine: np.ndarray  # (2, 3) from the image's pixels to the crop's, both measured from the outer corner
    colour_transform: np.ndarray | None = None  # (3, 4) an affine transform of its RGB values

    @classmethod
    def from_transform(
        cls,
        image: LabelledPixels,
        linear: np.ndarray,
        shift: Sequence[float],
        colour_transform: np.ndarray | None = None,
    ) -> Self:
        """Map `image` by the (2, 2) `linear` and then the (2,) `shift`, using the mip level that suits that zoom."""
        (xx, xy), (yx, yy) = linear.tolist()
        scale = 1
        while abs(xx * yy - xy * yx) * scale**2 < MIN_MIP_ZOOM**2 and image.pixels.size > 64:
            image = image.halved
            scale *= 2
        affine = np.array([[scale * xx, scale * xy, shift[0]], [scale * yx, scale * yy, shift[1]]])
        return cls(image, affine, colour_transform)


@dataclass(slots=True)
class Instance:
    """A labelled box in a crop."""

    box: Box  # Of the whole person, including any part that is occluded or outside the crop
    weight: float
    visibility: float = 1.0  # The fraction that no cut-out occludes


@dataclass(eq=False)
class Collage:
    """A square crop under construction."""

    side: int
    layers: list[Layer]  # From back to front
    extent: Box  # The part of the crop that the first layer fills
    instances: list[Instance] = field(default_factory=list)

    @classmethod
    def from_view(
        cls, image: LabelledPixels, point: np.ndarray, linear: np.ndarray, side: int, rng: np.random.Generator
    ) -> Self:
        """Crop `image`, mapped by the (2, 2) `linear`, so that the (2,) `point` lies at a random position."""
        image_centre = get_image_size(image) / 2
        half_extent = abs(linear) @ image_centre
        # The image usually fills the crop. Sometimes its edge is visible, as it is in a padded frame.
        max_offset = abs(half_extent - side / 2) + (24 if rng.random() < 0.15 else 0)
        centre = linear @ (image_centre - point) + side * rng.uniform(0.12, 0.88, 2)
        centre = np.minimum(np.maximum(centre, side / 2 - max_offset), side / 2 + max_offset)
        shift = np.rint(centre - linear @ image_centre)
        box_centres = (image.boxes[:, :2] + image.boxes[:, 2:]) / 2 @ linear.T + shift
        # An ellipse bounds a rotated person more tightly than a rectangle does.
        half_sides = np.sqrt(((image.boxes[:, 2:] - image.boxes[:, :2]) / 2) ** 2 @ linear.T**2)
        boxes = np.concatenate([box_centres - half_sides, box_centres + half_sides], 1).tolist()
        instances = [
            Instance(box, weight)
            for box, weight in zip(boxes, image.weights.tolist(), strict=True)
            if box[0] < side and box[1] < side and box[2] > 0 and box[3] > 0
        ]
        extent = _clip_box([*(centre - half_extent).tolist(), *(centre + half_extent).tolist()], (0, 0, side, side))
        return cls(side, [Layer.from_transform(image, linear, shift.tolist())], extent, instances)

    def paste_cutout(
        self,
        cutout: Cutout,
        foot: Sequence[float] | np.ndarray,
        linear: np.ndarray,
        colour_transform: np.ndarray | None = None,
        weight: float | None = 1.0,
    ) -> None:
        """Add a cut-out as the front layer, unless it would occlude a person who is nearer to the camera.

        Args:
            cutout: what to paste.
            foot: (2,) the position of the centre of its box's lower edge.
            linear: (2, 2) its zoom, rotation and mirroring.
            colour_transform: (3, 4) an affine transform of its RGB values.
            weight: of its label. None adds no label, as for a distractor.
        """
        xs, ys = linear.dot(cutout.outline.T).tolist()
        left, right = _find_range(xs)
        top, bottom = _find_range(ys)
        shift_x = foot[0] - (left + right) / 2
        shift_y = foot[1] - bottom
        x1, y1, x2, y2 = box = (left + shift_x, top + shift_y, right + shift_x, bottom + shift_y)
        occlusions = []
        for instance in self.instances:
            other = instance.box
            if other[0] < x2 and other[2] > x1 and other[1] < y2 and other[3] > y1:
                occlusion = CUTOUT_COVERAGE * _compute_area(_clip_box(other, box)) / max(_compute_area(other), 1)
                if occlusion > 0.1 and other[3] > y2 and instance.weight > 0:
                    return
                occlusions.append((instance, occlusion))
        for instance, occlusion in occlusions:
            instance.visibility *= 1 - occlusion
        self.layers.append(Layer.from_transform(cutout.image, linear, (shift_x, shift_y), colour_transform))
        if weight is not None:
            self.instances.append(Instance(box, weight))

    def compute_labels(self) -> list[tuple[float, ...]]:
        """Return x1, y1, x2, y2 and the weight of each box in the crop, clipped to `extent`."""
        labels = []
        for instance in self.instances:
            x1, y1, x2, y2 = clipped = _clip_box(instance.box, self.extent)
            if x2 - x1 >= 2 and y2 - y1 >= 2:
                is_detectable = (
                    _compute_area(clipped) >= MIN_FRACTION_IN_CROP * _compute_area(instance.box)
                    and instance.visibility >= MIN_VISIBILITY
                    and max(x2 - x1, y2 - y1) >= MIN_SIZE
                )
                labels.append((*clipped, instance.weight if is_detectable else IGNORE_WEIGHT))
        return labels


def sample_linear_transform(
    zoom: float, rng: np.random.Generator, angle: float = 0.0, log_aspect_std: float = 0.08
) -> np.ndarray:
    """Return a (2, 2) zoom with a random aspect ratio and mirroring, followed by a rotation of `angle` radians."""
    zoom_x = zoom * math.exp(rng.normal(0, log_aspect_std)) * (1 if rng.random() < 0.5 else -1)
    cos = math.cos(angle)
    sin = math.sin(angle)
    return np.array([[cos * zoom_x, -sin * zoom], [sin * zoom_x, cos * zoom]])


def sample_colour_transform(rng: np.random.Generator, strength: float = 1.0) -> np.ndarray:
    """Return a random (3, 4) affine transform of RGB values, which simulates other clothes and illumination."""
    saturation = math.exp(rng.normal(-0.1, 0.35) * strength)
    log_gain = rng.normal(-0.05, 0.25)
    rows = []
    for channel in range(3):
        gain = math.exp((log_gain + rng.normal(0, 0.06)) * strength)
        rows.append([(1 - saturation) / 3 * gain] * 3)
        rows[channel][channel] += saturation * gain
    if rng.random() < 0.3 * strength:
        rng.shuffle(rows)
    offset = rng.normal(0, 9 * strength)
    return np.array([[*row, offset] for row in rows])


def get_image_size(image: LabelledPixels) -> np.ndarray:
    """Return the (2,) width and height."""
    return np.array(image.pixels.shape[1::-1])


def _find_range(values: list[float]) -> tuple[float, float]:
    ordered = sorted(values)  # Faster than `min` and `max` together.
    return ordered[0], ordered[-1]


def _clip_box(box: Box, limits: Box) -> Box:
    """Return the intersection of two boxes. A side is negative if they are disjoint."""
    return max(box[0], limits[0]), max(box[1], limits[1]), min(box[2], limits[2]), min(box[3], limits[3])


def _compute_area(box: Box) -> float:
    return (box[2] - box[0]) * (box[3] - box[1])
