"""Select a method, a detector and a device, and run the method: the Python entry point `adapt`."""

import logging
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch

from adaptdet.detectors.base import Detector
from adaptdet.detectors.loader import load
from adaptdet.io.video import open_video
from adaptdet.methods.base import Adaptation, Method
from adaptdet.methods.boosted import Boosted
from adaptdet.methods.distill import Distill
from adaptdet.methods.distill.method import AUTOMATIC
from adaptdet.methods.distill.teacher import load_default_teacher
from adaptdet.methods.structural import Structural
from adaptdet.plugins import import_class
from adaptdet_runtime.errors import InputError, get_first_line

METHODS: dict[str, type[Method]] = {method.name: method for method in (Structural, Boosted, Distill)}  # Built in
DEFAULT_METHOD = Distill

logger = logging.getLogger(__name__)


def adapt(
    video: Any,
    detector: Detector | Path | str | Callable[..., Any] | None = None,
    method: Method | str | None = None,
    *,
    seed: int = 0,
    device: torch.device | str = "auto",
) -> Adaptation:
    """Adapt a detector to the camera of an unlabelled video.

    Args:
        video: a `Video`, or any source that `open_video` takes.
        detector: a detector, which is not modified, or any model that `load` takes. Default: the method's default.
        method: a method or its name. Default: the detector's default method, or `distill` without a detector.
        seed: determines every random choice.
        device: "auto", "cpu", "cuda" or "cuda:N".

    Raises:
        InputError: if an argument cannot be opened, or `method` cannot adapt `detector`.

    Example:
        >>> result = adapt("lobby.mp4")  # doctest: +SKIP
        >>> result.detector.save("lobby.safetensors")  # doctest: +SKIP
    """
    video = open_video(video)
    device = select_device(device)
    if isinstance(method, str):
        method = get_method_class(method)()
    if detector is None:
        method = method or DEFAULT_METHOD()
        detector = method.detector_kinds[0]
    if not isinstance(detector, Detector):
        detector = load_initial_detector(detector)
    method = method or get_default_method(detector.kind)()
    check_compatibility(method, detector.kind)
    return method.adapt_to_camera(copy_to_device(detector, device), video, seed)


def get_method_class(name: str) -> type[Method]:
    """Return the built-in method `name`, or import the class at that path. Raises `InputError` if there is none."""
    if name not in METHODS and "." not in str(name):
        raise InputError(f"method must be one of {', '.join(METHODS)} or the path of a class, but is {name!r}.")
    return METHODS.get(name) or import_class(name, Method)


def get_method_name(method: Method) -> str:
    """Return the name by which `get_method_class` finds the class of `method`."""
    method_class = type(method)
    return method.name if method_class in METHODS.values() else f"{method_class.__module__}.{method_class.__qualname__}"


def get_default_method(kind: str) -> type[Method]:
    """Return the first built-in method that supports this kind of detector."""
    return next(method for method in METHODS.values() if method.supports_detector(kind))


def load_initial_detector(model: Path | str | Callable[..., Any], **settings: Any) -> Detector:
    """Call `load`, or load the default teacher if `model` is "auto"."""
    return load_default_teacher(**settings) if model == AUTOMATIC else load(model, **settings)


def check_compatibility(method: Method, kind: str, weights: str | None = None) -> None:
    """Raise `InputError` if `method` cannot adapt a `kind` detector. `weights` is the setting it was loaded from."""
    if not method.supports_detector(kind):
        advice = f"weights=null, since weights={weights} is one" if weights else f"detector={method.detector_kinds[0]}"
        raise InputError(
            f"method={method.name} cannot adapt a {kind}. Use method={get_default_method(kind).name}, or {advice}."
        )


def select_device(name: torch.device | str) -> torch.device:
    """Resolve a `device` setting. "auto" is CUDA if there is a GPU that this build of PyTorch supports.

    Raises:
        InputError: if `name` is malformed, or names a GPU that does not exist.
    """
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() and _is_cuda_usable() else "cpu")
    device_type, _, index = str(name).partition(":")
    if device_type not in ("cpu", "cuda") or not (index or "0").isdecimal():
        raise InputError(f"device must be auto, cpu, cuda or cuda:N, but is {name}.")
    if device_type == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"device={name} was requested, but PyTorch sees {torch.cuda.device_count()} GPUs. Use device=cpu."
        )
    return torch.device(name)


def copy_to_device(detector: Detector, device: torch.device) -> Detector:
    """Return a copy of `detector` on `device`, because `Module.to` alone would move the caller's detector."""
    return detector.with_camera(detector.camera).to(device)


@cache
def _is_cuda_usable() -> bool:
    try:
        torch.ones(2, device="cuda").add(1).sum().item()
    except (RuntimeError, AssertionError) as error:
        logger.warning("The GPU cannot run this PyTorch, so the CPU is used: %s", get_first_line(error))
        return False
    return True
