"""Rotating a triangular factor L together with k other columns, a panel of columns at a time.

A `Plan` works out a small orthogonal T from each panel's diagonal block. The rows beneath it then
become [panel, others] T, which is a matrix product.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from gaussjax.linalg.arrays import Square, beside
from gaussjax.linalg.primitive import Kernel, Target, with_batch_of
from gaussjax.linalg.product import Matrix, matmul

# From (state, diagonal block, the other columns' rows beside it, first column) to (state, T).
Plan = Callable[[list[Matrix], Square, Matrix, Array | int], tuple[list[Matrix], Square]]

# Products are fastest when their width is a multiple of this.
_REGISTERS = 32
# A CPU takes this many rows at a time, which stay in its cache, and skips those that are zero.
_TILE = 256


def is_direct(d: int, k: int) -> bool:
    """Whether triangularising everything at once is about as cheap as going by panels."""
    return d <= 2 * max(_REGISTERS, k) or k == 0


def sweep(
    plan: Plan, lower: Square, others: Matrix, *state: Matrix, reverse: bool = False
) -> Sequence[Array]:
    """L, the other columns and the state after rotating each panel, last first if `reverse`."""
    *results, lower = _sweep(others, *state, lower, plan=plan, reverse=reverse)
    return lower, *results


def _panel_width(others: Matrix) -> int:
    k = others.shape[-1]
    least = max(_REGISTERS, k) // 2
    return least + -(least + k) % _REGISTERS


def _rows(x: Matrix, start: Array | int, count: int) -> Matrix:
    return lax.dynamic_slice_in_dim(x, start, count, -2)


def _split(columns: Matrix, width: int, top: Array | int, start: Array | int) -> list[Matrix]:
    """The panel, with exact zeros above the diagonal, and the other columns."""
    is_lower = top + jnp.arange(columns.shape[-2])[:, None] >= start + jnp.arange(width)
    return [jnp.where(is_lower, columns[..., :width], 0), columns[..., width:]]


def _in_place(target: Target, *matrices: Matrix, plan: Plan, reverse: bool) -> list[Array]:
    d, width = matrices[-1].shape[-1], _panel_width(matrices[0])
    count, ragged = divmod(d, width)

    def corner(*position: Array | int) -> list[Array]:
        return [jnp.int32(each) for each in (*[0] * (matrices[0].ndim - 2), *position)]

    def rotate(carry: list[Matrix], start: Array | int, width: int, tile: int) -> list[Matrix]:
        others, *state, lower = carry

        def read(lower: Square, top: Array | int, height: int) -> Matrix:
            return lax.dynamic_slice(lower, corner(top, start), (*lower.shape[:-2], height, width))

        state, transform = plan(
            state, read(lower, start, width), _rows(others, start, width), start
        )

        def rotate_tile(done: Array, pair: tuple[Square, Matrix]) -> tuple[Square, Matrix]:
            (lower, others), end = pair, d - done * tile
            top = jnp.maximum(end - tile, 0)
            old = beside(read(lower, top, tile), _rows(others, top, tile))
            # The highest tile overlaps the one beneath it.
            new = jnp.where(top + jnp.arange(tile)[:, None] < end, matmul(old, transform), old)
            panel, rest = _split(new, width, top, start)
            return (
                lax.dynamic_update_slice(lower, panel, corner(top, start)),
                lax.dynamic_update_slice(others, rest, corner(top, 0)),
            )

        tiles = 1 if tile == d else -((start - d) // tile)
        lower, others = lax.fori_loop(0, tiles, rotate_tile, (lower, others))
        return [others, *state, lower]

    def step(done: Array, carry: list[Matrix]) -> list[Matrix]:
        start = (count - 1 - done if reverse else done) * width
        return rotate(carry, start, width, min(_TILE, d) if target.cpu else d)

    carry = [with_batch_of(matrix, matrices[-1]) for matrix in matrices[:-1]] + [matrices[-1]]
    if ragged and reverse:
        carry = rotate(carry, d - ragged, ragged, ragged)
    carry = lax.fori_loop(0, count, step, carry)
    if ragged and not reverse:
        carry = rotate(carry, d - ragged, ragged, ragged)
    return carry


def _by_scan(*matrices: Matrix, plan: Plan, reverse: bool) -> list[Array]:
    """The sweep, for differentiating: run backwards, `_in_place` would copy L for each panel."""
    *carry, lower = matrices
    carry, width = [with_batch_of(each, lower) for each in carry], _panel_width(carry[0])
    count, ragged = divmod(lower.shape[-1], width)

    @jax.checkpoint
    def step(carry: list[Matrix], inputs: tuple[Matrix, Array | int]) -> tuple[list, Matrix]:
        (others, *state), (panel, start) = carry, inputs
        size = panel.shape[-1]
        state, transform = plan(state, _rows(panel, start, size), _rows(others, start, size), start)
        panel, others = _split(matmul(beside(panel, others), transform), size, 0, start)
        return [others, *state], panel

    panels, last = jnp.split(lower, [count * width], -1)
    if ragged and reverse:
        carry, last = step(carry, (last, count * width))
    panels = jnp.moveaxis(panels.reshape(*lower.shape[:-1], count, width), -2, 0)
    carry, panels = lax.scan(step, carry, (panels, jnp.arange(count) * width), reverse=reverse)
    if ragged and not reverse:
        carry, last = step(carry, (last, count * width))
    panels = jnp.moveaxis(panels, 0, -2).reshape(*lower.shape[:-1], count * width)
    return [*carry, beside(panels, last)]


_sweep = Kernel(
    "sweep",
    _in_place,
    lambda *matrices, **options: [with_batch_of(each, matrices[-1]) for each in matrices],
)
_sweep.differentiate_as(_by_scan)
