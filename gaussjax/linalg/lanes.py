"""Factorisations of small matrices in plain array operations.

Arrays here are `(rows, columns, *batch)`. Each step is then elementwise along the batch, so that
a SIMD lane or a GPU thread works on one matrix, and a `scan` over one matrix calls no library.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

Lanes = Float[Array, "rows columns *batch"]
Position = int | Array
State = TypeVar("State")

# Earlier rows are subtracted this many at a time, which saves loads and loop steps.
_ROWS_PER_STEP = 4


def _repeat(count: int, step: Callable[[Any, State], State], state: State, unroll: bool) -> State:
    if unroll:
        return functools.reduce(lambda state, j: step(j, state), range(count), state)
    # Unsigned counters spare each access a test for negative indices.
    return lax.fori_loop(jnp.uint32(0), jnp.uint32(count), step, state)


def _get(x: Array, *position: Position) -> Array:
    if all(isinstance(each, int) for each in position):
        return x[position]
    rest = x.shape[len(position) :]
    starts = [jnp.uint32(each) for each in (*position, *[0] * len(rest))]
    return lax.dynamic_slice(x, starts, (1,) * len(position) + rest).reshape(rest)


def _put(x: Array, row: Array, j: Position) -> Array:
    return lax.dynamic_update_index_in_dim(x, row, j, 0)


def _positions(row: Array) -> Array:
    return lax.broadcasted_iota(jnp.uint32, row.shape, 0)


def _sum_rows(x: Array, unroll: bool) -> Array:
    return functools.reduce(operator.add, jnp.unstack(x)) if unroll else x.sum(0)


def _substitute(
    rows: Lanes,
    weight: Callable[[Lanes, Position, Position], Array],
    finish: Callable[[Array, Position], Array],
    unroll: bool,
) -> Lanes:
    """In turn, row j becomes finish(row j - sum over k < j of weight(j, k) row k)."""

    def step(j: Position, rows: Lanes) -> Lanes:
        def subtract_group(group: Array, row: Array) -> Array:
            for offset in range(_ROWS_PER_STEP):
                k = group * _ROWS_PER_STEP + offset
                row = row - jnp.where(k < j, weight(rows, j, k) * _get(rows, k), 0)
            return row

        row = _get(rows, j)
        if isinstance(j, int):
            for k in range(j):
                row = row - weight(rows, j, k) * rows[k]
        else:
            groups = (j + _ROWS_PER_STEP - 1) // _ROWS_PER_STEP
            row = lax.fori_loop(jnp.uint32(0), groups, subtract_group, row)
        return _put(rows, finish(row, j), j)

    return _repeat(len(rows), step, rows, unroll)


def cholesky(matrix: Lanes, unroll: bool) -> Lanes:
    """The lower factor of a symmetric matrix, with NaN from the first bad pivot on."""

    def finish(row: Array, j: Position) -> Array:
        pivot, position = _get(row, j), _positions(row)
        root = jnp.sqrt(jnp.where(pivot > 0, pivot, jnp.nan))
        # The root is rounded once and pivot / root twice, which a small divergence feels.
        return jnp.where(position == j, root, jnp.where(position > j, row / root, 0))

    upper = _substitute(matrix, lambda upper, j, k: _get(upper, k, j), finish, unroll)
    return upper.swapaxes(0, 1)


def solve(lower: Lanes, columns: Lanes, transpose: bool, unroll: bool) -> Lanes:
    """L^-1 B, or L^-T B."""
    if transpose:
        return solve(lower[::-1, ::-1].swapaxes(0, 1), columns[::-1], False, unroll)[::-1]
    return _substitute(
        columns, lambda _, j, k: _get(lower, j, k), lambda row, j: row / _get(lower, j, j), unroll
    )


def _row_scales(rows: Lanes) -> Array:
    """A power of two near each row's largest entry: dividing by it is exact, and squares fit."""
    info = jnp.finfo(rows.dtype)
    largest = jnp.maximum(jnp.abs(rows).max(1, keepdims=True), info.tiny)
    bits = lax.bitcast_convert_type(largest, jnp.dtype(f"uint{info.bits}"))
    return lax.bitcast_convert_type(bits >> info.nmant << info.nmant, rows.dtype)


