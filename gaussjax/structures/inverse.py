"""The lazy inverse of any structure, which swaps selecting a block with eliminating one."""

from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from gaussjax.core.calls import compiled
from gaussjax.linalg.arrays import Mask, Scalar, Vector, eye_like, quotient, symmetric_part, total
from gaussjax.linalg.product import Matrix, matmul
from gaussjax.linalg.ratios import log_ratio
from gaussjax.linalg.spectral import Spectrum
from gaussjax.linalg.triangular import cholesky, solve_lower
from gaussjax.structures.factor import Expansion, Factor
from gaussjax.structures.partition import Index
from gaussjax.structures.protocol import Defects, late
from gaussjax.structures.structure import Structure


class InverseFactor(Factor):
    """R^-T, the root of K^-1 for a root R of K."""

    def __init__(self, matrix: Structure):
        self._matrix, self.inner = matrix, matrix.factorization()

    def dot(self, columns: Matrix, transpose: bool = False) -> Matrix:
        return self.inner.solve(columns, not transpose)

    def solve(self, columns: Matrix, transpose: bool = False) -> Matrix:
        return self.inner.dot(columns, not transpose)

    def pivots(self) -> Vector:
        return quotient(1.0, self.inner.pivots())

    def logdet(self) -> Scalar:
        return -self.inner.logdet()

    def inverse_diagonal(self) -> Vector:
        return self._matrix.diagonal()

    def inverse_matmat(self, columns: Matrix) -> Matrix:
        return self._matrix.matmat(columns)


class Inverse(Structure):
    """K^-1, stored as K. Make one with `K.inverse()`."""

    inner: Structure
    holds_entries: ClassVar = False
    holds_inverse: ClassVar = True

    @property
    def dim(self) -> int:
        return self.inner.dim

    @property
    def root_width(self) -> int:
        return self.dim

    def fallback(self) -> Structure:
        return self.inner.explicit_inverse()

    def as_diagonal(self) -> Any:
        return (diagonal := self.inner.as_diagonal()) and diagonal.explicit_inverse()

    @property
    def low_rank(self) -> int | None:
        return self.inner.low_rank

    @property
    def is_structured(self) -> bool:
        return self.inner.is_structured

    @compiled()
    def to_dense(self) -> Float[Array, "... d d"]:
        return symmetric_part(self.inner.factorization().inverse_matrix())

    @compiled()
    def diagonal(self) -> Float[Array, "... d"]:
        return self.inner.factorization().inverse_diagonal()

    def inverse(self) -> Structure:
        return self.inner

    def explicit_inverse(self) -> Structure:
        return self.inner

    def matmat(self, columns: Matrix) -> Matrix:
        return self.inner.factorization().inverse_matmat(columns)

    def quadratic_form(self, x: Vector) -> Scalar:
        return self.inner.factorization().inverse_quadratic(x)

    def factorization(self) -> Factor:
        return InverseFactor(self.inner)

    def root_matmat(self, columns: Matrix, transpose: bool = False) -> Matrix:
        return self.factorization().dot(columns, transpose)

    def sorted_root(self, inverse: bool = False) -> Matrix:
        return self.inner.sorted_root(not inverse)

    def spectrum(self, k: int, smallest: bool = False) -> Spectrum:
        values, vectors = self.inner.spectrum(k, not smallest)
        return Spectrum(quotient(1.0, values), vectors)

    def updates_inverse(self, k: int) -> bool:
        return k < self.dim and not self.inner.rounds_entries

    def inverse_updated(self, vectors: Matrix) -> Structure:
        return self.inner.updated(vectors).inverse()

    def tilted(self, diag: Vector) -> tuple[Structure, Scalar]:
        raised = self.inner.plus_diagonal(diag)
        pivots = (each.factorization().pivots() for each in (raised, self.inner))
        return raised.inverse(), total(log_ratio(*pivots))

    def gain(self, diag: Vector, x: Vector) -> Vector:
        return self.inner.plus_diagonal(quotient(1.0, diag)).solve(quotient(x, diag))

    def submatrix(self, index: Index, others: Index) -> Structure:
        unused = jnp.zeros(others.size, self.dtype)
        return self.inner.schur_complement(others, index, unused, semidefinite=False)[1].inverse()

    def schur_complement(
        self, given: Index, rest: Index, x: Vector, semidefinite: bool
    ) -> tuple[Vector, Structure]:
        shift, block = self.inner.minimize(given, rest, x)
        return shift, block.inverse()

    def masked_submatrix(self, mask: Mask) -> Structure:
        unused = jnp.zeros(self.dim, self.dtype)
        return self.inner.masked_schur_complement(~mask, unused)[1].masked_submatrix(mask).inverse()

    def masked_schur_complement(self, mask: Mask, x: Vector) -> tuple[Vector, Structure]:
        shift, block = self.inner.masked_minimize(mask, x)
        return shift, block.masked_inverse(~mask)

    def scaled(self, multiple: Scalar, root: Scalar) -> Self:
        return self.unchecked(self.inner.scaled(quotient(1.0, multiple), 1 / root))

    def shifted(self, multiple: Scalar) -> Structure:
        return (self.fallback() if self.inner.inverts_cheaply else super()).shifted(multiple)

    def plus_diagonal(self, diag: Vector) -> Structure:
        if self.inner.low_rank is None or self.inner.inverts_cheaply:
            return self.fallback().plus_diagonal(diag)
        return self.inner.tilted(diag)[0].inverse()

    def updated(self, vectors: Matrix) -> Structure:
        if self.as_diagonal() or not self.inner.low_rank:
            return self.fallback().updated(vectors)
        if not self.inner.updates_inverse(vectors.shape[-1]):
            return self.to_cholesky().updated(vectors)
        return self.inner.inverse_updated(vectors).inverse()

    def added_to(self, other: Structure) -> Structure | None:
        return self.fallback().added_to(other) if self.inner.inverts_cheaply else None

    def compressed(self, rank: int) -> Structure:
        return self.inner.compressed(rank).inverse()

    def exact_rows(self) -> Mask:
        return jnp.zeros(self.dim, bool)

    def downdated(self, vectors: Matrix) -> Structure:
        """(K^-1 - V V^T)^-1 = K + K V (I - V^T K V)^-1 V^T K."""
        moved = self.inner.matmat(vectors)
        capacitance = eye_like(vectors.mT) - symmetric_part(matmul(vectors.mT, moved))
        return self.inner.updated(solve_lower(cholesky(capacitance), moved.mT).mT).inverse()

    def defects(self, semidefinite: bool) -> Defects:
        is_singular = ~jnp.isfinite(self.inner.factorization().logdet())
        message = (
            "is the inverse of a singular matrix. For a precision that may be singular, use "
            "`NaturalGaussian(shift, precision)`"
        )
        return self.inner.defects(semidefinite=True) | {message: is_singular}

    def expansion(self) -> Expansion:
        return self.inner.factorization().inverse_expansion()

    def unconstrained(self) -> Self:
        return self.unchecked(self.inner.unconstrained())

    def constrained(self) -> Self:
        return self.unchecked(self.inner.constrained())

    def stretched(self, stretch: PyTree) -> Self:
        return self.unchecked(self.inner.stretched(stretch))

    def zero_stretch(self) -> PyTree:
        return self.inner.zero_stretch()


late.Inverse = Inverse
