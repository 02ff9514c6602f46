"""Convert between Hydra's configs and the settings dataclasses. No module below this one imports Hydra."""

import os
import re
from collections.abc import Sequence
from dataclasses import asdict, fields, is_dataclass
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import TypeAdapter, ValidationError

from adaptdet.detectors.loader import BUILT_IN_DETECTORS, get_detector_class, get_settings_class
from adaptdet.io.datasets import locate
from adaptdet.methods.base import Method
from adaptdet.methods.distill.method import AUTOMATIC
from adaptdet.methods.selection import DEFAULT_METHOD, METHODS, get_method_class, get_method_name
from adaptdet.pipeline.cameras import get_camera_name
from adaptdet.pipeline.settings import Run, flatten_config, to_json_values
from adaptdet.training.hinge import CvxpyLayer, ProjectedGradient, Solver
from adaptdet_runtime.errors import NOT_AN_ADDRESS, InputError, format_suggestion, get_first_line, looks_like_address

Settings = TypeVar("Settings")

_PACKAGE_DIRECTORY = Path(__file__).parent
# conf/ is inside the package in a wheel, and beside it in a checkout.
CONFIG_DIRECTORY = (
    _PACKAGE_DIRECTORY if (_PACKAGE_DIRECTORY / "conf").is_dir() else _PACKAGE_DIRECTORY.parent
) / "conf"
SOLVERS: dict[str, type[Solver]] = {solver.name: solver for solver in (ProjectedGradient, CvxpyLayer)}
TOP_LEVEL_DETECTOR_KEYS = ("min_height",)  # Detector settings that are set without the `detector.` prefix
FIXED_IN_UPDATE = re.compile(r"(method|detector|exclude|method\.(size|person_size|pretrained)|m.._height|scene\..*)=")
RESET_IN_UPDATE: dict[str, Any] = {
    "out": None,
    "write_video": False,
    "compare": {},
    "compare_axis": None,
    "score_rounds": False,
    "stated": [],
    "update": None,
}


def register_defaults() -> None:
    """Register the dataclasses' defaults with Hydra, so that the YAML files hold only what differs from them."""
    store = ConfigStore.instance()
    store.store("run", as_config(Run(DEFAULT_METHOD())) | {"method": {}, "solver": {}}, group="defaults")
    for name, method_class in METHODS.items():
        store.store(name, _serialise_method(method_class()), group="defaults")
    for name, solver_class in SOLVERS.items():
        store.store(name, {"name": name, **asdict(solver_class())}, group="defaults")
    for kind in (*BUILT_IN_DETECTORS, AUTOMATIC):
        keys = [key for key in _get_detector_setting_types(kind) if key not in TOP_LEVEL_DETECTOR_KEYS]
        store.store(kind, {"kind": kind, **dict.fromkeys(keys)}, group="defaults")
    OmegaConf.register_new_resolver("data", lambda *names: str(locate(*names)), replace=True)
    OmegaConf.register_new_resolver("camera_name", get_camera_name, replace=True)
    OmegaConf.register_new_resolver("or_else", lambda value, default: value or default, replace=True)


def compose_run(overrides: Sequence[str], **literals: Any) -> Run:
    """Compose the default config with overrides.

    Args:
        overrides: KEY=VALUE strings in Hydra's grammar.
        literals: values of top-level keys that bypass Hydra's parser, such as paths.

    Raises:
        InputError: for an unknown key or an invalid value.
    """
    register_defaults()
    try:
        with initialize_config_dir(str(CONFIG_DIRECTORY), version_base="1.3"):
            return to_run(compose("config", list(overrides)), **literals)
    except HydraException as error:
        raise InputError(format_hydra_error(error)) from None


