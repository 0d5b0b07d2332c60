"""Cholesky factors, triangular solves and triangular inverses, with their derivatives."""

import functools
import math

import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad
from jaxtyping import Array

from gaussjax.linalg import lanes, loops
from gaussjax.linalg.arrays import (
    Matrix,
    Square,
    diagonal,
    eye_like,
    matmul,
    outer,
    symmetric_part,
)
from gaussjax.linalg.memory import materialize
from gaussjax.linalg.primitive import OLD_JAXLIB, Kernel, Target
from gaussjax.linalg.schedule import (
    UNROLL_LIMIT,
    avoids_library,
    batch_size,
    in_lanes,
    in_library,
)

# Relative to sqrt(A[i, i] A[j, j]). It admits products rounded as a GPU rounds them by default.
_ASYMMETRY = 2.0**-10


def cholesky(matrix: Square) -> Square:
    """Lower L with L L^T = A, holding NaN unless A is symmetric and positive definite."""
    return _cholesky(matrix)[0] if matrix.size else matrix


def solve_lower(
    lower: Square, columns: Matrix, transpose: bool = False, fresh: bool = False
) -> Matrix:
    """L^-1 B, or L^-T B. Say `fresh` if L comes straight from `cholesky`, to save two copies."""
    if lower.size == 0 or columns.size == 0:
        return matmul(lower, columns)
    return _solve(lower, columns, transpose=transpose, fresh=fresh)[0]


def invert_lower(lower: Square) -> Square:
    """L^-1."""
    return _invert(lower)[0] if lower.size else lower


def symmetrized(matrix: Square) -> Square:
    """The symmetric part, with NaN at entries that are asymmetric beyond rounding."""
    return _symmetrized(matrix)[0] if matrix.size else matrix


def _symmetrize(target: Target, matrix: Square) -> Square:
    roots = materialize(target, jnp.sqrt(jnp.abs(diagonal(matrix))))
    # Rows this far apart collide in the cache, unless the transpose runs by itself and is tiled.
    mirror = materialize(target, matrix.mT) if matrix.shape[-1] % 512 == 0 else matrix.mT
    tolerance = _ASYMMETRY * jnp.maximum(outer(roots, roots), jnp.abs(matrix))
    return jnp.where(jnp.abs(matrix - mirror) <= tolerance, (matrix + mirror) / 2, jnp.nan)


def half_lower(x: Square) -> Square:
    """The lower triangular Y with Y + Y^T = X, for symmetric X."""
    return x * (jnp.tri(x.shape[-1], dtype=x.dtype) - eye_like(x) / 2)


def cholesky_tangent(lower: Square, tangent: Square) -> Square:
    """The change in L that a symmetric change in L L^T causes."""
    inverse = invert_lower(lower)
    return matmul(lower, half_lower(matmul(inverse, matmul(tangent, inverse.mT))))


def _unrolls(target: Target, matrix: Square, columns: Matrix) -> bool:
    """Whether straight-line code repays its compile time."""
    is_heavy = batch_size(matrix) >= 256 and columns.shape[-1] > 1
    return matrix.shape[-1] <= (4 if target.cpu and not is_heavy else UNROLL_LIMIT)


def factorize(target: Target, matrix: Square) -> Square:
    """The implementation of `cholesky`."""

    def large(matrix: Square) -> list[Array]:
        # LAPACK reads columns, so the transpose of a symmetric matrix needs no copy.
        return [lax.linalg.cholesky(matrix.mT, symmetrize_input=False)]

    matrix = _symmetrize(target, matrix)
    if _unrolls(target, matrix, matrix):
        return in_lanes(
            target, lambda matrix: [lanes.cholesky(matrix)], materialize(target, matrix)
        )[0]
    if target.cpu and avoids_library(target, matrix, 12 if OLD_JAXLIB else 32, 12):
        return loops.cholesky(target, matrix)
    return in_library(target, large, matrix, flops=matrix.shape[-1] ** 3 // 3)[0]


def _substitute(
    target: Target, lower: Square, columns: Matrix, transpose: bool, fresh: bool = False
) -> Matrix:
    def large(lower: Square, columns: Matrix) -> list[Array]:
        # LAPACK leaves a factor in columns. Other arrays are in rows, which it reads as transposed.
        solve = functools.partial(lax.linalg.triangular_solve, left_side=False, lower=fresh)
        return [solve(lower if fresh else lower.mT, columns.mT, transpose_a=transpose != fresh).mT]

    if _unrolls(target, lower, columns):
        return in_lanes(target, lambda a, b: [lanes.solve(a, b, transpose)], lower, columns)[0]
    batched_limit = 128 if columns.shape[-1] == 1 else 20
    if target.cpu and avoids_library(target, lower, batched_limit, 12):
        return loops.solve(target, lower, columns, transpose)
    flops = lower.shape[-1] ** 2 * max(columns.shape[-2:])
    return in_library(target, large, lower, columns, flops=flops)[0]


def invert(target: Target, lower: Square) -> Square:
    """The implementation of `invert_lower`."""
    return _substitute(target, lower, eye_like(lower) + jnp.zeros_like(lower), False)


def _solve_by_shape(
    target: Target, lower: Square, columns: Matrix, transpose: bool, fresh: bool
) -> list[Array]:
    d, width = columns.shape[-2:]
    sharing = batch_size(columns) // batch_size(lower)
    if sharing == 1:
        return [_substitute(target, lower, columns, transpose, fresh)]
    if sharing * width >= d / 2 or target.partitioned:
        inverse = invert(target, lower)
        return [matmul(inverse.mT if transpose else inverse, columns)]
    # Too few to repay an inverse: right-hand sides that share a factor become its columns.
    shared = [axis for axis in range(lower.ndim - 2) if lower.shape[axis] < columns.shape[axis]]
    ends = range(-len(shared), 0)
    moved = jnp.moveaxis(columns, shared, ends)
    folded = moved.reshape(*lower.shape[:-1], width * math.prod(moved.shape[-len(shared) :]))
    solved = _substitute(target, lower, folded, transpose, fresh)
    return [jnp.moveaxis(solved.reshape(moved.shape), ends, shared)]


_cholesky = Kernel("cholesky", lambda target, a: [factorize(target, a)], lambda a: [a])
_invert = Kernel("invert_lower", lambda target, a: [invert(target, a)], lambda a: [a])
_solve = Kernel("solve_lower", _solve_by_shape, lambda lower, columns, **options: [columns])
_symmetrized = Kernel(
    "symmetrized", lambda target, a: [materialize(target, _symmetrize(target, a))], lambda a: [a]
)
_symmetrized.defjvp(lambda matrix, tangent: ([symmetrized(matrix)], [symmetric_part(tangent)]))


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
    lower: Square,
    columns: Matrix,
    dlower: Square | None,
    dcolumns: Matrix | None,
    transpose: bool,
    fresh: bool,
) -> tuple[list[Array], list[Array]]:
    solved = solve_lower(lower, columns, transpose, fresh)
    change = dcolumns
    if dlower is not None:
        moved = matmul(jnp.tril(dlower).mT if transpose else jnp.tril(dlower), solved)
        change = -moved if change is None else change - moved
    assert change is not None
    return [solved], [solve_lower(lower, change, transpose, fresh)]


def _solve_transpose(
    cotangents: list[Array], lower: Square, _: Matrix, transpose: bool, fresh: bool
) -> list:
    return [None, solve_lower(lower, ad.instantiate_zeros(cotangents[0]), not transpose, fresh)]


ad.primitive_transposes[_solve.primitive] = _solve_transpose
