"""Boosted cascade adaptation (Ma, Sun, Ai and Sakai). This is the paper's section 3, and `adaptdet.samples` its 2."""

from adaptdet.methods.boosted.method import Boosted

__all__ = ["Boosted"]
