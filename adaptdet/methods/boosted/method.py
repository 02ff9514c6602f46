"""Boosted pedestrian detector adaptation in specific scenes (Ma, Sun, Ai and Sakai)."""

from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Generator

from adaptdet.boxes import Detections, suppress_non_maxima
from adaptdet.detectors.base import Detector
from adaptdet.detectors.cascade.detector import Cascade
from adaptdet.detectors.cascade.layers import Layers
from adaptdet.detectors.cascade.layout import Layout
from adaptdet.io.video import Video
from adaptdet.methods.base import Adaptation, Method, Scan, lower_threshold
from adaptdet.methods.boosted.baselines import append_fern_layer, refit_leaves
from adaptdet.methods.boosted.calibration import SceneCalibrator, rescale_offline_layers
from adaptdet.methods.boosted.result import BoostedAdaptation
from adaptdet.methods.boosted.training_set import SamplerSettings, WindowSet, split_samples
from adaptdet.progress import time_stage
from adaptdet.samples.collect import SampleSettings, SceneSamples, collect_samples
from adaptdet.scene.perspective import Perspective
from adaptdet.scene.priors import PriorWeights, ScenePriors
from adaptdet.training.cascade.boosting import Boosting, boost_layers
from adaptdet.training.cascade.replacement import LayerSelection, choose_layers, measure_layers
from adaptdet.training.cascade.windows import Examples
from adaptdet_runtime.errors import InputError, check_numbers, check_range

UPDATE_RULES = ("replace", "incremental", "ferns", "none")
MIN_ALIGNED_SAMPLES = 10
SMALL_HEIGHT_FRACTIONS = (0.7, 0.95)  # Of min_height: the range of the extra scan for smaller people
DRAFT_TREE_DIVISOR = 4  # Layers that only serve to mine negatives or to try a cut have this many times fewer trees.


