"""Bayes' rule by triangularising the joint root of (y, x), for x = m + L z and noise N e.

[H L  N]     [given    0 ]
[ L   0] T = [cross  rest]     for an orthogonal T
"""

import jax.numpy as jnp
from jax import lax

from gaussjax.gaussians.bayes.evidence import Evidence, Posterior, has_density
from gaussjax.linalg.arrays import Vector, beside, eye_like, nan_unless, squared_norm, stacked
from gaussjax.linalg.observation import observe_root, without_prior_rounding
from gaussjax.linalg.orthogonal import Conditional, conditional_root
from gaussjax.linalg.product import Matrix, matmul
from gaussjax.linalg.remainder import Remainder
from gaussjax.linalg.tangents import for_multiplying
from gaussjax.linalg.triangular import solve_lower
from gaussjax.structures.cholesky import Cholesky
from gaussjax.structures.factor import TriangularFactor
from gaussjax.structures.structure import Structure


def condition_root(root: Matrix, matrix: Matrix, noise_root: Matrix) -> Conditional:
    """The conditional of x = R z given y. Rows of R beyond H's columns are carried along."""
    loadings = matmul(matrix, root[..., : matrix.shape[-1], :])
    return conditional_root(beside(loadings, noise_root), root)


def condition_on(prior: Structure, matrix: Matrix, noise: Structure) -> Conditional:
    """The conditional of x ~ N(0, `prior`) given y, in O(d^2 k) from a triangular root."""
    lower = for_multiplying(prior.to_cholesky().root())
    # A sensor of one coordinate then repeats that row of the root exactly, and cancels it exactly.
    sizes = lax.stop_gradient(jnp.abs(matrix).max(-1, keepdims=True, initial=0))
    sizes = jnp.where(sizes == 0, 1, sizes)
    rows = lower, matrix / sizes, noise.root() / sizes
    parts = without_prior_rounding(observe_root(lower, matmul(rows[1], lower), rows[2]), *rows)
    parts = parts._replace(given=sizes * parts.given)
    return nan_if_redundant(with_remainders(parts, prior.remainder(), matrix, noise), noise)


def with_remainders(
    parts: Conditional, prior: Remainder, matrix: Matrix, noise: Structure
) -> Conditional:
    """With derivatives in those variances of the prior and the noise that are zero."""
    k, d = matrix.shape[-2:]
    parts = noise.remainder().add_to_parts(parts, jnp.eye(k + d, k, dtype=matrix.dtype))
    return prior.add_to_parts(parts, stacked(matrix, eye_like(matrix.mT)))


def nan_if_redundant(parts: Conditional, noise: Structure) -> Conditional:
    """NaN where y has a singular covariance, whose last pivots would be only rounding."""
    is_regular = has_density(parts.given, noise)[..., None, None]
    return Conditional(*(nan_unless(is_regular, part) for part in parts))


def from_conditional(parts: Conditional, mean: Vector, evidence: Evidence) -> Posterior:
    """The posterior, for a prior with that `mean`."""
    innovation = TriangularFactor(parts.given)
    whitened = innovation.solve(evidence.residual(mean)[..., None])
    mean = mean + matmul(parts.cross, whitened)[..., 0]
    misfit = evidence.misfit(mean, innovation.solve(whitened, transpose=True))
    given, cross = lax.stop_gradient(parts[:2])
    mean = mean + matmul(cross, solve_lower(given, misfit))[..., 0]
    covariance = Cholesky.unchecked(parts.rest)
    return Posterior(mean, covariance, squared_norm(whitened[..., 0]), innovation.logdet())
