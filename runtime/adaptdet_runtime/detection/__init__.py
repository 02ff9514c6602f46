"""Person detection with an adapted network in ONNX Runtime, and checks of the camera view."""
