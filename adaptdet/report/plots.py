"""Plots as matplotlib figures, which need no display."""

import io
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from adaptdet.boxes import UNTRACKED, Detections, make_person_boxes
from adaptdet.evaluation import Evaluation
from adaptdet.report.figures import COLOURS, STYLE, add_legend, assign_styles, open_figure, open_image_figure
from adaptdet.scene.perspective import Perspective, compute_foot_points
from adaptdet_runtime.geometry import compute_heights

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_POINTS = 1500  # Per curve or scatter plot
PERSPECTIVE_COLOUR = "#ffd400"


def plot_miss_rate_curves(evaluations: Mapping[str, Evaluation]) -> "Figure":
    """Plot the miss rate against false positives per image, with the range of the log-average shaded."""
    with open_figure("false positives per image", "miss rate (%)") as (figure, axes):
        for name, evaluation, style in assign_styles(evaluations):
            fppi = np.append(0, evaluation.fppi)
            miss = np.append(1, evaluation.miss)
            fppi, miss = _subsample_curve(np.append(fppi, max(fppi[-1], 10)).clip(min=1e-4), np.append(miss, miss[-1]))
            label = f"{evaluation.miss_rate:.1f}%  {name}"
            axes.step(fppi, 100 * miss.clip(min=1e-3), where="post", label=label, **style)
        min_miss_rate = min((evaluation.miss_at_1_fppi for evaluation in evaluations.values()), default=100)
        y_min = next((level for level in (20, 10, 5, 2) if level <= 0.8 * min_miss_rate), 1)
        ticks = [tick for tick in (1, 2, 5, 10, 20, 30, 50, 70, 100) if tick >= y_min]
        axes.axvspan(0.01, 1, color="#f4f4f4", zorder=0)
        axes.set(xscale="log", yscale="log", xlim=(0.003, 10), ylim=(y_min, 102))
        axes.set_xticks([0.01, 0.1, 1, 10], ["0.01", "0.1", "1", "10"])
        axes.set_yticks(ticks, map(str, ticks))
        axes.minorticks_off()
        add_legend(figure, axes)
    return figure


def plot_precision_recall_curves(evaluations: Mapping[str, Evaluation]) -> "Figure":
    """Plot a precision-recall curve per named result."""
    with open_figure("recall (%)", "precision (%)") as (figure, axes):
        for name, evaluation, style in assign_styles(evaluations):
            recall, precision = _subsample_curve(evaluation.recall, evaluation.precision)
            axes.plot(100 * recall, 100 * precision, label=f"{evaluation.average_precision:.1f}%  {name}", **style)
        axes.set(xlim=(0, 100), ylim=(0, 101))
        add_legend(figure, axes)
    return figure


def value_by_step(
    lines: Mapping[str, Sequence[tuple[float, float]]],
    step: str,
    value: str = "miss rate (%)",
    log: bool = False,
    errors: Mapping[str, Sequence[float]] | None = None,
) -> "Figure":
    """Plot lines through points, such as the miss rate after each outer loop.

    Args:
        lines: the (x, y) points of each named line.
        step, value: the labels of the x and y axes.
        log: whether the x axis is logarithmic.
        errors: by line name, the half-length of each point's error bar.
    """
    with open_figure(step, value) as (figure, axes):
        for name, points, style in assign_styles(lines):
            axes.plot(*np.reshape(sorted(points), (-1, 2)).T, marker="o", label=name, **style)
            if errors and any(errors[name]):
                x_values, y_values = np.transpose(points)
                axes.errorbar(x_values, y_values, errors[name], fmt="none", capsize=3, color=style["color"])
        ticks = sorted({x for points in lines.values() for x, _ in points})
        axes.set_xscale("log" if log else "linear")
        if len(ticks) <= 10:
            axes.minorticks_off()
            axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        elif not log:
            axes.locator_params("x", integer=True)
        add_legend(figure, axes)
    return figure


def plot_run_bars(
    run_names: Sequence[str], values: Mapping[str, Sequence[float]], x_label: str, errors: Mapping[str, Sequence[float]]
) -> "Figure":
    """Plot a group of horizontal bars per run. `values` and `errors` have, by series name, one entry per run."""
    with open_figure(x_label, "", height=min(1.4 + 0.55 * len(run_names), 100)) as (figure, axes):
        thickness = 0.8 / len(values)
        for index, (name, lengths, style) in enumerate(assign_styles(values)):
            positions = np.arange(len(run_names)) - 0.4 + (index + 0.5) * thickness
            error_lengths = errors[name] if any(errors[name]) else None
            bars = axes.barh(positions, lengths, thickness, label=name, color=style["color"], xerr=error_lengths)
            axes.bar_label(bars, fmt="%.1f", padding=3, fontsize=8)
        axes.set_yticks(range(len(run_names)), [textwrap.fill(name, 28) for name in run_names])
        axes.invert_yaxis()
        axes.margins(x=0.12)
        axes.grid(False, axis="y")
        add_legend(figure, axes)
    return figure


def plot_kept_layers(areas: Sequence[float], kept_layers: Sequence[int]) -> "Figure":
    """Plot the area under the ROC curve of each cascade layer. `kept_layers` count from 0."""
    with open_figure("offline layer", "area under the ROC curve") as (figure, axes):
        for name, colour, is_kept in (("kept", COLOURS[1], True), ("dropped", COLOURS[0], False)):
            if layers := [layer for layer in range(len(areas)) if (layer in kept_layers) == is_kept]:
                axes.bar(np.add(layers, 1), [areas[layer] for layer in layers], color=colour, label=name)
        axes.set(ylim=(0, 1))
        axes.locator_params("x", integer=True)
        add_legend(figure, axes)
    return figure


