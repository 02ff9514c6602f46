"""The student: a small single-scale convolutional detector, with its ONNX export and int8 quantisation."""
