"""Picking a few rows by score, and reading and writing them."""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from gaussjax.linalg.arrays import Mask, Vector, broadcast_matrices
from gaussjax.linalg.primitive import Kernel, Target
from gaussjax.linalg.product import Matrix


def take_rows(x: Matrix, indices: Int[Array, "... count"]) -> Float[Array, "... count columns"]:
    """The rows `indices` of each matrix, with batch axes that broadcast."""
    ndim = max(x.ndim, indices.ndim + 1)
    x, indices = (lax.broadcast_to_rank(each, ndim) for each in (x, indices[..., None]))
    return jnp.take_along_axis(x, indices, -2, mode="promise_in_bounds")


class Rows:
    """The `count` rows with the largest scores, chosen anew in each batch element."""

    def __init__(self, scores: Vector, count: int):
        self.size = scores.shape[-1]
        scores = lax.stop_gradient(scores)[..., None]
        if count == 0 or scores.size == 0:
            self._indices = jnp.zeros((*scores.shape[:-2], count, 1), jnp.int32)
            self.mask: Mask = jnp.zeros(scores.shape[:-1], bool)
        else:
            self._indices, mask = _largest(scores, count=count)
            self.mask = mask[..., 0]

    def take(self, x: Matrix) -> Float[Array, "... count columns"]:
        """The chosen rows of `x`."""
        return take_rows(x, self._indices[..., 0])

    def put(self, rows: Float[Array, "... count columns"], x: Matrix) -> Matrix:
        """`x` with its chosen rows replaced."""
        return _put(*broadcast_matrices(x, rows, self._indices))


def longest_rows(rows_t: Matrix, variances: Vector) -> Rows:
    """As many rows as there are columns, with the largest entries beside their standard deviations.

    The scores are logarithms read from the bits, so that every program picks the same rows.
    """

    def logarithm(x: Array) -> Array:
        return lax.bitcast_convert_type(x, jnp.dtype(f"int{jnp.finfo(x.dtype).bits}")) >> 2

    rows_t, variances = lax.stop_gradient((rows_t, variances))
    sizes = logarithm(jnp.abs(rows_t).max(-2, initial=0))
    scores = 2 * sizes + (logarithm(jnp.full((), jnp.inf, variances.dtype)) - logarithm(variances))
    return Rows(
        jnp.where(variances > 0, scores.astype(jnp.float32), jnp.inf), min(rows_t.shape[-2:])
    )


def pivot_rows(rows_t: Matrix, variances: Vector) -> Rows:
    """The rows that elimination with complete pivoting picks, after that scaling.

    Unlike the longest, they span the others with small coefficients. Each takes a pass over all.
    """
    rows_t, variances = lax.stop_gradient((rows_t, variances))
    is_exact, count = variances == 0, min(rows_t.shape[-2:])
    rows_t = rows_t * lax.rsqrt(jnp.where(is_exact, 1, variances))[..., None, :]

    def largest(x: Vector) -> Mask:
        return jnp.arange(x.shape[-1]) == x.argmax(-1, keepdims=True)

    def eliminate(_: Array, state: tuple[Matrix, Mask]) -> tuple[Matrix, Mask]:
        rest, chosen = state
        is_eligible = ~chosen & (is_exact | ~(is_exact & ~chosen).any(-1, keepdims=True))
        at_row = largest(jnp.where(is_eligible, jnp.abs(rest).max(-2), -1))
        row = jnp.where(at_row[..., None, :], rest, 0).sum(-1)
        at_column = largest(jnp.abs(row))[..., None]
        pivot = jnp.where(at_column, row[..., None], 0).sum(-2, keepdims=True)
        column = jnp.where(at_column, rest, 0).sum(-2, keepdims=True)
        rest = rest - row[..., None] / jnp.where(pivot == 0, 1, pivot) * column
        return jnp.where(at_column, 0, rest), chosen | at_row

    nothing = jnp.zeros_like(rows_t.sum(-2), bool)
    chosen = lax.fori_loop(0, count, eliminate, (rows_t, nothing))[1] if rows_t.size else nothing
    return Rows(chosen.astype(rows_t.dtype), count)


@functools.partial(jnp.vectorize, signature="(d,k),(r,k),(r,1)->(d,k)")
def _put(x: Matrix, rows: Matrix, indices: Int[Array, "count 1"]) -> Matrix:
    return x.at[indices[:, 0]].set(rows, unique_indices=True, mode="promise_in_bounds")


def _by_maxima(scores: Vector, count: int) -> Int[Array, "... count"]:
    """For short rows. A score's last bits become its position, which a maximum then gives."""
    info, last = jnp.finfo(jnp.float32), scores.shape[-1] - 1
    low_bits, positions = 2 ** last.bit_length() - 1, jnp.arange(last + 1, dtype=jnp.int32)
    bits = jnp.clip(scores.astype(jnp.float32), info.tiny, info.max).view(jnp.int32)
    keys, indices = (bits & ~low_bits | last - positions).view(jnp.float32), []
    for _ in range(count):
        indices.append(last - (keys.max(-1, keepdims=True).view(jnp.int32) & low_bits))
        # By position, not by value: each reader may recompute the keys, and round them its own way.
        keys = jnp.where(positions == indices[-1], 0, keys)
    return jnp.concatenate(indices, -1)


def _find_largest(target: Target, scores: Matrix, count: int) -> list[Array]:
    scores = jnp.where(scores[..., 0] >= 0, scores[..., 0], 0)
    positions = jnp.arange(scores.shape[-1], dtype=jnp.int32)
    if scores.shape[-1] <= 128 and count <= 4:
        indices = _by_maxima(scores, count)[..., None]
        mask = functools.reduce(
            jnp.logical_or, (positions == i for i in jnp.unstack(indices, axis=-2))
        )
        return [indices, mask[..., None]]
    if not target.partitioned:
        indices = lax.top_k(scores.astype(jnp.float32), count)[1]
    else:
        # `top_k` would gather every shard; `argmax` exchanges one number.
        def step(scores: Vector, _: None) -> tuple[Vector, Array]:
            best = lax.argmax(scores, scores.ndim - 1, jnp.int32)
            return jnp.where(positions == best[..., None], -1, scores), best

        indices = jnp.moveaxis(lax.scan(step, scores, length=count)[1], 0, -1)
    indices = indices[..., None]
    nothing = jnp.zeros_like(scores[..., None], bool)
    return [indices, _put(nothing, jnp.ones_like(indices, bool), indices)]


_largest = Kernel(
    "largest",
    _find_largest,
    lambda scores, count: [
        jnp.broadcast_to(scores[..., :1, :], (*scores.shape[:-2], count, 1)).astype(jnp.int32),
        scores > 0,
    ],
)


def descending(sizes: Vector) -> tuple[Int[Array, "... d"], Int[Array, "... d"]]:
    """The order that puts the largest entries first, and the place of each in it."""
    order = jnp.argsort(-lax.stop_gradient(sizes))
    return order, jnp.argsort(order)
