"""The default optimiser for a loss without noise: L-BFGS in a chart that is redrawn as it ages.

The directions are optax's. The line search is arranged so that the loss appears once in the
compiled loop, since compiling it is most of the cost of a small fit.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int, PyTree

from gaussjax.linalg.arrays import eps
from gaussjax.training.chart import moved, origin
from gaussjax.training.methods import Method, Objective, Value, select

_DIRECTIONS = optax.scale_by_lbfgs(memory_size=30)
_TRIALS = 25
# Beyond this stretch a chart's units are out of date.
_CHART_RADIUS = 1.0
# Steps without progress: so many restart the search, and twice as many end it.
_PATIENCE = 15
# A gradient counts as progress under this share of the last one that did.
_FLATTER = 0.9


class _Probe(NamedTuple):
    position: Float[Array, " n"]
    value: Value
    grad: Float[Array, " n"]


class _Search(NamedTuple):
    anchor: PyTree
    here: _Probe
    curvature: Any
    # Whether `here` has yet to be evaluated in this chart.
    is_new: Bool[Array, ""]


class _Memory(NamedTuple):
    search: _Search
    best: Value
    flattest: Value
    stalls: Int[Array, ""]


@final
class RestartedLBFGS(Method):
    """L-BFGS whose steps cost nothing once the loss and its gradient have stopped falling."""

    def remember(self, point: PyTree) -> _Memory:
        search = _restart(point)
        return _Memory(search, search.here.value, search.here.value, jnp.zeros((), jnp.int32))

    def step(self, loss: Objective, point: PyTree, memory: _Memory) -> tuple[Value, PyTree, Any]:
        return jax.lax.cond(
            memory.stalls < 2 * _PATIENCE,
            lambda: _descend(loss, point, memory),
            lambda: (memory.search.here.value, point, memory),
        )


def _restart(point: PyTree) -> _Search:
    zeros = ravel_pytree(origin(point))[0]
    here = _Probe(zeros, jnp.full((), jnp.inf, zeros.dtype), zeros)
    return _Search(point, here, _DIRECTIONS.init(zeros), jnp.ones((), bool))


def _descend(loss: Objective, point: PyTree, memory: _Memory) -> tuple[Value, PyTree, _Memory]:
    anchor, as_step = memory.search.anchor, ravel_pytree(origin(point))[1]

    def probe(position: Array) -> _Probe:
        objective = jax.value_and_grad(lambda position: loss(moved(anchor, as_step(position))))
        return _Probe(position, *objective(position))

    def advance(carry: tuple[_Search, _Probe, Array]) -> tuple[_Search, _Probe, Array]:
        _, here, curvature, is_new = carry[0]
        direction, updated = _DIRECTIONS.update(here.grad, curvature, here.position)
        # In a new chart the gradient is a placeholder of zeros, and the search only evaluates.
        there = _line_search(probe, here, -direction, is_new)  # pyright: ignore
        search = _Search(anchor, there, select(is_new, curvature, updated), jnp.zeros((), bool))
        return search, here, is_new

    search, before, _ = jax.lax.while_loop(
        lambda carry: carry[2], advance, (memory.search, memory.search.here, jnp.ones((), bool))
    )
    step, reached = as_step(search.here.position), search.here.value
    has_moved = (search.here.position != before.position).any()
    point = select(has_moved, moved(anchor, step), point)
    # A large constant in the loss can round away progress that the gradient still shows.
    steepness = jnp.abs(search.here.grad).sum()
    is_flatter = steepness < _FLATTER * memory.flattest
    stalls = jnp.where((reached < memory.best) | is_flatter, 0, memory.stalls + 1)
    flattest = jnp.where(is_flatter, steepness, memory.flattest)
    stretches = [jnp.abs(leaf).max(initial=0) for leaf in jax.tree.leaves(step.stretches)]
    restarts = (
        (jnp.array([0, *stretches]).max() > _CHART_RADIUS) | ~has_moved | (stalls == _PATIENCE)
    )
    fresh = _restart(point)
    search = select(restarts, fresh._replace(here=fresh.here._replace(value=reached)), search)
    value = jnp.where(jnp.isfinite(before.grad).all(), before.value, jnp.nan)
    return value, point, _Memory(search, jnp.minimum(memory.best, reached), flattest, stalls)


def _line_search(
    probe: Callable[[Array], _Probe], start: _Probe, direction: Array, takes_first: Array
) -> _Probe:
    """A point that meets the weak Wolfe conditions, or else the farthest one that descends."""
    slope = (start.grad * direction).sum()
    rounding = 16 * eps(slope) * jnp.abs(start.value)

    def attempt(carry: tuple) -> tuple:
        kept, short, long, size, count, _ = carry
        trial = probe(start.position + size * direction)
        change, new_slope = trial.value - start.value, (trial.grad * direction).sum()
        # Where the change in value is lost to rounding, the slope still shows an overshoot.
        descends = (change <= 1e-4 * size * slope) | (change <= rounding) & (
            new_slope <= -0.8 * slope
        )
        descends &= jnp.isfinite(change) & jnp.isfinite(new_slope)
        kept = select(descends | takes_first, trial, kept)
        short, long = jnp.where(descends, size, short), jnp.where(descends, long, size)
        size = jnp.where(short == 0, long / 4, jnp.minimum(4 * short, (short + long) / 2))
        return (
            kept,
            short,
            long,
            size,
            count + 1,
            takes_first | descends & (new_slope >= 0.9 * slope),
        )

    one = jnp.ones_like(slope)
    carry = start, 0 * one, jnp.inf * one, one, 0, False
    return jax.lax.while_loop(lambda carry: (carry[4] < _TRIALS) & ~carry[5], attempt, carry)[0]
