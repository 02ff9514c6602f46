"""Rebuild a network from an ONNX file that adaptdet wrote, so that it runs exactly as its model file does."""

import json
from pathlib import Path

import torch

from adaptdet.detectors.net.detector import SIZE_TOLERANCE, Net, NetSettings
from adaptdet.detectors.net.network import STAGE_INPUT_LAYERS, Block, Head, StudentNetwork
from adaptdet.scene.camera import Camera
from adaptdet.scene.region import Region
from adaptdet_runtime.detection.model import CHECKSUM_BLANK, METADATA_KEY, parse_metadata, verify_checksum


def import_onnx(path: Path) -> Net | None:
    """Return the network in an ONNX file, or None if the file does not hold a `StudentNetwork`.

    Raises:
        InputError: if the file does not match its checksum.
    """
    data = path.read_bytes()
    if METADATA_KEY.encode() not in data[-1_000_000:]:
        return None
    import onnx
    from google.protobuf.message import DecodeError

    from adaptdet.detectors.net.int8 import dequantise_graph

    try:
        model = onnx.load_from_string(data)
    except DecodeError:
        return None
    metadata = json.loads({entry.key: entry.value for entry in model.metadata_props}.get(METADATA_KEY, "{}"))
    if not metadata.get("probabilities"):
        return None
    verify_checksum(data, metadata.get("sha256", CHECKSUM_BLANK), path)
    arrays, scales = dequantise_graph(model)
    network = _build_network({name: torch.tensor(array) for name, array in arrays.items()})
    decoding, region, view, light = parse_metadata(metadata)
    settings = NetSettings(
        min_height=round(decoding.min_size / SIZE_TOLERANCE, 6),
        max_height=decoding.max_height,
        floor=decoding.floor,
        threshold=decoding.threshold,
        overlap=decoding.max_iou,
        vote_overlap=decoding.vote_iou,
        soft_overlap=decoding.soft_iou,
        zoom=decoding.zoom,
    )
    tensor_region = Region(region.mask, region.tied) if region else None
    camera = Camera(decoding.frame_size, decoding.frame_size is not None, region=tensor_region, view=view, light=light)
    return Net(network, settings, scales).with_camera(camera)


@torch.no_grad()
def _build_network(tensors: dict[str, torch.Tensor]) -> StudentNetwork:
    """Return a network whose `fold_parameters` are these weights and biases."""
    network = StudentNetwork.from_seed(0, tuple(len(tensors[f"{name}.bias"]) for name in STAGE_INPUT_LAYERS))
    for name, layer in network.named_modules():
        if isinstance(layer, Block):
            layer.norm.get_buffer("running_var").sub_(layer.norm.eps)
            layer.conv.weight.copy_(tensors[f"{name}.weight"])
            layer.norm.bias.copy_(tensors[f"{name}.bias"])
        elif isinstance(layer, Head):
            layer.weight.copy_(tensors[f"{name}.weight"])
            layer.get_parameter("bias").copy_(tensors[f"{name}.bias"])
    return network
