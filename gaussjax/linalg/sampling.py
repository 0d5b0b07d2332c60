"""Standard normal noise."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray, UInt32

from gaussjax.core.calls import THREEFRY
from gaussjax.core.layout import Shape
from gaussjax.core.shapes import check_key
from gaussjax.linalg.memory import materialize
from gaussjax.linalg.primitive import Kernel, Target

Words = UInt32[Array, "..."]

# Threefry-2x32, from Salmon, Moraes, Dror and Shaw (2011).
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)
# The inverse error function in float32, from Giles (2010), highest power first.
_CENTRE = (
    *(2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 2.1858087e-04),
    *(-1.25372503e-03, -4.17768164e-03, 0.246640727, 1.50140941),
)
_TAIL = (
    *(-2.00214257e-04, 1.00950558e-04, 1.34934322e-03, -3.67342844e-03, 5.73950773e-03),
    *(-7.6224613e-03, 9.43887047e-03, 1.00167406, 2.83297682),
)
# So few are drawn one by one. A CPU then runs a small program at once, without waking a thread.
_FEW_DRAWS = 32


def standard_normal(key: PRNGKeyArray, shape: Shape, dtype: np.dtype) -> Float[Array, "..."]:
    """Independent draws from N(0, 1).

    They are those of `jax.random.normal`, to rounding. For float32 and JAX's default generator it
    is written out so that it fuses into one pass: on a CPU, JAX runs it as a loop over whole
    arrays, several times slower.
    """
    check_key(key)
    size = math.prod(shape)
    if dtype != np.float32 or size >= 2**32 or not _is_default_generator(key):
        return jax.random.normal(key, shape, dtype)
    seed = jax.random.key_data(key)
    # Reading a key's data does not mark it as used for `jax.debug_key_reuse`. An idle draw does.
    jax.random.bits(key, (0,), np.uint32)
    return _noise(seed[None], size=size)[0].reshape(shape) if size else jnp.zeros(shape, dtype)


def _is_default_generator(key: PRNGKeyArray) -> bool:
    is_partitionable = jax.config.jax_threefry_partitionable  # pyright: ignore[reportAttributeAccessIssue]
    return is_partitionable and jax.random.key_impl(key) == THREEFRY


def _draw(target: Target, seed: UInt32[Array, "... 1 2"], size: int) -> list[Array]:
    def at(counters: Words) -> Array:
        bits = _threefry(seed[..., :1], seed[..., 1:], counters)
        fraction = lax.bitcast_convert_type(bits >> 9 | np.uint32(0x3F800000), np.float32) - 1
        # Two passes beat one, whose chain of dependent steps is too long to overlap.
        uniform = materialize(target, 2 * fraction + np.nextafter(np.float32(-1), np.float32(0)))
        return materialize(target, math.sqrt(2) * _inverse_erf(uniform))

    counters = jnp.arange(size, dtype=jnp.uint32)
    if target.cpu and seed.size == 2 and size <= _FEW_DRAWS:
        return [lax.map(at, counters).reshape(*seed.shape[:-1], size)]
    return [at(counters)]


_noise = Kernel(
    "noise",
    _draw,
    lambda seed, size: [
        jnp.broadcast_to(seed[..., :1], (*seed.shape[:-1], size)).astype(np.float32)
    ],
)


def _inverse_erf(x: Array) -> Array:
    """`lax.erf_inv` without its `log1p`, which doubles the time for digits that are not used."""
    w = -jnp.log((1 - x) * (1 + x))
    centre = jnp.polyval(jnp.asarray(_CENTRE, x.dtype), w - 2.5)
    tail = jnp.polyval(jnp.asarray(_TAIL, x.dtype), jnp.sqrt(w) - 3)
    return x * jnp.where(w < 5, centre, tail)


def _threefry(high: Words, low: Words, counters: Words) -> Words:
    keys = high, low, high ^ low ^ _PARITY
    x, y = keys[0], counters + keys[1]
    for stage in range(1, 6):
        for rotation in _ROTATIONS[(stage - 1) % 2]:
            x = x + y
            y = x ^ (y << rotation | y >> (32 - rotation))
        x, y = x + keys[stage % 3], y + (keys[(stage + 1) % 3] + stage)
    return x ^ y
