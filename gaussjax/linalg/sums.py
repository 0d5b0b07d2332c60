"""The triangular root of a definite sum D + R R^T, for an R of any width."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from gaussjax.linalg.arrays import (
    Square,
    Vector,
    beside,
    diagonal,
    diagonal_matrix,
    eye_like,
    gram,
    safe_sqrt,
    squared_norm,
    symmetric_part,
)
from gaussjax.linalg.orthogonal import orthogonalize_slowly
from gaussjax.linalg.primitive import Kernel, Target, redone, shortcut, with_batch_of
from gaussjax.linalg.product import Matrix, matmul
from gaussjax.linalg.rank import has_full_rank, is_definite_gram
from gaussjax.linalg.tangents import with_value
from gaussjax.linalg.triangular import cholesky, factorize, half_lower, invert_lower, solve_lower

# A squared pivot may be this many times under its entry, and so magnify that entry's rounding.
_MOST_CANCELLATION = 32


def root_of_sum(diag: Vector, rows: Matrix) -> Square:
    """By Cholesky if that loses little, else with no product. It is differentiable where D is 0."""
    if rows.size == 0:
        return diagonal_matrix(safe_sqrt(diag)) + gram(rows)
    return _root(diag[..., None], rows)[0]


def capacitance_root(rows: Matrix) -> Square:
    """The root of I + R R^T."""
    return root_of_sum(jnp.ones(rows.shape[-2], rows.dtype), rows)


def basis_of_sum(lower: Square, diag: Vector, rows: Matrix) -> Matrix:
    """L^-1 R, for the L of `root_of_sum`. A solve would magnify rounding where a pivot cancels."""
    solved = solve_lower(lower, rows)
    if rows.size == 0:
        return solved
    return with_value(solved, _basis(*lax.stop_gradient((lower, diag[..., None], rows, solved)))[0])


def capacitance_and_basis(rows: Matrix) -> tuple[Square, Matrix]:
    """The root L of I + R R^T, and L^-1 R."""
    lower = capacitance_root(rows)
    return lower, basis_of_sum(lower, jnp.ones(rows.shape[-2], rows.dtype), rows)


def root_of_dense_sum(matrix: Square, rows: Matrix) -> tuple[Square, Bool[Array, "..."]]:
    """The root of A + R R^T for a symmetric A, and whether that sum is definite beyond rounding.

    Forming the sum would round A away beside long rows, so both terms are first whitened by the
    root of |diag A| + R R^T. Where the sum is not definite, the identity stands in.
    """

    def whitened(first: Square, matrix: Square, rows: Matrix) -> Square:
        inverse = invert_lower(first)
        inner = symmetric_part(matmul(inverse, matmul(matrix, inverse.mT)))
        return cholesky(inner + gram(solve_lower(first, rows)), symmetric=True)

    known = lax.stop_gradient((matrix, rows))
    first = root_of_sum(jnp.abs(diagonal(known[0])), known[1])
    is_definite = has_full_rank(first) & is_definite_gram(whitened(first, *known), unit=True)
    keep, identity = is_definite[..., None, None], eye_like(matrix)
    first, matrix = (jnp.where(keep, each, identity) for each in (first, matrix))
    return matmul(first, whitened(first, matrix, jnp.where(keep, rows, 0))), is_definite


def _is_sound(lower: Square, entries: Vector) -> Bool[Array, "..."]:
    """Beside long rows that are nearly parallel, the product rounds D away."""
    return (_MOST_CANCELLATION * diagonal(lower) ** 2 > entries).all(-1)


def _without_the_product(target: Target, diag: Matrix, rows: Matrix) -> list[Array]:
    """L, and L^-1 R."""
    noise = diagonal_matrix(jnp.sqrt(diag[..., 0]))
    if not target.partitioned:
        lower, basis = orthogonalize_slowly(target, beside(rows, noise))
        return [lower, basis[..., : rows.shape[-1]]]
    # Appending to a sharded axis would gather it.
    short, first = orthogonalize_slowly(target, rows)
    lower, second = orthogonalize_slowly(target, beside(short, noise))
    return [lower, matmul(second[..., : short.shape[-1]], first)]


def _find_root(target: Target, diag: Matrix, rows: Matrix) -> list[Array]:
    matrix = diagonal_matrix(jnp.where(diag < 0, jnp.nan, diag)[..., 0]) + gram(rows)
    lower = factorize(target, matrix, symmetric=True)
    is_sound = _is_sound(lower, diagonal(matrix)).all()
    return [lax.cond(is_sound, lambda: lower, lambda: _without_the_product(target, diag, rows)[0])]


def _find_basis(
    target: Target, lower: Square, diag: Matrix, rows: Matrix, solved: Matrix
) -> list[Array]:
    def again() -> Matrix:
        return _without_the_product(target, diag, with_batch_of(rows, solved))[1]

    return [redone(~_is_sound(lower, squared_norm(lower)).all(), again, solved)]


_basis = Kernel("checked_basis", _find_basis, lambda *matrices: [matrices[-1]])
_root = Kernel("root_of_sum", _find_root, lambda diag, rows: [gram(rows)])
_root_and_basis = Kernel("basis_of_sum", _without_the_product, lambda _, r: [gram(r), r])


@_root.defjvp
def _root_jvp(diag: Matrix, rows: Matrix, ddiag: Matrix | None, drows: Matrix | None) -> tuple:
    """dL = L half_lower(L^-1 (dD + dR R^T + R dR^T) L^-T)."""
    (lower,) = _root(diag, rows)
    inverse, change = invert_lower(lower), jnp.zeros_like(lower)

    if ddiag is not None:
        change = change + matmul(inverse, ddiag * inverse.mT)
    if drows is not None:

        def quick() -> Square:
            return matmul(matmul(drows, rows.mT), inverse.mT)

        def careful() -> Square:
            basis = _root_and_basis(*lax.stop_gradient((diag, rows)))[1]
            return matmul(drows, with_value(matmul(inverse, rows), basis).mT)

        moved = shortcut(_is_sound(lower, squared_norm(lower)), quick, careful)
        change = change + 2 * symmetric_part(matmul(inverse, moved))
    return [lower], [matmul(lower, half_lower(change))]
