"""The sources of an external detector's boxes, and the references to them that a saved model holds."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from adaptdet_runtime.errors import InputError
from adaptdet_runtime.files import hash_file

PERSON_NAMES = ("person", "persons", "people", "pedestrian", "pedestrians", "human")


class Source(ABC):
    """Detects people in one image. It is immutable once built, so copies of a detector share it."""

    scheme: ClassVar[str]
    is_precomputed = False  # As in `TeacherTraits`
    may_reject_crops = False
    score_range: tuple[float, float] | None = None  # The scores that map to margins of -1 and 1. None: probabilities.
    max_iou = 0.45  # Its library's NMS threshold, or 1 if it needs no NMS
    input_side: int | None = None  # The longer side that it resizes images to, if that is known
    image_seconds = 0.2  # The nominal cost of one image on one core, for a teacher's budget

    def __init__(self, name: str) -> None:
        self.name = name

    @abstractmethod
    def __call__(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return (N, 4) boxes and (N,) raw scores for an (H, W, 3) uint8 RGB image."""

    def with_options(self, pixels: str | None, person_class: int | None) -> Self:
        """Return the source ready to run with these settings.

        Raises:
            InputError: if the source does not take them, or needs them and they are None.
        """
        if (pixels, person_class) != (None, None):
            raise InputError(f"pixels and person_class apply only to ONNX files, and {self.name} is not one.")
        return self

    def to_reference(self) -> dict[str, str]:
        """Return what a saved model stores instead of the source."""
        return {"scheme": self.scheme, "name": self.name}

    def __deepcopy__(self, _: dict[int, Any]) -> Self:
        return self


class FileSource(Source, ABC):
    """A source in a file, which a saved model refers to by its path and checksum."""

    def __init__(self, name: str) -> None:
        self.path = Path(name).expanduser().resolve()
        super().__init__(str(self.path))
        if not self.path.is_file():
            raise InputError(f"The external detector {self.path} does not exist.")
        self.checksum = hash_file(self.path)

    def to_reference(self) -> dict[str, str]:
        return super().to_reference() | {"sha256": self.checksum}


class FunctionSource(Source):
    """A Python callable from an (H, W, 3) uint8 RGB array to (N, 4) boxes and (N,) scores."""

    scheme = "python"
    may_reject_crops = True

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(getattr(function, "__qualname__", type(function).__name__))
        self.function = function

    def to_reference(self) -> dict[str, str]:
        """Include a hash of the function's module, so that an edit invalidates cached scans."""
        module = sys.modules.get(getattr(self.function, "__module__", ""))
        path = Path(getattr(module, "__file__", None) or "")
        return super().to_reference() | ({"version": hash_file(path)} if path.is_file() else {})

    def __call__(self, image: Tensor) -> tuple[Tensor, Tensor]:
        result = self.function(image.cpu().numpy().copy())
        try:
            boxes, scores = (torch.as_tensor(column).detach().float().cpu() for column in result)
            return boxes.reshape(len(scores), 4), scores.reshape(len(scores))
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"{self.name} must return (N, 4) boxes and (N,) scores, as a pair.") from None


def find_person_classes(class_names: dict[int, str], source_name: str) -> list[int]:
    """Return the indices of the classes that are people.

    Raises:
        InputError: if there is none.
    """
    indices = [index for index, name in class_names.items() if str(name).strip().lower() in PERSON_NAMES]
    if not indices:
        listing = ", ".join(map(str, list(class_names.values())[:8]))
        raise InputError(f"{source_name} has no class named person or pedestrian, only {listing}.")
    return indices
