"""Open and validate everything that a run reads. This stage writes no output."""

from dataclasses import dataclass
from pathlib import Path

from adaptdet.boxes import Detections
from adaptdet.detectors.base import Detector, ScanSettings
from adaptdet.detectors.net.detector import Net
from adaptdet.methods.base import get_applicable_region
from adaptdet.methods.distill import Distill
from adaptdet.methods.selection import check_compatibility, select_device
from adaptdet.pipeline.inputs import RunInputs
from adaptdet.pipeline.settings import Run
from adaptdet.pipeline.update import PreviousRun
from adaptdet.scene.region import Region
from adaptdet_runtime.errors import InputError


@dataclass(frozen=True, eq=False)
class PreparedRun:
    """A run's settings, with its inputs and detectors opened."""

    run: Run
    inputs: RunInputs
    initial_detector: Detector  # The detector that the method starts from, or the teacher
    baseline_detector: Detector  # The result is compared with it: `initial_detector`, or an update's previous model.
    previous_run: PreviousRun | None  # None unless the run is an update
    region: Region | None  # The excluded region of the test video
    min_height: float  # The minimum height of the people to evaluate, in pixels

    @property
    def frame_budget(self) -> int:
        """The maximum number of training frames. All compared methods share one selection of frames."""
        methods = (self.run.method, *self.run.compare.values())
        return self.run.max_frames or max(method.get_frame_budget(self.inputs.training) for method in methods)


def prepare_run(run: Run) -> PreparedRun:
    """Open the videos, labels and detectors of `run`.

    Raises:
        InputError: if any of them is invalid, so that bad input fails before the long stages.
    """
    _check_output_is_not_input(run)
    inputs = RunInputs.open(
        run.scene, run.fps, run.reader, "any_pose" if isinstance(run.method, Distill) else "upright"
    )
    video = inputs.training
    run.read_region(video.width, video.height)  # An invalid region fails before a teacher is downloaded.
    previous_run = PreviousRun.open(run, video) if run.update else None
    if previous_run and not previous_run.has_footage:
        detector: Detector = previous_run.net.to(select_device(run.device))
    else:
        detector = run.load_detector()
    for method in (run.method, *run.compare.values()):
        check_compatibility(method, detector.kind, run.weights)
    detector = run.apply_region(detector, video.width, video.height).for_image(next(iter(video)).image)
    baseline_detector = previous_run.net.to(detector.device) if previous_run else detector

    region = get_applicable_region(baseline_detector, inputs.test)
    inputs = inputs.with_ignored_region(region)
    default_settings = ScanSettings if isinstance(baseline_detector, Net) else baseline_detector.settings
    min_height = run.min_height or default_settings.min_height
    inputs.evaluate(Detections.empty(), inputs.test, min_height)  # Labels without a person to find fail here.
    return PreparedRun(run, inputs, detector, baseline_detector, previous_run, region, min_height)


def _check_output_is_not_input(run: Run) -> None:
    videos = run.scene.video if isinstance(run.scene.video, list) else [run.scene.video]
    input_paths = [*videos, run.scene.test_video, run.update.run if run.update else None]
    resolved_paths = [Path(path).expanduser().resolve() for path in input_paths if path]
    if run.out and Path(run.out).expanduser().resolve() in resolved_paths:
        raise InputError(
            f"{run.out} is an input of this run, so its results cannot go there. Choose another directory."
        )
