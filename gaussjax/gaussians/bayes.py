"""Bayes' rule for x ~ N(0, P) and y = H x + noise, without subtracting one covariance from another.

`observe` picks the cheap side from the structures and shapes. With k rows and d unknowns:

    few rows, prior held as a precision    add to the precision; the mean from a k x k system
    many rows, or no prior                 least squares by QR, with no k x k array
    otherwise                              triangularise the joint root of (y, x)
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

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
    quotient,
    squared_norm,
    stacked,
    symmetric_part,
    total,
)
from gaussjax.linalg.least_squares import has_full_rank, least_squares
from gaussjax.linalg.orthogonal import (
    Conditional,
    conditional_root,
    decompose,
    live_rows,
    lower_root,
)
from gaussjax.linalg.primitive import shortcut
from gaussjax.linalg.selection import Rows
from gaussjax.linalg.triangular import cholesky, solve_lower
from gaussjax.linalg.updates import observe_root
from gaussjax.structures.cholesky import Cholesky
from gaussjax.structures.conversion import as_cholesky, as_diagonal, square_root
from gaussjax.structures.dense import Dense
from gaussjax.structures.diagonal import Diagonal
from gaussjax.structures.factor import Factor, TriangularFactor
from gaussjax.structures.inverse import Inverse
from gaussjax.structures.low_rank import LowRank
from gaussjax.structures.structure import Structure

# Entries in H from which the normal equations are worth trying.
_LARGE_DESIGN = 2**15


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
        method = _by_normal_equations if is_large else _by_least_squares
        posterior = method(square_root(prior), evidence)
    else:
        lower = as_cholesky(prior).root()
        parts = observe_root(lower, matmul(evidence.matrix, lower), evidence.noise.root())
        posterior = _from_conditional(nan_if_redundant(parts, evidence.noise), evidence.y)
    log_evidence = log_density(posterior.quadratic, posterior.logdet, dim)
    return posterior.mean, posterior.covariance, log_evidence


def is_tall(evidence: Evidence) -> bool:
    """Whether there are many more rows than unknowns, with noise that need not go dense."""
    k, d = evidence.matrix.shape[-2:]
    noise = evidence.noise.inner if isinstance(evidence.noise, Inverse) else evidence.noise
    return k > 2 * d + 1 and noise.expansion() is not None


def condition_root(root: Matrix, matrix: Matrix, noise_root: Matrix) -> Conditional:
    """The conditional of x = R z given y. Rows of R beyond H's columns are carried along."""
    loadings = matmul(matrix, root[..., : matrix.shape[-1], :])
    return conditional_root(beside(loadings, noise_root), root)


def nan_if_redundant(parts: Conditional, noise: Structure) -> Conditional:
    """NaN where y has a singular covariance, whose last pivots would be only rounding."""
    is_regular = _is_regular(parts.given, noise)[..., None, None]
    return Conditional(*(nan_unless(is_regular, part) for part in parts))


def _exact_rows(noise: Structure) -> Mask:
    """The rows that may have no noise beyond that of the rows before them."""
    if isinstance(noise, Diagonal | LowRank):
        return noise.diag == 0
    if isinstance(noise, Dense | Cholesky):
        return ~live_rows(as_cholesky(noise).lower)
    return jnp.zeros(noise.dim, bool)


def _is_regular(given: Square, noise: Structure) -> Bool[Array, "..."]:
    """Whether every exact row says something that the rows before it do not."""
    rounding = 16 * eps(given) * jnp.abs(given).sum(-1)
    return ((jnp.abs(diagonal(given)) > rounding) | ~_exact_rows(noise)).all(-1)


def _from_conditional(parts: Conditional, y: Vector) -> Posterior:
    innovation = TriangularFactor(parts.given)
    whitened = innovation.solve(y[..., None])[..., 0]
    covariance = Cholesky.unchecked(parts.rest)
    return Posterior(
        matvec(parts.cross, whitened), covariance, squared_norm(whitened), innovation.logdet()
    )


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
    floor = jnp.where(_exact_rows(noise), lax.stop_gradient(eps(signal) * signal), 0)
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
    is_regular = _is_regular(given, evidence.noise)[..., None, None]
    given = nan_unless(is_regular, given)
    whitened = solve_lower(given, evidence.y[..., None])
    mean = factor.apply(matmul(basis[..., :d].mT, whitened))[..., 0]
    rows = _definite_noise(evidence.noise, squared_norm(loadings)).solve(evidence.matrix)
    covariance = precision.plus_gram(nan_unless(is_regular, rows).mT).inverse()
    return Posterior(
        mean, covariance, squared_norm(whitened[..., 0]), TriangularFactor(given).logdet()
    )


def _regress(prior_rows: Matrix, design: Matrix, targets: Vector, noise: Factor) -> Posterior:
    """Least squares, with the prior as rows whose targets are zero. Its log det is left out."""
    zeros = jnp.zeros(prior_rows.shape[-2], design.dtype)
    x, quadratic, lower = least_squares(stacked(design, prior_rows), joined(targets, zeros))
    precision = Cholesky.unchecked(lower)
    return Posterior(x, precision.inverse(), quadratic, noise.logdet() + precision.logdet())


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
    posterior = _regress(prior_rows, design, targets, factor)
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
        return _nan_unless(is_exact.sum(-1) <= d, _in_sequence(first, second))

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


def _in_sequence(first: Posterior, second: Posterior) -> Posterior:
    """`second` is centred on the mean of `first`."""
    quadratic, logdet = first.quadratic + second.quadratic, first.logdet + second.logdet
    return Posterior(first.mean + second.mean, second.covariance, quadratic, logdet)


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
    parts = nan_if_redundant(condition_root(root, sharp.matrix, sharp.noise.root()), sharp.noise)
    second = _from_conditional(parts, sharp.y - matvec(sharp.matrix, mean))
    return _in_sequence(first._replace(mean=mean), second)


def _by_normal_equations(root: Square, evidence: Evidence) -> Posterior:
    """`_by_least_squares` from one product, when squaring the condition number costs no digit."""
    matrix, variances = evidence.matrix, evidence.noise.diagonal()
    weights = quotient(1.0, jnp.where(variances > 0, variances, 1))
    information = symmetric_part(matmul(matrix.mT, weights[..., None] * matrix))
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
    return shortcut(is_safe, fast, lambda: _by_least_squares(root, evidence))
