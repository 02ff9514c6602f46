"""Split footage into short segments, and keep a weighted random sample of them in bounded space.

The design is priority sampling (Duffield, Lund and Thorup, 2007). Each segment gets the key u / weight, with u uniform
in (0, 1]. The k smallest keys are a sample in which a segment's inclusion probability is min(1, weight * t), where t is
the next key. That holds for every k, so the user may stop after any number of clips.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import cv2
import numpy as np

from adaptdet_runtime.counting.shapes import Line

MAX_SAMPLE_SECONDS = 300.0
MIN_SEGMENT_SECONDS = 3.0
MAX_SEGMENT_SECONDS = 7.0
EVENT_DELAY_SECONDS = 13.0  # The counter reports an occluded person's crossing up to 12 s late.
CLEARANCE_SECONDS = 0.8  # A cut this far from every crossing leaves no doubt about which segment holds one.
MAX_FRAME_GAP_SECONDS = 2.5
BASE_WEIGHT = 0.5  # Of a segment with motion at the line. Each counted crossing adds 1.
STILL_FRACTION = 0.08  # Of the total weight, for the segments with neither a count nor motion at the line
MOTION_WIDTH = 160  # Pixels
MOTION_THRESHOLD = 12  # Grey levels
MIN_MOTION_PIXELS = 4


class Crossing(NamedTuple):
    seconds: float
    direction: str  # "in" or "out"


@dataclass(frozen=True)
class Segment:
    """A stretch of footage, with the counter's result for it."""

    start: float  # Seconds, inclusive
    end: float  # Exclusive
    counts: Sequence[int]  # In and out
    has_motion: bool

    @property
    def duration(self) -> float:
        return self.end - self.start

    @property
    def is_still(self) -> bool:
        return not (self.has_motion or any(self.counts))

    @property
    def weight(self) -> float:
        """The sampling weight relative to other segments with the same `is_still`."""
        return self.duration if self.is_still else BASE_WEIGHT + sum(self.counts)


