"""Bayes' rule for x ~ N(0, P) and y = H x + noise, without subtracting one covariance from another.

`observe` picks the cheap side from the structures and shapes. With k rows and d unknowns:

    few rows, prior held as a precision    add to the precision; the mean from a k x k system
    many rows, or no prior                 least squares by QR, with no k x k array
    otherwise                              triangularise the joint root of (y, x)
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from gaussjax.gaussians.density import count, log_density
from gaussjax.linalg.arrays import (
    Mask,
    Matrix,
    Scalar,
    Square,
    Vector,
    beside,
    diagonal,
    diagonal_matrix,
    eps,
    eye_like,
    joined,
    matmul,
    matvec,
    nan_unless,
    squared_norm,
    stacked,
)
from gaussjax.linalg.least_squares import has_full_rank, least_squares
from gaussjax.linalg.orthogonal import Conditional, conditional_root, decompose
from gaussjax.linalg.selection import Rows
from gaussjax.linalg.triangular import solve_lower
from gaussjax.linalg.updates import observe_root
from gaussjax.structures.cholesky import Cholesky
from gaussjax.structures.conversion import as_cholesky, as_diagonal, square_root
from gaussjax.structures.dense import Dense
from gaussjax.structures.diagonal import Diagonal
from gaussjax.structures.factor import Factor, TriangularFactor
from gaussjax.structures.inverse import Inverse
from gaussjax.structures.structure import Structure


class Evidence(NamedTuple):
    """The observation y = `matrix` x + `noise`."""

    matrix: Matrix
    noise: Structure
    y: Vector

    def masked(self, mask: Mask | None) -> "Evidence":
        """With each missing row made a zero that is observed with unit noise."""
        if mask is None:
            return self
        matrix = jnp.where(mask[..., None], self.matrix, 0)
        return Evidence(matrix, self.noise.restrict(mask), jnp.where(mask, self.y, 0))

    def whitened(self, factor: Factor) -> tuple[Matrix, Vector]:
        """H and y, divided by a root of the noise."""
        return factor.solve(self.matrix), factor.solve(self.y[..., None])[..., 0]

    def split(self, number: int) -> tuple["Evidence", "Evidence"]:
        """The `number` rows of a diagonal noise that may be zero, and the rest, masked."""
        variances = self.noise.diagonal()
        rows = Rows(1 / variances, number)
        noise, y = (rows.take(vector[..., None])[..., 0] for vector in (variances, self.y))
        sharp = Evidence(rows.take(self.matrix), Diagonal.unchecked(noise), y)
        return sharp, self.masked(~rows.mask)


class Posterior(NamedTuple):
    """x given y, and the terms y^T S^-1 y and log det S of the evidence N(y; 0, S)."""

    mean: Vector
    covariance: Structure
    quadratic: Scalar
    logdet: Scalar


def observe(
    prior: Structure | None, evidence: Evidence, mask: Mask | None = None
) -> tuple[Vector, Structure, Scalar]:
    """The mean and covariance of x given y, and log p(y). `prior` is P, or None for flat."""
    evidence, dim = evidence.masked(mask), count(evidence.y, mask)
    k, d = evidence.matrix.shape[-2:]
    if prior is None:
        posterior, dim = _without_prior(evidence), dim - d
    elif k < d and (precision := _updatable_precision(prior)) is not None:
        posterior = _by_precision(prior, precision, evidence)
    elif isinstance(prior, Inverse) and isinstance(prior.inner, Cholesky):
        posterior = _by_stacking(prior, prior.inner.root(), evidence)
    elif is_tall(evidence):
        posterior = _by_least_squares(square_root(prior), evidence)
    else:
        lower = as_cholesky(prior).root()
        parts = observe_root(lower, matmul(evidence.matrix, lower), evidence.noise.root())
        posterior = _from_conditional(parts, evidence.y)
    return *posterior[:2], log_density(posterior.quadratic, posterior.logdet, dim)


def is_tall(evidence: Evidence) -> bool:
    """Whether there are many more rows than unknowns, with noise that need not go dense."""
    k, d = evidence.matrix.shape[-2:]
    noise = evidence.noise.inner if isinstance(evidence.noise, Inverse) else evidence.noise
    return k > 2 * d + 1 and noise.expansion() is not None


def condition_root(root: Matrix, matrix: Matrix, noise_root: Matrix) -> Conditional:
    """The conditional of x = R z given y. Rows of R beyond H's columns are carried along."""
    loadings = matmul(matrix, root[..., : matrix.shape[-1], :])
    return conditional_root(beside(loadings, noise_root), root)


