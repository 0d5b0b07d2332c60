"""A low-rank covariance after observations, in O(d (r + k)^2).

Read the prior as that of x = U z + e, with independent noise e. Given z, k observations add a term
of rank k to the precision of e, and given them z has a small covariance. So the posterior is

    A = S K^-1 S + W W^T

for a diagonal S and a low-rank K. Both terms are semidefinite, and S may hold exact zeros.
"""

import functools
from collections.abc import Callable
from typing import ClassVar, Self, cast, final

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from gaussjax.core.calls import compiled
from gaussjax.linalg.arrays import (
    Mask,
    Scalar,
    Square,
    Vector,
    beside,
    gram,
    inner,
    matvec,
    negligible_variance,
    quotient,
    smallest_variance,
    squared_norm,
    stacked,
    symmetric_part,
    total,
)
from gaussjax.linalg.kinks import length
from gaussjax.linalg.memory import rounded_once
from gaussjax.linalg.product import Matrix, matmul
from gaussjax.linalg.ratios import log_ratio
from gaussjax.linalg.sums import capacitance_and_basis, capacitance_root
from gaussjax.linalg.tangents import with_value
from gaussjax.linalg.triangular import solve_lower
from gaussjax.structures.cholesky import Cholesky
from gaussjax.structures.conversion import densified
from gaussjax.structures.divergence import divergence, trace_of_solve
from gaussjax.structures.factor import Expansion, Factor
from gaussjax.structures.inverse import InverseFactor
from gaussjax.structures.low_rank_factor import LowRankFactor
from gaussjax.structures.partition import Index, columnwise
from gaussjax.structures.protocol import Defects
from gaussjax.structures.structure import Structure


