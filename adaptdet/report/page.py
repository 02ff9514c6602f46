"""report.html: one self-contained page for a run. It loads nothing from the network and holds no absolute path."""

import re
import shlex
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adaptdet.boxes import Detections
from adaptdet.evaluation import Evaluation
from adaptdet.io.video import Video
from adaptdet.methods.base import Adaptation
from adaptdet.methods.distill.result import DistillAdaptation
from adaptdet.report.assessment import Assessment, assess_run
from adaptdet.report.pictures import EmbeddedImage, crop_thumbnails, select_diverse_boxes, write_png
from adaptdet.report.review import build_review_data, crop_still_figures, select_unmatched, strip_card_images
from adaptdet.report.sections import (
    Series,
    build_accuracy_plots,
    build_method_plots,
    build_method_sheets,
    build_timing_plots,
    render_template,
)
from adaptdet.report.viewer import build_viewer_data
from adaptdet_runtime.files import write_text

MAX_CROPS_PER_GROUP = 16
REVIEWED_FRAMES = 200  # The maximum number of frames from which the review samples
METRIC_COLUMNS = {
    "miss_rate": "Miss rate",
    "miss_at_1_fppi": "Miss rate at 1 false positive a frame",
    "average_precision": "Average precision",
    "recall_at_precision_90": "Recall at 90% precision",
}


@dataclass(frozen=True, eq=False)
class RunReport:
    """Everything that the page shows."""

    title: str
    video: Video  # The frames that `results` cover
    results: dict[str, Detections]  # "generic", "adapted", "tracks", and then any comparisons
    thresholds: dict[str, float]  # The default threshold of each result. A missing one is 0.
    evaluations: dict[str, Evaluation]  # By the names in `results`. Empty without labels.
    adaptation: Adaptation
    training_video: Video
    series: Series = field(default_factory=dict)
    overlaps: dict[str, Tensor] = field(default_factory=dict)  # By sample set, each sample's IoU with the labels
    stage_seconds: dict[str, float] = field(default_factory=dict)
    config_yaml: str = ""
    directory: Path = Path()  # The run directory, for the suggested commands
    latency_ms: float | None = None  # The saved model's time per frame
    stated_gains: list[dict[str, Any]] = field(default_factory=list)  # Each has "what", "paper" and "here".
    baseline_name: str | None = None  # The name of the detector behind "generic"

    @cached_property
    def assessment(self) -> Assessment:
        return assess_run(self.adaptation, self.evaluations, not len(self.get_training_overlap()), self.latency_ms)

    @property
    def baseline_title(self) -> str:
        return self.baseline_name or "the starting detector"

    def get_title(self, name: str) -> str:
        """Return the title that the result `name` has throughout the page."""
        titles = {
            "generic": f"Before: {self.baseline_title}",
            "adapted": "After: the saved model",
            "tracks": "After, with tracks",
        }
        return titles.get(name, name)

    def get_thresholded_result(self, name: str) -> Detections:
        """Return the result `name` at its default threshold."""
        return self.results.get(name, Detections.empty()).above(self.thresholds.get(name, 0.0))

    def get_training_overlap(self) -> Tensor:
        """Return the frame numbers of `video` that were trained on. The two videos may share only some clips."""
        if self.video.clips == self.training_video.clips:
            return torch.tensor(sorted(set(self.video.numbers) & set(self.training_video.numbers)), dtype=torch.int64)
        training_keys = set(_iterate_frame_keys(self.training_video))
        numbered_keys = zip(self.video.numbers, _iterate_frame_keys(self.video), strict=True)
        return torch.tensor([number for number, key in numbered_keys if key in training_keys], dtype=torch.int64)


