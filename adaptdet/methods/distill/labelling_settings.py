"""The rules that decide a pseudo-label, as the settings `method.labelling.*`. docs/distill.md lists them."""

import math
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

from adaptdet_runtime.errors import InputError, check_range

MIN_MARGIN = -1.0  # The margin of clutter, and of a box that the teacher saw and did not detect
MAX_MARGIN = 2.0
STRATEGIES = ("auto", "key_frames", "crops")


def define_setting(default: float, low: float, high: float = math.inf) -> Any:
    """Return a dataclass field whose value must lie from `low` to `high`."""
    return field(default=default, metadata={"range": (low, high)})


@dataclass(frozen=True)
class SettingsGroup:
    """Settings whose numbers are range-checked: from 0 to 1, unless `define_setting` gives another range."""

    key_prefix: ClassVar[str]  # Of its keys in a config, for error messages

    def __post_init__(self) -> None:
        for setting in fields(self):
            if setting.type in (int, float):
                low, high = setting.metadata.get("range", (0, 1))
                check_range(f"{self.key_prefix}.{setting.name}", getattr(self, setting.name), low, high)


@dataclass(frozen=True)
class MotionSettings(SettingsGroup):
    """How background subtraction yields foreground masks and blobs."""

    key_prefix = "method.labelling.motion"

    high_threshold: int = define_setting(110, 0, 255)  # A blob needs a pixel above this foreground level...
    low_threshold: int = define_setting(45, 0, 255)  # ...and includes the connected pixels above this one.
    min_blob_area: int = define_setting(30, 1)  # In pixels of the mask
    max_blob_fraction: float = 0.25  # Of the frame. A larger blob is an illumination change.
    max_blob_count: int = define_setting(40, 1)  # Per frame
    link_iou: float = 0.3  # Links the blobs of consecutive frames into a track.
    min_foreground_fraction: float = 0.12  # Of a box that counts as moving


@dataclass(frozen=True)
class TrackLabelSettings(SettingsGroup):
    """How the student's tracks are built and classified."""

    key_prefix = "method.labelling.tracks"

    max_gap_seconds: float = define_setting(0.8, 0, 600)
    smoothing_seconds: float = define_setting(0.08, 0.01, 60)
    positive_box_weight: float = 0.8  # How far a student's box moves toward a matching teacher positive...
    doubtful_box_weight: float = 0.3  # ...and toward a matching doubtful box.
    min_positive_fraction: float = 0.3  # Of the teacher's observations of a track, for a positive track
    min_moving_fraction: float = 0.5  # Of a track's boxes, for a moving track
    self_training: bool = True  # Accept a moving track on the trained student's scores alone...
    student_quantile: float = 0.7  # ...if this quantile of them...
    min_student_margin: float = define_setting(0.2, MIN_MARGIN, MAX_MARGIN)  # ...reaches this margin...
    min_rejection_count: int = define_setting(2, 1)  # ...unless the teacher saw it this often and always rejected it.
    fill_gaps: bool = True  # Label the low-scoring boxes between a track's first and last confident box too.
    label_negatives: bool = True  # Otherwise rejected tracks are ignored.


@dataclass(frozen=True)
class ConfidenceSettings(SettingsGroup):
    """How margins become the soft target of a positive."""

    key_prefix = "method.labelling.confidence"

    minimum: float = 0.55  # At a margin of `method.sure`. With 1, all targets are hard.
    margin_range: float = define_setting(1.2, 0.01)  # The further margin at which the confidence reaches 1
    teacher_weight: float = define_setting(2.0, 0)  # Of the teacher's margin for a track, against 1 for the box's score


@dataclass(frozen=True)
class BlobSettings(SettingsGroup):
    """When a foreground blob becomes a positive, or an ignored region."""

    key_prefix = "method.labelling.blobs"

    label_positives: bool = True
    min_fit_iou: float = 0.6  # With a teacher positive, for a blob that outlines one whole person
    min_reference_iou: float = 0.2  # With a teacher positive, for a blob that the rest of its track is compared with
    max_log_area_ratio: float = define_setting(0.35, 0)  # Between a blob and the reference nearest in time
    max_log_size_ratio: float = define_setting(0.2, 0)
    conflict_overlap: float = 0.3  # From which a blob and another label describe the same object
    min_unexplained_fraction: float = 0.35  # A blob with more foreground than this outside all positives is ignored.


@dataclass(frozen=True)
class DuplicateSettings(SettingsGroup):
    """Which labels are dropped in favour of a better positive, so that the student learns to suppress them."""

    key_prefix = "method.labelling.duplicates"

    max_iou: float = 0.55
    max_part_ioa: float = 0.8  # A box with more than this fraction inside a positive...
    part_size_ratio: float = 0.72  # ...and under this fraction of its size covers a body part.
    teacher_bonus: float = 0.2  # Added to the confidence of the teacher's own boxes when positives are ranked


@dataclass(frozen=True)
class VerificationSettings(SettingsGroup):
    """Which verification crops the teacher sees, and which of its detections in them count."""

    key_prefix = "method.labelling.verification"

    budget_fraction: float = 0.22  # Of `method.teacher_seconds`, over all rounds
    min_unexplained_fraction: float = 0.7  # Of a blob's foreground outside all detections, for it to be verified
    min_blob_size_ratio: float = 0.6  # To the size of the smallest positives
    min_lying_aspect: float = define_setting(0.8, 0)  # A box with a greater width over height...
    min_lying_degrees: float = define_setting(45.0, 0, 90)  # ...and a greater tilt is rotated upright.
    max_centre_offset: float = 0.4  # Of a detection from the centre of the crop, as a fraction of its sides
    min_size_ratio: float = 0.68  # Of a detection to the queried box
    max_size_ratio: float = define_setting(1.65, 1)
    nms_iou: float = 0.3  # Among the detections from different crops of a frame
    max_key_frame_ioa: float = 0.6  # From which a detection in a crop repeats a positive of the whole frame


