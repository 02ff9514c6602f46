"""Frames in; labels in and out; model files; data sets."""
