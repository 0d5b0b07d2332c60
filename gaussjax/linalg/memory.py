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


def materialize(target: Target, x: Array) -> Array:
    """The implementation of `computed_once`."""
    if not target.cpu or x.size < _SMALL:
        return x
    never = lax.optimization_barrier(jnp.zeros((), bool))
    _, x = lax.while_loop(lambda state: state[0], lambda state: (~state[0], -state[1]), (never, x))
    return x


def computed_once(x: Array) -> Array:
    """`x`, written to memory before anything reads it. So is its cotangent."""
    return _once(x)[0] if x.ndim else x


_once = Kernel("computed_once", lambda target, x: [materialize(target, x)], lambda x: [x])
_once.deflinear(lambda cotangent, shape: computed_once(cotangent))
