"""Derivatives of a posterior in a variance of its prior that is exactly zero.

Such a variance, Z, makes the prior's mean random. For a likelihood with precision K, moving that
mean by m moves the posterior's by T m, where T = I - P K for the posterior's covariance P, and the
log evidence has curvature -K T in it. The formulas here hold to second order in Z.
"""

import jax.numpy as jnp
from jaxtyping import Array

from gaussjax.gaussians.bayes.evidence import Posterior
from gaussjax.linalg.arrays import Square, Vector, diagonal, eye_like, gram, inner, total
from gaussjax.linalg.product import Matrix, matmul
from gaussjax.linalg.remainder import Remainder
from gaussjax.linalg.tangents import in_derivatives


def with_prior_remainder(
    posterior: Posterior, root: Square, remainder: Remainder, a: Matrix, b: Matrix, t: Vector
) -> tuple[Posterior, Remainder]:
    """The posterior with those derivatives, and what its `root` lacks of them.

    The likelihood has precision A^T B and shift A^T t.
    """
    if remainder.matrix is None or root.size == 0:
        return posterior, remainder
    mean, covariance, *scalars = posterior
    columns = mean[..., None], *(each[..., None, None] for each in scalars), t[..., None]
    mean, *scalars = _moved(*columns, root, a, b, *remainder)
    (matrix,) = _widened(jnp.zeros_like(root), root, a, b, *remainder)
    posterior = Posterior(mean[..., 0], covariance, *(each[..., 0, 0] for each in scalars))
    return posterior, remainder._replace(matrix=matrix)


def _response(root: Square, a: Matrix, b: Matrix, *remainder: Matrix) -> tuple[Square, ...]:
    """T, K T Z, and the covariance Z (I + K T Z)^-1 that the data leave to the prior's mean."""
    information = matmul(a.mT, b)
    response = eye_like(root) - matmul(gram(root), information)
    z = Remainder(*remainder).matmat(eye_like(root))
    ratio = matmul(matmul(information, response), z)
    return response, ratio, z - matmul(z, ratio)


def _move(mean: Matrix, quadratic: Matrix, logdet: Matrix, t: Matrix, *rest: Matrix) -> list[Array]:
    (response, ratio, left), (a, b) = _response(*rest), rest[1:3]
    slope = matmul(a.mT, t - matmul(b, mean))
    step, growth = matmul(left, slope), total(diagonal(ratio)) - inner(ratio, ratio.mT) / 2
    quadratic = quadratic - matmul(slope.mT, step)
    return [mean + matmul(response, step), quadratic, logdet + growth[..., None, None]]


def _widen(zeros: Square, *rest: Matrix) -> list[Array]:
    response, _, left = _response(*rest)
    return [matmul(response, matmul(left, response.mT))]


_moved = in_derivatives("moved", 3, Remainder.is_flagged, _move)
_widened = in_derivatives("widened", 1, Remainder.is_flagged, _widen)
