"""Read the star models of voc-release5. Indices in those files count from 1."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adaptdet.detectors.dpm.detector import DPM
from adaptdet.detectors.dpm.model import Component
from adaptdet.features.hog import mirror_features
from adaptdet.features.pyramid import CELL
from adaptdet_runtime.errors import InputError


def import_voc(path: Path | str) -> DPM:
    """Open a star model that voc-release5 saved as a .mat file.

    Raises:
        InputError: if the model is not a mixture of mirrored star models with 8-pixel cells.
    """
    from scipy.io import loadmat

    model = loadmat(path, squeeze_me=True, struct_as_record=False)["model"]
    try:
        rules = np.atleast_1d(model.rules[int(model.start) - 1])
        labels = [_get_block_labels(model, rule) for rule in rules]
        if labels[::2] != labels[1::2] or int(model.sbin) != CELL:
            raise ValueError
        predictors = getattr(model, "bboxpred", None)
        return DPM([
            _read_component(model, rule, None if predictors is None else predictors[2 * index : 2 * index + 2])
            for index, rule in enumerate(rules[::2])
        ])  # fmt: skip
    except (AttributeError, IndexError, TypeError, ValueError, RuntimeError):
        raise InputError(f"{path} is not a voc-release5 star model with mirrored components and 8 px cells.") from None


def _read_weights(model: Any, owner: Any) -> Tensor:
    block = model.blocks[int(owner.blocklabel) - 1]
    shape = np.atleast_1d(block.shape).astype(int)
    return torch.tensor(np.reshape(block.w, shape, order="F").astype(np.float32)).squeeze()


def _get_deformation_rules(model: Any, rule: Any) -> list[Any]:
    return [model.rules[int(symbol) - 1] for symbol in np.atleast_1d(rule.rhs)]


def _get_filter(model: Any, rule: Any) -> Any:
    return np.atleast_1d(model.filters)[int(model.symbols[int(rule.rhs) - 1].filter) - 1]


def _get_block_labels(model: Any, rule: Any) -> list[int]:
    return [int(_get_filter(model, child).blocklabel) for child in _get_deformation_rules(model, rule)]


def _read_component(model: Any, rule: Any, predictors: Any) -> Component:
    filters = []
    deformation = []
    for child in _get_deformation_rules(model, rule):
        entry = _get_filter(model, child)
        costs = getattr(child, "def")
        filters.append(mirror_features(_read_weights(model, entry)) if entry.flip else _read_weights(model, entry))
        ax, bx, ay, by = _read_weights(model, costs).tolist()
        deformation.append([[ay, by], [ax, -bx if costs.flip else bx]])

    octave_biases = _read_weights(model, rule.loc)[[1, 2, 2] if model.features.extra_octave else [1, 1, 2]]
    regression = None
    if predictors is not None:
        corners = [[getattr(side, corner) for corner in ("x1", "y1", "x2", "y2")] for side in predictors]
        regression = torch.tensor(np.array(corners, np.float32))
    return Component(
        root=filters[0],
        parts=torch.stack(filters[1:]),
        anchors=torch.tensor([[int(anchor[1]), int(anchor[0])] for anchor in rule.anchor[1:]]),
        deformation=torch.tensor(deformation[1:]),
        bias=float(model.features.bias) * _read_weights(model, rule.offset) + octave_biases,
        regression=regression,
    )
