"""Run a method, and save its model and training samples."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from adaptdet.detectors.net.detector import Net
from adaptdet.detectors.net.export import save_for_runtime
from adaptdet.io.labels import write_detections
from adaptdet.io.models import ModelFile
from adaptdet.methods.base import Adaptation, Method, Scan
from adaptdet.methods.distill.method import AUTOMATIC, Distill
from adaptdet.methods.distill.result import DistillAdaptation
from adaptdet.mining.frame_selection import FrameSelection
from adaptdet.pipeline.checkpoint import adapt_with_checkpoint
from adaptdet.pipeline.run_directory import PSEUDO_LABELS_FILE, REPLAY_BUFFER_FILE, WEIGHTS_FILE
from adaptdet.pipeline.stages.preparation import PreparedRun
from adaptdet.progress import time_stage
from adaptdet_runtime.detection.model import MODEL_FILE

FALLBACK_TEACHER_NOTE = (
    "DETR-R50 was not downloaded, so the bundled network and the DPM taught instead. They are less accurate."
)


def adapt_detector(
    prepared: PreparedRun, method: Method, selection: FrameSelection, scan: Scan, checkpoint_directory: Path
) -> Adaptation:
    """Adapt the run's initial detector, or continue its previous run.

    Args:
        prepared: the run.
        method: the run's method, or one under `compare`.
        selection: the training frames.
        scan: the cached scan of the initial detector.
        checkpoint_directory: receives the result. If it already holds one, the method does not run.
    """
    with time_stage("adapt"):
        adapt = partial(_run_method, prepared, method, selection, scan)
        return adapt_with_checkpoint(checkpoint_directory, adapt, prepared.initial_detector)


def save_adaptation(adaptation: Adaptation, directory: Path) -> None:
    """Write the model and mined.txt into `directory`, and the default method's files for `watch` and `update`."""
    adaptation.detector.save(directory / WEIGHTS_FILE)
    write_detections(directory / "mined.txt", adaptation.mined)
    if isinstance(adaptation.detector, Net) and adaptation.adapted:
        save_for_runtime(adaptation.detector, directory / MODEL_FILE)
    if isinstance(adaptation, DistillAdaptation):
        distillation = adaptation.distillation
        if distillation.replay_buffer and distillation.labels is not None:
            distillation.replay_buffer.save(directory / REPLAY_BUFFER_FILE)
            ModelFile("pseudo-labels", distillation.labels.to_tensors(), {}).write(directory / PSEUDO_LABELS_FILE)


def _run_method(prepared: PreparedRun, method: Method, selection: FrameSelection, scan: Scan) -> Adaptation:
    run = prepared.run
    detector = prepared.initial_detector
    if prepared.previous_run:
        return prepared.previous_run.adapt(run, detector, selection, scan)
    if isinstance(method, Distill) and run.min_height:
        method = replace(method, min_height=run.min_height)
    adaptation = method.adapt_to_camera(detector, selection, run.seed, scan)
    expects_detr = run.detector["kind"] == AUTOMATIC and not run.weights and run.scene.video
    if expects_detr and detector.kind != "detr":
        return replace(adaptation, notes=[FALLBACK_TEACHER_NOTE, *adaptation.notes])
    return adaptation
