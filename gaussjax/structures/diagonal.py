"""diag(d), in O(d)."""

from typing import ClassVar, Self, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from gaussjax.core.calls import compiled
from gaussjax.core.inputs import Values, float_arrays
from gaussjax.core.known import keeping_known
from gaussjax.core.promotion import custom_jvp
from gaussjax.linalg.arrays import (
    Mask,
    Scalar,
    Square,
    Vector,
    diagonal_matrix,
    nan_unless,
    quotient,
    safe_sqrt,
    smallest_variance,
    total,
)
from gaussjax.linalg.kinks import no_derivative, with_ties
from gaussjax.linalg.product import Matrix
from gaussjax.linalg.remainder import Remainder
from gaussjax.linalg.spectral import Spectrum
from gaussjax.structures.cholesky import Cholesky
from gaussjax.structures.coordinates import inverse_squareplus, squareplus
from gaussjax.structures.factor import Expansion, Factor
from gaussjax.structures.low_rank import LowRank
from gaussjax.structures.partition import Index
from gaussjax.structures.protocol import Defects
from gaussjax.structures.structure import Structure


class DiagonalFactor(Factor):
    """The root of each entry."""

    def __init__(self, diag: Vector):
        self._given, self._diag = diag, nan_unless(diag >= 0, diag)

    def dot(self, columns: Matrix, transpose: bool = False) -> Matrix:
        return safe_sqrt(self._diag)[..., None] * columns

    def solve(self, columns: Matrix, transpose: bool = False) -> Matrix:
        return columns / jnp.sqrt(self._diag)[..., None]

    def pivots(self) -> Vector:
        return self._diag

    def inverse_diagonal(self) -> Vector:
        return quotient(1.0, self._diag)

    def inverse_matmat(self, columns: Matrix) -> Matrix:
        return quotient(columns, self._diag[..., None])

    def inverse_quadratic(self, x: Vector) -> Scalar:
        return total(quotient(x, self._diag) * x)

    def misfit(self, x: Vector) -> Scalar:
        return _misfit(self._given, x)

    def inverse_expansion(self) -> Expansion:
        return Expansion.of(self.inverse_diagonal())


@custom_jvp
def _misfit(diag: Vector, x: Vector) -> Scalar:
    # The logarithm is NaN for a negative variance, which saves the pass that would test for one.
    return total(x / diag * x) + total(jnp.log(diag))


@_misfit.defjvp
def _misfit_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple:
    (diag, x), (ddiag, dx) = primals, tangents
    weights = quotient(nan_unless(diag >= 0, jnp.ones((), diag.dtype)), diag)
    solved = x * weights
    return _misfit(diag, x), total(2 * solved * dx + (weights - solved * solved) * ddiag)


