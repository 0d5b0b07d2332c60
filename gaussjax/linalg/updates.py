"""Low-rank changes to a triangular factor in O(d^2 k), a panel of columns at a time.

A small orthogonal transformation is worked out from each panel's diagonal block, and applied to
the rows beneath it as one matrix product.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from gaussjax.inputs import Values, broadcast_batches, check_matrix, check_square, compiled
from gaussjax.linalg.arrays import (
    Matrix,
    Square,
    beside,
    broadcast_matrices,
    diagonal,
    diagonal_matrix,
    eye_like,
    gram,
    lower_blocks,
    matmul,
    padded,
)
from gaussjax.linalg.orthogonal import Conditional, conditional_root, lower_root, rotation
from gaussjax.linalg.triangular import cholesky, solve_lower

_PANEL = 32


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
    return lower_blocks([[lower], [jnp.eye(extra, d + extra, d, dtype=lower.dtype)]])


def add_gram(lower: Square, vectors: Matrix) -> Square:
    """The triangular root of L L^T + V V^T."""
    d, k = vectors.shape[-2:]
    if _is_direct(d, k):
        return lower_root(beside(lower, vectors))
    lower, vectors = broadcast_matrices(_in_whole_panels(lower), vectors)
    rows = jnp.arange(lower.shape[-1])[:, None]

    def step(panel: Array, state: tuple[Square, Matrix]) -> tuple[Square, Matrix]:
        lower, vectors = state
        start = panel * _PANEL
        columns = beside(lax.dynamic_slice_in_dim(lower, start, _PANEL, -1), vectors)
        columns = matmul(columns, rotation(lax.dynamic_slice_in_dim(columns, start, _PANEL, -2)))
        columns = jnp.where(rows >= start + jnp.minimum(jnp.arange(_PANEL + k), _PANEL), columns, 0)
        lower = lax.dynamic_update_slice_in_dim(lower, columns[..., :_PANEL], start, -1)
        return lower, columns[..., _PANEL:]

    state = lower, padded(vectors.mT, after=len(rows) - d).mT
    return lax.fori_loop(0, len(rows) // _PANEL, step, state)[0][..., :d, :d]


def subtract_gram(lower: Square, vectors: Matrix) -> Square:
    """The triangular root of L L^T - V V^T, or NaN where that is not definite.

    With P = L^-1 V it is L (I - P P^T) L^T: the covariance after observing P^T L^-1 x with noise
    I - P^T P. That needs orthogonal transformations only.
    """
    # A zero pivot is harmless unless V has a part along it, and then the solve overflows.
    tiny = jnp.where(diagonal(lower) == 0, jnp.finfo(lower.dtype).tiny, 0).astype(lower.dtype)
    loadings = solve_lower(lower + diagonal_matrix(tiny), vectors).mT
    noise_root = cholesky(eye_like(loadings) - gram(loadings))
    return observe_root(lower, loadings, noise_root).rest


def observe_root(
    lower: Square, loadings: Float[Array, "... k d"], noise_root: Float[Array, "... k m"]
) -> Conditional:
    """The conditional of x = L z given y = F z + N e, for standard normal z and e."""
    k, d = loadings.shape[-2:]
    if _is_direct(d, k):
        return conditional_root(beside(loadings, noise_root), lower)
    # The rotations keep the signs of the pivots, so make them positive first.
    signs = jnp.where(diagonal(lower) < 0, -1, 1).astype(lower.dtype)[..., None, :]
    lower = _in_whole_panels(lower * signs)
    size = lower.shape[-1]
    loadings = padded(loadings * signs, after=size - d)
    lower, loadings, given = broadcast_matrices(lower, loadings, lower_root(noise_root))
    rows = jnp.arange(size)[:, None]

    # From the last panel to the first, so that no column gains entries above its diagonal.
    def step(done: Array, state: Conditional) -> Conditional:
        start = size - (done + 1) * _PANEL
        # Noise columns go first: a zero row must not take one of the panel's as its pivot.
        top = beside(state.given, lax.dynamic_slice_in_dim(loadings, start, _PANEL, -1))
        transform = rotation(
            lower_blocks([[top], [jnp.eye(_PANEL, k + _PANEL, k, dtype=lower.dtype)]])
        )
        columns = beside(state.cross, lax.dynamic_slice_in_dim(state.rest, start, _PANEL, -1))
        columns = matmul(columns, transform)
        panel = jnp.where(rows >= start + jnp.arange(_PANEL), columns[..., k:], 0)
        return Conditional(
            jnp.tril(matmul(top, transform[..., :k])),
            columns[..., :k],
            lax.dynamic_update_slice_in_dim(state.rest, panel, start, -1),
        )

    start = Conditional(given, jnp.zeros_like(loadings.mT), lower)
    given, cross, rest = lax.fori_loop(0, size // _PANEL, step, start)
    return Conditional(given, cross[..., :d, :], rest[..., :d, :d])
