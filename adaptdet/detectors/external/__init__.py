"""Detectors made elsewhere: ONNX files, hub models, files of detections and Python functions."""
