"""The settings of the default method, which Hydra sets as `method.KEY=VALUE`."""

from dataclasses import dataclass, field

from adaptdet.detectors.net.network import SIZES
from adaptdet.methods.distill.labelling_settings import MAX_MARGIN, MIN_MARGIN, LabellingSettings
from adaptdet_runtime.errors import InputError, check_range


@dataclass(frozen=True)
class DistillSettings:
    """Scores in these settings are margins: about -1 for clutter, and 1 for a clear person.

    Raises:
        InputError: if a setting is out of range.
    """

    max_frames: int = 900  # To label and train on
    key_frames: int | None = None  # The number that the teacher labels. None takes as many as its budget allows.
    teacher_seconds: float = 100.0  # The teacher's total budget, in nominal seconds of one core
    second_opinion: bool = True  # Fuse a bundled detector with the teacher in the key frames.
    sure: float = -0.4  # The margin from which a box is a positive
    doubtful: float = -0.7  # The margin from which a box is ignored rather than background
    use_background: bool = True  # Subtract a fixed camera's background, to find blobs and to segment people.
    size: str = "small"  # Of the student
    person_size: float = 62.0  # The median person's longer side in the student's input, in pixels
    min_height: float | None = None  # The smallest person to report. None derives it from the teacher's positives.
    pretrained: bool = True  # Otherwise the student starts from random weights.
    rounds: int = 2  # Of labelling and training
    steps: int = 400  # Per round. The last round takes twice as many.
    rate: float = 0.002  # The peak learning rate
    synthetic: float = 0.65  # The fraction of training crops with copy-paste augmentation
    keep: str = "auto"  # With "network", a student is trained even if the teacher finds only one person.
    false_alarms: float | None = None  # The target false positives per image. None maximises F1 instead.
    labelling: LabellingSettings = field(default_factory=LabellingSettings)

    def __post_init__(self) -> None:
        for name, minimum in {"rounds": 1, "steps": 1, "max_frames": 10, "key_frames": 1, "false_alarms": 0}.items():
            check_range(f"method.{name}", getattr(self, name), minimum)
        check_range("method.teacher_seconds", self.teacher_seconds, 0, above=True)
        check_range("method.person_size", self.person_size, 24, 128)
        check_range("method.min_height", self.min_height, 8)
        check_range("method.rate", self.rate, 0, 0.1, above=True)
        check_range("method.synthetic", self.synthetic, 0, 1)
        check_range("method.sure", self.sure, MIN_MARGIN, MAX_MARGIN)
        check_range("method.doubtful", self.doubtful, MIN_MARGIN, self.sure)
        if self.size not in SIZES:
            raise InputError(f"method.size must be {' or '.join(SIZES)}, but is {self.size!r}.")
        if self.keep not in ("auto", "network"):
            raise InputError(
                f"method.keep must be auto or network, but is {self.keep!r}. Every run ends in one network."
            )
