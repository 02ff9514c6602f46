"""Open a detector of any kind."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from adaptdet.detectors.base import Detector, ScanSettings
from adaptdet.detectors.cascade.detector import Cascade
from adaptdet.detectors.detr import Detr
from adaptdet.detectors.dpm.detector import DPM
from adaptdet.detectors.ensemble import Ensemble
from adaptdet.detectors.external.detector import ExternalDetector
from adaptdet.detectors.external.resolver import open_source, resolve_reference
from adaptdet.detectors.net.detector import Net
from adaptdet.detectors.net.onnx_import import import_onnx
from adaptdet.detectors.net_v1.detector import NetV1
from adaptdet.io.models import BUNDLED_WEIGHTS_DIRECTORY, ModelFile
from adaptdet.plugins import import_class
from adaptdet_runtime.errors import InputError, format_suggestion

BUILT_IN_DETECTORS: dict[str, type[Detector]] = {
    detector_class.kind: detector_class
    for detector_class in (DPM, Cascade, Net, Detr, ExternalDetector, Ensemble, NetV1)
}
BUNDLED_KINDS = DPM.kind, Cascade.kind, Net.kind  # The kinds that have a bundled model
BUNDLED_MODEL_NAMES = (*BUNDLED_KINDS, "net-large")  # The bundled models


def get_detector_class(name: str) -> type[Detector]:
    """Return the class of a built-in kind, or the class at an import path. It imports, so it is only for configs.

    Raises:
        InputError: if `name` is neither.
    """
    if name not in BUILT_IN_DETECTORS and "." not in str(name):
        raise InputError(
            f"detector must be one of {', '.join(BUILT_IN_DETECTORS)} or the path of a class, but is {name!r}."
        )
    return BUILT_IN_DETECTORS.get(name) or import_class(name, Detector)


def get_settings_class(detector_class: type[Detector]) -> type[ScanSettings]:
    """Return the `Settings` in `class Kind(Detector[Settings])`."""
    arguments = (argument for base in getattr(detector_class, "__orig_bases__", ()) for argument in get_args(base))
    return next((argument for argument in arguments if isinstance(argument, type)), ScanSettings)


def load(model: Path | str | Callable[..., Any], **settings: Any) -> Detector:
    """Open a detector.

    Args:
        model: a bundled model's name, "detr", a saved model or its run directory, or a `.mat` file from voc-release5 or
            Dollár's toolbox. Or an external detector: an `.onnx` file, a MOT file of detections, `torchvision:NAME`,
            `hf:NAME` or a function.
        settings: overrides of the detector's settings.

    Raises:
        InputError: if the model is missing or damaged, or a setting is unknown or out of range.

    Example:
        >>> load("dpm", min_height=80).settings.min_height
        80
    """
    if model == Detr.kind:
        return Detr().with_settings(**settings)
    path = Path(str(model)).expanduser()
    net = import_onnx(path) if path.suffix.lower() == ".onnx" and path.is_file() else None
    if net:
        return net.with_settings(**settings)
    if source := open_source(model):
        return ExternalDetector(source).with_settings(**settings)
    path = BUNDLED_WEIGHTS_DIRECTORY / f"{model}.safetensors" if model in BUNDLED_MODEL_NAMES else path
    path = path / "model.safetensors" if path.is_dir() else path
    if not path.is_file():
        hint = format_suggestion(str(model), (*BUNDLED_MODEL_NAMES, Detr.kind))
        raise InputError(
            f"{path} is neither a model file nor the name of a bundled model ({', '.join(BUNDLED_MODEL_NAMES)}).{hint}"
        )
    detector = _import_matlab(path) if path.suffix.lower() == ".mat" else _restore_detector(ModelFile.read(path), path)
    return detector.with_settings(**settings) if settings else detector


def _restore_detector(file: ModelFile, path: Path) -> Detector:
    # A file can select only among the classes that the program has already imported.
    classes = {subclass.kind: subclass for subclass in _iterate_subclasses(Detector) if "kind" in vars(subclass)}
    classes |= BUILT_IN_DETECTORS
    if file.kind not in classes:
        raise InputError(
            f"{path} holds a model of kind {file.kind!r}, not a detector ({', '.join(classes)}). "
            "If that kind is your own, import its class first, or give detector.kind=MODULE.CLASS."
        )
    try:
        settings = file.description["settings"]
        if file.kind == ExternalDetector.kind:
            settings = settings | {"source": resolve_reference(settings["source"], path)}
        if file.kind == Ensemble.kind:
            settings = settings | {
                name: _restore_detector(member, path) for name, member in Ensemble.split_member_files(file).items()
            }
        return classes[file.kind].from_file(replace(file, description=file.description | {"settings": settings}))
    except (KeyError, IndexError, TypeError, ValueError, RuntimeError) as error:
        if isinstance(error, InputError) and file.kind not in (*BUNDLED_KINDS, NetV1.kind):
            raise  # The fault is in the source that the model refers to.
        raise InputError(f"{path} is a damaged {file.kind} model: {error}") from None


def _iterate_subclasses(parent: Any) -> Iterator[type[Detector]]:
    for child in parent.__subclasses__():
        yield child
        yield from _iterate_subclasses(child)


def _import_matlab(path: Path) -> Detector:
    from scipy.io import whosmat
    from scipy.io.matlab import MatReadError

    from adaptdet.detectors.cascade.acf_import import import_acf
    from adaptdet.detectors.dpm.voc_import import import_voc

    try:
        variable_names = {name for name, _, _ in whosmat(path)}
    except (MatReadError, ValueError, TypeError, OSError, NotImplementedError, IndexError):
        raise InputError(f"{path} is damaged, or not a MATLAB file of version 7 or earlier.") from None
    if not variable_names & {"model", "detector"}:
        raise InputError(f"{path} holds neither a voc-release5 `model` nor an ACF `detector`.")
    return import_voc(path) if "model" in variable_names else import_acf(path)
