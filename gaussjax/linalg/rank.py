"""Whether a triangular factor is singular to rounding. Its smallest pivot does not tell."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from gaussjax.linalg.arrays import Square, diagonal, eps, least, squared_norm
from gaussjax.linalg.triangular import invert_lower, solve_lower

# What is dependent but for this many roundings counts as dependent.
_ROUNDINGS = 32


def has_full_rank(lower: Square) -> Bool[Array, "..."]:
    """Whether the columns behind L L^T = A^T A are independent, beyond the rounding of A."""
    lower = jnp.tril(lax.stop_gradient(lower))
    unit_rows = lower / jnp.abs(lower).max(-1, keepdims=True, initial=0)
    amplification = jnp.abs(invert_lower(unit_rows)).max((-2, -1), initial=0)
    return amplification * (_ROUNDINGS * eps(lower)) < 1


def is_definite_gram(lower: Square, unit: bool = False) -> Bool[Array, "..."]:
    """Whether L L^T is definite beyond the rounding of its own entries. O(d^2).

    One step of inverse iteration, from the smallest pivot, estimates the least eigenvalue of the
    correlation matrix. Say `unit` if the entries hold the rounding of numbers near 1 instead.
    """
    lower = lax.stop_gradient(lower)
    stddev = 1 if unit else jnp.sqrt(squared_norm(lower))
    pivots = diagonal(lower) / stddev
    start = (pivots == least(pivots)[..., None]).astype(lower.dtype)[..., None]
    v = stddev * solve_lower(lower, start, transpose=True, column_major=True)[..., 0]
    w = solve_lower(lower, (stddev * v)[..., None], column_major=True)[..., 0]
    return squared_norm(w) * (_ROUNDINGS * eps(lower)) <= squared_norm(v)
