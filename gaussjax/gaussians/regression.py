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
    with_remainders,
)
from gaussjax.gaussians.zero_variance import with_prior_remainder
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
from gaussjax.linalg.least_squares import LeastSquares
from gaussjax.linalg.orthogonal import lower_root
from gaussjax.linalg.primitive import of_one_type, shortcut
from gaussjax.linalg.remainder import Remainder
from gaussjax.linalg.scatter_matrix import scatter_matrix
from gaussjax.linalg.triangular import cholesky, solve_lower
from gaussjax.structures.cholesky import Cholesky
from gaussjax.structures.conversion import as_diagonal
from gaussjax.structures.factor import Factor, TriangularFactor


def regress(
    mean: Vector, root: Square | None, prior_rows: Matrix, evidence: Evidence
) -> tuple[Posterior, Matrix, Factor]:
    """Least squares in z, where x = `mean` + R z, and R is I by default.

    The prior is `prior_rows` times z with targets of zero, and its log det is left out. This gives
    the mean of x and the covariance of z, then the whitened H and the root of the noise.
    """
    noise = evidence.noise.factor_out()
    design = noise.solve(evidence.matrix)
    problem = LeastSquares(stacked(design if root is None else matmul(design, root), prior_rows))

    def targets(x: Vector, z: Vector) -> Vector:
        return joined(noise.solve(evidence.residual(x)[..., None])[..., 0], -matvec(prior_rows, z))

    def moved(x: Vector, z: Vector) -> Vector:
        return x + (z if root is None else matvec(root, z))

    z, quadratic, lower = problem.solve(targets(mean, jnp.zeros(mean.shape[-1], mean.dtype)))
    # This sum holds rounding of the size of the prior's mean, which a second round takes out.
    mean = moved(mean, z)
    mean = moved(mean, problem.correction(targets(mean, z)))
    precision = Cholesky.unchecked(lower)
    logdet = noise.logdet() + TriangularFactor(lower).logdet()
    return Posterior(mean, precision.inverse(), quadratic, logdet), design, noise


def by_least_squares(
    mean: Vector, root: Square, remainder: Remainder, evidence: Evidence
) -> Posterior:
    """Regresses on z, where x = `mean` + R z, which has full rank even if R and H do not."""
    number = root.shape[-1] if as_diagonal(evidence.noise) else 0
    sharp, plain = evidence.split(number) if number else (None, evidence)
    first, design, noise = regress(mean, root, eye_like(root), plain)
    root = solve_lower(first.covariance.inverse().root(), root.mT).mT
    if remainder.matrix is not None:
        targets = noise.solve(plain.y[..., None])[..., 0]
        first, remainder = with_prior_remainder(first, root, remainder, design, design, targets)
    if sharp is None:
        return first._replace(covariance=Cholesky.unchecked(remainder.add_to(lower_root(root))))
    parts = condition_root(root, sharp.matrix, sharp.noise.root())
    parts = nan_if_redundant(with_remainders(parts, remainder, *sharp[:2]), sharp.noise)
    return in_sequence(first, from_conditional(parts, first.mean, sharp))


def by_normal_equations(
    mean: Vector, root: Square, remainder: Remainder, evidence: Evidence
) -> Posterior:
    """`by_least_squares` from one product, when squaring the condition number costs no digit."""
    mean, root, remainder, evidence = of_one_type((mean, root, remainder, evidence))
    matrix, variances = evidence.matrix, evidence.noise.diagonal()
    weights = quotient(1.0, jnp.where(variances > 0, variances, 1))
    information, offset = scatter_matrix(matrix, weights), evidence.residual(mean)
    precision = eye_like(root) + symmetric_part(matmul(root.mT, matmul(information, root)))
    slope = matvec(root.mT, matmul((weights * offset)[..., None, :], matrix)[..., 0, :])

    def solved(precision: Square, root: Square, slope: Vector) -> tuple[Factor, Vector, Square]:
        factor = TriangularFactor(cholesky(precision))
        return factor, factor.inverse_multiply(slope[..., None])[..., 0], factor.solve(root.mT).mT

    def fast() -> Posterior:
        factor, latent, spread = solved(precision, root, slope)
        shift, logdet = matvec(root, latent), evidence.noise.logdet() + factor.logdet()
        misfit = total(weights * (offset - matvec(matrix, shift)) ** 2) + squared_norm(latent)
        return Posterior(mean + shift, Cholesky.from_root(spread), misfit, logdet)

    _, latent, spread = solved(*lax.stop_gradient((precision, root, slope)))
    variance = squared_norm(spread)
    # Rounding in H^T H is relative to its diagonal. This is its size beside the posterior's spread.
    is_safe = (variance * diagonal(information) < 4).all() & (variances > 0).all()
    # That in the mean is relative to the prior's.
    is_safe &= (mean**2 <= 1024**2 * ((mean + matvec(root, latent)) ** 2 + variance)).all()
    is_safe &= remainder.flags is None or (remainder.flags == 0).all()
    return shortcut(is_safe, fast, lambda: by_least_squares(mean, root, remainder, evidence))
