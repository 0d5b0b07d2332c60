"""KL(N(a, P), N(b, Q)) = (tr(Q^-1 P) - d - log det(Q^-1 P) + (a - b)^T Q^-1 (a - b)) / 2.

As written, the first three terms cancel when P is near Q. Each formula here subtracts the
parameters first, so that a small divergence keeps its relative accuracy.
"""

import jax.numpy as jnp
from jaxtyping import Array

from gaussjax.gaussians.low_rank_divergence import low_rank_mismatch
from gaussjax.gaussians.ratios import excess, log_ratio
from gaussjax.linalg.arrays import (
    Matrix,
    Scalar,
    Square,
    Vector,
    diagonal,
    eye_like,
    inner,
    least,
    matmul,
    nan_unless,
    quotient,
    symmetric_part,
    total,
)
from gaussjax.linalg.memory import computed_once
from gaussjax.linalg.orthogonal import lower_root
from gaussjax.linalg.primitive import of_one_type
from gaussjax.linalg.tangents import with_value
from gaussjax.linalg.triangular import inverse_of_gram, solve_lower
from gaussjax.promotion import custom_jvp
from gaussjax.structures.conversion import as_diagonal, is_structured
from gaussjax.structures.dense import DenseFactor
from gaussjax.structures.diagonal import Diagonal
from gaussjax.structures.factor import Factor, TriangularFactor
from gaussjax.structures.inverse import Inverse
from gaussjax.structures.structure import Structure


def kl_divergence(offset: Vector, p: Structure, q: Structure) -> Scalar:
    """The divergence between Gaussians with covariances P and Q whose means differ by `offset`."""
    if (p_diagonal := as_diagonal(p)) and (q_diagonal := as_diagonal(q)):
        return total(_by_coordinate(offset, p_diagonal.diag, q_diagonal.diag)) / 2
    offset, p, q = of_one_type((offset, p, q))
    factor = q.factor_out()
    distance = factor.inverse_quadratic(offset)
    if _are_precisions(p, q):
        # The mismatch of P to Q is that of Q^-1 to P^-1.
        precision = p.explicit_inverse()
        mismatch = _mismatch(q.explicit_inverse(), precision, precision.factor_out(), distance)
        mismatch = _infinite_at_zero(p.diag, mismatch) if isinstance(p, Diagonal) else mismatch
    else:
        mismatch = _mismatch(p, q, factor, distance)
    return (mismatch + distance) / 2


def trace_of_solve(p: Structure, q: Structure) -> Scalar:
    """tr(Q^-1 P), for a P that may be singular."""
    if isinstance(p, Inverse) and _are_precisions(p, q):
        p, q = q.explicit_inverse(), p.inner
    if _is_expanded(p, q):
        by_coordinate, low_rank = _expanded_trace(p, q.factor_out())
        return total(by_coordinate) + low_rank
    return _whitened_square(q.factor_out(), p.root())


def _are_precisions(p: Structure, q: Structure) -> bool:
    return all(isinstance(each, Inverse | Diagonal) for each in (p, q))


def _is_expanded(p: Structure, q: Structure) -> bool:
    """Whether to read P as a diagonal and low-rank terms. Those of an inverse can cancel."""
    if not isinstance(p, Inverse):
        return is_structured(p)
    return is_structured(p) and is_structured(q) and p.dim > 2 * (_rank(p) + _rank(q))


def _rank(matrix: Structure) -> int:
    return (matrix.inner if isinstance(matrix, Inverse) else matrix).root_width - matrix.dim


def _whitened_square(factor: Factor, columns: Matrix) -> Scalar:
    whitened = factor.solve(columns)
    return inner(whitened, whitened)


def _expanded_trace(p: Structure, q_factor: Factor) -> tuple[Vector, Scalar]:
    """tr(Q^-1 P), as a term for each coordinate and one for the low ranks."""
    diag, plus, minus = p.expansion()
    low_rank = _whitened_square(q_factor, plus) - _whitened_square(q_factor, minus)
    return q_factor.inverse_diagonal() * diag, low_rank


