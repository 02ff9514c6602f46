"""What distillation returns beside its network: for the report, and for `adaptdet update` to continue from."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from adaptdet.boxes import Detections
from adaptdet.io.models import ModelFile, add_key_prefix, extract_key_prefix
from adaptdet.io.video import Video
from adaptdet.methods.base import Adaptation
from adaptdet.methods.distill.frames import Images
from adaptdet.methods.distill.replay_buffer import ReplayBuffer
from adaptdet.methods.distill.validation import Validation
from adaptdet.pseudolabels import PseudoLabels
from adaptdet_runtime.geometry import compute_sizes

MIN_TRACK_COUNT = 5
MIN_BOX_COUNT = 100
MIN_PERSON_SIZE = 24  # Pixels
MIN_BRIGHTNESS = 35  # The mean level of the green channel, out of 255
MIN_VARIED_SECONDS = 3 * 3600  # Shorter footage shows one time of day...
MIN_BRIGHTNESS_RATIO = 1.6  # ...unless its brightest frames are this many times as bright as its darkest.
CHECKPOINT_FILE = "distillation.safetensors"
REPLAY_BUFFER_CHECKPOINT_FILE = "replay_buffer.safetensors"


@dataclass(frozen=True, eq=False)
class Distillation:
    """The teacher's work and the student's validation. Frame numbers and pixels are those of the source video."""

    teacher_name: str  # Its display name
    teacher_settings: dict[str, Any] = field(default_factory=dict)  # As they were chosen for this camera
    key_frames: list[int] = field(default_factory=list)
    teacher_detections: Detections = field(default_factory=Detections.empty)  # In the key frames, with its raw scores
    problems: list[str] = field(default_factory=list)  # From `diagnose_problems`
    labels: PseudoLabels | None = None  # This and the next two are None if no network was trained.
    validation: Validation | None = None
    replay_buffer: ReplayBuffer | None = None
    previous_validation: Validation | None = None  # In an update, the earlier model's validation on the same frames

    def to_metrics(self) -> dict[str, Any]:
        """Return the entries for metrics.json."""
        validations = {"validation": self.validation, "validation_before_update": self.previous_validation}
        metrics = {"teacher": self.teacher_name, "key_frames": len(self.key_frames), "problems": self.problems}
        return metrics | {name: asdict(validation) for name, validation in validations.items() if validation}

    def save(self, directory: Path) -> None:
        """Write a checkpoint into `directory`. Its format is not stable between releases."""
        tensors = add_key_prefix("teacher", self.teacher_detections.get_columns())
        if self.labels is not None:
            tensors |= add_key_prefix("labels", self.labels.to_tensors())
        if self.replay_buffer:
            self.replay_buffer.save(directory / REPLAY_BUFFER_CHECKPOINT_FILE)
        metadata = {
            "values": [self.teacher_name, self.teacher_settings, self.key_frames, self.problems],
            "validations": [
                validation and asdict(validation) for validation in (self.validation, self.previous_validation)
            ],
            "probabilities": self.teacher_detections.probabilities,
            "has_replay_buffer": self.replay_buffer is not None,
        }
        ModelFile("distillation", tensors, metadata).write(directory / CHECKPOINT_FILE)

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Read the checkpoint that `save` wrote."""
        file = ModelFile.read(directory / CHECKPOINT_FILE)
        metadata = file.description
        teacher, teacher_settings, key_frames, problems = metadata["values"]
        validation, previous = (values and Validation(**values) for values in metadata["validations"])
        label_tensors = extract_key_prefix("labels", file.tensors)
        return cls(
            teacher,
            teacher_settings,
            key_frames,
            Detections(**extract_key_prefix("teacher", file.tensors), probabilities=metadata["probabilities"]),
            problems,
            PseudoLabels.from_tensors(label_tensors) if label_tensors else None,
            validation,
            ReplayBuffer.read(directory / REPLAY_BUFFER_CHECKPOINT_FILE) if metadata["has_replay_buffer"] else None,
            previous,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class DistillAdaptation(Adaptation):
    """The result of the default method, and of an update."""

    distillation: Distillation


def measure_brightness_range(images: Images) -> tuple[float, float]:
    """Return the 3rd and the 97th percentile of the images' mean brightness, out of 255."""
    low, high = np.quantile([image[::4, ::4, 1].mean() for image in images.values()], (0.03, 0.97))
    return round(float(low), 1), round(float(high), 1)


def diagnose_problems(
    video: Video, people: Detections, brightness_range: tuple[float, float], validation: Validation
) -> list[str]:
    """Return what limits the model, most serious first, each with the footage or setting that would help."""
    track_count = len(people.tracks.unique())
    person_size = float(compute_sizes(people.boxes).median()) if len(people) else MIN_PERSON_SIZE
    duration = video.times[video.numbers[-1]] - video.times[video.numbers[0]]
    min_brightness, max_brightness = brightness_range
    problems = []
    if validation.is_teacher_better:
        problems.append(
            "The teacher is still clearly better than the saved network. Add more footage with people in it, "
            "or adapt with method.size=large."
        )
    if track_count < MIN_TRACK_COUNT or len(people) < MIN_BOX_COUNT:
        problems.append(
            f"Too few people: the footage shows only {track_count} {'track' if track_count == 1 else 'tracks'}, "
            f"in {len(people):,} boxes. Add a busier stretch."
        )
    if person_size < MIN_PERSON_SIZE:
        problems.append(f"People are small, about {person_size:.0f} px. Use the camera's main stream, or zoom it in.")
    if max_brightness < MIN_BRIGHTNESS:
        problems.append("The picture is dark, so people in the shadows may have been missed by the teacher too.")
    if duration < MIN_VARIED_SECONDS and max_brightness < MIN_BRIGHTNESS_RATIO * min_brightness:
        problems.append("The footage shows one time of day. Add footage in other light with the update command.")
    return problems
