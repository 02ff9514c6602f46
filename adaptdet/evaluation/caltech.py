"""The Caltech Pedestrian benchmark: its subsets, its scored frames, and its directory layout."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from adaptdet.boxes import Detections, make_person_boxes
from adaptdet.evaluation.curves import Evaluation
from adaptdet.evaluation.protocol import Protocol
from adaptdet.io.labels import Labels, read_labels
from adaptdet.io.labels.caltech import read_caltech_results
from adaptdet.progress import track_progress
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.geometry import compute_centres, compute_heights

FRAME_STEP = 30
TEST_SETS = ("set06", "set07", "set08", "set09", "set10")
_UNOCCLUDED = (math.inf, math.inf)
_REASONABLE = Protocol(bounds=(5, 5, 635, 475), reshape_ignored=False, later_wins_ties=True)
SUBSETS = {
    "reasonable": _REASONABLE,
    "all": replace(_REASONABLE, heights=(20, math.inf), visibility=(0.2, math.inf)),
    "large": replace(_REASONABLE, heights=(100, math.inf), visibility=_UNOCCLUDED),
    "near": replace(_REASONABLE, heights=(80, math.inf), visibility=_UNOCCLUDED),
    "medium": replace(_REASONABLE, heights=(30, 80), visibility=_UNOCCLUDED),
    "far": replace(_REASONABLE, heights=(20, 30), visibility=_UNOCCLUDED),
    "no_occlusion": replace(_REASONABLE, visibility=_UNOCCLUDED),
    "partial_occlusion": replace(_REASONABLE, visibility=(0.65, 1)),
    "heavy_occlusion": replace(_REASONABLE, visibility=(0.2, 0.65)),
}


def get_scored_frames(labels: Labels) -> range:
    """Return every 30th frame, as the benchmark scores them."""
    return range(FRAME_STEP - 1, labels.numbers[-1] + 1 if labels.numbers else 0, FRAME_STEP)


def read_annotations(directory: Path | str, videos: Sequence[str] | None = None) -> dict[str, Labels]:
    """Read the labels of `videos`, which are named like "set07/V000" and default to all of the test sets.

    Raises:
        InputError: if `directory` holds no labels, or a file is damaged.
    """
    directory = Path(directory)
    if videos is None:
        videos = [f"{name}/{path.stem}" for name in TEST_SETS for path in sorted((directory / name).glob("V*.vbb"))]
    if not videos:
        raise InputError(f"{directory} holds no Caltech test labels, such as set06/V000.vbb.")
    return {video: read_labels(directory / f"{video}.vbb") for video in track_progress(videos, "Reading labels")}


def read_results(directory: Path | str, videos: Sequence[str], height_scale: float = 1) -> dict[str, Detections]:
    """Read detections in the benchmark's layout, by video name.

    Args:
        directory: holds a file such as set07/V000.txt for each of `videos`.
        videos: the names to read.
        height_scale: scales each box about its centre. A detector that reports its padded window needs 100 / 128.
    """
    results = {video: read_caltech_results(Path(directory) / f"{video}.txt") for video in videos}
    if height_scale == 1:
        return results
    for video, detections in results.items():
        heights = compute_heights(detections.boxes) * height_scale
        results[video] = replace(detections, boxes=make_person_boxes(compute_centres(detections.boxes), heights))
    return results


def evaluate_caltech(
    results: Mapping[str, Detections], annotations: Mapping[str, Labels], subset: str = "reasonable"
) -> Evaluation:
    """Compute one curve over all the annotated videos. Both mappings are keyed by video name.

    Raises:
        InputError: if `subset` is not in `SUBSETS`, or an annotated video has no results.
    """
    if subset not in SUBSETS:
        raise InputError(f"The Caltech subset must be one of {', '.join(SUBSETS)}, but is {subset}.")
    if missing := annotations.keys() - results.keys():
        raise InputError(f"There are no results for {min(missing)}.")
    # The videos are concatenated, so each one's frame numbers are offset by the length of those before it.
    detection_parts = []
    label_parts = []
    scored_frames: list[int] = []
    offset = 0
    for video, labels in annotations.items():
        frames = get_scored_frames(labels)
        detections = results[video].to("cpu")
        detections = detections[detections.frames < frames.stop]
        scored_labels = _select_scored_labels(labels)
        detection_parts.append(replace(detections, frames=detections.frames + offset))
        label_parts.append(replace(scored_labels, frames=scored_labels.frames + offset))
        scored_frames.extend(offset + frame for frame in frames)
        offset += frames.stop
    return SUBSETS[subset].evaluate(Detections.cat(detection_parts), Labels.cat(label_parts), scored_frames)


def most_crowded(annotations: Mapping[str, Labels], count: int) -> list[str]:
    """Return the names of the `count` videos with the most people of the reasonable subset in their scored frames."""

    def count_people(video: str) -> int:
        return int((~_REASONABLE.find_ignored(_select_scored_labels(annotations[video]))).sum())

    return sorted(annotations, key=count_people, reverse=True)[:count]


def _select_scored_labels(labels: Labels) -> Labels:
    return labels[labels.frames % FRAME_STEP == FRAME_STEP - 1]
