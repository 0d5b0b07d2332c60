"""Seeded float32 inputs."""

import numpy as np

_rng = np.random.default_rng(0)


def normal(*shape):
    return _rng.standard_normal(shape, np.float32)


def variances(*shape):
    return _rng.uniform(0.5, 2, shape).astype(np.float32)


def covariance(batch, d):
    root = normal(*batch, d, 2 * d)
    return root @ root.mT / np.float32(2 * d) + np.float32(0.1) * np.eye(d, dtype=np.float32)


def lower(batch, d):
    return np.linalg.cholesky(covariance(batch, d))


def mask(*shape):
    return _rng.uniform(size=shape) < 0.7


def subset(d, size):
    return np.sort(_rng.permutation(d)[:size])


def batch_of(count):
    return () if count == 1 else (count,)


_MATRICES = {
    "Dense": lambda batch, d, r: (covariance(batch, d),),
    "Cholesky": lambda batch, d, r: (lower(batch, d),),
    "Diagonal": lambda batch, d, r: (variances(*batch, d),),
    "LowRank": lambda batch, d, r: (variances(*batch, d), normal(*batch, d, r) / 2),
}


def parameters(structure, count, d, r=0):
    batch = batch_of(count)
    return normal(*batch, d), *_MATRICES[structure](batch, d, r)
