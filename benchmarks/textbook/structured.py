"""Kronecker products, blocks and low-rank updates, as people write them by hand."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from benchmarks.textbook import log_prob, matvec

_LOG_TWO_PI = 1.8378770664093453


def _squares(x):
    return (x * x).sum((-2, -1))


def _solve(lower, columns):
    return solve_triangular(lower, columns, lower=True)


class MatrixNormal(NamedTuple):
    mean: jax.Array
    a: jax.Array
    b: jax.Array

    def logdet(self):
        logs = (jnp.log(jnp.diagonal(x)).sum() for x in (self.a, self.b))
        return 2 * (len(self.b) * next(logs) + len(self.a) * next(logs))

    def distance(self, x):
        # Every point's columns, and then its rows, go through one solve.
        (m, n), batch = self.mean.shape, x.shape[:-2]
        first = _solve(self.a, jnp.moveaxis(x - self.mean, -2, 0).reshape(m, -1))
        second = _solve(self.b, first.reshape(-1, n).T)
        return (second.reshape(n, m, *batch) ** 2).sum((0, 1))

    def log_prob(self, x):
        return -(self.distance(x) + self.logdet() + self.mean.size * _LOG_TWO_PI) / 2

    def kl_divergence(self, other):
        trace = _squares(_solve(other.a, self.a)) * _squares(_solve(other.b, self.b))
        logs = other.logdet() - self.logdet()
        return (trace - self.mean.size + logs + other.distance(self.mean)) / 2

    def sample(self, key, shape):
        noise = jax.random.normal(key, shape + self.mean.shape, self.mean.dtype)
        return self.mean + self.a @ noise @ self.b.T


class ShiftedMatrixNormal:
    """By `eigh` of each factor, whose derivative is NaN at a repeated eigenvalue."""

    def __init__(self, mean, a, b, shift):
        self.mean, self.a, self.b, self.shift = mean, a, b, shift
        (rows, self.u), (columns, self.v) = jnp.linalg.eigh(a), jnp.linalg.eigh(b)
        self.values = jnp.outer(rows, columns) + shift

    def distance(self, x):
        return ((self.u.T @ (x - self.mean) @ self.v) ** 2 / self.values).sum((-2, -1))

    def log_prob(self, x):
        return -(self.distance(x) + (jnp.log(self.values) + _LOG_TWO_PI).sum()) / 2

    def kl_divergence(self, other):
        rows, columns = ((q * (x @ q)).sum(0) for x, q in ((self.a, other.u), (self.b, other.v)))
        ratios = (jnp.outer(rows, columns) + self.shift) / other.values
        terms = ratios - 1 + jnp.log(other.values / self.values)
        return (terms.sum() + other.distance(self.mean)) / 2

    def sample(self, key, shape):
        first, second = jax.random.split(key)
        roots = MatrixNormal(self.mean, *map(jnp.linalg.cholesky, (self.a, self.b)))
        noise = jax.random.normal(second, shape + self.mean.shape, self.mean.dtype)
        return roots.sample(first, shape) + jnp.sqrt(self.shift) * noise


def isotropic_log_prob(x, mean, variance):
    distance = ((x - mean) ** 2).sum(-1) / variance
    return -(distance + x.shape[-1] * (jnp.log(variance) + _LOG_TWO_PI)) / 2


def blocks_log_prob(x, first, second):
    cut = first.shape[-1]
    return log_prob(x[..., :cut], first) + log_prob(x[..., cut:], second)


def distance_of_factors(u, v):
    return _squares(u) + _squares(v) - 2 * jnp.linalg.svd(u.mT @ v, compute_uv=False).sum(-1)


def low_rank_update(y, matrix, mean, diag, factor):
    """The Kalman mean, variances and evidence, for unit noise. The variances are a difference."""
    cross = matrix * diag[..., None, :] + matrix @ factor @ factor.mT
    lower = jnp.linalg.cholesky(cross @ matrix.mT + jnp.eye(y.shape[-1], dtype=y.dtype))
    weights, whitened = _solve(lower, cross), _solve(lower, (y - matvec(matrix, mean))[..., None])
    variance = diag + (factor**2).sum(-1) - (weights**2).sum(-2)
    logs = 2 * jnp.log(jnp.diagonal(lower, axis1=-2, axis2=-1)) + _LOG_TWO_PI
    evidence = -(_squares(whitened) + logs.sum(-1)) / 2
    return mean + matvec(weights.mT, whitened[..., 0]), variance, evidence
