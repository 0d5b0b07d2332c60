"""tr(Q^-1 P), and the log det divergence tr(Q^-1 P) - d - log det(Q^-1 P), of any two matrices.

As written, the terms of the divergence cancel when P is near Q. Each formula here subtracts the
parameters first, so that a small one keeps its relative accuracy. Neither changes if P and Q are
replaced by Q^-1 and P^-1.
"""

import functools
from collections.abc import Iterator

import jax.numpy as jnp
from jaxtyping import Array

from gaussjax.core.promotion import custom_jvp
from gaussjax.linalg.arrays import (
    Scalar,
    Square,
    Vector,
    diagonal,
    eye_like,
    inner,
    least,
    nan_unless,
    quotient,
    symmetric_part,
    total,
)
from gaussjax.linalg.memory import computed_once
from gaussjax.linalg.orthogonal import lower_root
from gaussjax.linalg.primitive import of_one_type
from gaussjax.linalg.product import matmul
from gaussjax.linalg.ratios import excess, log_ratio
from gaussjax.linalg.tangents import with_value
from gaussjax.linalg.triangular import inverse_of_gram, solve_lower
from gaussjax.structures.cholesky import Cholesky
from gaussjax.structures.dense import DenseFactor
from gaussjax.structures.factor import Factor, TriangularFactor
from gaussjax.structures.low_rank_divergence import low_rank_mismatch
from gaussjax.structures.protocol import matching_blocks
from gaussjax.structures.structure import Structure


def twice_kl(offset: Vector, p: Structure, q: Structure) -> Scalar:
    """The divergence plus x^T Q^-1 x, for the `offset` x between two means."""
    if (p_diagonal := p.as_diagonal()) and (q_diagonal := q.as_diagonal()):
        return total(_by_coordinate(offset, p_diagonal.diag, q_diagonal.diag))
    offset, p, q = of_one_type((offset, p, q))
    factor = q.factorization()
    distance = factor.inverse_quadratic(offset)
    return divergence(p, q, distance, factor) + distance


def divergence(
    p: Structure, q: Structure, beside: Scalar | float = 0.0, q_factor: Factor | None = None
) -> Scalar:
    """The log det divergence, accurate in its sum with what stands `beside` it."""
    if (p_diagonal := p.as_diagonal()) and (q_diagonal := q.as_diagonal()):
        return twice_kl(jnp.zeros(p.dim, p.dtype), p_diagonal, q_diagonal)
    if pairs := matching_blocks(p, q):
        return functools.reduce(jnp.add, (divergence(*pair, beside) for pair in pairs))
    for first, second in _both_ways(p, q):
        if (found := first.divergence_from(second)) is not None:
            return found
    if not _are_precisions(p, q):
        return _by_factors(p, q, q_factor or q.factorization(), beside)
    precision = p.explicit_inverse()
    found = _by_factors(q.explicit_inverse(), precision, precision.factorization(), beside)
    return found if p.holds_inverse else _infinite_at_zero(p.diagonal(), found)


def trace_of_solve(p: Structure, q: Structure) -> Scalar:
    """tr(Q^-1 P), for a P that may be singular."""
    if pairs := matching_blocks(p, q):
        return functools.reduce(jnp.add, (trace_of_solve(*pair) for pair in pairs))
    if (found := _own_trace(p, q)) is not None:
        return found
    if p.holds_inverse and _are_precisions(p, q):
        p, q = q.explicit_inverse(), p.inverse()
    if terms := _trace_terms(p, q, factor := q.factorization()):
        return total(terms[0]) + terms[1]
    if isinstance(p, Cholesky) and isinstance(factor, TriangularFactor):
        whitened = solve_lower(factor.lower, p.root(), triangular=True)
        return inner(whitened, whitened)
    return factor.whitened_square(p.root())


def _both_ways(p: Structure, q: Structure) -> Iterator[tuple[Structure, Structure]]:
    def simplest(matrix: Structure) -> Structure:
        is_cheap = matrix.holds_inverse and matrix.inverse().inverts_cheaply
        return matrix.fallback() if is_cheap else matrix

    yield simplest(p), simplest(q)
    yield simplest(q.inverse()), simplest(p.inverse())


def _own_trace(p: Structure, q: Structure) -> Scalar | None:
    found = (first.trace_against(second) for first, second in _both_ways(p, q))
    return next((trace for trace in found if trace is not None), None)


def _are_precisions(p: Structure, q: Structure) -> bool:
    return all(each.holds_inverse or each.as_diagonal() for each in (p, q))


def _is_long(p: Structure, q: Structure) -> bool:
    """The terms of an inverse can cancel, unless they leave most directions as they were."""
    return p.dim > 2 * ((p.low_rank or 0) + (q.low_rank or 0))


def _trace_terms(p: Structure, q: Structure, q_factor: Factor) -> tuple[Vector, Scalar] | None:
    """tr(Q^-1 P) with no d x d array, as a term for each coordinate and one for the rest."""
    if p.as_low_rank() or (p.low_rank is not None and q.is_structured and _is_long(p, q)):
        diag, plus, minus = p.expansion()
        rest = q_factor.whitened_square(plus) - q_factor.whitened_square(minus)
        return q_factor.inverse_diagonal() * diag, rest
    if p.is_structured and q.low_rank is not None and _is_long(p, q):
        diag, *columns = q.inverse().expansion()
        plus, minus = (p.root_matmat(each, transpose=True) for each in columns)
        return p.diagonal() * diag, inner(plus, plus) - inner(minus, minus)
    return None


def _by_factors(p: Structure, q: Structure, q_factor: Factor, beside: Scalar | float) -> Scalar:
    if (p_terms := p.as_low_rank()) and (q_terms := q.as_low_rank()):
        factors = p_terms.factorization(), q_factor if q_terms is q else q_terms.factorization()
        return low_rank_mismatch(p_terms.expansion(), q_terms.expansion(), *factors, beside)
    p_factor, are_cheap = p.factorization(), p.is_structured and q.is_structured
    if are_cheap and _is_long(p, q):
        trace = _own_trace(p, q)
        terms = _trace_terms(p, q, q_factor) if trace is None else (trace[..., None] / p.dim, 0)
        if terms is not None:
            logs = log_ratio(p_factor.pivots(), q_factor.pivots())
            found = total(terms[0] - 1 - logs) + terms[1]
            return with_value(found, jnp.maximum(found, 0))
    if isinstance(p_factor, TriangularFactor) and q.as_diagonal():
        off_diagonal = jnp.tril(p_factor.lower, -1) / jnp.sqrt(q_factor.pivots())[..., None]
        on_diagonal = total(excess(p_factor.pivots(), q_factor.pivots()))
        return inner(off_diagonal, off_diagonal) + on_diagonal
    if isinstance(q_factor, TriangularFactor) and (p_diagonal := p.as_diagonal()):
        return _triangular_mismatch(p_diagonal.root(), q_factor.lower)
    if isinstance(p_factor, DenseFactor) and isinstance(q_factor, DenseFactor):
        return _dense_mismatch(p_factor.matrix, q_factor.matrix, p_factor.lower, q_factor.lower)
    if isinstance(p_factor, TriangularFactor) and isinstance(q_factor, TriangularFactor):
        return _triangular_mismatch(p_factor.lower, q_factor.lower)
    root = q_factor.solve(p_factor.dot(jnp.eye(p.dim, dtype=p.dtype)))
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
