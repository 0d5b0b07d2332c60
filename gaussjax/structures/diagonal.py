"""diag(d), in O(d)."""

from typing import ClassVar, Self, final

import jax.numpy as jnp
from jaxtyping import Array, Float

from gaussjax.inputs import Values, compiled, float_arrays, keeping_known
from gaussjax.linalg.arrays import (
    Mask,
    Matrix,
    Scalar,
    Square,
    Vector,
    diagonal_matrix,
    nan_unless,
    quotient,
    safe_sqrt,
    total,
)
from gaussjax.linalg.remainder import Remainder
from gaussjax.promotion import custom_jvp
from gaussjax.structures.factor import Expansion, Factor
from gaussjax.structures.inverse import Inverse
from gaussjax.structures.low_rank import LowRank
from gaussjax.structures.partition import Index
from gaussjax.structures.structure import Defects, Structure


class _DiagonalFactor(Factor):
    def __init__(self, diag: Vector):
        self._given, self._diag = diag, nan_unless(diag >= 0, diag)

    def apply(self, columns: Matrix, transpose: bool = False) -> Matrix:
        return safe_sqrt(self._diag)[..., None] * columns

    def solve(self, columns: Matrix, transpose: bool = False) -> Matrix:
        return columns / jnp.sqrt(self._diag)[..., None]

    def pivots(self) -> Vector:
        return self._diag

    def inverse_diagonal(self) -> Vector:
        return quotient(1.0, self._diag)

    def inverse_multiply(self, columns: Matrix) -> Matrix:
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

    @compiled()
    def to_dense(self) -> Float[Array, "... d d"]:
        return diagonal_matrix(self.diag)

    def diagonal(self) -> Float[Array, "... d"]:
        return self.diag

    def inverse(self) -> Structure:
        return Inverse(self)

    def explicit_inverse(self) -> Structure:
        return self.unchecked(self.factor_out().inverse_diagonal())

    def multiply(self, columns: Matrix) -> Matrix:
        return self.diag[..., None] * columns

    def quadratic(self, x: Vector) -> Scalar:
        return total(x * self.diag * x)

    def remainder(self) -> Remainder:
        return Remainder.of_variances(self.diag)

    def checked(self) -> Self:
        return self.unchecked(nan_unless(self.diag >= 0, self.diag))

    def factor_out(self) -> Factor:
        return _DiagonalFactor(self.diag)

    def root(self) -> Square:
        return diagonal_matrix(safe_sqrt(self.diag))

    def expansion(self) -> Expansion:
        return Expansion.of(self.diag)

    def block(self, index: Index, others: Index) -> Structure:
        return self.unchecked(index.take(self.diag))

    def eliminate(
        self, given: Index, rest: Index, x: Vector, semidefinite: bool
    ) -> tuple[Vector, Structure]:
        return _no_shift(given.take(self.diag), x, rest.size), self.block(rest, given)

    def restrict(self, mask: Mask) -> "Diagonal":
        return self.unchecked(jnp.where(mask, self.diag, 1))

    def eliminate_masked(self, mask: Mask, x: Vector) -> tuple[Vector, Structure]:
        shift = _no_shift(self.restrict(mask).diag, x, self.dim)
        return shift, self.unchecked(jnp.where(mask, 0, self.diag))

    def scaled(self, factor: Scalar) -> Self:
        return self.unchecked(self.diag * factor[..., None] ** 2)

    def plus_diagonal(self, diag: Vector) -> Structure:
        return self.unchecked(self.diag + diag)

    def plus_gram(self, vectors: Matrix) -> Structure:
        return LowRank.unchecked(self.diag, vectors)

    def minus_gram(self, vectors: Matrix) -> Structure:
        return self.explicit_inverse().inverse().minus_gram(vectors)

    def defects(self, semidefinite: bool) -> Defects:
        message = (
            "is indefinite: it has a negative variance. Pass variances, such as `softplus(raw)`"
        )
        return {message: (self.diag < 0).any(-1)} if semidefinite else {}


def _no_shift(given: Vector, x: Vector, size: int) -> Vector:
    """Zeros, as coordinates are independent; or NaN where any other structure would give it."""
    is_valid = ((given > 0) & jnp.isfinite(x)).all(-1, keepdims=True)
    return nan_unless(is_valid, jnp.zeros(size, x.dtype))
