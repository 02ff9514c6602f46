import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from adaptdet.detectors.net.int8 import round_weights
from adaptdet.detectors.net.network import Block
from adaptdet_runtime.geometry import compute_iou


@pytest.mark.parametrize("gain", [0.4, 1, 1.5])
def test_int8_matches_float_under_other_illumination(net, int8_net, frame, gain):
    image = (frame * gain).clamp(max=255).byte()
    expected = net.detect(image, 0.5)
    actual = int8_net.detect(image, 0.3)
    iou, rows = compute_iou(expected.boxes[:, None], actual.boxes).max(1)
    assert len(expected) > 1 and 0.9 < iou.min() < 1
    torch.testing.assert_close(actual.scores[rows], expected.scores, atol=0.1, rtol=0)


def test_blocks_use_integer_kernels_that_cannot_saturate(int8_net, tmp_path):
    model = int8_net.build_graph()
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    operators = [node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node]
    assert operators.count("QLinearConv") == sum(isinstance(layer, Block) for layer in int8_net.network.modules())
    weights = [tensor for tensor in model.graph.initializer if tensor.data_type == onnx.TensorProto.INT8]
    assert 2 * 255 * max(int(abs(onnx.numpy_helper.to_array(tensor)).max()) for tensor in weights) < 2**15


@given(st.integers(0, 10**6))
def test_rounding_preserves_kernel_sums(seed):
    weights = np.random.default_rng(seed).uniform(-63, 63, (4, 3, 3, 3))
    errors = round_weights(weights) - weights
    assert abs(errors).max() < 1 and abs(errors.sum((2, 3))).max() <= 0.5


def test_quantisation_accepts_zero_filter_and_black_frames(net, frame):
    pruned = net.clone()
    pruned.network.merge16.conv.weight.data[0] = 0
    assert len(pruned.to_int8([frame.numpy()]).detect(frame)) == len(pruned.detect(frame))
    assert not len(net.to_int8([0 * frame.numpy()]).detect(0 * frame))
