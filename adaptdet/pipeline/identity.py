"""The identity of a run: the settings and inputs that determine its result. It is stored as .run.json."""

import hashlib
from dataclasses import MISSING, dataclass, fields, is_dataclass
from typing import Any

from adaptdet.detectors.base import Detector
from adaptdet.pipeline.inputs import RunInputs
from adaptdet.pipeline.settings import Run, to_json_values
from adaptdet.plugins import hash_external_code

KEYS_WITHOUT_EFFECT = ("out", "cache", "write_video")


@dataclass(frozen=True)
class RunIdentity:
    """Decides whether a run directory holds the same run, even if a release with fewer settings wrote it."""

    values: dict[str, Any]  # JSON values. The top-level keys appear in error messages.
    defaults: dict[str, Any]  # The default of each setting, nested like `values`

    @classmethod
    def from_run(
        cls, run: Run, config: dict[str, Any], inputs: RunInputs, detector: Detector, previous_run: list[str] | None
    ) -> "RunIdentity":
        """Build the identity of a run.

        Args:
            run: the settings.
            config: `run` in its saved form.
            inputs: the videos and labels.
            detector: the initial detector.
            previous_run: in an update, the hashes of the previous run's files and of the corrections.
        """
        labels = inputs.labels
        label_columns = (labels.boxes, labels.frames, labels.ignored) if labels else ()
        values = {key: value for key, value in config.items() if key not in KEYS_WITHOUT_EFFECT} | {
            "starting model": detector.to_file().compute_fingerprint(),
            "version of your own code": hash_external_code([run.method, *run.compare.values(), *detector.modules()]),
            "video": [inputs.training.compute_fingerprint(), inputs.test.compute_fingerprint(), inputs.training.fps],
            "set of labels": hashlib.sha256(b"".join(column.numpy().tobytes() for column in label_columns)).hexdigest(),
            "earlier run": previous_run,
        }
        defaults = _collect_defaults(run)
        # The saved form has the method's solver at the top level. A method without one cannot have changed it.
        defaults["solver"] = _collect_defaults(run.method.solver) if hasattr(run.method, "solver") else config["solver"]
        return cls(to_json_values(values), to_json_values(defaults))

    def find_differences(self, stored_values: dict[str, Any]) -> list[str]:
        """Return the top-level keys in which a stored identity differs. A setting that it lacks had its default."""
        stored_values = _fill_defaults(stored_values, self.values, self.defaults)
        return [key for key, value in self.values.items() if stored_values[key] != value]


def _collect_defaults(settings: Any) -> Any:
    """Return the defaults of a settings dataclass, or of each dataclass in a dictionary. Other values give None."""
    if isinstance(settings, dict):
        return {key: _collect_defaults(value) for key, value in settings.items()}
    if not is_dataclass(settings):
        return None
    defaults = {}
    for field in fields(settings):
        default = field.default if field.default_factory is MISSING else field.default_factory()
        has_no_default = default is MISSING or default == {}
        # Without a default instance, as for `method` and `compare`, the value's class has the defaults.
        defaults[field.name] = _collect_defaults(getattr(settings, field.name)) if has_no_default else default
    return defaults


def _fill_defaults(stored: Any, current: Any, defaults: Any) -> Any:
    """Give `stored` the default of every key of `current` that it lacks, at any depth, and drop its unset keys."""
    if not (isinstance(stored, dict) and isinstance(current, dict)):
        return stored
    defaults = defaults or {}
    stored_settings = {key: value for key, value in stored.items() if value is not None}
    return stored_settings | {
        key: _fill_defaults(stored.get(key, defaults.get(key)), value, defaults.get(key))
        for key, value in current.items()
    }
