"""Symmetric matrices, one file for each kind. Nothing here knows about probability."""

# `LowRank(None, factor)` and a tall `affine` give this kind, though nothing else imports it.
from gaussjax.structures import gram

__all__ = ["gram"]
