"""The replay buffer that `adaptdet update` continues from: frames, their pseudo-labels, and the validation split."""

import io
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from adaptdet.boxes import Detections
from adaptdet.io.models import ModelFile, add_key_prefix, extract_key_prefix
from adaptdet.methods.distill.frames import Images
from adaptdet.methods.distill.sampling import sample_systematically
from adaptdet.pseudolabels import LabelSource, PseudoLabels
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.video.images import as_array

ID_STRIDE = 2**32  # The id of a frame or a track is its video's index times this, plus its number in that video.
MAX_FRAMES = 400
MAX_BYTES = 60 * 10**6
JPEG_QUALITY = 95
FILE_KIND = "memory"
# The names under which the file's metadata stores these fields
METADATA_KEYS = {
    "video_fingerprints": "footages",
    "held_out_frames": "held_out",
    "key_frames": "key_frames",
    "has_background": "fixed_camera",
    "is_overhead": "blind",
    "latest_scale": "factor",
}


@dataclass(frozen=True, eq=False)
class ReplayBuffer:
    """Frames are identified by id. Boxes are in the pixels of the camera that the model was first adapted to."""

    video_fingerprints: list[str]  # One per video learned from, in order. The latest is the run's own.
    jpegs: dict[int, np.ndarray]  # Each frame, at the network's scale
    labels: PseudoLabels
    held_out_frames: list[int]
    key_frames: list[int]
    teacher_positives: Detections  # In the key frames
    has_background: bool
    is_overhead: bool = False  # As in `SceneProfile`
    latest_scale: float = 1.0  # Camera pixels per pixel of the latest video
    false_positive_boxes: Tensor = field(default_factory=lambda: torch.zeros(0, 4))  # As in `StaticObjects`

    @property
    def latest_offset(self) -> int:
        """The id of frame 0 of the latest video."""
        return (len(self.video_fingerprints) - 1) * ID_STRIDE

    def get_latest_labels(self) -> PseudoLabels:
        """Return the labels of the latest video, in its own frame numbers and pixels."""
        labels = self.labels.select_frames(frame_id for frame_id in self.jpegs if frame_id >= self.latest_offset)
        return replace(
            labels,
            boxes=labels.boxes / self.latest_scale,
            frames=labels.frames - self.latest_offset,
            tracks=labels.tracks.fmod(ID_STRIDE),
            complete=labels.complete - self.latest_offset,
        )

    def find_missing_frames(self, frame_numbers: list[int]) -> list[int]:
        """Return those of the latest video's `frame_numbers` that the buffer does not hold."""
        return [frame_number for frame_number in frame_numbers if self.latest_offset + frame_number not in self.jpegs]

    def decode_images(self) -> Images:
        """Return every frame by its id."""
        return {frame_id: as_array(Image.open(io.BytesIO(jpeg.tobytes()))) for frame_id, jpeg in self.jpegs.items()}

    def append_video(self, other: "ReplayBuffer", scale: float = 1.0) -> Self:
        """Return a copy with the one video in `other` as its latest. `scale` is camera pixels per pixel of `other`."""
        offset = len(self.video_fingerprints) * ID_STRIDE
        labels = replace(
            other.labels,
            boxes=other.labels.boxes * scale,
            frames=other.labels.frames + offset,
            tracks=torch.where(other.labels.tracks < 0, other.labels.tracks, other.labels.tracks + offset),
            complete=other.labels.complete + offset,
        )
        positives = other.teacher_positives
        positives = replace(positives, boxes=positives.boxes * scale, frames=positives.frames + offset)
        return replace(
            self,
            video_fingerprints=self.video_fingerprints + other.video_fingerprints,
            jpegs=self.jpegs | {offset + frame_number: jpeg for frame_number, jpeg in other.jpegs.items()},
            labels=PseudoLabels.cat([self.labels, labels]),
            held_out_frames=self.held_out_frames + [offset + frame_number for frame_number in other.held_out_frames],
            key_frames=self.key_frames + [offset + frame_number for frame_number in other.key_frames],
            teacher_positives=Detections.cat([self.teacher_positives, positives]),
            latest_scale=scale,
            false_positive_boxes=torch.cat([self.false_positive_boxes, other.false_positive_boxes * scale]),
        )

    def limit_size(self) -> Self:
        """Subsample to MAX_FRAMES and MAX_BYTES, evenly over the videos, favouring corrected and key frames."""
        frame_ids = np.array(sorted(self.jpegs))
        _, video_indices, video_lengths = np.unique(frame_ids // ID_STRIDE, return_inverse=True, return_counts=True)
        is_correction = (self.labels.sources == LabelSource.USER) & (self.labels.loss_weights > 1)
        is_corrected = np.isin(frame_ids, self.labels.frames[is_correction].numpy())
        weights = (1 + 3 * np.isin(frame_ids, self.key_frames) + 1000 * is_corrected) / video_lengths[video_indices]
        count = min(MAX_FRAMES, int(MAX_BYTES / np.mean([len(jpeg) for jpeg in self.jpegs.values()])))
        while True:
            kept_ids = frame_ids[sample_systematically(weights, count)].tolist()
            if sum(len(self.jpegs[frame_id]) for frame_id in kept_ids) <= MAX_BYTES:
                break
            count = count * 19 // 20
        return replace(
            self,
            jpegs={frame_id: self.jpegs[frame_id] for frame_id in kept_ids},
            labels=self.labels.select_frames(kept_ids),
            held_out_frames=sorted(set(self.held_out_frames) & set(kept_ids)),
            key_frames=sorted(set(self.key_frames) & set(kept_ids)),
            teacher_positives=self.teacher_positives.select_frames(kept_ids),
        )

    def save(self, path: Path) -> None:
        """Write one safetensors file."""
        tensors = {f"frame.{frame_id}": torch.from_numpy(jpeg) for frame_id, jpeg in self.jpegs.items()}
        tensors["not_people"] = self.false_positive_boxes
        tensors |= add_key_prefix("labels", self.labels.to_tensors())
        tensors |= add_key_prefix("teacher_sure", self.teacher_positives.get_columns())
        ModelFile(FILE_KIND, tensors, {key: getattr(self, name) for name, key in METADATA_KEYS.items()}).write(path)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the file that `save` wrote.

        Raises:
            InputError: if `path` holds anything else.
        """
        file = ModelFile.read(path)
        if file.kind != FILE_KIND:
            raise InputError(f"{path} is not a replay buffer: its kind is {file.kind!r}, not {FILE_KIND!r}.")
        jpegs = {int(key): jpeg.numpy() for key, jpeg in extract_key_prefix("frame", file.tensors).items()}
        return cls(
            jpegs=dict(sorted(jpegs.items())),
            labels=PseudoLabels.from_tensors(extract_key_prefix("labels", file.tensors)),
            teacher_positives=Detections(**extract_key_prefix("teacher_sure", file.tensors), probabilities=False),
            false_positive_boxes=file.tensors["not_people"],
            **{name: file.description[key] for name, key in METADATA_KEYS.items()},
        )


def encode_jpegs(images: Images) -> dict[int, np.ndarray]:
    """Return the bytes of each image as a JPEG without chroma subsampling."""
    jpegs = {}
    for frame_number, image in images.items():
        file = io.BytesIO()
        Image.fromarray(image).save(file, "JPEG", quality=JPEG_QUALITY, subsampling=0)
        jpegs[frame_number] = np.frombuffer(bytearray(file.getvalue()), np.uint8)
    return jpegs
