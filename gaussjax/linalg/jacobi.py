"""The SVD by one-sided Jacobi rotations: slow, but accurate for every singular value."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from gaussjax.linalg.arrays import Square, diagonal, eps, eye_like, padded
from gaussjax.linalg.product import Matrix

# Convergence is quadratic, and takes under ten. Failing that, the result is NaN.
_SWEEPS = 30


def jacobi_svd(lower: Square) -> list[Array]:
    """U, the descending row s and V with L = U diag(s) V^T, for a pivoted triangular L."""
    d, pivots = lower.shape[-1], jnp.abs(diagonal(lower))[..., None, :]
    half, tolerance = (d + 1) // 2, 2 * d**0.5 * eps(lower)
    # Squares of the largest and the least column must both stay in range.
    largest = jnp.maximum(pivots[..., :1], jnp.finfo(lower.dtype).tiny)
    unit = jnp.sqrt(largest) * jnp.sqrt(jnp.where(pivots > 0, pivots, largest).min(-1)[..., None])

    def rotate(_: Array, state: tuple[Matrix, Array]) -> tuple[Matrix, Array]:
        top, bottom = state[0][..., :half, :], state[0][..., half:, :]
        pairs = (top, top), (bottom, bottom), (top, bottom)
        a, b, c = ((x[..., :d] * y[..., :d]).sum(-1, keepdims=True) for x, y in pairs)
        turns = jnp.abs(c) > tolerance * jnp.sqrt(a) * jnp.sqrt(b)
        tangent = jnp.where(b < a, -2 * c, 2 * c) / (jnp.abs(b - a) + jnp.hypot(b - a, 2 * c))
        tangent = jnp.where(turns, tangent, 0)
        cosine = 1 / jnp.sqrt(1 + tangent**2)
        top, bottom = cosine * (top - tangent * bottom), cosine * (bottom + tangent * top)
        # All but the first move on round a ring, so that each pair meets once in a sweep.
        ring = top[..., :1, :], bottom[..., :1, :], top[..., 1:-1, :], bottom[..., 1:, :]
        rows = jnp.concatenate([*ring, top[..., -1:, :]] if half > 1 else [top, bottom], -2)
        return rows, state[1] | turns.any(-2, keepdims=True)

    def sweep(state: tuple[Array, Matrix, Array]) -> tuple[Array, Matrix, Array]:
        start = state[1], jnp.zeros_like(state[2])
        return state[0] + 1, *lax.fori_loop(0, 2 * half - 1, rotate, start)

    columns = jnp.concatenate([lower / unit, eye_like(lower) + jnp.zeros_like(lower)], -2)
    start = jnp.int32(0), padded(columns, after=d % 2).mT, unit > 0
    _, rows, turns = lax.while_loop(
        lambda state: (state[0] < _SWEEPS) & state[2].any(), sweep, start
    )
    # A sweep ends with every row back in its place.
    columns = jnp.where(turns, jnp.nan, rows[..., :d, :].mT)
    values = jnp.sqrt((columns[..., :d, :] ** 2).sum(-2, keepdims=True))
    order = jnp.argsort(-values)
    values, columns = (jnp.take_along_axis(each, order, -1) for each in (values, columns))
    left = jnp.where(values > 0, columns[..., :d, :] / values, 0)
    return [jnp.where(values > 0, left, jnp.linalg.qr(left).Q), values * unit, columns[..., d:, :]]
