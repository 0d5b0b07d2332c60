"""The covariances' share of the squared 2-Wasserstein distance.

tr(P + Q - 2 (P^1/2 Q P^1/2)^1/2) is the least |Rp - Rq O|^2 over orthogonal O, for any roots of P
and Q. In that form it does not cancel, and needs no matrix square root or inverse.
"""

import jax
from jaxtyping import Array

from gaussjax.linalg.arrays import Scalar, Square, inner, matmul, safe_sqrt, squared_norm
from gaussjax.linalg.spectral import nearest_orthogonal
from gaussjax.structures.conversion import as_diagonal, square_root
from gaussjax.structures.structure import Structure


def bures_squared(p: Structure, q: Structure) -> Scalar:
    """The squared distance between centred Gaussians with covariances P and Q."""
    if (p_diagonal := as_diagonal(p)) and (q_diagonal := as_diagonal(q)):
        return squared_norm(safe_sqrt(p_diagonal.diag) - safe_sqrt(q_diagonal.diag))
    return _between_roots(square_root(p), square_root(q))


def _aligned(p: Square, q: Square) -> tuple[Square, Square]:
    alignment = nearest_orthogonal(matmul(q.mT, p))
    return p - matmul(q, alignment), alignment


@jax.custom_jvp
def _between_roots(p: Square, q: Square) -> Scalar:
    gap, _ = _aligned(p, q)
    return inner(gap, gap)


@_between_roots.defjvp
def _between_roots_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple:
    # At a minimum over O, the change in O has no first-order effect.
    (gap, alignment), (dp, dq) = _aligned(*primals), tangents
    return inner(gap, gap), 2 * inner(gap, dp - matmul(dq, alignment))
