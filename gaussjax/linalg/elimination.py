"""The inverse and determinant of any square matrix, whatever the scales of its rows and columns."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from gaussjax.linalg import lanes
from gaussjax.linalg.arrays import (
    Scalar,
    Square,
    broadcast_matrices,
    diagonal,
    eye_like,
    inner,
    least,
    total,
)
from gaussjax.linalg.primitive import Kernel, Target
from gaussjax.linalg.product import Matrix, matmul
from gaussjax.linalg.schedule import avoids_library, in_lanes

# Pivoting compares rows. Within this ratio of their sizes it does so fairly.
_ROW_SPREAD = 2.0**7
# Each pass halves the exponent of what imbalance is left.
_BALANCING_PASSES = 8


def invert(matrix: Square) -> tuple[Square, Scalar, Scalar]:
    """A^-1, and the sign and log of det A."""
    inverse, sign, logdet = _inverse(matrix)
    return inverse, sign[..., 0, 0], logdet[..., 0, 0]


def amplification(sizes: Square, inverse: Square) -> Scalar:
    """The largest diagonal entry of |A^-1| |A|: a condition number that ignores all scaling."""
    return -least(-total(lax.stop_gradient(jnp.abs(inverse * sizes.mT))))


def power_of_two(x: Array) -> Array:
    """The nearest power of two, by which scaling is exact; 1 unless x is positive and finite."""
    x = jnp.where((x > 0) & jnp.isfinite(x), lax.stop_gradient(x), 1)
    return lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, 0)


def _balance(matrix: Square) -> tuple[Matrix, Matrix]:
    """A column r and a row c such that A / r / c has entries near 1 in each row and column."""
    sizes = jnp.abs(lax.stop_gradient(matrix))

    def improve(_: Array, scales: tuple[Matrix, Matrix]) -> tuple[Matrix, Matrix]:
        scaled = sizes * (1 / scales[0]) * (1 / scales[1])
        rows, columns = (scaled.max(axis, keepdims=True, initial=0) for axis in (-1, -2))
        rows, columns = (jnp.where(each > 0, jnp.sqrt(each), 1) for each in (rows, columns))
        return scales[0] * rows, scales[1] * columns

    start = jnp.ones_like(sizes[..., :1]), jnp.ones_like(sizes[..., :1, :])
    rows, columns = lax.fori_loop(0, _BALANCING_PASSES, improve, start)
    return power_of_two(rows), power_of_two(columns)


def _eliminate(target: Target, matrix: Square) -> list[Array]:
    def large(matrix: Square) -> list[Array]:
        packed, swaps, _ = jax.lax.linalg.lu(matrix)
        identity = broadcast_matrices(matrix, eye_like(matrix))[1]
        pivots = jnp.where(swaps == jnp.arange(matrix.shape[-1]), 1, -1) * diagonal(packed)
        return [jax.scipy.linalg.lu_solve((packed, swaps), identity), pivots[..., None, :]]

    if matrix.size == 0:
        inverse, pivots = matrix, matrix.sum(-2, keepdims=True)
    elif target.cpu and avoids_library(target, matrix, 8, 4):
        inverse, pivots = in_lanes(target, lanes.gauss_jordan, matrix)
    else:
        inverse, pivots = large(matrix)
    # Pivots after a zero one are NaN, but the determinant is known.
    is_singular = (pivots == 0).any(-1, keepdims=True)
    sign = jnp.where(is_singular, 0, jnp.sign(pivots).prod(-1, keepdims=True))
    logdet = jnp.where(is_singular, -jnp.inf, jnp.log(jnp.abs(pivots)).sum(-1, keepdims=True))
    return [inverse, sign, logdet]


def _invert_at_any_scale(target: Target, matrix: Square) -> list[Array]:
    if matrix.shape[-1] < 2 or matrix.size == 0:
        return _eliminate(target, matrix)

    def balanced(matrix: Square) -> list[Array]:
        rows, columns = _balance(matrix)
        matrix = matrix * (1 / rows) * (1 / columns)
        inverse, sign, logdet = _eliminate(target, matrix)
        # Balancing is not unique. A step of Newton's method mends what a poor one leaves.
        inverse = inverse + matmul(inverse, eye_like(matrix) - matmul(matrix, inverse))
        scale = jnp.round(jnp.log2(rows) + jnp.log2(columns.mT)).sum(-2, keepdims=True)
        return [inverse * (1 / columns.mT) * (1 / rows.mT), sign, logdet + scale * math.log(2)]

    sizes = total(jnp.abs(matrix))
    is_even = -least(-sizes) <= _ROW_SPREAD * least(sizes)
    return lax.cond(is_even.all(), lambda matrix: _eliminate(target, matrix), balanced, matrix)


_inverse = Kernel(
    "inverse", _invert_at_any_scale, lambda a: [a, *[a.sum((-2, -1), keepdims=True)] * 2]
)


@_inverse.defjvp
def _inverse_jvp(matrix: Square, tangent: Square) -> tuple:
    inverse, sign, logdet = _inverse(matrix)
    dinverse = -matmul(inverse, matmul(tangent, inverse))
    return [inverse, sign, logdet], [dinverse, None, inner(inverse.mT, tangent)[..., None, None]]
