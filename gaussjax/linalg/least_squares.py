"""Least squares by QR, with one factorisation for every right-hand side that shares a design."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from gaussjax.linalg.arrays import (
    Matrix,
    Scalar,
    Square,
    Vector,
    eps,
    eye_like,
    gram,
    matvec,
    squared_norm,
)
from gaussjax.linalg.orthogonal import decompose
from gaussjax.linalg.triangular import invert_lower, solve_lower


class Solution(NamedTuple):
    """The x that minimises |A x - b|^2, that minimum, and L with L L^T = A^T A."""

    x: Vector
    squared_residual: Scalar
    lower: Square


def least_squares(design: Matrix, targets: Float[Array, "... n"]) -> Solution:
    """Solves for a design A of full column rank."""
    lower, basis = decompose(design.mT, regular=design.shape[-1])
    # The basis is only nearly orthonormal. This solve projects on its rows one after another,
    # as Gram-Schmidt would have, which makes the answer as accurate as Householder's.
    overlaps = jnp.tril(gram(basis), -1) + eye_like(lower)
    scores = solve_lower(overlaps, matvec(basis, targets)[..., None])
    residual = targets - matvec(basis.mT, scores[..., 0])
    return Solution(
        solve_lower(lower, scores, transpose=True)[..., 0], squared_norm(residual), lower
    )


def has_full_rank(lower: Square, rows: int | Array, squared: bool = False) -> Bool[Array, "..."]:
    """Whether the columns behind L L^T = A^T A are independent, beyond the rounding of `rows` rows.

    If A^T A itself was formed, that rounding is `squared`: L holds half as many digits.
    """
    lower = lax.stop_gradient(lower)
    unit_rows = lower / jnp.abs(lower).max(-1, keepdims=True, initial=0)
    amplification = jnp.abs(invert_lower(unit_rows)).max((-2, -1), initial=0)
    return amplification ** (2 if squared else 1) * (4 * eps(lower) * (2 + rows**0.5)) < 1
