"""Cholesky factors, triangular solves and triangular inverses, with their derivatives."""

import functools
import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from gaussjax.linalg import lanes
from gaussjax.linalg.arrays import (
    Matrix,
    Square,
    diagonal,
    eye_like,
    matmul,
    outer,
    symmetric_part,
)
from gaussjax.linalg.primitive import Kernel, Target
from gaussjax.linalg.schedule import batch_size, in_lanes, in_library, suits_lanes

# Relative to sqrt(A[i, i] A[j, j]). It admits products rounded as a GPU rounds them by default.
_ASYMMETRY = 2.0**-10


def cholesky(matrix: Square) -> Square:
    """Lower L with L L^T = A, holding NaN unless A is symmetric and positive definite."""
    return _cholesky(matrix)[0] if matrix.size else matrix


def solve_lower(lower: Square, columns: Matrix, transpose: bool = False) -> Matrix:
    """L^-1 B, or L^-T B."""
    if lower.size == 0 or columns.size == 0:
        return matmul(lower, columns)
    return _solve(lower, columns, transpose=transpose)[0]


def invert_lower(lower: Square) -> Square:
    """L^-1."""
    return _invert(lower)[0] if lower.size else lower


def symmetric_entries(a: Array, mirror: Array, scales: Array) -> Bool[Array, "..."]:
    """Where entries equal their mirror images to rounding, given sqrt(|A[i, i] A[j, j]|)."""
    return jnp.abs(a - mirror) <= _ASYMMETRY * jnp.maximum(scales, jnp.abs(a))


def entry_scales(matrix: Square) -> Square:
    """sqrt(|A[i, i] A[j, j]|), which bounds entry (i, j) of a semidefinite matrix."""
    roots = jnp.sqrt(jnp.abs(diagonal(matrix)))
    return outer(roots, roots)


def symmetrized(matrix: Square) -> Square:
    """The symmetric part, with NaN at entries that are asymmetric beyond rounding."""
    is_symmetric = symmetric_entries(matrix, matrix.mT, entry_scales(matrix))
    return jnp.where(is_symmetric, symmetric_part(matrix), jnp.nan)


def half_lower(x: Square) -> Square:
    """The lower triangular Y with Y + Y^T = X, for symmetric X."""
    return x * (jnp.tri(x.shape[-1], dtype=x.dtype) - eye_like(x) / 2)


def cholesky_tangent(lower: Square, tangent: Square) -> Square:
    """The change in L that a symmetric change in L L^T causes."""
    inverse = invert_lower(lower)
    return matmul(lower, half_lower(matmul(inverse, matmul(tangent, inverse.mT))))


def unrolls(target: Target, matrix: Matrix) -> bool:
    """Whether a routine in lanes should be straight-line code."""
    return not target.cpu or matrix.shape[-2] <= 4


def factorize(target: Target, matrix: Square) -> Square:
    """The implementation of `cholesky`."""

    def small(matrix: lanes.Lanes) -> list[Array]:
        roots = jnp.sqrt(jnp.abs(jnp.stack([matrix[j, j] for j in range(len(matrix))])))
        mirror = matrix.swapaxes(0, 1)
        is_symmetric = symmetric_entries(matrix, mirror, roots[:, None] * roots)
        symmetric = jnp.where(is_symmetric, (matrix + mirror) / 2, jnp.nan)
        return [lanes.cholesky(symmetric, unroll)]

    def large(matrix: Square) -> list[Array]:
        # LAPACK reads columns, so the transpose of a symmetric matrix needs no copy.
        return [lax.linalg.cholesky(symmetrized(matrix).mT, symmetrize_input=False)]

    unroll = unrolls(target, matrix)
    if suits_lanes(target, matrix, 16, 8):
        return in_lanes(target, small, matrix)[0]
    return in_library(target, large, matrix)[0]


def _substitute(target: Target, lower: Square, columns: Matrix, transpose: bool) -> Matrix:
    def small(lower: lanes.Lanes, columns: lanes.Lanes) -> list[Array]:
        return [lanes.solve(lower, columns, transpose, unroll)]

    def large(lower: Square, columns: Matrix) -> list[Array]:
        # Solving the transposed system hands LAPACK our rows as its columns, with no copy.
        solve = functools.partial(lax.linalg.triangular_solve, left_side=False, lower=False)
        return [solve(lower.mT, columns.mT, transpose_a=transpose).mT]

    unroll = unrolls(target, lower)
    if suits_lanes(target, lower, 16, 8):
        return in_lanes(target, small, lower, columns)[0]
    return in_library(target, large, lower, columns)[0]


def invert(target: Target, lower: Square) -> Square:
    """The implementation of `invert_lower`."""
    return _substitute(target, lower, eye_like(lower) + jnp.zeros_like(lower), False)


def _solve_by_shape(target: Target, lower: Square, columns: Matrix, transpose: bool) -> list[Array]:
    d, width = columns.shape[-2:]
    sharing = batch_size(columns) // batch_size(lower)
    if sharing == 1:
        return [_substitute(target, lower, columns, transpose)]
    if sharing * width >= d / 2 or target.partitioned:
        inverse = invert(target, lower)
        return [matmul(inverse.mT if transpose else inverse, columns)]
    # Too few to repay an inverse: right-hand sides that share a factor become its columns.
    shared = [axis for axis in range(lower.ndim - 2) if lower.shape[axis] < columns.shape[axis]]
    ends = range(-len(shared), 0)
    moved = jnp.moveaxis(columns, shared, ends)
    folded = moved.reshape(*lower.shape[:-1], width * math.prod(moved.shape[-len(shared) :]))
    solved = _substitute(target, lower, folded, transpose)
    return [jnp.moveaxis(solved.reshape(moved.shape), ends, shared)]


_cholesky = Kernel("cholesky", lambda target, a: [factorize(target, a)], lambda a: [a])
_invert = Kernel("invert_lower", lambda target, a: [invert(target, a)], lambda a: [a])
_solve = Kernel("solve_lower", _solve_by_shape, lambda lower, columns, transpose: [columns])


@_cholesky.defjvp
def _cholesky_jvp(matrix: Square, tangent: Square) -> tuple[list[Array], list[Array]]:
    lower = cholesky(matrix)
    return [lower], [cholesky_tangent(lower, symmetric_part(tangent))]


@_invert.defjvp
def _invert_jvp(lower: Square, tangent: Square) -> tuple[list[Array], list[Array]]:
    inverse = invert_lower(lower)
    return [inverse], [-matmul(inverse, matmul(jnp.tril(tangent), inverse))]


@_solve.defjvp
def _solve_jvp(
    lower: Square, columns: Matrix, dlower: Square | None, dcolumns: Matrix | None, transpose: bool
) -> tuple[list[Array], list[Array]]:
    solved = solve_lower(lower, columns, transpose)
    change = dcolumns
    if dlower is not None:
        moved = matmul(jnp.tril(dlower).mT if transpose else jnp.tril(dlower), solved)
        change = -moved if change is None else change - moved
    assert change is not None
    return [solved], [solve_lower(lower, change, transpose)]


@_solve.deftranspose
def _solve_transpose(lower: Square, cotangent: Matrix, transpose: bool) -> Matrix:
    return solve_lower(lower, cotangent, not transpose)