def _mismatch(p: Structure, q: Structure, q_factor: Factor, distance: Scalar) -> Scalar:
    """tr(Q^-1 P) - d - log det(Q^-1 P)."""
    p_diagonal, q_diagonal = as_diagonal(p), as_diagonal(q)
    p, q = p_diagonal or p, q_diagonal or q
    p_factor = p.factor_out()
    if is_structured(p) and is_structured(q):
        if not (isinstance(p, Inverse) or isinstance(q, Inverse)):
            return low_rank_mismatch(p.expansion(), q.expansion(), p_factor, q_factor, distance)
        if p.dim > 2 * (_rank(p) + _rank(q)):
            by_coordinate, low_rank = _expanded_trace(p, q_factor)
            logs = log_ratio(p_factor.pivots(), q_factor.pivots())
            mismatch = total(by_coordinate - 1 - logs) + low_rank
            return with_value(mismatch, jnp.maximum(mismatch, 0))
    if isinstance(p_factor, TriangularFactor) and q_diagonal:
        stddev = jnp.sqrt(q_factor.pivots())
        off_diagonal = jnp.tril(p_factor.lower, -1) / stddev[..., None]
        return inner(off_diagonal, off_diagonal) + total(
            excess(p_factor.pivots(), q_factor.pivots())
        )
    if isinstance(q_factor, TriangularFactor) and p_diagonal:
        return _triangular_mismatch(p_diagonal.root(), q_factor.lower)
    if isinstance(p_factor, DenseFactor) and isinstance(q_factor, DenseFactor):
        return _dense_mismatch(p_factor.matrix, q_factor.matrix, p_factor.lower, q_factor.lower)
    if isinstance(p_factor, TriangularFactor) and isinstance(q_factor, TriangularFactor):
        return _triangular_mismatch(p_factor.lower, q_factor.lower)
    root = q_factor.solve(p_factor.apply(jnp.eye(p.dim, dtype=p.dtype)))
    relative = lower_root(root, regular=p.dim)
    error, one = relative - eye_like(relative), jnp.ones((), p.dtype)
    # Triangularising turns a zero pivot into rounding, whose logarithm would look plausible.
    return _infinite_at_zero(p_factor.pivots(), _sum_of_squares(error, diagonal(relative), one))


def _infinite_at_zero(pivots: Vector, mismatch: Scalar) -> Scalar:
    return jnp.where(least(pivots) == 0, jnp.inf, mismatch)


@custom_jvp
def _by_coordinate(offset: Vector, p: Vector, q: Vector) -> Vector:
    """Twice the divergence in each of several independent coordinates, in one pass."""
    return computed_once(jnp.where(q >= 0, excess(p, q) + offset / q * offset, jnp.nan))


@_by_coordinate.defjvp
def _by_coordinate_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple:
    (offset, p, q), (doffset, dp, dq) = primals, tangents
    weights = quotient(nan_unless((p >= 0) & (q >= 0), jnp.ones((), q.dtype)), q)
    solved, change = offset * weights, (p - q) * weights
    pulls = 2 * solved, quotient(change, p), -change * weights - solved * solved
    return _by_coordinate(*primals), pulls[0] * doffset + pulls[1] * dp + pulls[2] * dq


def _triangular_mismatch(p: Square, q: Square) -> Scalar:
    signs = jnp.where((diagonal(p) < 0) == (diagonal(q) < 0), 1, -1).astype(p.dtype)
    difference = jnp.tril(p * computed_once(signs)[..., None, :] - q)
    error = solve_lower(q, difference, triangular=True)
    return _sum_of_squares(error, jnp.abs(diagonal(p)), jnp.abs(diagonal(q)))


@custom_jvp
def _dense_mismatch(p: Square, q: Square, p_lower: Square, q_lower: Square) -> Scalar:
    """`_triangular_mismatch`, differentiated in the matrices with half as many products."""
    return _triangular_mismatch(p_lower, q_lower)


@_dense_mismatch.defjvp
def _dense_mismatch_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple:
    (p, q, *lowers), (dp, dq, *_) = primals, tangents
    p_inverse, q_inverse = map(inverse_of_gram, lowers)
    pull = symmetric_part(matmul(q_inverse, matmul(q - p, q_inverse)))
    return _dense_mismatch(*primals), inner(q_inverse - p_inverse, dp) + inner(pull, dq)


def _sum_of_squares(error: Square, p_diagonal: Vector, q_diagonal: Vector) -> Scalar:
    """The mismatch from E = Lq^-1 (Lp - Lq), as a sum of non-negative terms."""
    return inner(error, error) + 2 * total(excess(p_diagonal, q_diagonal))
