"""Products of Gaussian functions, on their parameters."""

import jax.numpy as jnp
from jax import lax

from gaussjax.gaussians.bayes import observe
from gaussjax.gaussians.density import centred_log_prob
from gaussjax.gaussians.evidence import Evidence, Posterior
from gaussjax.gaussians.zero_variance import with_prior_remainder
from gaussjax.linalg.arrays import (
    Scalar,
    Vector,
    beside,
    eye_like,
    gram,
    matmul,
    matvec,
    nan_unless,
    quotient,
    squared_norm,
    symmetric_part,
    total,
)
from gaussjax.linalg.memory import rounded_once
from gaussjax.linalg.orthogonal import lower_root
from gaussjax.linalg.sums import capacitance_root
from gaussjax.linalg.tangents import for_multiplying
from gaussjax.linalg.triangular import cholesky, invert_lower
from gaussjax.structures.cholesky import Cholesky
from gaussjax.structures.conversion import as_diagonal, square_root
from gaussjax.structures.dense import Dense
from gaussjax.structures.diagonal import Diagonal
from gaussjax.structures.factor import TriangularFactor
from gaussjax.structures.structure import Structure

# The mean and covariance of a normalised product, and the log of its integral.
Product = tuple[Vector, Structure, Scalar]


def entrywise(matrix: Structure) -> Dense | Diagonal:
    """The matrix as a structure that is linear in its leaf, and so may be indefinite."""
    return as_diagonal(matrix) or Dense.unchecked(matrix.to_dense())


def add_precisions(first: Structure, second: Structure) -> Structure:
    """The sum of two matrices that may be indefinite."""
    if (one := as_diagonal(first)) and (other := as_diagonal(second)):
        return one.plus_diagonal(other.diag)
    return Dense.unchecked(first.to_dense() + second.to_dense())


def fuse(a: Vector, p: Structure, b: Vector, q: Structure) -> Product:
    """N(x; a, P) N(x; b, Q)."""
    if (one := as_diagonal(p)) and (other := as_diagonal(q)):
        one, other = one.checked(), other.checked()
        both = Diagonal.unchecked(one.diag + other.diag)
        to_b, to_a = quotient(one.diag, both.diag), quotient(other.diag, both.diag)
        # From the nearer mean, so that the other's rounding counts only as much as it does.
        mean = jnp.where(to_b < to_a, a + to_b * (b - a), b + to_a * (a - b))
        variances = jnp.where(to_b < to_a, to_a * one.diag, to_b * other.diag)
        return (
            mean,
            Diagonal.unchecked(variances),
            centred_log_prob(b - a, both.factor_out(), p.dim),
        )
    return observe(a, p, Evidence(jnp.eye(p.dim, dtype=p.dtype), q, b))


def tilt(p: Structure, shift: Vector, precision: Structure) -> Product:
    """N(x; 0, P) exp(h.x - x^T K x / 2), for singular P and indefinite K too."""
    if (one := as_diagonal(p)) and (other := as_diagonal(precision)):
        growth = 1 + one.checked().diag * other.diag
        variance = nan_unless(growth > 0, one.diag / growth)
        mean = variance * shift
        return mean, Diagonal.unchecked(variance), total(mean * shift - jnp.log(growth)) / 2
    # With x = R z, the precision of z is I + R^T K R.
    root = for_multiplying(square_root(p))
    if isinstance(precision, Dense | Diagonal):
        # Beside a vague direction that product would round the identity away. So z is first
        # whitened as if K were the sizes on its diagonal.
        rows = lax.stop_gradient(jnp.sqrt(jnp.abs(precision.diagonal()))[..., None] * root).mT
        whitener = invert_lower(capacitance_root(rows))
        root = rounded_once(matmul(root, whitener.mT))
        lower = cholesky(gram(whitener) + symmetric_part(matmul(root.mT, precision.multiply(root))))
        logdet = -TriangularFactor(whitener).logdet()
    else:
        loadings = precision.root_multiply(root, transpose=True).mT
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
