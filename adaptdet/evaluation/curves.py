"""Miss-rate and precision-recall curves, and their summary metrics."""

from dataclasses import dataclass, field

import numpy as np

from adaptdet.evaluation.matching import IGNORED, TRUE_POSITIVE

FPPI_POINTS = np.logspace(-2, 0, 9)
MIN_MISS_RATE = 1e-10  # Without it, one point with no misses would make the geometric mean 0.


@dataclass(frozen=True, eq=False)
class Evaluation:
    """Metrics are in percent. Curves are fractions, with an entry per scored detection in descending order of score."""

    miss_rate: float  # The geometric mean at nine points from 0.01 to 1 false positives per image
    average_precision: float  # The area under the envelope of the precision-recall curve
    miss_at_1_fppi: float
    recall_at_precision_90: float
    people: int  # The number of labels that had to be found
    frames: int  # The number of frames scored
    subset: str  # A description of those labels
    fppi: np.ndarray = field(repr=False)
    miss: np.ndarray = field(repr=False)
    recall: np.ndarray = field(repr=False)
    precision: np.ndarray = field(repr=False)
    scores: np.ndarray = field(repr=False)

    @classmethod
    def from_outcomes(
        cls, outcomes: np.ndarray, scores: np.ndarray, person_count: int, frame_count: int, subset: str
    ) -> "Evaluation":
        """Build the curves from the (N,) outcomes of `match_to_labels` and the (N,) descending scores."""
        is_counted = outcomes != IGNORED
        is_true_positive = outcomes[is_counted] == TRUE_POSITIVE
        true_positives = is_true_positive.cumsum()
        false_positives = (~is_true_positive).cumsum()
        recall = true_positives / person_count
        precision = true_positives / (true_positives + false_positives)
        miss_rates = 1 - np.append(0, recall)[false_positives.searchsorted(FPPI_POINTS * frame_count, "right")]
        return cls(
            miss_rate=100 * float(np.exp(np.log(miss_rates.clip(min=MIN_MISS_RATE)).mean())),
            average_precision=100 * float(compute_envelope(precision)[is_true_positive].sum() / person_count),
            miss_at_1_fppi=100 * float(miss_rates[-1]),
            recall_at_precision_90=100 * float(recall[precision >= 0.9].max(initial=0)),
            people=person_count,
            frames=frame_count,
            subset=subset,
            fppi=false_positives / frame_count,
            miss=1 - recall,
            recall=recall,
            precision=precision,
            scores=scores[is_counted],
        )

    @property
    def best_f1(self) -> float:
        """The highest F1 at any threshold, in percent."""
        return 200 * float((self.precision * self.recall / (self.precision + self.recall + 1e-12)).max(initial=0))

    def compute_operating_point(self, threshold: float) -> dict[str, float]:
        """Compute the precision, recall and F1 of the detections that score at least `threshold`, in percent."""
        count = int((self.scores >= np.float32(threshold)).sum())
        precision = float(self.precision[count - 1]) if count else 0.0
        recall = float(self.recall[count - 1]) if count else 0.0
        f1 = 2 * precision * recall / max(precision + recall, 1e-12)
        return {"precision": round(100 * precision, 2), "recall": round(100 * recall, 2), "f1": round(100 * f1, 2)}

    def figures(self) -> dict[str, float]:
        """Return the summary metrics, rounded for printing and for JSON."""
        return {
            "miss_rate": round(self.miss_rate, 2),
            "average_precision": round(self.average_precision, 2),
            "miss_at_1_fppi": round(self.miss_at_1_fppi, 2),
            "recall_at_precision_90": round(self.recall_at_precision_90, 2),
            "people": self.people,
            "frames": self.frames,
        }


def compute_envelope(precision: np.ndarray) -> np.ndarray:
    """Return, for each point of an (N,) precision curve, the highest precision at that or any higher recall."""
    return np.maximum.accumulate(precision[::-1])[::-1]
