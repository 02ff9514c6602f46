"""Any external source of boxes as a detector. Its model file refers to the source, and does not contain it."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from adaptdet.boxes import CONFIDENT_MARGIN, WEAK_MARGIN, Detections
from adaptdet.detectors.base import Detector, ScanSettings
from adaptdet.detectors.external.layouts import MAX_CLASS_INDEX, PIXEL_FORMATS
from adaptdet.detectors.external.precomputed import PrecomputedSource
from adaptdet.detectors.external.sources import Source
from adaptdet.detectors.external.tiles import Tile, compute_tiles, find_untruncated_boxes
from adaptdet.detectors.teaching import TeacherTraits
from adaptdet.io.models import ModelFile
from adaptdet.io.video import Frame, Video
from adaptdet.scene.priors import ScenePriors
from adaptdet_runtime.errors import InputError, check_range
from adaptdet_runtime.geometry import apply_nms, compute_heights

MAX_TILED_IOU = 0.5
MIN_TILING_GAIN = 1.3  # The enlargement below which tiling is not worth its cost
MAX_TILED_HEIGHT_RATIO = 2.2  # To `min_height`. Taller people are left to the pass over the whole frame.


@dataclass(frozen=True)
class ExternalSettings(ScanSettings):
    """The source's scores are mapped linearly to margins, in which `floor` and `threshold` are given."""

    overlap: float = 1.0
    vote_overlap: float = 1.0
    max_iou: float | None = None  # The NMS threshold, as an intersection over union. None uses the source library's.
    seen_height: float = 48.0  # Tile until `min_height` is this many pixels in the source's input. 0 never tiles.
    input_side: int | None = None  # The longer side of that input, for a source that does not state it
    weak_score: float | None = None  # The raw score that maps to a margin of -1...
    clear_score: float | None = None  # ...and the one that maps to 1.
    pixels: str | None = None  # An ONNX model's key in PIXEL_FORMATS, if it is neither stated nor inferred...
    person_class: int | None = None  # ...and likewise the index of its person class.
    video: str | None = None  # The fingerprint of the video that a file of detections describes, if it is known

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("max_iou", self.max_iou, 0, 1, above=True)
        check_range("seen_height", self.seen_height, 0, 128)
        check_range("input_side", self.input_side, 32)
        check_range("person_class", self.person_class, 0, MAX_CLASS_INDEX)
        if self.pixels not in (None, *PIXEL_FORMATS):
            raise InputError(f"pixels must be one of {', '.join(PIXEL_FORMATS)}, but is {self.pixels!r}.")
        is_ordered = self.weak_score is not None and self.clear_score is not None and self.weak_score < self.clear_score
        if (self.weak_score, self.clear_score) != (None, None) and not is_ordered:
            raise InputError(
                f"Set weak_score and a higher clear_score together; they are {self.weak_score} and {self.clear_score}."
            )


