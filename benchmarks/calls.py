"""Cells for calls that the named groups leave out, against `jax.numpy` code."""

import functools

import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve, solve_triangular

import gaussjax as gj
from benchmarks import data, textbook
from benchmarks.gaussians import parameters
from benchmarks.harness import US, Cell
from benchmarks.textbook import matvec


class _Moments:
    """A mean with a covariance or its factor. `jit` drops whichever is not used."""

    def __init__(self, structure, mean, matrix):
        self.structure, self.mean, self.matrix = structure, mean, matrix

    @functools.cached_property
    def covariance(self):
        return self.matrix if self.structure == "Dense" else self.lower @ self.lower.mT

    @functools.cached_property
    def lower(self):
        return jnp.linalg.cholesky(self.matrix) if self.structure == "Dense" else self.matrix

    def whiten(self, x):
        return solve_triangular(self.lower, (x - self.mean)[..., None], lower=True)[..., 0]

    def logdet(self):
        return 2 * jnp.log(jnp.diagonal(self.lower, axis1=-2, axis2=-1)).sum(-1)

    def solve(self, columns):
        return cho_solve((self.lower, True), columns)

    def inverse(self):
        return self.solve(jnp.broadcast_to(jnp.eye(self.mean.shape[-1]), self.matrix.shape))

    def affine(self, a):
        return matvec(a, self.mean), a @ self.covariance @ a.mT


def _arrays(gaussian):
    return gaussian.mean, gaussian.covariance_matrix


def _natural(g):
    return gj.NaturalGaussian(g.mean, g.covariance, validate=False)


