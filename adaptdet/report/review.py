"""The page's review: a random sample from which to estimate accuracy, and likely mistakes to correct.

The sample is stratified. `estimate.js` weights each stratum's answers by its size, which removes the sampling bias.
The strata are "sure" (confident detections that match a pseudo-label), "unsure" (the other detections) and
"unreported" (candidates below the threshold, and pseudo-labels without a detection).
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from adaptdet.boxes import Detections, compute_max_overlaps, compute_person_iou
from adaptdet.io.video import Video
from adaptdet.pseudolabels import LabelKind, PseudoLabels, StillFigures
from adaptdet.report.pictures import crop_thumbnails, encode_frame, select_diverse_boxes
from adaptdet_runtime.geometry import compute_ioa

QUESTION_COUNT = 40
MIN_QUESTIONS_PER_STRATUM = 6
ANSWER_STANDARD_DEVIATIONS = {"sure": 0.2, "unsure": 0.45, "unreported": 0.35}  # Prior estimates, by stratum
MIN_CONFIDENT_PROBABILITY = 0.8
MIN_CANDIDATE_PROBABILITY = 0.1
MIN_SAME_PERSON_IOU = 0.4
FULL_FRAME_COUNT_RANGE = (4, 12)
PEOPLE_IN_FULL_FRAMES = 24  # The target number of detections in the frames that are checked for missed people
MISTAKES_PER_KIND = 8  # Of false positives, and of misses


def build_review_data(
    video: Video,
    detections: Detections,
    threshold: float,
    labels: PseudoLabels,
    still_figures: StillFigures,
    seed: int = 0,
) -> dict[str, Any]:
    """Sample the review's questions, as JSON values for `review.js`.

    Args:
        video: the frames to sample from.
        detections: the saved model's output on them, including low scores.
        threshold: the saved model's threshold.
        labels: the pseudo-labels of those frames.
        still_figures: the user is asked about each of these too.
        seed: of the sample.
    """
    generator = np.random.default_rng(seed)
    reported = detections.above(threshold)
    positives = labels.positives
    is_matched = compute_max_overlaps(reported, positives, compute_person_iou) >= 0.5
    is_confident = is_matched & (reported.scores >= MIN_CONFIDENT_PROBABILITY)
    candidates = detections[(detections.scores >= MIN_CANDIDATE_PROBABILITY) & (detections.scores < threshold)]
    misses = select_unmatched(replace(positives, scores=torch.zeros(len(positives))), reported)
    unreported = Detections.cat([select_unmatched(candidates, reported), select_unmatched(misses, candidates)])
    strata = {"sure": reported[is_confident], "unsure": reported[~is_confident], "unreported": unreported}
    samples = {name: _sample_boxes(strata[name], count, generator) for name, count in _allocate_sample(strata).items()}

    is_ignored = compute_max_overlaps(reported, labels.to_detections(LabelKind.IGNORED), compute_ioa) >= 0.5
    false_positives = reported[~is_matched & ~is_ignored]
    mistakes = Detections.cat(select_diverse_boxes(boxes, MISTAKES_PER_KIND) for boxes in (false_positives, misses))
    cards = crop_thumbnails(video, samples | {"mistakes": mistakes}, reported)
    questions = [card | {"stratum": name} for name in samples for card in cards[name]]

    frame_count = int(np.clip(PEOPLE_IN_FULL_FRAMES * len(video) // max(len(reported), 1), *FULL_FRAME_COUNT_RANGE))
    full_frames = video.select(video.numbers[index] for index in _sample_indices(len(video), frame_count, generator))
    return {
        "video": video.compute_source_fingerprint(),
        "width": video.width,
        "height": video.height,
        "population": {name: len(stratum) for name, stratum in strata.items()} | {"frames": len(video)},
        "questions": [questions[index] for index in generator.permutation(len(questions))],
        "frames": [
            {
                "frame": number + 1,
                "image": encode_frame(image),
                "reported": reported.boxes[reported.frames == number].round().tolist(),
                "unreported": unreported.boxes[unreported.frames == number].round().tolist(),
            }
            for number, image in full_frames
        ],
        "mistakes": cards["mistakes"],
        "still": crop_still_figures(video, still_figures, reported),
    }


def crop_still_figures(
    video: Video, still_figures: StillFigures, context: Detections | None = None
) -> list[dict[str, Any]]:
    """Return a card of `crop_thumbnails` for each figure, with the additional key "is_person"."""
    detections = Detections.of(still_figures.boxes, torch.ones(len(still_figures)), still_figures.frames)
    cards = crop_thumbnails(video, {"still": detections}, context)["still"]
    return [card | {"is_person": flag} for card, flag in zip(cards, still_figures.is_person.tolist(), strict=True)]


def strip_card_images(review: dict[str, Any]) -> dict[str, Any]:
    """Reduce the review's cards to the keys that the script reads, because the page's HTML holds their images."""
    keys = ("frame", "box", "stratum")
    return review | {
        group: [{key: card[key] for key in keys if key in card} for card in review[group]]
        for group in ("questions", "mistakes", "still")
    }


def select_unmatched(detections: Detections, references: Detections) -> Detections:
    """Select the `detections` that overlap no box of `references` in their frame by `MIN_SAME_PERSON_IOU`."""
    return detections[compute_max_overlaps(detections, references, compute_person_iou) < MIN_SAME_PERSON_IOU]


def _allocate_sample(strata: dict[str, Detections]) -> dict[str, int]:
    """Return each stratum's number of questions, by Neyman allocation, which minimises the estimate's variance."""
    counts = {name: min(len(stratum), MIN_QUESTIONS_PER_STRATUM) for name, stratum in strata.items()}
    for _ in range(QUESTION_COUNT - sum(counts.values())):
        priorities = {
            name: ANSWER_STANDARD_DEVIATIONS[name] * len(stratum) / counts[name]
            for name, stratum in strata.items()
            if counts[name] < len(stratum)
        }
        if priorities:
            counts[max(priorities, key=priorities.__getitem__)] += 1
    return counts


def _sample_indices(length: int, count: int, generator: np.random.Generator) -> np.ndarray:
    """Sample one index from each of `count` equal parts of `range(length)`."""
    edges = np.linspace(0, length, min(count, length) + 1).astype(int)
    return generator.integers(edges[:-1], edges[1:])


def _sample_boxes(detections: Detections, count: int, generator: np.random.Generator) -> Detections:
    return detections[detections.frames.argsort(stable=True)[_sample_indices(len(detections), count, generator)]]