@final
class LowRankPosterior(Structure):
    """S K^-1 S + W W^T, for S = diag(`scale`), a `LowRank` `precision` K, and `factor` W.

    `update` gives it for a `LowRank` prior. Where S is zero, the row of K's factor is too.
    """

    scale: Float[Array, "... d"]
    precision: Structure
    factor: Float[Array, "... d r"]
    event_ndims: ClassVar = {"scale": 1, "factor": 2}
    holds_entries: ClassVar = False
    inverts_cheaply: ClassVar = True

    @property
    def dim(self) -> int:
        return self.factor.shape[-2]

    @property
    def low_rank(self) -> int:
        return cast(int, self.precision.low_rank) + self.factor.shape[-1]

    @compiled()
    def to_dense(self) -> Float[Array, "... d d"]:
        return symmetric_part(gram(self.root()))

    @compiled()
    def diagonal(self) -> Float[Array, "... d"]:
        return self.scale**2 * self.precision.inverse().diagonal() + squared_norm(self.factor)

    def diagonal_root(self) -> Vector:
        return length(self.diagonal(), self.factor)

    def fallback(self) -> Structure:
        return densified(self)

    def _noise_matmat(self, columns: Matrix) -> Matrix:
        scale = self.scale[..., None]
        return scale * self.precision.factorization().inverse_matmat(scale * columns)

    def matmat(self, columns: Matrix) -> Matrix:
        scores = rounded_once(matmul(self.factor.mT, columns))
        return self._noise_matmat(columns) + matmul(self.factor, scores)

    def factorization(self) -> "_PosteriorFactor":
        return _PosteriorFactor(self)

    @property
    def root_width(self) -> int:
        return self.dim + self.factor.shape[-1]

    def root_matmat(self, columns: Matrix, transpose: bool = False) -> Matrix:
        noise = _ScaledFactor(self.scale, self.precision)
        if self.factor.shape[-1] == 0:
            return noise.dot(columns, transpose)
        if transpose:
            return stacked(noise.dot(columns, transpose), matmul(self.factor.mT, columns))
        first, latent = columns[..., : self.dim, :], columns[..., self.dim :, :]
        return noise.dot(first) + matmul(self.factor, latent)

    def expansion(self) -> Expansion:
        (diag, plus, minus), scale = self.precision.inverse().expansion(), self.scale[..., None]
        return Expansion(self.scale**2 * diag, beside(scale * plus, self.factor), scale * minus)

    def regular_scale(self) -> Vector:
        """S, with a negligible entry for each zero in a row that W fills."""
        variances = lax.stop_gradient(squared_norm(self.factor))
        is_filled = (self.scale == 0) & (variances > 0)
        return jnp.where(is_filled, jnp.sqrt(negligible_variance(variances)), self.scale)

    def _rescaled(self, scale: Vector) -> Self:
        return self.unchecked(self.scale * scale, self.precision, self.factor * scale[..., None])

    def explicit_inverse(self) -> "LowRankPosterior":
        """S^-1 (K^-1 + V V^T)^-1 S^-1 for V = S^-1 W, which is a posterior of K."""
        inverse = quotient(1.0, self.regular_scale())
        return self.precision.inverse_updated(self.factor * inverse[..., None])._rescaled(inverse)  # pyright: ignore

    def masked_inverse(self, mask: Mask) -> Structure:
        return self.explicit_inverse()._rescaled(mask.astype(self.dtype))

    def inverse_updated(self, vectors: Matrix) -> "LowRankPosterior":
        """W becomes (I - G V^T) W T, for the noise's gain G and the latent's new root T."""
        noise = _ScaledFactor(self.scale, self.precision)
        lower, basis = capacitance_and_basis(noise.dot(vectors, transpose=True).mT)
        loadings = solve_lower(lower, matmul(vectors.mT, self.factor))
        latent, explained = capacitance_and_basis(loadings.mT)
        factor = solve_lower(latent, self.factor.mT).mT - noise.dot(matmul(explained, basis).mT)
        # That difference cancels along a sharp sensor. There V^T W is known without it.
        seen = solve_lower(lower, explained.mT, transpose=True)
        factor = rounded_once(factor)
        excess = rounded_once(matmul(vectors.mT, factor) - seen)
        factor = factor - matmul(factor, matmul(seen.mT, excess))
        factor = factor - noise.dot(matmul(basis.mT, solve_lower(lower, excess)))
        precision = self.precision.updated(self.scale[..., None] * vectors)
        return self.unchecked(self.scale, precision, factor)

    def tilted(self, diag: Vector) -> tuple[Structure, Scalar]:
        # Rows of zeros stay so. Unit variances stand in for them, as they touch no other row.
        is_void = self.diagonal() == 0
        prior = self.unchecked(jnp.where(is_void, 1, self.scale), self.precision, self.factor)
        result = prior.explicit_inverse().plus_diagonal(jnp.where(is_void, 0, diag))
        logs = jnp.log(result.factorization().pivots() * prior.factorization().pivots())
        return result.masked_inverse(~is_void), total(logs)

    def gain(self, diag: Vector, x: Vector) -> Vector:
        both = self.plus_diagonal(diag).factorization()
        noise = self._noise_matmat(both.inverse_matmat(x[..., None]))[..., 0]
        return noise + matvec(self.factor, both.latent(x)[0])

    def submatrix(self, index: Index, others: Index) -> "LowRankPosterior":
        precision = self.precision.inverse().submatrix(index, others).inverse()
        return self.unchecked(index.take(self.scale), precision, index.take(self.factor, -2))

    def masked_submatrix(self, mask: Mask) -> "LowRankPosterior":
        precision = self.precision.inverse().masked_submatrix(mask).inverse()
        factor = jnp.where(mask[..., None], self.factor, 0)
        return self.unchecked(jnp.where(mask, self.scale, 1), precision, factor)

    def schur_complement(
        self, given: Index, rest: Index, x: Vector, semidefinite: bool
    ) -> tuple[Vector, Structure]:
        regress = functools.partial(self.precision.minimize, given, rest)
        rows = rest.take(self.scale), rest.take(self.factor, -2)
        return self.submatrix(given, rest)._explain(x, regress, *rows)

    def masked_schur_complement(self, mask: Mask, x: Vector) -> tuple[Vector, Structure]:
        regress = functools.partial(self.precision.masked_minimize, mask)
        rows = jnp.where(mask, 0, self.scale), jnp.where(mask[..., None], 0, self.factor)
        return self.masked_submatrix(mask)._explain(x, regress, *rows)

    def minimize(self, given: Index, rest: Index, x: Vector) -> tuple[Vector, Structure]:
        # It is the regression in the inverse, where A_rg x would square the condition number.
        shift, _ = self.explicit_inverse().schur_complement(given, rest, x, True)
        return shift, self.submatrix(rest, given)

    def masked_minimize(self, mask: Mask, x: Vector) -> tuple[Vector, Structure]:
        shift, _ = self.explicit_inverse().masked_schur_complement(mask, x)
        return shift, self.masked_submatrix(~mask)

    def _explain(
        self, x: Vector, regress: Callable, scale: Vector, factor: Matrix
    ) -> tuple[Vector, Structure]:
        """Other rows, given that these are x: first z, and then by `regress` the noise given z."""
        own = self.regular_scale()
        mean, root = self.factorization().latent(x)
        noise, precision = regress(quotient(x - matvec(self.factor, mean), own))
        spread = quotient(matmul(self.factor, root), own[..., None])
        moved = columnwise(regress, spread, ())[0] if spread.size else 0
        shift, factor = scale * noise + matvec(factor, mean), matmul(factor, root)
        return shift, self.unchecked(scale, precision, factor - scale[..., None] * moved)

    def scaled(self, multiple: Scalar, root: Scalar) -> Self:
        return self._rescaled(root[..., None])

    def plus_diagonal(self, diag: Vector) -> "LowRankPosterior":
        stand_in = jnp.where(diag == 0, 0, jnp.sqrt(negligible_variance(jnp.abs(diag))))
        scale = jnp.where(self.scale == 0, stand_in, self.scale)
        ratios = quotient(diag, jnp.where(scale == 0, 1, scale**2))
        return self.unchecked(scale, self.precision.tilted(ratios)[0], self.factor)

    def updated(self, vectors: Matrix) -> Structure:
        return self.unchecked(self.scale, self.precision, beside(self.factor, vectors))

    def compressed(self, rank: int) -> Structure:
        return self.unchecked(self.scale, self.precision.compressed(rank), self.factor)

    def _noise(self) -> Structure:
        """S K^-1 S, as an inverse."""
        scale = self.regular_scale()
        scale = quotient(1.0, jnp.where(scale == 0, smallest_variance(scale) ** 0.5, scale))
        diag, factor, _ = self.precision.expansion()
        return self.precision.unchecked(diag * scale**2, factor * scale[..., None]).inverse()

    def trace_against(self, other: Structure) -> Scalar | None:
        if not other.is_structured or self.dim <= 2 * (self.low_rank + (other.low_rank or 0)):
            return None
        # The terms of `expansion` would cancel along a sensor that `other` has seen too.
        latent = other.factorization().whitened_square(self.factor)
        return trace_of_solve(self._noise(), other) + latent

    def divergence_from(self, other: Structure) -> Scalar | None:
        """For neighbours, it is the divergence of (x, z) less that of z given x."""
        if not isinstance(other, LowRankPosterior) or (trace := self.trace_against(other)) is None:
            return None
        logs = log_ratio(self.factorization().pivots(), other.factorization().pivots())
        far = trace - self.dim - total(logs)
        if self.factor.shape[-1] != other.factor.shape[-1]:
            return with_value(far, jnp.maximum(far, 0))
        p, q = lax.stop_gradient((self, other))
        p_factor, q_factor = p.factorization(), q.factorization()
        joint = divergence(p._noise(), q._noise())
        joint = joint + q_factor.noise.whitened_square(p.factor - q.factor)
        p_lower, q_lower = (capacitance_root(each.loadings.mT) for each in (p_factor, q_factor))
        gains = p_factor.inverse_matmat(p.factor) - q_factor.inverse_matmat(q.factor)
        gains = p.root_matmat(matmul(gains, q_lower), transpose=True)
        latent = divergence(Cholesky.unchecked(q_lower), Cholesky.unchecked(p_lower))
        near = joint - latent - inner(gains, gains)
        # Each form rounds as its largest term does.
        return with_value(far, jnp.maximum(jnp.where(joint < 1, near, far), 0))

    def exact_rows(self) -> Mask:
        return self.scale == 0

    def defects(self, semidefinite: bool) -> Defects:
        return self.precision.inverse().defects(semidefinite)


