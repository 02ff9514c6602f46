"""`adaptdet update`: open an earlier run, and check that a new run can continue from it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import yaml

from adaptdet.detectors.base import Detector
from adaptdet.detectors.loader import load
from adaptdet.detectors.net.detector import Net
from adaptdet.io.video import Video
from adaptdet.methods.base import Scan
from adaptdet.methods.distill import Distill
from adaptdet.methods.distill.replay_buffer import ReplayBuffer
from adaptdet.methods.distill.result import DistillAdaptation
from adaptdet.methods.distill.update import VideoCorrections, update_network
from adaptdet.mining.frame_selection import FrameSelection
from adaptdet.pipeline.corrections import read_corrections
from adaptdet.pipeline.inputs import RunInputs
from adaptdet.pipeline.run_directory import CONFIG_FILE, METRICS_FILE, REPLAY_BUFFER_FILE, WEIGHTS_FILE
from adaptdet.pipeline.settings import Run, Scene
from adaptdet.scene.priors import has_aspect_ratio
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.files import hash_file


def read_saved_config(directory: Path) -> dict[str, Any]:
    """Return the config of the run in `directory`.

    Raises:
        InputError: if the run is unfinished, or has no replay buffer.
    """
    if not (directory / METRICS_FILE).is_file() or not (directory / CONFIG_FILE).is_file():
        raise InputError(f"{directory} is not the directory of a finished run.")
    if not (directory / REPLAY_BUFFER_FILE).is_file():
        raise InputError(
            f"{directory} has no {REPLAY_BUFFER_FILE} to continue from. Only a default run has one, from "
            f"version 0.3.0 on. Adapt again, with weights={directory / WEIGHTS_FILE} to keep its region."
        )
    return dict(yaml.safe_load((directory / CONFIG_FILE).read_bytes()))


@dataclass(frozen=True, eq=False)
class PreviousRun:
    """The run that an update continues from, with the user's corrections."""

    net: Net
    replay_buffer: ReplayBuffer
    corrections: VideoCorrections | None
    has_footage: bool  # Whether the update adds new footage
    identity: list[str]  # What the update's result depends on, apart from its own config and video

    @classmethod
    def open(cls, run: Run, video: Video) -> Self:
        """Open the run that `run.update` names. `video` is the new footage or, if there is none, that run's video.

        Raises:
            InputError: if the video or the corrections do not belong to that run's camera.
        """
        assert run.update
        directory = Path(run.update.run).expanduser()
        has_footage = run.update.new_footage
        config = read_saved_config(directory)
        net = load(directory)
        replay_buffer = ReplayBuffer.read(directory / REPLAY_BUFFER_FILE)
        previous_fingerprint = replay_buffer.video_fingerprints[-1]
        if not isinstance(net, Net) or not net.camera.size:
            raise InputError(f"{directory / WEIGHTS_FILE} is not the network that this run saved.")
        if not has_aspect_ratio(next(iter(video)).image, *net.camera.size):
            size = "x".join(map(str, net.camera.size))
            raise InputError(f"{video.name} is {video.width}x{video.height}, but the camera of {directory} is {size}.")
        if not has_footage and video.compute_source_fingerprint() != previous_fingerprint:
            raise InputError(f"{video.name} has changed since {directory} learned from it. Give it as new footage.")
        identity = [hash_file(directory / name) for name in (WEIGHTS_FILE, REPLAY_BUFFER_FILE)]
        if not run.update.corrections:
            return cls(net, replay_buffer, None, has_footage, identity)

        path = Path(run.update.corrections).expanduser()
        previous_video = _open_previous_video(config, previous_fingerprint) if has_footage else video
        video_corrections = read_corrections(path, previous_video, video if has_footage else None, previous_fingerprint)
        corrections = video_corrections.corrections
        missing_frames = replay_buffer.find_missing_frames(corrections.frames)
        if missing_frames and not video_corrections.video:
            raise InputError(
                f"{path} corrects frame {missing_frames[0] + 1}, but the video of {directory} has moved or changed."
            )
        columns = [
            column.tolist()
            for detections in (corrections.positives, corrections.negatives)
            for column in (detections.boxes, detections.frames)
        ]
        identity.append(repr([*columns, corrections.complete_frames]))
        return cls(net, replay_buffer, video_corrections, has_footage, identity)

    def adapt(self, run: Run, teacher: Detector, selection: FrameSelection, scan: Scan) -> DistillAdaptation:
        """Update the network with the frames of `selection`, on the teacher's device."""
        assert isinstance(run.method, Distill)
        adaptation = update_network(
            self.net.to(teacher.device),
            self.replay_buffer,
            selection.frames,
            teacher if self.has_footage else None,
            self.corrections,
            run.method,
            run.seed,
            scan,
        )
        return replace(adaptation, notes=[*adaptation.notes, *selection.notes])


def _open_previous_video(config: dict[str, Any], fingerprint: str) -> Video | None:
    """Return the video that `config` names, or None if it is missing or no longer has this `fingerprint`."""
    try:
        video = RunInputs.open(Scene(config["scene"]["video"]), config["fps"], config["reader"]).training
    except InputError:
        return None
    return video if video.compute_source_fingerprint() == fingerprint else None
