"""Low-rank changes to a triangular factor, by orthogonal transformations in O(d^2 k)."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from gaussjax.inputs import Values, broadcast_batches, check_matrix, check_square, compiled
from gaussjax.linalg import givens
from gaussjax.linalg.arrays import (
    Matrix,
    Square,
    Vector,
    beside,
    diagonal,
    diagonal_matrix,
    eye_like,
    gram,
    matmul,
    nan_unless,
    safe_sqrt,
    symmetric_part,
)
from gaussjax.linalg.observation import observe_root
from gaussjax.linalg.orthogonal import lower_root, rotation
from gaussjax.linalg.panels import is_direct, sweep
from gaussjax.linalg.primitive import Kernel, Target, with_tangent
from gaussjax.linalg.triangular import cholesky, cholesky_tangent, solve_lower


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


@jax.custom_jvp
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
_add_gram.differentiate_as(lambda vectors, lower: [_by_reflections(lower, vectors)])
_with_lower_tangent = with_tangent("lower_tangent", lambda matrix, tangent: jnp.tril(tangent))


def _absorb(
    state: list[Matrix], block: Square, vectors: Matrix, start: Array | int
) -> tuple[list[Matrix], Square]:
    """Moves the vectors' rows into the block beside them."""
    return state, rotation(beside(block, vectors))


def root_of_sum(diag: Vector, root: Matrix) -> Square:
    """The triangular root of a definite diag(d) + R R^T, differentiable where d is zero."""
    if diag.size == 0 or root.size == 0:
        return diagonal_matrix(safe_sqrt(diag)) + gram(root)
    return _root_of_sum(diag[..., None], root)[0]


_root_of_sum = Kernel(
    "root_of_sum",
    lambda target, diag, root: [add_gram(diagonal_matrix(jnp.sqrt(diag[..., 0])), root)],
    lambda diag, root: [gram(root)],
)


@_root_of_sum.defjvp
def _root_of_sum_jvp(
    diag: Matrix, root: Matrix, ddiag: Matrix | None, droot: Matrix | None
) -> tuple:
    (lower,) = _root_of_sum(diag, root)
    change = jnp.zeros_like(lower) if ddiag is None else diagonal_matrix(ddiag[..., 0])
    if droot is not None:
        change = change + 2 * symmetric_part(matmul(droot, root.mT))
    return [lower], [cholesky_tangent(lower, change)]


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
