"""The count error of a line, with a 90% interval, from the true counts of a priority sample of clips."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from adaptdet_runtime.web.checks.sampling import SampledSegment

TAIL_PROBABILITY = 0.05
DRAW_COUNT = 4000
PRIOR_ERRORS = 0.5  # Jeffreys' prior for a Poisson rate


@dataclass(frozen=True)
class CountEstimate:
    """The true number of crossings in the checked period, beside the counted number."""

    counted: int
    true_count: float
    true_low: float
    true_high: float

    def compute_errors(self) -> tuple[float, float, float] | None:
        """(counted - true) / true, with its lower and upper bound. None if the true count may be 0."""
        if self.true_low <= 0:
            return None
        error, low, high = (self.counted / count - 1 for count in (self.true_count, self.true_high, self.true_low))
        return error, low, high


def estimate_true_count(
    sample: Sequence[SampledSegment],
    threshold: float,
    answers: Sequence[Sequence[int]],
    totals: Sequence[int],
    directions: Sequence[int] = (0, 1),
) -> CountEstimate:
    """Correct the counted total by the Horvitz-Thompson estimate of the sum of (true - counted) over all segments.

    Errors are rare, so a normal interval is too narrow, and has zero width if none was observed. Instead, each observed
    error stands for a gamma-distributed number of unobserved ones with the design's mean and variance, as in Fay and
    Feuer's interval for weighted Poisson sums. Each bound gets half an error in its direction as a prior. Still
    segments get no prior, so they widen the interval only if an answer shows that someone crossed in one.

    Args:
        sample: in ascending order of key.
        threshold: the smallest key outside `sample`.
        answers: the true (in, out) counts of the first clips of `sample`. There must be at least one.
        totals: the counted (in, out) crossings of all segments.
        directions: the columns to sum, where 0 is in and 1 is out.
    """
    answered = sample[: len(answers)]
    if len(answers) < len(sample):
        threshold = sample[len(answers)].key
    true_counts = np.array(answers)[:, directions].sum(1)
    differences = true_counts - np.array([member.segment.counts for member in answered])[:, directions].sum(1)
    probabilities = np.minimum(np.array([member.weight for member in answered]) * threshold, 1)
    counted = sum(totals[direction] for direction in directions)

    rng = np.random.default_rng(0)
    is_error = differences != 0
    multiplicities = rng.gamma(1 - probabilities[is_error], 1 / probabilities[is_error], (DRAW_COUNT, is_error.sum()))
    draws = counted + differences.sum() + multiplicities @ differences[is_error]
    prior_draws = np.zeros(DRAW_COUNT)
    if np.isfinite(threshold):
        expansions = 1 / probabilities[[not member.segment.is_still for member in answered]] - 1
        # The mean expansion over the unwatched segments. Over the watched ones, which are busier, it is too small.
        prior_scale = max((expansions**2).sum() / max(expansions.sum(), 1), 1)
        prior_draws = rng.gamma(PRIOR_ERRORS, prior_scale, DRAW_COUNT)
    estimate = counted + (differences / probabilities).sum()
    low = np.quantile(draws - prior_draws, TAIL_PROBABILITY)
    high = np.quantile(draws + prior_draws, 1 - TAIL_PROBABILITY)
    bounds = np.maximum([estimate, min(low, estimate), max(high, estimate)], true_counts.sum())
    return CountEstimate(counted, *bounds.tolist())


def describe_estimate(estimate: CountEstimate) -> list[str]:
    """A headline and its explanation, for a reader who is not a statistician."""
    low = round(estimate.true_low)
    high = round(estimate.true_high)
    is_exact = estimate.true_low == estimate.true_high
    explanation = f"It counted {estimate.counted:,} crossings in the checked period. " + (
        f"You watched all of it, and saw {low:,}."
        if is_exact
        else f"From your answers, the true number is between {low:,} and {high:,}, with 90% confidence."
    )
    errors = estimate.compute_errors()
    if errors is None:
        return ["Too few people crossed to give the error as a percentage.", explanation]
    error, error_low, error_high = (round(100 * value) for value in errors)
    if is_exact and low == estimate.counted:
        headline = "This line's count was exactly right."
    elif is_exact:
        headline = f"This line counted {max(abs(error), 1)}% too {'many' if estimate.counted > low else 'few'}."
    elif error_low > 0:
        headline = f"This line counts about {error}% too many: between {error_low}% and {error_high}%."
    elif error_high < 0:
        headline = f"This line counts about {-error}% too few: between {-error_high}% and {-error_low}%."
    else:
        headline = f"This line's count is between {-error_low}% too low and {error_high}% too high."
    return [headline, explanation]
