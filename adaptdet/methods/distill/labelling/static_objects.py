"""Figures that never move. A person who stands still stays a positive; a statue or a poster becomes a negative."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import cv2
import numpy as np
import torch
from torch import Tensor

from adaptdet.boxes import Detections
from adaptdet.detectors.teaching import TeacherTraits
from adaptdet.io.video import Video
from adaptdet.methods.distill.frames import Images
from adaptdet.methods.distill.labelling.observations import TeacherObservations
from adaptdet.methods.distill.labelling.strategies import LabellingStrategy
from adaptdet.methods.distill.labelling_settings import StillFigureSettings
from adaptdet.mining.static import SAMPLED_FRAMES, find_persistent_boxes
from adaptdet.pseudolabels import StillFigures
from adaptdet_runtime.geometry import compute_iou

MAX_ABSENT_IOU = 0.2  # With a figure's box, below which a track has left it
CORRELATION_QUANTILE = 0.4  # Over the frames, so that a figure may be occluded in some of them


@dataclass(frozen=True, eq=False)
class StaticObjects:
    """The still figures that have been classified so far."""

    false_positive_boxes: Tensor = field(default_factory=lambda: torch.zeros(0, 4))  # (K, 4) statues, posters, etc.
    reported_figures: StillFigures = field(default_factory=StillFigures.empty)  # Those that the teacher ever accepted

    def with_figure(self, figure: Detections, is_person: bool, is_reported: bool) -> Self:
        """Return a copy with one more classified `figure`: one box, in a frame that shows it."""
        figures = self.reported_figures
        if is_reported:
            figures = StillFigures(
                boxes=torch.cat([figures.boxes, figure.boxes]),
                frames=torch.cat([figures.frames, figure.frames]),
                is_person=torch.cat([figures.is_person, torch.tensor([is_person])]),
            )
        boxes = self.false_positive_boxes if is_person else torch.cat([self.false_positive_boxes, figure.boxes])
        return replace(self, false_positive_boxes=boxes, reported_figures=figures)

    def find_false_positives(self, strategy: LabellingStrategy, detections: Detections) -> Tensor:
        """Return (N,) bool: the boxes on a static false positive, except where someone passes in front of it."""
        rules = strategy.rules.still_figures
        is_on_figure = (compute_iou(detections.boxes[:, None], self.false_positive_boxes) > rules.negative_iou).any(1)
        if strategy.scene.motion and is_on_figure.any():
            foreground_fractions = strategy.scene.motion.compute_foreground_fractions(detections[is_on_figure])
            is_on_figure[is_on_figure.clone()] = foreground_fractions < rules.max_foreground_fraction
        return is_on_figure


def classify_still_figures(
    strategy: LabellingStrategy,
    observations: TeacherObservations,
    tracks: Detections,
    static_objects: StaticObjects,
    teacher_traits: TeacherTraits,
    images: Images,
    zoom: float,
) -> StaticObjects:
    """Return `static_objects` with each new figure that the teacher or the student keeps detecting at one position.

    Args:
        tracks: from `build_tracks`.
        images: the scene's frames, resized by `zoom`.
    """
    video = strategy.scene.video
    rules = strategy.rules.still_figures
    positive_margin = strategy.settings.sure
    duration = _compute_duration(video)
    if not (rules.enabled and strategy.scene.has_background and duration >= rules.min_video_seconds):
        return static_objects
    for box in _find_new_figures(strategy, observations, tracks, static_objects):
        figure = Detections.of(box.expand(len(video), 4), torch.ones(len(video)), torch.tensor(list(video.numbers)))
        figure = figure[~strategy.find_foreground(figure)]
        margins = strategy.compute_teacher_margins(observations, figure)
        figure = figure[~margins.isnan()]
        margins = margins[~margins.isnan()]
        if len(margins) < rules.min_observation_count or _has_walked(box, tracks, rules):
            continue
        correlation = _compute_edge_correlation(images, video.spread(SAMPLED_FRAMES).numbers, zoom * box)
        if margins.median() >= positive_margin:
            # The class depends on whether the figure sways, and passers-by would make it seem to.
            unoccluded_frames = set(video.numbers) - _find_occluded_frames(box, tracks, rules)
            unoccluded = video.select(unoccluded_frames).spread(SAMPLED_FRAMES)
            if len(unoccluded) and _compute_duration(unoccluded) >= max(duration / 2, rules.min_video_seconds):
                correlation = max(correlation, _compute_edge_correlation(images, unoccluded.numbers, zoom * box))
            if correlation < rules.min_correlation:
                continue
            is_trusted = duration < rules.max_person_seconds and margins.median() >= teacher_traits.min_still_margin
            is_person = bool(is_trusted) or correlation < rules.static_correlation
        elif correlation < rules.doubtful_correlation:
            continue
        else:
            is_person = False
        is_reported = bool(margins.max() >= positive_margin)
        static_objects = static_objects.with_figure(figure[margins.argmax()], is_person, is_reported)
    return static_objects


def _compute_duration(video: Video) -> float:
    return float(np.ptp(video.times[list(video.numbers)]))


def _find_new_figures(
    strategy: LabellingStrategy, observations: TeacherObservations, tracks: Detections, static_objects: StaticObjects
) -> Tensor:
    """Return (N, 4) the boxes, not yet classified, that are detected on the background in most frames."""
    sampled_frames = strategy.scene.video.spread(SAMPLED_FRAMES).numbers
    candidates = []
    for detections, frame_count in (
        (observations.key_frame_detections, len(observations.key_frames)),
        (tracks.select_frames(sampled_frames), len(sampled_frames)),
    ):
        detections = detections.above(strategy.settings.doubtful)
        candidates.append(find_persistent_boxes(detections[~strategy.find_foreground(detections)], max(frame_count, 3)))
    boxes = Detections.cat(candidates).boxes
    known_boxes = torch.cat([static_objects.reported_figures.boxes, static_objects.false_positive_boxes])
    is_match = compute_iou(boxes[:, None], torch.cat([known_boxes, boxes])) > strategy.rules.still_figures.match_iou
    return boxes[~is_match.tril(len(known_boxes) - 1).any(1)]


def _has_walked(box: Tensor, tracks: Detections, rules: StillFigureSettings) -> bool:
    """Return whether the track at `box` also appears elsewhere, in frames in which nothing is detected at `box`."""
    ious = compute_iou(tracks.boxes, box)
    if not (ious > rules.match_iou).any():
        return False
    is_same_track = tracks.tracks == tracks.tracks[ious > rules.match_iou].mode().values
    absent_frames = tracks.frames[is_same_track & (ious < MAX_ABSENT_IOU)]
    return int((~torch.isin(absent_frames, tracks.frames[ious >= MAX_ABSENT_IOU])).sum()) >= rules.min_absent_frames


def _find_occluded_frames(box: Tensor, tracks: Detections, rules: StillFigureSettings) -> set[int]:
    """Return the frames in which a track that also appears elsewhere partly covers `box`."""
    ious = compute_iou(tracks.boxes, box)
    is_passing = torch.isin(tracks.tracks, tracks.tracks[ious == 0]) & (ious > 0) & (ious <= rules.match_iou)
    return set(tracks.frames[is_passing].tolist())


def _compute_edge_correlation(images: Images, frame_numbers: Sequence[int], box: Tensor) -> float:
    """Correlate the band-passed patch at `box` in each frame with their median, which is robust to illumination."""
    x1, y1, x2, y2 = box.clamp(min=0).long().tolist()
    patches = [
        cv2.cvtColor(images[frame_number][y1 : y2 + 1, x1 : x2 + 1], cv2.COLOR_RGB2GRAY).astype(np.float32)
        for frame_number in frame_numbers
    ]
    edges = np.stack(
        [(cv2.GaussianBlur(patch, (0, 0), 0.8) - cv2.GaussianBlur(patch, (0, 0), 2.5)).ravel() for patch in patches]
    )
    edges /= np.linalg.norm(edges, axis=1, keepdims=True) + 1e-6
    median_edges = np.median(edges, 0)
    return float(np.quantile(edges @ median_edges / (np.linalg.norm(median_edges) + 1e-6), CORRELATION_QUANTILE))
