"""Structural adaptation of a deformable part model (Yan, Yang, Lei and Li)."""

from adaptdet.methods.structural.method import Structural

__all__ = ["Structural"]
