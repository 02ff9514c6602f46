"""Another tool's detections of one video, from a MOT file."""

from torch import Tensor

from adaptdet.boxes import Detections
from adaptdet.detectors.external.sources import FileSource
from adaptdet_runtime.errors import InputError

CLEAR_SCORE_QUANTILE = 0.85


class PrecomputedSource(FileSource):
    """Replays `detections` by frame number."""

    scheme = "file"
    is_precomputed = True
    image_seconds = 0.0

    def __init__(self, name: str, detections: Detections) -> None:
        super().__init__(name)
        self.detections = detections
        self.rows_by_frame = dict(detections.group_by_frame())
        self.score_range = _estimate_score_range(detections.scores)

    def __call__(self, image: Tensor) -> tuple[Tensor, Tensor]:
        raise InputError(f"{self.name} holds the detections of one video, so it cannot process other images.")

    def get_frame_detections(self, frame_number: int) -> tuple[Tensor, Tensor]:
        """Return the (N, 4) boxes and (N,) scores that the file gives for one frame."""
        detections = self.detections[self.rows_by_frame.get(frame_number, slice(0))]
        return detections.boxes, detections.scores


def _estimate_score_range(scores: Tensor) -> tuple[float, float] | None:
    """Return the scores that map to margins of -1 and 1, or None if all are probabilities."""
    scores = scores.sort().values
    if not len(scores) or (scores[0] >= 0 and scores[-1] <= 1):
        return None
    weak_score = float(scores[0])
    clear_score = float(scores[int(CLEAR_SCORE_QUANTILE * len(scores))])
    return (weak_score, clear_score) if clear_score > weak_score else (weak_score - 1, weak_score)
