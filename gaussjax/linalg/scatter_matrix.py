"""X^T diag(w) X for a tall X, without a second array of its size."""

import functools
import operator

from jax import lax
from jaxtyping import Array

from gaussjax.linalg.arrays import Square, Vector, symmetric_part
from gaussjax.linalg.primitive import Kernel, Target
from gaussjax.linalg.product import Matrix, matmul

# A CPU weighs this many entries at a time, which stay in its cache until they are multiplied.
_CHUNK_ENTRIES = 2**17


def scatter_matrix(rows: Matrix, weights: Vector) -> Square:
    """The sum of w_i x_i x_i^T over the rows x_i."""
    if rows.size == 0:
        return matmul(rows.mT, weights[..., None] * rows)
    return _scatter(weights[..., None], rows)[0]


def _accumulate(target: Target, weights: Matrix, rows: Matrix) -> list[Array]:
    n, d = rows.shape[-2:]
    size = max(_CHUNK_ENTRIES // d, 4 * d)

    def part(start: Array | int, size: int) -> Square:
        w, x = (lax.dynamic_slice_in_dim(each, start, size, -2) for each in (weights, rows))
        return matmul(x.mT, w * x)

    if not target.cpu or target.partitioned or n < 4 * size:
        return [symmetric_part(part(0, n))]
    first = part(0, n % size + size)
    total = lax.fori_loop(1, n // size, lambda i, sum_: sum_ + part(n - i * size, size), first)
    return [symmetric_part(total)]


_scatter = Kernel("scatter_matrix", _accumulate, lambda weights, rows: [matmul(rows.mT, rows)])


@_scatter.defjvp
def _scatter_jvp(
    weights: Matrix, rows: Matrix, dweights: Matrix | None, drows: Matrix | None
) -> tuple:
    pairs = (2 * weights, drows), (dweights, rows)
    changes = [w * x for w, x in pairs if w is not None and x is not None]
    change = functools.reduce(operator.add, changes)
    return _scatter(weights, rows), [symmetric_part(matmul(rows.mT, change))]