@final
class Diagonal(Structure):
    """The matrix diag(`diag`). As a covariance, `diag` holds variances."""

    diag: Float[Array, "... d"]
    event_ndims: ClassVar = {"diag": 1}
    inverts_cheaply: ClassVar = True

    def __init__(self, diag: Values):
        (diag,) = float_arrays(diag=diag)
        self.diag = diag if diag.ndim else diag[None]

    @classmethod
    def from_stddev(cls, stddev: Values) -> "Diagonal":
        """diag(`stddev`^2)."""
        with keeping_known(stddev):
            return cls(jnp.square(*float_arrays(stddev=stddev)))

    @property
    def dim(self) -> int:
        return self.diag.shape[-1]

    @property
    def root_width(self) -> int:
        return self.dim

    @compiled()
    def to_dense(self) -> Float[Array, "... d d"]:
        return diagonal_matrix(self.diag)

    def diagonal(self) -> Float[Array, "... d"]:
        return self.diag

    def as_diagonal(self) -> "Diagonal":
        return self

    def explicit_inverse(self) -> "Diagonal":
        return self.unchecked(self.factorization().inverse_diagonal())

    def matmat(self, columns: Matrix) -> Matrix:
        return self.diag[..., None] * columns

    def remainder(self) -> Remainder:
        return Remainder.of_variances(self.diag)

    def checked(self) -> Self:
        return self.unchecked(nan_unless(self.diag >= 0, self.diag))

    def factorization(self) -> Factor:
        return DiagonalFactor(self.diag)

    def root(self) -> Square:
        return diagonal_matrix(safe_sqrt(self.diag))

    def root_matmat(self, columns: Matrix, transpose: bool = False) -> Matrix:
        return self.factorization().dot(columns)

    def root_kinks(self, where: Array | bool = True) -> Vector:
        return no_derivative((self.diag == 0) & where, self.diag)

    def sorted_root(self, inverse: bool = False) -> Square:
        return diagonal_matrix((self.explicit_inverse() if inverse else self).diagonal_root())

    def to_cholesky(self) -> Cholesky:
        return Cholesky.unchecked(self.root())

    def spectrum(self, k: int, smallest: bool = False) -> Spectrum:
        order = jnp.argsort(self.diag if smallest else -self.diag)[..., : k + 1]
        values = jnp.take_along_axis(self.diag, order, -1)
        tied = values[..., :-1] == values[..., 1:]
        tied = jnp.concatenate([tied, jnp.zeros_like(order[..., :1], bool)], -1)[..., :k]
        axes = jax.nn.one_hot(order[..., :k], self.dim, dtype=self.dtype).mT
        return Spectrum(with_ties(values[..., :k], tied, coupled=False), axes)

    def finite_inverse(self) -> Vector:
        """The reciprocals, with a huge one for each zero."""
        is_zero = self.diag == 0
        inverse = self.unchecked(jnp.where(is_zero, 1, self.diag)).explicit_inverse().diag
        return jnp.where(is_zero, 1 / smallest_variance(inverse), inverse)

    def inverse_updated(self, vectors: Matrix) -> Structure:
        return LowRank.unchecked(self.finite_inverse(), vectors).inverse()

    def tilted(self, diag: Vector) -> tuple[Structure, Scalar]:
        growth = 1 + self.checked().diag * diag
        return self.unchecked(nan_unless(growth > 0, self.diag / growth)), total(jnp.log(growth))

    def expansion(self) -> Expansion:
        return Expansion.of(self.diag)

    def submatrix(self, index: Index, others: Index) -> Structure:
        return self.unchecked(index.take(self.diag))

    def schur_complement(
        self, given: Index, rest: Index, x: Vector, semidefinite: bool
    ) -> tuple[Vector, Structure]:
        return _no_shift(given.take(self.diag), x, rest.size), self.submatrix(rest, given)

    def masked_submatrix(self, mask: Mask) -> "Diagonal":
        return self.unchecked(jnp.where(mask, self.diag, 1))

    def masked_schur_complement(self, mask: Mask, x: Vector) -> tuple[Vector, Structure]:
        shift = _no_shift(self.masked_submatrix(mask).diag, x, self.dim)
        return shift, self.unchecked(jnp.where(mask, 0, self.diag))

    def scaled(self, multiple: Scalar, root: Scalar) -> Self:
        return self.unchecked(self.diag * multiple[..., None])

    def plus_diagonal(self, diag: Vector) -> Structure:
        return self.unchecked(self.diag + diag)

    def updated(self, vectors: Matrix) -> Structure:
        return LowRank.unchecked(self.diag, vectors)

    def downdated(self, vectors: Matrix) -> Structure:
        return self.explicit_inverse().inverse().downdated(vectors)

    def compressed(self, rank: int) -> Structure:
        return self

    def exact_rows(self) -> Mask:
        return self.diag == 0

    def defects(self, semidefinite: bool) -> Defects:
        message = (
            "is indefinite: it has a negative variance. Pass variances, such as `softplus(raw)`"
        )
        return {message: (self.diag < 0).any(-1)} if semidefinite else {}

    def unconstrained(self) -> Self:
        return self.unchecked(inverse_squareplus(jnp.sqrt(self.diag)))

    def constrained(self) -> Self:
        return self.unchecked(squareplus(self.diag) ** 2)

    def stretched(self, stretch: PyTree) -> Self:
        return self.unchecked(self.diag * squareplus(*stretch) ** 2)


def _no_shift(given: Vector, x: Vector, size: int) -> Vector:
    """Zeros, as coordinates are independent; or NaN where any other structure would give it."""
    is_valid = ((given > 0) & jnp.isfinite(x)).all(-1, keepdims=True)
    return nan_unless(is_valid, jnp.zeros(size, x.dtype))
