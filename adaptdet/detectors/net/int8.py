"""Static int8 quantisation of a network's graph, in ONNX's QDQ form.

Every activation is a ReLU's output or a sum of two, so it is a uint8 with no zero point. The head stays in float.
"""

from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from adaptdet.detectors.net.graph import FROM_BYTES, parse_nodes
from adaptdet.parallel import map_parallel
from adaptdet_runtime.detection.model import Session

# CPUs without VNNI add pairs of products in 16 bits. With 7-bit weights that cannot overflow, so all CPUs agree.
MAX_WEIGHT = 63
RANGE_FRACTION = 0.9  # Of the largest activation measured. Clipping the few above it costs less than coarser levels.
MIN_SCALE = 1e-6

# Integer kernels are slow on 3 channels, so the stem takes each 4 pixels of a row as one pixel of 12 channels.
PIXEL_PACKING = """
    padded = Pad (pixels, stem_padding)
    packed = Reshape (padded, packed_shape)
    planes = Transpose <perm = [0, 3, 1, 2]> (packed)
    images = DequantizeLinear (planes, per_level, no_offset)
"""
PACKED_STEM_ATTRIBUTES: dict[str, Any] = {"kernel_shape": [6, 2], "strides": [4, 1], "pads": [1, 0, 1, 0]}


def calibrate_activation_scales(model: onnx.ModelProto, images: Iterable[np.ndarray]) -> np.ndarray:
    """Return the (N,) quantisation step of each activation, from (H, W, 3) uint8 `images` at the network's scale."""
    names = _list_activations(model)
    probe = onnx.ModelProto.FromString(model.SerializeToString())
    probe.graph.node.extend(helper.make_node("ReduceMax", [name], [f"{name}.peak"]) for name in names)
    probe.graph.node.append(helper.make_node("Concat", [f"{name}.peak" for name in names], ["peaks"], axis=0))
    probe.graph.output[0].CopyFrom(helper.make_tensor_value_info("peaks", onnx.TensorProto.FLOAT, None))
    session = Session(probe.SerializeToString())
    peaks = np.max([peak.ravel() for peak in map_parallel(session.run, images)], 0)
    return np.maximum(RANGE_FRACTION * peaks / 255, MIN_SCALE)


def round_weights(values: np.ndarray) -> np.ndarray:
    """Round so that each kernel keeps its sum, since adjacent pixels are correlated (Guo et al., SQuant, 2022)."""
    kernels = values.reshape(*values.shape[:2], -1) if values.ndim == 4 else values[:, None]
    fractions = kernels - np.floor(kernels)
    ranks = (-fractions).argsort(-1, kind="stable").argsort(-1)
    return (np.floor(kernels) + (ranks < np.rint(fractions.sum(-1, keepdims=True)))).reshape(values.shape)


def quantise_graph(model: onnx.ModelProto, scales: Sequence[float]) -> onnx.ModelProto:
    """Convert the result of `build_runtime_graph` to integer convolutions, given `calibrate_activation_scales`."""
    nodes = parse_nodes(PIXEL_PACKING)
    constants = _read_constants(model) | {
        "stem_padding": np.array([0, 0, 1, 0, 0, 0, 3, 0]),
        "packed_shape": np.array([0, 0, -1, 12]),
        "no_offset": np.zeros((), np.uint8),
    }
    activation_scales = dict(zip(_list_activations(model), scales, strict=True))

    def quantise_activation(name: str) -> None:
        constants[f"{name}.scale"] = np.array(activation_scales[name], np.float32)
        parameters = (f"{name}.scale", "no_offset")
        nodes.append(helper.make_node("QuantizeLinear", [name, *parameters], [f"{name}.levels"]))
        nodes.append(helper.make_node("DequantizeLinear", [f"{name}.levels", *parameters], [f"{name}.rounded"]))

    def quantise_constant(name: str, scale: np.ndarray, dtype: type) -> None:
        constants[f"{name}.levels"] = round_weights((constants.pop(name).T / scale).T).astype(dtype)
        constants[f"{name}.scale"] = scale
        constants[f"{name}.offset"] = np.zeros(len(scale), dtype)
        inputs = [f"{name}.{suffix}" for suffix in ("levels", "scale", "offset")]
        nodes.append(helper.make_node("DequantizeLinear", inputs, [name], axis=0))

    for node in model.graph.node[len(parse_nodes(FROM_BYTES)) :]:
        if node.op_type == "Conv" and node.output[0].endswith(".sum"):
            source, weight, bias = node.input
            input_scale = np.float32(activation_scales.get(source, 1 / 255))
            weight_scale = np.maximum(np.abs(constants[weight]).max((1, 2, 3)) / MAX_WEIGHT, MIN_SCALE)
            # A filter of zeros keeps its bias, which must still fit in 32 bits.
            weight_scale = np.maximum(weight_scale, np.abs(constants[bias]) / (input_scale * 2**30))
            quantise_constant(weight, weight_scale, np.int8)
            quantise_constant(bias, weight_scale * input_scale, np.int32)
            if source == "images":
                constants[f"{weight}.levels"] = _pack_stem(constants[f"{weight}.levels"])
                node = helper.make_node("Conv", node.input, node.output, **PACKED_STEM_ATTRIBUTES)
        if node.op_type == "Resize":
            activation_scales[node.output[0]] = activation_scales[node.input[0]]
        inputs = [f"{name}.rounded" if name in activation_scales else name for name in node.input]
        nodes.append(onnx.NodeProto(op_type=node.op_type, input=inputs, output=node.output, attribute=node.attribute))
        if node.output[0] in activation_scales:
            quantise_activation(node.output[0])
    initializers = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, model.graph.name, model.graph.input, model.graph.output, initializers)
    return helper.make_model(
        graph, producer_name=model.producer_name, ir_version=model.ir_version, opset_imports=model.opset_import
    )


def dequantise_graph(model: onnx.ModelProto) -> tuple[dict[str, np.ndarray], list[float] | None]:
    """Return a model's constants under their names before `quantise_graph`, and its activation scales if it has any."""
    constants = _read_constants(model)
    if "stem.weight.levels" not in constants:
        return constants, None
    constants["stem.weight.levels"] = _unpack_stem(constants["stem.weight.levels"])
    for name in [name.removesuffix(".levels") for name in constants if name.endswith(".levels")]:
        constants[name] = (constants[f"{name}.levels"].T * constants[f"{name}.scale"]).T.astype(np.float32)
    return constants, [float(constants[f"{name}.scale"]) for name in _list_activations(model)]


def _read_constants(model: onnx.ModelProto) -> dict[str, np.ndarray]:
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def _list_activations(model: onnx.ModelProto) -> list[str]:
    backbone_nodes = takewhile(lambda node: node.output[0] != "maps", model.graph.node)
    return [node.output[0] for node in backbone_nodes if node.op_type in ("Relu", "Add")]


def _pack_stem(weight: np.ndarray) -> np.ndarray:
    """Convert (N, 3, 6, 6) filters to the (N, 12, 6, 2) ones that follow PIXEL_PACKING."""
    padded = np.pad(weight, [(0, 0)] * 3 + [(0, 2)])
    return padded.reshape(-1, 3, 6, 2, 4).transpose(0, 4, 1, 2, 3).reshape(-1, 12, 6, 2)


def _unpack_stem(weight: np.ndarray) -> np.ndarray:
    return weight.reshape(-1, 4, 3, 6, 2).transpose(0, 2, 3, 4, 1).reshape(-1, 3, 6, 8)[..., :6]
