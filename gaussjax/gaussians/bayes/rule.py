"""Bayes' rule for x ~ N(m, P) and y = H x + noise, without subtracting one covariance from another.

`observe` picks the cheap side from the structures and shapes. With k rows and d unknowns:

    few rows, prior low rank or an inverse  add to the precision; the mean from a k x k system
    many rows, or no prior                  least squares by QR, with no k x k array
    otherwise                               triangularise the joint root of (y, x)
"""

from gaussjax.gaussians.bayes.evidence import Evidence, Posterior, is_tall
from gaussjax.gaussians.bayes.joint_root import condition_on, from_conditional
from gaussjax.gaussians.bayes.least_squares import (
    by_least_squares,
    by_normal_equations,
    by_stacking,
)
from gaussjax.gaussians.bayes.precision import by_precision
from gaussjax.gaussians.density import count, log_density
from gaussjax.linalg.arrays import Mask, Scalar, Vector
from gaussjax.linalg.tangents import for_multiplying
from gaussjax.structures.conversion import factorized, square_root
from gaussjax.structures.structure import Structure

# Entries in H from which the normal equations are worth trying.
_LARGE_DESIGN = 2**15


def observe(
    mean: Vector, prior: Structure | None, evidence: Evidence, mask: Mask | None = None
) -> tuple[Vector, Structure, Scalar]:
    """The mean and covariance of x given y, and log p(y). `prior` is P, or None for flat."""
    evidence, dim = evidence.masked(mask), count(evidence.y, mask)
    k, d = evidence.matrix.shape[-2:]
    if prior is None:
        posterior, dim = by_stacking(mean, evidence.matrix[..., :0, :], evidence), dim - d
    elif prior.updates_inverse(k):
        posterior = by_precision(mean, prior, evidence)
    elif prior.holds_inverse and not prior.inverse().holds_entries:
        posterior = _by_factored_precision(mean, prior.inverse(), evidence)
    elif is_tall(evidence):
        is_large = evidence.noise.as_diagonal() and k * d >= _LARGE_DESIGN
        method = by_normal_equations if is_large else by_least_squares
        posterior = method(mean, for_multiplying(square_root(prior)), prior.remainder(), evidence)
    else:
        parts = condition_on(prior, evidence.matrix, evidence.noise)
        posterior = from_conditional(parts, mean, evidence)
    log_evidence = log_density(posterior.quadratic, posterior.logdet, dim)
    return posterior.mean, posterior.covariance, log_evidence


def _by_factored_precision(mean: Vector, precision: Structure, evidence: Evidence) -> Posterior:
    """A root of such a prior as a covariance would mix the columns of H, whatever their sizes."""
    factor, noise = factorized(precision), evidence.noise
    if noise.is_structured or noise.holds_inverse:
        posterior = by_stacking(mean, factor.root().mT, evidence)
        posterior = posterior._replace(logdet=posterior.logdet - factor.logdet())
    else:
        posterior = by_precision(mean, factor.inverse(), evidence)
    if precision.low_rank is None:
        return posterior
    return posterior._replace(covariance=posterior.covariance.to_cholesky())