class _ScaledFactor(InverseFactor):
    """A root of S K^-1 S, for products, solves and pivots."""

    def __init__(self, scale: Vector, precision: Structure):
        super().__init__(precision)
        self._scale = scale[..., None]

    def dot(self, columns: Matrix, transpose: bool = False) -> Matrix:
        if transpose:
            return super().dot(self._scale * columns, transpose)
        return self._scale * super().dot(columns)

    def solve(self, columns: Matrix, transpose: bool = False) -> Matrix:
        if transpose:
            return quotient(super().solve(columns, transpose), self._scale)
        return super().solve(quotient(columns, self._scale))

    def pivots(self) -> Vector:
        return self._scale[..., 0] ** 2 * super().pivots()


class _PosteriorFactor(Factor):
    """The noise's root R, times a root of I + B B^T for the `loadings` B = R^-1 W."""

    def __init__(self, matrix: LowRankPosterior):
        self._matrix, self.noise = matrix, _ScaledFactor(matrix.regular_scale(), matrix.precision)
        self.loadings = rounded_once(self.noise.solve(matrix.factor))
        self._rest = LowRankFactor(jnp.ones(matrix.dim, matrix.dtype), self.loadings)

    def dot(self, columns: Matrix, transpose: bool = False) -> Matrix:
        if transpose:
            return self._rest.dot(self.noise.dot(columns, transpose), transpose)
        return self.noise.dot(self._rest.dot(columns))

    def solve(self, columns: Matrix, transpose: bool = False) -> Matrix:
        if transpose:
            return self.noise.solve(self._rest.solve(columns, transpose), transpose)
        return self._rest.solve(self.noise.solve(columns))

    def latent(self, x: Vector) -> tuple[Vector, Square]:
        """The mean of z given x, and a root of its covariance."""
        return self._rest.latent(self.noise.solve(x[..., None])[..., 0])

    def inverse_matmat(self, columns: Matrix) -> Matrix:
        solved = self._rest.inverse_matmat(self.noise.solve(columns))
        return self.noise.solve(solved, transpose=True)

    def inverse_quadratic(self, x: Vector) -> Scalar:
        return self._rest.inverse_quadratic(self.noise.solve(x[..., None])[..., 0])

    def pivots(self) -> Vector:
        return self.noise.pivots() * self._rest.pivots()

    def inverse_diagonal(self) -> Vector:
        return self._matrix.explicit_inverse().diagonal()

    def inverse_expansion(self) -> Expansion:
        return self._matrix.explicit_inverse().expansion()
