"""Inverses and determinants of updated and partitioned matrices, symmetric or not."""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from gaussjax.core.calls import compiled
from gaussjax.core.inputs import Values
from gaussjax.core.shapes import as_vectors, broadcast_batches, check_matrix, check_square
from gaussjax.linalg.arrays import (
    Scalar,
    Square,
    diagonal,
    eps,
    eye_like,
    inner,
    lower_blocks,
    total,
)
from gaussjax.linalg.elimination import amplification, invert
from gaussjax.linalg.large_update import updated
from gaussjax.linalg.primitive import of_one_type, shortcut
from gaussjax.linalg.product import Matrix, matmul

# The textbook formulas serve while they magnify rounding by no more than this.
_LOSS = 2.0**6
# Each pass of refinement divides the error by 1 / (eps times the condition number).
_PASSES = 8
# Under this norm of K, log det(I + K) is its power series.
_SMALL_UPDATE = 2.0**-5


@compiled()
def sherman_morrison(inverse: Values, u: Values, v: Values) -> Float[Array, "... d d"]:
    """(A + u v^T)^-1 = A^-1 - A^-1 u v^T A^-1 / (1 + v^T A^-1 u), from A^-1. O(d^2)."""
    check_square("inverse", inverse)
    u, v = as_vectors("u", u, inverse.shape[-1]), as_vectors("v", v, inverse.shape[-1])
    return woodbury(inverse, u[..., None], v[..., None])


@compiled()
def woodbury(inverse: Values, u: Values, v: Values) -> Float[Array, "... d d"]:
    """(A + U V^T)^-1 = A^-1 - A^-1 U (I + V^T A^-1 U)^-1 V^T A^-1, from A^-1. O(d^2 k)."""
    _check_update(inverse, u, v)
    inverse, u, v = of_one_type((inverse, u, v))
    solved, weighted = matmul(inverse, u), matmul(v.mT, inverse)
    capacitance = eye_like(v.mT) + matmul(v.mT, solved)
    reciprocal = invert(capacitance)[0]

    def textbook() -> Square:
        return inverse - matmul(solved, matmul(reciprocal, weighted))

    def unless_it_cancels() -> Square:
        # Entry (i, j) of A^-1 enters the result times (1 - leverage of row i) (1 - that of column
        # j). Unless one of those is small, its own rounding is as large as the subtraction's.
        gains = matmul(solved, reciprocal), matmul(reciprocal, weighted).mT
        margins = jnp.minimum(abs(1 - total(gains[0] * v)), abs(1 - total(gains[1] * u)))
        is_safe = is_regular & (margins**2 >= 1 / _LOSS).all(-1)
        return shortcut(is_safe, textbook, lambda: updated(inverse, u, v)[0])

    if u.size == 0 or v.size == 0 or inverse.size == 0:
        return textbook()
    # A^-1 is the result plus A^-1 U V^T times it, so a modest capacitance cannot cancel much.
    is_regular = _is_well_conditioned(capacitance, reciprocal)
    is_modest = capacitance**2 <= _LOSS
    return shortcut(is_regular[..., None, None] & is_modest, textbook, unless_it_cancels)


@compiled()
def slogdet_update(inverse: Values, u: Values, v: Values) -> tuple[Scalar, Scalar]:
    """The sign and log of det(A + U V^T) / det(A) = det(I + V^T A^-1 U), from A^-1. O(d^2 k)."""
    _check_update(inverse, u, v)
    inverse, u, v = of_one_type((inverse, u, v))
    change = matmul(v.mT, matmul(inverse, u))
    capacitance = eye_like(change) + change
    reciprocal, sign, logdet = invert(capacitance)

    if change.size == 0 or inverse.size == 0:
        return sign, logdet
    # Adding the identity would round a small change away.
    if change.shape[-1] == 1:
        return sign, jnp.log1p(jnp.where(change < -1, -2 - change, change))[..., 0, 0]
    is_small = inner(change, change) < _SMALL_UPDATE**2
    found, is_regular = (sign, logdet), _is_well_conditioned(capacitance, reciprocal)

    def careful() -> tuple[Scalar, Scalar]:
        sign, logdet = shortcut(is_regular, lambda: found, lambda: updated(inverse, u, v)[1:])
        series = _log_det_series(jnp.where(is_small[..., None, None], change, 0))
        return sign, jnp.where(is_small, series, logdet)

    return shortcut(is_regular & ~is_small, lambda: found, careful)


@compiled()
def schur_complement(a: Values, b: Values, c: Values, d: Values) -> Float[Array, "... m n"]:
    """A - B D^-1 C, for square D. Cubic in the sizes of the blocks."""
    _check_blocks(a, b, c, d)
    a, b, c, d = of_one_type((a, b, c, d))
    inverse = invert(d)[0]

    def refined() -> Matrix:
        # A product with an inverse is not a stable solve, until its residual is corrected.
        fixed = lax.stop_gradient(inverse)

        def improve(solved: Matrix, _: None) -> tuple[Matrix, None]:
            return solved + matmul(fixed, c - matmul(d, solved)), None

        solved = lax.scan(improve, matmul(fixed, c), length=_PASSES)[0]
        return a - matmul(b, solved)

    is_safe = _is_well_conditioned(d, inverse)
    return shortcut(is_safe, lambda: a - matmul(b, matmul(inverse, c)), refined)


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
    whole = invert(lower_blocks([[a, b], [c, d]]))[0]
    return whole[..., :m, :m], whole[..., :m, m:], whole[..., m:, :m], whole[..., m:, m:]


def _is_well_conditioned(matrix: Square, inverse: Square) -> Bool[Array, "..."]:
    if matrix.shape[-1] < 2:
        return jnp.isfinite(inverse).all((-2, -1))
    return amplification(matrix, inverse) <= _LOSS


def _log_det_series(change: Square) -> Scalar:
    """log det(I + K) = tr K - tr K^2 / 2 + ..., to the precision of the type for a small K."""
    terms = math.ceil(math.log(eps(change)) / math.log(_SMALL_UPDATE))
    powers, result = [change], total(diagonal(change))
    for n in range(2, terms + 1):
        if n % 2:
            powers.append(matmul(powers[-1], change))
        result = result - (-1) ** n / n * inner(powers[-1], powers[n // 2 - 1].mT)
    return result


def _check_update(inverse: Square, u: Matrix, v: Matrix) -> None:
    check_square("inverse", inverse)
    check_matrix("u", u, rows=inverse.shape[-1])
    check_matrix("v", v, *u.shape[-2:])
    broadcast_batches(inverse=inverse.shape[:-2], u=u.shape[:-2], v=v.shape[:-2])


def _check_blocks(a: Matrix, b: Matrix, c: Matrix, d: Square) -> None:
    check_matrix("a", a)
    check_square("d", d)
    check_matrix("b", b, a.shape[-2], d.shape[-1])
    check_matrix("c", c, d.shape[-1], a.shape[-1])
    broadcast_batches(a=a.shape[:-2], b=b.shape[:-2], c=c.shape[:-2], d=d.shape[:-2])
