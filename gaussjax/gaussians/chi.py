"""The distribution of a Gaussian draw's Mahalanobis distance r, whose density is f.

A tail is r f(r) times the integral of f(r (1 + t)) / f(r) over t > 0 or t < 0. That integrand is
smooth and log-concave, so a fixed Gauss-Legendre rule serves every dimension d. All is written in
u = log(r / sqrt(d)), in which no terms of size d cancel.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri
from jaxtyping import Array

from gaussjax.linalg.arrays import eps, nan_unless, quotient
from gaussjax.linalg.primitive import Kernel, Target

# By the bytes in a float: quadrature nodes, terms of a power series, and steps of Newton's method.
_NODES = {4: 16, 8: 32}
_TERMS = {4: 8, 8: 17}
_NEWTON_STEPS = {4: 4, 8: 5}
# Up to here the density is a plain power of r, which keeps its derivatives at zero.
_FEW_DIMENSIONS = 4
# From here on the rule spans so little that a power series gives log(1 + t) - t.
_MANY_DIMENSIONS = 2**12


def mass_within(radius: Array, dim: int) -> Array:
    """P(|z| <= radius) for z standard normal in `dim` dimensions."""
    mass = _mass(radius[..., None, None], dim=dim)[0][..., 0, 0] if dim else jnp.ones_like(radius)
    return nan_unless(radius >= 0, mass)


def radius_of(mass: Array, dim: int) -> Array:
    """The inverse of `mass_within`."""
    if dim == 0:
        return nan_unless((mass >= 0) & (mass <= 1), jnp.zeros_like(mass))
    return _radius(mass[..., None, None], dim=dim)[0][..., 0, 0]


def _series(x: Array, coefficient: Callable[[int], float]) -> Array:
    """The sum of coefficient(n) x^n from n = 2."""
    result = jnp.zeros_like(x)
    for n in reversed(range(2, 2 + _TERMS[x.dtype.itemsize])):
        result = result * x + coefficient(n)
    return result * x * x


def _log_ratio(radius: Array, dim: int) -> Array:
    """u."""
    root = float(np.asarray(math.sqrt(dim), radius.dtype))
    is_near = radius > root / 2
    near = jnp.log1p(jnp.where(is_near, radius - root, 0) / root)
    return jnp.where(is_near, near, jnp.log(radius / root)) + math.log(root / math.sqrt(dim))


def _log_peak(dim: int) -> float:
    """The log density of u at 0."""
    a = dim / 2
    if a < 500:
        return math.log(2) + a * math.log(a) - a - math.lgamma(a)
    return math.log(dim / math.pi) / 2 - 1 / (12 * a) + 1 / (360 * a**3)


def _log_density(u: Array, dim: int) -> Array:
    """log(r f(r)), the log density of u."""
    is_near = jnp.abs(u) < 0.25
    near = _series(jnp.where(is_near, 2 * u, 0), lambda n: 1 / math.factorial(n))
    return _log_peak(dim) - dim / 2 * jnp.where(is_near, near, jnp.expm1(2 * u) - 2 * u)


def _density(radius: Array, dim: int) -> Array:
    """f(r)."""
    is_inside = radius < 2 * math.sqrt(dim) + 40
    if dim <= _FEW_DIMENSIONS:
        radius = jnp.where(is_inside, radius, 1)
        scale = 2 ** (1 - dim / 2) / math.gamma(dim / 2)
        return jnp.where(is_inside, scale * radius ** (dim - 1) * jnp.exp(-(radius**2) / 2), 0)
    is_inside &= radius > 0
    u = _log_ratio(jnp.where(is_inside, radius, 1), dim)
    return jnp.where(is_inside, jnp.exp(_log_density(u, dim) - u) / math.sqrt(dim), 0)


def _tail_ratio(u: Array, is_lower: Array, dim: int) -> Array:
    """A tail over r f(r). The tail must not reach far past the median."""
    excess = float(dim) * jnp.expm1(2 * u)
    square, slope, sign = (
        float(dim) + excess,
        -1 - excess,
        jnp.where(is_lower, -1, 1).astype(u.dtype),
    )
    # A parabola bounds the integrand's log. The rule ends where that is under the rounding.
    depth, fall = 1 - math.log(eps(u)), -sign * slope
    bend = square + jnp.where(is_lower, dim - 1.0, 0)
    span = sign * 2 * depth / (fall + jnp.sqrt(fall**2 + 2 * depth * bend))
    span = jnp.maximum(span, -1)
    nodes, weights = (
        each.astype(u.dtype).reshape(-1, *[1] * u.ndim) for each in _rule(u.dtype.itemsize)
    )
    t = span[None] * nodes
    bent = jnp.log1p(t) - t if dim < _MANY_DIMENSIONS else _series(-t, lambda n: -1 / n)
    terms = jnp.exp((dim - 1.0) * bent + t * (slope[None] - square[None] * t / 2))
    return jnp.abs(span) * (weights * terms).sum(0)


@functools.cache
def _rule(itemsize: int) -> tuple[np.ndarray, np.ndarray]:
    """Gauss-Legendre nodes and weights on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(_NODES[itemsize])
    return (nodes + 1) / 2, weights / 2


