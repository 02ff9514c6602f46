"""Camera motion detection. A moving camera has no background model."""

from collections.abc import Sequence
from itertools import combinations

from torch import Tensor

from adaptdet.io.video import Video
from adaptdet.scene.view_matching import compute_edges, is_same_view

SAMPLED_FRAMES = 10
MAX_CHANGED_FRACTION = 0.3  # Of pairs. One blocked frame among the ten changes a fifth of them.


def is_camera_moving(video: Video) -> bool:
    """Whether the view drifts by more than about 1.5% of the frame. A view with no texture counts as fixed."""
    return has_view_drift([compute_edges(frame.image) for frame in video.spread(SAMPLED_FRAMES)])


def has_view_drift(views: Sequence[Tensor]) -> bool:
    """Return whether the view drifts, given the `compute_edges` of evenly sampled frames."""
    matches = [is_same_view(first, second) for first, second in combinations(views, 2)]
    return matches.count(False) > MAX_CHANGED_FRACTION * len(matches)