def write_report(directory: Path, report: RunReport) -> Path:
    """Write report.html into `directory`, and its plots as PNG files under plots/. Returns the page's path."""
    adaptation = report.adaptation
    titles = {name: report.get_title(name) for name in report.results}
    viewer = build_viewer_data(report.video, report.results, report.thresholds, titles)
    review = _build_review(report)
    problems = adaptation.distillation.problems if isinstance(adaptation, DistillAdaptation) else []
    page = render_template(
        "report.html",
        report=report,
        verdict=report.assessment,
        commands=_build_commands(report),
        problems=problems,
        notes=[note for note in adaptation.notes if note not in problems],
        preview=_build_preview(report, viewer),
        review=review,
        review_json=review and strip_card_images(review),
        still_cards=[] if review else crop_still_figures(report.training_video, adaptation.still_figures),
        result_rows=_build_result_rows(report),
        gain_rows=[
            {"Gain, in points": gain["what"], "In the paper": f"{gain['paper']:g}", "Here": f"{gain['here']:.1f}"}
            for gain in report.stated_gains
            if gain["here"] is not None
        ],
        viewer=viewer,
        changes=_build_change_groups(report),
        samples=_build_sample_groups(report),
        sheets=build_method_sheets(adaptation),
        plots=_write_plots(directory / "plots", report),
        facts={name: fact for name, fact in adaptation.facts.items() if np.isscalar(fact) and name != "kept"},
    )
    path = directory / "report.html"
    write_text(path, page.encode(errors="replace").decode())  # A video's file name may not be valid Unicode.
    return path


def _iterate_frame_keys(video: Video) -> Iterator[tuple[str, int]]:
    """Yield each frame's (clip identity, index in the clip), which does not depend on how clips are combined."""
    starts = video.recording.starts
    identities = [clip.identity for clip in video.clips]
    for number in video.numbers:
        clip_index = bisect_right(starts, number) - 1
        yield identities[clip_index], number - starts[clip_index]


def _build_commands(report: RunReport) -> dict[str, str]:
    """Build the suggested commands. The page may be shared, so they never contain an absolute path."""
    directory = report.directory
    hint = ""
    if directory.is_relative_to(Path.cwd()) and directory != Path.cwd():
        directory = directory.relative_to(Path.cwd())
    elif directory.is_absolute():
        directory = Path(directory.name)
        hint = f'Run it in the directory that contains "{directory}".'
    run = shlex.quote(str(directory))
    if not report.adaptation.adapted:
        return {"next": "adaptdet adapt LONGER_VIDEO", "update": "", "hint": ""}
    if isinstance(report.adaptation, DistillAdaptation):
        next_command = f"adaptdet watch SOURCE --model {run} --video watched.mp4"
    else:
        next_command = f"adaptdet detect VIDEO --model {run} --out people.txt --tracks"
    update_command = f"adaptdet update {run} --corrections corrections.json --out {run}-corrected"
    return {"next": next_command, "update": update_command, "hint": hint}


def _build_preview(report: RunReport, viewer: dict[str, Any]) -> dict[str, Any] | None:
    """Return the viewer's first frame with the saved model's boxes, which stands beside the verdict."""
    if not (viewer["frames"] and "adapted" in report.results):
        return None
    frame = viewer["frames"][viewer["start"]]
    detections = report.get_thresholded_result("adapted")
    return frame | {"boxes": detections.boxes[detections.frames == frame["number"] - 1].round().tolist()}


def _build_review(report: RunReport) -> dict[str, Any] | None:
    """Sample the review from the replay buffer's frames, so that `update` can use the answers without the video."""
    adaptation = report.adaptation
    replay_buffer = adaptation.distillation.replay_buffer if isinstance(adaptation, DistillAdaptation) else None
    if not replay_buffer:
        return None
    labels = replay_buffer.get_latest_labels()
    frames = report.training_video.select(labels.complete).spread(REVIEWED_FRAMES).with_disk_cache()
    if not len(frames):
        return None
    detector = adaptation.detector
    labels = labels.select_frames(frames.numbers)
    review = build_review_data(frames, detector.scan(frames), detector.threshold, labels, adaptation.still_figures)
    return review | {"key": detector.to_file().compute_fingerprint()[:16] + frames.compute_fingerprint()[:16]}


