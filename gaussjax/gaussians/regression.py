"""Bayes' rule as least squares, for many more rows than unknowns."""

import jax.numpy as jnp
from jax import lax

from gaussjax.gaussians.evidence import (
    Evidence,
    Posterior,
    condition_root,
    from_conditional,
    in_sequence,
    nan_if_redundant,
)
from gaussjax.linalg.arrays import (
    Matrix,
    Square,
    Vector,
    diagonal,
    eye_like,
    joined,
    matmul,
    matvec,
    quotient,
    squared_norm,
    stacked,
    symmetric_part,
    total,
)
from gaussjax.linalg.least_squares import least_squares
from gaussjax.linalg.primitive import shortcut
from gaussjax.linalg.scatter_matrix import scatter_matrix
from gaussjax.linalg.triangular import cholesky, solve_lower
from gaussjax.structures.cholesky import Cholesky
from gaussjax.structures.conversion import as_diagonal
from gaussjax.structures.factor import Factor, TriangularFactor


def regress(prior_rows: Matrix, design: Matrix, targets: Vector, noise: Factor) -> Posterior:
    """Least squares, with the prior as rows whose targets are zero. Its log det is left out."""
    zeros = jnp.zeros(prior_rows.shape[-2], design.dtype)
    x, quadratic, lower = least_squares(stacked(design, prior_rows), joined(targets, zeros))
    precision = Cholesky.unchecked(lower)
    return Posterior(x, precision.inverse(), quadratic, noise.logdet() + precision.logdet())


def by_least_squares(root: Square, evidence: Evidence) -> Posterior:
    """Regresses on z, where x = R z: that problem has full rank even if R and H do not."""
    number = root.shape[-1] if as_diagonal(evidence.noise) else 0
    sharp, plain = evidence.split(number) if number else (None, evidence)
    noise = plain.noise.factor_out()
    design, targets = plain.whitened(noise)
    first = regress(eye_like(root), matmul(design, root), targets, noise)
    mean, root = (
        matvec(root, first.mean),
        first.covariance.root_multiply(root.mT, transpose=True).mT,
    )
    if sharp is None:
        return Posterior(mean, Cholesky.from_root(root), first.quadratic, first.logdet)
    parts = nan_if_redundant(condition_root(root, sharp.matrix, sharp.noise.root()), sharp.noise)
    second = from_conditional(parts, sharp.y - matvec(sharp.matrix, mean))
    return in_sequence(first._replace(mean=mean), second)


def by_normal_equations(root: Square, evidence: Evidence) -> Posterior:
    """`by_least_squares` from one product, when squaring the condition number costs no digit."""
    matrix, variances = evidence.matrix, evidence.noise.diagonal()
    weights = quotient(1.0, jnp.where(variances > 0, variances, 1))
    information = scatter_matrix(matrix, weights)
    precision = eye_like(root) + symmetric_part(matmul(root.mT, matmul(information, root)))

    def fast() -> Posterior:
        factor = TriangularFactor(cholesky(precision))
        slope = matvec(root.mT, matmul((weights * evidence.y)[..., None, :], matrix)[..., 0, :])
        latent = factor.inverse_multiply(slope[..., None])[..., 0]
        mean = matvec(root, latent)
        misfit = total(weights * (evidence.y - matvec(matrix, mean)) ** 2) + squared_norm(latent)
        covariance = Cholesky.from_root(factor.solve(root.mT).mT)
        return Posterior(mean, covariance, misfit, evidence.noise.logdet() + factor.logdet())

    # Rounding in H^T H is relative to its diagonal. This is its size beside the posterior's spread.
    spread = solve_lower(cholesky(lax.stop_gradient(precision)), lax.stop_gradient(root).mT)
    is_safe = (squared_norm(spread.mT) * diagonal(information) < 4).all() & (variances > 0).all()
    return shortcut(is_safe, fast, lambda: by_least_squares(root, evidence))