def _half(g):
    return slice(0, g.mean.shape[-1] // 2), slice(g.mean.shape[-1] // 2, None)


def _product(p, q, a):
    total = p.covariance + q.covariance
    return textbook.regress(total, p.covariance, p.covariance, q.mean - p.mean)


def _fused(p, q, a):
    posterior, log_evidence = p.product(q)
    return posterior.mean - p.mean, posterior.covariance_matrix, log_evidence


def _wasserstein(p, q, a):
    values = jnp.linalg.eigvalsh(p.lower.mT @ q.covariance @ p.lower)
    traces = jnp.trace(p.covariance + q.covariance, axis1=-2, axis2=-1)
    return ((p.mean - q.mean) ** 2).sum(-1) + traces - 2 * jnp.sqrt(values).sum(-1)


def _cross_entropy(p, q, a):
    spread = (solve_triangular(q.lower, p.lower, lower=True) ** 2).sum((-2, -1))
    quadratic = (q.whiten(p.mean) ** 2 + jnp.log(2 * jnp.pi)).sum(-1)
    return (spread + quadratic + q.logdet()) / 2


def _predicted(p, q, a):
    mean, covariance = p.affine(a)
    return mean, covariance + jnp.eye(a.shape[-2])


def _gain(p, q, a):
    cross = a @ p.covariance
    return (_Moments("Dense", None, cross @ a.mT + jnp.eye(a.shape[-2])).solve(cross).mT,)


def _natural_marginal(p, q, a):
    (kept, gone), k = _half(p), p.covariance
    blocks = k[..., gone, gone], k[..., gone, kept], k[..., kept, kept]
    moved, precision, _ = textbook.regress(*blocks, p.mean[..., gone])
    return p.mean[..., kept] - moved, precision


def _integrated(p, q, a):
    result = _natural(p).marginal(_half(p)[0])
    return result.shift, result.precision_matrix


def _log_integral(p, q, a):
    quadratic = (p.whiten(2 * p.mean) ** 2 + jnp.log(2 * jnp.pi)).sum(-1)
    return (quadratic - p.logdet()) / 2


def _map(a):
    return gj.LinearGaussian(a, 1.0, validate=False)


# Ours and the textbook's, from two Gaussians and a matrix with half as many rows as columns.
ON_GAUSSIANS = {
    "variance": (
        lambda p, q, a: p.variance,
        lambda p, q, a: (
            jnp.diagonal(p.matrix, axis1=-2, axis2=-1)
            if p.structure == "Dense"
            else (p.lower**2).sum(-1)
        ),
    ),
    "precision_matrix": (lambda p, q, a: (p.precision_matrix,), lambda p, q, a: (p.inverse(),)),
    "whiten": (lambda p, q, a: (p.whiten(q.mean),), lambda p, q, a: (p.whiten(q.mean),)),
    "unwhiten": (
        lambda p, q, a: (p.unwhiten(q.mean),),
        lambda p, q, a: (p.mean + matvec(p.lower, q.mean),),
    ),
    "entropy": (
        lambda p, q, a: p.entropy(),
        lambda p, q, a: (p.logdet() + a.shape[-1] * (1 + jnp.log(2 * jnp.pi))) / 2,
    ),
    "marginal": (
        lambda p, q, a: _arrays(p.marginal(_half(p)[1])),
        lambda p, q, a: (p.mean[..., _half(p)[1]], p.covariance[..., _half(p)[1], _half(p)[1]]),
    ),
    "affine": (lambda p, q, a: _arrays(p.affine(a)), lambda p, q, a: p.affine(a)),
    "add_independent": (
        lambda p, q, a: _arrays(p.add_independent(q)),
        lambda p, q, a: (p.mean + q.mean, p.covariance + q.covariance),
    ),
    "product": (_fused, _product),
    "cross_entropy": (lambda p, q, a: p.cross_entropy(q), _cross_entropy),
    "wasserstein2_squared": (lambda p, q, a: p.wasserstein2_squared(q), _wasserstein),
    "principal_axes": (
        lambda p, q, a: (p.principal_axes()[0],),
        lambda p, q, a: (jnp.linalg.eigvalsh(p.covariance)[..., ::-1],),
    ),
    "to_natural": (
        lambda p, q, a: (p.to_natural().shift,),
        lambda p, q, a: (p.solve(p.mean[..., None])[..., 0],),
    ),
    "natural marginal": (_integrated, _natural_marginal),
    "log_integral": (lambda p, q, a: _natural(p).log_integral(), _log_integral),
    "LinearGaussian.marginal": (lambda p, q, a: _arrays(_map(a).marginal(p)), _predicted),
    "reverse": (lambda p, q, a: (_map(a).reverse(p).matrix,), _gain),
}


def on_gaussians(name, structure, count, d):
    ours, theirs = ON_GAUSSIANS[name]

    def gaussian(mean, matrix):
        return gj.MomentGaussian(mean, getattr(gj, structure)(matrix), validate=False)

    def contestant(call, make):
        return lambda a, *arrays: call(make(*arrays[:2]), make(*arrays[2:]), a)

    matrix = data.normal(*data.batch_of(count), d // 2, d) / np.float32(d**0.5)
    return Cell(
        f"{name} {structure} n={count} d={d}",
        (matrix, *parameters(structure, count, d), *parameters(structure, count, d)),
        {
            US: contestant(ours, gaussian),
            "textbook": contestant(theirs, functools.partial(_Moments, structure)),
        },
    )


def _woodbury(inverse, u, v):
    solved = inverse @ u
    return inverse - solved @ jnp.linalg.solve(jnp.eye(u.shape[-1]) + v.mT @ solved, v.mT @ inverse)


def _quarters(a):
    half = a.shape[-1] // 2
    return a[..., :half, :half], a[..., :half, half:], a[..., half:, :half], a[..., half:, half:]


def _schur(a, b, c, d):
    return a - b @ jnp.linalg.solve(d, c)


def _sample_moments(x):
    centred = x - x.mean(-2, keepdims=True)
    return x.mean(-2), centred.mT @ centred / x.shape[-2]


# Ours and the textbook's, from a definite matrix, a thin one, and rows of data.
ON_ARRAYS = {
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
        lambda a, u, x: _arrays(gj.MomentGaussian.from_samples(x)),
        lambda a, u, x: _sample_moments(x),
    ),
}


def on_arrays(name, count, d):
    batch = data.batch_of(count)
    thin = data.normal(*batch, d, -(-d // 8)) / np.float32(d**0.5)
    inputs = data.covariance(batch, d), thin, data.normal(*batch, 3 * d, d)
    return Cell(
        f"{name} n={count} d={d}", inputs, dict(zip((US, "textbook"), ON_ARRAYS[name], strict=True))
    )
