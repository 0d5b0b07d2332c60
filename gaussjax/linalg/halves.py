"""Triangular solves, inverses and products by halving L into [[A, 0], [B, C]].

That moves most of the arithmetic into matrix products, which run faster than substitution, and
skips the blocks that are zero.
"""

from collections.abc import Callable

import jax.numpy as jnp

from gaussjax.linalg.arrays import Square, lower_blocks, stacked
from gaussjax.linalg.product import Matrix, matmul


def invert(base: Callable[[Square], Square], levels: int, lower: Square) -> Square:
    """L^-1 = [[A^-1, 0], [-C^-1 B A^-1, C^-1]], with A and C inverted as one batch."""
    if levels == 0:
        return base(lower)
    d = lower.shape[-1]
    half, overlap = (d + 1) // 2, d % 2
    corners = jnp.stack([lower[..., :half, :half], lower[..., -half:, -half:]], axis=-3)
    a, c = jnp.unstack(invert(base, levels - 1, corners), axis=-3)
    c = c[..., overlap:, overlap:]
    return lower_blocks([[a], [-matmul(c, matmul(lower[..., half:, :half], a)), c]])


def column_products(levels: int, lower: Square) -> Square:
    """L^T L = [[A^T A + B^T B, B^T C], [C^T B, C^T C]]."""
    if levels == 0:
        return matmul(lower.mT, lower)
    a, b, c = _blocks(lower)
    first, cross = column_products(levels - 1, a) + matmul(b.mT, b), matmul(c.mT, b)
    return lower_blocks([[first, cross.mT], [cross, column_products(levels - 1, c)]])


def _blocks(lower: Square) -> tuple[Square, Matrix, Square]:
    half = lower.shape[-1] // 2
    return lower[..., :half, :half], lower[..., half:, :half], lower[..., half:, half:]


def solve(
    base: Callable[[Square, Matrix], Matrix],
    levels: int,
    lower: Square,
    columns: Matrix,
    transpose: bool,
    triangular: bool,
) -> Matrix:
    """L^-1 X, or L^-T X. X is `triangular` if it is lower triangular and L is not transposed."""
    if levels == 0:
        return base(lower, columns)
    (a, b, c), half = _blocks(lower), lower.shape[-1] // 2
    top, bottom = columns[..., :half, :], columns[..., half:, :]

    def part(lower: Square, columns: Matrix, triangular: bool = False) -> Matrix:
        return solve(base, levels - 1, lower, columns, transpose, triangular)

    if transpose:
        bottom = part(c, bottom)
        return stacked(part(a, top - matmul(b.mT, bottom)), bottom)
    if not triangular:
        top = part(a, top)
        return stacked(top, part(c, bottom - matmul(b, top)))
    top, corner = part(a, top[..., :half], True), part(c, bottom[..., half:], True)
    return lower_blocks([[top], [part(c, bottom[..., :half] - matmul(b, top)), corner]])