@dataclass(frozen=True)
class StillFigureSettings(SettingsGroup):
    """How a figure that never moves is classified. Correlations are of its edges between frames: people sway."""

    key_prefix = "method.labelling.still_figures"

    enabled: bool = True
    min_video_seconds: float = define_setting(2.0, 0)  # In a shorter video, anyone may stand still.
    max_person_seconds: float = define_setting(600.0, 0)  # No person is perfectly still for longer.
    min_observation_count: int = define_setting(2, 1)  # By the teacher
    match_iou: float = 0.6  # From which a box is on the figure
    min_absent_frames: int = define_setting(4, 1)  # A figure whose track leaves it for this many frames has walked.
    min_correlation: float = 0.75  # Below it, a figure that the teacher accepts is not still.
    static_correlation: float = 0.93  # From which such a figure is perfectly still
    doubtful_correlation: float = 0.88  # From which a figure that the teacher doubts is a static false positive
    negative_iou: float = 0.4  # A label that overlaps a static false positive by more becomes a negative...
    max_foreground_fraction: float = 0.25  # ...unless this much of it is foreground, as when someone passes in front.


@dataclass(frozen=True)
class KeyFrameStrategySettings(SettingsGroup):
    """The rules that differ between the strategies, with their values for labelling from key frames."""

    key_prefix = "method.labelling.key_frames"

    key_frame_budget_fraction: float = 0.66  # Of `method.teacher_seconds`
    max_crops_per_track: int = define_setting(4, 0)  # Per batch of queries
    confidence_quantile: float = 0.6  # Of the teacher's margins along a track, which sets the track's confidence
    teacher_margin_bonus: float = define_setting(0.0, 0)  # Raises the confidence of teacher positives in no track.
    reject_moving_tracks: bool = True  # A moving track that the teacher always rejects is a negative.
    min_blob_positive_fraction: float = 0.3  # Of the teacher's observations of a track of blobs, for positives
    min_blob_rejection_count: int = define_setting(2, 1)  # From which an always rejected track of blobs is background
    blob_padding: float = 0.0  # Added to each side of an ignored blob, as a fraction of its width and height


@dataclass(frozen=True)
class CropStrategySettings(KeyFrameStrategySettings):
    """The same rules for labelling from verification crops, where a rejection is weak evidence, and its own rules."""

    key_prefix = "method.labelling.crops"

    key_frame_budget_fraction: float = 0.05
    max_crops_per_track: int = define_setting(24, 0)
    confidence_quantile: float = 0.9
    teacher_margin_bonus: float = define_setting(1.0, 0)
    reject_moving_tracks: bool = False
    min_blob_positive_fraction: float = 0.15
    min_blob_rejection_count: int = define_setting(6, 1)
    blob_padding: float = 0.25  # A blob may be only the part of a person that differs from the floor.

    crop_budget_fraction: float = 0.5  # Of `method.teacher_seconds`, for the first crops of blobs
    trial_count: int = define_setting(8, 1)  # The blobs that are verified to choose the strategy
    min_missed_ratio: float = define_setting(0.5, 0)  # People found only in crops, per person found in whole frames
    min_confirmed_fraction: float = 0.06  # Of the crops of blobs. With fewer people, the key frames are used after all.
    min_blob_iou: float = 0.5  # With a blob, for a detection in a key frame to count
    min_stride: float = define_setting(0.5, 0)  # With a teacher that confuses furniture, a positive moves this far...
    stride_seconds: float = define_setting(1.5, 0)  # ...in units of its size, within this time. A stride of 0 is off.


@dataclass(frozen=True)
class LabellingSettings(SettingsGroup):
    """All the rules that decide a pseudo-label, apart from the margins `method.sure` and `method.doubtful`."""

    key_prefix = "method.labelling"

    strategy: str = "auto"  # One of STRATEGIES
    match_iou: float = 0.45  # From which two boxes are on the same person
    second_opinion_weight: float = define_setting(0.4, 0.01, 10)  # Against 1 for the teacher
    add_teacher_positives: bool = True  # Those that no positive track covers
    ignore_doubtful_boxes: bool = True  # The teacher's, where no positive covers them
    ignore_stationary_people: bool = True  # Between a key frame that shows one and the neighbouring key frames
    motion: MotionSettings = field(default_factory=MotionSettings)
    tracks: TrackLabelSettings = field(default_factory=TrackLabelSettings)
    confidence: ConfidenceSettings = field(default_factory=ConfidenceSettings)
    blobs: BlobSettings = field(default_factory=BlobSettings)
    duplicates: DuplicateSettings = field(default_factory=DuplicateSettings)
    verification: VerificationSettings = field(default_factory=VerificationSettings)
    still_figures: StillFigureSettings = field(default_factory=StillFigureSettings)
    key_frames: KeyFrameStrategySettings = field(default_factory=KeyFrameStrategySettings)
    crops: CropStrategySettings = field(default_factory=CropStrategySettings)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.strategy not in STRATEGIES:
            raise InputError(
                f"{self.key_prefix}.strategy must be one of {', '.join(STRATEGIES)}, but is {self.strategy!r}."
            )
