"""What the service reports about a camera."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from adaptdet_runtime.counting.shapes import Line, Zone


@dataclass(frozen=True)
class CameraStatus:
    """The state of a camera at one moment. It holds no password."""

    name: str
    state: str  # "connecting", "running", "away", "failed" or "finished"
    reason: str | None  # Why there are no frames
    since: float  # The Unix time at which this state began
    is_live: bool = False
    model: str = ""  # Its path, or "net"
    anchor: str = "auto"  # "feet" or "centre" once it counts
    lines: Sequence[Line] = ()  # In the pixels of `frame_size`
    zones: Sequence[Zone] = ()
    frame_size: tuple[int, int] | None = None
    fps: float = 0.0
    people: int = 0
    occupancy: Mapping[str, int] = field(default_factory=dict)
    view: str = "normal"
    is_recounting: bool = False
