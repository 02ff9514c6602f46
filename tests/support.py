"""Small videos for tests: spliced from others, saved as files, and scanned by a detector that costs nothing."""

from fractions import Fraction
from functools import partialmethod
from itertools import count
from pathlib import Path
from typing import NamedTuple

import av
import pytest
import torch

from adaptdet.boxes import Detections, compute_max_overlaps, compute_person_iou
from adaptdet.cli import main
from adaptdet.demo import small_scene
from adaptdet.detectors.base import Detector, ScanSettings
from adaptdet.io.video import Video, open_video
from adaptdet.methods.boosted import Boosted
from adaptdet.methods.distill import Distill
from adaptdet.methods.structural import Structural
from adaptdet.samples.collect import SampleSettings

PRIORS_ONLY = ["method=boosted", "method.update=none", "method.samples.max_cutouts=4"]
_identities = count()


def read_images(video):
    return [frame.image for frame in video]


def concatenate_images(*parts, fps=10):
    return open_video([image for part in parts for image in part], fps=fps)


def make_drawn_video(render_frame, length, fps=25):
    return Video.from_function(render_frame, length, fps, "drawn", f"drawn {next(_identities)}")


def encode_video(path, images, fps=10):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", fps, options={"crf": "16", "g": "20", "preset": "ultrafast"})
        stream.codec_context.height, stream.codec_context.width = images[0].shape[:2]
        for number, image in enumerate(images):
            frame = av.VideoFrame.from_ndarray(image.numpy())
            frame.pts = number
            frame.time_base = Fraction(1, fps)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def run_command(*arguments):
    main([str(argument) for argument in arguments])


def run_rejected_command(capsys, *arguments):
    """The one line with which a command is refused."""
    capsys.readouterr()
    with pytest.raises(SystemExit, match="2"):
        run_command(*arguments)
    return capsys.readouterr().err.splitlines()[-1]


def compute_recall(detector, video, people):
    detections = detector.scan(video).above(detector.threshold)
    return float((compute_max_overlaps(people, detections, compute_person_iou) > 0.5).float().mean())


class SquareScene(NamedTuple):
    file: Path
    run: Path
    video: Video
    people: Detections
    clear: Detections

    @classmethod
    def create(cls, directory):
        video, people, visibility = small_scene(seconds=9, fixture_count=0)
        file = encode_video(directory / "square.mp4", read_images(video))
        run_command("adapt", file, "--out", directory / "run", "method.steps=50", "method.teacher_seconds=4")
        return cls(file, directory / "run", open_video(file), people, people[visibility > 0.8])


def shrink_methods(patch):
    """Give the methods tiny defaults, so that what the manual shows runs as it is written, in seconds."""
    defaults = {
        Distill: {"steps": 4, "rounds": 2, "keep": "network", "max_frames": 20, "teacher_seconds": 1.0},
        Structural: {"outer_loops": 1, "max_frames": 10},
        Boosted: {"trees": 8, "layers": 2, "rounds": 1, "samples": SampleSettings(synthetic=40, max_cutouts=8)},
    }
    for method, overrides in defaults.items():
        patch.setattr(method, "__init__", partialmethod(method.__init__, **overrides))


class ConstantDetector(Detector):
    """Its windows are the same in every frame, and it counts the frames that it is shown."""

    kind = "given"

    def __init__(self, boxes, scores):
        super().__init__(ScanSettings())
        self.register_buffer("boxes", torch.tensor(boxes, dtype=torch.float32))
        self.scores = torch.tensor(scores)
        self.scanned = 0

    def candidates(self, image, priors):
        self.scanned += 1
        return Detections.of(self.boxes, self.scores + image[0, 0, 0] / 1024)

    def weights(self):
        return {"boxes": self.boxes}

    @classmethod
    def from_weights(cls, weights, settings):
        raise TypeError("It is never loaded.")