def plot_box_map(detections: Detections) -> "Figure":
    """Plot the boxes of one frame or, for several frames, each track's path and a dot per untracked box."""
    from matplotlib.patches import Rectangle

    with open_figure("x", "y") as (figure, axes):
        boxes = detections.boxes.detach()
        if len(detections.frames.unique()) == 1:
            for x1, y1, x2, y2 in boxes[:MAX_POINTS].tolist():
                axes.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, color=COLOURS[1]))
        else:
            points = compute_foot_points(boxes[detections.tracks == UNTRACKED])
            axes.plot(*points[:: len(points) // MAX_POINTS + 1].T, ".", color=COLOURS[6], markersize=3)
            for track, rows in islice(detections.group_by_track(), MAX_POINTS):
                axes.plot(*compute_foot_points(boxes[rows]).T, color=COLOURS[track % len(COLOURS)])
        right, bottom = boxes[:, 2:].amax(0).mul(1.05).tolist()
        axes.set(xlim=(0, right), ylim=(bottom, 0), aspect="equal")
    return figure


def plot_image(image: Tensor) -> "Figure":
    """Show an (H, W, 3) uint8 image at the width of the other plots."""
    with open_image_figure(image) as (figure, _):
        return figure


def plot_overlap_histogram(overlaps: Mapping[str, Tensor]) -> "Figure":
    """Plot, for each named set of samples, the distribution of its (N,) IoUs with the labels in ten bins."""
    with open_figure("overlap with the nearest label", "share of samples (%)") as (figure, axes):
        nonempty_sets = {name: values.cpu().clamp(0, 1).numpy() for name, values in overlaps.items() if len(values)}
        for index, (name, values, style) in enumerate(assign_styles(nonempty_sets)):
            counts, edges = np.histogram(values, 10, (0, 1))
            width = 0.084 / len(nonempty_sets)
            label = f"{name} (mean {values.mean():.2f})"
            positions = edges[:-1] + 0.008 + index * width
            axes.bar(positions, 100 * counts / len(values), width, align="edge", label=label, color=style["color"])
        axes.set(xlim=(0, 1), xticks=np.linspace(0, 1, 11))
        add_legend(figure, axes)
    return figure


def heat_map(matrix: Tensor) -> "Figure":
    """Plot a signed matrix, with zero in white. A vector is shown as one row."""
    values = np.atleast_2d(matrix.detach().cpu().float().numpy())
    limit = float(np.abs(values).max(initial=0)) or 1.0
    with open_figure("column", "row") as (figure, axes):
        aspect: Literal["equal", "auto"] = "equal" if values.shape[0] == values.shape[1] else "auto"
        figure.colorbar(axes.imshow(values, "RdBu_r", vmin=-limit, vmax=limit, aspect=aspect, interpolation="nearest"))
        axes.locator_params(integer=True, min_n_ticks=1)
        axes.grid(False)
    return figure


def plot_stage_times(stage_seconds: Mapping[str, float]) -> "Figure":
    """Plot a bar per stage, longest first."""
    with open_figure("seconds", "", height=max(1.6, 0.7 + 0.28 * len(stage_seconds))) as (figure, axes):
        names = sorted(stage_seconds, key=stage_seconds.__getitem__)
        bars = axes.barh(range(len(names)), [stage_seconds[name] for name in names], color=COLOURS[1], tick_label=names)
        axes.bar_label(bars, fmt="%.1f", padding=3, fontsize=9)
        axes.margins(x=0.12)
        axes.grid(False, axis="y")
    return figure


def perspective_on(image: Tensor, perspective: Perspective, people: Detections) -> "Figure":
    """Plot the expected person size across an (H, W, 3) uint8 image, with a dot at the feet of each of `people`."""
    from matplotlib.patches import Rectangle

    height, width = image.shape[:2]
    foot_points = compute_foot_points(people.boxes[:: len(people) // MAX_POINTS + 1]).cpu()
    y_range = foot_points[:, 1].clamp(0, 0.98 * height).aminmax() if len(people) else (0.4 * height, 0.95 * height)
    y_values = torch.linspace(float(y_range[0]), float(y_range[1]), 3).repeat(3)
    positions = torch.stack([torch.linspace(0.06, 0.94, 9) * width, y_values], 1)
    heights = perspective.predict_height(positions)
    boxes = make_person_boxes(positions - heights[:, None] * torch.tensor([0, 0.5]), heights)
    label_box = {"color": PERSPECTIVE_COLOUR, "pad": 0.8}
    with open_image_figure(image) as (figure, axes):
        axes.scatter(foot_points[:, 0], foot_points[:, 1], s=3, color=COLOURS[5], linewidths=0)
        for x1, y1, x2, y2 in boxes[compute_heights(boxes) >= 4].tolist():
            axes.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, color=PERSPECTIVE_COLOUR, linewidth=1.2))
            label = f"{y2 - y1:.0f}"
            axes.text((x1 + x2) / 2, y1, label, ha="center", va="bottom", size=7, bbox=label_box, clip_on=True)
    return figure


def rendered(figure: "Figure") -> Image.Image:
    """Rasterise a figure into an RGB image."""
    from matplotlib import rc_context

    buffer = io.BytesIO()
    with rc_context(STYLE), warnings.catch_warnings():
        # Characters that the font lacks are drawn as boxes. The page's own text still shows them correctly.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format="tiff", dpi="figure")
    return Image.open(buffer).convert("RGB")


def _subsample_curve(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Keep `MAX_POINTS` points, spaced geometrically because a curve of ranked detections is coarsest at its start."""
    if len(x) <= MAX_POINTS:
        return x, y
    indices = np.unique(np.geomspace(1, len(x), MAX_POINTS).round().astype(int)) - 1
    return x[indices], y[indices]
