"""The default method: distil a teacher into a small network for one camera. `Distill.adapt` is the algorithm."""

from adaptdet.methods.distill.method import Distill

__all__ = ["Distill"]
