"""The teacher: a starting detector that labels key frames and verification crops, on a budget."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from adaptdet.boxes import Detections
from adaptdet.detectors.base import Detector
from adaptdet.detectors.detr import Detr
from adaptdet.detectors.downloads import FetchError
from adaptdet.detectors.ensemble import fuse_detections
from adaptdet.detectors.loader import load
from adaptdet.detectors.teaching import MARGIN_CALIBRATION, TeacherTraits
from adaptdet.io.download import is_offline
from adaptdet.io.video import Video
from adaptdet.methods.base import Scan
from adaptdet.methods.distill.labelling_settings import MIN_MARGIN, LabellingSettings
from adaptdet.methods.distill.scene_profile import SceneProfile
from adaptdet.methods.distill.settings import DistillSettings
from adaptdet.methods.distill.verification_crops import (
    CROPS_PER_MOSAIC,
    MOSAIC_SIDE,
    CropQuery,
    decode_mosaics,
    render_mosaics,
)
from adaptdet.scene.camera import Camera

MIN_PYRAMID_PERSON_SIZE = 45  # For smaller people, a second opinion that scans a pyramid is dropped...
PYRAMID_HEIGHT_RATIO = 0.65  # ...and otherwise its `min_height` is this fraction of their size.
CROP_MIN_HEIGHT = 44
MAX_MOSAIC_COUNT = 60  # Per batch of queries
MIN_FRAME_SECONDS = 1e-3

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Teacher:
    """Wraps any detector. It reads only the detector's `teacher_traits` and `score_calibration`, never its type."""

    detector: Detector
    scan: Scan = Detector.scan
    second_opinion: Detector | None = None  # Fused with the detector in the key frames
    settings: LabellingSettings = field(default_factory=LabellingSettings)
    can_verify_crops: bool = True

    @classmethod
    def from_detector(cls, detector: Detector, scan: Scan, settings: DistillSettings) -> Self:
        """Wrap `detector`, with the second opinion that its traits name. `scan` may cache its results."""
        traits = detector.teacher_traits
        second_opinion = None
        if settings.second_opinion and traits.second_opinion:
            second_opinion = load(traits.second_opinion).to(detector.device)
        return cls(detector.to_teacher(), scan, second_opinion, settings.labelling, not traits.is_precomputed)

    @property
    def traits(self) -> TeacherTraits:
        return self.detector.teacher_traits

    def get_scale_settings(self) -> dict[str, Any]:
        """Return the detector's settings that `with_scene` may have chosen."""
        names = ("zoom", "min_height") if self.traits.zoom_rule else ("min_height",)
        return {name: getattr(self.detector.settings, name) for name in names}

    def with_scene(self, scene: SceneProfile) -> Self:
        """Return a copy set up for the scene's person size and active window, where those are known."""
        second_opinion = self.second_opinion
        if second_opinion and second_opinion.teacher_traits.zoom_rule:
            second_opinion = _apply_zoom_rule(second_opinion, scene)
        elif second_opinion and scene.person_size and scene.person_size >= MIN_PYRAMID_PERSON_SIZE:
            second_opinion = second_opinion.with_settings(min_height=round(PYRAMID_HEIGHT_RATIO * scene.person_size))
        else:
            second_opinion = None
        return replace(self, detector=_apply_zoom_rule(self.detector, scene), second_opinion=second_opinion)

    def with_crop_support_tested(self, video: Video, people: Detections) -> Self:
        """Return a copy that knows whether the detector accepts mosaics, tested on `people` that it found itself."""
        if not self.traits.may_reject_crops:
            return self
        queries = [CropQuery(int(person.frames), person.boxes[0]) for person in people[:CROPS_PER_MOSAIC]]
        try:
            results = self.verify_crops(video, queries or [CropQuery(video.numbers[0], torch.tensor([0.0, 0, 9, 9]))])
        except Exception:  # A user's function may raise anything for an image of another size.
            return replace(self, can_verify_crops=False)
        return replace(self, can_verify_crops=not queries or bool(results.scores.median() > MIN_MARGIN))

    def count_affordable_key_frames(self, video: Video, seconds: float) -> int:
        """Return the number of frames of `video` that can be labelled in `seconds` of nominal time."""
        detectors = filter(None, (self.detector, self.second_opinion))
        frame_seconds = sum(detector.estimate_frame_seconds(video.width, video.height) for detector in detectors)
        return int(seconds / max(frame_seconds, MIN_FRAME_SECONDS))

    def count_affordable_crops(self, seconds: float) -> int:
        """Return the number of verification crops that can be classified in `seconds` of nominal time."""
        if not self.can_verify_crops:
            return 0
        mosaic_seconds = self._make_crop_detector().estimate_frame_seconds(MOSAIC_SIDE, MOSAIC_SIDE)
        return min(int(seconds / max(mosaic_seconds, MIN_FRAME_SECONDS)), MAX_MOSAIC_COUNT) * CROPS_PER_MOSAIC

    def detect_frames(self, video: Video) -> tuple[Detections, Detections]:
        """Return the detector's raw detections in `video`, and those fused with the second opinion, as margins."""
        raw_detections = self.scan(self.detector, video)
        detections = convert_to_margins(self.detector, raw_detections)
        if self.second_opinion:
            second_detections = convert_to_margins(self.second_opinion, self.scan(self.second_opinion, video))
            total_weight = 1 + self.settings.second_opinion_weight
            detections = fuse_detections(detections, second_detections, 1 / total_weight, MIN_MARGIN, keep_boxes=True)
            # A weighted sum rather than a mean, so that a box that only the teacher finds keeps its margin
            detections = replace(detections, scores=MIN_MARGIN + (detections.scores - MIN_MARGIN) * total_weight)
        return raw_detections, detections

    def verify_crops(self, video: Video, queries: Sequence[CropQuery]) -> Detections:
        """Return one row per query: the person at the centre of its crop, or else the queried box with MIN_MARGIN."""
        if not queries:
            return Detections.empty()
        detector = self._make_crop_detector()
        detections = convert_to_margins(detector, self.scan(detector, render_mosaics(video, queries)))
        return decode_mosaics(detections, queries, self.settings.verification)

    def _make_crop_detector(self) -> Detector:
        detector = self.second_opinion if self.second_opinion and self.traits.delegates_verification else self.detector
        changes: dict[str, Any] = {"max_height": None, "min_height": CROP_MIN_HEIGHT}
        if zoom_rule := detector.teacher_traits.zoom_rule:
            changes |= {"zoom": 1.0, "window": None} if zoom_rule.has_window else {"zoom": 1.0}
        return detector.with_camera(Camera()).with_settings(**changes)