def _from_conditional(parts: Conditional, y: Vector) -> Posterior:
    innovation = TriangularFactor(parts.given)
    whitened = innovation.solve(y[..., None])[..., 0]
    covariance = Cholesky.unchecked(parts.rest)
    return Posterior(
        matvec(parts.cross, whitened), covariance, squared_norm(whitened), innovation.logdet()
    )


def _updatable_precision(prior: Structure) -> Structure | None:
    if isinstance(prior, Diagonal):
        # The largest precision there is stands for a variance of zero.
        variances = jnp.where(prior.diag == 0, jnp.finfo(prior.dtype).tiny, prior.diag)
        return Diagonal.unchecked(variances).explicit_inverse()
    return (
        prior.inner if isinstance(prior, Inverse) and not isinstance(prior.inner, Dense) else None
    )


def _definite_noise(noise: Structure, loadings: Matrix) -> Factor:
    """A root of the noise, with zero pivots raised to the rounding of the signal's own.

    A precision cannot hold an exact constraint, and this one differs from it by eps^2.
    """
    floor = lax.stop_gradient(eps(loadings) * jnp.sqrt(squared_norm(loadings)))
    if isinstance(noise, Diagonal):
        return Diagonal.unchecked(jnp.where(noise.diag == 0, floor**2, noise.diag)).factor_out()
    if isinstance(noise, Dense | Cholesky):
        lower = as_cholesky(noise).lower
        return TriangularFactor(lower + diagonal_matrix(jnp.where(diagonal(lower) == 0, floor, 0)))
    return noise.factor_out()


def _by_precision(prior: Structure, precision: Structure, evidence: Evidence) -> Posterior:
    k, d = evidence.matrix.shape[-2:]
    factor = prior.factor_out()
    loadings = factor.apply(evidence.matrix.mT, transpose=True).mT
    given, basis = decompose(beside(loadings, evidence.noise.root()), regular=k)
    whitened = solve_lower(given, evidence.y[..., None])
    mean = factor.apply(matmul(basis[..., :d].mT, whitened))[..., 0]
    rows = _definite_noise(evidence.noise, loadings).solve(evidence.matrix)
    covariance = precision.plus_gram(rows.mT).inverse()
    return Posterior(
        mean, covariance, squared_norm(whitened[..., 0]), TriangularFactor(given).logdet()
    )


def _regress(prior_rows: Matrix, design: Matrix, targets: Vector, noise: Factor) -> Posterior:
    """Least squares, with the prior as rows whose targets are zero. Its log det is left out."""
    zeros = jnp.zeros(prior_rows.shape[-2], design.dtype)
    x, quadratic, lower = least_squares(stacked(design, prior_rows), joined(targets, zeros))
    precision = Cholesky.unchecked(lower)
    return Posterior(x, precision.inverse(), quadratic, noise.logdet() + precision.logdet())


def _without_prior(evidence: Evidence) -> Posterior:
    noise, matrix = evidence.noise.factor_out(), evidence.matrix
    mean, covariance, quadratic, logdet = _regress(
        matrix[..., :0, :], *evidence.whitened(noise), noise
    )
    lower = covariance.inverse().root()
    identified = has_full_rank(lower, matrix.shape[-2])
    covariance = Cholesky.unchecked(nan_unless(identified[..., None, None], lower)).inverse()
    mean = nan_unless(identified[..., None], mean)
    return Posterior(mean, covariance, quadratic, nan_unless(identified, logdet))


def _by_stacking(prior: Structure, precision_root: Square, evidence: Evidence) -> Posterior:
    noise = _definite_noise(evidence.noise, solve_lower(precision_root, evidence.matrix.mT).mT)
    posterior = _regress(precision_root.mT, *evidence.whitened(noise), noise)
    return posterior._replace(logdet=posterior.logdet + prior.logdet())


def _by_least_squares(root: Square, evidence: Evidence) -> Posterior:
    """Regresses on z, where x = R z: that problem has full rank even if R and H do not."""
    number = root.shape[-1] if as_diagonal(evidence.noise) else 0
    sharp, plain = evidence.split(number) if number else (None, evidence)
    noise = plain.noise.factor_out()
    design, targets = plain.whitened(noise)
    first = _regress(eye_like(root), matmul(design, root), targets, noise)
    mean, root = (
        matvec(root, first.mean),
        first.covariance.root_multiply(root.mT, transpose=True).mT,
    )
    if sharp is None:
        return Posterior(mean, Cholesky.from_root(root), first.quadratic, first.logdet)
    parts = condition_root(root, sharp.matrix, sharp.noise.root())
    second = _from_conditional(parts, sharp.y - matvec(sharp.matrix, mean))
    quadratic, logdet = first.quadratic + second.quadratic, first.logdet + second.logdet
    return Posterior(mean + second.mean, second.covariance, quadratic, logdet)
