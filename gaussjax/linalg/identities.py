"""Inverses and determinants of updated and partitioned matrices, symmetric or not."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gaussjax.inputs import (
    Values,
    as_vectors,
    broadcast_batches,
    check_matrix,
    check_square,
    compiled,
)
from gaussjax.linalg import lanes
from gaussjax.linalg.arrays import (
    Matrix,
    Scalar,
    Square,
    broadcast_matrices,
    diagonal,
    eye_like,
    inner,
    lower_blocks,
    matmul,
)
from gaussjax.linalg.primitive import Kernel, Target
from gaussjax.linalg.schedule import avoids_library, in_lanes, in_library


@compiled()
def sherman_morrison(inverse: Values, u: Values, v: Values) -> Float[Array, "... d d"]:
    """(A + u v^T)^-1 = A^-1 - A^-1 u v^T A^-1 / (1 + v^T A^-1 u), from A^-1. O(d^2)."""
    check_square("inverse", inverse)
    u, v = as_vectors("u", u, inverse.shape[-1]), as_vectors("v", v, inverse.shape[-1])
    return woodbury(inverse, u[..., None], v[..., None])


@compiled()
def woodbury(inverse: Values, u: Values, v: Values) -> Float[Array, "... d d"]:
    """(A + U V^T)^-1 = A^-1 - A^-1 U (I + V^T A^-1 U)^-1 V^T A^-1, from A^-1. O(d^2 k)."""
    solved, capacitance = _capacitance(inverse, u, v)
    return inverse - matmul(solved, matmul(_inverse(capacitance)[0], matmul(v.mT, inverse)))


@compiled()
def slogdet_update(inverse: Values, u: Values, v: Values) -> tuple[Scalar, Scalar]:
    """The sign and log of det(A + U V^T) / det(A) = det(I + V^T A^-1 U), from A^-1. O(d^2 k)."""
    _, sign, logdet = _inverse(_capacitance(inverse, u, v)[1])
    return sign[..., 0, 0], logdet[..., 0, 0]


@compiled()
def schur_complement(a: Values, b: Values, c: Values, d: Values) -> Float[Array, "... m n"]:
    """A - B D^-1 C, for square D. Cubic in the sizes of the blocks."""
    _check_blocks(a, b, c, d)
    return a - matmul(b, matmul(_inverse(d)[0], c))


@compiled()
def block_inverse(
    a: Values, b: Values, c: Values, d: Values
) -> tuple[Matrix, Matrix, Matrix, Matrix]:
    """The four blocks of the inverse of [[A, B], [C, D]], in that order. O((m + n)^3).

    Pivots are chosen across blocks, so neither A nor D need be invertible.
    """
    check_square("a", a)
    _check_blocks(a, b, c, d)
    m = a.shape[-1]
    whole = _inverse(lower_blocks([[a, b], [c, d]]))[0]
    return whole[..., :m, :m], whole[..., :m, m:], whole[..., m:, :m], whole[..., m:, m:]


def _capacitance(inverse: Square, u: Matrix, v: Matrix) -> tuple[Matrix, Square]:
    check_square("inverse", inverse)
    check_matrix("u", u, rows=inverse.shape[-1])
    check_matrix("v", v, *u.shape[-2:])
    broadcast_batches(inverse=inverse.shape[:-2], u=u.shape[:-2], v=v.shape[:-2])
    solved = matmul(inverse, u)
    return solved, eye_like(v.mT) + matmul(v.mT, solved)


def _check_blocks(a: Matrix, b: Matrix, c: Matrix, d: Square) -> None:
    check_matrix("a", a)
    check_square("d", d)
    check_matrix("b", b, a.shape[-2], d.shape[-1])
    check_matrix("c", c, d.shape[-1], a.shape[-1])
    broadcast_batches(a=a.shape[:-2], b=b.shape[:-2], c=c.shape[:-2], d=d.shape[:-2])


def _eliminate(target: Target, matrix: Square) -> list[Array]:
    def large(matrix: Square) -> list[Array]:
        packed, swaps, _ = jax.lax.linalg.lu(matrix)
        identity = broadcast_matrices(matrix, eye_like(matrix))[1]
        pivots = jnp.where(swaps == jnp.arange(matrix.shape[-1]), 1, -1) * diagonal(packed)
        return [jax.scipy.linalg.lu_solve((packed, swaps), identity), pivots[..., None, :]]

    if matrix.size == 0:
        inverse, pivots = matrix, matrix.sum(-2, keepdims=True)
    elif target.cpu and avoids_library(target, matrix, 8, 4):
        inverse, pivots = in_lanes(target, lanes.gauss_jordan, matrix)
    else:
        inverse, pivots = in_library(target, large, matrix)
    # Pivots after a zero one are NaN, but the determinant is known.
    is_singular = (pivots == 0).any(-1, keepdims=True)
    sign = jnp.where(is_singular, 0, jnp.sign(pivots).prod(-1, keepdims=True))
    logdet = jnp.where(is_singular, -jnp.inf, jnp.log(jnp.abs(pivots)).sum(-1, keepdims=True))
    return [inverse, sign, logdet]


_inverse = Kernel("inverse", _eliminate, lambda a: [a, *[a.sum((-2, -1), keepdims=True)] * 2])


@_inverse.defjvp
def _inverse_jvp(matrix: Square, tangent: Square) -> tuple:
    inverse, sign, logdet = _inverse(matrix)
    dinverse = -matmul(inverse, matmul(tangent, inverse))
    return [inverse, sign, logdet], [dinverse, None, inner(inverse.mT, tangent)[..., None, None]]