def load_default_teacher(**settings: Any) -> Detector:
    """Load DETR-R50 or, if it cannot be fetched or downloads are forbidden, the larger bundled network."""
    try:
        if not is_offline():
            return load(Detr.kind, **settings)
        cause = "ADAPTDET_OFFLINE is set."
    except FetchError as error:
        cause = str(error)
    logger.warning("%s The bundled network and the DPM teach instead of DETR-R50, which is more accurate.", cause)
    return load("net-large", **settings)


def convert_to_margins(detector: Detector, detections: Detections) -> Detections:
    """Apply the detector's score calibration to its `detections`, and drop those that it maps to clutter."""
    if detector.score_calibration == MARGIN_CALIBRATION:
        return detections
    margins = detector.score_calibration.to_margins(detections.scores)
    return replace(detections, scores=margins, probabilities=False)[margins > MIN_MARGIN]


def _apply_zoom_rule(detector: Detector, scene: SceneProfile) -> Detector:
    """Choose the zoom of a single-scale detector, unless the user has set one."""
    zoom_rule = detector.teacher_traits.zoom_rule
    if zoom_rule is None or detector.settings.zoom:
        return detector
    x1, y1, x2, y2 = scene.active_window or (0, 0, scene.video.width, scene.video.height)
    changes: dict[str, Any] = {"zoom": zoom_rule.compute_zoom((x2 - x1) * (y2 - y1), scene.person_size)}
    if zoom_rule.has_window:
        changes["window"] = scene.active_window
    if zoom_rule.min_height:
        changes["min_height"] = zoom_rule.min_height
    return detector.with_settings(**changes)
