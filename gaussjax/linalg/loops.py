"""Factorisations and substitution as loops over entries, for a CPU.

XLA compiles a nest of loops whose bodies touch few bytes into one native function, which runs with
no dispatch, no transposes and a compile time that does not depend on the size. A few matrices are
interleaved, so that one's division hides behind another's.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from gaussjax.linalg.arrays import Square, broadcast_matrices
from gaussjax.linalg.lanes import loop, power_of_two
from gaussjax.linalg.primitive import Target
from gaussjax.linalg.product import Matrix
from gaussjax.linalg.schedule import batch_size

_INTERLEAVED = 8


class Group:
    """Reads and writes the same entries of `size` neighbouring matrices; or of all, if None."""

    def __init__(self, start: Array | None, size: int):
        self._start, self._size = start, size

    def _corner(self, x: Matrix, row: Array | int, column: Array | int) -> list[Array]:
        batch = [0] * (x.ndim - 2) if self._start is None else [self._start]
        return [jnp.uint32(each) for each in (*batch, row, column)]

    def get(
        self, x: Matrix, row: Array | int, column: Array | int | None = None, height: int = 1
    ) -> Array:
        batch = x.shape[:-2] if self._start is None else (self._size,)
        width, column = (x.shape[-1], 0) if column is None else (1, column)  # pyright: ignore
        return lax.dynamic_slice(x, self._corner(x, row, column), (*batch, height, width))  # pyright: ignore

    def put(self, x: Matrix, value: Array, row: Array | int, column: Array | int = 0) -> Matrix:
        return lax.dynamic_update_slice(x, value, self._corner(x, row, column))


def by_groups(target: Target, size: int, fill: Callable[..., Matrix], *matrices: Matrix) -> Matrix:
    """Calls `fill(group, result, *matrices)` on each group. The result is like the last matrix."""
    matrices = tuple(broadcast_matrices(*matrices))
    shape, count = matrices[-1].shape, batch_size(matrices[-1])
    if target.partitioned or count <= size:
        return fill(Group(None, count), jnp.zeros_like(matrices[-1]), *matrices)
    flat = [matrix.reshape(count, *matrix.shape[-2:]) for matrix in matrices]

    def step(index: Array, result: Matrix) -> Matrix:
        # Slices are clamped, so the last group overlaps the one before it.
        return fill(Group(index * size, size), result, *flat)

    return loop(-(-count // size), step, jnp.zeros_like(flat[-1])).reshape(shape)


def cholesky(target: Target, matrix: Square) -> Square:
    """The lower factor, from the lower triangle, with NaN from the first bad pivot on."""

    def fill(group: Group, lower: Square, matrix: Square) -> Square:
        def row(i: Array, lower: Square) -> Square:
            def entry(j: Array, lower: Square) -> Square:
                def subtract(k: Array, rest: Array) -> Array:
                    return rest - group.get(lower, i, k) * group.get(lower, j, k)

                rest = loop(j, subtract, group.get(matrix, i, j))
                root = jnp.sqrt(jnp.where(rest > 0, rest, jnp.nan))
                return group.put(
                    lower, jnp.where(i == j, root, rest / group.get(lower, j, j)), i, j
                )

            return loop(i + 1, entry, lower)

        return loop(matrix.shape[-1], row, lower)

    return by_groups(target, _INTERLEAVED // 2, fill, matrix)


def solve(target: Target, lower: Square, columns: Matrix, transpose: bool) -> Matrix:
    """L^-1 B, or L^-T B."""
    d, width = columns.shape[-2:]

    def fill(group: Group, solved: Matrix, lower: Square, columns: Matrix) -> Matrix:
        def row(i: Array, solved: Matrix) -> Matrix:
            count, i = i, d - 1 - i if transpose else i

            def subtract(k: Array, entries: Array) -> Array:
                k = d - 1 - k if transpose else k
                weight = group.get(lower, k, i) if transpose else group.get(lower, i, k)
                return entries - weight * group.get(solved, k)

            entries = loop(count, subtract, group.get(columns, i))
            return group.put(solved, entries / group.get(lower, i, i), i)

        return loop(d, row, solved)

    return by_groups(target, max(_INTERLEAVED // width, 1), fill, lower, columns)


def gram_schmidt(root: Matrix) -> tuple[Square, Matrix]:
    """`lanes.gram_schmidt` for one matrix, touching only the rows that are not finished."""
    d, group = root.shape[-2], Group(None, 1)
    scales = power_of_two(jnp.abs(root).max(-1, keepdims=True))

    def column(j: Array, state: tuple[Square, Matrix]) -> tuple[Square, Matrix]:
        row = group.get(state[1], j)
        square = (row * row).sum(-1, keepdims=True)
        square = jnp.where(square == 0, jnp.inf, square)

        def project(i: Array, state: tuple[Square, Matrix]) -> tuple[Square, Matrix]:
            products, rows = state
            other = group.get(rows, i)
            product = (row * other).sum(-1, keepdims=True)
            rest = other - product / square * row
            return group.put(products, product, i, j), group.put(rows, rest, i)

        return loop(d, project, state, j + 1)

    empty = jnp.zeros_like(root, shape=(*root.shape[:-1], d))
    products, rows = loop(d - 1, column, (empty, root / scales))
    norms = jnp.sqrt((rows * rows).sum(-1, keepdims=True))
    divisors = jnp.where(norms == 0, 1, norms)
    lower = jnp.where(jnp.eye(d, dtype=bool), norms, products / divisors.mT)
    return lower * scales, rows / divisors
