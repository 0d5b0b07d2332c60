"""The covariances' share of the squared 2-Wasserstein distance.

tr(P + Q - 2 (P^1/2 Q P^1/2)^1/2) is the least |Rp - Rq O|^2 over orthogonal O, for any roots of P
and Q. In that form it does not cancel, and needs no matrix square root or inverse.
"""

import functools

import jax.numpy as jnp
from jaxtyping import Array

from gaussjax.core.promotion import custom_jvp
from gaussjax.linalg.arrays import Scalar, Square, inner, padded, squared_norm
from gaussjax.linalg.product import matmul
from gaussjax.linalg.spectral import alignment
from gaussjax.structures.protocol import matching_blocks
from gaussjax.structures.structure import Structure


def bures_squared(p: Structure, q: Structure) -> Scalar:
    """The squared distance between centred Gaussians with covariances P and Q."""
    if (p_diagonal := p.as_diagonal()) and (q_diagonal := q.as_diagonal()):
        return squared_norm(p_diagonal.diagonal_root() - q_diagonal.diagonal_root())
    if pairs := matching_blocks(p, q):
        return functools.reduce(jnp.add, (bures_squared(*pair) for pair in pairs))
    roots = p.sorted_root(), q.sorted_root()
    width = max(root.shape[-1] for root in roots)
    roots = (padded(root, after=width - root.shape[-1]) for root in roots)
    return _between_roots(p.rounds_entries or q.rounds_entries, *roots)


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