def _integrate(target: Target, radius: Array, dim: int) -> list[Array]:
    u = _log_ratio(radius, dim)
    density = radius * _density(radius, dim)
    tail = jnp.where(density > 0, density * _tail_ratio(u, u < 0, dim), 0)
    return [jnp.where(u < 0, tail, 1 - tail)]


def _invert(target: Target, mass: Array, dim: int) -> list[Array]:
    """r and u, by Newton's method on the log of a tail, which is concave in u."""
    # The smaller tail is the one that is known to full relative accuracy.
    is_lower = mass < 0.5
    log_tail = jnp.log(jnp.where(is_lower, mass, 1 - mass))

    def improve(_: Array, u: Array) -> Array:
        ratio = _tail_ratio(u, is_lower, dim)
        step = (log_tail - _log_density(u, dim) - jnp.log(ratio)) * ratio
        # The guess is exact, and infinite, at a mass of 0 or 1.
        return jnp.where(jnp.isinf(u), u, u + jnp.where(is_lower, step, -step))

    # The approximation of Wilson and Hilferty, or a lower bound that is tight near zero.
    spread = math.sqrt(2 / (9 * dim))
    cube = 1.5 * jnp.log1p(jnp.maximum(spread * (ndtri(mass) - spread), -1))
    offset = (math.log(dim) - _log_peak(dim)) / dim - 0.5
    guess = jnp.maximum(cube, jnp.log(mass) / float(dim) + offset)
    u = jax.lax.fori_loop(0, _NEWTON_STEPS[mass.dtype.itemsize], improve, guess)
    # Where the bound is exact, a power keeps the digits that a large logarithm loses.
    bound = mass ** (1 / dim) * (math.sqrt(dim) * math.exp(offset))
    radius = math.sqrt(dim) * jnp.exp(u)
    return [jnp.where(radius**2 < eps(mass), bound, radius), u]


_mass = Kernel("mass", _integrate, lambda radius, dim: [radius])
_radius = Kernel("radius", _invert, lambda mass, dim: [mass, mass])


@_mass.defjvp
def _mass_jvp(radius: Array, tangent: Array, dim: int) -> tuple:
    return _mass(radius, dim=dim), [tangent * _density(radius, dim)]


@_radius.defjvp
def _radius_jvp(mass: Array, tangent: Array, dim: int) -> tuple:
    radius, u = _radius(mass, dim=dim)
    if dim <= _FEW_DIMENSIONS:
        # No derivative reads u here, where it may be infinite.
        return [radius, u], [tangent * quotient(1.0, _density(radius, dim)), None]
    log_density = _log_density(u, dim)
    slopes = math.sqrt(dim) * jnp.exp(u - log_density), jnp.exp(-log_density)
    return [radius, u], [tangent * slope for slope in slopes]
