"""Open the videos and labels that a run's settings name, and evaluate detections against those labels."""

import math
import re
from dataclasses import dataclass, replace
from importlib.util import find_spec

import torch

from adaptdet.boxes import Detections
from adaptdet.evaluation import Evaluation, Protocol
from adaptdet.evaluation.any_pose import AnyPoseProtocol
from adaptdet.evaluation.caltech import SUBSETS, get_scored_frames
from adaptdet.evaluation.identities import compute_identity_metrics, has_identities
from adaptdet.io.labels import Labels, read_labels
from adaptdet.io.video import Video, open_video
from adaptdet.pipeline.settings import Scene
from adaptdet.scene.region import Region
from adaptdet_runtime.errors import InputError


@dataclass(frozen=True, eq=False)
class RunInputs:
    """The training video, the test video, and the labels of the test video."""

    training: Video
    test: Video  # The same object as `training`, unless the scene has `test_video` or `test_frames`
    labels: Labels | None
    protocol: str = "upright"  # The evaluation protocol, as in `Scene.protocol`

    @classmethod
    def open(cls, scene: Scene, fps: float | None, reader: str, default_protocol: str = "upright") -> "RunInputs":
        """Open a scene.

        Args:
            scene: the paths and frame ranges.
            fps, reader: as for `open_video`.
            default_protocol: applies unless the scene names a protocol.

        Raises:
            InputError: if a file cannot be read or a frame range is invalid.
        """
        labels = None
        if scene.video is None:
            source, labels = _open_demo_scene(fps)
        else:
            source = open_video(scene.video, fps=fps, reader=reader)
        training = select_frames(source, scene.frames)
        if scene.test_video is not None:
            test = select_frames(open_video(scene.test_video, fps=fps, reader=reader), scene.test_frames)
            labels = None
        else:
            test = training if scene.test_frames is None else select_frames(source, scene.test_frames)
        if scene.labels is not None:
            labels = read_labels(scene.labels, test)
        return cls(training, test, labels, scene.protocol or default_protocol)

    def with_ignored_region(self, region: Region | None) -> "RunInputs":
        """Return the inputs with the labels in `region` marked as ignored."""
        if region is None or self.labels is None:
            return self
        is_inside = region.covers_tensors(self.labels.boxes, self.test.width, self.test.height)
        return replace(self, labels=replace(self.labels, ignored=self.labels.ignored | is_inside))

    def sample_labelled_frames(self, max_frames: int, min_height: float, preferred: Video | None = None) -> Video:
        """Select test frames to evaluate on.

        Args:
            max_frames: the size of an evenly spaced sample.
            min_height: of the people to evaluate, in pixels.
            preferred: frames to use instead of that sample, if at least `max_frames / 2` of them are labelled.

        Returns:
            The sample, or every labelled frame if the sample would contain no person. Empty without labels.
        """
        if self.labels is None:
            return self.test.select(())
        labelled = self.test.select(self._select_scored_frames(self.test, self.labels))
        is_ignored = torch.from_numpy(self._build_protocol(min_height).find_ignored(self.labels))
        frames_with_people = set(self.labels.frames[~is_ignored].tolist())
        sample = labelled.select(set(labelled.numbers) & set(preferred.numbers if preferred else ()))
        if 2 * len(sample) < max_frames or frames_with_people.isdisjoint(sample.numbers):
            sample = labelled.spread(max_frames)
        return labelled if frames_with_people.isdisjoint(sample.numbers) else sample

    def evaluate(self, detections: Detections, frames: Video, min_height: float) -> Evaluation | None:
        """Evaluate `detections` on those of `frames` that are labelled. Returns None without labels."""
        if self.labels is None:
            return None
        frame_numbers = self._select_scored_frames(frames, self.labels)
        return self._build_protocol(min_height).evaluate(detections, self.labels, frame_numbers)

    def evaluate_identities(self, tracks: Detections, frames: Video, min_height: float) -> dict[str, float]:
        """Compute MOTA and IDF1 like `evaluate`. Returns {} unless the labels have identities and motmetrics exists."""
        labels = self.labels
        if labels is None or self.protocol == "caltech" or not has_identities(labels) or not find_spec("motmetrics"):
            return {}
        return compute_identity_metrics(tracks, labels, self._select_scored_frames(frames, labels), min_height)

    def _build_protocol(self, min_height: float) -> Protocol | AnyPoseProtocol:
        if self.protocol == "any_pose":
            return AnyPoseProtocol((self.test.width, self.test.height), min_height)
        protocol = SUBSETS["reasonable"] if self.protocol == "caltech" else Protocol()
        return replace(protocol, heights=(min_height, math.inf))

    def _select_scored_frames(self, frames: Video, labels: Labels) -> list[int]:
        labelled_numbers = get_scored_frames(labels) if self.protocol == "caltech" else labels.numbers
        return sorted(set(frames.numbers).intersection(labelled_numbers))


def parse_frame_range(text: str, available: range) -> range:
    """Parse FIRST:LAST or FIRST:LAST:STEP, which count from 1 and include both ends, into 0-based frame numbers.

    Args:
        text: the range. An omitted end defaults to that end of `available`.
        available: 0-based frame numbers.

    Raises:
        InputError: if `text` is malformed or selects no frame.
    """
    match = re.fullmatch(r"(\d*):(\d*)(?::(\d*))?", text.strip())
    if not match:
        raise InputError(f"Frames must be given as FIRST:LAST, such as 1:200, but are {text!r}.")
    first = int(match[1] or available.start + 1)
    last = int(match[2] or available.stop)
    step = int(match[3] or 1)
    if not (1 <= first <= last and step):
        raise InputError(
            f"The range {text} selects no frames: frames count from 1, and it runs from {first} to {last}."
        )
    return range(first - 1, last, step)


def select_frames(video: Video, frame_range: str | None) -> Video:
    """Select the frames of a FIRST:LAST range, or all of them for None."""
    return video if frame_range is None else video.select(parse_frame_range(frame_range, range(video.length)))


def _open_demo_scene(fps: float | None) -> tuple[Video, Labels]:
    from adaptdet.demo import make_demo_scene

    video, people, visibility = make_demo_scene()
    ignored = torch.zeros(len(people), dtype=torch.bool)
    labels = Labels(people.boxes, people.frames, people.tracks, ignored, visibility.double(), video.numbers)
    return open_video(video, fps=fps), labels
