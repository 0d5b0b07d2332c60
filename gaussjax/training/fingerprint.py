"""What a function computes now.

`jit` knows a function only by its identity. A compiled fit would keep to the old data after a
variable that its loss reads had changed, so it is also keyed by the program that a fresh trace
lowers to.
"""

import dataclasses
import functools
import hashlib
import uuid
from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import eval_jaxpr
from jax.extend.core import Jaxpr, Literal

from gaussjax.core.known import is_traced

# Marks of what a program's text refers to but does not hold: Python functions, hoisted constants.
_OUTSIDE_THE_TEXT = "callback", "jax.const"
# Their derivative rules are no part of what runs.
_WITH_RULES = "custom_jvp_call", "custom_vjp_call"


@dataclasses.dataclass(frozen=True)
class _Trace:
    """Equal to another only if it applies the very same operations to the same values."""

    steps: Hashable
    program: Any = dataclasses.field(compare=False)


def fingerprint(function: Callable[..., Any], *args: Any) -> str | None:
    """A digest of the program and the arrays that it closes over, or None if those are traced."""
    arrays, rest = eqx.partition(args, eqx.is_array)
    traced = jax.make_jaxpr(lambda arrays: function(*eqx.combine(arrays, rest)))(arrays)
    if is_traced(traced.consts):
        return None
    lowered = _lowered_digest(_Trace(_steps(traced.jaxpr), traced.jaxpr))
    return _digest(" ".join([lowered, *map(_contents, traced.consts)]).encode())


def _steps(program: Any) -> Hashable:
    """Compiled calls and Python functions count by identity, as in JAX's own caches."""
    places = {}

    def name(variable: Any) -> Hashable:
        is_literal = isinstance(variable, Literal)
        label = _contents(variable.val) if is_literal else places.setdefault(variable, len(places))
        return label, variable.aval

    steps: list[Hashable] = [tuple(map(name, [*program.constvars, *program.invars]))]
    for step in program.eqns:
        steps += [step.primitive, _settings(step), *map(name, [*step.invars, *step.outvars])]
    return (*steps, *map(name, program.outvars))


def _settings(step: Any) -> Hashable:
    settings = step.params
    if step.primitive.name == "jit":
        return tuple(settings.items())
    if step.primitive.name in _WITH_RULES:
        settings = {"call_jaxpr": settings["call_jaxpr"]}
    return tuple((name, _setting(value)) for name, value in settings.items())


def _setting(value: Any) -> Hashable:
    """The body of a loop or a branch is a new object in each trace, and counts by its steps."""
    if isinstance(value, Jaxpr):
        constants = tuple(map(_contents, getattr(value, "consts", ())))
        return _steps(getattr(value, "jaxpr", value)), constants
    return tuple(map(_setting, value)) if type(value) is tuple else value


# Lowering takes many times as long as tracing.
@functools.lru_cache(16)
def _lowered_digest(trace: _Trace) -> str:
    program = trace.program

    def run(constants: list[Any], arguments: list[Any]) -> Any:
        return eval_jaxpr(program, constants, *arguments)

    types = ([each.aval for each in group] for group in (program.constvars, program.invars))
    text = jax.jit(run, keep_unused=True).lower(*types).as_text()
    is_complete = not any(mark in text for mark in _OUTSIDE_THE_TEXT)
    return _digest(text.encode()) if is_complete else uuid.uuid4().hex


def _contents(array: Any) -> str:
    is_key = isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
    return _digest(np.asarray(jax.random.key_data(array) if is_key else array).tobytes())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
