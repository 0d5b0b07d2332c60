"""The spread of a covariance along the coordinate axes, and along its principal ones."""

import jax
import jax.numpy as jnp

from gaussjax.linalg.arrays import Vector, quotient
from gaussjax.linalg.kinks import length, no_derivative, with_ties
from gaussjax.linalg.spectral import Spectrum, spectrum
from gaussjax.structures.cholesky import Cholesky
from gaussjax.structures.conversion import as_diagonal
from gaussjax.structures.dense import Dense
from gaussjax.structures.inverse import Inverse
from gaussjax.structures.low_rank import LowRank
from gaussjax.structures.structure import Structure


def standard_deviations(covariance: Structure) -> Vector:
    """The roots of the diagonal.

    At zero, the slope in a stored variance is infinite, and given as NaN. In a row of a stored
    root it is a length, whose gradient is zero there.
    """
    variance = covariance.diagonal()
    if isinstance(covariance, Cholesky):
        return length(variance, covariance.root())
    if isinstance(covariance, LowRank):
        return length(variance, covariance.factor) + no_derivative(variance == 0, covariance.diag)
    return length(variance, variance[..., None][..., :0]) + no_derivative(variance == 0, variance)


def principal_axes(covariance: Structure, k: int) -> Spectrum:
    """The k largest eigenvalues, as accurate as the stored entries allow, and their vectors."""
    if k == 0:
        nothing = jnp.zeros((*covariance.batch_shape, covariance.dim, 0), covariance.dtype)
        return Spectrum(nothing.sum(-2), nothing)
    if diagonal := as_diagonal(covariance):
        return _of_diagonal(diagonal.diag, k)
    if isinstance(covariance, Inverse):
        values, vectors = _spectrum(covariance.inner, k, smallest=True)
        return Spectrum(quotient(1.0, values), vectors)
    return _spectrum(covariance, k, smallest=False)


def _of_diagonal(diag: Vector, k: int) -> Spectrum:
    order = jnp.argsort(-diag)[..., : k + 1]
    values = jnp.take_along_axis(diag, order, -1)
    tied = values[..., :-1] == values[..., 1:]
    tied = jnp.concatenate([tied, jnp.zeros_like(order[..., :1], bool)], -1)[..., :k]
    axes = jax.nn.one_hot(order[..., :k], diag.shape[-1], dtype=diag.dtype).mT
    return Spectrum(with_ties(values[..., :k], tied, coupled=False), axes)


def _spectrum(matrix: Structure, k: int, smallest: bool) -> Spectrum:
    if isinstance(matrix, Dense):
        return spectrum(matrix.matrix, None, k, smallest)
    if isinstance(matrix, LowRank):
        return spectrum(matrix.diag[..., None], matrix.factor, k, smallest)
    root = matrix.root()
    return spectrum(jnp.zeros((matrix.dim, 0), root.dtype), root, k, smallest)
