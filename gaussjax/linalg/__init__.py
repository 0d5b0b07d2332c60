"""Batched, differentiable kernels: arrays in, arrays out."""

from gaussjax.linalg.identities import (
    block_inverse,
    schur_complement,
    sherman_morrison,
    slogdet_update,
    woodbury,
)
from gaussjax.linalg.orthogonal import triangularize
from gaussjax.linalg.updates import cholesky_update

__all__ = [
    "block_inverse",
    "cholesky_update",
    "schur_complement",
    "sherman_morrison",
    "slogdet_update",
    "triangularize",
    "woodbury",
]
