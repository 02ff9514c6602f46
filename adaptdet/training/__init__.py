"""Fitting a detector to samples, generic or from one scene."""
