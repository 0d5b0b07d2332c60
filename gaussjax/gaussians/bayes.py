"""Bayes' rule for x ~ N(m, P) and y = H x + noise, without subtracting one covariance from another.

`observe` picks the cheap side from the structures and shapes. With k rows and d unknowns:

    few rows, prior held as a precision    add to the precision; the mean from a k x k system
    many rows, or no prior                 least squares by QR, with no k x k array
    otherwise                              triangularise the joint root of (y, x)
"""

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from gaussjax.gaussians.density import count, log_density
from gaussjax.gaussians.evidence import (
    Evidence,
    Posterior,
    condition_on,
    exact_rows,
    from_conditional,
    has_density,
    in_sequence,
    is_tall,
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
    total,
)
from gaussjax.linalg.orthogonal import decompose, lower_root
from gaussjax.linalg.rank import has_full_rank
from gaussjax.linalg.selection import Rows
from gaussjax.linalg.tangents import for_multiplying, variation
from gaussjax.linalg.triangular import solve_lower
from gaussjax.structures.cholesky import Cholesky
from gaussjax.structures.conversion import as_cholesky, factorized, square_root
from gaussjax.structures.dense import Dense
from gaussjax.structures.diagonal import Diagonal
from gaussjax.structures.factor import Factor, TriangularFactor
from gaussjax.structures.inverse import Inverse
from gaussjax.structures.low_rank import LowRank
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
        posterior, dim = _by_stacking(mean, evidence.matrix[..., :0, :], evidence), dim - d
    elif k < d and (precision := _updatable_precision(prior)) is not None:
        posterior = _by_precision(mean, prior, precision, evidence)
    elif isinstance(prior, Inverse) and isinstance(prior.inner, Cholesky):
        posterior = _by_factored_precision(mean, prior.inner, evidence)
    elif isinstance(prior, Inverse) and isinstance(prior.inner, LowRank):
        # Its root as a covariance would mix the columns of H, whatever their sizes.
        mean, covariance, *terms = _by_factored_precision(mean, factorized(prior.inner), evidence)
        posterior = Posterior(mean, as_cholesky(covariance), *terms)
    elif is_tall(evidence):
        is_large = isinstance(evidence.noise, Diagonal) and k * d >= _LARGE_DESIGN
        method = by_normal_equations if is_large else by_least_squares
        posterior = method(mean, for_multiplying(square_root(prior)), prior.remainder(), evidence)
    else:
        parts = condition_on(prior, evidence.matrix, evidence.noise)
        posterior = from_conditional(parts, mean, evidence)
    log_evidence = log_density(posterior.quadratic, posterior.logdet, dim)
    return posterior.mean, posterior.covariance, log_evidence


def _smallest(like: Array) -> float:
    """A variance that stands for zero, with room to compute with its reciprocal."""
    return float(jnp.finfo(like.dtype).tiny) / eps(like)


def _updatable_precision(prior: Structure) -> Structure | None:
    if isinstance(prior, Diagonal):
        is_zero, largest = prior.diag == 0, 1 / _smallest(prior.diag)
        inverse = Diagonal.unchecked(jnp.where(is_zero, 1, prior.diag)).inverse().diagonal()
        return Diagonal.unchecked(jnp.where(is_zero, largest, inverse))
    return (
        prior.inner if isinstance(prior, Inverse) and not isinstance(prior.inner, Dense) else None
    )


def _definite_noise(noise: Structure, signal: Vector) -> Factor:
    """A root of the noise in which exact rows have eps^3 of their variance, `signal`.

    A precision cannot hold an exact constraint. Rounding its leaves adds eps^2 of that variance.
    """
    is_exact, signal = exact_rows(noise), lax.stop_gradient(signal)
    floor = jnp.maximum(eps(signal) ** 3 * signal, _smallest(signal))
    if isinstance(noise, Cholesky | Dense):
        # A row that is exact only given others must stay clear of the rounding that they leave.
        variances = lax.stop_gradient(noise.diagonal())
        floor = jnp.where(variances == 0, floor, eps(signal) ** 1.5 * (signal + variances))
        root = beside(noise.root(), diagonal_matrix(jnp.sqrt(jnp.where(is_exact, floor, 0))))
        return TriangularFactor(lower_root(root, regular=noise.dim))
    if isinstance(noise, Diagonal | LowRank):
        noise = eqx.tree_at(lambda noise: noise.diag, noise, jnp.where(is_exact, floor, noise.diag))
    return noise.factor_out()


