"""Cells for the calls on plain arrays, against `jax.numpy` code."""

import jax.numpy as jnp
import numpy as np

import gaussjax as gj
from benchmarks import data
from benchmarks.harness import US, Cell
from benchmarks.textbook import matvec


def _sherman_morrison(inverse, u, v):
    left, right = matvec(inverse, u), matvec(inverse.mT, v)
    left = left / (1 + (v * left).sum(-1, keepdims=True))
    return inverse - left[..., None] * right[..., None, :]


def _woodbury(inverse, u, v):
    solved = inverse @ u
    return inverse - solved @ jnp.linalg.solve(jnp.eye(u.shape[-1]) + v.mT @ solved, v.mT @ inverse)


def _quarters(a):
    half = a.shape[-1] // 2
    return a[..., :half, :half], a[..., :half, half:], a[..., half:, :half], a[..., half:, half:]


def _schur(a, b, c, d):
    return a - b @ jnp.linalg.solve(d, c)


def _fitted(x):
    gaussian = gj.MomentGaussian.from_samples(x)
    return gaussian.mean, gaussian.covariance.matrix


def _sample_moments(x):
    centred = x - x.mean(-2, keepdims=True)
    return x.mean(-2), centred.mT @ centred / x.shape[-2]


# Ours and the textbook's, from a definite matrix, a thin one, and rows of data.
CALLS = {
    "cholesky_update": (
        lambda a, u, x: (gj.linalg.cholesky_update(a, u),),
        lambda a, u, x: (jnp.linalg.cholesky(jnp.tril(a) @ jnp.tril(a).mT + u @ u.mT),),
    ),
    "sherman_morrison": (
        lambda a, u, x: (gj.linalg.sherman_morrison(a, u[..., 0], u[..., 0]),),
        lambda a, u, x: (_sherman_morrison(a, u[..., 0], u[..., 0]),),
    ),
    "woodbury": (
        lambda a, u, x: (gj.linalg.woodbury(a, u, u),),
        lambda a, u, x: (_woodbury(a, u, u),),
    ),
    "slogdet_update": (
        lambda a, u, x: gj.linalg.slogdet_update(a, u, u)[1],
        lambda a, u, x: jnp.linalg.slogdet(jnp.eye(u.shape[-1]) + u.mT @ (a @ u))[1],
    ),
    "schur_complement": (
        lambda a, u, x: (gj.linalg.schur_complement(*_quarters(a)),),
        lambda a, u, x: (_schur(*_quarters(a)),),
    ),
    "block_inverse": (
        lambda a, u, x: gj.linalg.block_inverse(*_quarters(a)),
        lambda a, u, x: _quarters(jnp.linalg.inv(a)),
    ),
    "triangularize": (
        lambda a, u, x: (jnp.abs(gj.linalg.triangularize(x.mT)),),
        lambda a, u, x: (jnp.abs(jnp.linalg.qr(x, "r").mT),),
    ),
    "from_samples": (
        lambda a, u, x: _fitted(x),
        lambda a, u, x: _sample_moments(x),
    ),
}


def cell(name, count, d):
    batch = data.batch_of(count)
    thin = data.normal(*batch, d, -(-d // 8)) / np.float32(d**0.5)
    inputs = data.covariance(batch, d), thin, data.normal(*batch, 3 * d, d)
    return Cell(
        f"{name} n={count} d={d}", inputs, dict(zip((US, "textbook"), CALLS[name], strict=True))
    )