class ExternalDetector(Detector[ExternalSettings]):
    """Runs a `Source` on the whole frame and on tiles of it."""

    kind = "outside"

    def __init__(self, source: Source, settings: ExternalSettings | None = None) -> None:
        super().__init__(settings or ExternalSettings())
        self.source = source
        self.register_buffer("device_marker", torch.zeros(1))  # `to` moves it, and `device` reads it.

    @property
    def teacher_traits(self) -> TeacherTraits:
        """A source that outputs probabilities is assumed to be neural, and so to tell a person from a statue."""
        return TeacherTraits(
            Path(self.source.name).name,
            min_still_margin=math.inf if self.source.score_range else -math.inf,
            is_precomputed=self.source.is_precomputed,
            may_reject_crops=self.source.may_reject_crops,
        )

    def estimate_frame_seconds(self, width: int, height: int) -> float:
        return self.source.image_seconds * (1 + len(self.plan_tiles(width, height)))

    def candidates(self, image: Tensor, priors: ScenePriors | None) -> Detections:
        source = self.source.with_options(self.settings.pixels, self.settings.person_class)
        height, width = image.shape[:2]
        tiles = self.plan_tiles(width, height, priors)
        parts = [self._convert_to_margins(*source(image))]
        for tile in tiles:
            x1, y1, x2, y2 = tile
            boxes, scores = source(image[y1:y2, x1:x2].contiguous())
            detections = self._convert_to_margins(boxes + boxes.new_tensor([x1, y1, x1, y1]), scores)
            is_small = compute_heights(detections.boxes) < MAX_TILED_HEIGHT_RATIO * self.settings.min_height
            parts.append(detections[is_small & find_untruncated_boxes(detections.boxes, tile, width, height)])
        detections = Detections.cat(parts)
        # Tiles detect a person several times, even if the model itself needs no NMS.
        max_iou = self.settings.max_iou or (min(source.max_iou, MAX_TILED_IOU) if tiles else source.max_iou)
        return detections[apply_nms(detections.boxes.cpu().numpy(), detections.scores.cpu().numpy(), max_iou)]

    def plan_tiles(self, width: int, height: int, priors: ScenePriors | None = None) -> list[Tile]:
        """Return the tiles in which a person of `min_height` is `seen_height` tall, where `priors` allow one."""
        settings = self.settings
        input_side = settings.input_side or self.source.input_side
        if not (input_side and settings.seen_height):
            return []
        settings.check_enlargement(torch.empty(height, width, 0), settings.seen_height / settings.min_height)
        tile_side = round(input_side * settings.min_height / settings.seen_height)
        if max(height, width) < MIN_TILING_GAIN * tile_side:
            return []
        max_height = MAX_TILED_HEIGHT_RATIO * settings.min_height
        tiles = compute_tiles(width, height, tile_side, min(round(max_height), tile_side // 2))
        if priors is None:
            return tiles
        row_ranges = [priors.compute_row_range(person_height) for person_height in (settings.min_height, max_height)]
        return [tile for tile in tiles if any(first <= tile[3] and last >= tile[1] for first, last in row_ranges)]

    def tied_to(self, video: Video) -> Self:
        """Return a copy that, if it replays a file of detections, rejects any video but this one."""
        return self.with_settings(video=video.compute_source_fingerprint()) if self.source.is_precomputed else self

    def weights(self) -> dict[str, Tensor]:
        return {}

    def to_file(self) -> ModelFile:
        file = super().to_file()
        settings = file.description["settings"] | {"source": self.source.to_reference()}
        return replace(file, description=file.description | {"settings": settings})

    @classmethod
    def from_weights(cls, weights: dict[str, Tensor], settings: dict[str, Any]) -> Self:
        """`settings["source"]` is the `Source` that the loader resolved from the saved reference."""
        return cls(settings["source"], ExternalSettings(**{key: settings[key] for key in settings.keys() - {"source"}}))

    def _convert_to_margins(self, boxes: Tensor, scores: Tensor) -> Detections:
        """Map the source's raw scores to margins, and drop the boxes that are weak, too tall or not finite."""
        settings = self.settings
        if settings.weak_score is not None and settings.clear_score is not None:
            score_range = settings.weak_score, settings.clear_score
        elif not self.source.score_range and ((scores < -1e-3) | (scores > 1.001)).any():
            raise InputError(f"The scores of {self.source.name} are not probabilities. Set weak_score and clear_score.")
        else:
            score_range = self.source.score_range or (WEAK_MARGIN, CONFIDENT_MARGIN)
        weak_score, clear_score = score_range
        margins = 2 * (scores - weak_score) / (clear_score - weak_score) - 1
        is_valid = boxes.isfinite().all(1) & margins.isfinite()
        is_valid &= compute_heights(boxes) <= (settings.max_height or torch.inf)
        return Detections.of(boxes, margins)[is_valid].above(settings.floor).to(self.device)

    def _detect_frames(self, frames: Iterable[Frame], threshold: float) -> Iterator[Detections]:
        source = self.source
        if not (isinstance(source, PrecomputedSource) and isinstance(frames, Video)):
            yield from super()._detect_frames(frames, threshold)
            return
        if self.settings.video not in (None, frames.compute_source_fingerprint()):
            raise InputError(f"This model refers to {source.name}, which holds the detections of another video.")
        last_frame = max(source.rows_by_frame, default=0)
        if last_frame >= frames.length:
            raise InputError(
                f"{source.name} runs to frame {last_frame + 1}, but {frames.name} has {frames.length} frames."
            )
        for frame_number, image in frames:
            candidates = self._convert_to_margins(*source.get_frame_detections(frame_number))
            frame = Frame(frame_number, image.to(self.device))
            yield self._finalise_frame(candidates, frame, self.camera.get_priors(frame.image)).above(threshold)