def _by_precision(
    mean: Vector, prior: Structure, precision: Structure, evidence: Evidence
) -> Posterior:
    (matrix, noise, _), (k, d) = evidence, evidence.matrix.shape[-2:]
    factor = prior.factor_out()
    loadings = factor.apply(matrix.mT, transpose=True).mT
    given, basis = decompose(beside(loadings, noise.root()), regular=k)
    is_regular = has_density(given, noise)[..., None, None]
    given = nan_unless(is_regular, given)

    def gained(column: Matrix) -> Vector:
        return factor.apply(matmul(basis[..., :d].mT, solve_lower(given, column)))[..., 0]

    whole = prior.remainder().add_to(noise.remainder().add_to(given, regular=k), matrix, k)
    offset = evidence.residual(mean)[..., None]
    whitened = solve_lower(whole, offset)
    # Variances that are zero take their share of y first, which only derivatives see.
    solved = solve_lower(whole, whitened, transpose=True)
    share = prior.remainder().multiply(matmul(matrix.mT, solved))
    left = offset - matmul(matrix, share) - noise.remainder().multiply(solved)
    mean = mean + share[..., 0] + gained(left)
    rows = _definite_noise(noise, squared_norm(loadings)).solve(matrix)
    return Posterior(
        mean + gained(evidence.misfit(mean, solved)),
        precision.plus_gram(nan_unless(is_regular, rows).mT).inverse(),
        squared_norm(whitened[..., 0]),
        TriangularFactor(whole).logdet(),
    )


def _by_factored_precision(mean: Vector, precision: Cholesky, evidence: Evidence) -> Posterior:
    if isinstance(evidence.noise, Cholesky | Dense):
        return _by_precision(mean, precision.inverse(), precision, evidence)
    posterior = _by_stacking(mean, precision.root().mT, evidence)
    return posterior._replace(logdet=posterior.logdet - precision.logdet())


def _by_stacking(mean: Vector, prior_rows: Matrix, evidence: Evidence) -> Posterior:
    """Least squares in x. Exact rows enter twice: with some noise, and then as constraints.

    The first factor is constant wherever the constraints hold, so its noise has no effect.
    """
    noise, (k, d) = evidence.noise, evidence.matrix.shape[-2:]
    if isinstance(noise, Diagonal):
        stand_ins = lax.stop_gradient(_balancing_variances(prior_rows, evidence, noise.diag))
        noise = Diagonal.unchecked(jnp.where(noise.diag == 0, stand_ins, noise.diag))
    posterior, design, factor = regress(mean, None, prior_rows, evidence._replace(noise=noise))
    if prior_rows.shape[-2] == 0:
        posterior = _nan_unless(has_full_rank(posterior.covariance.inverse().root()), posterior)
    if not isinstance(evidence.noise, Diagonal) or k * d == 0:
        return posterior
    is_exact = evidence.noise.diag == 0

    def constrained(first: Posterior) -> Posterior:
        flags = is_exact.astype(design.dtype)
        rows = Rows(flags, min(k, d))
        targets = factor.solve(evidence.y[..., None])[..., 0]
        # Zeros, but a variance u of the stand-in's would leave u / (1 - u) to the constraint.
        shares = flags * variation(evidence.noise.diag[..., None])[..., 0] / noise.diag
        y, flags, shares = (rows.take(x[..., None])[..., 0] for x in (targets, flags, shares))
        exact = Evidence(rows.take(design), Diagonal.unchecked(shares / (1 - shares)), y)
        second = _by_precision(
            first.mean, first.covariance, first.covariance.inverse(), exact.masked(flags > 0)
        )
        second = second._replace(logdet=second.logdet + total(jnp.log1p(-shares)))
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
