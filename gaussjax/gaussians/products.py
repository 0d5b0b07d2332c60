"""Products of Gaussian functions, on their parameters."""

import jax.numpy as jnp
from jax import lax

from gaussjax.gaussians.bayes.evidence import Evidence, Posterior
from gaussjax.gaussians.bayes.rule import observe
from gaussjax.gaussians.bayes.zero_variance import with_prior_remainder
from gaussjax.gaussians.density import centred_log_prob
from gaussjax.linalg.arrays import (
    Scalar,
    Vector,
    beside,
    eye_like,
    gram,
    matvec,
    negligible_variance,
    quotient,
    squared_norm,
    symmetric_part,
    total,
)
from gaussjax.linalg.memory import rounded_once
from gaussjax.linalg.orthogonal import lower_root
from gaussjax.linalg.product import matmul
from gaussjax.linalg.sums import capacitance_root
from gaussjax.linalg.tangents import for_multiplying, with_value
from gaussjax.linalg.triangular import cholesky, invert_lower
from gaussjax.structures.cholesky import Cholesky
from gaussjax.structures.conversion import square_root
from gaussjax.structures.dense import Dense
from gaussjax.structures.diagonal import Diagonal
from gaussjax.structures.factor import TriangularFactor
from gaussjax.structures.structure import Structure

# The mean and covariance of a normalised product, and the log of its integral.
Product = tuple[Vector, Structure, Scalar]


def entrywise(matrix: Structure) -> Structure:
    """The matrix as a structure that is linear in its leaf, and so may be indefinite."""
    return matrix.as_diagonal() or Dense.unchecked(matrix.to_dense())


def add_precisions(first: Structure, second: Structure) -> Structure:
    """The sum of two matrices that may be indefinite, at a rank that stays under the dimension."""
    ranks = first.low_rank, second.low_rank
    if None not in ranks and sum(ranks) >= max(first.dim, 1):  # pyright: ignore
        first = entrywise(first) if ranks[0] else first
        second = entrywise(second)
    return first.plus(second, semidefinite=False)


def _stays_low_rank(matrix: Structure, other: Structure) -> Diagonal | None:
    """The `other` as a diagonal, if it is one that `matrix` can take in."""
    is_low = matrix.low_rank is not None and matrix.low_rank < max(matrix.dim, 1)
    return other.as_diagonal() if is_low else None


def fuse(a: Vector, p: Structure, b: Vector, q: Structure) -> Product:
    """N(x; a, P) N(x; b, Q)."""
    if (one := p.as_diagonal()) and (other := q.as_diagonal()):
        one, other = one.checked(), other.checked()
        both = Diagonal.unchecked(one.diag + other.diag)
        to_b, to_a = quotient(one.diag, both.diag), quotient(other.diag, both.diag)
        # From the nearer mean, so that the other's rounding counts only as much as it does.
        mean = jnp.where(to_b < to_a, a + to_b * (b - a), b + to_a * (a - b))
        variances = jnp.where(to_b < to_a, to_a * one.diag, to_b * other.diag)
        evidence = centred_log_prob(b - a, both.factorization(), p.dim)
        return mean, Diagonal.unchecked(variances), evidence
    if diagonal := _stays_low_rank(p, q):
        return _fuse_with_diagonal(a, p.checked(), b, diagonal.checked())
    if _stays_low_rank(q, p):
        return fuse(b, q, a, p)
    return observe(a, p, Evidence(jnp.eye(p.dim, dtype=p.dtype), q, b))


def _fuse_with_diagonal(a: Vector, p: Structure, b: Vector, q: Diagonal) -> Product:
    spreads, both = lax.stop_gradient(p.diagonal()), p.plus_diagonal(q.diag).factorization()
    variances = jnp.where(q.diag == 0, negligible_variance(spreads), q.diag)
    solved = both.inverse_matmat((b - a)[..., None])
    # Variances that are zero take their share first, which only derivatives see.
    left = b - a - q.remainder().matmat(solved)[..., 0]
    mean = jnp.where(q.diag < spreads, b - q.diag * solved[..., 0], a + p.gain(variances, left))
    return mean, p.tilted(quotient(1.0, variances))[0], centred_log_prob(b - a, both, p.dim)


def tilt(p: Structure, shift: Vector, precision: Structure) -> Product:
    """N(x; 0, P) exp(h.x - x^T K x / 2), for singular P and indefinite K too."""
    if diagonal := _stays_low_rank(p, precision):
        covariance, logdet = (p.as_diagonal() or p).checked().tilted(diagonal.diag)
        return covariance.matvec(shift), covariance, (covariance.quadratic_form(shift) - logdet) / 2
    if diagonal := _stays_low_rank(precision, p):
        return _tilt_diagonal(diagonal.checked(), shift, precision)
    # With x = R z, the precision of z is I + R^T K R.
    root = for_multiplying(square_root(p))
    if precision.holds_entries:
        # Beside a vague direction that product would round the identity away. So z is first
        # whitened as if K were the sizes on its diagonal.
        rows = lax.stop_gradient(jnp.sqrt(jnp.abs(precision.diagonal()))[..., None] * root).mT
        whitener = invert_lower(capacitance_root(rows))
        root = rounded_once(matmul(root, whitener.mT))
        lower = cholesky(gram(whitener) + symmetric_part(matmul(root.mT, precision.matmat(root))))
        logdet = -TriangularFactor(whitener).logdet()
    else:
        loadings = precision.root_matmat(root, transpose=True).mT
        lower = lower_root(beside(eye_like(root), loadings), regular=p.dim)
        lower, logdet = precision.remainder().add_to(lower, root.mT, p.dim), 0
    factor = TriangularFactor(lower)
    root = factor.solve(root.mT).mT
    whitened = matvec(root.mT, shift)
    product = Posterior(
        matvec(root, whitened), p, -squared_norm(whitened), logdet + factor.logdet()
    )
    product, remainder = with_prior_remainder(
        product, root, p.remainder(), eye_like(root), precision.to_dense(), shift
    )
    covariance = Cholesky.unchecked(remainder.add_to(lower_root(root)))
    return product.mean, covariance, -(product.quadratic + product.logdet) / 2


def _tilt_diagonal(p: Diagonal, shift: Vector, precision: Structure) -> Product:
    covariance = precision.plus_diagonal(p.finite_inverse()).inverse()
    mean = covariance.matvec(shift)
    # Variances that are zero take their share first, which only derivatives see, in two orders.
    for _ in range(2):
        share = p.remainder().matmat((shift - precision.matvec(mean))[..., None])[..., 0]
        mean = with_value(share + covariance.matvec(shift - precision.matvec(share)), mean)
    return mean, covariance, (total(shift * mean) - precision.tilted(p.diag)[1]) / 2
