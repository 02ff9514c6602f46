"""Third-party ONNX models give the boxes that their own libraries give."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

from adaptdet import InputError, export_onnx, load, open_video
from adaptdet.detectors.ensemble import Ensemble
from adaptdet.detectors.external.layouts import PIXEL_FORMATS
from adaptdet.io.images import read_image
from adaptdet_runtime.geometry import compute_iou

FRAME = torch.zeros(96, 128, 3, dtype=torch.uint8)  # The models' input is 64x64.
CELL_COUNT = 84
YOLO_PERSON_BOXES = torch.tensor([[32.0, 16, 64, 80]])
DETR_PERSON_BOXES = torch.tensor([[32.0, 24, 64, 72]])
NORMALISED_BOXES = [[0.375, 0.5, 0.25, 0.5], [0.8, 0.5, 0.2, 0.5]]  # That person, and an object of another class


def write_constant_model(path, outputs, input_shape=(1, 3, 64, 64), **metadata):
    arrays = {name: np.float32(value)[None] for name, value in outputs.items()}
    nodes = [
        helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array)) for name, array in arrays.items()
    ]
    input_info = helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, input_shape)
    output_infos = [
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, array.shape) for name, array in arrays.items()
    ]
    graph = helper.make_graph(nodes, "constant", [input_info], output_infos)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    helper.set_model_props(model, metadata)
    onnx.save(model, path)
    return path


def make_yolo_outputs(layout):
    if layout == "end to end":
        return {"output": [[16, 8, 32, 40, 0.8, 0], [40, 8, 56, 40, 0.9, 2]]}
    rows = np.zeros((3 * CELL_COUNT if layout == "yolov5" else CELL_COUNT, 7))
    if layout == "yolox":
        rows[64 + 4 + 1] = 0.5, 0.5, 0, np.log(2), 1, 0.8, 0  # Stride 16, row 1, column 1
        return {"output": rows}
    rows[5] = 24, 24, 16, 32, 1, 0.8, 0
    rows[9] = 48, 24, 16, 32, 1, 0, 0.9
    return {"output": rows if layout == "yolov5" else np.delete(rows, 4, 1).T}


def make_logits(class_count, person_class):
    return 20 * (np.eye(class_count)[[person_class, person_class + 2]] - 0.5)


DETR_OUTPUTS = {
    "ultralytics": {"output0": [[*NORMALISED_BOXES[0], 0.9, 0], [*NORMALISED_BOXES[1], 0.9, 2]]},
    "huggingface detr": {"logits": make_logits(92, 1), "pred_boxes": NORMALISED_BOXES},
    "huggingface rt-detr": {"logits": make_logits(80, 0), "pred_boxes": NORMALISED_BOXES},
    "rf-detr": {"dets": NORMALISED_BOXES, "labels": make_logits(91, 1)},
    "d-fine": {"labels": [0, 2], "boxes": [[16, 16, 32, 48], [44, 16, 60, 48]], "scores": [0.9, 0.9]},
}


@pytest.mark.parametrize("layout", ["yolox", "yolov5", "yolov8", "end to end"])
def test_yolo_layout_decodes_only_person(layout, tmp_path):
    detections = load(write_constant_model(tmp_path / "m.onnx", make_yolo_outputs(layout)), seen_height=0).detect(FRAME)
    torch.testing.assert_close((detections.boxes, detections.scores), (YOLO_PERSON_BOXES, torch.ones(1)))


@pytest.mark.parametrize("family", DETR_OUTPUTS)
def test_detr_layout_decodes_only_person(family, tmp_path):
    metadata = {"head": "RTDETRDecoder", "names": "{0: 'person', 1: 'bicycle', 2: 'car'}"}
    path = write_constant_model(
        tmp_path / "m.onnx", DETR_OUTPUTS[family], **metadata if family == "ultralytics" else {}
    )
    torch.testing.assert_close(load(path, seen_height=0).detect(FRAME).boxes, DETR_PERSON_BOXES)


def test_unknown_layout_and_invalid_file_are_rejected(tmp_path):
    path = write_constant_model(tmp_path / "m.onnx", {"output": np.zeros(1000)})
    with pytest.raises(InputError, match="no YOLO or DETR layout"):
        load(path)
    path.write_text("not a model")
    with pytest.raises(InputError, match="not an ONNX model"):
        load(path)


def test_metadata_sets_class_names_and_input_size(tmp_path):
    cells = np.zeros((7, CELL_COUNT))
    cells[:, 0] = 48, 32, 16, 24, 0.9, 0, 0
    cells[:, 1] = 24, 32, 16, 24, 0, 0, 0.9

    def load_with_names(names):
        shape = 1, 3, "height", "width"
        path = write_constant_model(tmp_path / "m.onnx", {"output0": cells}, shape, names=names, imgsz="[64, 64]")
        return load(path, seen_height=0)

    detections = load_with_names("{0: 'bus', 1: 'car', 2: 'person'}").detect(FRAME)
    torch.testing.assert_close(detections.boxes, DETR_PERSON_BOXES)
    with pytest.raises(InputError, match="no class named person"):
        load_with_names("{0: 'bus', 1: 'car', 2: 'van'}")


def test_saved_model_resolves_and_verifies_its_onnx_file(tmp_path):
    (tmp_path / "old").mkdir()
    onnx_path = write_constant_model(tmp_path / "old/m.onnx", make_yolo_outputs("yolox"))
    model_path = tmp_path / "model.safetensors"
    ensemble = Ensemble(load("net"), load(onnx_path, seen_height=0))
    ensemble.save(model_path)
    onnx_path = onnx_path.rename(tmp_path / "m.onnx")
    expected = ensemble.detect(FRAME, -1).boxes
    assert len(expected)
    torch.testing.assert_close(load(model_path).detect(FRAME, -1).boxes, expected)
    assert load(model_path, min_height=70).first.settings.min_height == 70
    write_constant_model(onnx_path, make_yolo_outputs("yolov8"))
    with pytest.raises(InputError, match="has changed"):
        load(model_path)
    onnx_path.unlink()
    with pytest.raises(InputError, match="is missing"):
        load(model_path)


@pytest.mark.parametrize("format_name", ["rgb", "imagenet"])
def test_pixel_format_is_inferred_from_probe_image(data, format_name, tmp_path):
    """A 1x1 convolution in front of YOLOX converts that format to the BGR bytes that it was trained on."""
    original_path = data / "models/yolox_nano.onnx"
    model = onnx.load(original_path)
    pixel_format = PIXEL_FORMATS[format_name]
    original_input = model.graph.input[0].name
    model.graph.input[0].name = "normalised"
    weight = (np.eye(3) * pixel_format.std)[::-1, :, None, None]
    bias = (np.zeros(3) + pixel_format.mean)[::-1]
    model.graph.initializer.append(numpy_helper.from_array(np.float32(weight), "weight"))
    model.graph.initializer.append(numpy_helper.from_array(np.float32(bias), "bias"))
    model.graph.node.insert(0, helper.make_node("Conv", ["normalised", "weight", "bias"], [original_input]))
    onnx.save(model, tmp_path / "m.onnx")
    ((_, image),) = open_video(data / "scenes/TUD-Stadtmitte").select([60])
    actual, expected = (load(path, seen_height=0).detect(image) for path in (tmp_path / "m.onnx", original_path))
    assert len(expected) > 3
    torch.testing.assert_close(actual.boxes, expected.boxes, atol=0.1, rtol=0)


def test_export_of_format_1_network_loads_with_same_boxes(request, tmp_path):
    directory = request.config.rootpath / "tests/released"
    net = load(directory / "net-1.safetensors")
    image = read_image(directory / "frame.png")
    export_onnx(net, tmp_path / "net.onnx")
    expected = net.detect(image)
    actual = load(tmp_path / "net.onnx").detect(image)
    assert len(actual) == len(expected) > 0
    assert compute_iou(actual.boxes, expected.boxes).min() > 0.95
