"""One open count check: it collects clips on its own thread, and then takes the user's answers."""

import logging
import math
import shutil
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from adaptdet_runtime.console import format_error
from adaptdet_runtime.counting.shapes import Line
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.service.supervisor import Service
from adaptdet_runtime.video.base import FramePixels
from adaptdet_runtime.video.writer import VideoWriter
from adaptdet_runtime.web.checks.estimate import describe_estimate, estimate_true_count
from adaptdet_runtime.web.checks.sampling import Crossing, MotionProbe, Reservoir, Segment, Segmenter
from adaptdet_runtime.web.frames import MAX_FPS, FrameThinner, iterate_live_frames
from adaptdet_runtime.web.images import decode_jpeg, encode_jpeg, limit_width

CLIP_WIDTH = 768
PENDING_SECONDS = 2.5  # At the end of a live collection, for which crossings may not have been reported yet
SAVE_INTERVAL_SECONDS = 60
MIN_ANSWER_COUNT = 15  # With fewer, the interval misses the true count too often.
MAX_ANSWER = 999

logger = logging.getLogger(__name__)


@dataclass
class CheckState:
    """What the database holds of an open check."""

    id: str
    camera: str
    line: str
    points: list[list[float]]
    size: list[int]  # The frame's width and height
    start_time: float
    end_time: float | None  # None for a recording, which is sampled whole
    stage: str = "collecting"  # Then "answering"
    answers: list[list[int]] = field(default_factory=list)  # In and out, for the first clips of the sample
    shifts: dict[str, list[float]] = field(default_factory=dict)  # Of the scene, by clip id
    reservoir: dict[str, Any] | None = None