def _build_result_rows(report: RunReport) -> list[dict[str, str]]:
    rows = []
    for name in report.results:
        row = {"Result": report.get_title(name)}
        evaluation = report.evaluations.get(name)
        for metric, title in METRIC_COLUMNS.items() if report.evaluations else ():
            row[title] = f"{getattr(evaluation, metric):.1f}%" if evaluation else ""
        row["Threshold"] = f"{report.thresholds.get(name, 0):.2f}"
        row["Boxes a frame"] = f"{len(report.get_thresholded_result(name)) / max(len(report.video), 1):.1f}"
        rows.append(row)
    return rows or [{"Result": "none"}]


def _build_change_groups(report: RunReport) -> list[dict[str, Any]]:
    if not report.adaptation.adapted or not {"generic", "adapted"} <= report.results.keys():
        return []
    before = report.get_thresholded_result("generic")
    after = report.get_thresholded_result("adapted")
    gained_caption = "that only the saved model reports. Each should be a person."
    lost_caption = f"that only {report.baseline_title} reports. Any real person here has been lost."
    groups = {
        "Newly found": (select_unmatched(after, before), gained_caption),
        "No longer found": (select_unmatched(before, after), lost_caption),
    }
    return _crop_groups(report.video, groups)


def _build_sample_groups(report: RunReport) -> list[dict[str, Any]]:
    mined = report.adaptation.mined.to("cpu")
    groups = {"Pseudo-labels": (mined, "that adaptation took for people.")}
    frames = report.get_training_overlap()
    is_same_source = report.video.length == report.training_video.length
    if len(frames) and is_same_source and not isinstance(report.adaptation, DistillAdaptation):
        if len(mined):  # A method may mine only some of the frames, and has rejected nothing in the others.
            frames = frames[torch.isin(frames, mined.frames)]
        rejected = select_unmatched(report.get_thresholded_result("generic").select_frames(frames.tolist()), mined)
        groups["Rejected"] = (rejected, "that the starting detector reported and mining did not keep.")
    return _crop_groups(report.training_video, groups)


def _crop_groups(video: Video, groups: dict[str, tuple[Detections, str]]) -> list[dict[str, Any]]:
    """Crop a sample of each group. `groups` maps a title to its boxes and to the end of its caption."""
    samples = {title: select_diverse_boxes(boxes, MAX_CROPS_PER_GROUP) for title, (boxes, _) in groups.items()}
    cards = crop_thumbnails(video, samples)
    sections = []
    for title, (boxes, description) in groups.items():
        caption = f"{len(cards[title])} of the {len(boxes):,} boxes {description}" if len(boxes) else "There are none."
        sections.append({"title": title, "crops": cards[title], "caption": caption})
    return sections


def _write_plots(directory: Path, report: RunReport) -> dict[str, list[EmbeddedImage]]:
    """Write every plot as a PNG file in `directory`, and return the plots by section of the page."""
    evaluations = {report.get_title(name): evaluation for name, evaluation in report.evaluations.items()}
    plots_by_section = {
        "learned": build_method_plots(report.adaptation, report.training_video),
        "accuracy": build_accuracy_plots(evaluations, report.series, report.overlaps),
        "time": build_timing_plots(report.stage_seconds),
    }
    images_by_section: dict[str, list[EmbeddedImage]] = {section: [] for section in plots_by_section}
    stems: set[str] = set()
    for section, section_plots in plots_by_section.items():
        for plot in section_plots:
            stem = re.sub(r"[^a-z0-9]+", "_", plot.title.lower())[:60].strip("_") or "plot"
            if stem in stems:
                stem += f"_{len(stems)}"
            stems.add(stem)
            write_png(directory / f"{stem}.png", plot.image)
            images_by_section[section].append(plot.to_embedded_image())
    return images_by_section
