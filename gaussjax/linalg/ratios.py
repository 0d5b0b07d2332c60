"""Functions of p / q, for positive p and q, that keep their relative accuracy when p is near q."""

import math

import jax.numpy as jnp
from jaxtyping import Array

from gaussjax.core.promotion import custom_jvp
from gaussjax.linalg.arrays import quotient

_SERIES_RADIUS = 1 / 8


@custom_jvp
def excess(p: Array, q: Array) -> Array:
    """p / q - 1 - log(p / q), which is never negative."""
    change = (p - q) / q
    series = 0
    for power in range(8 if p.dtype == jnp.float32 else 18, 1, -1):
        series = 1 / power - change * series
    ratio, logarithm = _ratio_and_log(p, q)
    direct = (ratio - 1) - logarithm
    return jnp.where(jnp.abs(change) < _SERIES_RADIUS, change * change * series, direct)


@excess.defjvp
def _excess_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (p, q), (dp, dq) = primals, tangents
    change = quotient(p - q, q)
    return excess(p, q), change * quotient(1.0, p) * dp - change * quotient(1.0, q) * dq


def _ratio_and_log(p: Array, q: Array) -> tuple[Array, Array]:
    """p / q and its log, which is finite where the ratio itself would underflow."""
    bits = -jnp.finfo(p.dtype).minexp - 16
    is_lost = p < q * 2.0**-bits
    scaled = jnp.where(is_lost, p * 2.0**bits, p) / q
    logarithm = jnp.log(scaled)
    return jnp.where(is_lost, 0, scaled), jnp.where(
        is_lost, logarithm - bits * math.log(2), logarithm
    )


@custom_jvp
def log_ratio(p: Array, q: Array) -> Array:
    """log(p / q), accurate relative to itself when p is near q."""
    return jnp.where(p < q / 2, _ratio_and_log(p, q)[1], jnp.log1p((p - q) / q))


@log_ratio.defjvp
def _log_ratio_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple:
    (p, q), (dp, dq) = primals, tangents
    return log_ratio(p, q), dp * quotient(1.0, p) - dq * quotient(1.0, q)
