"""Bayes' rule in natural form, where the prior need not have an integral."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from gaussjax.gaussians.bayes.evidence import Evidence
from gaussjax.gaussians.bayes.rule import observe
from gaussjax.gaussians.density import count, log_density, log_sum
from gaussjax.gaussians.forms import NaturalGaussian
from gaussjax.gaussians.gaussian import Update
from gaussjax.linalg.arrays import Mask, Scalar, Vector, beside, matvec, squared_norm, total
from gaussjax.linalg.memory import rounded_once
from gaussjax.linalg.orthogonal import root_of_gram
from gaussjax.linalg.product import Matrix
from gaussjax.linalg.sums import root_of_dense_sum
from gaussjax.structures.cholesky import Cholesky
from gaussjax.structures.factor import Factor, TriangularFactor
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
        noise = evidence.noise.factorization()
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
    if (terms := precision.as_low_rank()) and vectors.shape[-1] >= precision.dim:
        lower = root_of_gram(beside(terms.root(), vectors))
        return Cholesky.unchecked(terms.remainder().add_to(lower))
    return precision.updated(vectors)


def update_natural(prior: NaturalGaussian, evidence: Evidence, mask: Mask | None) -> Update:
    """Functions that have an integral are normalised. Others keep their scale for later rows."""
    likelihood = Potential.of(evidence, mask)
    product = likelihood.times(prior)
    if prior.precision.rounds_entries:
        lower, is_proper = root_of_dense_sum(prior.precision.to_dense(), likelihood.design.mT)
        factor = TriangularFactor(lower)
    else:
        precision, is_proper = _definite_part(product.precision)
        factor = precision.factorization()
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
        return lax.stop_gradient(x + factor.inverse_matmat(about(x)[1][..., None])[..., 0])

    x = newton_step(newton_step(jnp.zeros(prior.dim, prior.dtype)))
    log_value, slope = about(x)
    log_posterior = log_density(factor.inverse_quadratic(slope), -factor.logdet(), prior.dim)
    log_integral = log_sum(prior.log_potential(x), log_value, -log_posterior)
    return log_integral, log_posterior - total(x * (shift + slope)) / 2


def _definite_part(precision: Structure) -> tuple[Structure, Array]:
    """K, and whether it is definite. If not, K = I keeps NaN from the gradient."""
    is_definite = lax.stop_gradient(precision).is_definite()
    if precision.holds_inverse:
        return precision, is_definite
    everywhere = jnp.broadcast_to(is_definite[..., None], (*is_definite.shape, precision.dim))
    return precision.masked_submatrix(everywhere), is_definite
