"""A scene's samples as training windows, with some of its people held out. Windows are (N, granules) uint8."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Generator, Tensor

from adaptdet.copy_paste.crowds import Crowd, compose_mosaic
from adaptdet.copy_paste.cutouts import CutoutBatch
from adaptdet.copy_paste.layout import sample_seed
from adaptdet.detectors.cascade.detector import Cascade
from adaptdet.detectors.cascade.layout import Layout
from adaptdet.features.crops import crop_windows
from adaptdet.io.video import Frame
from adaptdet.parallel import map_parallel
from adaptdet.progress import time_stage, track_progress
from adaptdet.samples.collect import SceneSamples
from adaptdet.scene.priors import ScenePriors
from adaptdet.training.augment import add_occlusions, jitter_boxes
from adaptdet.training.cascade.windows import Examples, mine_hard_windows, mine_hard_windows_in_images, picture_windows
from adaptdet_runtime.geometry import compute_iou

HELD_OUT_STRIDE = 5  # One track in this many is held out.
HELD_OUT_SIZE_FACTOR = 0.3
MIN_VISIBILITY = 0.25  # Of a person in a synthetic crowd, to be a positive
MAX_CROWD_IOU = 0.4  # Of a negative with each person in a synthetic crowd
CROWD_HEIGHT_RANGE = (2**-0.4, 2**0.41)  # The heights scanned in a crowd, relative to that of its people
CROWD_LEVELS_PER_OCTAVE = 5
RANDOM_NEGATIVE_COUNT = 2000
# The images that one round of hard negative mining scans, and the most windows that it takes from each
MINING_FRAME_COUNT = 20
NEGATIVES_PER_FRAME = 50
MINING_CROWD_COUNT = 40
NEGATIVES_PER_CROWD = 200

MiningSource = tuple[Tensor, Callable[[Tensor], Tensor]]  # An image, and the predicate on boxes that may be negatives


class SamplerSettings(NamedTuple):
    """The additions to the paper's samples. `Boosted` describes each."""

    crowd_share: float
    hidden_share: float
    negatives_from_frames: bool


@dataclass(frozen=True, eq=False)
class WindowSampler:
    """Samples windows from a subset of the mined people. Each call advances `generator`."""

    samples: SceneSamples
    layout: Layout
    rows: Tensor  # (N,) bool: the aligned samples that may be used
    size_factor: float  # Scales the numbers of synthetic positives, of negatives and of scanned images.
    settings: SamplerSettings
    generator: Generator

    @cached_property
    def tracks(self) -> Tensor:
        """The track numbers of the people that may be used."""
        return self.samples.aligned.tracks[self.rows].unique()

    def sample_positives(self) -> Tensor:
        """Return the aligned samples, their mirror images, and synthetic people alone and in crowds (section 2.2)."""
        window = self.layout.window
        rng = np.random.default_rng(sample_seed(self.generator))
        synthetic_count = round(self.size_factor * self.samples.settings.synthetic)
        remaining_count = round(self.settings.crowd_share * synthetic_count) if self._crowd_cutouts else 0
        aligned = self.samples.positives[self.rows]
        synthetic = self.samples.synthesize(synthetic_count - remaining_count, sample_seed(self.generator), self.tracks)
        singles = torch.cat([aligned, aligned.flip(2), synthetic])
        patches = [add_occlusions(singles, window, self.settings.hidden_share, rng)]
        while remaining_count > 0:
            crowd = self._compose_crowd(sample_seed(self.generator))
            visibility = crowd.visibility.cpu()
            # The most visible person always qualifies, so that the loop ends.
            boxes = crowd.boxes[visibility >= min(MIN_VISIBILITY, float(visibility.max()))][:remaining_count]
            patches.append(crop_windows(crowd.image, jitter_boxes(boxes, rng), window))
            remaining_count -= len(boxes)
        return picture_windows(torch.cat(patches), self.layout)

    def sample_random_negatives(self) -> Tensor:
        """Return windows from the background and from around people (section 2.3)."""
        count = round(self.size_factor * RANDOM_NEGATIVE_COUNT)
        return picture_windows(self.samples.negatives(count, sample_seed(self.generator)), self.layout)

    def mine_hard_negatives(self, cascade: Cascade, priors: ScenePriors | None) -> Tensor:
        """Return the highest-scoring false positives of `cascade` in random frames, new crowds and the background."""
        cascade = cascade.with_settings(floor=-1e9)
        windows = [self._mine_frames(cascade, priors)]
        if self._crowd_cutouts:
            windows.append(self._mine_crowds(cascade))
        if scene := self.samples.negative_sampler.make_background_scene():
            count = round(self.size_factor * MINING_FRAME_COUNT * NEGATIVES_PER_FRAME / 2)
            windows.append(mine_hard_windows(cascade, scene.image.to(cascade.device), count, scene.allows, priors))
        return torch.cat(windows)

    def _mine_frames(self, cascade: Cascade, priors: ScenePriors | None) -> Tensor:
        negative_sampler = self.samples.negative_sampler
        is_unrestricted = self.settings.negatives_from_frames or self.samples.background is None
        video = self.samples.video if is_unrestricted else self.samples.video.select(self.samples.aligned.frames)
        frame_count = math.ceil(self.size_factor * MINING_FRAME_COUNT)
        indices = torch.randperm(len(video), generator=self.generator)[:frame_count]
        frames = video.select(video.numbers[index] for index in indices.tolist())

        def make_source(frame: Frame) -> MiningSource:
            scene = negative_sampler.make_frame_scene(frame.number, frame.image)

            def satisfies_equation_9(boxes: Tensor) -> Tensor:
                return scene.allows(boxes) & negative_sampler.is_near_positive(frame.number, boxes)

            return scene.image, scene.allows if is_unrestricted else satisfies_equation_9

        sources = track_progress(map_parallel(make_source, frames), "Mining frames", len(frames))
        return mine_hard_windows_in_images(cascade, sources, NEGATIVES_PER_FRAME, priors)

    def _mine_crowds(self, cascade: Cascade) -> Tensor:
        min_height, max_height = (self.layout.person_height * factor for factor in CROWD_HEIGHT_RANGE)
        cascade = cascade.with_settings(
            min_height=min_height, max_height=max_height, levels_per_octave=CROWD_LEVELS_PER_OCTAVE
        )

        def make_source(seed: int) -> MiningSource:
            crowd = self._compose_crowd(seed)
            return crowd.image, partial(_avoids_people, crowd.boxes)

        seeds = [sample_seed(self.generator) for _ in range(math.ceil(self.size_factor * MINING_CROWD_COUNT))]
        sources = track_progress(map_parallel(make_source, seeds), "Mining crowds", len(seeds))
        return mine_hard_windows_in_images(cascade, sources, NEGATIVES_PER_CROWD)

    @cached_property
    def _crowd_cutouts(self) -> CutoutBatch | None:
        """The cut-outs of `tracks`, or None if the settings ask for no crowds."""
        if not (self.samples.cutouts and self.settings.crowd_share and self.samples.settings.synthetic):
            return None
        return self.samples.cutouts.select_tracks(self.tracks)

    def _compose_crowd(self, seed: int) -> Crowd:
        assert self._crowd_cutouts and self.samples.background
        generator = torch.Generator().manual_seed(seed)
        return compose_mosaic(self._crowd_cutouts, self.samples.background, self.samples.placement, generator)