class MotionProbe:
    """Detects changed pixels along a line. It uses no detector, so it also responds to people whom the model misses."""

    def __init__(self, line: Line, width: int, height: int) -> None:
        scale = MOTION_WIDTH / width
        self._size = MOTION_WIDTH, max(round(height * scale), 1)
        mask = np.zeros(self._size[::-1], np.uint8)
        cv2.polylines(mask, [(line.points * scale).round().astype(np.int32)], False, 1, MOTION_WIDTH // 20)
        self._mask = mask.astype(bool)
        self._previous: np.ndarray | None = None

    def detect_motion(self, grey: np.ndarray) -> bool:
        """Whether the (H, W) uint8 frame differs from the previous one along the line."""
        pixels = cv2.resize(grey, self._size, interpolation=cv2.INTER_AREA)[self._mask].astype(np.int16)
        previous = pixels if self._previous is None else self._previous
        self._previous = pixels
        return int((abs(pixels - previous) > MOTION_THRESHOLD).sum()) >= MIN_MOTION_PIXELS


class Segmenter:
    """Partitions a stream of frames into segments, and cuts where nobody is crossing if it can.

    Args:
        read_crossings: returns the counted crossings from a start time to an end time.
    """

    def __init__(self, read_crossings: Callable[[float, float], Sequence[Crossing]]) -> None:
        self._read_crossings = read_crossings
        self._times: list[float] = []
        self._motion: list[bool] = []

    def add_frame(self, seconds: float, has_motion: bool) -> Iterator[Segment]:
        """Add the next frame, and yield the segments that are now final."""
        if self._times and not 0 < seconds - self._times[-1] <= MAX_FRAME_GAP_SECONDS:
            yield from self.flush()
        self._times.append(seconds)
        self._motion.append(has_motion)
        if seconds - self._times[0] > MAX_SEGMENT_SECONDS + EVENT_DELAY_SECONDS:
            yield self._cut_segment()

    def flush(self, discarded_seconds: float = 0.0) -> Iterator[Segment]:
        """Yield the remaining segments, without the last `discarded_seconds`, whose crossings may still be pending."""
        self._times = [seconds for seconds in self._times if seconds <= self._times[-1] - discarded_seconds]
        while len(self._times) > 1:
            yield self._cut_segment()
        self._times.clear()
        self._motion.clear()

    def _cut_segment(self) -> Segment:
        start = self._times[0]
        crossings = self._read_crossings(start, start + MAX_SEGMENT_SECONDS + CLEARANCE_SECONDS)
        times = np.array(self._times)
        index = len(times) - 1
        if times[-1] - start > MAX_SEGMENT_SECONDS:
            candidates = np.flatnonzero((times >= start + MIN_SEGMENT_SECONDS) & (times <= start + MAX_SEGMENT_SECONDS))
            crossing_times = np.array([crossing.seconds for crossing in crossings])
            clearance = abs(times[candidates, None] - crossing_times).min(1, initial=CLEARANCE_SECONDS)
            index = int(candidates[np.argmax(clearance - 0.1 * np.array(self._motion)[candidates])])
        end = self._times[index]
        directions = [crossing.direction for crossing in crossings if crossing.seconds < end]
        segment = Segment(start, end, (directions.count("in"), directions.count("out")), any(self._motion[:index]))
        del self._times[:index]
        del self._motion[:index]
        return segment


@dataclass(frozen=True)
class SampledSegment:
    segment: Segment
    key: float
    weight: float
    clip_id: str


@dataclass
class Stratum:
    """The segments with the smallest keys so far, up to `MAX_SAMPLE_SECONDS`, and totals over all segments."""

    members: list[SampledSegment]
    threshold: float = math.inf  # The smallest key that was evicted
    total_weight: float = 0.0


class Reservoir:
    """One `Stratum` of active segments and one of still segments, whose relative weight is known only at the end."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self.strata = Stratum([]), Stratum([])  # Indexed by `Segment.is_still`
        self.counts = [0, 0]  # In and out, over all segments
        self.seconds = 0.0
        self.end_time = -math.inf  # Of the latest segment

    @property
    def clip_ids(self) -> set[str]:
        return {member.clip_id for stratum in self.strata for member in stratum.members}

    def save_state(self) -> dict[str, Any]:
        """Everything but the random generator, for JSON."""
        strata = [asdict(stratum) for stratum in self.strata]
        return {"strata": strata, "counts": self.counts, "seconds": self.seconds, "end_time": self.end_time}

    def load_state(self, state: dict[str, Any]) -> None:
        """The inverse of `save_state`."""
        self.counts = state["counts"]
        self.seconds = state["seconds"]
        self.end_time = state["end_time"]
        for stratum, values in zip(self.strata, state["strata"], strict=True):
            stratum.threshold = values["threshold"]
            stratum.total_weight = values["total_weight"]
            stratum.members = [
                SampledSegment(**member | {"segment": Segment(**member["segment"])}) for member in values["members"]
            ]

    def add_segment(self, segment: Segment, write_clip: Callable[[str], None]) -> None:
        """Call `write_clip` with a new random id if the segment enters the sample. If that raises, nothing changes."""
        stratum = self.strata[segment.is_still]
        key = (1 - self._rng.random()) / segment.weight
        if key < stratum.threshold:
            member = SampledSegment(segment, key, segment.weight, self._rng.bytes(8).hex())
            members, threshold = _truncate([*stratum.members, member], stratum.threshold)
            if key < threshold:
                write_clip(member.clip_id)
            stratum.members = members
            stratum.threshold = threshold
        stratum.total_weight += segment.weight
        self.counts = [total + count for total, count in zip(self.counts, segment.counts, strict=True)]
        self.seconds += segment.duration
        self.end_time = segment.end

    def draw_sample(self) -> tuple[list[SampledSegment], float]:
        """The sample in ascending order of key, and the smallest key outside it (infinite for a census)."""
        active, still = self.strata
        scale = 1.0
        if active.members and still.members:
            scale = STILL_FRACTION / (1 - STILL_FRACTION) * active.total_weight / still.total_weight
        rescaled = [replace(member, key=member.key / scale, weight=member.weight * scale) for member in still.members]
        threshold = min(active.threshold, still.threshold / scale)
        return _truncate([member for member in active.members + rescaled if member.key < threshold], threshold)


def _truncate(members: Sequence[SampledSegment], threshold: float) -> tuple[list[SampledSegment], float]:
    """The smallest keys that fit in `MAX_SAMPLE_SECONDS`, and the updated threshold."""
    ordered = sorted(members, key=lambda member: member.key)
    durations = np.cumsum([member.segment.duration for member in ordered])
    count = int(np.searchsorted(durations, MAX_SAMPLE_SECONDS, "right"))
    return ordered[:count], ordered[count].key if count < len(ordered) else threshold
