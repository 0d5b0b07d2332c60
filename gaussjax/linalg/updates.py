"""Low-rank changes to a triangular factor in O(d^2 k), a panel of columns at a time.

A small orthogonal transformation is worked out from each panel's diagonal block, and applied to
the rows beneath it as one matrix product.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from gaussjax.inputs import Values, broadcast_batches, check_matrix, check_square, compiled
from gaussjax.linalg.arrays import (
    Matrix,
    Square,
    beside,
    diagonal,
    diagonal_matrix,
    eye_like,
    gram,
    lower_blocks,
    matmul,
    nan_unless,
    padded,
)
from gaussjax.linalg.memory import computed_once
from gaussjax.linalg.orthogonal import Conditional, conditional_root, lower_root, rotation
from gaussjax.linalg.primitive import with_batch_of
from gaussjax.linalg.triangular import cholesky, solve_lower

_PANEL = 32
Step = Callable[[Any, Matrix, Array], tuple[Any, Matrix]]


@compiled("downdate", "lower")
def cholesky_update(
    factor: Values, vectors: Values, downdate: bool = False, lower: bool = True
) -> Float[Array, "... d d"]:
    """The Cholesky factor of A + V V^T, or of A - V V^T, from that of A. O(d^2 k).

    Args:
        factor: L with A = L L^T; or, if `lower` is false, U with A = U^T U. The other triangle
            is ignored.
        vectors: V, of shape (..., d, k).
        downdate: whether to subtract. The result is NaN where A - V V^T is not definite.
        lower: which triangle `factor` and the result use.
    """
    check_square("factor", factor)
    check_matrix("vectors", vectors, rows=factor.shape[-1])
    broadcast_batches(factor=factor.shape[:-2], vectors=vectors.shape[:-2])
    change = subtract_gram if downdate else add_gram
    result = change(jnp.tril(factor if lower else factor.mT), vectors)
    return result if lower else result.mT


def _is_direct(d: int, k: int) -> bool:
    """Whether triangularising everything at once is about as cheap as going by panels."""
    return d <= max(2 * _PANEL, 2 * k) or k == 0


def _in_whole_panels(lower: Square) -> Square:
    """L, continued by an identity to a multiple of the panel width."""
    d = lower.shape[-1]
    extra = -d % _PANEL
    if extra == 0:
        return lower
    continuation = jnp.where(jnp.arange(d + extra) < d, 0, jnp.eye(d + extra, dtype=lower.dtype))
    return padded(padded(lower, after=extra).mT, after=extra).mT + continuation


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _sweep(step: Step, reverse: bool, lower: Square, state: Any) -> tuple[Square, Any]:
    """Replaces each panel of columns by `step(state, panel, its first column)`, in place."""
    count = lower.shape[-1] // _PANEL

    def body(done: Array, carry: tuple[Square, Any]) -> tuple[Square, Any]:
        lower, state = carry
        start = (count - 1 - done if reverse else done) * _PANEL
        state, panel = step(state, lax.dynamic_slice_in_dim(lower, start, _PANEL, -1), start)
        return lax.dynamic_update_slice_in_dim(lower, panel, start, -1), state

    return lax.fori_loop(0, count, body, (lower, state))


@_sweep.defjvp
def _sweep_jvp(step: Step, reverse: bool, primals: tuple, tangents: tuple) -> tuple:
    # Run backwards, a loop that works in place would copy the whole matrix for each panel.
    def by_scan(lower: Square, state: Any) -> tuple[Square, Any]:
        panels = jnp.moveaxis(lower.reshape(*lower.shape[:-1], -1, _PANEL), -2, 0)
        inputs = panels, jnp.arange(len(panels)) * _PANEL
        state, panels = lax.scan(lambda state, x: step(state, *x), state, inputs, reverse=reverse)
        return jnp.moveaxis(panels, 0, -2).reshape(lower.shape), state

    return jax.jvp(by_scan, primals, tangents)


def _rotated(
    panel: Matrix, others: Matrix, transform: Square, start: Array
) -> tuple[Matrix, Matrix]:
    """[panel, others] T, split likewise, with exact zeros above the panel's diagonal."""
    columns = matmul(beside(panel, others), transform)
    is_lower = jnp.arange(panel.shape[-2])[:, None] >= start + jnp.arange(_PANEL)
    return jnp.where(is_lower, columns[..., :_PANEL], 0), columns[..., _PANEL:]


