"""The lazy inverse of any structure, which swaps selecting a block with eliminating one."""

from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Float

from gaussjax.inputs import compiled
from gaussjax.linalg.arrays import (
    Mask,
    Matrix,
    Scalar,
    Vector,
    eye_like,
    matmul,
    quotient,
    symmetric_part,
)
from gaussjax.linalg.triangular import cholesky, solve_lower
from gaussjax.structures.factor import Expansion, Factor
from gaussjax.structures.partition import Index
from gaussjax.structures.structure import Defects, Structure


class InverseFactor(Factor):
    """R^-T, the root of K^-1 for a root R of K."""

    def __init__(self, matrix: Structure):
        self._matrix, self.inner = matrix, matrix.factor_out()

    def apply(self, columns: Matrix, transpose: bool = False) -> Matrix:
        return self.inner.solve(columns, not transpose)

    def solve(self, columns: Matrix, transpose: bool = False) -> Matrix:
        return self.inner.apply(columns, not transpose)

    def pivots(self) -> Vector:
        return quotient(1.0, self.inner.pivots())

    def logdet(self) -> Scalar:
        return -self.inner.logdet()

    def inverse_diagonal(self) -> Vector:
        return self._matrix.diagonal()

    def inverse_multiply(self, columns: Matrix) -> Matrix:
        return self._matrix.multiply(columns)


class Inverse(Structure):
    """K^-1, stored as K. Make one with `K.inverse()`."""

    inner: Structure

    @property
    def dim(self) -> int:
        return self.inner.dim

    @compiled()
    def to_dense(self) -> Float[Array, "... d d"]:
        return symmetric_part(self.inner.factor_out().inverse_matrix())

    @compiled()
    def diagonal(self) -> Float[Array, "... d"]:
        return self.inner.factor_out().inverse_diagonal()

    def inverse(self) -> Structure:
        return self.inner

    def explicit_inverse(self) -> Structure:
        return self.inner

    def multiply(self, columns: Matrix) -> Matrix:
        return self.inner.factor_out().inverse_multiply(columns)

    def quadratic(self, x: Vector) -> Scalar:
        return self.inner.factor_out().inverse_quadratic(x)

    def factor_out(self) -> Factor:
        return InverseFactor(self.inner)

    def block(self, index: Index, others: Index) -> Structure:
        unused = jnp.zeros(others.size, self.dtype)
        return self.inner.eliminate(others, index, unused, semidefinite=False)[1].inverse()

    def eliminate(
        self, given: Index, rest: Index, x: Vector, semidefinite: bool
    ) -> tuple[Vector, Structure]:
        shift, block = self.inner.minimize(given, rest, x)
        return shift, block.inverse()

    def restrict(self, mask: Mask) -> Structure:
        unused = jnp.zeros(self.dim, self.dtype)
        return self.inner.eliminate_masked(~mask, unused)[1].restrict(mask).inverse()

    def eliminate_masked(self, mask: Mask, x: Vector) -> tuple[Vector, Structure]:
        shift, block = self.inner.minimize_masked(mask, x)
        # The block is independent of its continuation, so eliminating that only zeroes its rows.
        return shift, block.explicit_inverse().map_leaves(
            lambda leaf, ndim: jnp.where(mask[..., None] if ndim == 2 else mask, 0, leaf)
        )

    def scaled(self, factor: Scalar) -> Self:
        return self.unchecked(self.inner.scaled(1 / factor))

    def plus_diagonal(self, diag: Vector) -> Structure:
        return self.inner.inverse_plus_diagonal(diag)

    def plus_gram(self, vectors: Matrix) -> Structure:
        # Inside the inverse this would be a downdate, which cancels when the vectors are large.
        return self.inner.explicit_inverse().plus_gram(vectors)

    def minus_gram(self, vectors: Matrix) -> Structure:
        """(K^-1 - V V^T)^-1 = K + K V (I - V^T K V)^-1 V^T K."""
        moved = self.inner.multiply(vectors)
        capacitance = eye_like(vectors.mT) - symmetric_part(matmul(vectors.mT, moved))
        return self.inner.plus_gram(solve_lower(cholesky(capacitance), moved.mT).mT).inverse()

    def defects(self, semidefinite: bool) -> Defects:
        is_singular = ~jnp.isfinite(self.inner.factor_out().logdet())
        message = (
            "is the inverse of a singular matrix. For a precision that may be singular, use "
            "`NaturalGaussian(shift, precision)`"
        )
        return self.inner.defects(semidefinite=True) | {message: is_singular}

    def expansion(self) -> Expansion:
        return self.inner.factor_out().inverse_expansion()
