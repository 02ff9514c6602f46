"""The interface of an adaptation method, and the steps that all methods share."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeVar

import numpy as np
from torch import Tensor

from adaptdet.boxes import Detections, compute_person_iou
from adaptdet.detectors.base import Detector
from adaptdet.detectors.loader import load
from adaptdet.io.video import Video
from adaptdet.mining.frame_selection import FrameSelection, select_training_frames
from adaptdet.mining.redaction import inpaint_excluded_region, redact_faces
from adaptdet.mining.segments import SHORT_VIDEO_FRAMES
from adaptdet.mining.static import MIN_STATIC_SECONDS, find_persistent_boxes
from adaptdet.progress import time_stage
from adaptdet.pseudolabels import StillFigures
from adaptdet.scene.background import Background
from adaptdet.scene.motion import is_camera_moving
from adaptdet.scene.region import Region
from adaptdet_runtime.detection.view import View
from adaptdet_runtime.geometry import compute_centres, compute_ioa

SAMPLE_FRAME_COUNT = 8  # Frames used to match a video with a model's camera, and to find still figures
MAX_THRESHOLD_DECREASE = 0.4  # An SVM margin. At this decrease, precision is still about the generic detector's.
STATIC_SCORE_HEADROOM = 0.3  # How far a statue's score in a frame can exceed its score in the background image

Scan = Callable[[Detector, Video], Detections]
AnyDetector = TypeVar("AnyDetector", bound=Detector)


@dataclass(frozen=True, eq=False)
class Adaptation:
    """An adapted detector, with the method's training samples and diagnostics. A method may return a subclass."""

    detector: Detector
    mined: Detections  # The boxes that the method used as positives, with track numbers
    adapted: bool = True  # False if there was nothing to learn from, and `detector` is the initial one.
    notes: list[str] = field(default_factory=list)  # Sentences for the user: what was chosen, and why
    rounds: list[Detector] = field(default_factory=list)  # The detector after each outer loop
    facts: dict[str, Any] = field(default_factory=dict)  # JSON values for metrics.json, such as counts and curves
    sheets: dict[str, Tensor] = field(default_factory=dict)  # By title, a few (N, H, W, 3) uint8 images
    matrices: dict[str, Tensor] = field(default_factory=dict)  # By title, a signed matrix to show as a heat map
    still_figures: StillFigures = field(default_factory=StillFigures.empty)  # Listed for every method


@dataclass(frozen=True)
class Method(ABC):
    """An adaptation algorithm. Its fields are its settings, which Hydra sets as `method.NAME=VALUE`."""

    name: ClassVar[str]
    detector_kinds: ClassVar[tuple[str, ...]]  # The kinds that it can adapt. The first is its default.
    finds_still_figures: ClassVar[bool] = False  # Whether `adapt` fills `Adaptation.still_figures` itself

    @classmethod
    def supports_detector(cls, kind: str) -> bool:
        """Whether it can adapt `kind`. A method that takes external detectors needs only boxes, so it takes any."""
        return kind in cls.detector_kinds or "outside" in cls.detector_kinds

    @property
    def frame_budget(self) -> int:
        """The maximum number of frames to learn from."""
        return max(SHORT_VIDEO_FRAMES, getattr(self, "max_frames", SHORT_VIDEO_FRAMES) or sys.maxsize)

    def get_frame_budget(self, video: Video) -> int:
        """Return `frame_budget`, or the length of a `video` of at most `SHORT_VIDEO_FRAMES` frames."""
        return self.frame_budget if len(video) > SHORT_VIDEO_FRAMES else SHORT_VIDEO_FRAMES

    def get_fast_detector(self, detector: Detector) -> Detector:
        """Return a detector fast enough for every frame, to find people who are only partly in an excluded region."""
        return detector

    @abstractmethod
    def adapt(self, detector: Detector, video: Video, seed: int = 0, scan: Scan = Detector.scan) -> Adaptation:
        """Run the algorithm.

        Args:
            detector: the initial detector, which must not be modified.
            video: the frames to learn from.
            seed: determines every random choice.
            scan: `Detector.scan`, or a cached equivalent.
        """

    def adapt_to_camera(
        self, detector: Detector, video: Video | FrameSelection, seed: int = 0, scan: Scan = Detector.scan
    ) -> Adaptation:
        """Run `adapt` on raw footage, which may be long, change its view, or have an excluded region.

        The arguments are those of `adapt`, except that `video` may also be frames that are already selected.
        """
        selection = video
        if not isinstance(selection, FrameSelection):
            with time_stage("choose frames"):
                selection = select_training_frames(selection, self.get_frame_budget(selection))
        frames = selection.frames
        region = get_applicable_region(detector, frames)
        unmasked_detector = detector.for_image(next(iter(frames)).image).excluding(None)
        training_video = frames
        if region:
            training_video, scan = mask_excluded_region(region, self.get_fast_detector(unmasked_detector), frames, scan)

        result = self.adapt(unmasked_detector, training_video, seed, scan)
        if result.adapted and not self.finds_still_figures:
            with time_stage("list still figures"):
                result = _add_still_figures(result, unmasked_detector, training_video, scan)

        if result.adapted:
            final_detector = _finalise_camera(result.detector, frames, region, result.still_figures)
        else:
            final_detector = result.detector.excluding(detector.region)
        return replace(
            result,
            detector=final_detector,
            mined=region.filter_detections(result.mined, frames.width, frames.height) if region else result.mined,
            notes=[*selection.notes, *result.notes],
            rounds=[_finalise_camera(model, frames, region, result.still_figures) for model in result.rounds],
        )


