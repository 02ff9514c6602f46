import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from adaptdet.detectors.detr import Detr
from adaptdet.detectors.teaching import MARGIN_CALIBRATION, PROBABILITY_CALIBRATION, ScoreCalibration


@pytest.mark.parametrize("calibration", [MARGIN_CALIBRATION, PROBABILITY_CALIBRATION, Detr.score_calibration])
@given(st.lists(st.floats(0, 1, width=32)))
def test_calibration_is_monotonic_and_invertible(calibration, values):
    scores = torch.tensor(sorted(values))
    margins = calibration.to_margins(scores)
    assert (margins.diff() >= 0).all()
    torch.testing.assert_close(calibration.to_scores(margins), scores)


@pytest.mark.parametrize("margins", [(0.0, 0.0), (1.0, 0.0), (0.0,)])
def test_calibration_that_cannot_be_inverted_is_rejected(margins):
    with pytest.raises(ValueError, match="increasing"):
        ScoreCalibration((0.0, 1.0), margins)
