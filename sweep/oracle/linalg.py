"""The kernels of `gaussjax.linalg`."""

import numpy as np

from sweep import jet
from sweep.oracle.matrices import gram, outer


def triangularize(root):
    return _factor(gram(root))


def cholesky_update(factor, vectors, downdate=False, lower=True):
    change = -gram(vectors) if downdate else gram(vectors)
    if lower:
        return _factor(gram(factor) + change)
    result = _factor(gram(factor.mT) + change)
    return result.mT.against(result.scale.mT)


def woodbury(inverse, u, v):
    return _measured(jet.solve(np.eye(u.shape[-2]) + inverse @ u @ v.mT, inverse))


def sherman_morrison(inverse, u, v):
    return woodbury(inverse, u[..., None], v[..., None])


def slogdet_update(inverse, u, v):
    sign, logdet = jet.slogdet(np.eye(u.shape[-1]) + v.mT @ inverse @ u)
    return sign, jet.total(logdet, jet.Jet(0).against(u.shape[-1]))


def schur_complement(a, b, c, d):
    return _measured(a - b @ jet.solve(d, c))


def block_inverse(a, b, c, d):
    whole = jet.concatenate([jet.concatenate([a, b], -1), jet.concatenate([c, d], -1)], -2)
    inverse = _measured(jet.solve(whole, np.eye(whole.shape[-1])))
    halves = slice(None, a.shape[-1]), slice(a.shape[-1], None)
    blocks = [(..., rows, columns) for rows in halves for columns in halves]
    return tuple(inverse[block].against(inverse.scale[block]) for block in blocks)


def _factor(matrix):
    lower = jet.cholesky(matrix)
    return lower.against(np.sqrt(matrix.diagonal().value)[..., None] + 0 * lower.value)


def _measured(matrix):
    """A square matrix with no symmetry is measured against its rows and its columns."""
    size = abs(matrix.value)
    return matrix.against(np.sqrt(outer(size.max(-1), size.max(-2))))
