"""Detect when a camera's view is blocked, moved, or unlike what its model learned."""

import math
from dataclasses import dataclass

import numpy as np

from adaptdet_runtime.counting.events import Event
from adaptdet_runtime.detection.model import Model
from adaptdet_runtime.detection.view import NO_SHIFT, Shift, is_blank

CHECK_SECONDS = 2.0
MIN_CONSECUTIVE_CHECKS = 2  # So that someone who passes the lens is no event.
MIN_SHIFT = 0.01  # Of the frame's width or height
BRIGHTNESS_FACTOR = 1.7  # The factor beyond the range of brightness that was learned


def compute_brightness(grey: np.ndarray, video_range: bool) -> float:
    """Return the mean of an (h, w) image, from 0 to 255. Video stores black as 16 and white as 235."""
    mean = float(grey[:: max(len(grey) // 24, 1), :: max(grey.shape[1] // 32, 1)].mean())
    return max(mean - 16, 0) * 255 / 219 if video_range else mean


@dataclass
class ViewMonitor:
    """Its `state` is "normal", "blocked", "moved" or "unfamiliar"."""

    state: str = "normal"
    shift: Shift = NO_SHIFT  # How far the camera has been nudged
    _check_seconds: float = -math.inf
    _pending_state: str = "normal"
    _pending_count: int = 0

    def is_due(self, seconds: float) -> bool:
        """Return whether to check at this time. Checks are more frequent while a change is unconfirmed."""
        return abs(seconds - self._check_seconds) >= (
            CHECK_SECONDS if self._pending_state == self.state else CHECK_SECONDS / 4
        )

    def check_view(self, model: Model, grey: np.ndarray, brightness: float, seconds: float) -> list[Event]:
        """Return a `view` event if the state has changed. `brightness` is the frame's `compute_brightness`."""
        shift = model.view.estimate_shift(grey) if model.view else NO_SHIFT
        low, high = model.light or (0, 255)
        if (shift is None or not model.view) and is_blank(grey):
            state = "blocked"
        elif shift and max(map(abs, shift)) > MIN_SHIFT:
            state = "moved"
        elif not (low + 5) / BRIGHTNESS_FACTOR < brightness + 5 < (high + 5) * BRIGHTNESS_FACTOR:
            state = "unfamiliar"
        else:
            state = "normal" if shift else "moved"
        self._check_seconds = seconds
        self._pending_count = self._pending_count + 1 if state == self._pending_state else 1
        self._pending_state = state
        if self._pending_count < MIN_CONSECUTIVE_CHECKS:
            return []
        self.shift = (shift or self.shift) if state != "normal" else NO_SHIFT
        if state == self.state:
            return []
        self.state = state
        return [{"event": "view", "state": state}]
