"""Kronecker products of arrays and of linear maps, with batch axes that broadcast."""

import math
from collections.abc import Callable

from gaussjax.linalg.arrays import Scalar, Vector, outer
from gaussjax.linalg.product import Matrix


def flat_outer(x: Vector, y: Vector) -> Vector:
    """x (x) y."""
    product = outer(x, y)
    return product.reshape(*product.shape[:-2], x.shape[-1] * y.shape[-1])


def kron(a: Matrix, b: Matrix) -> Matrix:
    """A (x) B."""
    product = flat_outer(a[..., :, None, :], b[..., None, :, :])
    return product.reshape(*product.shape[:-3], a.shape[-2] * b.shape[-2], product.shape[-1])


def both_sides(
    a: Callable[[Matrix], Matrix], b: Callable[[Matrix], Matrix], m: int, n: int, columns: Matrix
) -> Matrix:
    """(A (x) B) X, from the products of A with m rows and of B with n."""
    k = columns.shape[-1]

    def regrouped(x: Matrix, inner: int) -> Matrix:
        """From rows i and columns (j, c) to rows j and columns (i, c)."""
        *batch, rows, _ = x.shape
        return x.reshape(*batch, rows, inner, k).swapaxes(-2, -3).reshape(*batch, inner, rows * k)

    first = a(columns.reshape(*columns.shape[:-2], m, n * k))
    second = b(regrouped(first, n))
    result = regrouped(second, first.shape[-2])
    return result.reshape(*result.shape[:-2], first.shape[-2] * second.shape[-2], k)


def squares_of_points(
    a: Callable[[Matrix], Matrix], b: Callable[[Matrix], Matrix], weights: Matrix, x: Vector
) -> Scalar:
    """The sum of `weights` times the squares of (A (x) B) x, for square A and B with no batch.

    The points go along the rows of each product, which are then long, and never come back.
    """
    (m, n), count = weights.shape, math.prod(x.shape[:-1])
    first = b(x.reshape(count * m, n).mT).reshape(n * count, m)
    second = a(first.mT).reshape(m, n, count)
    return (weights[..., None] * second**2).sum((0, 1)).reshape(x.shape[:-1])
