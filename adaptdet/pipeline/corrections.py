"""Read a user's corrections: the report's corrections.json, or a few frames labelled in any supported format."""

import json
from pathlib import Path
from typing import Annotated

import torch
from pydantic import BaseModel, Field, FiniteFloat, StrictBool, ValidationError

from adaptdet.boxes import Detections, clip_boxes
from adaptdet.io.labels import read_labels
from adaptdet.io.video import Video
from adaptdet.methods.distill.corrections import Corrections
from adaptdet.methods.distill.update import VideoCorrections
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.geometry import compute_side_lengths

MAX_FILE_BYTES = 50 * 10**6
MAX_FRAME_COUNT = 300


class _Correction(BaseModel):
    frame: Annotated[int, Field(ge=1, lt=2**32)]
    box: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    person: StrictBool


class _CorrectionsFile(BaseModel):
    corrections: list[_Correction]
    video: str | None = None  # The video's source fingerprint, which the report adds


class _CvatNamedVideo(Video):
    """CVAT and `adaptdet detect` name a video's frames frame_000000, frame_000001 and so on."""

    @property
    def image_names(self) -> list[str]:
        return [f"frame_{frame_number:06d}.jpg" for frame_number in range(self.length)]


def read_corrections(
    path: Path, previous_video: Video | None, new_video: Video | None, previous_fingerprint: str
) -> VideoCorrections:
    """Read the corrections at `path`, and determine which of the two videos they refer to.

    Args:
        previous_video: the earlier run's, if it is still available.
        new_video: the update's new footage, if there is any. A file of labels refers to it.
        previous_fingerprint: `compute_source_fingerprint` of the earlier run's video.

    Raises:
        InputError: if the file is missing, damaged, empty, too large, or refers to neither video.
    """
    if not path.exists():
        raise InputError(f"The corrections file {path} does not exist.")
    file = _parse_corrections_file(path)
    if file is None:
        is_new_video = new_video is not None
    else:
        is_new_video = file.video not in (None, previous_fingerprint)
        if is_new_video and not (new_video and file.video == new_video.compute_source_fingerprint()):
            raise InputError(f"{path} was saved from the report of another video. Use it with that video's run.")
    video = new_video if is_new_video else previous_video
    corrections = _read_labelled_frames(path, video) if file is None else _convert_entries(file, path, video)
    if not len(corrections):
        raise InputError(f"{path} holds no corrections.")
    if len(corrections.frames) > MAX_FRAME_COUNT:
        raise InputError(
            f"{path} covers {len(corrections.frames):,} frames, past the limit of {MAX_FRAME_COUNT} for an update."
        )
    return VideoCorrections(corrections, video, is_new_video)


def _parse_corrections_file(path: Path) -> _CorrectionsFile | None:
    """Return None for a file or a directory of labels."""
    if path.suffix.lower() != ".json" or not path.is_file():
        return None
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is past the limit of {MAX_FILE_BYTES // 10**6} MB for corrections.")
    try:
        document = json.loads(path.read_bytes())
        is_coco = isinstance(document, dict) and "annotations" in document
        return None if is_coco else _CorrectionsFile.model_validate(document)
    except ValidationError as error:
        first_error = error.errors()[0]
        location = " ".join(f"number {part + 1}" if isinstance(part, int) else part for part in first_error["loc"])
        raise InputError(f"{path} is damaged: {location or 'the file'}: {first_error['msg'].lower()}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: it is not JSON ({error}).") from None


def _convert_entries(file: _CorrectionsFile, path: Path, video: Video | None) -> Corrections:
    entries = list({(entry.frame, entry.box): entry for entry in file.corrections}.values())  # The last one wins.
    boxes = torch.tensor([entry.box for entry in entries]).reshape(-1, 4)
    boxes = clip_boxes(boxes, video.width, video.height) if video else boxes
    for entry, is_empty in zip(entries, (compute_side_lengths(boxes) < 1).any(1).tolist(), strict=True):
        if video and entry.frame > video.length:
            raise InputError(
                f"{path} corrects frame {entry.frame}, but {video.name} has {video.length}. Is it of another video?"
            )
        if is_empty:
            raise InputError(
                f"{path} has the box {list(entry.box)}, which is not x1, y1, x2, y2 inside this video's frame."
            )
    frames = torch.tensor([entry.frame - 1 for entry in entries], dtype=torch.int64)
    detections = Detections.of(boxes, torch.ones(len(boxes)), frames)
    is_person = torch.tensor([entry.person for entry in entries], dtype=torch.bool)
    return Corrections(detections[is_person], detections[~is_person])


def _read_labelled_frames(path: Path, video: Video | None) -> Corrections:
    """Only the frames with a box are complete, because tools list every image of a task, labelled or not."""
    labels = read_labels(path, video and (video if video.image_names else _CvatNamedVideo(**vars(video))))
    detections = Detections.of(labels.boxes, torch.ones(len(labels)), labels.frames)
    return Corrections(
        detections[~labels.ignored], complete_frames=labels.frames.unique().tolist(), ignored=detections[labels.ignored]
    )
