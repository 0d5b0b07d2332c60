"""Derivatives in a variance that is exactly zero, which no square root of it can carry."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from gaussjax.linalg.arrays import Square, Vector, diagonal, eye_like, gram, outer, symmetric_part
from gaussjax.linalg.orthogonal import Conditional
from gaussjax.linalg.product import Matrix, matmul
from gaussjax.linalg.tangents import in_derivatives, live_rows, solve_live, variation
from gaussjax.linalg.triangular import half_lower


class Remainder(NamedTuple):
    """Z = A - R R^T for a root R of A. It is zero, but where a variance is, its tangent is not.

    Attributes:
        matrix: Z, or its diagonal as one column. None if A is held as a root, or is definite.
        flags: not zero where a variance is zero.
    """

    matrix: Matrix | None = None
    flags: Float[Array, "... d 1"] | None = None

    @classmethod
    def of_variances(cls, variances: Vector) -> "Remainder":
        """For a root that holds the square root of each."""
        column = variances[..., None]
        return cls(jnp.where(column == 0, variation(column), 0), (column == 0).astype(column.dtype))

    @classmethod
    def of_matrix(cls, matrix: Square) -> "Remainder":
        """For a root by pivoted Cholesky, which follows every entry beside a positive variance."""
        is_zero = diagonal(lax.stop_gradient(matrix)) == 0
        block = jnp.where(outer(is_zero, is_zero), variation(matrix), 0)
        return cls(block, is_zero[..., None].astype(matrix.dtype))

    @classmethod
    def of_parts(
        cls, parts: "list[Remainder]", multiply: Callable[[Matrix], Matrix], loadings: Matrix
    ) -> "Remainder":
        """B Z B^T, for `loadings` B and a Z that is made of `parts` and can `multiply`."""
        flags = [each.flags.sum(-2, keepdims=True) for each in parts if each.flags is not None]
        if not flags:
            return cls()
        return cls(matmul(loadings, multiply(loadings.mT)), functools.reduce(jnp.add, flags))

    @staticmethod
    def is_flagged(*matrices: Matrix) -> Array:
        """Whether a variance is zero, for arguments that end in a remainder's fields."""
        return matrices[-1] != 0

    def matmat(self, columns: Matrix) -> Matrix:
        """Z X."""
        if self.matrix is None:
            return jnp.zeros_like(columns)
        if self.matrix.shape[-1] == 1:
            return self.matrix * columns
        return matmul(symmetric_part(self.matrix), columns)

    def add_to(self, lower: Square, loadings: Matrix | None = None, regular: int = 0) -> Square:
        """The triangular root of L L^T + B Z B^T, for `loadings` B that are I by default.

        The first `regular` rows of L are known to be independent. Where L is singular, the part of
        the tangent that would raise its rank is left out.
        """
        if self.matrix is None or self.flags is None or not (lower.size and self.matrix.size):
            return lower
        loadings = eye_like(lower)[:, : self.matrix.shape[-2]] if loadings is None else loadings
        count = jnp.full((1, 1), regular, lower.dtype)
        return _add(lower, loadings, count, self.matrix, self.flags)[0]

    def add_to_parts(self, parts: Conditional, loadings: Matrix) -> Conditional:
        """`add_to` a joint root, which is put together only if a variance is zero."""
        if self.matrix is None or self.flags is None or not all(each.size for each in parts):
            return parts
        return Conditional(*_add_to_parts(*parts, loadings, self.matrix, self.flags))


def _added(lower: Square, loadings: Matrix, regular: Array, *remainder: Matrix) -> list[Array]:
    """L C + (I - L G) Z G^T C^-T to second order. C is chol(I + G Z G^T); G inverts live rows."""
    live = live_rows(lax.stop_gradient(lower), regular[..., 0])
    whitened = solve_live(lower, loadings, live)
    moved = Remainder(*remainder).matmat(whitened.mT)
    unexplained = jnp.where(live[..., None], 0, loadings - matmul(lower, whitened))
    half = half_lower(matmul(whitened, moved))
    spilled = matmul(unexplained, moved - matmul(moved, half.mT))
    return [lower + matmul(lower, half - half_lower(gram(half))) + spilled]


def _added_to_parts(given: Square, cross: Matrix, rest: Square, *others: Matrix) -> list[Array]:
    k, joint = given.shape[-1], Conditional(given, cross, rest).joined()
    (joint,) = _added(joint, others[0], jnp.full((1, 1), k), *others[1:])
    return list(Conditional.split(joint, k))


_add_to_parts = in_derivatives("add_remainder_to_parts", 3, Remainder.is_flagged, _added_to_parts)
_add = in_derivatives("add_remainder", 1, Remainder.is_flagged, _added)
