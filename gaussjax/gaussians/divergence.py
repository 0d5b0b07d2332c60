"""KL(N(a, P), N(b, Q)) = (tr(Q^-1 P) - d - log det(Q^-1 P) + (a - b)^T Q^-1 (a - b)) / 2.

As written, the first three terms cancel when P is near Q. Each formula here subtracts the
parameters first, so that a small divergence keeps its relative accuracy. The low-rank one still
subtracts the logs of r pivots, which leaves an absolute error of a few roundings for each.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array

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
    padded,
    quotient,
    symmetric_part,
    total,
)
from gaussjax.linalg.memory import computed_once
from gaussjax.linalg.orthogonal import lower_root
from gaussjax.linalg.triangular import inverse_of_gram, solve_lower
from gaussjax.structures.conversion import as_diagonal
from gaussjax.structures.dense import DenseFactor
from gaussjax.structures.diagonal import Diagonal
from gaussjax.structures.factor import Expansion, Factor, TriangularFactor
from gaussjax.structures.inverse import Inverse
from gaussjax.structures.structure import Structure

_SERIES_RADIUS = 1 / 8


def kl_divergence(offset: Vector, p: Structure, q: Structure) -> Scalar:
    """The divergence between Gaussians with covariances P and Q whose means differ by `offset`."""
    if (p_diagonal := as_diagonal(p)) and (q_diagonal := as_diagonal(q)):
        return total(_by_coordinate(offset, p_diagonal.diag, q_diagonal.diag)) / 2
    factor = q.factor_out()
    if all(isinstance(each, Inverse | Diagonal) for each in (p, q)):
        # The mismatch of P to Q is that of Q^-1 to P^-1.
        precision = p.explicit_inverse()
        mismatch = _mismatch(q.explicit_inverse(), precision, precision.factor_out())
        mismatch = _infinite_at_zero(p.diag, mismatch) if isinstance(p, Diagonal) else mismatch
    else:
        mismatch = _mismatch(p, q, factor)
    return (mismatch + factor.inverse_quadratic(offset)) / 2


def trace_of_solve(q_factor: Factor, p: Structure) -> Scalar:
    """tr(Q^-1 P), for a P that may be singular."""

    def whitened_square(columns: Matrix) -> Scalar:
        whitened = q_factor.solve(columns)
        return inner(whitened, whitened)

    if (parts := p.expansion()) is None:
        return whitened_square(p.root())
    low_rank = whitened_square(parts.plus) - whitened_square(parts.minus)
    return total(q_factor.inverse_diagonal() * parts.diag) + low_rank


def _mismatch(p: Structure, q: Structure, q_factor: Factor) -> Scalar:
    """tr(Q^-1 P) - d - log det(Q^-1 P)."""
    p_factor = p.factor_out()
    p_diagonal, q_diagonal = as_diagonal(p), as_diagonal(q)
    if (p_parts := p.expansion()) and (q_parts := q.expansion()):
        return _expanded_mismatch(p_parts, q_parts, p_factor, q_factor)
    if isinstance(p_factor, TriangularFactor) and q_diagonal:
        stddev = jnp.sqrt(q_factor.pivots())
        off_diagonal = jnp.tril(p_factor.lower, -1) / stddev[..., None]
        return inner(off_diagonal, off_diagonal) + total(
            _excess(p_factor.pivots(), q_factor.pivots())
        )
    if isinstance(q_factor, TriangularFactor) and p_diagonal:
        return _triangular_mismatch(p_diagonal.root(), q_factor.lower)
    if isinstance(p_factor, DenseFactor) and isinstance(q_factor, DenseFactor):
        return _dense_mismatch(p_factor.matrix, q_factor.matrix, p_factor.lower, q_factor.lower)
    if isinstance(p_factor, TriangularFactor) and isinstance(q_factor, TriangularFactor):
        return _triangular_mismatch(p_factor.lower, q_factor.lower)
    relative = lower_root(q_factor.solve(p_factor.apply(jnp.eye(p.dim, dtype=p.dtype))))
    error, one = relative - eye_like(relative), jnp.ones((), p.dtype)
    # Triangularising turns a zero pivot into rounding, whose logarithm would look plausible.
    return _infinite_at_zero(p_factor.pivots(), _sum_of_squares(error, diagonal(relative), one))


def _infinite_at_zero(pivots: Vector, mismatch: Scalar) -> Scalar:
    return jnp.where(least(pivots) == 0, jnp.inf, mismatch)


@jax.custom_jvp
def _by_coordinate(offset: Vector, p: Vector, q: Vector) -> Vector:
    """Twice the divergence in each of several independent coordinates, in one pass."""
    return computed_once(jnp.where(q >= 0, _excess(p, q) + offset / q * offset, jnp.nan))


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


@jax.custom_jvp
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
    return inner(error, error) + 2 * total(_excess(p_diagonal, q_diagonal))


def _expanded_mismatch(p: Expansion, q: Expansion, p_factor: Factor, q_factor: Factor) -> Scalar:
    """tr(Q^-1 (P - Q)) - log det(Q^-1 P), in O(d r^2)."""

    def trace_of_difference(a: Matrix, b: Matrix) -> Scalar | float:
        width = max(a.shape[-1], b.shape[-1])
        a, b = (padded(each, after=width - each.shape[-1]) for each in (a, b))
        return q_factor.trace_of_difference(a, b) if width else 0

    by_coordinate = q_factor.inverse_diagonal() * (p.diag - q.diag)
    by_coordinate = by_coordinate - _log_ratio(p_factor.pivots(), q_factor.pivots())
    low_rank = trace_of_difference(p.plus, q.plus) - trace_of_difference(p.minus, q.minus)
    mismatch = total(by_coordinate) + low_rank
    # The compiler may round the two sets of pivots differently, even for equal matrices. Removing
    # that rounding leaves the gradient, which leads to the minimum.
    is_rounding = (mismatch < 0) | _are_equal(*jax.lax.stop_gradient((p, q)))
    return mismatch - jax.lax.stop_gradient(jnp.where(is_rounding, mismatch, 0))


def _are_equal(p: Expansion, q: Expansion) -> Array | bool:
    if any(a.shape[-1] != b.shape[-1] for a, b in zip(p, q, strict=True)):
        return False
    diag, plus, minus = (jnp.abs(a - b) for a, b in zip(p, q, strict=True))
    return total(diag) + plus.sum((-2, -1)) + minus.sum((-2, -1)) == 0


@jax.custom_jvp
def _excess(p: Array, q: Array) -> Array:
    """p / q - 1 - log(p / q), which is never negative."""
    change = (p - q) / q
    series = 0
    for power in range(8 if p.dtype == jnp.float32 else 18, 1, -1):
        series = 1 / power - change * series
    ratio, logarithm = _ratio_and_log(p, q)
    direct = (ratio - 1) - logarithm
    return jnp.where(jnp.abs(change) < _SERIES_RADIUS, change * change * series, direct)


@_excess.defjvp
def _excess_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (p, q), (dp, dq) = primals, tangents
    change = quotient(p - q, q)
    return _excess(p, q), change * quotient(1.0, p) * dp - change * quotient(1.0, q) * dq


def _ratio_and_log(p: Array, q: Array) -> tuple[Array, Array]:
    """p / q and its log, which is finite where the ratio itself would underflow."""
    bits = -jnp.finfo(p.dtype).minexp - 16
    is_lost = p < q * 2.0**-bits
    scaled = jnp.where(is_lost, p * 2.0**bits, p) / q
    logarithm = jnp.log(scaled)
    return jnp.where(is_lost, 0, scaled), jnp.where(
        is_lost, logarithm - bits * math.log(2), logarithm
    )


@jax.custom_jvp
def _log_ratio(p: Array, q: Array) -> Array:
    """log(p / q), accurate relative to itself when p is near q."""
    return jnp.where(p < q / 2, _ratio_and_log(p, q)[1], jnp.log1p((p - q) / q))


@_log_ratio.defjvp
def _log_ratio_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple:
    (p, q), (dp, dq) = primals, tangents
    return _log_ratio(p, q), dp * quotient(1.0, p) - dq * quotient(1.0, q)
