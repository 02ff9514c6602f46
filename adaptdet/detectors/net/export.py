"""Write a network as an ONNX file: for `watch`, for tools that take YOLOv8 models, or from a frame to its boxes."""

import json
from pathlib import Path

import onnx
from onnx import helper

from adaptdet.detectors.base import Detector
from adaptdet.detectors.net.detector import Net
from adaptdet.detectors.net.frame_graph import append_region_filter, build_frame_graph
from adaptdet.detectors.net.graph import build_yolo_graph
from adaptdet.detectors.net_v1.detector import NetV1
from adaptdet.detectors.net_v1.export import build_end_to_end_graph
from adaptdet_runtime.detection.model import (
    ALIGNMENT,
    METADATA_KEY,
    Decoding,
    align_side,
    embed_checksum,
    serialise_metadata,
)
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.files import write_atomically
from adaptdet_runtime.video.images import MAX_FRAME_PIXELS

LAYOUTS = ("frame", "yolo")
GENERIC_YOLO_SIDE = 320  # For a network that is not adapted to a camera


def export_onnx(
    detector: Detector, path: Path | str, size: tuple[int, int] | None = None, layout: str = "frame"
) -> None:
    """Write a network for other tools.

    Args:
        detector: a network. One of model format 1 has only the "frame" layout.
        path: the file to write.
        size: the (width, height) of the graph's input.
        layout: "frame" takes `image`, an (H, W, 3) uint8 RGB frame of the model's camera by default, and gives `boxes`
            and `scores`, best first. "yolo" has YOLOv8's input and output, by default at the network's own scale.

    Raises:
        InputError: if `detector` is not a network, `layout` is unknown, or `size` is missing or does not fit.
    """
    if layout not in LAYOUTS:
        raise InputError(f"layout must be {' or '.join(LAYOUTS)}, but is {layout!r}.")
    if size and not (min(size) >= 1 and size[0] * size[1] <= MAX_FRAME_PIXELS):
        raise InputError(f"size must have from 1 to {MAX_FRAME_PIXELS:,} pixels, but is {size[0]}x{size[1]}.")
    if isinstance(detector, Net) and layout == "yolo":
        model = _build_yolo_layout(detector, size)
    elif isinstance(detector, Net | NetV1) and layout == "frame":
        model = _build_frame_layout(detector, size)
    else:
        raise InputError(f"Only a network can be exported, and this is a {detector.kind}. Adapt with method=distill.")
    _write_model(model, detector, layout, path)


def save_for_runtime(net: Net, path: Path | str) -> None:
    """Write a run directory's model.onnx."""
    _write_model(net.build_graph(), net, "run", path)


def _get_camera_size(net: Detector) -> tuple[int, int] | None:
    return net.camera.size or ((net.priors.width, net.priors.height) if net.priors else None)


def _build_yolo_layout(net: Net, size: tuple[int, int] | None) -> onnx.ModelProto:
    if not size:
        camera_size = _get_camera_size(net)
        side = (
            align_side(max(net.make_decoding().compute_input_size(*camera_size))) if camera_size else GENERIC_YOLO_SIDE
        )
        size = (side, side)
    if any(side % ALIGNMENT for side in size):
        raise InputError(f"layout=yolo needs a size in multiples of {ALIGNMENT}, but it is {size[0]}x{size[1]}.")
    return build_yolo_graph(net.network, size)


def _build_frame_layout(net: Net | NetV1, size: tuple[int, int] | None) -> onnx.ModelProto:
    camera_size = _get_camera_size(net)
    size = size or camera_size
    if not size:
        raise InputError("This network is not adapted to a camera, so give the size of its frames, as in 1280x720.")
    width, height = size
    if camera_size and abs(width * camera_size[1] / (height * camera_size[0]) - 1) >= 0.02:
        raise InputError(
            f"size={width}x{height} does not have the aspect ratio of the camera's {camera_size[0]}x{camera_size[1]}."
        )
    output_names = ["all_boxes", "all_scores"] if net.region else ["boxes", "scores"]
    if isinstance(net, NetV1):
        model = build_end_to_end_graph(net, width, height, output_names)
    else:
        model = build_frame_graph(net, width, height, output_names)
    if net.region:
        append_region_filter(model, net.region, width, height)
    return model


def _write_model(model: onnx.ModelProto, net: Detector, layout: str, path: Path | str) -> None:
    decoding = net.make_decoding() if isinstance(net, Net) else Decoding(threshold=net.threshold)
    description = serialise_metadata(decoding, net.camera.region, net.camera.view, net.camera.light)
    description |= {"layout": layout, "probabilities": net.probabilities}
    metadata = {"threshold": str(net.threshold), METADATA_KEY: json.dumps(description)}
    if layout == "yolo":  # Ultralytics' loader reads these.
        metadata |= {"task": "detect", "names": "{0: 'person'}", "stride": str(ALIGNMENT), "batch": "1"}
        metadata["imgsz"] = str([side.dim_value for side in model.graph.input[0].type.tensor_type.shape.dim[2:]])
    helper.set_model_props(model, metadata)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(embed_checksum(model.SerializeToString()))
