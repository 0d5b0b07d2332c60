"""Numbers held as a sum of two floats, which doubles their digits without a wider type."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array


class Double(NamedTuple):
    """`high` + `low`, where `high` is that sum rounded."""

    high: Array
    low: Array

    @classmethod
    def of(cls, x: Array) -> "Double":
        """An array, exactly."""
        return cls(x, jnp.zeros_like(x))

    def plus(self, other: "Double") -> "Double":
        """The sum."""
        high, low = _exact_sum(self.high, other.high)
        return _normalized(high, low + (self.low + other.low))

    def minus(self, other: "Double") -> "Double":
        """The difference."""
        return self.plus(Double(-other.high, -other.low))

    def times(self, other: "Double") -> "Double":
        """The product, entry by entry."""
        # Products of halves are exact, so it does not matter which of them the compiler fuses.
        (a, small_a), (b, small_b) = _halves(self.high), _halves(other.high)
        middle, error = _exact_sum(a * small_b, small_a * b)
        high, low = _normalized(a * b, middle)
        small = small_a * small_b + (self.high * other.low + self.low * other.high)
        return _normalized(high, low + (error + small))

    def over(self, other: "Double") -> "Double":
        """The quotient."""
        first = self.high / other.high
        return _normalized(first, self.minus(other.times(Double.of(first))).high / other.high)

    def sqrt(self) -> "Double":
        """The square root."""
        first = Double.of(jnp.sqrt(self.high))
        divisor = jnp.where(first.high == 0, 1, 2 * first.high)
        return _normalized(first.high, self.minus(first.times(first)).high / divisor)

    def total(self) -> "Double":
        """The sum over the last axis."""
        zero = jnp.zeros((), self.high.dtype)
        return lax.reduce(self, Double(zero, zero), Double.plus, (self.high.ndim - 1,))

    def after(self, matrix: Array) -> "Double":
        """`matrix` times this one."""
        columns = Double(*(each.mT[..., None, :, :] for each in self))
        return Double.of(matrix[..., None, :]).times(columns).total()


def _halves(x: Array) -> tuple[Array, Array]:
    info = jnp.finfo(x.dtype)
    dropped = info.nmant // 2 + 1
    bits = lax.bitcast_convert_type(x, jnp.dtype(f"uint{info.bits}"))
    head = lax.bitcast_convert_type(bits >> dropped << dropped, x.dtype)
    return head, x - head


def _exact_sum(a: Array, b: Array) -> Double:
    """Knuth's two-sum."""
    high = a + b
    part = high - a
    return Double(high, (a - (high - part)) + (b - part))


def _normalized(large: Array, small: Array) -> Double:
    high = large + small
    return Double(high, small - (high - large))
