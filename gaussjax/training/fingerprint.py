"""What a function computes now.

`jit` knows a function only by its identity. A compiled fit would keep to the old data after a
variable that its loss reads had changed, so it is also keyed by a fresh trace of the loss.
"""

import hashlib
import weakref
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from gaussjax.inputs import is_traced

# A compiled call keeps its program from one trace to the next, and is slow to print.
_PRINTED: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def fingerprint(function: Callable[..., Any], *args: Any) -> str | None:
    """A digest of the program and the arrays that it closes over, or None if those are traced."""
    arrays, rest = eqx.partition(args, eqx.is_array)
    traced = jax.make_jaxpr(lambda arrays: function(*eqx.combine(arrays, rest)))(arrays)
    if is_traced(traced.consts):
        return None
    program, places = traced.jaxpr, {}

    def name(variable: Any) -> str:
        if isinstance(variable, Literal):
            return _contents(variable.val)
        return f"{places.setdefault(variable, len(places))}:{variable.aval}"

    parts = [*map(_contents, traced.consts), *map(name, [*program.constvars, *program.invars])]
    for step in program.eqns:
        parts += [_operation(step), *map(name, [*step.invars, *step.outvars])]
    return _digest(" ".join([*parts, *map(name, program.outvars)]).encode())


def _operation(step: Any) -> str:
    if step.primitive.name != "jit":
        return str(step)
    program = step.params["jaxpr"]
    if program not in _PRINTED:
        _PRINTED[program] = _digest(str(program).encode())
    return _PRINTED[program]


def _contents(array: Any) -> str:
    is_key = isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
    return _digest(np.asarray(jax.random.key_data(array) if is_key else array).tobytes())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
