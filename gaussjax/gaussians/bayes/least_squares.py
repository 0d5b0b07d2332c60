"""Bayes' rule as least squares, for many more rows than unknowns."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from gaussjax.gaussians.bayes.evidence import Evidence, Posterior, one_after_another
from gaussjax.gaussians.bayes.joint_root import (
    condition_root,
    from_conditional,
    nan_if_redundant,
    with_remainders,
)
from gaussjax.gaussians.bayes.precision import by_precision
from gaussjax.gaussians.bayes.zero_variance import with_prior_remainder
from gaussjax.linalg.arrays import (
    Square,
    Vector,
    diagonal,
    eye_like,
    joined,
    matvec,
    nan_unless,
    quotient,
    squared_norm,
    stacked,
    symmetric_part,
    total,
)
from gaussjax.linalg.least_squares import LeastSquares
from gaussjax.linalg.orthogonal import lower_root
from gaussjax.linalg.primitive import of_one_type, shortcut
from gaussjax.linalg.product import Matrix, matmul
from gaussjax.linalg.rank import has_full_rank
from gaussjax.linalg.remainder import Remainder
from gaussjax.linalg.scatter_matrix import scatter_matrix
from gaussjax.linalg.selection import Rows
from gaussjax.linalg.tangents import variation
from gaussjax.linalg.triangular import cholesky, solve_lower
from gaussjax.structures.cholesky import Cholesky
from gaussjax.structures.diagonal import Diagonal
from gaussjax.structures.factor import Factor, TriangularFactor


def regress(
    mean: Vector, root: Square | None, prior_rows: Matrix, evidence: Evidence
) -> tuple[Posterior, Matrix, Factor]:
    """Least squares in z, where x = `mean` + R z, and R is I by default.

    The prior is `prior_rows` times z with targets of zero, and its log det is left out. This gives
    the mean of x and the covariance of z, then the whitened H and the root of the noise.
    """
    noise = evidence.noise.factorization()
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
    number = root.shape[-1] if evidence.noise.as_diagonal() else 0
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
    return one_after_another(first, from_conditional(parts, first.mean, sharp))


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
        return factor, factor.inverse_matmat(slope[..., None])[..., 0], factor.solve(root.mT).mT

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


def by_stacking(mean: Vector, prior_rows: Matrix, evidence: Evidence) -> Posterior:
    """Least squares in x. Exact rows enter twice: with some noise, and then as constraints.

    The first factor is constant wherever the constraints hold, so its noise has no effect.
    """
    noise, (k, d) = evidence.noise, evidence.matrix.shape[-2:]
    if given := None if noise.holds_inverse else noise.as_diagonal():
        stand_ins = lax.stop_gradient(_balancing_variances(prior_rows, evidence, given.diag))
        noise = Diagonal.unchecked(jnp.where(given.diag == 0, stand_ins, given.diag))
    posterior, design, factor = regress(mean, None, prior_rows, evidence._replace(noise=noise))
    if prior_rows.shape[-2] == 0:
        posterior = _nan_unless(has_full_rank(posterior.covariance.inverse().root()), posterior)
    if given is None or k * d == 0:
        return posterior
    is_exact = given.diag == 0

    def constrained(first: Posterior) -> Posterior:
        flags = is_exact.astype(design.dtype)
        rows = Rows(flags, min(k, d))
        targets = factor.solve(evidence.y[..., None])[..., 0]
        # Zeros, but a variance u of the stand-in's would leave u / (1 - u) to the constraint.
        shares = flags * variation(given.diag[..., None])[..., 0] / noise.diagonal()
        y, flags, shares = (rows.take(x[..., None])[..., 0] for x in (targets, flags, shares))
        exact = Evidence(rows.take(design), Diagonal.unchecked(shares / (1 - shares)), y)
        second = by_precision(first.mean, first.covariance, exact.masked(flags > 0))
        second = second._replace(logdet=second.logdet + total(jnp.log1p(-shares)))
        return _nan_unless(is_exact.sum(-1) <= d, one_after_another(first, second))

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
