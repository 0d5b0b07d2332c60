"""Cholesky factors, triangular solves and triangular inverses, with their derivatives."""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad
from jaxtyping import Array

from gaussjax.linalg import halves, lanes, loops
from gaussjax.linalg.arrays import (
    Square,
    broadcast_matrices,
    diagonal,
    eye_like,
    gram,
    mirrored,
    outer,
    symmetric_part,
)
from gaussjax.linalg.memory import materialize
from gaussjax.linalg.primitive import Kernel, Target
from gaussjax.linalg.product import Matrix, matmul
from gaussjax.linalg.schedule import UNROLL_LIMIT, avoids_library, batch_size, in_lanes

# Relative to sqrt(A[i, i] A[j, j]). It admits products rounded as a GPU rounds them by default.
_ASYMMETRY = 2.0**-10


def cholesky(matrix: Square, symmetric: bool = False) -> Square:
    """Lower L with L L^T = A, holding NaN unless A is symmetric and positive definite.

    Say `symmetric` if A is known to be, to skip that test.
    """
    return _cholesky(matrix, symmetric=symmetric)[0] if matrix.size else matrix


def solve_lower(
    lower: Square,
    columns: Matrix,
    transpose: bool = False,
    column_major: bool = False,
    triangular: bool = False,
    stable: bool = False,
) -> Matrix:
    """L^-1 B, or L^-T B.

    Say `column_major` if L comes straight from `cholesky`, to save two copies, and `triangular`
    if the result is known to be lower triangular, to skip its zeros. Say `stable` if the residual
    must be small, as it need not be when a batch that shares L multiplies by its inverse.
    """
    if lower.size == 0 or columns.size == 0:
        return matmul(lower, columns)
    options = {"column_major": column_major, "triangular": triangular, "stable": stable}
    return _solve(lower, columns, transpose=transpose, **options)[0]


def invert_lower(lower: Square) -> Square:
    """L^-1."""
    return _invert(lower)[0] if lower.size else lower


def inverse_of_gram(lower: Square) -> Square:
    """(L L^T)^-1."""
    return _column_products(invert_lower(lower))[0] if lower.size else lower


def symmetrized(matrix: Square) -> Square:
    """The symmetric part, with NaN at entries that are asymmetric beyond rounding."""
    return _symmetrized(matrix)[0] if matrix.size else matrix


def _reconciled(matrix: Array, mirror: Array, scales: Array) -> Array:
    tolerance = _ASYMMETRY * jnp.maximum(scales, jnp.abs(matrix))
    return jnp.where(jnp.abs(matrix - mirror) <= tolerance, matrix / 2 + mirror / 2, jnp.nan)


def _symmetrize(target: Target, matrix: Square) -> Square:
    roots = materialize(target, jnp.sqrt(jnp.abs(diagonal(matrix))))
    return _reconciled(matrix, mirrored(matrix), outer(roots, roots))


def _symmetrize_lanes(target: Target, matrix: lanes.Lanes) -> lanes.Lanes:
    roots = jnp.sqrt(jnp.abs(jnp.stack([row[j] for j, row in enumerate(matrix)])))
    scales = materialize(target, roots)
    return materialize(target, _reconciled(matrix, matrix.swapaxes(0, 1), scales * scales[:, None]))


def _find_symmetrized(target: Target, matrix: Square) -> Sequence[Array]:
    # Rows of these lengths do not fill a SIMD register.
    if matrix.shape[-1] in (3, 5, 6, 7) and batch_size(matrix) >= 256:
        return in_lanes(target, lambda matrix: [_symmetrize_lanes(target, matrix)], matrix)
    return [materialize(target, _symmetrize(target, matrix))]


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


def factorize(target: Target, matrix: Square, symmetric: bool = False) -> Square:
    """The implementation of `cholesky`."""

    def small(matrix: lanes.Lanes) -> list[Array]:
        return [lanes.cholesky(matrix if symmetric else _symmetrize_lanes(target, matrix))]

    if _unrolls(target, matrix, matrix):
        return in_lanes(target, small, matrix)[0]
    matrix = matrix if symmetric else _symmetrize(target, matrix)
    if target.cpu and avoids_library(target, matrix, 32, 12):
        return loops.cholesky(target, matrix)
    # LAPACK reads columns, so the transpose of a symmetric matrix needs no copy.
    return lax.linalg.cholesky(matrix.mT, symmetrize_input=False)


def _substitute(
    target: Target, lower: Square, columns: Matrix, transpose: bool, column_major: bool = False
) -> Matrix:
    def small(lower: lanes.Lanes, columns: lanes.Lanes) -> list[Array]:
        keep = functools.partial(materialize, target) if len(lower) > 7 else lambda row: row
        return [lanes.solve(lower, columns, transpose, keep)]

    if _unrolls(target, lower, columns):
        return in_lanes(target, small, lower, columns)[0]
    batched_limit = 128 if columns.shape[-1] == 1 else 20
    if target.cpu and avoids_library(target, lower, batched_limit, 12):
        return loops.solve(target, lower, columns, transpose)
    # LAPACK leaves a factor in columns. Other arrays are in rows, which it reads as transposed.
    lower, columns = broadcast_matrices(lower if column_major else lower.mT, columns.mT)
    options = {"left_side": False, "lower": column_major, "transpose_a": transpose != column_major}
    return lax.linalg.triangular_solve(lower, columns, **options).mT


