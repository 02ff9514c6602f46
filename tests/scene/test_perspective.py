import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from adaptdet.boxes import make_person_boxes
from adaptdet.scene.perspective import Perspective


def make_standing_boxes(x, y, height):
    x, y, height = (torch.as_tensor(values, dtype=torch.float32) for values in (x, y, height))
    return make_person_boxes(torch.stack([x, y - height / 2], -1), height)


def sample_crowd(per_row, base, rows=(200, 560), count=300, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x, y = torch.rand(2, count, generator=generator) * torch.tensor([[768], [rows[1] - rows[0]]])
    noise = (0.06 * torch.randn(count, generator=generator)).exp()
    return make_standing_boxes(x, y + rows[0], (per_row * (y + rows[0]) + base) * noise)


@given(st.floats(0, 1.2), st.integers(0, 99))
def test_plane_is_recovered_despite_outliers(per_row, seed):
    base = 60 - 200 * per_row
    fit = Perspective.fit(torch.cat([sample_crowd(per_row, base, seed=seed), sample_crowd(0, 35, count=20)]))
    for row in (220, 540):
        assert float(fit.predict_height(torch.tensor([384.0, row]))) == pytest.approx(per_row * row + base, rel=0.06)


@given(st.floats(20, 400), st.floats(0, 768), st.floats(0, 576))
def test_row_range_contains_every_box_within_band(height, x, y):
    fit = Perspective.fit(sample_crowd(0.25, 12))
    first, last = fit.compute_row_range(height, 3, 768, 576)
    assert first <= y <= last or fit.compute_deviation(make_standing_boxes(x, y, height)).abs() > 2.95


def test_row_range_excludes_most_of_frame():
    first, last = Perspective.fit(sample_crowd(0.25, 12)).compute_row_range(60, 3, 768, 576)
    assert 80 < first < 192 < last < 320


def test_collinear_boxes_give_wide_uncertainty_elsewhere():
    fit = Perspective.fit(sample_crowd(0.25, 12, rows=(299, 301)))
    assert fit.compute_deviation(make_standing_boxes(400, 550, 0.25 * 550 + 12)).abs() < 1.5
    assert fit.compute_deviation(make_standing_boxes(400, 300, 150)).abs() > 5


def test_off_plane_people_widen_prior():
    fit = Perspective.fit(torch.cat([sample_crowd(0.25, 12), sample_crowd(0, 90, rows=(100, 120), count=80)]))
    assert fit.compute_deviation(make_standing_boxes(400, 110, 90)).abs() < 2.5


def test_deviation_is_invariant_to_scaling():
    fit = Perspective.fit(sample_crowd(0.25, 12))
    boxes = sample_crowd(0.3, 0, count=20)
    torch.testing.assert_close(
        fit.scale(2, 3).compute_deviation(boxes * torch.tensor([2, 3, 2, 3])),
        fit.compute_deviation(boxes),
        atol=1e-4,
        rtol=0,
    )


def test_too_few_boxes_give_no_plane():
    assert Perspective.fit(sample_crowd(0.25, 12, count=3)) is None
