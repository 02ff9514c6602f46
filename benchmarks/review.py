"""The report's review, with answers simulated from the public labels. It needs Node.js to run the page's own code."""

import json
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

import adaptdet
from adaptdet import Detections
from adaptdet.boxes import clip_boxes, compute_max_overlaps, compute_person_iou, match_detections
from adaptdet.evaluation.any_pose import AnyPoseProtocol
from adaptdet.io.datasets import locate
from adaptdet.methods.distill.replay_buffer import ReplayBuffer
from adaptdet.pseudolabels import StillFigures
from adaptdet.report import review
from adaptdet.report.page import REVIEWED_FRAMES
from adaptdet_runtime.geometry import compute_ioa, compute_sizes
from adaptdet_runtime.video.sources import read_sequence_info
from benchmarks.measure import ADAPTDET, Options, print_table, time_command
from benchmarks.splits import Split, select_splits

SAMPLE_COUNT = 20
MIN_ERROR_COUNT = 20  # For a split's relative change to count in the mean
# The splits whose adaptation footage has labels too
LABELLED_SPLITS = ("crowd", "campus", "short", "moving", "entrance", "seated", "office", "night", "overhead")
ESTIMATOR_PATH = Path(review.__file__).with_name("templates") / "estimate.js"


def run(options: Options) -> None:
    """Print the coverage of the review's confidence intervals, and the effect of its answers as corrections."""
    columns = "split", "metric", "true value", "intervals that hold it, %", "mean width", "greatest width"
    print_table(f"90% intervals, over {SAMPLE_COUNT} samples", columns, _measure_intervals(options))
    columns = "split", "answers that correct the model", "errors before", "after", "change, %", "update, s"
    print_table("Errors on later footage, after the review's answers", columns, _measure_corrections(options))


@dataclass(frozen=True)
class SimulatedReviewer:
    """Answers from the ground truth. It skips a box that the evaluation protocol ignores."""

    people: Detections
    ignored: Detections
    protocol: AnyPoseProtocol

    @classmethod
    def from_split(cls, split: Split) -> Self:
        """Read the labels of the split's adaptation footage."""
        labels = adaptdet.read_labels(locate(split.adapt_on))
        frame_size = split.training_video.width, split.training_video.height
        protocol = AnyPoseProtocol(frame_size, read_sequence_info(locate(split.adapt_on)).min_size or 50)
        boxes = Detections.of(clip_boxes(labels.boxes.float(), *frame_size), torch.ones(len(labels)), labels.frames)
        is_ignored = torch.from_numpy(protocol.find_ignored(labels))
        return cls(boxes[~is_ignored], boxes[is_ignored], protocol)

    def classify_detections(self, detections: Detections) -> tuple[Tensor, Tensor]:
        """Return two (N,) bool masks: the true positives, and the detections that the protocol counts."""
        order = detections.scores.argsort(descending=True, stable=True)
        matched_rows, _ = match_detections(detections[order], self.people, 0.5, compute_person_iou, by_row=True)
        is_true = torch.zeros(len(detections), dtype=torch.bool).index_fill(0, order[matched_rows], True)
        limits = torch.tensor(self.protocol.frame_size * 2)
        is_ignored = compute_max_overlaps(detections, self.ignored, compute_ioa) >= 0.5
        is_ignored |= (detections.boxes.minimum(limits - detections.boxes) <= 0.01 * limits[1]).any(1)
        is_ignored |= compute_sizes(detections.boxes) < self.protocol.min_size / 1.25
        return is_true, is_true | ~is_ignored

    def answer_question(self, question: dict[str, Any], reported: Detections) -> bool | str:
        """Return whether the question's box is a person, or "skip". `reported` are the model's detections."""
        query = Detections.of(torch.tensor([question["box"]]).float(), torch.zeros(1), question["frame"] - 1)
        detections = reported.select_frames([question["frame"] - 1])
        is_query = (detections.boxes - query.boxes).abs().amax(1) < 1.01
        is_true, is_counted = self.classify_detections(
            detections if is_query.any() else Detections.cat([detections, query])
        )
        row = int(is_query.nonzero()[0]) if is_query.any() else -1
        return bool(is_true[row]) if is_counted[row] else "skip"

    def list_missed_people(self, frame: dict[str, Any], reported: Detections) -> list[list[float]]:
        """Return the boxes of the people in one of the page's frames whom `reported` does not match."""
        people = self.people.select_frames([frame["frame"] - 1])
        matched_rows, _ = match_detections(people, reported, 0.5, compute_person_iou)
        return people.boxes[torch.ones(len(people), dtype=torch.bool).index_fill(0, matched_rows, False)].tolist()