@dataclass(frozen=True)
class Boosted(Method):
    """Adapts a boosted cascade. `collect_samples` is the paper's section 2, and `train` is its section 3.

    Example:
        >>> result = adaptdet.adapt("square.mp4", method=Boosted(cut=15))  # doctest: +SKIP
    """

    name = "boosted"
    detector_kinds = ("cascade",)

    samples: SampleSettings = field(default_factory=SampleSettings)
    crowd_share: float = 0.6  # The fraction of the synthetic positives that are in groups. The paper has none.
    update: str = "replace"  # Or a baseline: "incremental", "ferns", or "none" for the priors alone
    cut: int | None = None  # Keep exactly this many offline layers, instead of learning which to keep.
    trees: int = 512
    layers: int = 6
    trust: float = 0.5  # The weight of the new layers relative to the offline ones
    rounds: int = 2  # Of hard negative mining and boosting
    boosting: Boosting = field(default_factory=lambda: Boosting(rate=0.15, candidates=256, sample=2000))
    # The paper has none of these.
    priors: bool = True  # Learn the perspective and the background.
    smaller_people: bool = True  # Also mine people just below min_height.
    negatives_from_frames: bool = True  # Mine hard negatives anywhere in the frames, and not only near positives.
    hidden_share: float = 0.15  # The fraction of the positives that get a synthetic occlusion

    def __post_init__(self) -> None:
        check_numbers(self, prefix="method.")
        if self.update not in UPDATE_RULES:
            raise InputError(f"update must be one of {', '.join(UPDATE_RULES)}, but is {self.update!r}.")
        for name in ("trees", "layers", "rounds"):
            check_range(f"method.{name}", getattr(self, name), 1)
        for name in ("crowd_share", "hidden_share"):
            check_range(f"method.{name}", getattr(self, name), 0, 1)
        check_range("method.trust", self.trust, 0, 1, above=True)

    def adapt(self, detector: Detector, video: Video, seed: int = 0, scan: Scan = Detector.scan) -> Adaptation:
        """Adapt a cascade, as `Method.adapt` describes. If anything is adapted, the result is a `BoostedAdaptation`.

        Raises:
            InputError: if `detector` is not a cascade, or has fewer layers than `cut`.
        """
        if not isinstance(detector, Cascade):
            raise InputError(f"The boosted method adapts a cascade, not a {detector.kind}. Set detector=cascade.")
        if self.cut is not None and not 0 <= self.cut <= len(detector.layers):
            raise InputError(f"cut must be from 0 to the cascade's {len(detector.layers)} layers, but is {self.cut}.")
        with time_stage("detect"):
            detections = scan(detector, video)
            if self.smaller_people:
                detections = _add_smaller_people(detections, detector, video, scan)
        samples = collect_samples(video, detections, detector.layout.window, self.samples, seed, detector.device)
        if len(samples.aligned) < MIN_ALIGNED_SAMPLES:
            note = f"Only {len(samples.aligned)} aligned samples were found, so the generic detector is kept as it is."
            return Adaptation(detector, samples.tracks, adapted=False, notes=[note])

        priors = None
        if self.priors:
            in_background = samples.negative_sampler.in_background
            priors = ScenePriors(video.width, video.height, samples.perspective, samples.background, in_background)
        cascade, facts, notes = self.train(detector, samples, priors, seed)
        with time_stage("draw samples"):
            sheets = samples.sheets()
            sample_boxes = samples.compute_sample_boxes()
        return BoostedAdaptation(
            lower_threshold(cascade.with_priors(priors)),
            samples.tracks,
            notes=[*samples.notes, *notes],
            facts={"aligned_samples": len(samples.aligned), "camera_moves": samples.background is None} | facts,
            sheets=sheets,
            sample_boxes=sample_boxes,
        )

    def train(
        self, detector: Cascade, samples: SceneSamples, priors: ScenePriors | None, seed: int
    ) -> tuple[Cascade, dict[str, Any], list[str]]:
        """Keep the offline layers that remain effective in the scene, and boost new layers after them (section 3).

        Args:
            detector: the offline cascade, which is not changed.
            samples: from `collect_samples`.
            priors: restrict the scans for hard negatives.
            seed: of the sampling and the boosting.

        Returns:
            The adapted cascade, and entries for `Adaptation.facts` and `Adaptation.notes`.
        """
        if self.update == "none":
            return detector, {}, []
        generator = torch.Generator().manual_seed(seed)
        sampler_settings = SamplerSettings(self.crowd_share, self.hidden_share, self.negatives_from_frames)
        samplers = split_samples(samples, detector.layout, sampler_settings, generator)
        training, held_out = (WindowSet.from_sampler(sampler) for sampler in samplers)
        calibrator = SceneCalibrator(
            detector, held_out.positives.T.contiguous(), training.positives[::10].T.contiguous()
        )

        offline_layers = rescale_offline_layers(detector)
        cascade = calibrator.make_cascade(offline_layers)
        selection = LayerSelection.from_cut(len(offline_layers) if self.cut is None else self.cut)
        draft_tree_count = max(self.trees // DRAFT_TREE_DIVISOR, 1)
        facts: dict[str, Any] = {}
        notes = []
        for round_index in range(self.rounds):
            is_last_round = round_index == self.rounds - 1
            training = training.with_hard_negatives(cascade, priors)
            held_out = held_out.with_hard_negatives(cascade, priors)
            if not len(training.negatives) or not len(held_out.negatives):
                return detector, {}, ["No region of the video is free of people, so the offline layers are kept."]
            extend_layers = partial(self._extend_layers, training.to_examples(), detector.layout, generator)
            if is_last_round and self.update == "replace":
                with time_stage("choose layers"):
                    held_out_examples = held_out.to_examples()
                    if self.cut is None:
                        extend_draft = partial(extend_layers, draft_tree_count)
                        person_count = len(held_out.sampler.tracks)
                        selection = choose_layers(offline_layers, held_out_examples, person_count, extend_draft)
                    facts["layers"] = measure_layers(detector.layers, held_out_examples) | asdict(selection)
                notes.append(_describe_selection(selection, len(offline_layers), min(self.layers, self.trees)))
            with time_stage("boost"):
                tree_count = self.trees if is_last_round else draft_tree_count
                cascade = calibrator.make_cascade(extend_layers(tree_count, selection.apply(offline_layers)))
        return cascade, facts | {"positives": len(training.positives), "negatives": len(training.negatives)}, notes

    def _extend_layers(
        self, examples: Examples, layout: Layout, generator: Generator, tree_count: int, kept_layers: Layers
    ) -> Layers:
        """Apply the `update` rule to `kept_layers`. By default, boosting continues from their sum."""
        if self.update == "incremental":
            return refit_leaves(kept_layers, examples)
        if self.update == "ferns":
            return append_fern_layer(kept_layers, examples, layout, generator)
        initial_sums = kept_layers.compute_outputs(examples.windows).sum(0)
        new_layers = boost_layers(examples, layout, tree_count, self.layers, self.boosting, generator, initial_sums)
        return Layers.cat([kept_layers, new_layers.with_weights(torch.full_like(new_layers.floors, self.trust))])


def _add_smaller_people(detections: Detections, detector: Cascade, video: Video, scan: Scan) -> Detections:
    """Add detections just below min_height. Those people would otherwise be mined in boxes too large for them."""
    settings = detector.settings
    min_height = max(SMALL_HEIGHT_FRACTIONS[0] * settings.min_height, 8)
    max_height = SMALL_HEIGHT_FRACTIONS[1] * settings.min_height
    perspective = Perspective.fit(detections.above(settings.threshold).boxes)
    if perspective is None or min_height > max_height:
        return detections
    row_priors = ScenePriors(video.width, video.height, perspective, weights=PriorWeights(height=0, band=5))
    small_detector = detector.with_settings(min_height=min_height, max_height=max_height).with_priors(row_priors)
    merged = Detections.cat([detections, scan(small_detector, video)])
    by_frame = (merged[rows] for _, rows in merged.group_by_frame())
    return Detections.cat(
        frame[suppress_non_maxima(frame.boxes, frame.scores, settings.overlap, settings.overlap_of_smaller)]
        for frame in by_frame
    )


def _describe_selection(selection: LayerSelection, offline_count: int, new_count: int) -> str:
    dropped = [str(index + 1) for index in range(offline_count) if index not in selection.kept]
    exceptions = f" (not {', '.join(dropped)})" if dropped and selection.kept else ""
    return (
        f"Kept {len(selection.kept)} of the {offline_count} offline layers{exceptions}, "
        f"and boosted {new_count} new ones."
    )
