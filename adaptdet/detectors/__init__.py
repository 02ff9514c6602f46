"""Detectors turn frames into boxes."""
