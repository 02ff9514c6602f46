"""Scene estimation: the people who move through a video, and the scene priors that are fitted to them."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from adaptdet.boxes import Detections
from adaptdet.io.video import Video
from adaptdet.mining.links import Clock
from adaptdet.mining.network import FlowCosts, Network
from adaptdet.mining.static import find_people_in_background, find_static_detections
from adaptdet.progress import time_stage
from adaptdet.scene.background import Background
from adaptdet.scene.motion import is_camera_moving
from adaptdet.scene.perspective import Perspective
from adaptdet.scene.priors import PriorWeights, ScenePriors

DEFAULT_FRAME_COUNT = 80
MIN_PERSPECTIVE_CONFIDENCE = 0.5
EDGE_MARGIN = 2  # Pixels. A box this near the frame's top or bottom may hold a truncated person.


@dataclass(frozen=True, eq=False)
class SceneEstimate:
    """The scene's priors, and the people that they were learned from."""

    people: Detections  # Tracked, in evenly spaced frames, without static false positives
    priors: ScenePriors


def survey(video: Video, detections: Detections, costs: FlowCosts, weights: PriorWeights) -> SceneEstimate:
    """Track the `detections` of a scan of `video` with these flow `costs`, and learn priors with these `weights`."""
    with time_stage("mine tracks"):
        flow = Network.build(detections, Clock.of(video), costs).solve(detections.scores)
    with time_stage("learn the scene"):
        return learn_priors(video, replace(detections, tracks=flow.tracks)[flow.chosen], weights)


def learn_priors(
    video: Video,
    tracks: Detections,
    weights: PriorWeights | None = None,
    frame_count: int = DEFAULT_FRAME_COUNT,
    confidences: Tensor | None = None,
) -> SceneEstimate:
    """Learn the background, unless the camera moves, and the perspective of the tracks that are people.

    Args:
        video: the frames of `tracks`.
        tracks: N tracked boxes. Their scores are not read.
        weights: of the priors; by default, `PriorWeights()`.
        frame_count: the number of evenly spaced frames whose boxes are used.
        confidences: (N,) from 0 to 1, where 1 is a box that a detection confirms. By default, all are 1.
    """
    background = None if is_camera_moving(video) else Background.learn(video, tracks)
    frames = video.spread(frame_count)
    is_sampled = torch.isin(tracks.frames, tracks.frames.new_tensor(list(frames.numbers)))
    people = tracks[is_sampled]
    confidences = torch.ones_like(people.scores) if confidences is None else confidences[is_sampled]
    in_background = None
    if background and len(people):
        is_static = find_static_detections(frames, people, background)
        in_background = find_people_in_background(frames, people, is_static, confidences == 1, background)
        people = people[~is_static]
        confidences = confidences[~is_static]

    is_untruncated = (people.boxes[:, 1] > EDGE_MARGIN) & (people.boxes[:, 3] < video.height - EDGE_MARGIN)
    reliable = people[is_untruncated & (confidences >= MIN_PERSPECTIVE_CONFIDENCE)]
    # A long track measures one person's height many times, so its boxes are weighted down.
    perspective = Perspective.fit(reliable.boxes, reliable.tracks.bincount()[reliable.tracks].rsqrt())
    priors = ScenePriors(video.width, video.height, perspective, background, in_background, weights or PriorWeights())
    return SceneEstimate(people, priors)
