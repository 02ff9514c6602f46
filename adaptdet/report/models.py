"""Plot the weights of each built-in kind of detector."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from adaptdet.detectors.base import Detector
from adaptdet.detectors.cascade.detector import Cascade
from adaptdet.detectors.dpm.detector import DPM
from adaptdet.detectors.net.detector import Net
from adaptdet.report import plots
from adaptdet.report.sections import Plot

GLYPH_SIZE = 21  # Pixels per HOG cell
ORIENTATION_COUNT = 9


@torch.no_grad()
def plot_model(detector: Detector) -> Iterator[Plot]:
    """Plot the weights of `detector`, or of each member of an ensemble."""
    for module in detector.modules():
        if isinstance(module, DPM):
            image = _stack_horizontally([_render_hog_filter(component.root.cpu()) for component in module.components])
            yield Plot.from_figure("Root filters", "The edges that each component looks for.", plots.plot_image(image))
        elif isinstance(module, Cascade):
            lines = {"floor": list(enumerate(module.layers.floors.tolist(), 1))}
            caption = "A window is dropped at the first layer after which its sum is under the floor."
            figure = plots.value_by_step(lines, "layer", "sum of the trees")
            yield Plot.from_figure("Rejection thresholds", caption, figure)
        elif isinstance(module, Net):
            stem_weights = next(weights for weights in module.parameters() if weights.ndim == 4).cpu()
            caption = "The first layer's weights: a row for each filter."
            yield Plot.from_figure("First filters", caption, plots.heat_map(stem_weights.flatten(1)))


def _render_hog_filter(cells: Tensor) -> Tensor:
    """Render (rows, columns, 32) weights as a grey image in [0, 1], with a stroke across each positive gradient."""
    weights = cells[..., : 3 * ORIENTATION_COUNT].unflatten(-1, (3, ORIENTATION_COUNT)).sum(-2).relu()
    angles = torch.arange(ORIENTATION_COUNT)[:, None, None] * torch.pi / ORIENTATION_COUNT
    offsets = torch.arange(GLYPH_SIZE) - GLYPH_SIZE // 2
    strokes = (1 - (offsets * angles.cos() + offsets[:, None] * angles.sin()).abs()).relu()
    image = (weights[:, None, :, None] * strokes.permute(1, 2, 0)[None, :, None]).amax(-1)
    return image.reshape(len(cells) * GLYPH_SIZE, -1) / image.max().clamp(min=1e-9)


def _stack_horizontally(images: list[Tensor]) -> Tensor:
    """Join grey images in [0, 1] into one (H, W, 3) uint8 image, dark on white."""
    max_height = max(map(len, images))
    row = torch.cat([F.pad(image, (GLYPH_SIZE, GLYPH_SIZE, 0, max_height - len(image))) for image in images], 1)
    return (255 * (1 - row)).byte()[..., None].expand(-1, -1, 3)
