"""The style that all plots share: figure size, colours and legends. matplotlib is imported on first use."""

import textwrap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Value = TypeVar("Value")

# Okabe and Ito's palette, which colour-blind readers can distinguish
COLOURS = ("#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
LINE_STYLES = ("-", "--", ":")
MAIN_RESULTS = ("generic", "adapted", "tracks")  # These have the same colours in every plot.
FIGURE_WIDTH = 5.6  # Inches
LEGEND_LINE_HEIGHT = 0.2  # Inches
LEGEND_WIDTH = 64  # Characters
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A dollar sign in a user's name does not start a formula.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "grid.color": "#e4e4e4",
    "legend.fontsize": 9,
    "legend.edgecolor": "none",
    "lines.linewidth": 2,
}


@contextmanager
def open_figure(x_label: str, y_label: str, height: float = 4.0) -> Iterator[tuple["Figure", "Axes"]]:
    """Create a figure of `height` inches with one pair of axes. `STYLE` applies inside the block."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(STYLE):
        figure = Figure(figsize=(FIGURE_WIDTH, height), dpi=140, layout="constrained")
        yield figure, figure.add_subplot(xlabel=x_label, ylabel=y_label)


@contextmanager
def open_image_figure(image: Tensor) -> Iterator[tuple["Figure", "Axes"]]:
    """Create a figure that shows an (H, W, 3) uint8 image, with axes in pixel coordinates."""
    height, width = image.shape[:2]
    with open_figure("", "", height=min(8.0, max(2.0, FIGURE_WIDTH * height / width))) as (figure, axes):
        axes.imshow(image.cpu().numpy())
        axes.set(xlim=(0, width), ylim=(height, 0))
        axes.set_axis_off()
        yield figure, axes


def assign_styles(series: Mapping[str, Value]) -> Iterator[tuple[str, Value, dict[str, Any]]]:
    """Yield (name, value, line style) for each series. The line style changes once the colours are exhausted."""
    names = list(dict.fromkeys([*MAIN_RESULTS, *series] if series.keys() & set(MAIN_RESULTS) else series))
    for name, value in series.items():
        cycle, index = divmod(names.index(name), len(COLOURS))
        yield name, value, {"color": COLOURS[index], "linestyle": LINE_STYLES[cycle % len(LINE_STYLES)]}


def add_legend(figure: "Figure", axes: "Axes") -> None:
    """Add a legend above the axes, where it covers no data, and make the figure taller by its height."""
    handles, labels = axes.get_legend_handles_labels()
    if not labels:
        return
    labels = [textwrap.fill(label, LEGEND_WIDTH, max_lines=2, placeholder="…") for label in labels]
    handle_width = 8  # Characters
    column_count = max(1, min(3, LEGEND_WIDTH // (max(map(len, labels)) + handle_width)))
    line_count = sum(label.count("\n") + 1 for label in labels) / column_count
    figure.set_figheight(figure.get_figheight() + LEGEND_LINE_HEIGHT * max(line_count - 1, 0))
    figure.legend(handles, labels, loc="outside upper center", ncols=column_count)