def compose_update_run(saved_config: dict[str, Any], overrides: Sequence[str], **literals: Any) -> Run:
    """Compose an update from the previous run's config, without its output directory, labels and comparisons.

    Args:
        saved_config: the previous run's config.yaml. Keys that it lacks take their defaults.
        overrides, literals: as for `compose_run`.

    Raises:
        InputError: for an unknown key, an invalid value, or a key that an update cannot change.
    """
    for override in overrides:
        if FIXED_IN_UPDATE.match(override):
            raise InputError(f"{override.partition('=')[0]} cannot be changed in an update. Adapt again for that.")
    scene = {key: saved_config["scene"][key] for key in ("video", "frames")}
    literals = {"scene": scene, "exclude": None, "weights": saved_config["weights"]} | literals
    base_config = saved_config | RESET_IN_UPDATE | dict.fromkeys(literals)
    try:
        config = OmegaConf.merge(base_config, OmegaConf.from_dotlist(list(overrides)))
    except OmegaConfBaseException as error:
        raise InputError(get_first_line(error)) from None
    assert isinstance(config, DictConfig)
    return to_run(config, **literals)


def to_run(config: DictConfig, **literals: Any) -> Run:
    """Convert a composed config to typed settings. `literals` and errors are as for `compose_run`."""
    for key in literals:
        config[key] = None  # Resolving a value that is about to be replaced could start a download.
    try:
        values: Any = OmegaConf.to_container(config, resolve=True)
    except OmegaConfBaseException as error:
        raise InputError(get_first_line(error).split("while resolving interpolation: ")[-1]) from None
    reject_config_addresses(values)
    values |= literals
    solver = _parse_solver(values.pop("solver"))
    method = _parse_method(values["method"], solver)
    if solver != ProjectedGradient() and not hasattr(method, "solver"):
        raise InputError("solver is a setting of another method. Add method=structural.")
    comparisons = {}
    for name, changes in values["compare"].items():
        changes = changes or {}
        # A subclass inherits the main method's settings. Any other method starts from its defaults.
        is_subclass = issubclass(get_method_class(changes.get("name", values["method"]["name"])), type(method))
        merged: Any = OmegaConf.to_container(OmegaConf.merge(values["method"] if is_subclass else {}, changes))
        comparisons[str(name)] = _parse_method(merged, solver)
    detector = _parse_detector(values["detector"], method)
    return validate_settings(Run, values | {"method": method, "compare": comparisons, "detector": detector})


def as_config(run: Run) -> dict[str, Any]:
    """Convert a run to the plain values that config.yaml stores. `to_run` is the inverse."""
    solver = getattr(run.method, "solver", ProjectedGradient())
    return to_json_values(asdict(run)) | {
        "method": _serialise_method(run.method),
        "solver": {"name": solver.name, **asdict(solver)},
        "compare": {name: _serialise_method(method) for name, method in run.compare.items()},
    }


def reject_config_addresses(values: dict[str, Any]) -> None:
    """Raise `InputError`, naming only the key, if a value is a URL. It may contain a password, and configs are saved.

    The entry points check their arguments, but a value can also come from a YAML file or an environment variable.
    """
    for key, value in flatten_config(values):
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, str) and looks_like_address(item) and not os.path.exists(item):  # noqa: PTH110
                raise InputError(f"{key}: {NOT_AN_ADDRESS}")


def parse_settings(settings_class: type[Settings], overrides: Sequence[str]) -> Settings:
    """Build a dataclass from its defaults and KEY=VALUE strings. Errors are as for `validate_settings`."""
    return validate_settings(settings_class, OmegaConf.to_container(OmegaConf.from_dotlist(list(overrides))))


def validate_settings(settings_class: type[Settings], values: Any, prefix: str = "") -> Settings:
    """Convert `values` to `settings_class`.

    Raises:
        InputError: for an unknown key or an invalid value. The message shows the key after `prefix`.
    """
    try:
        return TypeAdapter(settings_class).validate_python(values, extra="forbid")
    except ValidationError as error:
        first_error = error.errors()[0]
    cause = first_error.get("ctx", {}).get("error")
    if isinstance(cause, InputError):
        raise cause
    key = prefix + ".".join(str(part) for part in first_error["loc"] if part not in ("float", "str"))
    if first_error["type"] != "unexpected_keyword_argument":
        raise InputError(f"{key} cannot be {first_error['input']!r}: {first_error['msg'].lower()}.")
    sibling_keys = [prefix + field.name for field in fields(settings_class)] if is_dataclass(settings_class) else []
    raise InputError(_describe_unknown_key(key, sibling_keys))