def _avoids_people(people: Tensor, boxes: Tensor) -> Tensor:
    """(N,) bool: which of (N, 4) `boxes` overlap none of a crowd's `people` by `MAX_CROWD_IOU`."""
    return (compute_iou(boxes[:, None], people.to(boxes.device)) < MAX_CROWD_IOU).all(1)


def split_samples(
    samples: SceneSamples, layout: Layout, settings: SamplerSettings, generator: Generator
) -> tuple[WindowSampler, WindowSampler]:
    """Return a training and a held-out sampler, split by track or, with fewer than three tracks, by time."""
    aligned = samples.aligned
    tracks, lengths = aligned.tracks.unique(return_counts=True)
    if len(tracks) > 2:
        held_out_tracks = tracks[lengths.argsort(descending=True, stable=True)[2::HELD_OUT_STRIDE]]
        is_held_out = torch.isin(aligned.tracks, held_out_tracks)
    else:
        time_ranks = aligned.frames.argsort(stable=True).argsort()
        is_held_out = time_ranks >= len(aligned) - math.ceil(len(aligned) / HELD_OUT_STRIDE)
    return (
        WindowSampler(samples, layout, ~is_held_out, 1, settings, generator),
        WindowSampler(samples, layout, is_held_out, HELD_OUT_SIZE_FACTOR, settings, generator),
    )


@dataclass(frozen=True, eq=False)
class WindowSet:
    """The windows that one sampler has given so far."""

    sampler: WindowSampler
    positives: Tensor  # (N, granules) aligned and synthetic samples (sections 2.1 and 2.2)
    negatives: Tensor  # (M, granules) (section 2.3)

    @classmethod
    def from_sampler(cls, sampler: WindowSampler) -> Self:
        """Sample all the positives, and random negatives."""
        with time_stage("synthesize samples"):
            return cls(sampler, sampler.sample_positives(), sampler.sample_random_negatives())

    def with_hard_negatives(self, cascade: Cascade, priors: ScenePriors | None) -> Self:
        """Return the set with the false positives of `cascade` added to its negatives."""
        with time_stage("mine negatives"):
            hard_negatives = self.sampler.mine_hard_negatives(cascade, priors)
            return replace(self, negatives=torch.cat([self.negatives, hard_negatives]))

    def to_examples(self) -> Examples:
        """Convert to the layout that boosting reads."""
        return Examples.of(self.positives, self.negatives)
