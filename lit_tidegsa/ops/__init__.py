"""Tensor functions. They need torch alone."""

from lit_tidegsa.ops.rules import delta2, oja2

__all__ = ["delta2", "oja2"]
