"""Roots of matrices that may be singular, exactly or by rounding.

Plain Cholesky is tried first. Pivoted Cholesky runs only if some matrix of the batch needs it.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from gaussjax.linalg.arrays import (
    Square,
    Vector,
    diagonal,
    diagonal_matrix,
    eps,
    gram,
    least,
    matvec,
    symmetric_part,
)
from gaussjax.linalg.orthogonal import orthogonalize
from gaussjax.linalg.primitive import Kernel, Target, with_tangent
from gaussjax.linalg.product import matmul
from gaussjax.linalg.tangents import straightened
from gaussjax.linalg.triangular import factorize, half_lower, invert, symmetrized

# A pivot below this many roundings of its scale counts as zero.
_ZERO_PIVOT = 8
# Rounding in a Schur complement grows as its variances and the eliminated pivots shrink. Down to
# this product of their shares, it stays within what `semidefinite_root` accepts.
_MILD_CANCELLATION = 1 / 3


def semidefinite_root(matrix: Square) -> Square:
    """Some R with R R^T = A, or NaN unless A is symmetric and semidefinite to rounding."""
    return _root(matrix, triangular=False, inverse=False)[0] if matrix.size else matrix


def semidefinite_cholesky(matrix: Square) -> Square:
    """`semidefinite_root`, lower triangular."""
    return (
        _as_triangular(_root(matrix, triangular=True, inverse=False)[0]) if matrix.size else matrix
    )


def clear_rounding(schur: Square, scales: Vector, pivot_ratios: Vector) -> Square:
    """A Schur complement, moved within its rounding so that it is semidefinite.

    That rounding is relative to the joint's variances, `scales`, and may exceed the complement's
    own. `pivot_ratios` are the eliminated block's pivots over its variances.
    """
    if schur.size == 0:
        return schur
    return _clear(scales[..., None], pivot_ratios[..., None], schur)[0]


def _pivoted(matrix: Square, scales: Vector) -> tuple[Square, Square, Float[Array, "..."]]:
    """R, a G with R G R = R, and the largest error in R R^T, relative to `scales`."""
    d = matrix.shape[-1]
    stddev = jnp.sqrt(jnp.maximum(scales, jnp.finfo(matrix.dtype).tiny))
    correlation = matrix / stddev[..., None] / stddev[..., None, :]
    tolerance = _ZERO_PIVOT * eps(matrix)

    def step(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        j, columns, inverse, remaining = state
        largest = remaining.max(-1, keepdims=True)
        chosen = jax.nn.one_hot(remaining.argmax(-1), d, dtype=matrix.dtype)
        weight = jnp.where(largest > tolerance, 1 / jnp.sqrt(largest), 0)
        known = matvec(columns, chosen)
        column = weight * (matvec(correlation, chosen) - matvec(columns.mT, known))
        # Pivots near rounding would otherwise explain more variance than is left.
        bound = jnp.sqrt(jnp.maximum(remaining, 0) + tolerance)
        column = jnp.clip(column, -bound, bound)
        row = weight * (chosen - matvec(inverse.mT, known))
        columns = lax.dynamic_update_index_in_dim(columns, column, j, columns.ndim - 2)
        inverse = lax.dynamic_update_index_in_dim(inverse, row, j, inverse.ndim - 2)
        return j + 1, columns, inverse, (remaining - column**2) * (1 - chosen)

    zeros = jnp.zeros_like(correlation)
    _, columns, inverse, _ = lax.while_loop(
        lambda state: (state[0] < d) & (state[3] > tolerance).any(),
        step,
        (jnp.uint32(0), zeros, zeros, diagonal(correlation)),
    )
    error = jnp.abs(correlation - gram(columns.mT)).max((-2, -1))
    return stddev[..., None] * columns.mT, inverse / stddev[..., None, :], error


def _is_rounding(error: Array, matrix: Square) -> Bool[Array, "... 1 1"]:
    return (error <= 128 * math.sqrt(matrix.shape[-1]) * eps(matrix))[..., None, None]


def _is_definite(lower: Square, scales: Vector) -> Bool[Array, "... 1 1"]:
    return (diagonal(lower) ** 2 > _ZERO_PIVOT * eps(lower) * scales).all(-1)[..., None, None]


def _find_root(target: Target, matrix: Square, triangular: bool, inverse: bool) -> list[Array]:
    lower = factorize(target, matrix)
    is_definite = _is_definite(lower, diagonal(matrix))

    def with_pivoting(*plain: Square) -> list[Array]:
        root, pseudoinverse, error = _pivoted(symmetrized(matrix), diagonal(matrix))
        if triangular:
            root, basis = orthogonalize(target, root)
            pseudoinverse = matmul(basis, pseudoinverse)
        is_valid = _is_rounding(error, matrix)
        return [
            jnp.where(is_definite, first, jnp.where(is_valid, second, jnp.nan))
            for first, second in zip(plain, (root, pseudoinverse), strict=False)
        ]

    plain = [lower, invert(target, lower)] if inverse else [lower]
    return lax.cond(is_definite.all(), lambda *plain: list(plain), with_pivoting, *plain)


def _find_cleared(target: Target, scales: Array, pivot_ratios: Array, schur: Square) -> list[Array]:
    scales, pivot_ratios = scales[..., 0], pivot_ratios[..., 0]
    smallest = jnp.clip(least(pivot_ratios), _ZERO_PIVOT * eps(schur), 1)
    is_mild = smallest[..., None] * diagonal(schur) >= _MILD_CANCELLATION * scales
    is_mild = is_mild.all(-1)[..., None, None]

    def with_pivoting(schur: Square) -> Square:
        # Coordinates that had no variance, such as those under a mask, need no pivoting.
        filled = schur + diagonal_matrix((scales == 0).astype(schur.dtype))
        keep = is_mild | _is_definite(factorize(target, filled, symmetric=True), diagonal(filled))

        def cleared(schur: Square) -> Square:
            root, _, error = _pivoted(schur, scales + jnp.zeros_like(diagonal(schur)))
            # Small pivots amplify rounding, and understate by how much. Beyond that,
            # the joint itself was indefinite.
            is_valid = _is_rounding(error * smallest / 16, schur)
            return jnp.where(keep, schur, jnp.where(is_valid, gram(root), jnp.nan))

        return lax.cond(keep.all(), lambda schur: schur, cleared, schur)

    return [lax.cond(is_mild.all(), lambda schur: schur, with_pivoting, schur)]


_root = Kernel("root", _find_root, lambda matrix, triangular, inverse: [matrix] * (1 + inverse))
_clear = Kernel("clear_rounding", _find_cleared, lambda scales, pivot_ratios, schur: [schur])
_as_triangular = with_tangent("as_triangular", straightened)


@_root.defjvp
def _root_jvp(matrix: Square, tangent: Square, triangular: bool, inverse: bool) -> tuple:
    root, pseudoinverse = _root(matrix, triangular=triangular, inverse=True)
    moved = matmul(symmetric_part(tangent), pseudoinverse.mT)
    droot = moved - matmul(root, half_lower(matmul(pseudoinverse, moved)).mT)
    if not inverse:
        return [root], [droot]
    return [root, pseudoinverse], [droot, -matmul(pseudoinverse, matmul(droot, pseudoinverse))]


@_clear.defjvp
def _clear_jvp(scales: Array, ratios: Array, schur: Square, *tangents: Array | None) -> tuple:
    return _clear(scales, ratios, schur), [tangents[-1]]
