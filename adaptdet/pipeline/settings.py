"""The typed settings of a run."""

import inspect
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import TypeAdapter

from adaptdet.detectors.base import Detector, ScanSettings
from adaptdet.detectors.loader import BUILT_IN_DETECTORS, get_detector_class, load
from adaptdet.detectors.postprocess import MIN_HEIGHT
from adaptdet.methods.base import Method
from adaptdet.methods.distill.method import AUTOMATIC
from adaptdet.methods.selection import load_initial_detector, select_device
from adaptdet.mining.tracks import TrackSettings
from adaptdet.plugins import import_function
from adaptdet.scene.region import Region
from adaptdet_runtime.errors import InputError, check_range

FUNCTION_PREFIX = "python:"  # Marks a `weights` value that is the import path of a function.
NUMERIC_NAME_PATTERN = re.compile(r"\d+(\.\d+)?")
COMPARISON_NAME_PATTERN = re.compile(r"(?!(generic|adapted|tracks)$)\w[\w -]*")


@dataclass(frozen=True)
class Scene:
    """The footage of a run."""

    video: str | list[str] | None = None  # One clip, or several from one camera. None renders the synthetic scene.
    frames: str | None = None  # FIRST:LAST, counted from 1
    test_video: str | None = None  # The clip to detect and evaluate on. Default: `video`.
    test_frames: str | None = None  # The frames to detect and evaluate on
    labels: str | None = None  # Labels of the test frames, for evaluation only
    protocol: Literal["caltech", "upright", "any_pose"] | None = None  # The evaluation protocol. Default: by method.


@dataclass(frozen=True)
class Update:
    """The settings that make a run an update of a previous run."""

    run: str  # The previous run's directory
    corrections: str | None = None
    new_footage: bool = True  # If false, `scene.video` is the previous run's video.


@dataclass(frozen=True)
class Claim:
    """A gain that a paper states: `result` is better than `baseline` by `points` in the metric `figure`."""

    what: str
    points: float
    result: str = "adapted"
    baseline: str = "generic"
    figure: Literal["miss_rate", "average_precision", "recall_at_precision_90"] = "miss_rate"

    def compute_gain(self, metrics: dict[str, dict[str, float]]) -> float | None:
        """Compute this run's gain from its metrics by result name. Returns None if either value is missing."""
        value = metrics.get(self.result, {}).get(self.figure)
        baseline_value = metrics.get(self.baseline, {}).get(self.figure)
        if value is None or baseline_value is None:
            return None
        return round(baseline_value - value if self.figure == "miss_rate" else value - baseline_value, 2)


@dataclass(frozen=True)
class Run:
    """Every setting of a run. docs/settings.md describes them."""

    method: Method
    scene: Scene = field(default_factory=Scene)
    detector: dict[str, Any] = field(default_factory=dict)  # Its `kind`, and overrides of the model's settings
    weights: str | None = None  # A model file to start from, instead of the bundled one
    min_height: float | None = None  # None keeps the model's value, which is 50 px in the bundled models.
    max_height: float | None = None
    exclude: str | None = None  # A mask image or polygons of the region to ignore. "none" drops the model's region.
    max_frames: int | None = None  # The maximum number of frames to learn from. Default: the method's budget.
    threshold: float | Literal["auto"] | None = None  # Filters the detection files. "auto" is the model's threshold.
    tracks: TrackSettings = field(default_factory=TrackSettings)
    reader: str = "pyav"
    fps: float | None = None
    device: str = "auto"
    cache: bool = True
    seed: int = 0
    out: str | None = None
    write_video: bool = False  # Also draw the detections, before and after, into an MP4 file.
    compare: dict[str, Method] = field(default_factory=dict)  # More methods to run and evaluate beside `method`
    compare_axis: str | None = None  # The axis title, if the names in `compare` are numbers to plot against
    score_rounds: bool = False  # Also evaluate the detector of every outer loop.
    update: Update | None = None
    stated: list[Claim] = field(default_factory=list)  # A paper's gains, to show beside this run's

    def __post_init__(self) -> None:
        check_range("seed", self.seed, 0, 2**32 - 1)
        check_range("max_frames", self.max_frames, 10)
        check_range("min_height", self.min_height, MIN_HEIGHT)
        default_min_height = MIN_HEIGHT if self.weights else ScanSettings.min_height
        check_range("max_height", self.max_height, self.min_height or default_min_height)
        check_range("fps", self.fps, 0, above=True)
        check_range("threshold", None if isinstance(self.threshold, str) else self.threshold, -math.inf)
        has_labels = self.scene.labels or self.scene.video is None
        if self.compare_axis and not (self.compare and has_labels):
            raise InputError(
                "compare_axis plots the miss rates of the runs under compare, so it needs those and labels."
            )
        for key, value in {"score_rounds": self.score_rounds, "scene.protocol": self.scene.protocol}.items():
            if value and not has_labels:
                raise InputError(f"{key} has no effect without labels. Give --labels, or leave it out.")
        name_pattern = NUMERIC_NAME_PATTERN if self.compare_axis else COMPARISON_NAME_PATTERN
        for name in self.compare:
            if not name_pattern.fullmatch(name):
                raise InputError(
                    f"A comparison cannot be named {name!r}: use plain words, or numbers with compare_axis."
                )

    def load_detector(self) -> Detector:
        """Load the initial detector, with the run's overrides, on the run's device.

        Raises:
            InputError: if the model cannot be loaded or a setting is invalid for it.
        """
        overrides: dict[str, Any] = self.detector | {"min_height": self.min_height}
        if self.max_height is not None:
            overrides["max_height"] = self.max_height
        kind = overrides.pop("kind")
        settings = {key: value for key, value in overrides.items() if value is not None}
        device = select_device(self.device)
        if kind == AUTOMATIC and self.scene.video is None:
            kind = "dpm"  # The demo must run without a download.
        if self.weights and self.weights.startswith(FUNCTION_PREFIX):
            return load(import_function(self.weights.removeprefix(FUNCTION_PREFIX)), **settings).to(device)
        if self.weights or kind in (AUTOMATIC, *BUILT_IN_DETECTORS):
            return load_initial_detector(self.weights or kind, **settings).to(device)
        detector_class: Any = get_detector_class(kind)
        parameters = inspect.signature(detector_class).parameters.values()
        if any(parameter.default is parameter.empty for parameter in parameters):
            raise InputError(f"{kind} cannot be built without arguments, so give a saved one as weights=FILE.")
        return detector_class().with_settings(**settings).to(device)

    def read_region(self, width: int, height: int) -> Region | None:
        """Read the `exclude` setting for frames of this size. Raises `InputError` if it is invalid."""
        return None if self.exclude in (None, "none") else Region.read(str(self.exclude), width, height)

    def apply_region(self, detector: Detector, width: int, height: int) -> Detector:
        """Return `detector` with the `exclude` setting applied, for frames of this size."""
        return detector if self.exclude is None else detector.excluding(self.read_region(width, height))

    def get_min_output_score(self, detector: Detector) -> float:
        """Return the lowest score that the detection files of `detector` keep."""
        if self.threshold == "auto":
            return detector.threshold
        return -math.inf if self.threshold is None else self.threshold


def to_json_values(values: dict[str, Any]) -> dict[str, Any]:
    """Convert nested dataclasses, tuples and enums to the types that JSON and YAML store."""
    return TypeAdapter(dict).dump_python(values, mode="json")


def flatten_config(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each leaf of nested dictionaries as (dotted key, value). A list is a leaf."""
    for key, value in config.items():
        if isinstance(value, dict):
            yield from flatten_config(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
