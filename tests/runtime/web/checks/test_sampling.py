import json

import numpy as np
import pytest

from adaptdet_runtime.counting.shapes import Line
from adaptdet_runtime.web.checks.estimate import CountEstimate, describe_estimate, estimate_true_count
from adaptdet_runtime.web.checks.sampling import (
    MAX_SAMPLE_SECONDS,
    MAX_SEGMENT_SECONDS,
    Crossing,
    MotionProbe,
    Reservoir,
    Segment,
    Segmenter,
)


def make_day(rng, segment_count, miss_rate=0.0, false_rate=0.0):
    """Map each segment to its true (in, out). Half of the segments are still."""
    day = {}
    for index in range(segment_count):
        has_motion = index % 2 == 0
        true_counts = rng.poisson(0.8, 2) * has_motion
        counts = rng.binomial(true_counts, 1 - miss_rate) + rng.poisson(false_rate * true_counts)
        day[Segment(5.0 * index, 5.0 * index + 5, tuple(counts.tolist()), has_motion)] = true_counts.tolist()
    return day


def fill_reservoir(rng, segments):
    reservoir = Reservoir(rng)
    for segment in segments:
        reservoir.add_segment(segment, lambda clip_id: None)
    return reservoir


def run_check(rng, day, clip_limit=None):
    reservoir = fill_reservoir(rng, day)
    sample, threshold = reservoir.draw_sample()
    answers = [day[member.segment] for member in sample[:clip_limit]]
    return estimate_true_count(sample, threshold, answers, reservoir.counts)


@pytest.mark.parametrize("seed", range(3))
def test_segments_partition_frames_and_crossings(seed):
    rng = np.random.default_rng(seed)
    times = np.cumsum(rng.uniform(0.05, 0.3, 1000))
    crossings = [Crossing(time, rng.choice(["in", "out"])) for time in np.sort(rng.uniform(1, times[-1] - 1, 40))]
    segmenter = Segmenter(lambda start, end: [crossing for crossing in crossings if start <= crossing.seconds < end])

    segments = [segment for time in times for segment in segmenter.add_frame(time, False)]
    segments += segmenter.flush()

    assert [segment.start for segment in segments] == [times[0]] + [segment.end for segment in segments[:-1]]
    assert segments[-1].end == times[-1]
    assert max(segment.duration for segment in segments) <= MAX_SEGMENT_SECONDS
    assert sum(segment.counts[0] for segment in segments) == sum(crossing.direction == "in" for crossing in crossings)
    assert sum(sum(segment.counts) for segment in segments) == len(crossings)
    assert min(abs(crossing.seconds - segment.end) for crossing in crossings for segment in segments[:-1]) > 0.3


def test_segments_exclude_outage():
    segmenter = Segmenter(lambda start, end: [])
    segments = [segment for time in [*range(10), *range(100, 110)] for segment in segmenter.add_frame(time, False)]
    segments += segmenter.flush()
    assert sum(segment.duration for segment in segments) == 18


def test_motion_probe_responds_only_at_line():
    probe = MotionProbe(Line.parse("door", "320,0,320,360"), 640, 360)
    image = np.zeros((360, 640), np.uint8)
    assert not probe.detect_motion(image)
    image[100:200, 50:90] = 200
    assert not probe.detect_motion(image)
    image[100:200, 300:340] = 200
    assert probe.detect_motion(image)


def test_sample_is_bounded_and_includes_still_segments():
    rng = np.random.default_rng(0)
    day = make_day(rng, 1500)
    reservoir = fill_reservoir(rng, day)
    sample, _ = reservoir.draw_sample()
    assert sum(member.segment.duration for member in sample) == MAX_SAMPLE_SECONDS
    assert 0 < sum(member.segment.is_still for member in sample) < len(sample) / 4
    assert len(reservoir.clip_ids) == 2 * len(sample)


def test_reservoir_state_round_trips_through_json():
    rng = np.random.default_rng(0)
    reservoir = fill_reservoir(rng, make_day(rng, 100))
    restored = Reservoir(rng)
    restored.load_state(json.loads(json.dumps(reservoir.save_state())))
    assert json.dumps(restored.save_state()) == json.dumps(reservoir.save_state())
    assert restored.draw_sample()[1] == reservoir.draw_sample()[1]


def test_estimate_is_unbiased_and_interval_covers_true_count():
    """Coverage is pooled over the counters, since 50 draws of one have a standard error of 4 points."""
    rng = np.random.default_rng(0)
    is_covered = []
    for miss_rate, false_rate, clip_limit in [(0.01, 0, None), (0.2, 0.03, None), (0, 0.1, 30)]:
        day = make_day(rng, 300, miss_rate, false_rate)
        true_count = np.sum(list(day.values()))
        estimates = [run_check(rng, day, clip_limit) for _ in range(50)]
        is_covered += [estimate.true_low <= true_count <= estimate.true_high for estimate in estimates]
        assert np.mean([estimate.true_count for estimate in estimates]) == pytest.approx(true_count, rel=0.025)
        assert np.median([estimate.true_high - estimate.true_low for estimate in estimates]) < 0.4 * true_count
    assert np.mean(is_covered) >= 0.85


def test_interval_has_width_without_observed_errors():
    rng = np.random.default_rng(0)
    error, low, high = run_check(rng, make_day(rng, 2000)).compute_errors()
    assert error == 0
    assert -0.05 < low < -0.005
    assert 0.005 < high < 0.05


def test_census_gives_exact_count():
    rng = np.random.default_rng(0)
    day = make_day(rng, 40, miss_rate=0.3)
    estimate = run_check(rng, day)
    assert estimate.true_low == estimate.true_high == np.sum(list(day.values())) > estimate.counted


def test_misses_in_still_segments_raise_estimate():
    rng = np.random.default_rng(0)
    day = {segment: [1, 0] if segment.is_still else counts for segment, counts in make_day(rng, 1000).items()}
    estimate = run_check(rng, day)
    assert estimate.true_low > estimate.counted


@pytest.mark.parametrize(
    ("estimate", "expected"),
    [
        (CountEstimate(90, 100, 95, 105), "about 10% too few: between 5% and 14%"),
        (CountEstimate(110, 100, 95, 105), "about 10% too many: between 5% and 16%"),
        (CountEstimate(100, 100, 97, 102), "between 2% too low and 3% too high"),
        (CountEstimate(7, 7, 7, 7), "exactly right"),
        (CountEstimate(6, 8, 8, 8), "25% too few"),
        (CountEstimate(0, 0, 0, 2), "Too few people crossed"),
    ],
)
def test_headline_states_sign_and_bounds(estimate, expected):
    assert expected in describe_estimate(estimate)[0]
