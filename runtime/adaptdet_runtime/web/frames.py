"""A camera's frames at a limited rate, for the threads that record clips and adaptation footage."""

import math
import queue
import threading
from collections.abc import Generator
from contextlib import suppress

from adaptdet_runtime.service.snapshot import Snapshot
from adaptdet_runtime.service.supervisor import Service

MAX_FPS = 10.0
MAX_QUEUED_FRAMES = 20  # A slow consumer loses frames, and never delays counting.


class FrameThinner:
    """Selects at most `MAX_FPS` frames per second."""

    def __init__(self) -> None:
        self._previous_time = -math.inf

    def accept_frame(self, time: float) -> bool:
        if 0 <= time - self._previous_time < 0.9 / MAX_FPS:
            return False
        self._previous_time = time
        return True


def iterate_live_frames(service: Service, camera: str, stop: threading.Event) -> Generator[Snapshot, None, None]:
    """Yield the camera's next frames until `stop` is set. It shares the service's connection to the camera."""
    snapshots: queue.Queue[Snapshot] = queue.Queue(MAX_QUEUED_FRAMES)
    thinner = FrameThinner()

    def enqueue_snapshot(snapshot: Snapshot) -> None:
        if snapshot.camera == camera and thinner.accept_frame(snapshot.time):
            with suppress(queue.Full):
                snapshots.put_nowait(snapshot)

    unsubscribe = service.subscribe_frames(enqueue_snapshot)
    try:
        while not stop.is_set():
            with suppress(queue.Empty):
                yield snapshots.get(timeout=0.2)
    finally:
        unsubscribe()
