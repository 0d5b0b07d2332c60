"""Many sensors as d + 1 rows that say as much about the state."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from gaussjax.gaussians.bayes.evidence import Evidence
from gaussjax.linalg.arrays import Scalar, beside, gram, joined, stacked
from gaussjax.linalg.kinks import undefined_product
from gaussjax.linalg.orthogonal import decompose, overlaps
from gaussjax.linalg.product import Matrix, matmul
from gaussjax.linalg.tangents import live_rows, variation
from gaussjax.linalg.triangular import solve_lower
from gaussjax.structures.diagonal import Diagonal
from gaussjax.systems.kalman.recursions import Series


class Spill(NamedTuple):
    """What the derivatives of the few rows leave out, which is of second order. All are zero.

    The likelihood has a factor exp(-z^T `information` z / 2), for z = (x, -1). `undefined` has a
    second derivative of NaN where the rows' own is incomplete. `sensors` has the derivative of H.
    """

    information: Series | None
    undefined: Series
    sensors: Series


def compress(evidence: Evidence, for_score: bool) -> tuple[Evidence, Scalar, Spill]:
    """At most 2 d + 1 rows, the log det of the noise that they replace, and their spill."""
    d = evidence.matrix.shape[-1]
    sharp, plain = evidence.split(d) if evidence.noise.as_diagonal() else (None, evidence)
    noise = plain.noise.factorization()
    design, targets = plain.whitened(noise)
    reduce = _in_fixed_basis if for_score else _in_moving_basis
    lower, information, outside = reduce(beside(design, targets[..., None]).mT)
    matrix, y = lower.mT[..., :d], lower.mT[..., d]
    variances = jnp.ones((1, d + 1), y.dtype)
    if sharp is not None:
        matrix, y = stacked(matrix, sharp.matrix), joined(y, sharp.y)
        variances = joined(variances, sharp.noise.diagonal())
    undefined = undefined_product(outside, outside).sum((-2, -1), keepdims=True)
    spill = Spill(information, undefined, variation(evidence.matrix))
    return Evidence(matrix, Diagonal.unchecked(variances), y), noise.logdet(), spill


def _in_fixed_basis(columns: Matrix) -> tuple[Matrix, Matrix, Matrix]:
    """A root that is linear in the columns, what their Gram matrix has beyond it, and their change.

    That is exact at any rank, but only the score can take in the second part.
    """
    lower, basis = decompose(lax.stop_gradient(columns))
    moved = variation(columns)
    along = solve_lower(overlaps(basis), matmul(basis, moved.mT)).mT
    return lower + along, gram(moved) - gram(along), moved


def _in_moving_basis(columns: Matrix) -> tuple[Matrix, None, Matrix]:
    """The triangular root, and the change in dependent columns of H, which it cannot follow."""
    lower, basis = decompose(columns)
    is_dependent = ~live_rows(lower)[..., None]
    missed = jnp.where(is_dependent, variation(columns - matmul(lower, basis)), 0)
    outside = jnp.where(is_dependent, variation(columns), 0)[..., :-1, :]
    return lower + matmul(missed, basis.mT), None, outside
