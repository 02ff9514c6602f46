"""One outer loop's scan: the detection set D with its features, and windows that are certainly not people."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from adaptdet.boxes import Detections, suppress_non_maxima
from adaptdet.detectors.batches import iterate_batches
from adaptdet.detectors.dpm.detector import DPM
from adaptdet.detectors.dpm.placements import Placements
from adaptdet.detectors.postprocess import postprocess_batch
from adaptdet.features.pyramid import HogLevel
from adaptdet.io.video import Frame, Video
from adaptdet.nms import PaddedBoxes
from adaptdet.parallel import map_parallel
from adaptdet.progress import track_progress
from adaptdet.scene.priors import ScenePriors
from adaptdet.training.dpm.examples import DpmExamples
from adaptdet.transfer import upload

MAX_EXAMPLES_PER_FRAME = 100  # An example takes 23 kB, so a frame gives only its best.
MIN_BACKGROUND_PENALTY = 0.7  # From this, a box shows the background.
MAX_HEIGHT_DEVIATION = 4.0  # Standard deviations
CLUTTER_FRAMES = 20
CLUTTER_DEPTH = 0.2  # How far below the detector's floor clutter is mined.
CLUTTER_OVERLAP = 0.7


@dataclass(frozen=True, eq=False)
class Evidence:
    """One scan's examples, split into candidates for Y and certain negatives."""

    examples: DpmExamples
    candidates: Tensor  # The rows that may be mined, in frame order
    clutter: Tensor  # The rows that the scene shows not to be people

    @property
    def found(self) -> Detections:
        """The candidates' detections."""
        return self.examples.detections[self.candidates]


def gather_evidence(dpm: DPM, video: Video, scene: ScenePriors, with_clutter: bool, description: str) -> Evidence:
    """Scan `video` for examples, which stay on the detector's device.

    Args:
        scene: the priors by which clutter is recognised.
        with_clutter: also mine clutter in `CLUTTER_FRAMES` frames. A box that shows the background is then no
            candidate, although a statue makes the cheapest track.
        description: for the progress bar.
    """
    dpm = dpm.prepare_scan()
    clutter_video = video.spread(CLUTTER_FRAMES) if with_clutter else None
    scan = _scan_frames if dpm.device.type == "cpu" else _scan_batches
    candidates, clutter = scan(dpm, video, scene, clutter_video, description)
    examples = DpmExamples.cat([*candidates, *clutter])
    count = sum(map(len, candidates))
    candidate_rows = examples.detections.frames[:count].argsort(stable=True)
    return Evidence(examples, candidate_rows, torch.arange(count, len(examples), device=dpm.device))


def _scan_frames(
    dpm: DPM, video: Video, scene: ScenePriors, clutter_video: Video | None, description: str
) -> tuple[list[DpmExamples], list[DpmExamples]]:
    """Return the candidates and the clutter of each frame, from two scans on the CPU."""
    clutter_dpm = _lower_floor(dpm)

    def mine_candidates(frame: Frame) -> DpmExamples:
        priors = dpm.camera.get_priors(frame.image)
        examples = DpmExamples.detect(dpm, frame.image, priors, MAX_EXAMPLES_PER_FRAME).with_frame_number(frame.number)
        if clutter_video is None:
            return examples
        return examples[
            ~_shows_background(_share_foreground(scene, priors, frame.image), examples.detections.boxes, frame.image)
        ]

    def mine_clutter(frame: Frame) -> DpmExamples:
        levels: dict[int, HogLevel] = {}
        placements = clutter_dpm.find_placements(frame.image, None, levels)
        windows = dpm.as_detections(placements, video.height, video.width).with_frame_number(frame.number)
        rows = _is_clutter(scene, windows.boxes, frame.image).nonzero()[:, 0]
        rows = rows[
            suppress_non_maxima(windows.boxes[rows], windows.scores[rows], CLUTTER_OVERLAP)[:MAX_EXAMPLES_PER_FRAME]
        ]
        return DpmExamples.from_placements(dpm, placements, levels, rows, windows[rows])

    candidates = list(track_progress(map_parallel(mine_candidates, video), description, len(video)))
    if clutter_video is None:
        return candidates, []
    clutter = track_progress(map_parallel(mine_clutter, clutter_video), f"{description}: negatives", len(clutter_video))
    return candidates, list(clutter)


@torch.no_grad()
def _scan_batches(
    dpm: DPM, video: Video, scene: ScenePriors, clutter_video: Video | None, description: str
) -> tuple[list[DpmExamples], list[DpmExamples]]:
    """The twin of `_scan_frames` for a GPU, where one scan of every row serves both the candidates and the clutter."""
    scanner = dpm if clutter_video is None else _lower_floor(dpm)
    frames = track_progress(video, description)
    candidates = []
    clutter = []
    for numbers, images in iterate_batches(frames, dpm.device, dpm.estimate_bytes_per_pixel()):
        levels: dict[int, HogLevel] = {}
        placements = scanner.find_placements(images, None, levels)
        windows = PaddedBoxes.from_detections(dpm.as_detections(placements, video.height, video.width), len(images))
        for indices, members, priors in dpm.camera.group_by_view(images):
            member_numbers = [numbers[index] for index in indices]
            member_windows = windows[upload(indices, dpm.device)]
            gather = partial(_gather_examples, dpm, placements, levels, member_numbers)
            survivors = postprocess_batch(member_windows, members, priors, dpm.settings, MAX_EXAMPLES_PER_FRAME)
            if clutter_video is None:
                candidates.append(gather(survivors))
                continue
            member_scene = _share_foreground(scene, priors, members)
            candidates.append(gather(survivors.where(~_shows_background(member_scene, survivors.boxes, members))))
            is_sampled = upload([[number in clutter_video.numbers] for number in member_numbers], dpm.device)
            negatives = member_windows.where(is_sampled & _is_clutter(member_scene, member_windows.boxes, members))
            clutter.append(gather(negatives.suppress(CLUTTER_OVERLAP)[:, :MAX_EXAMPLES_PER_FRAME]))
    return candidates, clutter


def _gather_examples(
    dpm: DPM, placements: list[Placements], levels: dict[int, HogLevel], numbers: list[int], boxes: PaddedBoxes
) -> DpmExamples:
    detections, rows = boxes.to_detections()
    detections = replace(detections, frames=upload(numbers, rows.device)[detections.frames])
    return DpmExamples.from_placements(dpm, placements, levels, rows, detections)


def _lower_floor(dpm: DPM) -> DPM:
    return dpm.with_settings(floor=dpm.settings.floor - CLUTTER_DEPTH)


def _share_foreground(scene: ScenePriors, priors: ScenePriors | None, image: Tensor) -> ScenePriors:
    """Return `scene` with a cache for the foreground of `image`: that of `priors`, if their background is the same."""
    if priors and priors.background is scene.background:
        return replace(scene, foreground_cache=priors.foreground_cache)
    return replace(scene, foreground_cache=scene.background.compare(image) if scene.background else None)


def _shows_background(scene: ScenePriors, boxes: Tensor, image: Tensor) -> Tensor:
    return scene.compute_background_penalty(boxes, image) >= MIN_BACKGROUND_PENALTY


def _is_clutter(scene: ScenePriors, boxes: Tensor, image: Tensor) -> Tensor:
    """Return which boxes show only the background, or have a height that nobody standing there could have."""
    is_clutter = _shows_background(scene, boxes, image)
    if scene.perspective:
        is_clutter |= scene.perspective.compute_deviation(boxes).abs() > MAX_HEIGHT_DEVIATION
    return is_clutter
