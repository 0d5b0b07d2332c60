"""Factorisations of small matrices in plain array operations.

Arrays here are `(rows, columns, *batch)`. Each step is then elementwise along the batch, so that
a SIMD lane or a GPU thread works on one matrix, and a `scan` over one matrix calls no library.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

Lanes = Float[Array, "rows columns *batch"]


def loop[State](
    stop: Array | int, step: Callable[[Array, State], State], state: State, start: Array | int = 0
) -> State:
    """`fori_loop` with unsigned counters, which spare each access a test for negative indices."""
    return lax.fori_loop(jnp.uint32(start), jnp.uint32(stop), step, state)


def _get(x: Array, *position: Array) -> Array:
    rest = x.shape[len(position) :]
    starts = [jnp.uint32(each) for each in (*position, *[0] * len(rest))]
    return lax.dynamic_slice(x, starts, (1,) * len(position) + rest).reshape(rest)


def _put(x: Array, row: Array, j: Array) -> Array:
    return lax.dynamic_update_index_in_dim(x, row, j, 0)


def _positions(row: Array) -> Array:
    return lax.broadcasted_iota(jnp.uint32, row.shape, 0)


def _fold(
    combine: Callable[[Array, Array], Array], reduce: Callable[..., Array], x: Lanes
) -> Array:
    """Reduces each row. Written out, a short one fuses with its neighbours."""
    return functools.reduce(combine, jnp.unstack(x, axis=1)) if x.shape[1] <= 8 else reduce(x, 1)


_row_sums = functools.partial(_fold, jnp.add, jnp.sum)


def cholesky(matrix: Lanes) -> Lanes:
    """The lower factor of a symmetric matrix, with NaN from the first bad pivot on."""
    columns = []
    for j, column in enumerate(matrix):
        for earlier in columns:
            column = column - earlier[j] * earlier
        root, position = jnp.sqrt(jnp.where(column[j] > 0, column[j], jnp.nan)), _positions(column)
        # The root is rounded once and pivot / root twice, which a small divergence feels.
        columns.append(jnp.where(position == j, root, jnp.where(position > j, column / root, 0)))
    return jnp.stack(columns, 1)


def solve(lower: Lanes, columns: Lanes, transpose: bool, keep: Callable[[Array], Array]) -> Lanes:
    """L^-1 B, or L^-T B. `keep` stores a row, which each later one would otherwise recompute."""
    if transpose:
        return solve(lower[::-1, ::-1].swapaxes(0, 1), columns[::-1], False, keep)[::-1]
    rows = []
    for j, row in enumerate(columns):
        for k, earlier in enumerate(rows):
            row = row - lower[j, k] * earlier
        rows.append(keep(row / lower[j, j]))
    return jnp.stack(rows)


def power_of_two(size: Array) -> Array:
    """A power of two near `size`: dividing by it is exact, and leaves squares that fit."""
    info = jnp.finfo(size.dtype)
    bits = lax.bitcast_convert_type(jnp.maximum(size, info.tiny), jnp.dtype(f"uint{info.bits}"))
    return lax.bitcast_convert_type(bits >> info.nmant << info.nmant, size.dtype)


def _row_scales(rows: Lanes) -> Array:
    return power_of_two(_fold(jnp.maximum, jnp.max, jnp.abs(rows)))[:, None]


def _project_out(rows: Lanes, row: Array, products: Array, square: Array) -> tuple[Lanes, Array]:
    """`rows` without their parts along `row`, and the lengths of those parts."""
    square = jnp.where(square == 0, jnp.inf, square)
    return rows - (products / square)[:, None] * row, products / jnp.sqrt(square)


def gram_schmidt_unrolled(root: Lanes, keep: Callable[[Array], Array]) -> tuple[Lanes, Lanes]:
    """`gram_schmidt` as straight-line code, which skips finished rows. `keep` stores a step."""
    scales = _row_scales(root)
    rows, columns, basis = root / scales, [], []
    for j in range(len(root)):
        row = rows[0]
        products = _row_sums(rows * row)
        rows, column = _project_out(rows, row, products, products[0])
        rows = keep(rows[1:])
        columns.append(jnp.pad(column, [(j, 0)] + [(0, 0)] * (column.ndim - 1)))
        basis.append(row / jnp.where(column[0] == 0, 1, column[0]))
    return jnp.stack(columns, 1) * scales, jnp.stack(basis)


def identity_for(rows: Lanes) -> Lanes:
    """The identity with as many rows, and the same batch."""
    d = len(rows)
    identity = jnp.eye(d, dtype=rows.dtype).reshape(d, d, *[1] * (rows.ndim - 2))
    return identity + jnp.zeros_like(rows[:, :1])


def product(a: Lanes, b: Lanes) -> Lanes:
    """A B."""
    return (a[:, :, None] * b[None]).sum(1)


def has_small_pivot(lower: Lanes, share: float) -> Array:
    """Whether any pivot that is not zero is under `share` of an entry in its row."""
    tests = ((row[j] > 0) & (row[j] < share * jnp.abs(row)) for j, row in enumerate(lower))
    return functools.reduce(jnp.logical_or, tests).any()


def gram_schmidt(root: Lanes) -> tuple[Lanes, Lanes]:
    """L and Q with R = L Q, by modified Gram-Schmidt. A zero pivot leaves a zero row in Q."""
    scales = _row_scales(root)

    def step(j: Array, state: tuple[Lanes, Lanes]) -> tuple[Lanes, Lanes]:
        upper, rows = state
        row = _get(rows, j)
        products = _row_sums(rows * row)
        position = _positions(products)
        later, column = _project_out(rows, row, products, _get(products, j))
        rows = jnp.where((position > j)[:, None], later, rows)
        return _put(upper, jnp.where(position >= j, column, 0), j), rows

    d = len(root)
    empty = jnp.zeros_like(root, shape=(d, d, *root.shape[2:]))
    upper, rows = loop(d, step, (empty, root / scales))
    norms = jnp.sqrt(_row_sums(rows * rows))[:, None]
    return upper.swapaxes(0, 1) * scales, rows / jnp.where(norms == 0, 1, norms)


def gauss_jordan(matrix: Lanes) -> tuple[Lanes, Lanes]:
    """The inverse of any square matrix, and a row of pivots whose product is its determinant."""
    d = len(matrix)

    def step(j: Array, state: tuple[Lanes, Array]) -> tuple[Lanes, Array]:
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

    rows = jnp.concatenate([matrix, identity_for(matrix)], axis=1)
    rows, pivots = loop(d, step, (rows, jnp.zeros_like(matrix[0])))
    return rows[:, d:], pivots[None]
