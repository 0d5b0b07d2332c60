"""The distribution of a Gaussian draw's Mahalanobis distance."""

import math

import jax
import jax.numpy as jnp
from jax.scipy.special import gammainc, gammaincc, ndtri
from jaxtyping import Array

from gaussjax.linalg.arrays import nan_unless
from gaussjax.linalg.primitive import Kernel, Target

_NEWTON_STEPS = 5


def mass_within(radius: Array, dim: int) -> Array:
    """P(|z| <= radius) for z standard normal in `dim` dimensions."""
    shape = jnp.asarray(dim / 2, radius.dtype)
    return nan_unless(radius >= 0, gammainc(shape, radius**2 / 2) if dim else jnp.ones_like(radius))


def radius_of(mass: Array, dim: int) -> Array:
    """The inverse of `mass_within`."""
    if dim == 0:
        return nan_unless((mass >= 0) & (mass <= 1), jnp.zeros_like(mass))
    return _radius(mass[..., None, None], dim=dim)[0][..., 0, 0]


def _invert(target: Target, mass: Array, dim: int) -> list[Array]:
    """Newton's method on the log of a tail, which is concave in the log of the radius."""
    shape = jnp.asarray(dim / 2, mass.dtype)
    # The smaller tail is the one that is known to full relative accuracy.
    is_lower = mass < 0.5

    def improve(_: Array, radius: Array) -> Array:
        x = radius**2 / 2
        tail = jnp.where(is_lower, gammainc(shape, x), gammaincc(shape, x))
        error = jnp.where(is_lower, jnp.log(mass / tail), jnp.log(tail / (1 - mass)))
        step = error * jnp.exp(jnp.log(tail) - _log_density(radius, dim) - jnp.log(radius))
        # Where the square or the tail underflows, the first guess is already exact.
        return jnp.where(jnp.isfinite(step), radius + radius * jnp.expm1(step), radius)

    # The approximation of Wilson and Hilferty, or a lower bound that is tight near zero.
    cube = dim * (1 - 2 / (9 * dim) + ndtri(mass) * math.sqrt(2 / (9 * dim))) ** 3
    bound = mass ** (1 / dim) * (math.sqrt(2) * math.exp(math.lgamma(dim / 2 + 1) / dim))
    guess = jnp.maximum(jnp.sqrt(jnp.maximum(cube, 0)), bound)
    return [jax.lax.fori_loop(0, _NEWTON_STEPS, improve, guess)]


def _log_density(radius: Array, dim: int) -> Array:
    normalizer = (dim / 2 - 1) * math.log(2) + math.lgamma(dim / 2)
    return (dim - 1) * jnp.log(radius) - radius**2 / 2 - normalizer


_radius = Kernel("radius", _invert, lambda mass, dim: [mass])


@_radius.defjvp
def _radius_jvp(mass: Array, tangent: Array, dim: int) -> tuple[list[Array], list[Array]]:
    (radius,) = _radius(mass, dim=dim)
    return [radius], [tangent * jnp.exp(-_log_density(radius, dim))]
