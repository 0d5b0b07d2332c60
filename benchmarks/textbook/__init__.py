"""The best plain `jax.numpy` code for operations that no peer has."""

import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular


def matvec(matrix, x):
    return jnp.einsum("...ij,...j->...i", matrix, x)


def regress(given, cross, rest, residual):
    """One Cholesky factor and one solve give the shift, the Schur complement and the density."""
    lower = jnp.linalg.cholesky(given)
    solved = solve_triangular(lower, jnp.concatenate([cross, residual[..., None]], -1), lower=True)
    weights, whitened = solved[..., :-1], solved[..., -1]
    return matvec(weights.mT, whitened), rest - weights.mT @ weights, _density(lower, whitened)


def _density(lower, whitened):
    logdet = jnp.log(jnp.diagonal(lower, axis1=-2, axis2=-1)).sum(-1)
    return -(whitened**2 + jnp.log(2 * jnp.pi)).sum(-1) / 2 - logdet


def log_prob(x, covariance):
    lower = jnp.linalg.cholesky(covariance)
    return _density(lower, solve_triangular(lower, x[..., None], lower=True)[..., 0])


def condition(mean, covariance, given, rest, values):
    rows = covariance[..., given, :]
    blocks = rows[..., given], rows[..., rest], covariance[..., rest, :][..., rest]
    shift, schur, _ = regress(*blocks, values - mean[..., given])
    return mean[..., rest] + shift, schur


def update(mean, covariance, matrix, noise, y):
    """The covariance form, with a vector of noise variances."""
    cross = matrix @ covariance
    given = cross @ matrix.mT + noise[..., None] * jnp.eye(y.shape[-1])
    shift, posterior, evidence = regress(given, cross, covariance, y - matvec(matrix, mean))
    return mean + shift, posterior, evidence


def update_tall(mean, covariance, matrix, noise, y):
    """The normal equations."""
    weighted, residual = matrix / noise[:, None], y - matrix @ mean
    lower = jnp.linalg.cholesky(jnp.linalg.inv(covariance) + weighted.T @ matrix)
    root = solve_triangular(lower, jnp.eye(len(mean)), lower=True)
    scores = root @ (residual @ weighted)
    logdet = 2 * jnp.log(jnp.diag(lower)).sum() + jnp.linalg.slogdet(covariance)[1]
    misfit = (residual**2 / noise + jnp.log(2 * jnp.pi * noise)).sum() - scores @ scores
    return mean + scores @ root, root.T @ root, -(misfit + logdet) / 2


def _restricted(covariance, mask):
    return jnp.where(mask[..., None] & mask[..., None, :], covariance, jnp.eye(mask.shape[-1]))


def masked_log_prob(x, mean, covariance, mask):
    value = log_prob(jnp.where(mask, x - mean, 0), _restricted(covariance, mask))
    return value + (~mask).sum(-1) * jnp.log(2 * jnp.pi) / 2


def impute(x, mean, covariance, mask):
    cross, residual = jnp.where(mask[..., None], covariance, 0), jnp.where(mask, x - mean, 0)
    shift, schur, _ = regress(_restricted(covariance, mask), cross, covariance, residual)
    return mean + shift, jnp.diagonal(schur, axis1=-2, axis2=-1)


def low_rank_dense(diag, factor):
    return diag[..., None] * jnp.eye(diag.shape[-1]) + factor @ factor.mT


def kl(p_mean, p, q_mean, q):
    p, q = jnp.linalg.cholesky(p), jnp.linalg.cholesky(q)
    solved = solve_triangular(q, jnp.column_stack([p, p_mean - q_mean]), lower=True)
    return ((solved**2).sum() - len(p)) / 2 + jnp.log(jnp.diag(q) / jnp.diag(p)).sum()