class Check:
    """Resumes from `state`, and saves it under `key` in the database."""

    def __init__(self, service: Service, key: str, state: CheckState, directory: Path) -> None:
        self.state = state
        self.directory = directory
        self._service = service
        self._key = key
        self._reservoir = Reservoir(np.random.default_rng())
        if state.reservoir:
            self._reservoir.load_state(state.reservoir)
        self._frames: deque[tuple[float, bytes, list[float]]] = deque()  # Time, JPEG and shift
        self._saved_at = time.monotonic()
        self._stop = threading.Event()
        self._is_suspended = False
        self._thread = threading.Thread(target=self._collect_clips, name="check", daemon=True)
        directory.mkdir(0o700, parents=True, exist_ok=True)
        self._save_state()
        self._thread.start()

    def stop_collecting(self) -> None:
        """Go on to the answers with the clips so far."""
        self._stop.set()
        self._thread.join()

    def suspend(self) -> None:
        """Stop the thread without leaving the stage, as for a restart."""
        self._is_suspended = True
        self.stop_collecting()

    def delete(self) -> None:
        """Delete the clips and the saved state."""
        self.suspend()
        self._service.database.set_value(self._key, None)
        shutil.rmtree(self.directory, ignore_errors=True)

    def to_json(self) -> dict[str, Any]:
        """What the page may know. It holds no count of ours, and a clip's id and position are random."""
        state = self.state
        view: dict[str, Any] = {"line": state.line, "stage": state.stage, "seconds": round(self._reservoir.seconds)}
        if state.stage == "collecting":
            elapsed = time.time() - state.start_time
            return view | {"progress": state.end_time and min(elapsed / (state.end_time - state.start_time), 1)}
        sample, _ = self._reservoir.draw_sample()
        return view | {
            "points": state.points,
            "size": state.size,
            "clips": [{"id": member.clip_id, "shift": state.shifts[member.clip_id]} for member in sample],
            "answers": state.answers,
            "can_finish": len(state.answers) >= max(min(MIN_ANSWER_COUNT, len(sample)), 1),
        }

    def get_clip_path(self, clip_id: str) -> Path:
        if self.state.stage != "answering" or clip_id not in self.state.shifts:
            raise InputError("There is no such clip.")
        return self.directory / f"{clip_id}.mp4"

    def set_answer(self, index: int, in_count: int, out_count: int) -> None:
        """Answer the next clip, or correct an earlier answer. Skipping a clip would bias the estimate."""
        clip_count = len(self.to_json().get("clips", ()))
        if not 0 <= index <= min(len(self.state.answers), clip_count - 1):
            raise InputError(f"Clip {index + 1} cannot be answered now. Clips are answered in order.")
        if not (0 <= in_count <= MAX_ANSWER and 0 <= out_count <= MAX_ANSWER):
            raise InputError(f"`in` and `out` must be from 0 to {MAX_ANSWER}.")
        self.state.answers[index : index + 1] = [[in_count, out_count]]
        self._save_state()

    def compute_result(self) -> dict[str, Any]:
        """The estimate for both directions together and for each, in numbers and in words."""
        if not self.to_json().get("can_finish"):
            raise InputError(f"Answer at least {MIN_ANSWER_COUNT} clips first, or all if there are fewer.")
        sample, threshold = self._reservoir.draw_sample()
        estimates = {
            name: estimate_true_count(sample, threshold, self.state.answers, self._reservoir.counts, directions)
            for name, directions in {"total": (0, 1), "in": (0,), "out": (1,)}.items()
        }
        headline, *details = describe_estimate(estimates["total"])
        for direction in ("in", "out"):
            estimate = estimates[direction]
            true_range = " to ".join(
                dict.fromkeys(f"{bound:,.0f}" for bound in (estimate.true_low, estimate.true_high))
            )
            details.append(f"{direction.capitalize()}: counted {estimate.counted:,}, true number {true_range}.")
        return {
            "line": self.state.line,
            "time": datetime.now().astimezone().isoformat(timespec="seconds"),
            "seconds": round(self._reservoir.seconds),
            "clip_count": len(self.state.answers),
            "headline": headline,
            "details": details,
            "errors": estimates["total"].compute_errors(),
            "estimates": {name: asdict(estimate) for name, estimate in estimates.items()},
        }

    def _collect_clips(self) -> None:
        state = self.state
        if state.stage != "collecting":
            return
        probe = MotionProbe(Line.parse(state.line, state.points), *state.size)
        segmenter = Segmenter(self._read_crossings)
        frames = self._iterate_live_frames(state.end_time) if state.end_time else self._iterate_recorded_frames()
        try:
            for frame_time, pixels, shift in frames:
                image = limit_width(pixels.with_min_size(CLIP_WIDTH, 1).to_rgb(), CLIP_WIDTH)
                for segment in segmenter.add_frame(frame_time, probe.detect_motion(image[..., 1])):
                    self._add_segment(segment)
                self._frames.append((frame_time, encode_jpeg(image), shift))
            for segment in segmenter.flush(PENDING_SECONDS if state.end_time else 0):
                self._add_segment(segment)
        except (InputError, OSError) as error:
            logger.warning("The check of %s stopped collecting clips. %s", state.line, format_error(error))
        self._frames.clear()
        if not self._is_suspended:
            self._delete_clips({member.clip_id for member in self._reservoir.draw_sample()[0]})
            state.stage = "answering"
        self._save_state()

    def _iterate_recorded_frames(self) -> Iterator[tuple[float, FramePixels, list[float]]]:
        """The counted frames after the last finished segment."""
        camera = self.state.camera
        spans = self._service.history.read_observed_intervals(camera, self._reservoir.end_time, math.inf)
        thinner = FrameThinner()
        for frame_time, pixels in self._service.iterate_recording_frames(camera):
            if self._stop.is_set():
                return
            if any(start <= frame_time < end for start, end in spans) and thinner.accept_frame(frame_time):
                yield frame_time, pixels, [0.0, 0.0]

    def _iterate_live_frames(self, end_time: float) -> Iterator[tuple[float, FramePixels, list[float]]]:
        timer = threading.Timer(end_time - time.time(), self._stop.set)
        timer.daemon = True
        timer.start()
        try:
            for snapshot in iterate_live_frames(self._service, self.state.camera, self._stop):
                yield snapshot.time, snapshot.pixels, list(map(float, snapshot.shift))
        finally:
            timer.cancel()

    def _read_crossings(self, start: float, end: float) -> list[Crossing]:
        counts = self._service.history.read_counts(self.state.camera, self.state.line, start, end)
        return [Crossing(count.time, count.kind) for count in counts]

    def _add_segment(self, segment: Segment) -> None:
        frames = [frame for frame in self._frames if segment.start <= frame[0] <= segment.end]
        while self._frames and self._frames[0][0] != segment.end:
            self._frames.popleft()
        self._reservoir.add_segment(segment, lambda clip_id: self._write_clip(clip_id, frames))
        if time.monotonic() - self._saved_at > SAVE_INTERVAL_SECONDS:
            self._save_state()
            self._delete_clips(self._reservoir.clip_ids)

    def _write_clip(self, clip_id: str, frames: list[tuple[float, bytes, list[float]]]) -> None:
        start, _, shift = frames[0]
        with VideoWriter(self.directory / f"{clip_id}.mp4", MAX_FPS) as writer:
            for frame_time, jpeg, _ in frames:
                writer.add(decode_jpeg(jpeg), frame_time - start)
        self.state.shifts[clip_id] = shift
        self._saved_at = -math.inf  # The state must be saved before an evicted clip is deleted.

    def _delete_clips(self, kept_ids: set[str]) -> None:
        self.state.shifts = {clip_id: shift for clip_id, shift in self.state.shifts.items() if clip_id in kept_ids}
        for path in self.directory.glob("*.mp4"):
            if path.stem not in kept_ids:
                path.unlink()

    def _save_state(self) -> None:
        self.state.reservoir = self._reservoir.save_state()
        self._service.database.set_value(self._key, asdict(self.state))
        self._saved_at = time.monotonic()
