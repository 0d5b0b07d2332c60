"""Textbook formulas in NumPy float64, and random structures beside their dense matrices."""

from typing import ClassVar

import jax
import numpy as np

import gaussjax as gj


def _dense(rng, dim, batch):
    matrix = _cholesky(rng, dim, batch)[1]
    return gj.Dense(matrix), matrix


def _cholesky(rng, dim, batch):
    pivots = rng.uniform(0.7, 1.5, (*batch, dim)) * rng.choice([-1, 1], (*batch, dim))
    lower = np.tril(rng.normal(size=(*batch, dim, dim)), -1) / np.sqrt(dim + 1)
    lower = lower + pivots[..., None] * np.eye(dim)
    return gj.Cholesky(lower), lower @ lower.mT


def _diagonal(rng, dim, batch):
    diag = rng.uniform(0.5, 2, (*batch, dim))
    return gj.Diagonal(diag), diag[..., None] * np.eye(dim)


def _low_rank(rng, dim, batch):
    diag, factor = rng.uniform(0.5, 2, (*batch, dim)), rng.normal(size=(*batch, dim, 2))
    return gj.LowRank(diag, factor), diag[..., None] * np.eye(dim) + factor @ factor.mT


def _isotropic(rng, dim, batch):
    variance = np.asarray(rng.uniform(0.5, 2, batch))
    return gj.Isotropic(variance, dim), variance[..., None, None] * np.eye(dim)


def _gram(rng, dim, batch):
    factor = rng.normal(size=(*batch, dim, 2 * dim + 3)) / np.sqrt(dim + 1)
    return gj.LowRank(None, factor), factor @ factor.mT


