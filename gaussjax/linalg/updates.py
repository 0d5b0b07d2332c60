"""Low-rank changes to a triangular factor, by orthogonal transformations in O(d^2 k)."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from gaussjax.core.calls import compiled
from gaussjax.core.inputs import Values
from gaussjax.core.promotion import custom_jvp
from gaussjax.core.shapes import broadcast_batches, check_matrix, check_square
from gaussjax.linalg import givens
from gaussjax.linalg.arrays import (
    Square,
    beside,
    diagonal,
    diagonal_matrix,
    eye_like,
    gram,
    nan_unless,
)
from gaussjax.linalg.observation import observe_root
from gaussjax.linalg.orthogonal import lower_root, rotation
from gaussjax.linalg.panels import is_direct, sweep
from gaussjax.linalg.primitive import Kernel, Target, shortcut, with_tangent
from gaussjax.linalg.product import Matrix
from gaussjax.linalg.tangents import is_all_live
from gaussjax.linalg.triangular import cholesky, solve_lower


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
    factor = factor if lower else factor.mT
    if downdate:
        result = subtract_gram(jnp.tril(factor), vectors)
    else:
        result = add_gram(_with_lower_tangent(factor), vectors)
    return result if lower else result.mT


def add_gram(lower: Square, vectors: Matrix) -> Square:
    """The triangular root of L L^T + V V^T. Values above the diagonal of L are not read."""
    if lower.size == 0 or vectors.size == 0:
        return _by_reflections(lower, vectors)
    return _add_gram(vectors, lower)[0]


def _by_reflections(lower: Square, vectors: Matrix) -> Square:
    lower = _without_upper_values(lower)
    if is_direct(*vectors.shape[-2:]):
        return lower_root(beside(lower, vectors))
    return sweep(_absorb, lower, vectors)[0]


@custom_jvp
def _without_upper_values(lower: Square) -> Square:
    return jnp.tril(lower)


# A singular factor's tangent is not triangular.
_without_upper_values.defjvps(lambda tangent, result, lower: tangent)


def _add_by_shape(target: Target, vectors: Matrix, lower: Square) -> list[Array]:
    if not givens.are_faster(target, lower, k := vectors.shape[-1]):
        return [_by_reflections(lower, vectors)]

    def add(j: Array | int, lower: Square) -> Square:
        return givens.add_outer(target, lower, lax.dynamic_slice_in_dim(vectors, j, 1, -1))

    return [lax.fori_loop(0, k, add, lower) if k > 1 else add(0, lower)]


_add_gram = Kernel("add_gram", _add_by_shape, lambda vectors, lower: [lower])
_with_lower_tangent = with_tangent("lower_tangent", lambda matrix, tangent: jnp.tril(tangent))


@_add_gram.differentiate_as
def _differentiably(vectors: Matrix, lower: Square) -> list[Array]:
    result = _by_reflections(lower, vectors)
    if is_direct(*vectors.shape[-2:]):
        return [result]

    def at_once() -> Square:
        return lower_root(beside(_without_upper_values(lower), vectors))

    # Panels assume triangular tangents, in the factor and the result.
    is_plain = is_all_live(lower) & is_all_live(result)
    return [shortcut(is_plain, lambda: result, at_once)]


def _absorb(
    state: list[Matrix], block: Square, vectors: Matrix, start: Array | int
) -> tuple[list[Matrix], Square]:
    """Moves the vectors' rows into the block beside them."""
    return state, rotation(beside(block, vectors))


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
