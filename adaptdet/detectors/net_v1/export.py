"""Format 1's network as one ONNX graph, with its background, priors and NMS."""

import warnings
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from adaptdet.detectors.net_v1.detector import NetV1
from adaptdet.kernels.dispatch import without_kernels
from adaptdet_runtime.errors import InputError


class _EndToEndDetector(nn.Module):
    def __init__(self, net: NetV1, image: Tensor) -> None:
        super().__init__()
        self.net = net
        self.priors = net.camera.get_priors(image)
        self.background = net.get_background(image, self.priors)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        return self.net.postprocess_tensors(
            *self.net.find_peaks(image, self.priors, self.background), image, self.priors
        )


def _translate_median(values: Any, dim: int, keepdim: bool = False) -> Any:
    """Express `torch.median` in ONNX, which has no such operator."""
    op = import_module("onnxscript").opset18
    lower_half, indices = op.TopK(values, op.Constant(value_ints=[(values.shape[dim] + 1) // 2]), axis=dim, largest=0)
    last = op.Constant(value_ints=[-1]) if keepdim else op.Constant(value_int=-1)
    return op.Gather(lower_half, last, axis=dim), op.Gather(indices, last, axis=dim)


def build_end_to_end_graph(net: NetV1, width: int, height: int, output_names: list[str]) -> onnx.ModelProto:
    """Build the graph from a (height, width, 3) uint8 `image` to boxes and scores, under the two `output_names`.

    Raises:
        InputError: if onnxscript is not installed.
    """
    if not find_spec("onnxscript"):
        raise InputError(
            "Exporting a model of format 1 needs onnxscript. Install it with: pip install 'adaptdet[onnx]'"
        )
    net = net.clone().to("cpu")
    image = torch.zeros(height, width, 3, dtype=torch.uint8)
    if net.priors and net.priors.background:
        image = net.priors.background.resize(width, height).image
    with torch.no_grad(), without_kernels(), warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            _EndToEndDetector(net.for_image(image), image).eval(),
            (image,),
            input_names=["image"],
            output_names=output_names,
            opset_version=18,
            verbose=False,
            custom_translation_table={torch.ops.aten.median.dim: _translate_median},
        )
    assert program is not None
    return program.model_proto
