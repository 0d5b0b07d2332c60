"""The covariances' share of the squared 2-Wasserstein distance.

tr(P + Q - 2 (P^1/2 Q P^1/2)^1/2) is the least |Rp - Rq O|^2 over orthogonal O, for any roots of P
and Q. In that form it does not cancel, and needs no matrix square root or inverse.
"""

import functools

import jax.numpy as jnp
from jaxtyping import Array, Int

from gaussjax.gaussians.axes import standard_deviations
from gaussjax.linalg.arrays import (
    Scalar,
    Square,
    Vector,
    diagonal_matrix,
    inner,
    matmul,
    squared_norm,
)
from gaussjax.linalg.selection import inverse_permutation, take_rows
from gaussjax.linalg.spectral import alignment
from gaussjax.promotion import custom_jvp
from gaussjax.structures.conversion import as_diagonal, complete_root, square_root
from gaussjax.structures.dense import Dense
from gaussjax.structures.inverse import Inverse
from gaussjax.structures.low_rank import LowRank
from gaussjax.structures.structure import Structure


def bures_squared(p: Structure, q: Structure) -> Scalar:
    """The squared distance between centred Gaussians with covariances P and Q."""
    if (p_diagonal := as_diagonal(p)) and (q_diagonal := as_diagonal(q)):
        return squared_norm(standard_deviations(p_diagonal) - standard_deviations(q_diagonal))
    return _between_roots(isinstance(p, Dense) or isinstance(q, Dense), _root(p), _root(q))


def _root(matrix: Structure) -> Square:
    """A square root, whose derivative is accurate in coordinates of any units."""
    if (as_vector := as_diagonal(matrix)) is not None:
        return diagonal_matrix(standard_deviations(as_vector))
    stored = matrix.inner if isinstance(matrix, Inverse) else matrix
    if not (isinstance(stored, Dense) or isinstance(matrix, LowRank)):
        return square_root(matrix)
    # In a triangular root, a small coordinate would swing the large rows that came after it.
    places = _places(stored.diagonal())
    order = inverse_permutation(places)
    if isinstance(matrix, LowRank):
        diag, factor = (take_rows(x, order) for x in (matrix.diag[..., None], matrix.factor))
        root = complete_root(LowRank.unchecked(diag[..., 0], factor))
    else:
        dense = Dense.unchecked(take_rows(take_rows(stored.to_dense(), order).mT, order).mT)
        root = square_root(dense if stored is matrix else dense.inverse())
    return take_rows(root, places)


def _places(sizes: Vector) -> Int[Array, "... d"]:
    """Where each entry goes when the largest come first."""
    sizes = jnp.where(jnp.isnan(sizes), jnp.inf, sizes)
    own, other = sizes[..., :, None], sizes[..., None, :]
    return jnp.where(jnp.tri(sizes.shape[-1], k=-1, dtype=bool), other >= own, other > own).sum(-1)


def _aligned(coarse: bool, p: Square, q: Square) -> tuple[Square, Square]:
    rotation = alignment(p, q, coarse)
    return p - matmul(q, rotation), rotation


@functools.partial(custom_jvp, nondiff_argnums=(0,))
def _between_roots(coarse: bool, p: Square, q: Square) -> Scalar:
    gap, _ = _aligned(coarse, p, q)
    return inner(gap, gap)


@_between_roots.defjvp
def _between_roots_jvp(
    coarse: bool, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple:
    # At a minimum over O, the change in O has no first-order effect.
    (gap, rotation), (dp, dq) = _aligned(coarse, *primals), tangents
    return inner(gap, gap), 2 * inner(gap, dp - matmul(dq, rotation))