def lower_threshold(detector: AnyDetector) -> AnyDetector:
    """Lower the default threshold of a detector with a background prior, which suppresses the clutter it was set for.

    The new threshold stays above the score of any statue in the background image. A threshold that the user or an
    earlier run has changed is kept.
    """
    priors = detector.priors
    default_threshold = type(detector.settings).threshold
    if not (priors and priors.background) or detector.threshold != default_threshold:
        return detector
    min_threshold = default_threshold - MAX_THRESHOLD_DECREASE
    clutter = detector.detect(priors.background.image, min_threshold - STATIC_SCORE_HEADROOM).to("cpu")
    if priors.in_background is not None:
        clutter = clutter[(compute_ioa(clutter.boxes[:, None], priors.in_background.cpu()) < 0.5).all(1)]
    threshold = max([min_threshold, *(clutter.scores + STATIC_SCORE_HEADROOM).tolist()])
    return detector.with_settings(threshold=round(min(threshold, default_threshold), 2))


def get_applicable_region(detector: Detector, video: Video) -> Region | None:
    """Return the detector's excluded region, or None if that is tied to a camera other than the video's."""
    region = detector.region
    if not (region and region.tied):
        return region
    is_same_camera = any(detector.camera.estimate_shift(image) for _, image in video.spread(SAMPLE_FRAME_COUNT))
    return region if is_same_camera else None


def mask_excluded_region(region: Region, detector: Detector, video: Video, scan: Scan) -> tuple[Video, Scan]:
    """Hide an excluded region from a method.

    Args:
        region: the region to hide.
        detector: scans every frame, so that people who are only partly in the region are preserved.
        video: the training frames.
        scan: `Detector.scan`, or a cached equivalent.

    Returns:
        The video with the background inpainted in the region, and a `scan` that reports no detection there.
    """

    def scan_outside_region(scanning_detector: Detector, frames: Video) -> Detections:
        detections = scan(scanning_detector, frames.with_transform(None))  # The cache is keyed by the source frames.
        if frames.clips != video.clips:
            return detections
        return region.filter_detections(detections, video.width, video.height)

    with time_stage("empty the region"):
        people = scan_outside_region(detector, video).as_margins()
        return inpaint_excluded_region(video, region, people, load_inpainting_detector(detector)), scan_outside_region


def load_inpainting_detector(detector: Detector) -> Detector:
    """Load the bundled cascade that finds posters and seated people in the background of an excluded region."""
    return load("cascade", min_height=max(detector.settings.min_height, 30))


def _finalise_camera(detector: Detector, video: Video, region: Region | None, still_figures: StillFigures) -> Detector:
    """Store the region and the frame size in an adapted detector, and redact the faces in its background image."""
    camera = replace(detector.camera, region=region).with_frame_size(video.width, video.height)
    if camera.priors and camera.priors.background and len(still_figures):
        background = Background(redact_faces(camera.priors.background.image, still_figures.boxes))
        camera = replace(camera, priors=replace(camera.priors, background=background))
    if region and not (camera.priors or camera.view or is_camera_moving(video)):
        camera = replace(camera, view=View.from_background(Background.learn(video).image.numpy()))
    return detector.with_camera(camera)


def _add_still_figures(result: Adaptation, initial_detector: Detector, video: Video, scan: Scan) -> Adaptation:
    """List the figures that `initial_detector` finds at a fixed position, and whether the adapted one keeps them."""
    frames = video.spread(SAMPLE_FRAME_COUNT)
    if len(frames) < 3 or np.ptp(video.times[list(frames.numbers)]) < MIN_STATIC_SECONDS:
        return result
    figures = find_persistent_boxes(scan(initial_detector, frames).above(initial_detector.threshold), len(frames))
    if not len(figures) or is_camera_moving(video):
        return result
    detections = result.detector.scan(frames).above(result.detector.threshold)
    is_person = (compute_person_iou(figures.boxes[:, None], detections.boxes) > 0.5).sum(1) >= len(frames) / 2
    notes = list(result.notes)
    if not is_person.all():
        positions = "; ".join(f"({x:.0f}, {y:.0f})" for x, y in compute_centres(figures.boxes[~is_person]).tolist())
        notes.append(
            f"Figures that never move were taken for statues or posters and dropped, at {positions}. "
            "The report shows them."
        )
    return replace(result, still_figures=StillFigures(figures.boxes, figures.frames, is_person), notes=notes)
