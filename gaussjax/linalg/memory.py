"""Control over what XLA's CPU compiler fuses.

It fuses a producer into each of its readers, recomputing it for every entry read, and it drops
`optimization_barrier` before it does so. A loop, even one that never runs, stops it.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from gaussjax.linalg.primitive import Kernel, Target

# Below this many entries, recomputing costs less than the loop.
_SMALL = 128


def _stored(target: Target, x: Array) -> Array:
    if not target.cpu:
        return lax.optimization_barrier(x)
    never = lax.optimization_barrier(jnp.zeros((), bool))
    _, x = lax.while_loop(lambda state: state[0], lambda state: (~state[0], -state[1]), (never, x))
    return x


def materialize(target: Target, x: Array) -> Array:
    """The implementation of `computed_once`."""
    return _stored(target, x) if target.cpu and x.size >= _SMALL else x


def computed_once(x: Array) -> Array:
    """`x`, written to memory before anything reads it, if that is faster. So is its cotangent."""
    return _once(x)[0] if x.ndim else x


def rounded_once(x: Array) -> Array:
    """`x`, the same for every reader. Copies of a sum that cancels can differ in all digits."""
    return _alike(x)[0] if x.size else x


_alike = Kernel("rounded_once", lambda target, x: [_stored(target, x)], lambda x: [x])
_alike.deflinear(lambda cotangent, shape: rounded_once(cotangent))
_once = Kernel("computed_once", lambda target, x: [materialize(target, x)], lambda x: [x])
_once.deflinear(lambda cotangent, shape: computed_once(cotangent))