def gram_schmidt(root: Lanes, unroll: bool) -> tuple[Lanes, Lanes]:
    """L and Q with R = L Q, by modified Gram-Schmidt. A zero pivot leaves a zero row in Q."""
    scales = _row_scales(root)

    def step(j: Position, state: tuple[Lanes, Lanes]) -> tuple[Lanes, Lanes]:
        upper, rows = state
        row = _get(rows, j)
        products = _sum_rows((rows * row).swapaxes(0, 1), unroll)
        square = _get(products, j)
        square = jnp.where(square == 0, jnp.inf, square)
        position = _positions(products)
        weights = jnp.where(position > j, products / square, 0)
        column = jnp.where(position >= j, products / jnp.sqrt(square), 0)
        return _put(upper, column, j), rows - weights[:, None] * row

    d = len(root)
    empty = jnp.zeros_like(root, shape=(d, d, *root.shape[2:]))
    upper, rows = _repeat(d, step, (empty, root / scales), unroll)
    norms = jnp.sqrt(_sum_rows((rows * rows).swapaxes(0, 1), unroll))[:, None]
    return upper.swapaxes(0, 1) * scales, rows / jnp.where(norms == 0, 1, norms)


def householder(root: Lanes) -> Lanes:
    """An orthogonal T for which R T is lower triangular."""
    d, width = root.shape[:2]
    identity = jnp.eye(width, dtype=root.dtype).reshape(width, width, *[1] * (root.ndim - 2))
    identity = identity + jnp.zeros_like(root[:1])

    def reflect(j: Position, columns: Lanes) -> Lanes:
        row = lax.dynamic_index_in_dim(columns, j, 1, keepdims=False)
        row = jnp.where(_positions(row) >= j, row, 0)
        norm, pivot = jnp.sqrt((row * row).sum(0)), _get(row, j)
        normal = jnp.where(_positions(row) == j, pivot + jnp.copysign(norm, pivot), row)
        half_square = norm * (norm + jnp.abs(pivot))
        weights = (normal[:, None] * columns).sum(0) / jnp.where(norm == 0, 1, half_square)
        return columns - normal[:, None] * weights

    # The identity rides along beneath R, and ends as the product of the reflections.
    columns = jnp.concatenate([root / _row_scales(root), identity]).swapaxes(0, 1)
    return _repeat(d, reflect, columns, unroll=False)[:, d:].swapaxes(0, 1)


def gauss_jordan(matrix: Lanes) -> tuple[Lanes, Lanes]:
    """The inverse of any square matrix, and a row of pivots whose product is its determinant."""
    d = len(matrix)
    identity = jnp.eye(d, dtype=matrix.dtype).reshape(d, d, *[1] * (matrix.ndim - 2))

    def step(j: Position, state: tuple[Lanes, Array]) -> tuple[Lanes, Array]:
        rows, pivots = state
        column = lax.dynamic_index_in_dim(rows, j, 1, keepdims=False)
        position = _positions(column)
        best = jnp.argmax(jnp.where(position >= j, jnp.abs(column), -1), 0).astype(jnp.uint32)
        is_best = (position == best)[:, None]
        chosen = jnp.where(is_best, rows, 0).sum(0)
        pivot = _get(chosen, j)
        rows = jnp.where(is_best, _get(rows, j), rows)
        rows = rows - lax.dynamic_index_in_dim(rows, j, 1) * (chosen / pivot)
        return _put(rows, chosen / pivot, j), _put(pivots, jnp.where(best == j, pivot, -pivot), j)

    rows = jnp.concatenate([matrix, identity + jnp.zeros_like(matrix)], axis=1)
    rows, pivots = _repeat(d, step, (rows, jnp.zeros_like(matrix[0])), unroll=False)
    return rows[:, d:], pivots[None]
