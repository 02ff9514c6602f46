"""The network as an ONNX graph with YOLOv8's output. Building it takes milliseconds."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper, parser
from torch import nn

from adaptdet.detectors.net.network import BASE_DISTANCE, MAX_LOG_DISTANCE, STRIDE, Block, StudentNetwork

OPSET = 18
IR_VERSION = 8

# `decode_maps`, with the boxes as centres and sizes. `grid` is (1, 4, h, w): the centres of the cells, and zeros.
DECODING = """
    distance_maps, logits = Split <axis = 1> (maps, box_and_score)
    bounded = Min (distance_maps, max_log_distance)
    distances = Exp (bounded)
    offsets_and_sizes = Conv (distances, to_centres)
    cell_boxes = Add (offsets_and_sizes, grid)
    probabilities = Sigmoid (logits)
    cells = Concat <axis = 1> (cell_boxes, probabilities)
    output0 = Reshape (cells, flattened)
"""
DYNAMIC_GRID = """
    column_count = Shape <start = 3> (maps)
    row_count = Shape <start = 2, end = 3> (maps)
    x_grid = Slice (columns, zero, column_count, three)
    y_grid = Slice (rows, zero, row_count, two)
    grid = Add (x_grid, y_grid)
"""
FROM_BYTES = """
    planes = Transpose <perm = [0, 3, 1, 2]> (pixels)
    images = DequantizeLinear (planes, per_level)
"""
MAX_CELLS_PER_SIDE = 2048


@dataclass(frozen=True)
class _SymbolicTensor:
    """The name of a tensor in a graph under construction, with that graph's nodes."""

    name: str
    nodes: list[onnx.NodeProto]

    def append_node(self, operator: str, output_name: str, *other_inputs: str, **attributes: Any) -> "_SymbolicTensor":
        self.nodes.append(helper.make_node(operator, [self.name, *other_inputs], [output_name], **attributes))
        return _SymbolicTensor(output_name, self.nodes)

    def __add__(self, other: "_SymbolicTensor") -> "_SymbolicTensor":
        return self.append_node("Add", f"{self.name}+{other.name}", other.name)


def parse_nodes(text: str) -> list[onnx.NodeProto]:
    """Parse nodes in ONNX's textual form."""
    return list(parser.parse_graph(f"part () => () {{ {text} }}").node)


@torch.no_grad()
def build_network_nodes(
    network: StudentNetwork, size: tuple[int, int] | None
) -> tuple[list[onnx.NodeProto], dict[str, Any]]:
    """Return the nodes and constants that lead from `images` to `output0`, for one (width, height) or for any size."""
    layer_names = {layer: name for name, layer in network.named_modules()}
    constants: dict[str, Any] = {}

    def append_layer(layer: Any, tensor: _SymbolicTensor) -> _SymbolicTensor:
        if isinstance(layer, nn.Sequential):
            return reduce(lambda features, child: append_layer(child, features), layer, tensor)
        if isinstance(layer, nn.Upsample):
            modes = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            return tensor.append_node("Resize", f"{tensor.name}.doubled", "", "doubled", **modes)
        name = layer_names[layer]
        parameter_names = (f"{name}.weight", f"{name}.bias")
        constants.update(zip(parameter_names, (value.cpu().numpy() for value in layer.fold_parameters()), strict=True))
        conv = layer.conv if isinstance(layer, Block) else layer
        attributes = {"kernel_shape": conv.kernel_size, "strides": conv.stride, "pads": conv.padding * 2}
        if isinstance(layer, Block):
            return tensor.append_node("Conv", f"{name}.sum", *parameter_names, **attributes).append_node("Relu", name)
        return tensor.append_node("Conv", "maps", *parameter_names, **attributes)

    nodes = network.apply_layers(_SymbolicTensor("images", []), append_layer).nodes
    to_centres = BASE_DISTANCE * np.array([[-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5], [1, 0, 1, 0], [0, 1, 0, 1]])
    axis_grids = (np.arange(MAX_CELLS_PER_SIDE) + 0.5) * STRIDE * np.eye(4)[:2, :, None]
    columns = axis_grids[0][None, :, None]
    rows = axis_grids[1][None, :, :, None]
    constants |= {
        "doubled": [1.0, 1, 2, 2],
        "box_and_score": [4, 1],
        "max_log_distance": MAX_LOG_DISTANCE,
        "to_centres": to_centres[..., None, None],
        "flattened": [0, 5, -1],
    }
    if size:
        constants["grid"] = columns[..., : size[0] // STRIDE] + rows[:, :, : size[1] // STRIDE]
    else:
        constants |= {"columns": columns, "rows": rows, "zero": [0], "two": [2], "three": [3]}
    return nodes + parse_nodes(DECODING if size else DYNAMIC_GRID + DECODING), constants


def assemble_model(nodes: list[onnx.NodeProto], constants: dict[str, Any], signature: str) -> onnx.ModelProto:
    """Build a model with float32 and int64 `constants`. `signature` is its inputs and outputs, in ONNX's text form."""
    interface = parser.parse_graph(f"adaptdet {signature} {{ }}")
    arrays = {name: np.asarray(value) for name, value in constants.items()}
    initializers = [
        numpy_helper.from_array(array.astype(np.float32 if array.dtype.kind == "f" else np.int64, order="C"), name)
        for name, array in arrays.items()
    ]
    graph = helper.make_graph(nodes, "adaptdet", interface.input, interface.output, initializers)
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(graph, producer_name="adaptdet", ir_version=IR_VERSION, opset_imports=opsets)


def build_yolo_graph(network: StudentNetwork, size: tuple[int, int]) -> onnx.ModelProto:
    """Build the graph from (1, 3, H, W) RGB between 0 and 1, with sides divisible by 32, to (1, 5, cells)."""
    cell_count = size[0] * size[1] // STRIDE**2
    signature = f"(float[1, 3, {size[1]}, {size[0]}] images) => (float[1, 5, {cell_count}] output0)"
    return assemble_model(*build_network_nodes(network, size), signature)


def build_runtime_graph(network: StudentNetwork) -> onnx.ModelProto:
    """Build the graph from (B, H, W, 3) uint8 of any size, which spares the runtime a conversion, to (B, 5, cells)."""
    nodes, constants = build_network_nodes(network, None)
    signature = "(uint8[batch, height, width, 3] pixels) => (float[batch, 5, cells] output0)"
    return assemble_model(parse_nodes(FROM_BYTES) + nodes, constants | {"per_level": 1 / 255}, signature)