def _absorb(vectors: Matrix, panel: Matrix, start: Array) -> tuple[Matrix, Matrix]:
    block = beside(*(lax.dynamic_slice_in_dim(x, start, _PANEL, -2) for x in (panel, vectors)))
    panel, vectors = _rotated(panel, vectors, rotation(block), start)
    return jnp.where(jnp.arange(panel.shape[-2])[:, None] >= start + _PANEL, vectors, 0), panel


def add_gram(lower: Square, vectors: Matrix) -> Square:
    """The triangular root of L L^T + V V^T."""
    d, k = vectors.shape[-2:]
    if _is_direct(d, k):
        return lower_root(beside(lower, vectors))
    lower = _in_whole_panels(lower)
    vectors = padded(vectors.mT, after=lower.shape[-1] - d).mT
    lower, vectors = with_batch_of(lower, vectors), with_batch_of(vectors, lower)
    return _sweep(_absorb, False, lower, vectors)[0][..., :d, :d]


def subtract_gram(lower: Square, vectors: Matrix) -> Square:
    """The triangular root of L L^T - V V^T, or NaN where that is not definite.

    With P = L^-1 V it is L (I - P P^T) L^T: the covariance after observing P^T L^-1 x with noise
    I - P^T P. That needs orthogonal transformations only.
    """
    # A zero pivot is harmless unless V has a part along it.
    is_zero = diagonal(lower) == 0
    loadings = solve_lower(lower + diagonal_matrix(is_zero.astype(lower.dtype)), vectors).mT
    loadings = nan_unless(~is_zero[..., None, :] | (loadings == 0), loadings)
    noise_root = cholesky(eye_like(loadings) - gram(loadings))
    is_definite = jnp.isfinite(noise_root).all((-2, -1), keepdims=True)
    return nan_unless(is_definite, observe_root(lower, loadings, noise_root).rest)


def observe_root(
    lower: Square, loadings: Float[Array, "... k d"], noise_root: Float[Array, "... k m"]
) -> Conditional:
    """The conditional of x = L z given y = F z + N e, for standard normal z and e."""
    k, d = loadings.shape[-2:]
    if _is_direct(d, k):
        return conditional_root(beside(loadings, noise_root), lower)
    # The rotations keep the signs of the pivots, so make them positive first.
    signs = jnp.where(diagonal(lower) < 0, -1, 1).astype(lower.dtype)[..., None, :]
    lower = _in_whole_panels(lower * computed_once(signs))
    loadings = padded(loadings * signs, after=lower.shape[-1] - d)
    state = loadings, lower_root(noise_root), jnp.zeros_like(loadings.mT)
    lower = with_batch_of(lower, *state)
    # From the last panel to the first, so that no column gains entries above its diagonal.
    rest, (_, given, cross) = _sweep(
        _explain, True, lower, [with_batch_of(x, lower) for x in state]
    )
    return Conditional(given, cross[..., :d, :], rest[..., :d, :d])


def _explain(state: list[Matrix], panel: Matrix, start: Array) -> tuple[list[Matrix], Matrix]:
    """Moves what y explains of the panel's columns into those of y."""
    loadings, given, cross = state
    k = given.shape[-1]
    # Noise columns go first: a zero row must not take one of the panel's as its pivot.
    top = beside(given, lax.dynamic_slice_in_dim(loadings, start, _PANEL, -1))
    transform = rotation(lower_blocks([[top], [jnp.eye(_PANEL, k + _PANEL, k, dtype=top.dtype)]]))
    panel, cross = _rotated(panel, cross, jnp.roll(transform, (-k, -k), (-2, -1)), start)
    return [loadings, jnp.tril(matmul(top, transform[..., :k])), cross], panel
