"""Fitting a DPM: from labelled images, or to what was mined from one scene."""
