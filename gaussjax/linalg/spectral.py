"""Eigenvectors of symmetric matrices, and the orthogonal matrix nearest to any square one."""

import jax.numpy as jnp
from jaxtyping import Array

from gaussjax.linalg.arrays import Square, Vector, diagonal, eps, matmul, symmetric_part
from gaussjax.linalg.primitive import Kernel, Target
from gaussjax.linalg.schedule import in_library


def eigh(matrix: Square) -> tuple[Vector, Square]:
    """Eigenvalues in descending order, and eigenvectors as columns."""
    if matrix.size == 0:
        return diagonal(matrix), matrix
    values, vectors = _eigh(matrix)
    return values[..., 0, :], vectors


def _find_eigenpairs(target: Target, matrix: Square) -> list[Array]:
    values, vectors = in_library(target, jnp.linalg.eigh, matrix)
    return [values[..., None, ::-1], vectors[..., ::-1]]


_eigh = Kernel("eigh", _find_eigenpairs, lambda matrix: [matrix[..., :1, :], matrix])


@_eigh.defjvp
def _eigh_jvp(matrix: Square, tangent: Square) -> tuple:
    values, vectors = _eigh(matrix)
    change = matmul(vectors.mT, matmul(symmetric_part(tangent), vectors))
    gaps = values - values.mT
    # Within a repeated eigenvalue any basis serves, so none turns.
    turn = change * jnp.where(gaps == 0, 0, 1 / jnp.where(gaps == 0, 1, gaps))
    return [values, vectors], [diagonal(change)[..., None, :], matmul(vectors, turn)]


def nearest_orthogonal(matrix: Square) -> Square:
    """U V^T, for the singular value decomposition U S V^T."""
    return _polar(matrix)[0] if matrix.size else matrix


def _find_polar(target: Target, matrix: Square) -> list[Array]:
    left, _, right = in_library(target, jnp.linalg.svd, matrix)
    return [matmul(left, right)]


_polar = Kernel("polar", _find_polar, lambda matrix: [matrix])


@_polar.defjvp
def _polar_jvp(matrix: Square, tangent: Square) -> tuple:
    orthogonal = nearest_orthogonal(matrix)
    values, vectors = eigh(symmetric_part(matmul(orthogonal.mT, matrix)))
    change = matmul(matmul(orthogonal, vectors).mT, matmul(tangent, vectors))
    sums = values[..., None] + values[..., None, :]
    is_free = sums <= eps(matrix) * values[..., :1, None]
    turn = jnp.where(is_free, 0, (change - change.mT) / jnp.where(is_free, 1, sums))
    return [orthogonal], [matmul(matmul(orthogonal, vectors), matmul(turn, vectors.mT))]
