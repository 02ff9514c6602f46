"""Read an ACF detector trained with Piotr Dollár's toolbox."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from adaptdet.detectors.cascade.detector import Cascade, ScoreScale, is_valid_cascade
from adaptdet.detectors.cascade.layers import MAX_DEPTH, Layers
from adaptdet.detectors.cascade.layout import Layout
from adaptdet.features.channels import ChannelSettings, to_byte_scale
from adaptdet.kernels.channels import CHANNELS, CONTRAST_FLOOR, MIDDLE, ORIENTATIONS
from adaptdet_runtime.errors import InputError

LAYER_COUNT = 20
# ACF's sums have no scale of their own. This fraction of the largest possible sum puts its INRIA model on ours.
UNIT_FRACTION = 0.07


def import_acf(path: Path | str) -> Cascade:
    """Read the trees of an ACF `.mat` file into layers that each end with ACF's rejection threshold.

    Raises:
        InputError: if the file is missing or damaged, or uses other channels than ACF's ten standard ones.
    """
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    if not Path(path).is_file():
        raise InputError(f"The model file {path} does not exist.")
    try:
        detector = loadmat(path, simplify_cells=True)["detector"]
        options = detector["opts"]
        layout = _read_layout(options, path)
        layers = _read_layers(detector["clf"], layout, path)
        floor = float(options["cascThr"])
        is_valid = is_valid_cascade(layout, layers) and bool(layers.leaves.isfinite().all())
    except InputError:
        raise
    except (MatReadError, OSError, KeyError, ValueError, TypeError, IndexError, NotImplementedError):
        is_valid = False
    if not is_valid:
        raise InputError(f"{path} is not an ACF detector, or is damaged.")
    unit = UNIT_FRACTION * float(layers.leaves.abs().amax(1).sum())
    layers = replace(layers, floors=torch.full_like(layers.floors, floor))
    return Cascade(layout, layers, ScoreScale(floor + unit, unit))


def _read_layout(options: dict[str, Any], path: Path | str) -> Layout:
    pyramid = options["pPyramid"]
    channels = pyramid["pChns"]
    colour, gradient, histogram = (channels[name] for name in ("pColor", "pGradMag", "pGradHist"))
    checks = {
        "filters": not np.size(options.get("filters", ())),
        "pCustom": not np.size(channels["pCustom"]),
        "pPyramid.smooth": pyramid["smooth"] == 1,
        "pColor": colour["enabled"] and colour["colorSpace"] == "luv" and colour["smooth"] in (0, 1),
        "pGradMag": gradient["enabled"]
        and not (gradient["colorChn"] or gradient["full"])
        and gradient["normRad"] >= 1
        and np.isclose(gradient["normConst"], CONTRAST_FLOOR),
        "pGradHist": histogram["enabled"]
        and histogram["nOrients"] == ORIENTATIONS
        and not (histogram["softBin"] or histogram["useHog"]),
    }
    for name, is_supported in checks.items():
        if not is_supported:
            raise InputError(f"{path} cannot be imported: its {name} is not that of ACF's ten standard channels.")
    cell = int(channels["shrink"])
    height, width = map(float, options["modelDs"])
    rows, columns = (int(side) // cell for side in options["modelDsPad"])
    settings = ChannelSettings(cell, bool(colour["smooth"]), int(gradient["normRad"]), granule_sizes=1)
    return Layout(rows, columns, height, width / height, settings)


def _read_layers(trees: dict[str, Any], layout: Layout, path: Path | str) -> Layers:
    depth = int(np.max(trees["depth"]))
    if depth > MAX_DEPTH:
        raise InputError(f"{path} cannot be imported: its trees are {depth} deep, and the limit is {MAX_DEPTH}.")
    features, thresholds, children, outputs = (
        torch.from_numpy(np.atleast_2d(trees[name].T).astype(np.float64)) for name in ("fids", "thrs", "child", "hs")
    )
    # Complete each tree level by level. A leaf that comes early replaces both of its children.
    levels = [torch.zeros(len(features), 1, dtype=torch.int64)]
    for _ in range(depth):
        # MATLAB's 1-based index of the left child is the 0-based index of the right one.
        right = children.take_along_dim(levels[-1], 1).long()
        if not 0 <= right.min() <= right.max() < children.shape[1]:
            raise IndexError
        pair = torch.stack([right - 1, right], 2)
        levels.append(pair.where(right[..., None] > 0, levels[-1][..., None]).flatten(1))
    nodes = torch.cat(levels[:-1], 1)
    channel, column, row = torch.unravel_index(
        features.gather(1, nodes).long(), (CHANNELS, layout.columns, layout.rows)
    )
    first = layout.get_granule_index(channel, row, column)
    cuts = to_byte_scale(thresholds.gather(1, nodes), channel).floor().clamp(-1, 255) - MIDDLE
    return Layers.from_trees(
        first, torch.full_like(first, layout.grey), cuts, outputs.gather(1, levels[-1]), LAYER_COUNT
    )
