"""A new method: learn the scene's perspective and background from tracks, and keep the detector's weights."""

from dataclasses import dataclass

from adaptdet.detectors.base import Detector
from adaptdet.io.video import Video
from adaptdet.methods.base import Adaptation, Method, Scan
from adaptdet.mining.network import FlowCosts
from adaptdet.mining.survey import survey
from adaptdet.scene.priors import PriorWeights


@dataclass(frozen=True)
class PriorsOnly(Method):
    name = "priors_only"
    detector_kinds = ("dpm", "outside")  # With "outside", it takes every kind.

    foreground: float = 0.6  # The score penalty for a box that shows only the background.

    def adapt(self, detector: Detector, video: Video, seed: int = 0, scan: Scan = Detector.scan) -> Adaptation:
        scene = survey(video, scan(detector, video), FlowCosts(), PriorWeights(foreground=self.foreground))
        if not len(scene.people):
            return Adaptation(detector, scene.people, adapted=False, notes=["Nobody was tracked."])
        return Adaptation(detector.with_priors(scene.priors), scene.people)
