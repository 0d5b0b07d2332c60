"""Changing a triangular factor by one column at a time, with Givens rotations in a CPU's loops.

Rows go through in strips, whose rotations overlap in the processor. Each result is written beside
its input: in place, XLA would copy the matrix for each entry.
"""

import jax.numpy as jnp
from jaxtyping import Array

from gaussjax.linalg.arrays import Square
from gaussjax.linalg.lanes import loop
from gaussjax.linalg.loops import Group, by_groups
from gaussjax.linalg.primitive import Target
from gaussjax.linalg.product import Matrix
from gaussjax.linalg.schedule import batch_size

_STRIP = 8
_WHOLE = Group(None, 1)


def are_faster(target: Target, lower: Square, count: int) -> bool:
    """Whether `count` passes of rotations beat reflections, which a batch shares among threads."""
    d = lower.shape[-1]
    most = min(8 if batch_size(lower) == 1 else d // 24, 1 + 600 // d)
    return target.cpu and not target.partitioned and d > 12 and count <= most


def add_outer(target: Target, lower: Square, vector: Matrix) -> Square:
    """The factor of L L^T + v v^T, from the lower triangle of L.

    Each strip meets the rotations of the strips above it, and then makes its own.
    """
    d = lower.shape[-1]

    def fill(group: Group, result: Square, vector: Matrix, lower: Square) -> Square:
        def strip(index: Array, state: tuple[Square, Matrix]) -> tuple[Square, Matrix]:
            (result, turns), top = state, jnp.minimum(index * _STRIP, d - _STRIP)

            def meet(j: Array, state: tuple[Square, Matrix]) -> tuple[Square, Matrix]:
                (result, v), column = state, group.get(lower, top, j, _STRIP)
                column, v = _rotated(_WHOLE.get(turns, j), column, v)
                return group.put(result, column, top, j), v

            def make(j: Array, state: tuple[Square, Matrix, Matrix]) -> tuple:
                (result, v, turns), column = state, group.get(lower, top, j, _STRIP)
                turn = _givens(_WHOLE.get(column, j - top), _WHOLE.get(v, j - top))
                column, v = _rotated(turn, column, v)
                column = jnp.where(jnp.arange(_STRIP, dtype=j.dtype)[:, None] < j - top, 0, column)
                return group.put(result, column, top, j), v, _WHOLE.put(turns, turn, j)

            result, v = loop(top, meet, (result, group.get(vector, top, 0, _STRIP)))
            result, _, made = loop(top + _STRIP, make, (result, v, turns), top)
            return result, made

        turns = jnp.zeros_like(lower, shape=(*group.get(lower, 0).shape[:-2], d, 2))
        return loop(-(-d // _STRIP), strip, (result, turns))[0]

    return by_groups(target, 1, fill, vector, lower)


def clear_row(target: Target, row: Array, k: int, matrix: Square) -> Square:
    """Rotates a `row` of F into that of N in [[F, N], [L, C]], where C has zeros in that column.

    The last entry goes first, so that L stays triangular. F has `k` rows.
    """
    size, d = matrix.shape[-1], matrix.shape[-1] - k

    def fill(group: Group, result: Matrix, matrix: Matrix) -> Matrix:
        def make(done: Array, state: tuple[Matrix, Matrix]) -> tuple[Matrix, Matrix]:
            (turns, pivot), entry = state, group.get(matrix, row, d - 1 - done)
            turn = _givens(pivot, entry)
            return _WHOLE.put(turns, turn, d - 1 - done), _rotated(turn, pivot, entry)[0]

        pivot = group.get(matrix, row, d + row)
        turns, _ = loop(d, make, (jnp.zeros_like(pivot, shape=(*pivot.shape[:-2], d, 2)), pivot))

        def strip(index: Array, result: Matrix) -> Matrix:
            top = jnp.minimum(index * _STRIP, size - _STRIP)
            width = jnp.where(top < k, d, top + _STRIP - k)

            def meet(done: Array, state: tuple[Matrix, Matrix]) -> tuple[Matrix, Matrix]:
                (result, v), j = state, width - 1 - done
                v, column = _rotated(_WHOLE.get(turns, j), v, group.get(matrix, top, j, _STRIP))
                return group.put(result, column, top, j), v

            result, v = loop(width, meet, (result, group.get(matrix, top, d + row, _STRIP)))
            return group.put(result, v, top, d + row)

        result = group.put(result, group.get(matrix, 0, height=size), 0)
        return loop(-(-size // _STRIP), strip, result)

    return by_groups(target, 1, fill, matrix)


def _givens(a: Matrix, b: Matrix) -> Matrix:
    """The cosine and sine that turn (a, b) into (its length, 0)."""
    size = jnp.maximum(jnp.abs(a), jnp.abs(b))
    a, b = jnp.where(size == 0, 1, a / size), jnp.where(size == 0, 0, b / size)
    return jnp.concatenate([a, b], -1) / jnp.sqrt(a * a + b * b)


def _rotated(turn: Matrix, a: Matrix, b: Matrix) -> tuple[Matrix, Matrix]:
    cosine, sine = turn[..., :1], turn[..., 1:]
    return cosine * a + sine * b, cosine * b - sine * a
