"""Bayes' rule for x ~ N(0, P) and y = H x + noise, without subtracting one covariance from another.

`observe` picks the cheap side from the structures and shapes. With k rows and d unknowns:

    few rows, prior held as a precision    add to the precision; the mean from a k x k system
    many rows, or no prior                 least squares by QR, with no k x k array
    otherwise                              triangularise the joint root of (y, x)
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from gaussjax.gaussians.density import count, log_density
from gaussjax.gaussians.evidence import (
    Evidence,
    Posterior,
    exact_rows,
    from_conditional,
    has_density,
    in_sequence,
    is_tall,
    nan_if_redundant,
)
from gaussjax.gaussians.regression import by_least_squares, by_normal_equations, regress
from gaussjax.linalg.arrays import (
    Mask,
    Matrix,
    Scalar,
    Vector,
    beside,
    diagonal_matrix,
    eps,
    matmul,
    matvec,
    nan_unless,
    squared_norm,
)
from gaussjax.linalg.least_squares import has_full_rank
from gaussjax.linalg.observation import observe_root
from gaussjax.linalg.orthogonal import (
    decompose,
    lower_root,
)
from gaussjax.linalg.selection import Rows
from gaussjax.linalg.triangular import solve_lower
from gaussjax.structures.cholesky import Cholesky
from gaussjax.structures.conversion import as_cholesky, square_root
from gaussjax.structures.dense import Dense
from gaussjax.structures.diagonal import Diagonal
from gaussjax.structures.factor import Factor, TriangularFactor
from gaussjax.structures.inverse import Inverse
from gaussjax.structures.low_rank import LowRank
from gaussjax.structures.structure import Structure

# Entries in H from which the normal equations are worth trying.
_LARGE_DESIGN = 2**15


def observe(
    prior: Structure | None, evidence: Evidence, mask: Mask | None = None
) -> tuple[Vector, Structure, Scalar]:
    """The mean and covariance of x given y, and log p(y). `prior` is P, or None for flat."""
    evidence, dim = evidence.masked(mask), count(evidence.y, mask)
    k, d = evidence.matrix.shape[-2:]
    if isinstance(evidence.noise, Dense):
        evidence = evidence._replace(noise=as_cholesky(evidence.noise))
    if prior is None:
        posterior, dim = _by_stacking(evidence.matrix[..., :0, :], evidence), dim - d
    elif k < d and (precision := _updatable_precision(prior)) is not None:
        posterior = _by_precision(prior, precision, evidence)
    elif isinstance(prior, Inverse) and isinstance(prior.inner, Cholesky):
        if isinstance(evidence.noise, Cholesky):
            posterior = _by_precision(prior, prior.inner, evidence)
        else:
            posterior = _by_stacking(prior.inner.root().mT, evidence)
            posterior = posterior._replace(logdet=posterior.logdet + prior.logdet())
    elif is_tall(evidence):
        is_large = isinstance(evidence.noise, Diagonal) and k * d >= _LARGE_DESIGN
        method = by_normal_equations if is_large else by_least_squares
        posterior = method(square_root(prior), evidence)
    else:
        lower = as_cholesky(prior).root()
        parts = observe_root(lower, matmul(evidence.matrix, lower), evidence.noise.root())
        posterior = from_conditional(nan_if_redundant(parts, evidence.noise), evidence.y)
    log_evidence = log_density(posterior.quadratic, posterior.logdet, dim)
    return posterior.mean, posterior.covariance, log_evidence


def _updatable_precision(prior: Structure) -> Structure | None:
    if isinstance(prior, Diagonal):
        # A precision near the largest there is stands for a variance of zero.
        is_zero, largest = prior.diag == 0, eps(prior.diag) / jnp.finfo(prior.dtype).tiny
        inverse = Diagonal.unchecked(jnp.where(is_zero, 1, prior.diag)).inverse().diagonal()
        return Diagonal.unchecked(jnp.where(is_zero, largest, inverse))
    return (
        prior.inner if isinstance(prior, Inverse) and not isinstance(prior.inner, Dense) else None
    )


def _definite_noise(noise: Structure, signal: Vector) -> Factor:
    """A root of the noise, with exact rows given the rounding of their variance, `signal`.

    A precision cannot hold an exact constraint. A sharper one would swamp the other directions.
    """
    floor = jnp.where(exact_rows(noise), lax.stop_gradient(eps(signal) * signal), 0)
    if isinstance(noise, Cholesky):
        return TriangularFactor(lower_root(beside(noise.root(), diagonal_matrix(jnp.sqrt(floor)))))
    return (
        noise.plus_diagonal(floor) if isinstance(noise, Diagonal | LowRank) else noise
    ).factor_out()


def _by_precision(prior: Structure, precision: Structure, evidence: Evidence) -> Posterior:
    k, d = evidence.matrix.shape[-2:]
    factor = prior.factor_out()
    loadings = factor.apply(evidence.matrix.mT, transpose=True).mT
    given, basis = decompose(beside(loadings, evidence.noise.root()), regular=k)
    is_regular = has_density(given, evidence.noise)[..., None, None]
    given = nan_unless(is_regular, given)
    whitened = solve_lower(given, evidence.y[..., None])
    mean = factor.apply(matmul(basis[..., :d].mT, whitened))[..., 0]
    rows = _definite_noise(evidence.noise, squared_norm(loadings)).solve(evidence.matrix)
    covariance = precision.plus_gram(nan_unless(is_regular, rows).mT).inverse()
    return Posterior(
        mean, covariance, squared_norm(whitened[..., 0]), TriangularFactor(given).logdet()
    )


def _by_stacking(prior_rows: Matrix, evidence: Evidence) -> Posterior:
    """Least squares in x. Exact rows enter twice: with some noise, and then as constraints.

    The first factor is constant wherever the constraints hold, so its noise has no effect.
    """
    noise, (k, d) = evidence.noise, evidence.matrix.shape[-2:]
    if isinstance(noise, Diagonal):
        stand_ins = lax.stop_gradient(_balancing_variances(prior_rows, evidence, noise.diag))
        noise = Diagonal.unchecked(jnp.where(noise.diag == 0, stand_ins, noise.diag))
    factor = noise.factor_out()
    design, targets = evidence.whitened(factor)
    posterior = regress(prior_rows, design, targets, factor)
    if prior_rows.shape[-2] == 0:
        posterior = _nan_unless(has_full_rank(posterior.covariance.inverse().root(), k), posterior)
    if not isinstance(evidence.noise, Diagonal) or k * d == 0:
        return posterior
    is_exact = evidence.noise.diag == 0

    def constrained(first: Posterior) -> Posterior:
        flags = is_exact.astype(design.dtype)
        rows = Rows(flags, min(k, d))
        gaps = targets - matvec(design, first.mean)
        gaps, flags = (rows.take(vector[..., None])[..., 0] for vector in (gaps, flags))
        exact = Evidence(rows.take(design), Diagonal.unchecked(0 * flags), gaps).masked(flags > 0)
        second = _by_precision(first.covariance, first.covariance.inverse(), exact)
        return _nan_unless(is_exact.sum(-1) <= d, in_sequence(first, second))

    return lax.cond(is_exact.any(), constrained, lambda first: first, posterior)


def _balancing_variances(prior_rows: Matrix, evidence: Evidence, variances: Vector) -> Vector:
    """For each row, a variance at which it weighs about as much as the noisy rows together."""
    squares = evidence.matrix**2
    weights = jnp.where(variances == 0, 0, 1 / variances)
    precisions = matvec(squares.mT, weights) + squared_norm(prior_rows.mT)
    precisions = jnp.where(precisions == 0, squares.sum(-2), precisions)
    return matvec(squares, jnp.where(precisions == 0, 0, 1 / precisions))


def _nan_unless(valid: Bool[Array, "..."], posterior: Posterior) -> Posterior:
    def guarded(leaf: Array, ndim: int) -> Array:
        return nan_unless(valid.reshape(valid.shape + (1,) * ndim), leaf)

    mean, covariance, quadratic, logdet = posterior
    return Posterior(
        guarded(mean, 1), covariance.map_leaves(guarded), quadratic, guarded(logdet, 0)
    )