def _run_estimator(reviews: list[tuple]) -> list[dict[str, Any]]:
    """Run the page's `estimateFrom` on each tuple of its arguments."""
    call = f"{json.dumps(reviews)}.map((review) => estimateFrom(...review))"
    program = f"{ESTIMATOR_PATH.read_text()}console.log(JSON.stringify({call}))"
    return json.loads(subprocess.check_output(["node"], input=program, text=True))


def _measure_intervals(options: Options) -> Iterator[tuple]:
    summaries = []
    for split in select_splits(options, LABELLED_SPLITS):
        directory = split.adapt(options)
        reviewer = SimulatedReviewer.from_split(split)
        model = adaptdet.load(directory)
        labels = ReplayBuffer.read(directory / "memory.safetensors").get_latest_labels()
        video = split.training_video.select(labels.complete).spread(REVIEWED_FRAMES).with_disk_cache()
        labels = labels.select_frames(video.numbers)
        detections = model.scan(video)
        reported = detections.above(model.threshold)
        reviews = []
        for seed in range(2 if options.quick else SAMPLE_COUNT):
            page = review.build_review_data(video, detections, model.threshold, labels, StillFigures.empty(), seed)
            answers = [reviewer.answer_question(question, reported) for question in page["questions"]]
            reviews.append((page, answers, [reviewer.list_missed_people(frame, reported) for frame in page["frames"]]))
        estimates = _run_estimator(reviews)
        is_true, is_counted = reviewer.classify_detections(reported)
        denominators = {"precision": int(is_counted.sum()), "recall": len(reviewer.people.select_frames(video.numbers))}
        for metric, denominator in denominators.items():
            true_value = 100 * int(is_true.sum()) / denominator
            lows, highs = np.array([[estimate[metric][end] for estimate in estimates] for end in ("low", "high")])
            coverage = 100 * float(((lows <= true_value) & (true_value <= highs)).mean())
            summaries.append((coverage, float((highs - lows).mean()), int((highs - lows).max())))
            yield split.name, metric, true_value, *summaries[-1]
    coverages, mean_widths, max_widths = np.transpose(summaries)
    yield "all", "both", None, float(coverages.mean()), float(mean_widths.mean()), int(max_widths.max())


def _count_errors(split: Split, directory: Path, work_directory: Path) -> float:
    """Return the false negatives plus the false positives on the later footage, at the model's own threshold."""
    metrics = split.score_model(directory, work_directory)
    true_count = metrics["people"] * metrics["recall"] / 100
    return metrics["people"] - true_count + true_count * (100 / max(metrics["precision"], 1) - 1)


def _measure_corrections(options: Options) -> Iterator[tuple]:
    """Answer the page's forty questions and nothing else on it, and update the run with the answers."""
    changes = []
    for split in select_splits(options, LABELLED_SPLITS):
        directory = split.adapt(options)
        reviewer = SimulatedReviewer.from_split(split)
        html = (directory / "report.html").read_text()
        questions = json.loads(re.search(r'id="review-data" type="application/json">(.*?)</script>', html)[1])[
            "questions"
        ]
        model = adaptdet.load(directory)
        video = split.training_video.select(question["frame"] - 1 for question in questions)
        reported = model.scan(video).above(model.threshold)
        answers = [question | {"person": reviewer.answer_question(question, reported)} for question in questions]
        answers = [answer for answer in answers if answer["person"] != "skip"]
        corrections_path = options.work / f"{split.name}-corrections.json"
        corrections_path.write_text(json.dumps({"corrections": answers}))
        output_directory = directory.with_name(f"{directory.name}-corrected")
        time_command(*ADAPTDET, "update", directory, "--corrections", corrections_path, "--out", output_directory)
        errors_before = _count_errors(split, directory, options.work)
        errors_after = _count_errors(split, output_directory, options.work)
        change = 100 * (errors_after / errors_before - 1) if errors_before >= MIN_ERROR_COUNT else None
        if change is not None:
            changes.append(change)
        corrective_count = sum(answer["person"] == (answer["stratum"] == "unreported") for answer in answers)
        seconds = json.loads((output_directory / "metrics.json").read_text())["total_seconds"]
        yield split.name, corrective_count, round(errors_before), round(errors_after), change, seconds
    yield f"mean, where there were {MIN_ERROR_COUNT} errors or more", None, None, None, float(np.mean(changes)), None
