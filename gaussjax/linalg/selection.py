"""Picking a few rows by score, and reading and writing them."""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from gaussjax.linalg.arrays import Mask, Matrix, Vector, broadcast_matrices
from gaussjax.linalg.primitive import Kernel, Target


def take_rows(x: Matrix, indices: Int[Array, "... count"]) -> Float[Array, "... count columns"]:
    """The rows `indices` of each matrix, with batch axes that broadcast."""
    ndim = max(x.ndim, indices.ndim + 1)
    x, indices = (lax.broadcast_to_rank(each, ndim) for each in (x, indices[..., None]))
    return jnp.take_along_axis(x, indices, -2, mode="promise_in_bounds")


def inverse_permutation(places: Int[Array, "... d"]) -> Int[Array, "... d"]:
    """`argsort`, whose result JAX 0.10 takes for the same on every shard. O(d^2)."""
    positions = jnp.arange(places.shape[-1])
    return jnp.where(places[..., None] == positions, positions[:, None], 0).sum(-2)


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


@functools.partial(jnp.vectorize, signature="(d,k),(r,k),(r,1)->(d,k)")
def _put(x: Matrix, rows: Matrix, indices: Int[Array, "count 1"]) -> Matrix:
    return x.at[indices[:, 0]].set(rows, unique_indices=True, mode="promise_in_bounds")


def _by_maxima(scores: Vector, count: int) -> list[Array]:
    """For short rows. Each score's last bits are replaced by its position, so none is repeated."""
    info, last = jnp.finfo(jnp.float32), scores.shape[-1] - 1
    low_bits = 2 ** last.bit_length() - 1
    bits = jnp.clip(scores.astype(jnp.float32), info.tiny, info.max).view(jnp.int32)
    keys = (bits & ~low_bits | last - jnp.arange(last + 1, dtype=jnp.int32)).view(jnp.float32)
    maxima = [keys.max(-1, keepdims=True)]
    while len(maxima) < count:
        maxima.append(jnp.where(keys < maxima[-1], keys, 0).max(-1, keepdims=True))
    indices = last - (jnp.stack(maxima, -2).view(jnp.int32) & low_bits)
    return [indices, (keys >= maxima[-1])[..., None]]


def _find_largest(target: Target, scores: Matrix, count: int) -> list[Array]:
    scores = jnp.where(scores[..., 0] >= 0, scores[..., 0], 0)
    if scores.shape[-1] <= 128 and count <= 4:
        return _by_maxima(scores, count)
    positions = jnp.arange(scores.shape[-1], dtype=jnp.int32)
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
