"""Adaptive structural model (Yan, Yang, Lei and Li): mine tracks and adapt a DPM under one objective.

`Structural.algorithm_1` and `Structural.minimise` follow the paper's Algorithm 1, and carry its line numbers.
docs/structural.md lists each departure from it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from adaptdet.boxes import Detections
from adaptdet.detectors.base import Detector
from adaptdet.detectors.dpm.detector import DPM
from adaptdet.io.video import Video
from adaptdet.methods.base import Adaptation, Method, Scan, lower_threshold
from adaptdet.methods.structural.objective import Objective
from adaptdet.methods.structural.settings import StructuralSettings
from adaptdet.methods.structural_evidence import gather_evidence
from adaptdet.mining.flow import Flow
from adaptdet.mining.links import Clock
from adaptdet.mining.segments import sample_segments
from adaptdet.mining.survey import survey
from adaptdet.progress import time_stage
from adaptdet.scene.priors import ScenePriors
from adaptdet.training.dpm import scene_fit
from adaptdet.training.dpm.scene_fit import ScoreScale
from adaptdet_runtime.errors import InputError

SURVEY_FRAMES = 1000
MIN_MINED_BOXES = 10


class Loop(NamedTuple):
    """The result of one outer loop: the paper's (F, D, Y)."""

    detector: DPM
    mined: Detections  # The part of D that Y selects
    facts: dict[str, Any]


@dataclass(frozen=True)
class Structural(StructuralSettings, Method):
    """Adapts a DPM. `StructuralSettings` describes its fields.

    Example:
        >>> result = adaptdet.adapt("square.mp4", method=Structural(eta=0.01))  # doctest: +SKIP
    """

    name = "structural"
    detector_kinds = ("dpm",)

    def algorithm_1(self, generic: DPM, video: Video, scene: ScenePriors, seed: int) -> Iterator[Loop]:
        """Yield the result of each outer loop. It ends early if fewer than `MIN_MINED_BOXES` boxes are mined."""
        fitted = dpm = generic.with_priors(scene if self.use_priors else None)  # 2
        generator = torch.Generator().manual_seed(seed)
        scale = None
        for loop in range(1, self.outer_loops + 1):  # 3
            with time_stage("scan to mine"):
                evidence = gather_evidence(dpm, video, scene, self.negative_weight > 0, f"Loop {loop}")  # 4
            scale = (scale or ScoreScale.from_scores(evidence.found.scores)) if self.fixed_scale else None
            objective = Objective(self, fitted, evidence, Clock.of(video), scale)
            if objective.initial_flow.chosen.sum() < MIN_MINED_BOXES:
                return
            change, flow, values = self.minimise(objective)  # 5 to 8
            fitted = objective.build_detector(change, flow, generic, generator)
            dpm = scale.restore(fitted, evidence.examples, evidence.candidates) if scale else fitted
            mined = objective.select_mined(change, flow)
            counts = {
                "detections": len(evidence.candidates),
                "mined": len(mined),
                "negatives": len(objective.negatives),
            }
            yield Loop(dpm, mined, counts | {"objective": values})  # 10

    def minimise(self, objective: Objective) -> tuple[Tensor, Flow, list[float]]:
        """Run the inner loop as published. Return vec(P - I), the flow Y, and the objective after each iteration."""
        change = objective.initial_change
        flow = objective.initial_flow  # 6
        values = [objective.evaluate(change, flow)]
        for _ in range(self.inner_loops):  # 5
            change = objective.solve_transform(flow, change)  # 7
            flow = objective.solve_flow(change) if self.mining == "joint" else flow  # 6
            values.append(objective.evaluate(change, flow))
            if self.mining != "joint" or values[-2] - values[-1] <= self.tolerance * abs(values[-1]):
                break
        return change, flow, values

    @torch.no_grad()
    def adapt(self, detector: Detector, video: Video, seed: int = 0, scan: Scan = Detector.scan) -> Adaptation:
        if not isinstance(detector, DPM):
            raise InputError(f"method=structural adapts a DPM, not a {detector.kind}. Set detector=dpm.")
        survey_video = sample_segments(video, SURVEY_FRAMES)
        with time_stage("generic scan"):
            detections = scan(detector, survey_video)
        scene = survey(survey_video, detections, self.costs, self.priors)
        has_people = len(scene.people) >= MIN_MINED_BOXES
        frames = sample_segments(video, self.max_frames or len(video))
        loops: list[Loop] = []
        for loop in self.algorithm_1(detector, frames, scene.priors, seed) if has_people else ():
            loops.append(loop)
            if len(loops) > 1 and abs(len(loop.mined) / len(loops[-2].mined) - 1) < self.settled:
                break
        if not (has_people and (loops or self.use_priors)):
            note = "Too few people were found, so the detector is unchanged. Try a longer clip or a lower min_height."
            return Adaptation(detector, scene.people, adapted=False, notes=[note])

        dpm = loops[-1].detector if loops else detector.with_priors(scene.priors)
        mined = loops[-1].mined if loops else scene.people
        loop_count = f"{len(loops)} outer {'loop' if len(loops) == 1 else 'loops'}"
        notes = [f"Mined {len(mined)} boxes in {len(frames)} frames, over {loop_count}."]
        if self.use_priors and scene.priors.background is None:
            notes.append("The camera moves, so the detector has no background prior.")
        floor = min(self.floor, detector.settings.floor)
        return Adaptation(
            lower_threshold(dpm.with_settings(floor=floor)),
            mined,
            notes=notes,
            rounds=[loop.detector.with_settings(floor=floor) for loop in loops],
            facts={"loops": [loop.facts for loop in loops]},
            matrices={"P − I": scene_fit.get_transform_change(dpm).view_as(dpm.transform).cpu()},
        )
