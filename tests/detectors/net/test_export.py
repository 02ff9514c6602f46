import json
import subprocess
import sys

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
from support import run_command

from adaptdet import InputError, load
from adaptdet.detectors.net.detector import Net
from adaptdet.detectors.net.export import export_onnx, save_for_runtime
from adaptdet.scene.region import Region
from adaptdet_runtime import Model


def assert_detections_close(boxes, scores, expected, pixel_tolerance=0.05):
    assert len(expected) > 1
    np.testing.assert_allclose(boxes, expected.boxes, atol=pixel_tolerance)
    np.testing.assert_allclose(scores, expected.scores, atol=pixel_tolerance / 25)


@pytest.mark.parametrize("net_fixture", ["net", "int8_net"])
def test_runtime_equals_detect_at_any_resolution(net_fixture, frame, tmp_path, request):
    net = request.getfixturevalue(net_fixture)
    save_for_runtime(net, tmp_path / "model.onnx")
    model = Model.load(tmp_path)
    for scale in (0.5, 1, 1.7, 3):
        image = cv2.resize(frame.numpy(), None, fx=scale, fy=scale)
        expected = net.detect(image, 0)
        boxes, scores = model.detect(image, 0)
        assert len(expected) > 1
        np.testing.assert_array_equal(boxes, expected.boxes)
        np.testing.assert_array_equal(scores, expected.scores)


@pytest.mark.parametrize("name", ["model.safetensors", "model.onnx"])
def test_int8_model_round_trips(int8_net, frame, name, tmp_path):
    int8_net.save(tmp_path / "model.safetensors")
    save_for_runtime(int8_net, tmp_path / "model.onnx")
    actual = load(tmp_path / name).detect(frame, 0)
    assert_detections_close(actual.boxes, actual.scores, int8_net.detect(frame, 0), 1e-3)


@pytest.mark.parametrize("layout", ["frame", "yolo"])
def test_export_loads_as_net(net, frame, layout, tmp_path):
    export_onnx(net, tmp_path / "net.onnx", layout=layout)
    loaded = load(tmp_path / "net.onnx")
    assert isinstance(loaded, Net) and loaded.threshold == net.threshold
    actual = loaded.detect(frame, 0)
    assert_detections_close(actual.boxes, actual.scores, net.detect(frame, 0))


def test_frame_layout_matches_detect_with_excluded_region(net, frame, tmp_path):
    unmasked = net.with_settings(zoom=1.0)
    net = unmasked.excluding(Region.read("160,0 240,0 240,180 160,180", 240, 180))
    export_onnx(net, tmp_path / "net.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    images = [frame, frame.flip(1)]
    outputs = [session.run(["boxes", "scores"], {"image": image.numpy()}) for image in images]
    assert_detections_close(*map(np.concatenate, zip(*outputs, strict=True)), net.detect(images, 0))
    assert len(net.detect(images, 0)) < len(unmasked.detect(images, 0))
    export_onnx(net.with_settings(floor=0.99), tmp_path / "net.onnx")
    empty_outputs = onnxruntime.InferenceSession(tmp_path / "net.onnx").run(None, {"image": 0 * frame.numpy()})
    assert [output.shape for output in empty_outputs] == [(0, 4), (0,)]


def test_yolo_layout_runs_in_opencv_on_crop(net, frame, tmp_path):
    net.save(tmp_path / "net.safetensors")
    run_command(
        "export", tmp_path / "net.safetensors", "--out", tmp_path / "a.onnx", "--layout", "yolo", "--size", "160x128"
    )
    graph = onnx.load(tmp_path / "a.onnx").graph
    data_types = {tensor.data_type for tensor in graph.initializer} | {graph.input[0].type.tensor_type.elem_type}
    assert data_types == {onnx.TensorProto.FLOAT, onnx.TensorProto.INT64}
    crop = frame[20:148, 40:200].contiguous()
    opencv_net = cv2.dnn.readNetFromONNX(str(tmp_path / "a.onnx"))
    opencv_net.setInput(cv2.dnn.blobFromImage(crop.numpy(), 1 / 255))
    (cells,) = opencv_net.forward()
    assert cells.shape == (5, 320)
    assert cells[4].max() == pytest.approx(float(net.with_settings(zoom=1.0).detect(crop).scores[0]), abs=1e-3)


def test_invalid_export_is_rejected_without_writing(net, tmp_path):
    cases = {
        "method=distill": (load("dpm"), None, "frame"),
        "size of its frames": (load("net"), None, "frame"),
        "aspect ratio": (net, (100, 100), "frame"),
        "multiples of 32": (net, (100, 100), "yolo"),
        "0x180": (net, (0, 180), "frame"),
        "layout must be": (net, None, "coco"),
    }
    for message, (detector, size, layout) in cases.items():
        with pytest.raises(InputError, match=message):
            export_onnx(detector, tmp_path / "net.onnx", size, layout)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["model.safetensors", "model.onnx"])
def test_corrupted_model_is_rejected(net, name, tmp_path):
    net.save(tmp_path / "model.safetensors")
    save_for_runtime(net, tmp_path / "model.onnx")
    data = bytearray((tmp_path / name).read_bytes())
    data[len(data) // 2 : len(data) // 2 + 64] = bytes(64)
    (tmp_path / name).write_bytes(data)
    for load_model in (load, Model.load) if name == "model.onnx" else (load,):
        with pytest.raises(InputError, match="damaged"):
            load_model(tmp_path / name)


def test_runtime_works_without_torch_or_numba(net, frame, tmp_path):
    save_for_runtime(net, tmp_path / "model.onnx")
    np.save(tmp_path / "frame.npy", frame.numpy())
    program = (
        "import json, sys, numpy; sys.modules.update(torch=None, numba=None, scipy=None, adaptdet=None);"
        "import adaptdet_runtime.service.supervisor; from adaptdet_runtime import Model;"
        "print(json.dumps(Model.load('.').detect(numpy.load('frame.npy')).scores.tolist()))"
    )
    stdout = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, check=True).stdout
    assert json.loads(stdout) == pytest.approx(net.detect(frame).scores.tolist(), abs=1e-4)
