"""Open an external detector's source from a user's argument, or from the reference in a saved model."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from adaptdet.detectors.external.hubs import HuggingFaceSource, TorchvisionSource
from adaptdet.detectors.external.onnx import OnnxSource, open_onnx_source
from adaptdet.detectors.external.precomputed import PrecomputedSource
from adaptdet.detectors.external.sources import FunctionSource, Source
from adaptdet.io.labels import read_detections
from adaptdet_runtime.errors import InputError

SOURCE_FACTORIES: dict[str, Callable[[str], Source]] = {
    OnnxSource.scheme: open_onnx_source,
    TorchvisionSource.scheme: TorchvisionSource,
    HuggingFaceSource.scheme: HuggingFaceSource,
    PrecomputedSource.scheme: lambda name: PrecomputedSource(name, read_detections(Path(name).expanduser())),
}
SCHEMES_BY_SUFFIX = {".onnx": OnnxSource.scheme, ".txt": PrecomputedSource.scheme, ".csv": PrecomputedSource.scheme}


def open_source(model: Path | str | Callable[..., Any]) -> Source | None:
    """Open the source that `model` names, or return None if it is not an external detector."""
    if callable(model):
        return FunctionSource(model)
    prefix, separator, name = str(model).partition(":")
    if separator and prefix in (TorchvisionSource.scheme, HuggingFaceSource.scheme):
        return SOURCE_FACTORIES[prefix](name)
    scheme = SCHEMES_BY_SUFFIX.get(Path(model).suffix.lower())
    return SOURCE_FACTORIES[scheme](str(model)) if scheme else None


def resolve_reference(reference: dict[str, str], model_path: Path) -> Source:
    """Open the source that the model at `model_path` refers to. A file that has moved is looked for beside the model.

    Raises:
        InputError: if the source is a function, or a file that is missing or has changed.
    """
    name = reference["name"]
    if reference["scheme"] == FunctionSource.scheme:
        raise InputError(
            f"{model_path} refers to the Python function {name}, and loading runs no code. Pass the function."
        )
    if "sha256" in reference:
        paths = [path for path in (Path(name), model_path.with_name(Path(name).name)) if path.is_file()]
        if not paths:
            raise InputError(f"{model_path} refers to {name}, which is missing. Put it there, or beside the model.")
        name = str(paths[0])
    source = SOURCE_FACTORIES[reference["scheme"]](name)
    if source.to_reference().get("sha256") != reference.get("sha256"):
        raise InputError(f"{name} has changed since {model_path} was made from it. Restore it, or adapt again.")
    return source
