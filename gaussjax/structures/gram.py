"""U U^T alone, which `LowRank(None, factor)` gives. O(d r^2) time and O(d r) memory."""

from typing import Any, ClassVar, Self, final

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from gaussjax.core.calls import compiled
from gaussjax.core.inputs import Values, float_arrays
from gaussjax.core.shapes import check_matrix
from gaussjax.linalg.arrays import (
    Mask,
    Scalar,
    Vector,
    beside,
    gram,
    padded,
    squared_norm,
    symmetric_part,
)
from gaussjax.linalg.kinks import length
from gaussjax.linalg.memory import rounded_once
from gaussjax.linalg.orthogonal import root_of_gram
from gaussjax.linalg.product import Matrix, matmul
from gaussjax.linalg.spectral import Spectrum, spectrum, spectrum_of_gram
from gaussjax.structures.cholesky import Cholesky
from gaussjax.structures.coordinates import shifted_by, zero_shift
from gaussjax.structures.divergence import trace_of_solve
from gaussjax.structures.low_rank import LowRank
from gaussjax.structures.partition import Index
from gaussjax.structures.protocol import late
from gaussjax.structures.structure import Structure


@final
class Gram(Structure):
    """The matrix U U^T, for a d x r `factor` U. It is singular if r < d."""

    factor: Float[Array, "... d r"]
    event_ndims: ClassVar = {"factor": 2}
    holds_entries: ClassVar = False
    diag: ClassVar = None

    def __init__(self, factor: Values):
        (self.factor,) = float_arrays(factor=factor)
        check_matrix("factor", self.factor)

    @property
    def dim(self) -> int:
        return self.factor.shape[-2]

    @compiled()
    def to_dense(self) -> Float[Array, "... d d"]:
        return symmetric_part(gram(self.factor))

    @compiled()
    def diagonal(self) -> Float[Array, "... d"]:
        return squared_norm(self.factor)

    def diagonal_root(self) -> Vector:
        return length(self.diagonal(), self.factor)

    @property
    def _is_tall(self) -> bool:
        return self.factor.shape[-1] < self.dim

    def fallback(self) -> Structure:
        return self.as_low_rank() or self.to_cholesky()

    def as_low_rank(self) -> LowRank | None:
        return self._with_zero_diagonal() if self._is_tall else None

    def _with_zero_diagonal(self) -> LowRank:
        return LowRank.unchecked(jnp.zeros(self.dim, self.dtype), self.factor)

    @property
    def is_structured(self) -> bool:
        # Where it is cheap to factorise, it is singular.
        return False

    def to_cholesky(self) -> Cholesky:
        return Cholesky.unchecked(root_of_gram(self.factor))

    def matmat(self, columns: Matrix) -> Matrix:
        return matmul(self.factor, rounded_once(matmul(self.factor.mT, columns)))

    @property
    def root_width(self) -> int:
        return min(self.factor.shape[-2:])

    def root(self) -> Matrix:
        return self.factor if self._is_tall else self.to_cholesky().root()

    def root_matmat(self, columns: Matrix, transpose: bool = False) -> Matrix:
        return matmul(self.root().mT if transpose else self.root(), columns)

    def sorted_root(self, inverse: bool = False) -> Matrix:
        return self.fallback().sorted_root(inverse) if inverse else self.root()

    def spectrum(self, k: int, smallest: bool = False) -> Spectrum:
        if self._is_tall and k < self.dim and not smallest:
            return spectrum_of_gram(self.factor, k)
        return spectrum(self.factor[..., :0], padded(self.factor, after=self.dim), k, smallest)

    def inverse_updated(self, vectors: Matrix) -> Structure:
        return self.unchecked(self._with_zero_diagonal().inverse_updated(vectors).factor)

    def tilted(self, diag: Vector) -> tuple[Structure, Scalar]:
        matrix, logdet = self._with_zero_diagonal().tilted(diag)
        return self.unchecked(matrix.factor), logdet

    def submatrix(self, index: Index, others: Index) -> Structure:
        return self.unchecked(index.take(self.factor, -2))

    def schur_complement(
        self, given: Index, rest: Index, x: Vector, semidefinite: bool
    ) -> tuple[Vector, Structure]:
        return self._regressed(self.fallback().schur_complement(given, rest, x, semidefinite))

    def masked_schur_complement(self, mask: Mask, x: Vector) -> tuple[Vector, Structure]:
        return self._regressed(self.fallback().masked_schur_complement(mask, x))

    def minimize(self, given: Index, rest: Index, x: Vector) -> tuple[Vector, Structure]:
        return self.fallback().minimize(given, rest, x)

    def masked_minimize(self, mask: Mask, x: Vector) -> tuple[Vector, Structure]:
        return self.fallback().masked_minimize(mask, x)

    def _regressed(self, result: tuple[Vector, Any]) -> tuple[Vector, Structure]:
        return result[0], self.unchecked(result[1].factor if self._is_tall else result[1].root())

    def scaled(self, multiple: Scalar, root: Scalar) -> Self:
        return self.unchecked(self.factor * root[..., None, None])

    def plus_diagonal(self, diag: Vector) -> Structure:
        return LowRank.unchecked(diag, self.factor)

    def updated(self, vectors: Matrix) -> Structure:
        return self.unchecked(beside(self.factor, vectors))

    def added_to(self, other: Structure) -> Structure | None:
        is_cheap = other.low_rank is not None or isinstance(other, Gram)
        return other.updated(self.factor) if is_cheap else None

    def compressed(self, rank: int) -> Structure:
        return self._with_zero_diagonal().compressed(rank)

    def divergence_from(self, other: Structure) -> Scalar | None:
        # A singular Gaussian is infinitely far from any that has a density.
        return jnp.inf + 0 * trace_of_solve(self, other) if self._is_tall else None

    def unconstrained(self) -> Self:
        return self

    constrained = unconstrained

    def metric(self) -> Structure:
        variances = lax.stop_gradient(self.diagonal())
        return LowRank.unchecked(jnp.where(variances > 0, variances, 1), self.factor)

    def zero_stretch(self) -> PyTree:
        return zero_shift(self.factor, self)

    def stretched(self, stretch: PyTree) -> Self:
        return self.unchecked(shifted_by(self.factor, self, stretch))

    def free_columns(self) -> Matrix:
        return self.factor


late.Gram = Gram
