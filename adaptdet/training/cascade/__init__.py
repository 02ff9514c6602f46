"""Fitting cascades: boosting, bootstrapping, calibration and layer replacement."""
