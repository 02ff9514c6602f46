"""The captioned plots and sheets that the report and the notebook formatters share."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2
import torch
from PIL import Image
from torch import Tensor

from adaptdet.boxes import Detections
from adaptdet.detectors.base import Detector
from adaptdet.evaluation import Evaluation
from adaptdet.io.video import Video
from adaptdet.methods.base import Adaptation
from adaptdet.report import plots
from adaptdet.report.pictures import EmbeddedImage, to_data_uri

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CAPTIONS = {
    "P − I": "How the learned transform mixes the 32 channels of a HOG cell. White is no change.",
    "Training crops": "Pieces of the video as the network saw them in training. People from other frames are pasted "
    "in on purpose, recoloured and at other sizes, so that it learns more than this clip shows. Green boxes are taught "
    "as people, and yellow ones are ignored.",
    "Aligned samples": "People whose boxes were fitted to their outlines. They are the real positives.",
    "People to cut out": "People who stand clear of others. The next rows show each step of their masks.",
    "Synthetic samples": "Those people pasted onto the empty scene, as more positives.",
}
PLACEHOLDER_GREY = 200  # A perspective is drawn on this grey level if there is no image of its scene.

Series = dict[str, dict[str, list[tuple[float, float]]]]  # By x-axis title and line name, the (x, miss rate) points


class Plot(NamedTuple):
    """A rasterised figure with its title and caption."""

    title: str
    caption: str
    image: Image.Image
    image_format: str

    @classmethod
    def from_figure(cls, title: str, caption: str, figure: "Figure", image_format: str = "png") -> "Plot":
        """Rasterise `figure`. The page embeds it as `image_format`: "png", or "jpeg" for photographs."""
        return cls(title, caption, plots.rendered(figure), image_format)

    def to_embedded_image(self) -> EmbeddedImage:
        """Encode the plot for the page."""
        return EmbeddedImage(self.title, self.caption, [to_data_uri(self.image, self.image_format)])


def render_template(template: str, **values: Any) -> str:
    """Render a template of this package as HTML, with every value escaped."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("adaptdet.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(**values)


def build_method_sheets(adaptation: Adaptation) -> list[EmbeddedImage]:
    """Embed the method's non-empty sheets."""
    return [
        EmbeddedImage.from_sheet(title, CAPTIONS.get(title, ""), images)
        for title, images in adaptation.sheets.items()
        if len(images)
    ]


def build_scene_plots(detector: Detector, people: Detections, video: Video | None = None) -> Iterator[Plot]:
    """Plot the perspective and the background of a detector or an ensemble member.

    Args:
        detector: yields no plot if it has no priors.
        people: the mined boxes, whose foot points are marked.
        video: its first frame is shown behind the perspective. Default: the background image.
    """
    members = (module for module in detector.modules() if isinstance(module, Detector))
    priors = next((member.priors for member in members if member.priors), None)
    if priors is None:
        return
    background = priors.background.resize(priors.width, priors.height).image if priors.background else None
    if priors.perspective:
        image = next(iter(video)).image if video else background
        if image is None:
            image = torch.full((priors.height, priors.width, 3), PLACEHOLDER_GREY, dtype=torch.uint8)
        caption = f"The usual height of a person in pixels, give or take {priors.perspective.spread:.0%}."
        if len(people):
            caption += " Dots show where mined people stood."
        yield Plot.from_figure("Perspective", caption, plots.perspective_on(image, priors.perspective, people), "jpeg")
    if background is not None:
        caption = "The scene with nobody in it. The head of any figure that never moved is blanked."
        yield Plot.from_figure("Background", caption, plots.plot_image(background), "jpeg")


def build_method_plots(adaptation: Adaptation, video: Video | None = None) -> Iterator[Plot]:
    """Plot what the method learned: the scene priors, its matrices, and the curves in its `facts`."""
    yield from build_scene_plots(adaptation.detector, adaptation.mined, video)
    for title, matrix in adaptation.matrices.items():
        yield Plot.from_figure(title, CAPTIONS.get(title, ""), plots.heat_map(matrix))
    if loops := adaptation.facts.get("loops"):
        lines = {
            f"loop {number}: {loop['mined']:,} mined": list(enumerate(loop["objective"]))
            for number, loop in enumerate(loops, 1)
        }
        caption = "Each outer loop scans again, so only the points of one line compare."
        yield Plot.from_figure("Objective", caption, plots.value_by_step(lines, "inner loop", "objective"))
    if layers := adaptation.facts.get("layers"):
        caption = "How well each layer of the starting cascade tells this scene's people from its background."
        yield Plot.from_figure("Layers kept", caption, plots.plot_kept_layers(layers["area_under_roc"], layers["kept"]))


def build_accuracy_plots(
    evaluations: Mapping[str, Evaluation], series: Series, overlaps: Mapping[str, Tensor]
) -> Iterator[Plot]:
    """Plot what needs labels. The arguments are as in `RunReport`, and may be empty."""
    if evaluations:
        caption = "Lower is better. The legend gives the log-average over the shaded range."
        yield Plot.from_figure("Miss rate", caption, plots.plot_miss_rate_curves(evaluations))
        caption = "Higher is better. The legend gives the average precision."
        yield Plot.from_figure("Precision and recall", caption, plots.plot_precision_recall_curves(evaluations))
    for x_label, lines in series.items():
        yield Plot.from_figure(f"Miss rate by {x_label}", "", plots.value_by_step(lines, x_label))
    if any(len(values) for values in overlaps.values()):
        caption = "How well the collected samples fit the labels, which adaptation never saw."
        yield Plot.from_figure("Sample overlap", caption, plots.plot_overlap_histogram(overlaps))


def build_timing_plots(stage_seconds: Mapping[str, float]) -> Iterator[Plot]:
    """Plot the time by stage, if any was recorded."""
    if stage_seconds:
        caption = f"{sum(stage_seconds.values()):.1f} s in all, before this report was written."
        yield Plot.from_figure("Time by stage", caption, plots.plot_stage_times(stage_seconds))
