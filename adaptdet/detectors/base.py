"""A detector is a model, its post-processing, and what it knows about its camera."""

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, fields, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from adaptdet.boxes import Detections
from adaptdet.detectors.batches import iterate_batches
from adaptdet.detectors.model import Model
from adaptdet.detectors.postprocess import MIN_HEIGHT, ScanSettings, postprocess_candidates
from adaptdet.detectors.teaching import MARGIN_CALIBRATION, PROBABILITY_CALIBRATION, ScoreCalibration, TeacherTraits
from adaptdet.io.images import as_image
from adaptdet.io.models import ModelFile
from adaptdet.io.video import Frame, Video
from adaptdet.parallel import map_parallel
from adaptdet.progress import track_progress
from adaptdet.scene.camera import TENSOR_PREFIXES, Camera
from adaptdet.scene.priors import ScenePriors
from adaptdet.scene.region import Region
from adaptdet_runtime.errors import InputError, format_suggestion

CHUNK_FRAMES = 500  # Concatenated at a time: a frame's tensor objects take many times the memory of its boxes.

Settings = TypeVar("Settings", bound=ScanSettings)
AnyModule = TypeVar("AnyModule", bound=nn.Module)


class Detector(Model, Generic[Settings]):
    """Turns frames into `Detections`. No result depends on another frame.

    Args:
        settings: of the scan and its post-processing.
        priors: the scene's perspective and background, if they are known.

    Example:
        >>> import adaptdet
        >>> detections = adaptdet.load("cascade").detect(np.zeros((240, 320, 3), np.uint8))
        >>> detections.boxes.shape
        torch.Size([0, 4])
    """

    def __init__(self, settings: Settings, priors: ScenePriors | None = None) -> None:
        super().__init__()
        self.settings = settings
        self.camera = Camera(priors=priors)

    @property
    def threshold(self) -> float:
        return self.settings.threshold

    @property
    def priors(self) -> ScenePriors | None:
        return self.camera.priors

    @property
    def region(self) -> Region | None:
        return self.camera.region

    @property
    def score_calibration(self) -> ScoreCalibration:
        """The invertible map between this detector's scores and margins."""
        return PROBABILITY_CALIBRATION if self.probabilities else MARGIN_CALIBRATION

    @property
    def teacher_traits(self) -> TeacherTraits:
        """The properties on which distillation depends. A detector that outputs probabilities counts as neural."""
        return TeacherTraits(self.kind, min_still_margin=-math.inf if self.probabilities else math.inf)

    def to_teacher(self) -> Self:
        """Return the detector in the state that `score_calibration` describes."""
        return self

    def estimate_frame_seconds(self, width: int, height: int) -> float:
        """Return the nominal cost of one frame on one core. It is a formula, so that a run is machine-independent."""
        return width * height * (50 / self.settings.min_height) ** 2 * self.teacher_traits.seconds_per_pixel

    def with_settings(self, **changes: Any) -> Self:
        """Return a copy with some settings changed. Heights given here are in the pixels of the input frames.

        Raises:
            InputError: if a setting is unknown or out of range.
        """
        names = [field.name for field in fields(self.settings)]
        if unknown := changes.keys() - names:
            hint = format_suggestion(min(unknown), names) or f" It has {', '.join(names)}."
            raise InputError(f"A {self.kind} detector has no setting {min(unknown)}.{hint}")
        has_new_heights = not changes.keys().isdisjoint({"min_height", "max_height"})
        detector = self.with_camera(replace(self.camera, heights_scale=False) if has_new_heights else self.camera)
        detector.settings = replace(self.settings, **changes)
        return detector

    def with_camera(self, camera: Camera) -> Self:
        """Return a copy with this `camera`. It shares the weights' memory, but `to` moves each copy separately."""
        detector = _copy_module(self)
        detector.camera = camera
        return detector

    def with_priors(self, priors: ScenePriors | None) -> Self:
        """Return a copy with these scene priors."""
        return self.with_camera(replace(self.camera, priors=priors))

    def excluding(self, region: Region | None) -> Self:
        """Return a copy that reports nobody in `region`."""
        return self.with_camera(replace(self.camera, region=region))

    def clone(self) -> Self:
        """Return a copy whose weights have their own memory, and so may be changed in place."""
        return copy.deepcopy(self)

    def for_image(self, image: Tensor) -> Self:
        """Return the detector for frames like `image`: at another resolution of its camera, with rescaled heights."""
        factor = self.camera.compute_height_factor(image)
        if factor == 1:
            return self
        max_height = self.settings.max_height
        return self.with_settings(
            min_height=max(self.settings.min_height * factor, MIN_HEIGHT),
            max_height=max_height and max(max_height * factor, MIN_HEIGHT),
        )

    @torch.no_grad()
    def detect(
        self, frames: Tensor | np.ndarray | Sequence[Tensor | np.ndarray], threshold: float | None = None
    ) -> Detections:
        """Detect the people in one (H, W, 3) uint8 RGB image, or in a batch or list of them, numbered from 0.

        Args:
            threshold: the minimum score to return; by default the detector's `threshold`.
        """
        images = [frames] if isinstance(frames, Tensor | np.ndarray) and frames.ndim < 4 else frames
        numbered = [Frame(number, as_image(image)) for number, image in enumerate(images)]
        threshold = self.threshold if threshold is None else threshold
        if len(numbered) == 1:  # It stays on this thread, which leaves the cores to its pyramid levels.
            detections = self._detect_frame(numbered[0], threshold)
        else:
            detections = Detections.cat(self._detect_frames(numbered, threshold))
        return detections if self.device.type == "cpu" else detections.to(self.device)

    def stream(
        self, video: Video, threshold: float | None = None, device: torch.device | str | None = None
    ) -> Iterator[Detections]:
        """Yield the result of `detect` for each frame, under the video's frame numbers.

        Args:
            device: the device of the results; by default the detector's.
        """
        device = device or self.device
        frames = self._detect_frames(video, self.threshold if threshold is None else threshold)
        return (detections.to(device) for detections in frames)

    def scan(self, video: Video, description: str = "Detecting") -> Detections:
        """Return all of a video's detections down to `settings.floor`, on the CPU."""
        frames = track_progress(self._detect_frames(video, self.settings.floor), description, len(video))
        chunks = iter(lambda: list(islice(frames, CHUNK_FRAMES)), [])
        return Detections.cat(Detections.cat(chunk).to("cpu") for chunk in chunks)

    def postprocess(self, candidates: Detections, image: Tensor, priors: ScenePriors | None) -> Detections:
        """Turn one image's raw boxes into detections. A detector with another type of NMS overrides it."""
        return postprocess_candidates(candidates, image, priors, self.settings)[0]

    def compute_batch_detections(self, images: Tensor, priors: ScenePriors | None) -> Detections:
        """Detect the people in (B, H, W, 3) uint8 images on a GPU, down to `settings.floor`.

        Override it to post-process the whole batch on the device. By default, `postprocess` takes one image at a time.

        Returns:
            Rows on any device, sorted by `frames`, which holds each image's index in the batch.
        """
        candidates = self.compute_batch_candidates(images, priors)
        rows = dict(candidates.group_by_frame())
        return Detections.cat(
            self.postprocess(candidates[rows.get(index, slice(0))], image, priors).with_frame_number(index)
            for index, image in enumerate(images)
        )

    def _finalise_frame(self, candidates: Detections, frame: Frame, priors: ScenePriors | None) -> Detections:
        detections = self.postprocess(candidates, frame.image, priors)
        if self.region:
            detections = detections[~self.camera.find_excluded(detections.boxes, frame.image)]
        return replace(detections.with_frame_number(frame.number), probabilities=self.probabilities)

    def _detect_frame(self, frame: Frame, threshold: float) -> Detections:
        device = self.device
        image = frame.image.to(device)
        if device.type != "cpu" and self.estimate_bytes_per_pixel() is not None:
            return self.prepare_scan()._detect_batch([frame.number], image[None], threshold)[0]
        detector = self.for_image(frame.image)
        priors = self.camera.get_priors(image)
        candidates = detector.candidates(image, priors)
        return detector._finalise_frame(candidates, Frame(frame.number, image), priors).above(threshold)

    def _detect_frames(self, frames: Iterable[Frame], threshold: float) -> Iterator[Detections]:
        detector = self.prepare_scan()
        bytes_per_pixel = None if self.device.type == "cpu" else detector.estimate_bytes_per_pixel()
        if bytes_per_pixel is None:
            return map_parallel(partial(detector._detect_frame, threshold=threshold), frames)
        batches = iterate_batches(frames, self.device, bytes_per_pixel, self.max_batch_frames)
        return chain.from_iterable(detector._detect_batch(*batch, threshold) for batch in batches)

    @torch.no_grad()
    def _detect_batch(self, numbers: list[int], images: Tensor, threshold: float) -> list[Detections]:
        """Return each frame's detections on the CPU."""
        detector = self.for_image(images[0])
        results: dict[int, Detections] = {}
        for group in self.camera.group_by_view(images):
            detections = detector.compute_batch_detections(group.images, group.priors).to("cpu").above(threshold)
            if self.region:
                detections = detections[~self.camera.find_excluded_in_batch(detections, group.images)]
            counts = detections.frames.bincount(minlength=len(group.indices)).tolist()
            frames = torch.tensor(numbers)[group.indices][detections.frames]
            columns = (column.split(counts) for column in replace(detections, frames=frames).get_columns().values())
            for index, boxes, scores, frames, tracks in zip(group.indices, *columns, strict=True):
                results[index] = Detections(boxes, scores, frames, tracks, self.probabilities)
        return [results[index] for index in range(len(numbers))]

    def to_file(self) -> ModelFile:
        """Return the model as it is saved."""
        tensors, description = self.camera.serialise()
        return ModelFile(self.kind, self.weights() | tensors, {"settings": asdict(self.settings)} | description)

    @classmethod
    def from_file(cls, file: ModelFile) -> Self:
        """The inverse of `to_file`."""
        weights = {name: tensor for name, tensor in file.tensors.items() if not name.startswith(TENSOR_PREFIXES)}
        detector = cls.from_weights(weights, file.description["settings"])
        detector.camera = Camera.deserialise(file.tensors, file.description)
        return detector

    def save(self, path: Path | str) -> None:
        """Write one safetensors file, which `adaptdet.load` opens."""
        self.to_file().write(path)


def _copy_module(module: AnyModule) -> AnyModule:
    """Copy a tree of modules without its tensors' memory. `Module.to` changes modules and parameters in place."""
    copied = copy.copy(module)
    vars(copied).update({name: value.copy() for name, value in vars(copied).items() if isinstance(value, dict | set)})
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        copied._parameters[name] = nn.Parameter(parameter.detach(), parameter.requires_grad)
    for name, child in module._modules.items():
        copied._modules[name] = None if child is None else _copy_module(child)
    return copied