def _halvings(target: Target, lower: Square) -> int:
    """How often to halve a large factor that has many right-hand sides."""
    return sum(lower.shape[-1] >= size for size in (192, 640)) if target.cpu else 0


def _are_many_and_small(target: Target, lower: Square) -> bool:
    """Whether these are so many small factors that halving down to SIMD lanes beats LAPACK."""
    return target.cpu and batch_size(lower) >= 128 and UNROLL_LIMIT < lower.shape[-1] <= 20


def invert(target: Target, lower: Square) -> Square:
    """The implementation of `invert_lower`."""

    def base(lower: Square) -> Square:
        return _substitute(target, lower, eye_like(lower) + jnp.zeros_like(lower), False)

    to_lanes = math.ceil(math.log2(lower.shape[-1] / (UNROLL_LIMIT - 1)))
    levels = to_lanes if _are_many_and_small(target, lower) else _halvings(target, lower)
    return halves.invert(base, levels, lower)


def _solve_by_shape(
    target: Target,
    lower: Square,
    columns: Matrix,
    transpose: bool,
    column_major: bool,
    triangular: bool,
    stable: bool,
) -> list[Array]:
    d, width = columns.shape[-2:]
    sharing = batch_size(columns) // batch_size(lower)
    is_wide = 2 * sharing * width >= d
    if sharing == 1 and not (is_wide and not stable and _are_many_and_small(target, lower)):
        levels = _halvings(target, lower) * (triangular or is_wide)
        base = functools.partial(
            _substitute, target, transpose=transpose, column_major=column_major
        )
        return [halves.solve(base, levels, lower, columns, transpose, triangular)]
    if (is_wide and not stable) or target.partitioned:
        inverse = invert(target, lower)
        return [matmul(inverse.mT if transpose else inverse, columns)]
    # With no inverse, right-hand sides that share a factor become its columns.
    shared = [axis for axis in range(lower.ndim - 2) if lower.shape[axis] < columns.shape[axis]]
    ends = range(-len(shared), 0)
    moved = jnp.moveaxis(columns, shared, ends)
    folded = moved.reshape(*lower.shape[:-1], width * math.prod(moved.shape[-len(shared) :]))
    solved = _substitute(target, lower, folded, transpose, column_major)
    return [jnp.moveaxis(solved.reshape(moved.shape), ends, shared)]


_cholesky = Kernel(
    "cholesky",
    lambda target, a, symmetric: [factorize(target, a, symmetric)],
    lambda a, symmetric: [a],
)
_invert = Kernel("invert_lower", lambda target, a: [invert(target, a)], lambda a: [a])
_solve = Kernel("solve_lower", _solve_by_shape, lambda lower, columns, **options: [columns])
_column_products = Kernel(
    "column_products",
    lambda target, a: [halves.column_products(_halvings(target, a), a)],
    lambda a: [a],
)
_column_products.differentiate_as(lambda a: [gram(a.mT)])
_symmetrized = Kernel("symmetrized", _find_symmetrized, lambda a: [a])
_symmetrized.defjvp(lambda matrix, tangent: ([symmetrized(matrix)], [symmetric_part(tangent)]))


@_cholesky.defjvp
def _cholesky_jvp(matrix: Square, tangent: Square, symmetric: bool) -> tuple:
    lower = cholesky(matrix, symmetric)
    return [lower], [cholesky_tangent(lower, symmetric_part(tangent))]


@_invert.defjvp
def _invert_jvp(lower: Square, tangent: Square) -> tuple[list[Array], list[Array]]:
    inverse = invert_lower(lower)
    return [inverse], [-matmul(inverse, matmul(jnp.tril(tangent), inverse))]


@_solve.defjvp
def _solve_jvp(
    lower: Square, columns: Matrix, dlower: Square | None, dcolumns: Matrix | None, **options: bool
) -> tuple[list[Array], list[Array]]:
    solved, change = solve_lower(lower, columns, **options), dcolumns
    if dlower is not None:
        moved = matmul(jnp.tril(dlower).mT if options["transpose"] else jnp.tril(dlower), solved)
        change = -moved if change is None else change - moved
    assert change is not None
    return [solved], [solve_lower(lower, change, **options | {"triangular": False})]


@_solve.deftranspose
def _solve_transpose(cotangents: list[Array], lower: Square, _: Matrix, **options: bool) -> list:
    options |= {"transpose": not options["transpose"], "triangular": False}
    return [None, solve_lower(lower, ad.instantiate_zeros(cotangents[0]), **options)]
