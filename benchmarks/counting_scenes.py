"""The scenes with labelled tracks on which counts are scored, and each detector's cached output on them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

import adaptdet
from adaptdet.demo import make_demo_scene
from adaptdet.detectors.net.export import save_for_runtime
from adaptdet.io.datasets import locate
from adaptdet.io.video import Video
from adaptdet_runtime.detection.model import FrameDetections, Model
from adaptdet_runtime.detection.motion_gate import GatedModel
from adaptdet_runtime.video.base import FramePixels
from benchmarks import peers
from benchmarks.counting_scores import LabelledTracks
from benchmarks.measure import Options
from benchmarks.splits import read_splits

DRAWN_SCENES = {
    "drawn": {"seed": 1, "people": 6},
    "drawn-dense": {"seed": 2, "people": 18},
}
MIN_SCORE = 0.1


@dataclass(frozen=True)
class Scene:
    """A video with labelled tracks."""

    name: str
    video: Video
    labels: LabelledTracks

    @cached_property
    def seconds(self) -> np.ndarray:
        """The timestamp of each of the video's frames."""
        return np.asarray(self.video.times)[list(self.video.numbers)]

    @cached_property
    def images(self) -> list[np.ndarray]:
        """Each frame as an (H, W, 3) RGB array."""
        return [image.numpy() for _, image in self.video]

    @property
    def frame_size(self) -> tuple[int, int]:
        """The width and height."""
        return self.video.width, self.video.height


def load_scene(name: str, options: Options) -> Scene:
    """Return a split's later footage, "front" for CAVIAR-front, or one of `DRAWN_SCENES`."""
    if name in DRAWN_SCENES:
        video, people, _ = make_demo_scene(seconds=3 if options.quick else 60, fixture_count=0, **DRAWN_SCENES[name])
        return make_scene(name, video, people.boxes.numpy(), people.frames.numpy(), people.tracks.numpy())
    if name == "front":
        source = locate("scenes/CAVIAR-front")
        return read_scene(name, adaptdet.open_video(source), source)
    split = read_splits()[name]
    video = split.test_video.select(split.test_video.numbers[: 30 if options.quick else None])
    return read_scene(name, video, locate(split.test_on))


def read_scene(name: str, video: Video, source: Path) -> Scene:
    """Return the frames of `video` with the labels of the sequence directory `source`."""
    labels = adaptdet.read_labels(source)
    labels = labels[labels.tracks < 9000]  # Higher numbers mark regions to ignore.
    return make_scene(name, video, labels.boxes.numpy(), labels.frames.numpy(), labels.tracks.numpy())


def make_scene(name: str, video: Video, boxes: np.ndarray, frames: np.ndarray, tracks: np.ndarray) -> Scene:
    """Return the scene with those of the (N, 4) labelled boxes whose (N,) frames are in `video`."""
    mask = np.isin(frames, list(video.numbers))
    seconds = np.asarray(video.times)[frames[mask]]
    anchor = "centre" if name == "overhead" else "feet"
    return Scene(name, video, LabelledTracks(tracks[mask], seconds, boxes[mask].astype(float), anchor))


def export_bundled_model(options: Options) -> Path:
    """Return the bundled `net` as a model.onnx, exported once."""
    path = options.work / "counting" / "net.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        save_for_runtime(adaptdet.load("net"), path)
    return path


def detect_with_model(scene: Scene, label: str, model: Model, options: Options) -> list[FrameDetections]:
    """Return each frame's detections as `watch` finds them, behind its motion gate. `label` names their cache."""

    def detect_frames() -> Iterator[FrameDetections]:
        gated = GatedModel(model, floor=MIN_SCORE)
        for image, seconds in zip(scene.images, scene.seconds.tolist(), strict=True):
            yield gated.detect(FramePixels(image), seconds)

    return _load_detections(options.work / "counting" / f"{scene.name}-{label}.npz", detect_frames)


def detect_with_yolo(scene: Scene, options: Options) -> list[FrameDetections]:
    """Return each frame's detections by YOLO11n in int8."""

    def detect_frames() -> Iterator[FrameDetections]:
        detect = peers.load_yolo11n(locate(peers.YOLO11N_PATH))
        return (FrameDetections(*detect(image, MIN_SCORE)) for image in scene.images)

    return _load_detections(options.work / "counting" / f"{scene.name}-yolo11n.npz", detect_frames)


def _load_detections(path: Path, detect_frames: Callable[[], Iterator[FrameDetections]]) -> list[FrameDetections]:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        boxes, scores = zip(*detect_frames(), strict=True)
        stops = np.cumsum([len(frame_scores) for frame_scores in scores])
        np.savez(path, boxes=np.concatenate(boxes), scores=np.concatenate(scores), stops=stops)
    with np.load(path) as arrays:
        boxes, scores = (
            np.split(arrays[name].astype(np.float32), arrays["stops"][:-1]) for name in ("boxes", "scores")
        )
    return list(map(FrameDetections, boxes, scores))
