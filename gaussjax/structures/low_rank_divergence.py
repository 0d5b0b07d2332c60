"""tr(Q^-1 P) - d - log det(Q^-1 P) in O(d r^2), for P = D + A A^T and Q = E + B B^T.

Three ways, each behind the one before it: Woodbury's identity; whitening by a pivoted root, when
that identity cancels; and for near neighbours a quadrature, since logs of pivots cancel too.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from gaussjax.linalg.arrays import Scalar, Vector, beside, broadcast_matrices, padded, total
from gaussjax.linalg.orthogonal import rotation
from gaussjax.linalg.primitive import everywhere, shortcut
from gaussjax.linalg.product import matmul
from gaussjax.linalg.ratios import log_ratio
from gaussjax.linalg.selection import pivot_rows
from gaussjax.linalg.tangents import with_value
from gaussjax.structures.factor import Expansion, Factor
from gaussjax.structures.low_rank_factor import LowRankFactor

# The terms of the quick formula may be this many times the divergence.
_MOST_CANCELLATION = 256
# Under this mismatch the eigenvalues of Q^-1 P lie in (0.68, 1.4), where the rule errs by 5e-8.
_NEAR = 1 / 16
# Gauss-Radau on [0, 1] with a node at 0, which is exact up to degree 6.
_NODES = 0.0, 0.21234053823915294, 0.5905331355592653, 0.9114120404872961
_WEIGHTS = 1 / 16, 0.32884431998005974, 0.3881934688431719, 0.22046221117676838


def low_rank_mismatch(
    p: Expansion, q: Expansion, p_factor: Factor, q_factor: Factor, distance: Scalar | float
) -> Scalar:
    """The mismatch, accurate beside its sum with `distance`, the means' share of the divergence."""
    rank = max(p.plus.shape[-1], q.plus.shape[-1])
    p, q = (x._replace(plus=padded(x.plus, after=rank - x.plus.shape[-1])) for x in (p, q))

    logs, change = log_ratio(p_factor.pivots(), q_factor.pivots()), p.diag - q.diag

    def careful() -> Scalar:
        trace = q_factor.trace_of_difference(p.plus, q.plus)
        mismatch = total(q_factor.careful_inverse_diagonal() * change - logs) + trace
        return with_value(mismatch, _along_the_line(*lax.stop_gradient((p, q, logs))))

    inverse_diagonal, is_sound = q_factor.quick_inverse_diagonal()
    trace, size = q_factor.quick_trace_of_difference(p.plus, q.plus)
    quick = total(inverse_diagonal * change - logs) + trace
    # Each sharp pivot adds a rounding to the logs.
    is_safe = is_sound & (size + rank <= _MOST_CANCELLATION * (quick + distance))
    # The compiler may round two copies of a factor differently, even for equal matrices.
    is_equal = total(jnp.abs(change)) + jnp.abs(p.plus - q.plus).sum((-2, -1)) == 0
    mismatch = shortcut(is_safe | is_equal, lambda: quick, careful) if q.plus.size else quick
    is_zero = (is_equal & jnp.isfinite(mismatch)) | (mismatch < 0)
    return with_value(mismatch, jnp.where(is_zero, 0, mismatch))


def _along_the_line(p: Expansion, q: Expansion, logs: Vector) -> Scalar:
    """f(0) minus the log determinant, where f(t) = tr((Q + t (P - Q))^-1 (P - Q)).

    That is the sum of `logs`, and also the integral of f from 0 to 1. Each f is computed from
    differences, so the rounding of the integral shrinks with P - Q.
    """
    # Near matrices may have far factors, but not once both are triangular on the same rows.
    factors = jnp.stack(
        broadcast_matrices(p.plus, q.plus, p.diag[..., None], q.diag[..., None])[:2]
    )
    a, b = matmul(factors, rotation(pivot_rows(q.plus.mT, q.diag).take(factors)))
    nodes, weights = (jnp.asarray(each, a.dtype) for each in (_NODES, _WEIGHTS))

    def advance(state: tuple[Array, Scalar, Scalar, Scalar]) -> tuple:
        i, far, first, near = state
        t = nodes[i]
        columns = beside(jnp.sqrt(1 - t) * b, jnp.sqrt(t) * a)
        between = LowRankFactor((1 - t) * q.diag + t * p.diag, columns, pivoted=True)
        terms = between.careful_inverse_diagonal() * (p.diag - q.diag)
        trace = between.trace_of_difference(a, b)
        f = total(terms) + trace
        far, first = (
            jnp.where(i == 0, total(terms - logs) + trace, far),
            jnp.where(i == 0, f, first),
        )
        return i + 1, far, first, near + weights[i] * (first - f)

    def goes_on(state: tuple[Array, Scalar, Scalar, Scalar]) -> Array:
        return (state[0] < len(_NODES)) & ~everywhere(~(state[1] < _NEAR))

    zero = jnp.zeros_like(total(logs) + a[..., 0, 0])
    _, far, _, near = lax.while_loop(goes_on, advance, (jnp.int32(0), zero, zero, zero))
    return jnp.where(far < _NEAR, near, far)
