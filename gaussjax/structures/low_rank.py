"""diag(d) + U U^T, in O(d r^2) time and O(d r) memory."""

from typing import ClassVar, Self, final

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from gaussjax.inputs import (
    Values,
    as_vectors,
    broadcast_batches,
    check_matrix,
    compiled,
    float_arrays,
    keeping_known,
)
from gaussjax.linalg.arrays import (
    Mask,
    Matrix,
    Scalar,
    Vector,
    beside,
    diagonal_matrix,
    gram,
    matmul,
    matvec,
    nan_unless,
    quotient,
    safe_sqrt,
    squared_norm,
    stacked,
    total,
)
from gaussjax.linalg.memory import rounded_once
from gaussjax.linalg.remainder import Remainder
from gaussjax.linalg.scatter_matrix import scatter_matrix
from gaussjax.linalg.sums import capacitance_root, root_of_sum
from gaussjax.linalg.triangular import cholesky, invert_lower
from gaussjax.structures.cholesky import Cholesky
from gaussjax.structures.dense import Dense
from gaussjax.structures.factor import Expansion
from gaussjax.structures.inverse import Inverse
from gaussjax.structures.low_rank_factor import LowRankFactor
from gaussjax.structures.partition import Index
from gaussjax.structures.structure import Defects, Structure


@final
class LowRank(Structure):
    """The matrix diag(`diag`) + U U^T.

    `factor` U is d x r, of any rank. `diag` is non-negative; up to r of its entries may be tiny or
    zero without loss of accuracy.
    """

    diag: Float[Array, "... d"]
    factor: Float[Array, "... d r"]
    event_ndims: ClassVar = {"diag": 1, "factor": 2}

    def __init__(self, diag: Values, factor: Values):
        diag, self.factor = float_arrays(diag=diag, factor=factor)
        check_matrix("factor", self.factor, rows=diag.shape[-1] if diag.ndim else None)
        broadcast_batches(diag=diag.shape[:-1], factor=self.factor.shape[:-2])
        with keeping_known(diag):
            self.diag = as_vectors("diag", diag, self.factor.shape[-2])

    @property
    def dim(self) -> int:
        return self.factor.shape[-2]

    @compiled()
    def to_dense(self) -> Float[Array, "... d d"]:
        return diagonal_matrix(self.diag) + gram(self.factor)

    @compiled()
    def diagonal(self) -> Float[Array, "... d"]:
        return self.diag + squared_norm(self.factor)

    def inverse(self) -> Structure:
        return Inverse(self)

    def explicit_inverse(self) -> Structure:
        return Cholesky.of_inverse(root_of_sum(self.diag[..., ::-1], self.factor[..., ::-1, :]))

    def multiply(self, columns: Matrix) -> Matrix:
        scores = rounded_once(matmul(self.factor.mT, columns))
        return self.diag[..., None] * columns + matmul(self.factor, scores)

    def quadratic(self, x: Vector) -> Scalar:
        return total(x * self.diag * x) + squared_norm(matvec(self.factor.mT, x))

    def remainder(self) -> Remainder:
        return Remainder.of_variances(self.diag)

    def checked(self) -> Self:
        return self.unchecked(nan_unless(self.diag >= 0, self.diag), self.factor)

    def factor_out(self) -> LowRankFactor:
        return LowRankFactor(self.diag, self.factor)

    @property
    def root_width(self) -> int:
        return self.dim + self.factor.shape[-1]

    def root(self) -> Matrix:
        return beside(diagonal_matrix(safe_sqrt(self.diag)), self.factor)

    def root_multiply(self, columns: Matrix, transpose: bool = False) -> Matrix:
        stddev = safe_sqrt(self.diag)[..., None]
        if transpose:
            return stacked(stddev * columns, matmul(self.factor.mT, columns))
        noise, latent = columns[..., : self.dim, :], columns[..., self.dim :, :]
        return stddev * noise + matmul(self.factor, latent)

    def expansion(self) -> Expansion:
        return Expansion.of(self.diag, self.factor)

    def block(self, index: Index, others: Index) -> "LowRank":
        return self.unchecked(index.take(self.diag), index.take(self.factor, -2))

    def eliminate(
        self, given: Index, rest: Index, x: Vector, semidefinite: bool
    ) -> tuple[Vector, Structure]:
        return self.block(rest, given)._given(self.block(given, rest), x)

    def _keep(self, mask: Mask, elsewhere: float) -> "LowRank":
        factor = jnp.where(mask[..., None], self.factor, 0)
        return self.unchecked(jnp.where(mask, self.diag, elsewhere), factor)

    def restrict(self, mask: Mask) -> "LowRank":
        return self._keep(mask, 1)

    def eliminate_masked(self, mask: Mask, x: Vector) -> tuple[Vector, Structure]:
        return self._keep(~mask, 0)._given(self.restrict(mask), x)

    def _given(self, other: "LowRank", x: Vector) -> tuple[Vector, Structure]:
        """Rows depend on one another only through the r latent variables that U multiplies."""
        mean, root = other.factor_out().latent(x)
        return matvec(self.factor, mean), self.unchecked(self.diag, matmul(self.factor, root))

    def minimize(self, given: Index, rest: Index, x: Vector) -> tuple[Vector, Structure]:
        block = self.block(rest, given)
        return -block.factor_out().solve_loaded(matvec(given.take(self.factor, -2).mT, x)), block

    def minimize_masked(self, mask: Mask, x: Vector) -> tuple[Vector, Structure]:
        block = self.restrict(~mask)
        return -block.factor_out().solve_loaded(matvec(self.factor.mT, x)), block

    def scaled(self, factor: Scalar) -> Self:
        factor = factor[..., None]
        return self.unchecked(self.diag * factor**2, self.factor * factor[..., None])

    def plus_diagonal(self, diag: Vector) -> Structure:
        return self.unchecked(self.diag + diag, self.factor)

    def inverse_plus_diagonal(self, diag: Vector) -> Structure:
        """With F = (I + E D)^-1, it is the inverse of F D + F U (I + U^T E F U)^-1 U^T F."""
        # Scaling the fraction keeps E D in range.
        scale = 1 / jnp.maximum(lax.stop_gradient(self.diag), 1)
        divisor = scale + diag * (scale * self.diag)
        divisor = nan_unless(divisor > 0, divisor)
        weights = quotient(scale * diag, divisor)
        # Whitening by a first, careful root leaves a product that rounds nothing away.
        rows = lax.stop_gradient(safe_sqrt(jnp.maximum(weights, 0))[..., None] * self.factor).mT
        whitener = invert_lower(capacitance_root(rows))
        factor = matmul(self.factor, whitener.mT)
        lower = cholesky(gram(whitener) + scatter_matrix(factor, weights), symmetric=True)
        factor = quotient(scale, divisor)[..., None] * matmul(factor, invert_lower(lower).mT)
        return self.unchecked(quotient(scale * self.diag, divisor), factor).inverse()

    def plus_gram(self, vectors: Matrix) -> Structure:
        return self.unchecked(self.diag, beside(self.factor, vectors))

    def minus_gram(self, vectors: Matrix) -> Structure:
        return Dense.unchecked(self.to_dense()).minus_gram(vectors)

    def defects(self, semidefinite: bool) -> Defects:
        message = "has a negative entry in `diag`. Pass variances, such as `softplus(raw)`"
        return {message: (self.diag < 0).any(-1)}
