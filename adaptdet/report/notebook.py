"""HTML representations of results, detectors and videos for Jupyter."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

import torch

from adaptdet.boxes import UNTRACKED, Detections
from adaptdet.detectors.base import Detector
from adaptdet.evaluation import Evaluation
from adaptdet.io.video import Video
from adaptdet.methods.base import Adaptation
from adaptdet.report import plots
from adaptdet.report.assessment import assess_agreement
from adaptdet.report.models import plot_model
from adaptdet.report.pictures import EmbeddedImage
from adaptdet.report.sections import (
    Plot,
    build_accuracy_plots,
    build_method_plots,
    build_method_sheets,
    build_scene_plots,
    render_template,
)

PREVIEW_FRAME_COUNT = 4
MAX_PREVIEW_WIDTH = 400


def register_formatters(shell: Any) -> None:
    """Register the functions below as the HTML formatters of an IPython shell."""
    formatter = shell.display_formatter.formatters["text/html"]
    formatter.for_type(Adaptation, render_adaptation)
    formatter.for_type(Detections, render_detections)
    formatter.for_type(Detector, render_detector)
    formatter.for_type(Evaluation, render_evaluation)
    formatter.for_type(Video, render_video)


def render_adaptation(adaptation: Adaptation) -> str:
    """Render an adaptation's notes, plots and sheets."""
    title = f"Adapted: a {adaptation.detector.kind} detector" if adaptation.adapted else "Nothing was adapted"
    agreement = assess_agreement(adaptation)
    notes = [agreement.detail, *adaptation.notes] if agreement else adaptation.notes
    return _render_card(title, notes, build_method_plots(adaptation), build_method_sheets(adaptation))


def render_detections(detections: Detections) -> str:
    """Render the counts and a map of the boxes."""
    detections = detections.to("cpu")
    track_count = len(detections.tracks[detections.tracks != UNTRACKED].unique())
    title = f"Boxes: {len(detections):,}. Frames: {len(detections.frames.unique()):,}. Tracks: {track_count:,}."
    if not len(detections):
        return _render_card(title)
    score_range = f"Scores run from {detections.scores.min():.2f} to {detections.scores.max():.2f}."
    return _render_card(title, [score_range], [Plot.from_figure("Where they are", "", plots.plot_box_map(detections))])


def render_detector(detector: Detector) -> str:
    """Render a detector's settings, weights and scene priors."""
    settings = ", ".join(f"{name}={value}" for name, value in asdict(detector.settings).items())
    detector_plots = [*plot_model(detector), *build_scene_plots(detector, Detections.empty())]
    return _render_card(f"A {detector.kind} detector", [settings], detector_plots)


def render_evaluation(evaluation: Evaluation) -> str:
    """Render the metrics and their curves."""
    title = f"Miss rate {evaluation.miss_rate:.1f}%, average precision {evaluation.average_precision:.1f}%"
    subset = f"{evaluation.people:,} {evaluation.subset}, in {evaluation.frames:,} frames."
    return _render_card(title, [subset], build_accuracy_plots({"detections": evaluation}, {}, {}))


def render_video(video: Video) -> str:
    """Render a video's size and a few of its frames."""
    stride = math.ceil(video.width / MAX_PREVIEW_WIDTH)
    images = [image[::stride, ::stride] for _, image in video.spread(PREVIEW_FRAME_COUNT)]
    size = f"{len(video):,} frames of {video.width}×{video.height}, at {video.fps:g} a second."
    sheets = [EmbeddedImage.from_sheet("", "", torch.stack(images))] if images else []
    return _render_card(video.name, [size], sheets=sheets)


def _render_card(
    title: str, notes: Sequence[str] = (), card_plots: Iterable[Plot] = (), sheets: Sequence[EmbeddedImage] = ()
) -> str:
    embedded_plots = [plot.to_embedded_image() for plot in card_plots]
    return render_template("card.html", title=title, notes=notes, plots=embedded_plots, sheets=sheets)
