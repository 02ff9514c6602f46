import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from adaptdet.evaluation import Evaluation
from adaptdet.evaluation.curves import FPPI_POINTS
from adaptdet.report import plots
from adaptdet.report.pictures import SHEET_GAP, contact_sheet


def make_evaluation(detection_count):
    is_true_positive = (
        np.random.default_rng(0).random(detection_count) < np.exp(-np.arange(detection_count) / 2000) * 0.97
    )
    return Evaluation.from_outcomes(is_true_positive, -np.arange(detection_count), 2500, 1000, "everyone")


@pytest.mark.parametrize("detection_count", [0, 30, 50_000])
def test_plotted_curve_reproduces_miss_rate(detection_count):
    evaluation = make_evaluation(detection_count)
    fppi, miss = plots.plot_miss_rate_curves({"one": evaluation}).axes[0].lines[0].get_data()
    sampled_miss = miss[fppi.searchsorted(FPPI_POINTS, "right") - 1]
    assert np.exp(np.log(sampled_miss).mean()) == pytest.approx(evaluation.miss_rate, abs=0.3)


@pytest.mark.parametrize("plot_curves", [plots.plot_miss_rate_curves, plots.plot_precision_recall_curves])
def test_legend_of_seven_curves_is_outside_axes(plot_curves):
    names = ["Before: the starting detector", "a very long name " * 9, *"abcde"]
    figure = plot_curves(dict.fromkeys(names, make_evaluation(300)))
    plots.rendered(figure)
    (axes,) = figure.axes
    legend_bounds = figure.legends[0].get_window_extent()
    assert not legend_bounds.overlaps(axes.get_window_extent())
    assert all(figure.bbox.contains(x, y) for x, y in legend_bounds.corners())
    assert axes.get_window_extent().height / figure.dpi > 2.8


def test_histogram_bars_are_percentages_of_each_set():
    axes = plots.plot_overlap_histogram({"a": torch.tensor([0.05, 0.85, 0.85, 1.0]), "b": torch.tensor([0.55])}).axes[0]
    assert [bars.datavalues.tolist() for bars in axes.containers] == [[25, *[0] * 7, 50, 25], [*[0] * 5, 100, *[0] * 4]]


def test_result_colour_is_consistent_across_plots():
    def get_colours(*names):
        figure = plots.value_by_step({name: [(0, 1)] for name in names}, "loop")
        return [line.get_color() for line in figure.axes[0].lines]

    generic_colour, adapted_colour = get_colours("generic", "adapted")
    assert generic_colour != adapted_colour
    assert get_colours("adapted") == [adapted_colour]


@given(st.integers(1, 12), st.integers(4, 6))
def test_contact_sheet_is_row_major(image_count, column_count):
    images = torch.arange(image_count, dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, 5, 3, 3)
    corner_pixels = np.asarray(contact_sheet(images, column_count))[:: 5 + SHEET_GAP, :: 3 + SHEET_GAP, 0]
    assert corner_pixels.flatten().tolist() == [*range(image_count), *[255] * (-image_count % column_count)]