def _block_diagonal(rng, dim, batch):
    blocks = _dense(rng, dim // 3, ())[0], _low_rank(rng, dim - dim // 3, batch)[0]
    return gj.BlockDiagonal(*blocks), dense_of(gj.BlockDiagonal(*blocks))


def _kronecker(rng, dim, batch, shift=None):
    columns = 2 if dim % 2 == 0 else 1
    a, b = _dense(rng, dim // columns, batch)[0], _cholesky(rng, columns, ())[0]
    return gj.Kronecker(a, b, shift), dense_of(gj.Kronecker(a, b, shift))


def _posterior(rng, dim, batch):
    scale, factor = rng.uniform(0.5, 2, dim), rng.normal(size=(*batch, dim, 1))
    precision = gj.LowRank(np.ones(dim), rng.normal(size=(dim, 1)))
    structure = gj.LowRankPosterior(scale, precision, factor)
    return structure, dense_of(structure)


class Toeplitz(gj.Structure):
    """A user's structure, with nothing but what it must have."""

    column: jax.Array
    event_ndims: ClassVar = {"column": 1}

    @property
    def dim(self):
        return self.column.shape[-1]

    def to_dense(self):
        return self.column[..., _lags(self.dim)]


def _lags(dim):
    return abs(np.arange(dim)[:, None] - np.arange(dim))


def _toeplitz(rng, dim, batch):
    column = rng.uniform(1, 2, (*batch, 1)) * rng.uniform(0.3, 0.6, (*batch, 1)) ** np.arange(dim)
    return Toeplitz(column), column[..., _lags(dim)]


# These go through `check_structure`. They meet the kinds below only in chosen pairs.
FURTHER_BUILDERS = {
    "Isotropic": _isotropic,
    "Gram": _gram,
    "BlockDiagonal": _block_diagonal,
    "Kronecker": _kronecker,
    "shifted Kronecker": lambda rng, dim, batch: _kronecker(rng, dim, batch, 0.3),
    "LowRankPosterior": _posterior,
    "Toeplitz": _toeplitz,
}
# A structure listed here, and its inverse, go through the conformance suite.
BUILDERS = {
    "Dense": _dense,
    "Cholesky": _cholesky,
    "Diagonal": _diagonal,
    "LowRank": _low_rank,
}
KINDS = [*BUILDERS, *(f"{name}.inverse" for name in BUILDERS)]
FORMS = ["moment", "natural"]


def random_structure(rng, kind, dim, batch=()):
    """A well-conditioned structure of that kind, and its matrix."""
    name, _, inverted = kind.partition(".")
    structure, matrix = (BUILDERS | FURTHER_BUILDERS)[name](rng, dim, batch)
    return (structure.inverse(), np.linalg.inv(matrix)) if inverted else (structure, matrix)


def random_gaussian(rng, kind, dim, batch=(), form="moment"):
    """A normalised Gaussian whose covariance is of that kind, its mean, and its covariance."""
    structure, covariance = random_structure(rng, kind, dim, batch)
    mean = rng.normal(size=(*batch, dim))
    if form == "moment":
        return gj.MomentGaussian(mean, structure, validate=False), mean, covariance
    shift, log_scale = solve(covariance, mean), log_prob(0 * mean, mean, covariance)
    gaussian = gj.NaturalGaussian(shift, structure.inverse(), log_scale, validate=False)
    return gaussian, mean, covariance


def solve(matrix, x):
    return np.linalg.solve(matrix, x[..., None])[..., 0]


def logdet(matrix):
    return np.linalg.slogdet(matrix)[1]


def block(matrix, rows, columns):
    return matrix[..., np.asarray(rows, int)[:, None], np.asarray(columns, int)]


def log_prob(x, mean, covariance):
    offset = x - mean
    quadratic = (offset * solve(covariance, offset)).sum(-1)
    return -(quadratic + logdet(2 * np.pi * covariance)) / 2


def kl_divergence(p_mean, p, q_mean, q):
    offset, ratio = p_mean - q_mean, np.linalg.solve(q, p)
    trace = np.trace(ratio, axis1=-2, axis2=-1)
    return (trace - p.shape[-1] - logdet(ratio) + (offset * solve(q, offset)).sum(-1)) / 2


def condition(mean, covariance, given, values):
    given = np.asarray(given, int) % mean.shape[-1]
    rest = np.setdiff1d(np.arange(mean.shape[-1]), given)
    cross = block(covariance, given, rest)
    gain = np.linalg.solve(block(covariance, given, given), cross).mT
    shift = (gain @ (values - mean[..., given])[..., None])[..., 0]
    return mean[..., rest] + shift, block(covariance, rest, rest) - gain @ cross


def random_lower(rng, dim, batch=()):
    return np.linalg.cholesky(random_structure(rng, "Dense", dim, batch)[1])


def assert_close(actual, expected, tolerance=1e-9):
    """Equal in shape, finite, and within `tolerance` of the largest expected entry, or of 1."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    scale = np.abs(expected).max(initial=1)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=False)


def kind_of(structure):
    """The entry of KINDS that a structure belongs to."""
    if isinstance(structure, gj.Inverse):
        return f"{kind_of(structure.inverse())}.inverse"
    return type(structure).__name__


def dense_of(structure):
    """The matrix that a structure's leaves stand for, in float64 and without gaussjax."""
    if isinstance(structure, gj.Inverse):
        return np.linalg.inv(dense_of(structure.inverse()))
    if isinstance(structure, gj.Isotropic):
        return np.asarray(structure.variance, float)[..., None, None] * np.eye(structure.dim)
    if isinstance(structure, gj.BlockDiagonal):
        units = np.split(np.eye(structure.dim), np.cumsum([b.dim for b in structure.blocks]))
        return sum(u.T @ dense_of(b) @ u for u, b in zip(units, structure.blocks, strict=False))
    if isinstance(structure, gj.Kronecker):
        product = np.einsum("...ik,...jl->...ijkl", dense_of(structure.a), dense_of(structure.b))
        shift = gj.Isotropic(0 if structure.shift is None else structure.shift, structure.dim)
        return product.reshape(*product.shape[:-4], structure.dim, structure.dim) + dense_of(shift)
    if isinstance(structure, gj.LowRankPosterior):
        scale, factor = np.asarray(structure.scale, float), np.asarray(structure.factor, float)
        noise = np.linalg.inv(dense_of(structure.precision))
        return scale[..., None] * noise * scale[..., None, :] + factor @ factor.mT
    if isinstance(structure, Toeplitz):
        return np.asarray(structure.column, float)[..., _lags(structure.dim)]
    leaves = {key.name: np.asarray(x, float) for (key,), x in jax.tree.leaves_with_path(structure)}
    matrix = leaves.get("matrix", 0)
    if "diag" in leaves:
        matrix = matrix + leaves["diag"][..., None] * np.eye(structure.dim)
    for root in (leaves[name] for name in ("lower", "factor") if name in leaves):
        matrix = matrix + root @ root.mT
    return matrix


def moments_of(gaussian):
    """The mean and covariance that a Gaussian's leaves stand for, at its full batch shape."""
    covariance = dense_of(gaussian.covariance)
    if isinstance(gaussian, gj.MomentGaussian):
        mean = np.asarray(gaussian.mean, float)
    else:
        mean = (covariance @ np.asarray(gaussian.shift, float)[..., None])[..., 0]
    shape = (*gaussian.batch_shape, gaussian.dim)
    return np.broadcast_to(mean, shape), np.broadcast_to(covariance, (*shape, gaussian.dim))


def assert_all_close(actual, expected, tolerance=1e-9):
    """`assert_close` for each named result, reading structures and Gaussians from their leaves."""
    assert actual.keys() == expected.keys()
    for name, value in actual.items():
        if isinstance(value, gj.Structure):
            value = dense_of(value)
        elif isinstance(value, gj.Gaussian):
            value = moments_of(value)
        parts = (value, expected[name]) if isinstance(value, tuple) else ([value], [expected[name]])
        try:
            for part, right in zip(*parts, strict=True):
                assert_close(part, right, tolerance)
        except AssertionError as error:
            error.add_note(f"in {name}")
            raise
