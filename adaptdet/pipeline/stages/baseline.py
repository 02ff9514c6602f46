"""Choose the frames on which the baseline detector is compared with the adapted one, and scan them with it."""

from dataclasses import dataclass

from adaptdet.boxes import Detections
from adaptdet.detectors.base import Detector
from adaptdet.io.video import Video
from adaptdet.methods.base import Adaptation, get_applicable_region
from adaptdet.methods.distill.result import DistillAdaptation, Distillation
from adaptdet.mining.segments import SHORT_VIDEO_FRAMES, sample_segments
from adaptdet.pipeline.cache import CachedScan
from adaptdet.pipeline.stages.preparation import PreparedRun

MAX_TEACHER_FRAMES = 24  # Frames that a teacher scans only for the comparison
MAX_UPDATE_FRAMES = 120  # Frames on which an update is compared with the previous model


@dataclass(frozen=True, eq=False)
class Coverage:
    """The test frames that each of a run's results covers."""

    test: Video
    compared: Video  # The frames of generic.txt: all of `test`, unless that is long or the baseline is slow
    scored: Video  # The subset of `compared` on which every result is evaluated
    scans_all_frames: bool  # Whether adapted.txt covers `test`. A teacher that was not distilled is too slow for that.

    def describe(self) -> list[str]:
        """Return a note for the user if the comparison omits frames, and otherwise no note."""
        if len(self.compared) >= len(self.test):
            return []
        extent = "them all" if self.scans_all_frames else "only those too"
        return [
            f"generic.txt and the comparison with it cover {len(self.compared):,} of the {len(self.test):,} frames, "
            f"which metrics.json lists. adapted.txt and tracks.txt cover {extent}."
        ]


def scan_baseline(
    prepared: PreparedRun, adaptation: Adaptation, training_frames: Video, scan: CachedScan
) -> tuple[Coverage, Detections]:
    """Scan the test frames, or a sample of them, with the baseline detector.

    Args:
        prepared: the run.
        adaptation: the method's result. A teacher's detections in its key frames are reused.
        training_frames: the frames that were selected for the method.
        scan: the cached scan that the method used.

    Returns:
        The coverage, and the baseline's detections in `coverage.compared`.
    """
    scans_all_frames = adaptation.adapted or not isinstance(adaptation, DistillAdaptation)
    if isinstance(adaptation, DistillAdaptation) and not prepared.previous_run:
        return _scan_with_teacher(prepared, adaptation.distillation, scan, scans_all_frames)
    if prepared.previous_run:
        max_frames = MAX_UPDATE_FRAMES
    else:
        max_frames = prepared.run.max_frames or max(prepared.frame_budget, SHORT_VIDEO_FRAMES)
    compared, scored = _select_frames(prepared, training_frames.spread(max_frames), max_frames, are_key_frames=False)
    coverage = Coverage(prepared.inputs.test, compared, scored, scans_all_frames)
    return coverage, _scan_outside_region(prepared.baseline_detector, compared, scan)


def _scan_with_teacher(
    prepared: PreparedRun, distillation: Distillation, scan: CachedScan, scans_all_frames: bool
) -> tuple[Coverage, Detections]:
    """A teacher may take seconds per frame, so it is compared on its key frames where possible."""
    inputs = prepared.inputs
    key_frames = inputs.training.select(distillation.key_frames)
    max_frames = min(len(key_frames), MAX_TEACHER_FRAMES)
    compared, scored = _select_frames(prepared, key_frames, max_frames, are_key_frames=True)
    scanned_numbers = set(distillation.key_frames) if inputs.test is inputs.training else set()
    remaining_frames = compared.select(set(compared.numbers) - scanned_numbers)
    teacher = prepared.initial_detector.with_settings(**distillation.teacher_settings)
    reused_detections = distillation.teacher_detections.select_frames(scanned_numbers)
    detections = Detections.cat([reused_detections, _scan_outside_region(teacher, remaining_frames, scan)])
    coverage = Coverage(inputs.test, compared, scored, scans_all_frames)
    return coverage, detections[detections.frames.argsort(stable=True)]


def _select_frames(
    prepared: PreparedRun, scanned_frames: Video, max_frames: int, are_key_frames: bool
) -> tuple[Video, Video]:
    """Return the compared and the scored frames: about `max_frames` at most, besides the method's `scanned_frames`."""
    inputs = prepared.inputs
    test = inputs.test
    if len(test) <= max_frames:
        return test, test
    is_training_video = test is inputs.training
    # Mined frames are biased towards the adapted detector, so evaluation takes evenly spaced labelled frames.
    preferred = scanned_frames if are_key_frames and is_training_video else None
    scored = inputs.sample_labelled_frames(max_frames, prepared.min_height, preferred)
    if is_training_video:
        return scanned_frames.select({*scanned_frames.numbers, *scored.numbers}), scored
    if len(scored):
        return scored, scored
    return test.spread(max_frames) if are_key_frames else sample_segments(test, max_frames), scored


def _scan_outside_region(detector: Detector, video: Video, scan: CachedScan) -> Detections:
    """Apply the excluded region after the scan, so that the method's cached scan is reused."""
    region = get_applicable_region(detector, video) if len(video) else None
    detections = scan(detector.excluding(None), video, "Before adaptation")
    return region.filter_detections(detections, video.width, video.height) if region else detections