def quote_override(text: str) -> str:
    """Quote `text` as the value of an override, escaping it for Hydra's parser and for interpolation."""
    return QuotedString(re.sub(r"(\\*)\$\{", r"\1\1\\${", text), Quote.single).with_quotes()


def format_hydra_error(error: HydraException) -> str:
    """Reduce one of Hydra's errors to one line."""
    lines = str(error).splitlines()
    if match := re.match(r"Could not override '(.*?)'", lines[0]):
        return _describe_unknown_key(match[1])
    if match := re.search(r"Could not find 'hydra/launcher/(joblib|submitit|ray)", lines[0]):
        return f"This launcher is an extra. Install it with: pip install 'adaptdet[{match[1]}]'"
    choices = [line.strip() for line in lines if line.startswith("\t") and "provider=" not in line]
    return f"{lines[0]}. Choose from {', '.join(choices)}" if choices else lines[0]


def _parse_solver(values: dict[str, Any]) -> Solver:
    name = values.pop("name", None)
    if name not in SOLVERS:
        raise InputError(f"solver must be one of {', '.join(SOLVERS)}, but is {name!r}.")
    return validate_settings(SOLVERS[name], values, "solver.")


def _parse_method(values: dict[str, Any], solver: Solver) -> Method:
    values = dict(values)
    method_class = get_method_class(values.pop("name", None))
    if any(field.name == "solver" for field in fields(method_class)):
        values["solver"] = solver
    return validate_settings(method_class, values, "method.")


def _parse_detector(values: dict[str, Any], method: Method) -> dict[str, Any]:
    """Resolve `kind` and check the types of the other values. The detector checks their ranges once it is loaded."""
    kind = values["kind"]
    types = _get_detector_setting_types(kind)
    parsed = values | {"kind": method.detector_kinds[0] if kind == AUTOMATIC else kind}
    for key, value in values.items():
        if key == "kind" or value is None:
            continue
        if key not in types:
            raise InputError(f"There is no setting detector.{key}.{format_suggestion(key, types)}")
        parsed[key] = validate_settings(types[key], value, f"detector.{key}")
    return parsed


def _get_detector_setting_types(kind: str) -> dict[str, Any]:
    """Return the type of each setting of a detector kind. For "auto", that is the union over the built-in kinds."""
    types: dict[str, Any] = {}
    for detector_class in BUILT_IN_DETECTORS.values() if kind == AUTOMATIC else [get_detector_class(kind)]:
        settings_class = get_settings_class(detector_class)
        hints = get_type_hints(settings_class)
        types |= {field.name: hints[field.name] for field in fields(settings_class)}
    return types


def _serialise_method(method: Method) -> dict[str, Any]:
    values = {key: value for key, value in asdict(method).items() if key != "solver"}
    return {"name": get_method_name(method)} | to_json_values(values)


def _describe_unknown_key(key: str, sibling_keys: Sequence[str] = ()) -> str:
    """Name the built-in methods that have the setting `key`, or else suggest the closest key that exists."""
    known_keys = [*sibling_keys, "method", "detector", "solver"]
    known_keys += [f"detector.{name}" for name in _get_detector_setting_types(AUTOMATIC)]
    method_overrides = []
    for name, method_class in METHODS.items():
        run_keys = [run_key for run_key, _ in flatten_config(as_config(Run(method_class())))]
        known_keys += run_keys
        if key.startswith("method.") and any(f"{run_key}.".startswith(f"{key}.") for run_key in run_keys):
            method_overrides.append(f"method={name}")
    if method_overrides:
        return f"{key} is a setting of another method. Add {' or '.join(method_overrides)}."
    return f"There is no setting {key}.{format_suggestion(key, known_keys) or ' docs/settings.md lists them.'}"
