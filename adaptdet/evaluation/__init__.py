"""Score detections against labels: matching, curves and summary metrics."""

from adaptdet.evaluation.caltech import evaluate_caltech
from adaptdet.evaluation.curves import Evaluation
from adaptdet.evaluation.image_sets import evaluate_image_set
from adaptdet.evaluation.matching import best_overlaps
from adaptdet.evaluation.protocol import Protocol, evaluate

__all__ = ["Evaluation", "Protocol", "best_overlaps", "evaluate", "evaluate_caltech", "evaluate_image_set"]
