"""The distribution of a Gaussian draw's Mahalanobis distance."""

import math

import jax
import jax.numpy as jnp
from jax.scipy.special import gammainc, gammaincc
from jaxtyping import Array

from gaussjax.linalg.arrays import nan_unless
from gaussjax.linalg.primitive import Kernel, Target


def mass_within(radius: Array, dim: int) -> Array:
    """P(|z| <= radius) for z standard normal in `dim` dimensions."""
    return nan_unless(radius >= 0, gammainc(jnp.asarray(dim / 2, radius.dtype), radius**2 / 2))


def radius_of(mass: Array, dim: int) -> Array:
    """The inverse of `mass_within`, by bisection on the bits of the radius."""
    return _radius(mass[..., None, None], dim=dim)[0][..., 0, 0]


def _bisect(target: Target, mass: Array, dim: int) -> list[Array]:
    bits = jnp.finfo(mass.dtype).bits
    unsigned, shape = jnp.dtype(f"uint{bits}"), jnp.asarray(dim / 2, mass.dtype)

    def set_bit(position: Array, known: Array) -> Array:
        trial = known | (jnp.ones((), unsigned) << (bits - 2 - position).astype(unsigned))
        x = jax.lax.bitcast_convert_type(trial, mass.dtype) ** 2 / 2
        # The smaller tail is the one that is known to full relative accuracy.
        inside = jnp.where(mass < 0.5, gammainc(shape, x) < mass, gammaincc(shape, x) > 1 - mass)
        return jnp.where(inside, trial, known)

    found = jax.lax.fori_loop(0, bits - 1, set_bit, jnp.zeros_like(mass, unsigned))
    radius = jnp.where(mass == 1, jnp.inf, jax.lax.bitcast_convert_type(found, mass.dtype))
    return [nan_unless((mass >= 0) & (mass <= 1), radius)]


_radius = Kernel("radius", _bisect, lambda mass, dim: [mass])


@_radius.defjvp
def _radius_jvp(mass: Array, tangent: Array, dim: int) -> tuple[list[Array], list[Array]]:
    (radius,) = _radius(mass, dim=dim)
    normalizer = (dim / 2 - 1) * math.log(2) + math.lgamma(dim / 2)
    log_density = (dim - 1) * jnp.log(radius) - radius**2 / 2 - normalizer
    return [radius], [tangent * jnp.exp(-log_density)]
