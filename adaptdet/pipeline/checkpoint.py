"""Checkpoint a finished adaptation, so that a run that is interrupted in a later stage does not adapt again."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from adaptdet.boxes import Detections
from adaptdet.detectors.base import Detector
from adaptdet.detectors.loader import load
from adaptdet.io.models import ModelFile, add_key_prefix, extract_key_prefix
from adaptdet.methods.base import Adaptation
from adaptdet.methods.boosted.result import BoostedAdaptation
from adaptdet.methods.distill.result import DistillAdaptation, Distillation
from adaptdet.pseudolabels import StillFigures

# Change this name with the format, so that a checkpoint of another release is ignored and not misread.
CHECKPOINT_FILE = "checkpoint.safetensors"
DISTILLATION_DIRECTORY = "distillation"


def adapt_with_checkpoint(directory: Path, adapt: Callable[[], Adaptation], initial_detector: Detector) -> Adaptation:
    """Call `adapt` unless `directory` holds its checkpoint.

    A new result is also read back from the checkpoint, so that interrupted and uninterrupted runs continue from
    identical data. `initial_detector` gives the device, and is the result's detector if nothing was adapted.
    """
    if not (directory / CHECKPOINT_FILE).exists():
        _write_checkpoint(directory, adapt())
    return _read_checkpoint(directory, initial_detector)


def _write_checkpoint(directory: Path, adaptation: Adaptation) -> None:
    detectors = [adaptation.detector, *adaptation.rounds] if adaptation.adapted else []
    for index, detector in enumerate(detectors):
        detector.save(directory / f"{index}.safetensors")
    tensors = _pack_detections("mined", adaptation.mined)
    tensors |= add_key_prefix("still_figures", vars(adaptation.still_figures))
    tensors |= add_key_prefix("sheets", adaptation.sheets)
    tensors |= add_key_prefix("matrices", adaptation.matrices)
    # Dictionaries are stored as lists to keep their order, because the file sorts the keys of a JSON object.
    description = {
        "detector_count": len(detectors),
        "notes": adaptation.notes,
        "facts": list(adaptation.facts.items()),
        "sheets": list(adaptation.sheets),
        "matrices": list(adaptation.matrices),
    }
    if isinstance(adaptation, BoostedAdaptation):
        description["sample_boxes"] = list(adaptation.sample_boxes)
        for index, boxes in enumerate(adaptation.sample_boxes.values()):
            tensors |= _pack_detections(f"sample_boxes.{index}", boxes)
    if isinstance(adaptation, DistillAdaptation):
        adaptation.distillation.save(directory / DISTILLATION_DIRECTORY)
    # Written last, because it marks the checkpoint as complete.
    ModelFile("adaptation", tensors, description).write(directory / CHECKPOINT_FILE)


def _read_checkpoint(directory: Path, initial_detector: Detector) -> Adaptation:
    file = ModelFile.read(directory / CHECKPOINT_FILE)
    description = file.description
    paths = [directory / f"{index}.safetensors" for index in range(description["detector_count"])]
    detectors = [load(path).to(initial_detector.device) for path in paths]
    base_fields: dict[str, Any] = {
        "detector": detectors[0] if detectors else initial_detector,
        "mined": _unpack_detections("mined", file.tensors),
        "adapted": bool(detectors),
        "notes": description["notes"],
        "rounds": detectors[1:],
        "facts": dict(description["facts"]),
        "sheets": {title: file.tensors[f"sheets.{title}"] for title in description["sheets"]},
        "matrices": {title: file.tensors[f"matrices.{title}"] for title in description["matrices"]},
        "still_figures": StillFigures(**extract_key_prefix("still_figures", file.tensors)),
    }
    if "sample_boxes" in description:
        sample_boxes = {
            name: _unpack_detections(f"sample_boxes.{index}", file.tensors)
            for index, name in enumerate(description["sample_boxes"])
        }
        return BoostedAdaptation(**base_fields, sample_boxes=sample_boxes)
    if (directory / DISTILLATION_DIRECTORY).exists():
        return DistillAdaptation(**base_fields, distillation=Distillation.read(directory / DISTILLATION_DIRECTORY))
    return Adaptation(**base_fields)


def _pack_detections(prefix: str, detections: Detections) -> dict[str, Tensor]:
    return add_key_prefix(prefix, detections.get_columns() | {"probabilities": torch.tensor(detections.probabilities)})


def _unpack_detections(prefix: str, tensors: dict[str, Tensor]) -> Detections:
    columns = extract_key_prefix(prefix, tensors)
    probabilities = bool(columns.pop("probabilities"))
    return Detections(**columns, probabilities=probabilities)
