"""Online sample collection: section 2 of the boosted adaptation paper, from detections to training samples."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from adaptdet.boxes import Detections, clip_boxes
from adaptdet.copy_paste.cutouts import CutoutBatch
from adaptdet.copy_paste.dictionary_segmentation import DEFAULT_SPARSITY, extract_cutout_batch
from adaptdet.copy_paste.layout import PlacementModel
from adaptdet.copy_paste.mask_dictionary import MaskDictionary
from adaptdet.copy_paste.selection import find_isolated, sample_rows_evenly, subsample_tracks
from adaptdet.features.crops import Window
from adaptdet.io.video import Video
from adaptdet.mining.links import Clock
from adaptdet.mining.survey import learn_priors
from adaptdet.progress import time_stage
from adaptdet.samples.alignment import select_aligned, smooth_tracks
from adaptdet.samples.baseline import fit_foreground_boxes
from adaptdet.samples.negatives import NegativeSampler, NegativeScene, crop_negative_patches
from adaptdet.samples.patches import crop_patches
from adaptdet.samples.synthesis import synthesize_positives
from adaptdet.samples.tracker import TemplateTrackerSettings, track_people
from adaptdet.scene.background import Background
from adaptdet.scene.perspective import Perspective
from adaptdet_runtime.errors import InputError, check_numbers, check_range
from adaptdet_runtime.geometry import compute_ioa

SHEET_SIZE = 20  # Patches in a contact sheet
BASELINE_FRAMES = 150
MAX_HEIGHT_DEVIATION = 4.0  # Standard deviations from the height that the perspective predicts
MIN_IN_FRAME_FRACTION = 0.9  # Of a positive's box


@dataclass(frozen=True)
class SampleSettings:
    """The settings of section 2. docs/samples.md describes them."""

    follow: TemplateTrackerSettings = field(default_factory=TemplateTrackerSettings)  # Includes mu and theta_1
    min_confidence: float = 0.5  # c of Eq. 1. With mu = 0.8, this allows three frames after a detection.
    eta: float = 1.0  # Of Eq. 3
    sparsity: int = DEFAULT_SPARSITY  # s of Eq. 5
    negative_max_overlap: float = 0.3  # theta_2
    negative_min_overlap: float = 0.1  # theta_3
    synthetic: int = 5000
    company: float = 0.3  # The fraction of synthetic positives with a second person behind. The paper has none.
    suspect_threshold: float = -0.7  # A detection with this score may be a person, so it is not made a negative.
    max_positives: int = 3000
    max_cutouts: int = 600
    masks: str | None = None  # The path of a dictionary from `adaptdet train masks`, instead of the bundled one

    def __post_init__(self) -> None:
        check_numbers(self, ("suspect_threshold",), "method.samples.")
        for name in ("min_confidence", "company"):
            check_range(f"method.samples.{name}", getattr(self, name), 0, 1)
        for name in ("sparsity", "max_positives", "max_cutouts"):
            check_range(f"method.samples.{name}", getattr(self, name), 1)
        if not self.negative_min_overlap < self.negative_max_overlap <= 1:
            raise InputError(
                "negative_min_overlap must be below negative_max_overlap, both from 0 to 1, but they are "
                f"{self.negative_min_overlap} and {self.negative_max_overlap}."
            )


@dataclass(frozen=True, eq=False)
class SceneSamples:
    """The training samples of one video. Patches are (N, height, width, 3) uint8 in `window`, on one device."""

    video: Video
    window: Window
    settings: SampleSettings
    responses: Detections  # Every tracking response, scored by Eq. 1
    tracks: Detections  # The responses, smoothed, without static false positives and boxes of an impossible height
    aligned: Detections  # P_o
    unaligned: Detections  # Confident responses that failed Eq. 3
    positives: Tensor  # A patch for each row of `aligned`
    background: Background | None  # None for a moving camera
    perspective: Perspective | None
    cutouts: CutoutBatch | None  # None if nothing can be synthesized
    negative_sampler: NegativeSampler

    @property
    def placement(self) -> PlacementModel:
        """The distribution of the aligned samples' positions."""
        return PlacementModel(self.aligned.boxes, self.perspective, self.video.width, self.video.height)

    def synthesize(self, count: int | None = None, seed: int = 0, tracks: Tensor | None = None) -> Tensor:
        """Synthesize positive patches (section 2.2).

        Args:
            count: the number of patches; by default, `settings.synthetic`.
            seed: of the random choices.
            tracks: the track numbers of the people to use; by default, all.

        Returns:
            `count` patches, or none if those people have no cut-outs.
        """
        cutouts = self.cutouts
        if cutouts and tracks is not None:
            cutouts = cutouts.select_tracks(tracks)
        if not cutouts or not self.background:
            return self.positives[:0]
        count = self.settings.synthetic if count is None else count
        generator = torch.Generator().manual_seed(seed)
        return synthesize_positives(cutouts, self.background, self.placement, count, generator, self.settings.company)

    def negatives(self, count: int, seed: int = 0) -> Tensor:
        """Sample at most `count` negative patches (section 2.3): up to half from N_r, and then the rest from N_b."""
        if not len(self.aligned):
            return self.positives
        generator = torch.Generator().manual_seed(seed)
        near_boxes = self.negative_sampler.sample_near_positives(count // 2, generator)
        near_patches = crop_negative_patches(near_boxes, self.window, self.positives.device)
        background_boxes = self.negative_sampler.sample_from_background(count - len(near_patches), generator)
        return torch.cat([near_patches, crop_negative_patches(background_boxes, self.window, self.positives.device)])

    def negative_scenes(self, count: int) -> Iterator[NegativeScene]:
        """Yield the images to scan for hard negatives: the background, if any, and `count` evenly spaced frames."""
        if background_scene := self.negative_sampler.make_background_scene():
            yield background_scene
        for frame_number, image in self.video.spread(count):
            yield self.negative_sampler.make_frame_scene(frame_number, image)

    @property
    def notes(self) -> list[str]:
        """Sentences for the user about what was collected."""
        if not len(self.aligned):
            return ["No person was detected confidently for long enough to give aligned samples."]
        track_count = len(self.aligned.tracks.unique())
        noun = "track" if track_count == 1 else "tracks"
        notes = [f"Collected {len(self.aligned):,} aligned samples from {track_count} {noun}."]
        if self.background is None:
            notes.append("The camera moves, so there is no background and no samples are synthesized.")
        elif not self.cutouts:
            notes.append("No person could be segmented from the background, so no samples are synthesized.")
        return notes

    def compute_sample_boxes(self) -> dict[str, Detections]:
        """Return the boxes of each collection scheme of the paper's Fig. 2. The baseline decodes some frames."""
        sample_boxes = {"aligned": self.aligned, "tracker": self.responses}
        if self.background:
            responses = self.responses.select_frames(self.video.spread(BASELINE_FRAMES).numbers)
            baseline = fit_foreground_boxes(self.video, responses, self.background)
            sample_boxes["tracker and background subtraction"] = baseline
        return sample_boxes

    def sheets(self) -> dict[str, Tensor]:
        """Return example patches of each step on the CPU, by title, for `Adaptation.sheets`."""
        unaligned = self.unaligned[sample_rows_evenly(self.unaligned, SHEET_SIZE)]
        sheets = {
            "Aligned samples": self.positives[sample_rows_evenly(self.aligned, SHEET_SIZE)],
            "Rejected as unaligned": crop_patches(self.video, unaligned, self.window),
        }
        if self.cutouts:
            cutouts = self.cutouts[sample_rows_evenly(self.cutouts.detections, SHEET_SIZE)]
            sheets["People to cut out"] = cutouts.patches
            step_names = ("background subtraction", "sparse reconstruction", "guided filter", "minimum merge")
            for step_name, masks in zip(step_names, cutouts.masks.split(1, -1), strict=True):
                sheets[f"Masks: {step_name}"] = masks.expand(-1, -1, -1, 3)
            sheets["Synthetic samples"] = self.synthesize(2 * SHEET_SIZE)
        sheets["Negatives: around people, then from the background"] = self.negatives(SHEET_SIZE)
        return {title: patches.cpu() for title, patches in sheets.items() if len(patches)}


def collect_samples(
    video: Video,
    detections: Detections,
    window: Window,
    settings: SampleSettings | None = None,
    seed: int = 0,
    device: torch.device | str = "cpu",
) -> SceneSamples:
    """Collect training samples from a video without labels.

    Args:
        video: the frames to collect from.
        detections: a scan of `video`, scored in SVM margins. Include the weak ones: they update tracks, and keep
            undetected people out of the negatives.
        window: the geometry of the patches.
        settings: by default, `SampleSettings()`.
        seed: of the subsampling.
        device: of the patches.

    Raises:
        InputError: if `settings.masks` is not a mask dictionary.
    """
    settings = settings or SampleSettings()
    detections = detections.to("cpu")
    dictionary = MaskDictionary.load(settings.masks)
    generator = torch.Generator().manual_seed(seed)
    with time_stage("follow people"):  # Eq. 1
        responses = track_people(video, detections, settings.follow)
    with time_stage("learn the scene"):
        scene = learn_priors(video, responses, frame_count=len(video), confidences=responses.scores)
    background = scene.priors.background
    perspective = scene.priors.perspective
    with time_stage("align samples"):  # Eq. 2 and 3
        tracks = smooth_tracks(scene.people, Clock.of(video))
        in_frame_fractions = compute_ioa(tracks.boxes, clip_boxes(tracks.boxes, video.width, video.height))
        confident = tracks[in_frame_fractions > MIN_IN_FRAME_FRACTION].above(settings.min_confidence)
        confident = subsample_tracks(confident, 2 * settings.max_positives, generator)
        if perspective:
            tracks = _drop_height_outliers(tracks, perspective)
            confident = _drop_height_outliers(confident, perspective)
        is_aligned = select_aligned(video, confident, settings.eta)
        aligned = subsample_tracks(confident[is_aligned], settings.max_positives, generator)
        positives = crop_patches(video, aligned, window, device)
    with time_stage("cut people out"):  # Eq. 5 to 7
        isolated = subsample_tracks(aligned[find_isolated(aligned, tracks)], settings.max_cutouts, generator)
        cutouts = None
        if background:
            cutouts = extract_cutout_batch(video, isolated, background, window, dictionary, settings.sparsity, device)
    negative_sampler = NegativeSampler(  # Eq. 9
        video,
        background,
        positives=aligned,
        tracked=scene.people,
        weak_detections=detections.above(settings.suspect_threshold),
        in_background=responses.boxes[:0] if scene.priors.in_background is None else scene.priors.in_background,
        max_overlap=settings.negative_max_overlap,
        min_overlap=settings.negative_min_overlap,
    )
    return SceneSamples(
        video=video,
        window=window,
        settings=settings,
        responses=responses,
        tracks=tracks,
        aligned=aligned,
        unaligned=confident[~is_aligned],
        positives=positives,
        background=background,
        perspective=perspective,
        cutouts=cutouts or None,
        negative_sampler=negative_sampler,
    )


def _drop_height_outliers(people: Detections, perspective: Perspective) -> Detections:
    return people[perspective.compute_deviation(people.boxes).abs() < MAX_HEIGHT_DEVIATION]
