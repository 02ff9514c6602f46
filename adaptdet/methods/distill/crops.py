"""Training crops from one camera: its pseudo-labelled frames, with its own people pasted in at many sizes and poses."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from adaptdet.boxes import UPRIGHT_ASPECT
from adaptdet.copy_paste.cutouts import Cutout, LabelledPixels, sample_clutter
from adaptdet.copy_paste.layout import sample_crop_positions
from adaptdet.pseudolabels import LabelKind, LabelSource, PseudoLabels
from adaptdet.training.net.collage import (
    IGNORE_WEIGHT,
    Collage,
    get_image_size,
    sample_colour_transform,
    sample_linear_transform,
)
from adaptdet_runtime.geometry import compute_centres, compute_side_lengths, compute_sizes

# The fractions of crops at a random position, on a negative label and in the background image. The rest are on people.
RANDOM_CROP_FRACTION = 0.15
NEGATIVE_CROP_FRACTION = 0.1
BACKGROUND_CROP_FRACTION = 0.15
CORRECTION_OVERSAMPLING = 3  # Of a label that the user corrected, and of all negatives if the user rejected any box
REJECTED_WEIGHT = 6.0  # The loss weight of a box that the user rejected, which may closely resemble a person
LOG_ZOOM_STD = 0.17
WIDE_ZOOM_FRACTION = 0.15  # The fraction of crops and of crowds whose zoom instead ranges from 0.5 to nearly 2
# The fractions of pasted people in each simulated pose.
UPPER_BODY_FRACTION = 0.06
LYING_FRACTION = 0.03
BENT_FRACTION = 0.03
OVERHEAD_BENT_FRACTION = 0.3


class _LabelDistribution(NamedTuple):
    """The N labels of one kind, with the unnormalised probability of centring a crop on each."""

    frames: np.ndarray  # (N,)
    centres: np.ndarray  # (N, 2)
    sizes: np.ndarray  # (N,)
    cumulative_weights: np.ndarray  # (N,)

    def sample_label(self, rng: np.random.Generator) -> tuple[int, np.ndarray, float]:
        """Return the frame number, (2,) centre and size of a random label."""
        row = self.cumulative_weights.searchsorted(rng.random() * self.cumulative_weights[-1])
        return int(self.frames[row]), self.centres[row], float(self.sizes[row])


@dataclass(frozen=True, eq=False)
class SceneCrops:
    """Samples crops for adaptation.

    Args:
        images: (H, W, 3) frames at the network's scale, by frame number.
        labels: of those frames, with boxes at that scale too, and at least one positive.
        cutouts: the people to paste.
        copy_paste_fraction: the fraction of crops into which `cutouts` are pasted.
        background: a fixed camera's empty scene. It is a negative even where the frames have ignore regions.
    """

    images: dict[int, np.ndarray]
    labels: PseudoLabels
    cutouts: list[Cutout]
    copy_paste_fraction: float
    background: LabelledPixels | None = None

    @cached_property
    def _source_images(self) -> dict[int, LabelledPixels]:
        """The frames with their labels. In a partly labelled frame, everything outside the labels is ignored."""
        boxes = self.labels.boxes.numpy()
        frames = self.labels.frames.numpy()
        is_negative = self.labels.kinds == LabelKind.NEGATIVE
        is_rejected = is_negative & (self.labels.sources == LabelSource.USER)
        is_included = (is_rejected | ~is_negative).numpy()
        is_decided = (self.labels.kinds != LabelKind.IGNORED).numpy()
        weights = self.labels.weights * (self.labels.kinds == LabelKind.POSITIVE)
        signed_weights = weights.masked_fill(is_rejected, -REJECTED_WEIGHT).numpy()
        complete_frames = set(self.labels.complete.tolist())
        source_images = {}
        for number, image in self.images.items():
            is_in_frame = frames == number
            unlabelled = np.zeros((0, 4), boxes.dtype)
            if number not in complete_frames:
                unlabelled = _cover_complement(boxes[is_in_frame & is_decided], image.shape[1], len(image))
            rows = is_in_frame & is_included
            frame_weights = np.append(signed_weights[rows], [IGNORE_WEIGHT] * len(unlabelled))
            source_images[number] = LabelledPixels(image, np.concatenate([boxes[rows], unlabelled]), frame_weights)
        return source_images

    @cached_property
    def _distributions(self) -> dict[LabelKind, _LabelDistribution]:
        """The labels by kind. A track's total probability grows with the square root of its length."""
        distributions = {}
        for kind in LabelKind:
            labels = self.labels[self.labels.kinds == kind]
            _, track_indices, track_lengths = labels.tracks.unique(return_inverse=True, return_counts=True)
            track_factors = torch.where(labels.tracks < 0, 1, track_lengths[track_indices].double().rsqrt())
            weights = labels.weights.double() * track_factors
            weights *= torch.where(labels.sources == LabelSource.USER, CORRECTION_OVERSAMPLING, 1)
            boxes = labels.boxes.double().numpy()
            distributions[kind] = _LabelDistribution(
                labels.frames.numpy(), compute_centres(boxes), compute_sizes(boxes), weights.cumsum(0).numpy()
            )
        return distributions

    @cached_property
    def _negative_crop_fraction(self) -> float:
        sources = self.labels.sources[self.labels.kinds == LabelKind.NEGATIVE]
        if not len(sources):
            return 0.0
        return NEGATIVE_CROP_FRACTION * (CORRECTION_OVERSAMPLING if (sources == LabelSource.USER).any() else 1)

    @cached_property
    def _complete_frames(self) -> list[int]:
        return self.labels.complete.tolist() or list(self.images)

    @cached_property
    def is_overhead(self) -> bool:
        """Whether most positive boxes are not upright, so that people may appear at any angle."""
        widths, heights = compute_side_lengths(self.labels.positives.boxes).unbind(1)
        return bool((widths > 1.4 * UPRIGHT_ASPECT * heights).float().mean() > 0.5)

    def sample_crop(self, side: int, rng: np.random.Generator) -> Collage:
        """Plan one crop of `side` by `side` pixels."""
        quantile = rng.random()
        number, point, person_size = self._distributions[LabelKind.POSITIVE].sample_label(rng)
        image = self._source_images[number]
        if quantile < RANDOM_CROP_FRACTION:
            image = self._sample_complete_frame(rng)
            point = rng.random(2) * get_image_size(image)
        elif quantile < RANDOM_CROP_FRACTION + self._negative_crop_fraction:
            number, point, _ = self._distributions[LabelKind.NEGATIVE].sample_label(rng)
            image = self._source_images[number]
        elif quantile > 1 - BACKGROUND_CROP_FRACTION and self.background:
            image = self.background
            point = rng.random(2) * get_image_size(image)
            if len(self._distributions[LabelKind.IGNORED].frames) and rng.random() < 0.6:
                _, point, _ = self._distributions[LabelKind.IGNORED].sample_label(rng)
        zoom = math.exp(rng.uniform(-0.65, 0.6) if rng.random() < WIDE_ZOOM_FRACTION else rng.normal(0, LOG_ZOOM_STD))
        angle = rng.uniform(-math.pi, math.pi) if self.is_overhead and rng.random() < 0.25 else 0.0
        collage = Collage.from_view(image, point, sample_linear_transform(zoom, rng, angle), side, rng)
        if self.cutouts and rng.random() < self.copy_paste_fraction:
            if rng.random() < 0.4:
                self._paste_distractor(collage, zoom * person_size, rng)
            self._paste_crowd(collage, zoom * person_size, rng)
        return collage

    def _sample_complete_frame(self, rng: np.random.Generator) -> LabelledPixels:
        return self._source_images[self._complete_frames[rng.integers(len(self._complete_frames))]]

    def _paste_distractor(self, collage: Collage, person_size: float, rng: np.random.Generator) -> None:
        if distractor := sample_clutter(self._sample_complete_frame(rng), rng):
            foot = rng.uniform(0, collage.side, 2).tolist()
            colour_transform = sample_colour_transform(rng)
            linear = sample_linear_transform(min(person_size / 60, 1.2), rng)
            collage.paste_cutout(distractor, foot, linear, colour_transform, weight=None)

    def _paste_crowd(self, collage: Collage, person_size: float, rng: np.random.Generator) -> None:
        if rng.random() < WIDE_ZOOM_FRACTION:
            person_size *= math.exp(rng.uniform(-0.7, 0.5))
        positions = sample_crop_positions(collage.side, person_size, 0.15, rng)
        if self.is_overhead:
            positions = positions[:3] * (0, 0, 1)
            positions += rng.uniform(0, (collage.side, collage.side, 0), positions.shape)
        for x, y, size in positions.tolist():
            cutout = self._sample_cutout(size, rng)
            is_rotated = self.is_overhead or rng.random() < LYING_FRACTION
            angle = rng.uniform(-math.pi, math.pi) if is_rotated else 0.0
            linear = sample_linear_transform(size / cutout.size, rng, angle, 0.12)
            if not is_rotated and rng.random() < UPPER_BODY_FRACTION:
                cutout = cutout.crop_top(rng.uniform(0.4, 0.7))
            elif rng.random() < (OVERHEAD_BENT_FRACTION if self.is_overhead else BENT_FRACTION):
                cutout = cutout.bend(rng)
            collage.paste_cutout(cutout, (x, y), linear, sample_colour_transform(rng, 0.8))

    def _sample_cutout(self, size: float, rng: np.random.Generator) -> Cutout:
        """Of two random cut-outs, return the one nearer to `size`, whose sharpness better matches the crop's."""
        first = self.cutouts[rng.integers(len(self.cutouts))]
        second = self.cutouts[rng.integers(len(self.cutouts))]
        return second if abs(math.log(second.size / size)) < abs(math.log(first.size / size)) else first


def _cover_complement(boxes: np.ndarray, width: int, height: int) -> np.ndarray:
    """Return (M, 4) rectangles that cover a frame of this size, except for the (N, 4) `boxes`."""
    rectangles = []
    for top, bottom in pairwise(np.unique([0, height, *boxes[:, 1::2].ravel()])):
        spans = sorted(boxes[(boxes[:, 1] < bottom) & (boxes[:, 3] > top), ::2].tolist())
        left = 0.0
        for x1, x2 in [*spans, (width, width)]:
            if x1 > left:
                rectangles.append([left, top, x1, bottom])
            left = max(left, x2)
    return np.array(rectangles).reshape(-1, 4)
