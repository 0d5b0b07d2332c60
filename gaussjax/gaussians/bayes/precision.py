"""Bayes' rule by adding H^T R^-1 H to the precision. The mean comes from a k x k system."""

import equinox as eqx
import jax.numpy as jnp
from jax import lax

from gaussjax.gaussians.bayes.evidence import Evidence, Posterior, has_density
from gaussjax.linalg.arrays import (
    Vector,
    beside,
    diagonal_matrix,
    eps,
    nan_unless,
    negligible_variance,
    squared_norm,
)
from gaussjax.linalg.orthogonal import decompose, lower_root
from gaussjax.linalg.product import Matrix, matmul
from gaussjax.linalg.triangular import solve_lower
from gaussjax.structures.factor import Factor, TriangularFactor
from gaussjax.structures.structure import Structure


def by_precision(mean: Vector, prior: Structure, evidence: Evidence) -> Posterior:
    """For a prior that has `inverse_updated`."""
    (matrix, noise, _), (k, d) = evidence, evidence.matrix.shape[-2:]
    root = prior.factorization().dot if prior.root_width == d else prior.root_matmat
    loadings = root(matrix.mT, transpose=True).mT
    given, basis = decompose(beside(loadings, noise.root()), regular=k)
    is_regular = has_density(given, noise)[..., None, None]
    given = nan_unless(is_regular, given)

    def gained(column: Matrix) -> Vector:
        return root(matmul(basis[..., : prior.root_width].mT, solve_lower(given, column)))[..., 0]

    whole = prior.remainder().add_to(noise.remainder().add_to(given, regular=k), matrix, k)
    offset = evidence.residual(mean)[..., None]
    whitened = solve_lower(whole, offset)
    # Variances that are zero take their share of y first, which only derivatives see.
    solved = solve_lower(whole, whitened, transpose=True)
    share = prior.remainder().matmat(matmul(matrix.mT, solved))
    left = offset - matmul(matrix, share) - noise.remainder().matmat(solved)
    mean = mean + share[..., 0] + gained(left)
    rows = _definite_noise(noise, squared_norm(loadings)).solve(matrix)
    return Posterior(
        mean + gained(evidence.misfit(mean, solved)),
        prior.inverse_updated(nan_unless(is_regular, rows).mT),
        squared_norm(whitened[..., 0]),
        TriangularFactor(whole).logdet(),
    )


def _definite_noise(noise: Structure, signal: Vector) -> Factor:
    """A root of the noise in which exact rows have a negligible share of their variance, `signal`.

    A precision cannot hold an exact constraint.
    """
    is_exact, floor = noise.exact_rows(), negligible_variance(signal)
    if noise.holds_inverse:
        return noise.factorization()
    if noise.is_structured and (terms := noise.as_low_rank()):
        floored = jnp.where(is_exact, floor, terms.diag)
        return eqx.tree_at(lambda terms: terms.diag, terms, floored).factorization()
    # A row that is exact only given others must stay clear of the rounding that they leave.
    signal, variances = lax.stop_gradient((signal, noise.diagonal()))
    floor = jnp.where(variances == 0, floor, eps(signal) ** 1.5 * (signal + variances))
    root = beside(noise.root(), diagonal_matrix(jnp.sqrt(jnp.where(is_exact, floor, 0))))
    return TriangularFactor(lower_root(root, regular=noise.dim))
