"""Pseudo-labelling: from the teacher's sparse observations and the student's dense detections to every frame.

The student's detections are linked into tracks, and the teacher's observations classify each track as a whole. One
confident observation thus labels a person in the frames and poses where the teacher fails, and one error does not
propagate. Nothing in this package runs a detector.
"""
