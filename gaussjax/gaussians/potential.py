"""Bayes' rule in natural form, where the prior need not have an integral."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from gaussjax.gaussians.bayes import observe
from gaussjax.gaussians.density import count, log_density, log_sum
from gaussjax.gaussians.evidence import Evidence
from gaussjax.gaussians.forms import NaturalGaussian
from gaussjax.gaussians.gaussian import Update
from gaussjax.linalg.arrays import (
    Mask,
    Matrix,
    Scalar,
    Vector,
    beside,
    eye_like,
    matvec,
    squared_norm,
    total,
)
from gaussjax.linalg.memory import rounded_once
from gaussjax.linalg.orthogonal import lower_root, root_of_gram
from gaussjax.linalg.primitive import shortcut
from gaussjax.linalg.rank import has_full_rank
from gaussjax.linalg.selection import Rows
from gaussjax.linalg.sums import root_of_dense_sum
from gaussjax.structures.cholesky import Cholesky
from gaussjax.structures.conversion import as_diagonal
from gaussjax.structures.dense import Dense
from gaussjax.structures.diagonal import Diagonal
from gaussjax.structures.factor import Factor, TriangularFactor
from gaussjax.structures.low_rank import LowRank
from gaussjax.structures.structure import Structure


class Potential(NamedTuple):
    """A likelihood, as exp(`log_peak` - |R^-1 (y - H x)|^2 / 2), with `design` = R^-1 H."""

    evidence: Evidence
    noise: Factor
    design: Matrix
    log_peak: Scalar

    @classmethod
    def of(cls, evidence: Evidence, mask: Mask | None) -> "Potential":
        """Of the rows under `mask`."""
        evidence = evidence.masked(mask)
        noise = evidence.noise.factor_out()
        log_peak = log_density(0, noise.logdet(), count(evidence.y, mask))
        return cls(evidence, noise, noise.solve(evidence.matrix), log_peak)

    def about(self, x: Vector | None = None) -> tuple[Scalar, Vector]:
        """The log of its value, and that log's gradient, at x or at zero."""
        residual = self.evidence.y if x is None else rounded_once(self.evidence.residual(x))
        whitened = rounded_once(self.noise.solve(residual[..., None])[..., 0])
        return self.log_peak - squared_norm(whitened) / 2, matvec(self.design.mT, whitened)

    def times(self, function: NaturalGaussian) -> NaturalGaussian:
        """Their product."""
        log_scale, shift = self.about()
        precision = _plus_gram(function.precision, self.design.mT)
        return function.unchecked(function.shift + shift, precision, function.log_scale + log_scale)


def _plus_gram(precision: Structure, vectors: Matrix) -> Structure:
    """K + V V^T, at a rank that does not outgrow the dimension."""
    precision = as_diagonal(precision) or precision
    if isinstance(precision, Diagonal | LowRank) and vectors.shape[-1] >= precision.dim:
        lower = root_of_gram(beside(precision.root(), vectors))
        return Cholesky.unchecked(precision.remainder().add_to(lower))
    return precision.plus_gram(vectors)


def update_natural(prior: NaturalGaussian, evidence: Evidence, mask: Mask | None) -> Update:
    """Functions that have an integral are normalised. Others keep their scale for later rows."""
    likelihood = Potential.of(evidence, mask)
    product = likelihood.times(prior)
    if isinstance(prior.precision, Dense):
        lower, is_proper = root_of_dense_sum(prior.precision.matrix, likelihood.design.mT)
        factor = TriangularFactor(lower)
    else:
        precision, is_proper = _definite_part(product.precision)
        factor = precision.factor_out()
    log_integral, log_scale = _normalizers(prior, likelihood, product.shift, factor)
    log_scale = jnp.where(is_proper, log_scale, product.log_scale)

    precision, was_proper = _definite_part(prior.precision)
    # Two log determinants of precisions would cancel, where the moment form needs only y's.
    centred = evidence._replace(y=likelihood.evidence.residual(precision.solve(prior.shift)))
    log_evidence = observe(jnp.zeros(prior.dim, prior.dtype), precision.inverse(), centred, mask)[2]
    log_evidence = jnp.where(was_proper, log_evidence, jnp.where(is_proper, log_integral, jnp.nan))
    return Update(product.unchecked(product.shift, product.precision, log_scale), log_evidence)


def _normalizers(
    prior: NaturalGaussian, likelihood: Potential, shift: Vector, factor: Factor
) -> tuple[Scalar, Scalar]:
    """The log of the integral of their product, and its log scale once it is normalised.

    The product has that `shift`, and a precision with that `factor`. Its integral is
    p(x) p(y | x) / p(x | y) at any x, and near the mode large means do not cancel.
    """

    def about(x: Vector) -> tuple[Scalar, Vector]:
        log_value, slope = likelihood.about(x)
        return log_value, prior.shift - prior.precision.matvec(x) + slope

    def newton_step(x: Vector) -> Vector:
        return lax.stop_gradient(x + factor.inverse_multiply(about(x)[1][..., None])[..., 0])

    x = newton_step(newton_step(jnp.zeros(prior.dim, prior.dtype)))
    log_value, slope = about(x)
    log_posterior = log_density(factor.inverse_quadratic(slope), -factor.logdet(), prior.dim)
    log_integral = log_sum(prior.log_potential(x), log_value, -log_posterior)
    return log_integral, log_posterior - total(x * (shift + slope)) / 2


def _definite_part(precision: Structure) -> tuple[Structure, Array]:
    """K, and whether it is definite. If not, K = I keeps NaN from the gradient."""
    is_definite = _is_definite(lax.stop_gradient(precision))
    everywhere = jnp.broadcast_to(is_definite[..., None], (*is_definite.shape, precision.dim))
    return precision.restrict(everywhere), is_definite


def _is_definite(precision: Structure) -> Array:
    """Whether K is positive definite beyond its rounding."""
    if isinstance(precision, Dense):
        return precision.is_definite()
    if isinstance(precision, Cholesky):
        return has_full_rank(precision.lower)
    if not isinstance(precision, LowRank):
        return jnp.isfinite(precision.logdet())
    is_finite = jnp.isfinite(precision.diagonal()).all(-1)

    def with_zeros() -> Array:
        # Rows with nothing on the diagonal must be independent in the factor.
        is_bare = (precision.diag == 0).astype(precision.dtype)
        rows = Rows(is_bare, min(precision.factor.shape[-2:]))
        flags = rows.take(is_bare[..., None])
        root = beside(flags * rows.take(precision.factor), (1 - flags) * eye_like(flags))
        are_few = (precision.diag <= 0).sum(-1) == flags.sum((-2, -1))
        return are_few & is_finite & has_full_rank(lower_root(root))

    return shortcut(precision.diag > 0, lambda: is_finite, with_zeros)
